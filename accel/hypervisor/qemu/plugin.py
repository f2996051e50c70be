"""The qemu plugin: gives VANs to a QEMU that nothing else manages, by arguments or over QMP."""

import os
import uuid
from collections.abc import Collection, Mapping, Sequence
from contextlib import AbstractContextManager, suppress
from pathlib import Path
from typing import ClassVar

from accel.client import Van
from accel.hypervisor import vfio
from accel.hypervisor.base import Guest, GuestDevice, Hypervisor, HypervisorError, UnknownGuest
from accel.hypervisor.qemu import arguments
from accel.hypervisor.qemu.arguments import Address
from accel.hypervisor.qemu.machine import QemuMachine
from accel.hypervisor.qemu.monitor import Monitor, QmpCommandError
from accel.model.handles import MDEV, PCI


class Qemu(Hypervisor):
    name = "qemu"
    options: ClassVar[Mapping[str, Collection[str] | range]] = {
        "machine": ("q35", "pc"),
        "display": ("off", "on"),
        "timeout": range(1, 3601),
        "qmp_timeout": range(1, 3601),
    }
    handle_types = (PCI, MDEV)

    def source(self, van: Van) -> str:
        return vfio.source(van)

    def render(self, vans: Sequence[Van], addresses: Mapping[str, str]) -> str:
        machine = self.settings.get("machine", "q35")
        places = {
            van.uuid: Address.parse(addresses[van.uuid]) for van in vans if van.uuid in addresses
        }
        for van in vans:
            if van.uuid not in places:
                places[van.uuid] = _default_address(van, machine, places.values())
        ports = arguments.root_ports(places.values()) if machine == "q35" else []
        devices = [
            arguments.device_properties(van, places[van.uuid], self.settings) for van in vans
        ]
        return arguments.command_line([*ports, *devices])

    def guest(self, name: str) -> Guest:
        with self._monitor(name) as monitor:
            instance = uuid.UUID(monitor.call("query-uuid")["UUID"])
            devices = tuple(
                GuestDevice(source, address=str(device.address), van_uuid=device.van_uuid)
                for source, device in QemuMachine(monitor).host_devices().items()
            )
        given = str(instance) if instance.int else None  # Without -uuid, it is all zeros.
        return Guest(
            str(self._socket_path(name)), instance_uuid=given, running=True, devices=devices
        )

    def guests(self) -> list[Guest]:
        remedy = "give the directory of QMP sockets as the connection"
        if not self.connection:
            raise HypervisorError(f"QEMU keeps no list of guests; {remedy}.")
        try:
            names = sorted(p.name for p in Path(self.connection).iterdir() if p.is_socket())
        except OSError as error:
            raise HypervisorError(f"QEMU's guests cannot be listed: {error}; {remedy}.") from error
        found = []
        for name in names:
            with suppress(UnknownGuest):  # A QEMU that is killed leaves its socket behind.
                found.append(self.guest(name))
        return found

    def attach(self, guest: str, van: Van, address: str | None, reserved: Collection[str]) -> str:
        source = self.source(van)
        with self._monitor(guest) as monitor:
            machine = QemuMachine(monitor)
            if held := machine.host_devices().get(source):
                return str(held.address)
            place = _choose_address(guest, machine, van, address, reserved)
            try:
                monitor.call("device_add", arguments.device_properties(van, place, self.settings))
            except QmpCommandError as error:
                raise HypervisorError(
                    f"QEMU could not attach VAN {van.uuid} to guest {guest!r}: {error.reason}; "
                    "fix that and attach again (`accel audit` shows who holds a device)."
                ) from error
            if held := QemuMachine(monitor).host_devices().get(source):
                return str(held.address)
        raise HypervisorError(f"Guest {guest!r} ejected VAN {van.uuid} at once; see its log.")

    def detach(self, guest: str, van: Van) -> None:
        source = self.source(van)
        with self._monitor(guest) as monitor:
            held = QemuMachine(monitor).host_devices().get(source)
            if held is None:
                return
            # A request cannot be withdrawn, so none is made that cannot be answered.
            if not monitor.call("query-status")["running"]:
                raise vfio.guest_paused_error(guest, van)
            try:
                monitor.call("device_del", {"id": held.path})
            except QmpCommandError as error:
                # An earlier request may be pending, or have been answered just now.
                # QEMU has no error class for the former, so only its wording shows that.
                pending = "process of unplug" in error.reason
                if not pending and error.error_class != "DeviceNotFound":
                    raise HypervisorError(
                        f"QEMU could not detach VAN {van.uuid} from guest {guest!r}: "
                        f"{error.reason}; stop the guest instead."
                    ) from error
            seconds = int(self.settings.get("timeout", 60))
            if not monitor.wait_for_deletion(held.path, seconds):
                raise vfio.unplug_timeout_error(guest, van, seconds)

    def _monitor(self, guest: str) -> AbstractContextManager[Monitor]:
        """Return a context that connects to the guest's QMP socket."""
        return Monitor.open(self._socket_path(guest), int(self.settings.get("qmp_timeout", 30)))

    def _socket_path(self, guest: str) -> Path:
        """Return the absolute path of the guest's QMP socket.

        That is the guest's name in the ledger, so it must mean the same to every caller.
        """
        return Path(os.path.abspath(guest if "/" in guest else Path(self.connection or "", guest)))


def _default_address(van: Van, machine: str, taken: Collection[Address]) -> Address:
    """Return the address for the VAN's slot, or the next one that no other VAN has taken."""
    slot = van.slot or 0
    while (place := Address.of_slot(slot, machine)) in taken:
        slot += 1
    if place is None:
        raise HypervisorError(
            f"A {machine} machine has no place for VAN {van.uuid}, in slot {van.slot}; "
            "give the instance fewer accelerators."
        )
    return place


def _choose_address(
    guest: str, machine: QemuMachine, van: Van, address: str | None, reserved: Collection[str]
) -> Address:
    """Return where to hot-plug the VAN: at `address` if given, or else at a free one."""
    free = machine.free_addresses()
    if address:
        place = Address.parse(address)
        if place not in free:
            raise HypervisorError(
                f"Guest {guest!r} must have the device at {address}, as before, but that is taken "
                "or missing; free it, or start QEMU with the ports that it had."
            )
        return place
    free = [place for place in free if str(place) not in reserved]
    if not free:
        raise HypervisorError(
            f"Guest {guest!r} has no free port; start QEMU with the arguments of `accel render`, "
            "or with a spare `-device pcie-root-port,id=NAME,chassis=NUMBER`."
        )
    own = Address.of_slot(van.slot, machine.machine_type())
    return own if own in free else free[0]
