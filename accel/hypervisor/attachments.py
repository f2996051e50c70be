"""Attaches and detaches VANs, changing the guest and the ledger's attachment records together.

A VAN's attachment is recorded before it is plugged, and cleared after it is unplugged. So whenever
this process dies, the ledger refuses to release anything that the guest may have.
"""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial

from accel.client import Attachment, Client, Van
from accel.hypervisor.base import Guest, Hypervisor, HypervisorError, UnknownGuest
from accel.hypervisor.rollback import rollback_on_error

ROLLBACK_FAILED = "It could not be undone, so repeat it or detach"


class Attacher:
    def __init__(self, client: Client, hypervisor: Hypervisor) -> None:
        self._client = client
        self._hypervisor = hypervisor

    def stored_addresses(self, vans: Sequence[Van]) -> dict[str, str]:
        """Return, by VAN UUID, the guest addresses that the ledger keeps for this hypervisor."""
        name = self._hypervisor.name
        return {van.uuid: van.guest_addresses[name] for van in vans if name in van.guest_addresses}

    def attach(self, guest: Guest, vans: Sequence[Van], *, readdress: bool = False) -> None:
        """Record the VANs as attached to the guest and plug them in, or undo it all.

        With `readdress`, a VAN that the guest lacks need not get its stored address.
        """
        plugin, record = self._hypervisor, self._client.set_attachment
        here = Attachment(
            hypervisor=plugin.name,
            location=plugin.location(),
            guest=guest.name,
            guest_uuid=guest.instance_uuid,
        )
        devices = [*vans, *(each for van in vans for each in plugin.companions(van))]
        missing = [van for van in devices if plugin.source(van) not in _addresses_by_source(guest)]
        for van in vans:
            self._require_no_other_guest(van, guest)
        keep_address = [van for van in vans if not (readdress and van in missing)]
        addresses = self.stored_addresses(keep_address)
        with plugin.changing(guest.name), rollback_on_error(ROLLBACK_FAILED) as undo:
            for van in vans:
                if van.attachment and self._is_about(van.attachment, guest):
                    continue
                if van.attachment:  # Its guest has gone, or has been renamed.
                    undo.append(partial(record, van.uuid, van.attachment))
                    self._client.clear_attachment(van.uuid, van.attachment)
                undo.append(partial(self._client.clear_attachment, van.uuid, here))
                record(van.uuid, here)
            addresses |= plugin.choose_addresses(guest.name, devices, addresses)
            for van in devices:
                reserved = {at for uuid, at in addresses.items() if uuid != van.uuid}
                if van in missing:  # Beforehand, as an interrupt may come once it is plugged.
                    undo.append(partial(plugin.after_detach, van))
                    undo.append(partial(plugin.detach, guest.name, van))
                addresses[van.uuid] = plugin.attach(
                    guest.name, van, addresses.get(van.uuid), reserved
                )
            plugin.after_attach(guest.name, devices)
            # Last, so that a run that fails leaves no address behind.
            for van in vans:
                record(van.uuid, replace(here, address=addresses[van.uuid]))

    def detach(self, guest: Guest | None, vans: Sequence[Van]) -> None:
        """Unplug the VANs and clear their attachments.

        With no guest given, each VAN is taken from the guest that its attachment names.
        """
        holders: dict[str, tuple[Guest, list[Van]]] = {}
        guestless = []
        for van in vans:
            if guest:
                self._require_no_other_guest(van, guest)
            holder = guest or self._recorded_guest(van)
            if holder is None:
                guestless.append(van)
            elif van.attachment or self.source_or_none(van):
                holders.setdefault(holder.name, (holder, []))[1].append(van)
        for holder, held in holders.values():
            self._unplug(holder, held)
        for van in guestless:
            if van.attachment:
                self._client.clear_attachment(van.uuid, van.attachment)
        # Last, as a detach that is undone leaves the VAN as it was.
        for van in vans:
            for each in (van, *self._hypervisor.companions(van)):
                self._hypervisor.after_detach(each)

    def source_or_none(self, van: Van) -> str | None:
        """Return the host's name for the VAN's device, or None if no guest here can have it."""
        try:
            return self._hypervisor.source(van)
        except HypervisorError:
            return None

    def _unplug(self, guest: Guest, vans: Sequence[Van]) -> None:
        """Take the VANs from one guest and clear their attachments, or undo it all."""
        plugin, before = self._hypervisor, _addresses_by_source(guest)
        marks = {device.source: device.van_uuid for device in guest.devices}
        with plugin.changing(guest.name), rollback_on_error(ROLLBACK_FAILED) as undo:
            for van in vans:
                bound = van.slot is not None
                for each in (van, *plugin.companions(van)):
                    source = plugin.source(each)
                    # A released VAN's device may by now be another VAN's, in the same guest.
                    if bound or marks.get(source) in (None, each.uuid):
                        plugin.detach(guest.name, each)
                    if bound and source in before:
                        undo.append(partial(plugin.attach, guest.name, each, before[source], ()))
                # Cleared at once, or an audit would attach it again during the next detach.
                if van.attachment:
                    if bound:
                        undo.append(partial(self._client.set_attachment, van.uuid, van.attachment))
                    self._client.clear_attachment(van.uuid, van.attachment)

    def _require_no_other_guest(self, van: Van, guest: Guest) -> None:
        """Raise HypervisorError if the VAN is attached to a guest other than this one."""
        if van.attachment and self._is_about(van.attachment, guest):
            return
        holder = self._recorded_guest(van)
        if holder and holder.name != guest.name:
            raise HypervisorError(
                f"VAN {van.uuid} is attached to {holder.name!r}; detach it from there first."
            )

    def _is_about(self, record: Attachment, guest: Guest) -> bool:
        """Return whether the attachment names this guest, and not an earlier one of its name."""
        plugin = self._hypervisor
        recorded = (record.hypervisor, record.location, record.guest)
        if recorded != (plugin.name, plugin.location(), guest.name):
            return False
        return record.guest_uuid is None or guest.instance_uuid in (None, record.guest_uuid)

    def _recorded_guest(self, van: Van) -> Guest | None:
        """Return the guest that the VAN is recorded on, even if renamed, or None if it is gone.

        Raise HypervisorError if the VAN was attached through another hypervisor.
        """
        plugin, record = self._hypervisor, van.attachment
        if record is None:
            return None
        if record.hypervisor == plugin.name:
            with suppress(UnknownGuest):
                guest = plugin.guest(record.guest)
                if self._is_about(record, guest) or _has_marked_device(guest, van):
                    return guest
        if (record.hypervisor, record.location) != (plugin.name, plugin.location()):
            where = f" at {record.location}" if record.location else ""
            raise HypervisorError(
                f"VAN {van.uuid} was attached through {record.hypervisor}{where}; detach it there."
            )
        if not plugin.lists_stopped_guests:
            return None
        for guest in plugin.guests():
            if _has_marked_device(guest, van) or guest.instance_uuid == (record.guest_uuid or ""):
                return guest
        return None


def _addresses_by_source(guest: Guest) -> dict[str, str | None]:
    """Return the guest's address of each of its devices, by the host's name for the device."""
    return {device.source: device.address for device in guest.devices}


def _has_marked_device(guest: Guest, van: Van) -> bool:
    """Return whether one of the guest's devices is marked with the VAN's UUID."""
    return any(device.van_uuid == van.uuid for device in guest.devices)
