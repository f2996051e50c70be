"""Instance: binds, attaches, moves and releases one instance's accelerators, on any hypervisor."""

from collections.abc import Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from typing import Any
from uuid import UUID, uuid5

from accel.client import ApiError, Binding, Client, Van
from accel.hypervisor.attachments import Attacher
from accel.hypervisor.base import Hypervisor, HypervisorError
from accel.hypervisor.rollback import UndoSteps, rollback_on_error
from accel.model import arq_uuids
from accel.model.hostnames import same_host

BIND_TIMEOUT = 300
ROLLBACK_FAILED = "What was bound meanwhile is still held"


class Instance:
    """An instance's accelerators on one host. Calls may be repeated; one that fails is undone.

    `hostname` is this host's name in accel, if the hypervisor calls it something else.
    """

    def __init__(
        self,
        client: Client,
        uuid: str | UUID,
        hypervisor: Hypervisor,
        *,
        hostname: str | None = None,
    ) -> None:
        try:
            self._namespace = UUID(str(uuid))
        except ValueError:  # A guest may have none.
            raise HypervisorError(f"An instance is named by a UUID, not by {uuid!r}.") from None
        self.uuid = str(self._namespace)
        self._client = client
        self._hypervisor = hypervisor
        self._hostname = hostname
        self._attacher = Attacher(client, hypervisor)

    def bind(
        self,
        profile: str,
        *,
        uuid: str | UUID | None = None,
        numa_node: int | None = None,
        numa_policy: str | None = None,
        wait: float = BIND_TIMEOUT,
    ) -> Binding:
        """Bind the profile on this host, unless the instance has it already.

        It takes only units whose handles the hypervisor plugin accepts.
        For a further binding of the same profile, give it a `uuid`, which serves once.
        """
        options = {"numa_node": numa_node, "numa_policy": numa_policy, "wait": wait}
        with rollback_on_error(ROLLBACK_FAILED) as undo:
            if uuid:
                return self._bind_with_uuid(
                    str(uuid).lower(), profile, self._bindings(), undo, **options
                )
            return self._bind_unless_held(profile, undo, **options)

    def bind_later(
        self,
        profile: str,
        *,
        uuid: str | UUID | None = None,
        numa_node: int | None = None,
        numa_policy: str | None = None,
        wait: float = BIND_TIMEOUT,
    ) -> Future[Binding]:
        """Start `bind` in a thread, so that the caller can prepare other things meanwhile."""
        pool = ThreadPoolExecutor(1, "accel-bind")
        try:
            return pool.submit(
                self.bind,
                profile,
                uuid=uuid,
                numa_node=numa_node,
                numa_policy=numa_policy,
                wait=wait,
            )
        finally:
            pool.shutdown(wait=False)

    def vans(self) -> list[Van]:
        """Return the VANs that the guest should have here, in order. Raise unless all are ready.

        At the destination of a move, those are the new VANs.
        """
        return self._vans_for_guest(self._client.vans(self.uuid))

    def render(self, *, readdress: bool = False) -> str:
        """Return the VANs as the hypervisor's configuration. Nothing is recorded.

        `readdress` ignores the addresses that their slots had before.
        """
        vans = self._vans_for_guest(self._client.vans(self.uuid), anywhere=True)
        stored = {} if readdress else self._attacher.stored_addresses(vans)
        return self._hypervisor.render(vans, stored)

    def attach(self, guest: str, *, profile: str | None = None, readdress: bool = False) -> None:
        """Give the guest all its VANs, each at the address that its slot had before.

        `profile` is bound first. `readdress` lets those that the guest lacks go anywhere.
        """
        found = self._hypervisor.guest(guest)
        with rollback_on_error(ROLLBACK_FAILED) as undo:
            if profile:
                self._hypervisor.check_before_bind(partial(self._preview_units, profile))
                self._bind_unless_held(profile, undo)
            held = self._client.vans(self.uuid)
            wanted = self._vans_for_guest(held)
            for van in self._on_this_host(held):
                if van.attachment and van.slot is not None and van not in wanted:
                    raise HypervisorError(f"VAN {van.uuid} is being replaced; detach it first.")
            self._attacher.attach(found, wanted, readdress=readdress)

    def detach(self, guest: str | None = None, *, vans: Sequence[str | UUID] | None = None) -> None:
        """Take all the VANs, or those of these UUIDs, from the guest. They stay bound.

        Without `guest`, each is taken from the guest that its attachment names, if that exists.
        """
        held = self._client.vans(self.uuid)
        named = {str(each).lower() for each in vans or ()}
        if unknown := named - {van.uuid for van in held}:
            raise HypervisorError(f"Instance {self.uuid} has no VAN {min(unknown)}.")
        chosen = [van for van in held if vans is None or van.uuid in named]
        here = self._on_this_host(chosen)
        if not here:
            self._require_on_this_host([van for van in chosen if van.attachment])
        self._attacher.detach(self._hypervisor.guest(guest) if guest else None, here)

    def release(self, binding: str | UUID | None = None) -> None:
        """Release all the bindings, or the one of this UUID. An attached VAN prevents it."""
        if binding is None:
            self._client.release_instance(self.uuid)
        elif any(each.uuid == str(binding).lower() for each in self._bindings()):
            self._client.release(binding)

    def delete(self, guest: str | None = None) -> None:
        """Detach, and then release."""
        self.detach(guest)
        self.release()

    def move(
        self,
        hostname: str | None = None,
        *,
        profiles: Mapping[str, str] | None = None,
        numa_node: int | None = None,
        numa_policy: str | None = None,
        wait: float = BIND_TIMEOUT,
    ) -> list[Binding]:
        """Bind a replacement on `hostname`, by default this host, for each binding elsewhere.

        Those whose profile is a key of `profiles` are replaced wherever they are, by its value.
        The old bindings stay until `confirm_move` or `revert_move`. A binding's NUMA options
        are not carried over, so give them again.
        """
        bindings, profiles = self._bindings(), profiles or {}
        # A binding that has failed in part still holds units, and its replacement will be whole.
        old = [b for b in bindings if not b.replaces and any(v.slot is not None for v in b.vans)]
        if unknown := profiles.keys() - {each.device_profile_name for each in old}:
            raise HypervisorError(f"Instance {self.uuid} has no binding of {min(unknown)!r}.")
        target = hostname or self._this_host()
        old = [
            b for b in old if b.device_profile_name in profiles or not same_host(b.hostname, target)
        ]
        with rollback_on_error(ROLLBACK_FAILED) as undo:
            return [
                self._bind_with_unspent_uuid(
                    str(uuid5(self._namespace, each.uuid)),
                    profiles.get(each.device_profile_name, each.device_profile_name),
                    self._bindings(),  # Afresh, as the bind before may have taken long.
                    undo,
                    wait=wait,
                    hostname=target,
                    numa_node=numa_node,
                    numa_policy=numa_policy,
                    replaces=each.uuid,
                )
                for each in old
            ]

    def confirm_move(self) -> None:
        """Release the old bindings. Their VANs must have been detached."""
        self._client.confirm_move(self.uuid)

    def revert_move(self) -> None:
        """Release the new bindings, after detaching those of their VANs that are on this host."""
        incoming = [van for van in self._client.vans(self.uuid) if van.incoming]
        self._attacher.detach(None, self._on_this_host(incoming))
        self._client.revert_move(self.uuid)

    def _preview_units(self, profile: str) -> Sequence[Mapping[str, Any]]:
        """Return the units that binding the profile would take, or none if that is not known."""
        if any(b.device_profile_name == profile and b.vans for b in self._bindings()):
            return []
        types = self._hypervisor.handle_types
        try:
            found = self._client.explain(profile, hostname=self._this_host(), handle_types=types)
        except ApiError:  # The caller's role may forbid it. The bind reports any other cause.
            return []
        return found.candidates[0].units if found.candidates else []

    def _bind_unless_held(self, profile: str, undo: UndoSteps, **options: Any) -> Binding:
        """Return the instance's binding of the profile, making it only if there is none."""
        known = self._bindings()
        held = [each for each in known if each.device_profile_name == profile]
        held.sort(key=lambda each: same_host(each.hostname, self._this_host()))
        # The last is one on this host, if there is any.
        uuid = held[-1].uuid if held else str(uuid5(self._namespace, profile))
        return self._bind_with_unspent_uuid(uuid, profile, known, undo, **options)

    def _bind_with_unspent_uuid(
        self, uuid: str, profile: str, known: Sequence[Binding], undo: UndoSteps, **options: Any
    ) -> Binding:
        """Bind with `uuid`, or with a UUID derived from it if that binding has been released.

        A released binding's UUID cannot be used again. Every caller derives the same next one.
        """
        while True:
            try:
                return self._bind_with_uuid(uuid, profile, known, undo, **options)
            except ApiError as error:
                if error.code != "released":
                    raise
            uuid = self._next_uuid(uuid, known)

    def _next_uuid(self, uuid: str, known: Sequence[Binding]) -> str:
        """Derive the binding UUID that follows `uuid`, skipping those known to be released.

        Each of those would cost a refused bind.
        """
        spent = {van.arq_uuid for van in self._client.vans(self.uuid, states=["Released"])}
        # A failed binding outlasts its VANs.
        spent -= {arq_uuids.first_arq_uuid(each.uuid, self.uuid) for each in known}
        while True:
            uuid = str(uuid5(self._namespace, f"after {uuid}"))
            if arq_uuids.first_arq_uuid(uuid, self.uuid) not in spent:
                return uuid

    def _bind_with_uuid(
        self, uuid: str, profile: str, known: Sequence[Binding], undo: UndoSteps, **options: Any
    ) -> Binding:
        """Make or resume the binding of this UUID, and wait for it. Raise unless it is bound."""
        host = options.setdefault("hostname", self._this_host())
        wait = options.setdefault("wait", BIND_TIMEOUT)
        before = next((each for each in known if each.uuid == uuid), None)
        if before and before.state == "Queued":
            raise HypervisorError(f"Binding {uuid} is still queued; wait for it, or release it.")
        if before and not same_host(before.hostname or host, host):
            raise HypervisorError(
                f"Binding {uuid} is on {before.hostname}, not on {host}; release or move it."
            )
        if before and before.state == "BindFailed" and not before.vans:
            self._client.release(uuid)
            before = None
        # A binding that another call began is not undone here: that call may be using it.
        if before is None:
            undo.append(partial(self.release, uuid))
        types = self._hypervisor.handle_types
        binding = self._client.bind(self.uuid, profile, uuid=uuid, handle_types=types, **options)
        if binding.state != "Bound":
            raise HypervisorError(
                f"{profile} was not bound within {wait:g} s; see the agent on {host}."
            )
        return binding

    def _vans_for_guest(self, held: Sequence[Van], *, anywhere: bool = False) -> list[Van]:
        """Return those of `held` that the guest should have, in order. Raise unless all are ready.

        They must also be on this host, unless `anywhere`.
        """
        vans = [van for van in held if van.slot is not None]
        bindings = self._bindings()
        incoming = [van for van in vans if van.incoming]
        if self._on_this_host(incoming):  # This is the destination of a move.
            replaced = {each.replaces for each in bindings}
            leaving = {van.uuid for b in bindings if b.uuid in replaced for van in b.vans}
            vans = [van for van in vans if van.uuid not in leaving]
            bindings = [each for each in bindings if each.uuid not in replaced]
        else:
            vans = [van for van in vans if not van.incoming] or incoming
        if not anywhere:
            self._require_on_this_host(vans)
        for van in vans:
            if van.state != "Ready":
                why = van.fault or "wait until its binding is Bound"
                raise HypervisorError(f"VAN {van.uuid} is {van.state}: {why}.")
        self._require_no_failure(bindings, has_units=bool(vans))
        if not vans:
            raise HypervisorError(
                f"Instance {self.uuid} has no accelerators; bind a profile first."
            )
        return sorted(vans, key=lambda van: van.slot or 0)

    def _require_no_failure(self, bindings: Sequence[Binding], *, has_units: bool) -> None:
        """Raise if a binding or an ARQ of the instance has failed, which no VAN would show."""
        for each in bindings:
            # A failed binding with no VANs left may have been replaced by another.
            if each.state == "BindFailed" and (each.vans or not has_units):
                raise HypervisorError(f"Binding {each.uuid} failed: {each.fault}; release it.")
        try:
            arqs = self._client.arqs(self.uuid)
        except ApiError as error:
            if error.status != 403:  # The service role sees none, and Nova made none of its own.
                raise
            return
        for arq in arqs:
            if arq.fault and not arq.binding_uuid:
                raise HypervisorError(f"Accelerator request {arq.uuid} failed: {arq.fault}.")

    def _require_on_this_host(self, vans: Sequence[Van]) -> None:
        for van in vans:
            host = self._this_host()
            if not same_host(van.hostname, host):
                raise HypervisorError(
                    f"VAN {van.uuid} is on {van.hostname}, and this hypervisor on {host}; "
                    "do this there, move the instance, or give this host's name in accel."
                )

    def _on_this_host(self, vans: Sequence[Van]) -> list[Van]:
        return [van for van in vans if same_host(van.hostname, self._this_host())]

    def _this_host(self) -> str:
        """Return this host's name in accel."""
        self._hostname = self._hostname or self._hypervisor.hostname()
        return self._hostname

    def _bindings(self) -> list[Binding]:
        return self._client.bindings(self.uuid)
