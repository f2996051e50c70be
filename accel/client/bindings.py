"""The client's methods for bindings, their moves and accelerator requests."""

import time
from collections.abc import Collection
from uuid import UUID, uuid4

from accel.client import retries
from accel.client.errors import BindError
from accel.client.transport import Transport, without_none
from accel.client.types import (
    Arq,
    Binding,
    Destination,
    QueuedBinding,
)

IN_PROGRESS = ("Queued", "BindStarted")
QUEUE_POLL_INTERVAL = 1


class BindingMethods:
    """A base class of `Client`."""

    _api: Transport

    def bind(
        self,
        instance_uuid: str | UUID,
        profile: str | UUID | None = None,
        *,
        wait: float = 300,
        uuid: str | UUID | None = None,
        hostname: str | None = None,
        numa_node: int | None = None,
        numa_policy: str | None = None,
        deployable_uuid: str | UUID | None = None,
        replaces: str | UUID | None = None,
        offer: str | None = None,
        scheduler: str | None = None,
        handle_types: Collection[str] = (),
        private_bitstreams: bool = False,
        more_deployable_uuids: Collection[str | UUID] = (),
        project_id: str | None = None,
        duration: int | None = None,
        queue: bool = False,
        queue_timeout: int | None = None,
        allow_drained: bool = False,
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
        With `allow_drained`, an admin may bind on a drained host that the call names.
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
            allow_drained=allow_drained or None,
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

    def binding(self, uuid: str | UUID, *, wait: float = 0) -> Binding:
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
        self, instance_uuid: str | UUID | None = None, *, hostname: str | None = None
    ) -> list[Binding]:
        """List the bindings, or those of one instance or host."""
        return self._api.list_all(Binding, "bindings", instance=instance_uuid, hostname=hostname)

    def queue(self) -> list[QueuedBinding]:
        """List the queued bindings in their order, with the cards that are held back for each."""
        return self._api.list_all(QueuedBinding, "queue")

    def extend(self, binding_uuid: str | UUID, duration: int) -> Binding:
        """Add seconds to a lease: to its end, or to now if that has passed."""
        reply = self._api.send("POST", ["bindings", binding_uuid, "extend"], {"duration": duration})
        return self._api.parse(Binding, reply)

    def release(self, binding_uuid: str | UUID) -> None:
        """Release a binding's units, which are cleaned afterwards, or cancel a queued one."""
        self._api.send("DELETE", ["bindings", binding_uuid])

    def release_instance(self, instance_uuid: str | UUID) -> None:
        """Release all of the instance's bindings, if it has any."""
        self._api.send("DELETE", ["bindings"], instance=instance_uuid)

    def move(
        self, instance_uuid: str | UUID, hostname: str | None = None, *, wait: float = 300
    ) -> list[Binding]:
        """Replace all an instance's bindings with new ones on another host, or raise BindError.

        Without `hostname`, the service chooses. The old bindings stay until `confirm_move` or
        `revert_move`, and a repeat binds nothing more. The result has the new ones, which are
        Bound, or BindStarted if `wait` seconds were not enough. It is empty if the instance is on
        `hostname` already.
        """
        deadline = time.monotonic() + wait
        body = without_none(instance_uuid=instance_uuid, hostname=hostname)
        reply = self._api.send("POST", ["moves"], body, wait=wait)
        with retries.after_stored_write(f"The move of instance {instance_uuid}"):
            if "bindings" in reply:
                new = self._api.parse(list[Binding], reply["bindings"])
            else:  # The service could not read them back.
                new = [each for each in self.bindings(instance_uuid) if each.replaces]
            for n, each in enumerate(new):
                if each.state in IN_PROGRESS and (left := deadline - time.monotonic()) > 0:
                    new[n] = self.binding(each.uuid, wait=left)
        for each in new:
            if each.state == "BindFailed":
                message = f"The move to {each.hostname} failed: {each.fault}; revert it."
                raise BindError(message, 409, "bind_failed", [str(each.fault)])
        return new

    def destinations(self, hostname: str) -> list[Destination]:
        """For admins: find where a host's instances could all move, in this order.

        Nothing is reserved.
        """
        reply = self._api.send("POST", ["hosts", hostname, "destinations"])
        return self._api.parse(list[Destination], reply.get("destinations"))

    def confirm_move(self, instance_uuid: str | UUID) -> None:
        """End an instance's move, if it has one, by releasing the replaced bindings."""
        self._api.send("POST", ["moves", instance_uuid, "confirm"])

    def revert_move(self, instance_uuid: str | UUID) -> None:
        """Undo an instance's move, if it has one, by releasing the replacements."""
        self._api.send("POST", ["moves", instance_uuid, "revert"])

    def arqs(self, instance_uuid: str | UUID | None = None) -> list[Arq]:
        """List the accelerator requests: those that Nova made, and those of bindings."""
        return self._api.list_all(Arq, "accelerator_requests", "arqs", instance=instance_uuid)

    def force_release(
        self,
        *,
        instance_uuid: str | UUID | None = None,
        arq: str | UUID | None = None,
        van: str | UUID | None = None,
    ) -> None:
        """For admins: release an instance, an ARQ or a VAN, even one that Nova bound."""
        if van:
            self._api.send("DELETE", ["vans", van])
        else:
            query = {"instance": instance_uuid, "arqs": arq, "force": "true"}
            self._api.send("DELETE", ["accelerator_requests"], wait=0, **query)
