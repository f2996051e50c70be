"""Changes a guest and the record of its attachments together.

A VAN is recorded before it is plugged, and cleared after it has gone. So whenever this
process dies, the ledger refuses to release anything that the guest may have.
"""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial

from accel.client import Attachment, Client, Van
from accel.hypervisor.base import Guest, Hypervisor, HypervisorError, UnknownGuest
from accel.hypervisor.rollback import rollback_on_error

HALF_DONE = "It could not be undone, so repeat it or detach"


class Attacher:
    def __init__(self, client: Client, hypervisor: Hypervisor) -> None:
        self._client = client
        self._hypervisor = hypervisor

    def addresses(self, vans: Sequence[Van]) -> dict[str, str]:
        name = self._hypervisor.name
        return {van.uuid: van.guest_addresses[name] for van in vans if name in van.guest_addresses}

    def attach(self, guest: Guest, vans: Sequence[Van], *, readdress: bool = False) -> None:
        plugin, record = self._hypervisor, self._client.set_attachment
        here = Attachment(
            hypervisor=plugin.name,
            location=plugin.location(),
            guest=guest.name,
            guest_uuid=guest.instance_uuid,
        )
        lacking = [van for van in vans if plugin.source(van) not in _addresses(guest)]
        for van in vans:
            self._require_no_other(van, guest)
        addresses = self.addresses([van for van in vans if not (readdress and van in lacking)])
        with plugin.changing(guest.name), rollback_on_error(HALF_DONE) as undo:
            for van in vans:
                if van.attachment and self._names(van.attachment, guest):
                    continue
                if van.attachment:  # Its guest has gone, or has been renamed.
                    undo.append(partial(record, van.uuid, van.attachment))
                    self._client.clear_attachment(van.uuid, van.attachment)
                undo.append(partial(self._client.clear_attachment, van.uuid, here))
                record(van.uuid, here)
            for van in vans:
                reserved = {at for uuid, at in addresses.items() if uuid != van.uuid}
                if van in lacking:  # First, as an interrupt may come when it is already in.
                    undo.append(partial(plugin.detach, guest.name, van))
                addresses[van.uuid] = plugin.attach(
                    guest.name, van, addresses.get(van.uuid), reserved
                )
            # Last, so that a run that fails leaves no address behind.
            for van in vans:
                record(van.uuid, replace(here, address=addresses[van.uuid]))

    def detach(self, guest: Guest | None, vans: Sequence[Van]) -> None:
        """With no guest given, each VAN is taken from the one that its record names."""
        holders: dict[str, tuple[Guest, list[Van]]] = {}
        deserted = []
        for van in vans:
            if guest:
                self._require_no_other(van, guest)
            if not (holder := guest or self._holder(van)):
                deserted.append(van)
            elif van.attachment or self.source(van):
                holders.setdefault(holder.name, (holder, []))[1].append(van)
        for holder, held in holders.values():
            self._unplug(holder, held)
        for van in deserted:
            if van.attachment:
                self._client.clear_attachment(van.uuid, van.attachment)

    def source(self, van: Van) -> str | None:
        """None for a VAN that no guest here can have."""
        try:
            return self._hypervisor.source(van)
        except HypervisorError:
            return None

    def _unplug(self, guest: Guest, vans: Sequence[Van]) -> None:
        plugin, before = self._hypervisor, _addresses(guest)
        marks = {device.source: device.van_uuid for device in guest.devices}
        with plugin.changing(guest.name), rollback_on_error(HALF_DONE) as undo:
            for van in vans:
                source, bound = plugin.source(van), van.slot is not None
                # A released VAN's device may by now be another VAN's, in the same guest.
                if bound or marks.get(source) in (None, van.uuid):
                    plugin.detach(guest.name, van)
                if bound and source in before:
                    undo.append(partial(plugin.attach, guest.name, van, before[source], ()))
                # At once, or an audit would put it back while the next one is awaited.
                if van.attachment:
                    if bound:
                        undo.append(partial(self._client.set_attachment, van.uuid, van.attachment))
                    self._client.clear_attachment(van.uuid, van.attachment)

    def _require_no_other(self, van: Van, guest: Guest) -> None:
        if van.attachment and self._names(van.attachment, guest):
            return
        if (holder := self._holder(van)) and holder.name != guest.name:
            raise HypervisorError(
                f"VAN {van.uuid} is attached to {holder.name!r}; detach it from there first."
            )

    def _names(self, record: Attachment, guest: Guest) -> bool:
        """A guest's name may have passed to another."""
        plugin = self._hypervisor
        named = (record.hypervisor, record.location, record.guest)
        return named == (plugin.name, plugin.location(), guest.name) and (
            record.guest_uuid is None or guest.instance_uuid in (None, record.guest_uuid)
        )

    def _holder(self, van: Van) -> Guest | None:
        """The guest that its record is about, under whatever name. None if that has gone."""
        plugin, record = self._hypervisor, van.attachment
        if record is None:
            return None
        if record.hypervisor == plugin.name:
            with suppress(UnknownGuest):
                guest = plugin.guest(record.guest)
                if self._names(record, guest) or _is_marked(guest, van):
                    return guest
        if (record.hypervisor, record.location) != (plugin.name, plugin.location()):
            where = f" at {record.location}" if record.location else ""
            raise HypervisorError(
                f"VAN {van.uuid} was attached through {record.hypervisor}{where}; detach it there."
            )
        for guest in plugin.guests() if plugin.lists_stopped_guests else ():
            if _is_marked(guest, van) or guest.instance_uuid == (record.guest_uuid or ""):
                return guest
        return None


def _addresses(guest: Guest) -> dict[str, str | None]:
    return {device.source: device.address for device in guest.devices}


def _is_marked(guest: Guest, van: Van) -> bool:
    return any(device.van_uuid == van.uuid for device in guest.devices)
