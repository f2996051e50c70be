"""The qemu plugin: gives VANs to a QEMU that nothing else manages, by arguments or over QMP."""

import os
import uuid
from collections.abc import Collection, Mapping, Sequence
from contextlib import AbstractContextManager, suppress
from pathlib import Path
from typing import ClassVar

from accel.client import Van
from accel.hypervisor import bars, guest_pci, switches, vfio
from accel.hypervisor.base import Guest, GuestDevice, HypervisorError, UnknownGuest
from accel.hypervisor.guest_pci import GuestPci, Remedies
from accel.hypervisor.qemu import arguments
from accel.hypervisor.qemu.arguments import Address
from accel.hypervisor.qemu.machine import QemuMachine
from accel.hypervisor.qemu.monitor import Monitor, QmpCommandError
from accel.model.handles import MDEV, PCI

REMEDIES = Remedies(
    window="start QEMU with the device, by the arguments of `accel render`; "
    "with the setting reserve_gb, those also reserve root ports' windows for later hot-plugs",
    hole="start QEMU with the device, or with a larger -global i440FX-pcihost.pci-hole64-size",
    address_bits="start QEMU with more address bits, as by -cpu host or phys-bits=N; "
    "an OVMF older than 202211 also needs -fw_cfg name=opt/ovmf/X-PciMmio64Mb,string=MIB",
)


class Qemu(vfio.VfioHypervisor):
    name = "qemu"
    options: ClassVar[Mapping[str, Collection[str] | range]] = {
        **vfio.VfioHypervisor.options,
        "machine": ("q35", "pc"),
        "qmp_timeout": range(1, 3601),
    }
    handle_types = (PCI, MDEV)

    def source(self, van: Van) -> str:
        return vfio.source(van)

    def render(self, vans: Sequence[Van], addresses: Mapping[str, str]) -> str:
        machine, vans = self.settings.get("machine", "q35"), vfio.with_companions(vans)
        places = {
            van.uuid: Address.parse(addresses[van.uuid]) for van in vans if van.uuid in addresses
        }
        if machine == "q35" and self._uses_switches:
            places |= _behind_new_switches(vans, places)
        for van in vans:
            if van.uuid not in places:
                places[van.uuid] = _default_address(van, machine, places.values())
        needed = {places[van.uuid]: self._bars(self.source(van)) for van in vans}
        ports = []
        if machine == "q35":
            ports = arguments.root_ports(places.values())
            ports = arguments.with_reserves(ports, needed, self._reserve_gb)
            ports += arguments.switch_ports(places.values(), len(ports))
        devices = [
            arguments.device_properties(van, places[van.uuid], self.settings) for van in vans
        ]
        width = arguments.address_bits(needed.values(), self._reserve_gb)
        return arguments.command_line([*ports, *devices], width)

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

    def choose_addresses(
        self, guest: str, vans: Sequence[Van], addresses: Mapping[str, str]
    ) -> Mapping[str, str]:
        if not (self._uses_switches and switches.any_behind_switch(vans)):
            return {}
        with self._monitor(guest) as monitor:
            machine, pci = QemuMachine(monitor), GuestPci(monitor.ask, REMEDIES)
            present, free = machine.host_devices(), machine.free_addresses()
        held = {uuid: Address.parse(text).port for uuid, text in addresses.items()}
        held |= {v.uuid: d.address.port for v in vans if (d := present.get(self.source(v)))}
        chosen = switches.choose_ports(
            vans,
            held,
            (port for each in free if (port := each.port) and port not in held.values()),
            lambda shape, van: None,
            lambda van, port: pci.port_holds(
                Address.of_port(port).bus, self._bars(self.source(van))
            ),
        )
        return {uuid: str(Address.of_port(port)) for uuid, port in chosen.items()}

    def attach(self, guest: str, van: Van, address: str | None, reserved: Collection[str]) -> str:
        source = self.source(van)
        with self._monitor(guest) as monitor:
            machine = QemuMachine(monitor)
            if held := machine.host_devices().get(source):
                return str(held.address)
            places = _candidates(guest, machine, van, address, reserved)
            place = places[0]
            if bars.are_large(needed := self._bars(source)):
                pci = GuestPci(monitor.ask, REMEDIES)
                place = next((each for each in places if pci.port_holds(each.bus, needed)), place)
                pci.require_room(guest, van, place.bus, needed)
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
            if not monitor.wait_for_deletion(held.path, self._timeout):
                raise vfio.unplug_timeout_error(guest, van, self._timeout)

    def _check_guest(self, guest: str, vans: Sequence[Van]) -> None:
        with self._monitor(guest) as monitor:
            machine = QemuMachine(monitor)
            present = machine.host_devices()
            held = [(van, device) for van in vans if (device := present.get(self.source(van)))]
            by_id = {device.id: van for van, device in held}
            guest_pci.require_mappable(guest, monitor.ask, REMEDIES, by_id, self._timeout)
            if self._uses_switches and machine.machine_type() == "q35":
                ports = {van.uuid: device.address.port for van, device in held}
                switches.warn_if_apart(guest, vans, ports)

    def _cpu_set(self, guest: str) -> Collection[int]:
        with self._monitor(guest) as monitor:
            threads = [cpu["thread-id"] for cpu in monitor.call("query-cpus-fast")]
        try:
            return {cpu for thread in threads for cpu in os.sched_getaffinity(thread)}
        except OSError as error:
            raise HypervisorError(
                f"The CPUs of guest {guest!r} cannot be read ({error}); set irqs=node."
            ) from error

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


def _behind_new_switches(vans: Sequence[Van], places: Mapping[str, Address]) -> dict[str, Address]:
    """Return addresses behind virtual switches for the VANs that need one and have no place."""
    held = {uuid: address.port for uuid, address in places.items()}
    existing = {port.switch for port in held.values() if port}
    free = [port for each in existing for port in each.ports if port not in held.values()]

    def add_switch(shape: str, _van: Van) -> switches.Switch | None:
        if switch := arguments.next_switch(shape, existing):
            existing.add(switch)
        return switch

    chosen = switches.choose_ports(vans, held, free, add_switch)
    return {uuid: Address.of_port(port) for uuid, port in chosen.items()}


def _candidates(
    guest: str, machine: QemuMachine, van: Van, address: str | None, reserved: Collection[str]
) -> list[Address]:
    """Return where the VAN can be hot-plugged: at `address` if given, or else best first."""
    free = machine.free_addresses()
    if address:
        place = Address.parse(address)
        if place not in free:
            raise HypervisorError(
                f"Guest {guest!r} must have the device at {address}, as before, but that is taken "
                "or missing; free it, or start QEMU with the ports that it had."
            )
        return [place]
    free = [place for place in free if str(place) not in reserved]
    if not free:
        raise HypervisorError(
            f"Guest {guest!r} has no free port; start QEMU with the arguments of `accel render`, "
            "or with a spare `-device pcie-root-port,id=NAME,chassis=NUMBER`."
        )
    own = Address.of_slot(van.slot, machine.machine_type())
    # A switch's spare ports are for the devices that belong behind it.
    return sorted(free, key=lambda place: (place != own, place.port is not None))
