"""An instance's accelerators through its life, on any hypervisor."""

import uuid as uuids
from collections.abc import Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from typing import Any

from accel.client import ApiError, Binding, Client, Van
from accel.hypervisor.attachments import Attacher
from accel.hypervisor.base import Hypervisor, HypervisorError
from accel.hypervisor.rollback import UndoSteps, rollback_on_error
from accel.model import arq_uuids
from accel.model.hostnames import same_host

WAIT = 300
STILL_HELD = "What was bound meanwhile is still held"


class Instance:
    """An instance as one host sees it. Every call may be repeated, and one that fails is undone.

    `hostname` is this host's name in accel, if the hypervisor calls it something else.
    """

    def __init__(
        self, client: Client, uuid: str, hypervisor: Hypervisor, *, hostname: str | None = None
    ) -> None:
        try:
            self._namespace = uuids.UUID(uuid)
        except (TypeError, ValueError):  # A guest may have none.
            raise HypervisorError(f"An instance is named by a UUID, not by {uuid!r}.") from None
        self.uuid = str(self._namespace)
        self._client = client
        self._hypervisor = hypervisor
        self._hostname = hostname
        self._plugger = Attacher(client, hypervisor)

    def bind(
        self,
        profile: str,
        *,
        uuid: str | None = None,
        numa_node: int | None = None,
        numa_policy: str | None = None,
        wait: float = WAIT,
    ) -> Binding:
        """Bind the profile on this host, unless the instance has it already.

        It takes only units whose handles the hypervisor plugin accepts.
        For a further binding of the same profile, give it a `uuid`, which serves once.
        """
        options = {"numa_node": numa_node, "numa_policy": numa_policy, "wait": wait}
        with rollback_on_error(STILL_HELD) as undo:
            if uuid:
                return self._bind_as(uuid.lower(), profile, self._bindings(), undo, **options)
            return self._bind_once(profile, undo, **options)

    def bind_later(
        self,
        profile: str,
        *,
        uuid: str | None = None,
        numa_node: int | None = None,
        numa_policy: str | None = None,
        wait: float = WAIT,
    ) -> Future[Binding]:
        """As `bind`, in a thread, so that the caller can prepare other things meanwhile."""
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
        """What the guest should have here, in its order, or an error: never just a part.

        At the destination of a move, those are the new VANs.
        """
        return self._wanted(self._client.vans(self.uuid))

    def render(self) -> str:
        """The VANs as the hypervisor's configuration, at their addresses. Nothing is recorded."""
        vans = self._wanted(self._client.vans(self.uuid), anywhere=True)
        return self._hypervisor.render(vans, self._plugger.addresses(vans))

    def attach(self, guest: str, *, profile: str | None = None, readdress: bool = False) -> None:
        """Give the guest all its VANs, each at the address that its slot had before.

        `profile` is bound first. `readdress` lets those that the guest lacks go anywhere.
        """
        found = self._hypervisor.guest(guest)
        with rollback_on_error(STILL_HELD) as undo:
            if profile:
                self._hypervisor.check_before_bind(partial(self._would_take, profile))
                self._bind_once(profile, undo)
            held = self._client.vans(self.uuid)
            wanted = self._wanted(held)
            for van in self._here(held):
                if van.attachment and van.slot is not None and van not in wanted:
                    raise HypervisorError(f"VAN {van.uuid} is being replaced; detach it first.")
            self._plugger.attach(found, wanted, readdress=readdress)

    def detach(self, guest: str | None = None, *, vans: Sequence[str] | None = None) -> None:
        """Take all the VANs, or those of these UUIDs, from the guest. They stay bound.

        Without `guest` it goes by the record, and a guest that no longer exists has let go.
        """
        held, named = self._client.vans(self.uuid), {each.lower() for each in vans or ()}
        if unknown := named - {van.uuid for van in held}:
            raise HypervisorError(f"Instance {self.uuid} has no VAN {min(unknown)}.")
        chosen = [van for van in held if vans is None or van.uuid in named]
        if not (here := self._here(chosen)):
            self._require_here([van for van in chosen if van.attachment])
        self._plugger.detach(self._hypervisor.guest(guest) if guest else None, here)

    def release(self, binding: str | None = None) -> None:
        """Give up all the bindings, or the one of this UUID. An attached VAN prevents it."""
        if binding is None:
            self._client.release_instance(self.uuid)
        elif any(each.uuid == binding.lower() for each in self._bindings()):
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
        wait: float = WAIT,
    ) -> list[Binding]:
        """Bind a replacement on `hostname`, by default this host, for each binding elsewhere.

        Those whose profile is a key of `profiles` are replaced wherever they are, by its value.
        The old bindings stay until `confirm_move` or `revert_move`. A binding's NUMA wishes
        are not stored, so give them again.
        """
        bindings, profiles = self._bindings(), profiles or {}
        # One that has failed in part still holds units, and its replacement will be whole.
        old = [b for b in bindings if not b.replaces and any(v.slot is not None for v in b.vans)]
        if unknown := profiles.keys() - {each.device_profile_name for each in old}:
            raise HypervisorError(f"Instance {self.uuid} has no binding of {min(unknown)!r}.")
        target = hostname or self._host()
        old = [b for b in old if b.device_profile_name in profiles or not self._on(b, target)]
        with rollback_on_error(STILL_HELD) as undo:
            return [
                self._bind(
                    str(uuids.uuid5(self._namespace, each.uuid)),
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
        self._plugger.detach(None, self._here(incoming))
        self._client.revert_move(self.uuid)

    def _would_take(self, profile: str) -> Sequence[Mapping[str, Any]]:
        if any(b.device_profile_name == profile and b.vans for b in self._bindings()):
            return []
        types = self._hypervisor.handle_types
        try:
            found = self._client.explain(profile, hostname=self._host(), handle_types=types)
        except ApiError:  # The caller's role may forbid it. The bind reports any other cause.
            return []
        return found.candidates[0].units if found.candidates else []

    def _bind_once(self, profile: str, undo: UndoSteps, **options: Any) -> Binding:
        known = self._bindings()
        held = [each for each in known if each.device_profile_name == profile]
        held.sort(key=lambda each: self._on(each, self._host()))
        uuid = held[-1].uuid if held else str(uuids.uuid5(self._namespace, profile))
        return self._bind(uuid, profile, known, undo, **options)

    def _bind(
        self, uuid: str, profile: str, known: Sequence[Binding], undo: UndoSteps, **options: Any
    ) -> Binding:
        """A released binding's UUID is spent. Every caller derives the same successor."""
        while True:
            try:
                return self._bind_as(uuid, profile, known, undo, **options)
            except ApiError as error:
                if error.code != "released":
                    raise
            uuid = self._successor(uuid, known)

    def _successor(self, uuid: str, known: Sequence[Binding]) -> str:
        """It skips those that are seen to be spent, each of which would cost a refused bind."""
        spent = {van.arq_uuid for van in self._client.vans(self.uuid, states=["Released"])}
        # A failed binding outlasts its VANs.
        spent -= {arq_uuids.first_arq_uuid(each.uuid, self.uuid) for each in known}
        while True:
            uuid = str(uuids.uuid5(self._namespace, f"after {uuid}"))
            if arq_uuids.first_arq_uuid(uuid, self.uuid) not in spent:
                return uuid

    def _bind_as(
        self, uuid: str, profile: str, known: Sequence[Binding], undo: UndoSteps, **options: Any
    ) -> Binding:
        host, wait = options.setdefault("hostname", self._host()), options.setdefault("wait", WAIT)
        before = next((each for each in known if each.uuid == uuid), None)
        if before and not self._on(before, host):
            raise HypervisorError(
                f"Binding {uuid} is on {before.hostname}, not on {host}; release or move it."
            )
        if before and before.state == "BindFailed" and not before.vans:
            self._client.release(uuid)
            before = None
        # One that another call began is that call's to undo: it may be waiting, or using it.
        if before is None:
            undo.append(partial(self.release, uuid))
        types = self._hypervisor.handle_types
        binding = self._client.bind(self.uuid, profile, uuid=uuid, handle_types=types, **options)
        if binding.state != "Bound":
            raise HypervisorError(
                f"{profile} was not bound within {wait:g} s; see the agent on {host}."
            )
        return binding

    def _wanted(self, held: Sequence[Van], *, anywhere: bool = False) -> list[Van]:
        vans, bindings = [van for van in held if van.slot is not None], self._bindings()
        incoming = [van for van in vans if van.incoming]
        if incoming and self._here(incoming):
            replaced = {each.replaces for each in bindings}
            leaving = {van.uuid for b in bindings if b.uuid in replaced for van in b.vans}
            vans = [van for van in vans if van.uuid not in leaving]
            bindings = [each for each in bindings if each.uuid not in replaced]
        else:
            vans = [van for van in vans if not van.incoming] or incoming
        if not anywhere:
            self._require_here(vans)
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
        """A request that has failed has no VAN to show it."""
        for each in bindings:
            # Once it is clean, another binding may have taken its place.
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

    def _require_here(self, vans: Sequence[Van]) -> None:
        for van in vans:
            if not self._on(van, self._host()):
                raise HypervisorError(
                    f"VAN {van.uuid} is on {van.hostname}, and this hypervisor on {self._host()}; "
                    "do this there, move the instance, or give this host's name in accel."
                )

    def _here(self, vans: Sequence[Van]) -> list[Van]:
        return [van for van in vans if self._on(van, self._host())]

    def _on(self, record: Van | Binding, host: str) -> bool:
        return same_host(record.hostname, host)

    def _host(self) -> str:
        self._hostname = self._hostname or self._hypervisor.hostname()
        return self._hostname

    def _bindings(self) -> list[Binding]:
        return self._client.bindings(self.uuid)
