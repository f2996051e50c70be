"""The client's methods for VANs."""

import time
from collections.abc import Callable, Sequence
from uuid import UUID

from accel import codec
from accel.client import retries
from accel.client.errors import BindError
from accel.client.transport import Transport, without_none
from accel.client.types import (
    Attachment,
    Van,
)


class VanMethods:
    """A base class of `Client`."""

    _api: Transport

    def vans(
        self,
        instance_uuid: str | UUID | None = None,
        *,
        hostname: str | None = None,
        states: Sequence[str] = (),
        guest: str | None = None,
    ) -> list[Van]:
        """List the VANs, by default in every state but Released. `guest` is an attachment's."""
        state = ",".join(states) or None
        return self._api.list_all(
            Van, "vans", instance=instance_uuid, hostname=hostname, state=state, guest=guest
        )

    def van(self, uuid: str | UUID) -> Van:
        return self._api.parse(Van, self._api.send("GET", ["vans", uuid]))

    def adopt(
        self,
        van_uuids: Sequence[str | UUID],
        instance_uuid: str | UUID,
        profile: str | UUID | None = None,
        *,
        project_id: str | None = None,
        scheduler: str | None = None,
        binding_uuid: str | UUID | None = None,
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

    def set_attachment(self, van_uuid: str | UUID, attachment: Attachment) -> None:
        """Record that a guest has a VAN. `accel.hypervisor` changes the guest, and calls this."""
        self._api.send("PUT", ["vans", van_uuid, "attachment"], codec.dump(attachment))

    def clear_attachment(self, van_uuid: str | UUID, only: Attachment | None = None) -> None:
        """Record that no guest has a VAN. With `only`, a record of another guest stays."""
        named = {"hypervisor": only.hypervisor, "guest": only.guest} if only else {}
        self._api.send("DELETE", ["vans", van_uuid, "attachment"], wait=0, **named)

    def program(
        self,
        van_uuid: str | UUID,
        *,
        bitstream_id: str | UUID | None = None,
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

    def clean(self, van_uuid: str | UUID, *, wait: float = 300) -> Van:
        """Have a released VAN's cleaning tried again now.

        The result is Released if that worked, and `retrying` if `wait` seconds were not enough.
        """
        return self._clean_van(van_uuid, "clean", None, wait)

    def mark_clean(self, van_uuid: str | UUID, reason: str, *, wait: float = 300) -> Van:
        """Try a VAN's cleaning again, and free its place even if that fails.

        The place is not freed if the unit is still on the hardware. The result is as for `clean`.
        """
        return self._clean_van(van_uuid, "mark_clean", {"reason": reason}, wait)

    def _clean_van(self, uuid: str | UUID, verb: str, body: object, wait: float) -> Van:
        """POST `clean` or `mark_clean` to a VAN, and wait for its agent's answer."""
        change = f"The call to clean VAN {uuid}"
        return self._change_van(uuid, verb, body, wait, change, lambda van: van.retrying)

    def _change_van(
        self,
        uuid: str | UUID,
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
