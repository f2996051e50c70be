"""The client of the REST API, with a method for each call."""

import time
from collections.abc import Callable, Collection, Mapping, Sequence
from itertools import islice
from typing import Any, Self
from uuid import uuid4

from accel import codec
from accel.client import environment, retries
from accel.client.errors import ApiError, BindError
from accel.client.projects import ProjectMethods
from accel.client.transport import Transport, without_none
from accel.client.types import (
    Arq,
    Attachment,
    Audit,
    Binding,
    Bitstream,
    Deployable,
    Device,
    Event,
    Explanation,
    FleetMap,
    Host,
    HostMap,
    Profile,
    QueuedBinding,
    Van,
)

IN_PROGRESS = ("Queued", "BindStarted")
QUEUE_POLL_INTERVAL = 1


class Client(ProjectMethods):
    """A client of one accel service. `url` may end in /v2 or not.

    Methods that return a list follow the pages, and return all of it.
    """

    def __init__(self, url: str, token: str | None = None, *, timeout: float = 30) -> None:
        self._api = Transport(url, token, timeout)
        self.url = self._api.url

    @classmethod
    def from_environment(cls) -> Self:
        """Connect through ACCEL_URL and ACCEL_TOKEN, the OS_* variables, or `accel serve`."""
        url, credentials = environment.locate_service()
        client = cls(url)
        client._api.credentials = credentials
        client._api.session.verify = environment.tls_verify_setting()
        return client

    def close(self) -> None:
        self._api.session.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_error: object) -> None:
        self.close()

    def create_profile(
        self, name: str, groups: Sequence[Mapping[str, str]], description: str | None = None
    ) -> Profile:
        body = [{"name": name, "groups": [dict(g) for g in groups], "description": description}]
        return self._api.parse(Profile, self._api.send("POST", ["device_profiles"], body))

    def profiles(self) -> list[Profile]:
        """List the device profiles."""
        return self._api.list_all(Profile, "device_profiles")

    def profile(self, name: str) -> Profile:
        """Read a device profile, by name or UUID."""
        return self._api.parse(
            Profile, self._api.send("GET", ["device_profiles", name]).get("device_profile")
        )

    def delete_profile(self, name: str) -> None:
        self._api.send("DELETE", ["device_profiles", name])

    def explain(
        self,
        profile: str,
        *,
        hostname: str | None = None,
        numa_node: int | None = None,
        numa_policy: str | None = None,
        limit: int | None = None,
        handle_types: Collection[str] = (),
        project_id: str | None = None,
    ) -> Explanation:
        """Return the best hosts for a profile now, and why it does not fit elsewhere."""
        query = {
            "device_profile_name": profile,
            "hostname": hostname,
            "numa_node": numa_node,
            "numa_policy": numa_policy,
            "limit": limit,
            "handle_types": ",".join(handle_types) or None,
            "project_id": project_id,
        }
        return self._api.parse(Explanation, self._api.send("GET", ["candidates"], wait=0, **query))

    def bind(
        self,
        instance_uuid: str,
        profile: str | None = None,
        *,
        wait: float = 300,
        uuid: str | None = None,
        hostname: str | None = None,
        numa_node: int | None = None,
        numa_policy: str | None = None,
        deployable_uuid: str | None = None,
        replaces: str | None = None,
        offer: str | None = None,
        scheduler: str | None = None,
        handle_types: Collection[str] = (),
        private_bitstreams: bool = False,
        more_deployable_uuids: Collection[str] = (),
        project_id: str | None = None,
        duration: int | None = None,
        queue: bool = False,
        queue_timeout: int | None = None,
    ) -> Binding:
        """Bind a profile to an instance, or raise BindError.

        The result is Bound, or BindStarted or Queued if `wait` seconds were not enough.
        Repeating the call with the same `uuid` binds nothing more.
        With `deployable_uuid` and `offer` it needs no profile, and binds one unit.
        With `handle_types` it takes only units whose handle is of one of those types.
        With a `scheduler` it loads only public bitstreams, unless `private_bitstreams` is set.
        It may then name `more_deployable_uuids`, to bind the whole cards of a partition together.
        An admin or a service may bind for another `project_id`. A `duration` in seconds makes
        the binding a lease. With `queue` it waits for room, for at most `queue_timeout` seconds.
        """
        body: dict[str, object] = {
            "uuid": uuid or str(uuid4()),
            "instance_uuid": instance_uuid,
            "device_profile_name": profile,
            "hostname": hostname,
            "numa_node": numa_node,
            "numa_policy": numa_policy,
            "deployable_uuid": deployable_uuid,
            "replaces": replaces,
            "offer": offer,
            "scheduler": scheduler,
        }
        # An older service refuses the fields that it does not know, even if they are null.
        body |= without_none(
            handle_types=list(handle_types) or None,
            private_bitstreams=private_bitstreams or None,
            more_deployable_uuids=list(more_deployable_uuids) or None,
            project_id=project_id,
            duration=duration,
            queue=queue or None,
            queue_timeout=queue_timeout,
        )
        deadline = time.monotonic() + wait
        reply = self._api.send("POST", ["bindings"], body, wait=0 if queue else wait)
        left = deadline - time.monotonic()
        # A 202 has only the UUID if the service could not read the binding back.
        if "state" not in reply or (reply["state"] in IN_PROGRESS and left > 0):
            made = self._api.parse(str, reply.get("uuid"))
            with retries.after_stored_write(f"Binding {made}"):
                binding = self.binding(made, wait=left)
        else:
            binding = self._api.parse(Binding, reply)
        if binding.state == "BindFailed":
            message = f"Binding {binding.uuid} failed: {binding.fault}."
            raise BindError(message, 409, "bind_failed", [str(binding.fault)])
        return binding

    def binding(self, uuid: str, *, wait: float = 0) -> Binding:
        """Read a binding, waiting up to `wait` seconds while it is queued or in progress."""
        deadline, held = time.monotonic() + wait, wait
        while True:
            binding = self._api.parse(Binding, self._api.send("GET", ["bindings", uuid], wait=held))
            left = deadline - time.monotonic()
            if binding.state not in IN_PROGRESS or left <= 0:
                return binding
            # A wait in the queue can take hours, and must not use up the service's wait slots.
            queued = binding.state == "Queued"
            time.sleep(min(left, QUEUE_POLL_INTERVAL if queued else 0.2))
            held = 0 if queued else max(0, deadline - time.monotonic())

    def bindings(
        self, instance_uuid: str | None = None, *, hostname: str | None = None
    ) -> list[Binding]:
        """List the bindings, or those of one instance or host."""
        return self._api.list_all(Binding, "bindings", instance=instance_uuid, hostname=hostname)

    def queue(self) -> list[QueuedBinding]:
        """List the queued bindings in their order, with the cards that are held back for each."""
        return self._api.list_all(QueuedBinding, "queue")

    def extend(self, binding_uuid: str, duration: int) -> Binding:
        """Add seconds to a lease: to its end, or to now if that has passed."""
        reply = self._api.send("POST", ["bindings", binding_uuid, "extend"], {"duration": duration})
        return self._api.parse(Binding, reply)

    def release(self, binding_uuid: str) -> None:
        """Release a binding's units, which are cleaned afterwards, or cancel a queued one."""
        self._api.send("DELETE", ["bindings", binding_uuid])

    def release_instance(self, instance_uuid: str) -> None:
        """Release all of the instance's bindings, if it has any."""
        self._api.send("DELETE", ["bindings"], instance=instance_uuid)

    def confirm_move(self, instance_uuid: str) -> None:
        """End an instance's move, if it has one, by releasing the replaced bindings."""
        self._api.send("POST", ["moves", instance_uuid, "confirm"])

    def revert_move(self, instance_uuid: str) -> None:
        """Undo an instance's move, if it has one, by releasing the replacements."""
        self._api.send("POST", ["moves", instance_uuid, "revert"])

    def arqs(self, instance_uuid: str | None = None) -> list[Arq]:
        """List the accelerator requests: those that Nova made, and those of bindings."""
        return self._api.list_all(Arq, "accelerator_requests", "arqs", instance=instance_uuid)

    def force_release(
        self, *, instance_uuid: str | None = None, arq: str | None = None, van: str | None = None
    ) -> None:
        """For admins: release an instance, an ARQ or a VAN, even one that Nova bound."""
        if van:
            self._api.send("DELETE", ["vans", van])
        else:
            query = {"instance": instance_uuid, "arqs": arq, "force": "true"}
            self._api.send("DELETE", ["accelerator_requests"], wait=0, **query)

    def vans(
        self,
        instance_uuid: str | None = None,
        *,
        hostname: str | None = None,
        states: Sequence[str] = (),
    ) -> list[Van]:
        """List the VANs, by default in every state but Released."""
        state = ",".join(states) or None
        return self._api.list_all(
            Van, "vans", instance=instance_uuid, hostname=hostname, state=state
        )

    def van(self, uuid: str) -> Van:
        return self._api.parse(Van, self._api.send("GET", ["vans", uuid]))

    def adopt(
        self,
        van_uuids: Sequence[str],
        instance_uuid: str,
        profile: str | None = None,
        *,
        project_id: str | None = None,
        scheduler: str | None = None,
        binding_uuid: str | None = None,
    ) -> list[Van]:
        """For admins: give VANs that have no owner to an instance, as one bind of the profile."""
        body = {
            "van_uuids": list(van_uuids),
            "instance_uuid": instance_uuid,
            "device_profile_name": profile,
            "project_id": project_id,
            "scheduler": scheduler,
            "binding_uuid": binding_uuid,
        }
        return self._api.parse(list[Van], self._api.send("POST", ["adoptions"], body).get("vans"))

    def set_attachment(self, van_uuid: str, attachment: Attachment) -> None:
        """Record that a guest has a VAN. `accel.hypervisor` changes the guest, and calls this."""
        self._api.send("PUT", ["vans", van_uuid, "attachment"], codec.dump(attachment))

    def clear_attachment(self, van_uuid: str, only: Attachment | None = None) -> None:
        """Record that no guest has a VAN. With `only`, a record of another guest stays."""
        named = {"hypervisor": only.hypervisor, "guest": only.guest} if only else {}
        self._api.send("DELETE", ["vans", van_uuid, "attachment"], wait=0, **named)

    def program(
        self,
        van_uuid: str,
        *,
        bitstream_id: str | None = None,
        function_name: str | None = None,
        wait: float = 300,
    ) -> Van:
        """Give a VAN that has its region to itself another bitstream, or raise BindError.

        The result is Ready, or Programming if `wait` seconds were not enough.
        """
        body = without_none(bitstream_id=bitstream_id, function_name=function_name)
        change = f"The new bitstream of VAN {van_uuid}"
        van = self._change_van(
            van_uuid, "program", body, wait, change, lambda van: van.state == "Programming"
        )
        if van.state not in ("Ready", "Programming"):
            why = van.fault or "another request released it meanwhile"
            raise BindError(f"VAN {van.uuid} is {van.state}: {why}.", 409, "bind_failed")
        return van

    def clean(self, van_uuid: str, *, wait: float = 300) -> Van:
        """Have a released VAN's cleaning tried again now.

        The result is Released if that worked, and `retrying` if `wait` seconds were not enough.
        """
        return self._clean_van(van_uuid, "clean", None, wait)

    def mark_clean(self, van_uuid: str, reason: str, *, wait: float = 300) -> Van:
        """Try a VAN's cleaning again, and free its place even if that fails.

        The place is not freed if the unit is still on the hardware. The result is as for `clean`.
        """
        return self._clean_van(van_uuid, "mark_clean", {"reason": reason}, wait)

    def history(
        self,
        instance_uuid: str | None = None,
        *,
        van_uuid: str | None = None,
        hostname: str | None = None,
        request_id: str | None = None,
        last: int | None = None,
    ) -> list[Event]:
        """List the events that match, or the `last` so many of them, oldest first."""
        query = {
            "instance": instance_uuid,
            "van": van_uuid,
            "hostname": hostname,
            "request_id": request_id,
        }
        newest_first = self._api.iter_items(Event, "history", None, sort_dir="desc", **query)
        return list(islice(newest_first, last))[::-1]

    def hosts(self) -> list[Host]:
        return self._api.list_all(Host, "hosts")

    def host(self, name: str) -> Host:
        return self._api.parse(Host, self._api.send("GET", ["hosts", name]))

    def drain_host(self, name: str, reason: str | None = None) -> None:
        """Keep new binds off a host. It keeps its units."""
        self._api.send("POST", ["hosts", name, "drain"], {"reason": reason})

    def resume_host(self, name: str) -> None:
        self._api.send("POST", ["hosts", name, "resume"])

    def choose_host(self, name: str, boot_id: str) -> None:
        """Of the machines that use this host name, make the one with this boot id the host."""
        self._api.send("POST", ["hosts", name, "choose"], {"boot_id": boot_id})

    def forget_host(self, name: str) -> None:
        """Remove a silent host on which no instance holds a unit."""
        self._api.send("DELETE", ["hosts", name])

    def devices(self, *, hostname: str | None = None) -> list[Device]:
        """List the cards of the fleet, or of one host."""
        return self._api.list_all(Device, "devices", hostname=hostname)

    def disable_device(self, uuid: str) -> None:
        """Keep new binds off a device. It keeps its units."""
        self._api.send("POST", ["devices", uuid, "disable"])

    def enable_device(self, uuid: str) -> None:
        self._api.send("POST", ["devices", uuid, "enable"])

    def clean_device(self, uuid: str, *, wait: float = 900) -> Device:
        """Erase an idle drive that is not known to be clean, so that it is offered.

        The result has a `cleaning_fault` if that failed, and is `cleaning` if the wait ran out.
        """
        deadline = time.monotonic() + wait
        reply = self._api.send("POST", ["devices", uuid, "clean"])
        with retries.after_stored_write(f"The order to erase device {uuid}"):
            device = self._api.parse(Device, reply)
            while device.cleaning and time.monotonic() < deadline:
                time.sleep(0.5)
                device = self._api.parse(Device, self._api.send("GET", ["devices", uuid]))
        return device

    def forget_device(self, uuid: str) -> None:
        """Remove a missing device on which no instance holds a unit."""
        self._api.send("DELETE", ["devices", uuid])

    def fleet(self) -> list[HostMap]:
        """List every host, with its cards, their units and its problems."""
        hosts = self.fleet_map().hosts
        if hosts is None:
            raise ApiError("Policy does not allow accel:fleet:get.", 403, "forbidden")
        return list(hosts)

    def fleet_map(self, *, hosts: bool = True) -> FleetMap:
        """Read as much of the map as the caller may see: the sharing and, if asked, the hosts."""
        pages = self._api.iter_pages("fleet", limit=None if hosts else 1)
        first, found = next(pages), None
        if hosts and not first.get("hosts_hidden"):
            lists = (self._api.parse(list[HostMap], page.get("hosts")) for page in [first, *pages])
            found = [host for each in lists for host in each]
        return FleetMap(hosts=found, sharing=first.get("sharing"))

    def traits(self) -> dict[str, list[str]]:
        """Return each resource class that a device has offered, with its traits."""
        return self._api.parse(
            dict[str, list[str]], self._api.send("GET", ["traits"]).get("traits")
        )

    def products(self) -> list[str]:
        """Return the product names that devices have had, which `accel:model` is matched with."""
        return self._api.parse(list[str], self._api.send("GET", ["traits"]).get("products", []))

    def deployables(self, *, hostname: str | None = None) -> list[Deployable]:
        return self._api.list_all(Deployable, "deployables", hostname=hostname)

    def bitstreams(self) -> list[Bitstream]:
        """List the bitstreams that the caller may use, and unusable ones with their `fault`."""
        return self._api.list_all(Bitstream, "bitstreams")

    def audit(
        self,
        hostname: str | None = None,
        *,
        seen: Mapping[str, Any] | None = None,
        repair: bool = False,
        skip: str | None = None,
    ) -> Audit:
        """Have the service compare its ledger with the hardware, Placement and Nova, once.

        `seen` holds the guests of `hostname`; `accel.hypervisor.audit` collects them.
        """
        body = {"seen": seen, "repair": repair} if seen or repair else None
        replies = self._api.iter_pages("audit", body, hostname=hostname, skip=skip)
        pages = [self._api.parse(Audit, each) for each in replies]
        return Audit(
            hosts=[name for page in pages for name in page.hosts],
            findings=[each for page in pages for each in page.findings],
            unchecked=list(dict.fromkeys(each for page in pages for each in page.unchecked)),
        )

    def _clean_van(self, uuid: str, verb: str, body: object, wait: float) -> Van:
        """POST `clean` or `mark_clean` to a VAN, and wait for its agent's answer."""
        change = f"The call to clean VAN {uuid}"
        return self._change_van(uuid, verb, body, wait, change, lambda van: van.retrying)

    def _change_van(
        self,
        uuid: str,
        verb: str,
        body: object,
        wait: float,
        change: str,
        is_in_progress: Callable[[Van], bool],
    ) -> Van:
        """POST an action to a VAN, and poll it until that has ended or `wait` runs out.

        `change` names the action in the error that is raised if its result cannot be read.
        """
        deadline = time.monotonic() + wait
        reply = self._api.send("POST", ["vans", uuid, verb], body, wait=wait)
        with retries.after_stored_write(change):
            van = self._api.parse(Van, reply) if "state" in reply else self.van(uuid)
            while is_in_progress(van) and time.monotonic() < deadline:
                time.sleep(0.2)
                van = self.van(uuid)
        return van
