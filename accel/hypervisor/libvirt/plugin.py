"""The libvirt plugin: gives VANs to domains, keeping a running one and its definition in step."""

import logging
import socket
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from typing import ClassVar

from accel.client import Van
from accel.hypervisor import bars, guest_pci, switches, vfio
from accel.hypervisor.base import Guest, GuestDevice, HypervisorError, UnknownGuest
from accel.hypervisor.guest_pci import GuestPci
from accel.hypervisor.libvirt import (
    address_allocator,
    cpu_pinning,
    cputune_xml,
    device_xml,
    windows,
)
from accel.hypervisor.libvirt.address import Address
from accel.hypervisor.libvirt.connection import Connection, translate_errors
from accel.hypervisor.libvirt.domain import Domain
from accel.hypervisor.libvirt.topology import Topology
from accel.model.handles import CPUSET, MDEV, PCI
from accel.model.hostnames import same_host

LOG = logging.getLogger(__name__)


class Libvirt(vfio.VfioHypervisor):
    name = "libvirt"
    options: ClassVar[Mapping[str, Collection[str] | range]] = {
        **vfio.VfioHypervisor.options,
        "managed": ("no", "yes"),
        "numa": ("on", "off"),
        "spare_ports": range(17),
        "vcpus": range(1, 4097),
    }
    handle_types = (PCI, MDEV, CPUSET)
    lists_stopped_guests = True

    def __init__(
        self, connection: str | None = None, *, settings: Mapping[str, str | int] | None = None
    ) -> None:
        super().__init__(connection, settings=settings)
        self._connection = Connection(connection)
        # By domain UUID, the devices touched within the `changing` block that is in progress.
        self._changed_sources: dict[str, set[str]] = {}

    def source(self, van: Van) -> str:
        return van.uuid if van.type == CPUSET else vfio.source(van)

    def render(self, vans: Sequence[Van], addresses: Mapping[str, str]) -> str:
        cpu_vans = [van for van in vans if van.type == CPUSET]
        hostdevs = (
            device_xml.hostdev(van, _parse_pci_address(addresses.get(van.uuid)), self.settings)
            for van in vfio.with_companions(vans)
            if van not in cpu_vans
        )
        tuning = cputune_xml.render(cpu_vans, int(self.settings.get("vcpus", 0)))
        return "\n".join(map(device_xml.to_xml, (*tuning, *hostdevs)))

    def guest(self, name: str) -> Guest:
        return _to_guest(Domain(self._connection.find_domain(name)))

    def guests(self) -> list[Guest]:
        with translate_errors("list its domains"):
            handles = self._connection.get().listAllDomains(0)
        found = []
        for handle in handles:
            with suppress(UnknownGuest):
                found.append(_to_guest(Domain(handle)))
        return found

    def choose_addresses(
        self, guest: str, vans: Sequence[Van], addresses: Mapping[str, str]
    ) -> Mapping[str, str]:
        devices = [van for van in vans if van.type != CPUSET]
        if not (self._uses_switches and switches.any_behind_switch(devices)):
            return {}
        domain = Domain(self._connection.find_domain(guest))
        with translate_errors(f"read domain {domain.name!r}"):
            topology, running = _effective_topology(domain)
            defined = domain.defined_topology()
        if not (topology and topology.is_pcie):
            return {}
        held = {uuid: at for uuid, text in addresses.items() if (at := _parse_pci_address(text))}
        for known in (defined, topology):
            held |= {v.uuid: at for v in devices if (at := _address_in(known, self.source(v)))}
        if running:
            needed = {van.uuid: self._bars(self.source(van)) for van in devices}
            pci = _guest_pci(domain, needed.values())
            chosen = address_allocator.choose_switch_ports_for_hot_plug(
                topology,
                devices,
                held,
                _pending(topology, defined),
                lambda van, bus: not pci or pci.port_holds(bus.alias, needed[van.uuid]),
            )
        else:
            node_of = partial(self._guest_node, topology)
            chosen = address_allocator.choose_switch_ports(topology, devices, held, node_of)
            if chosen and self._lacks_address_space(topology, devices, held | chosen):
                # A switch's window is rounded up, so the devices may yet fit on root ports.
                LOG.warning(
                    "Domain %r has too little address space for virtual PCIe switches; %s.",
                    domain.name,
                    windows.REMEDIES.address_bits,
                )
                return {}
        return {uuid: str(address) for uuid, address in chosen.items()}

    def _lacks_address_space(
        self, topology: Topology, vans: Sequence[Van], addresses: Mapping[str, Address]
    ) -> bool:
        """Return whether the domain could not map its devices and the VANs at these addresses."""
        planned = {self.source(van): addresses.get(van.uuid) for van in vans}
        needed = {source: self._bars(source) for source in (*topology.devices, *planned)}
        return windows.shortage(topology, needed, planned) is not None

    def attach(self, guest: str, van: Van, address: str | None, reserved: Collection[str]) -> str:
        if van.type == CPUSET:
            return self._pin(guest, cputune_xml.CpuMark.of(van))
        source = self.source(van)
        vfio.require_pci(van)
        wanted = _parse_pci_address(address)
        others = set(filter(None, map(_parse_pci_address, reserved)))
        domain = self._domain_to_change(guest, source)
        what = f"attach VAN {van.uuid} to domain {domain.name!r}"
        remedy = "fix that and attach again (`accel audit` shows who holds a device)"
        with translate_errors(what, remedy), domain.restore_on_error({source}):
            if live := domain.live_topology():
                self._hot_plug(domain, live, van, wanted, others)
            elif saved := domain.saved_topology():
                _require_saved_with(saved, source)
            elif defined := domain.defined_topology():
                self._cold_plug(domain, defined, van, wanted, others)
            topology, _ = _effective_topology(domain)
            found = _address_in(topology, source)
            if found is None:
                raise HypervisorError(
                    f"Domain {domain.name!r} shows no PCI address for VAN {van.uuid}; "
                    "if it was starting or stopping just then, attach again."
                )
        return str(found)

    def _pin(self, guest: str, mark: cputune_xml.CpuMark) -> str:
        """Pin the guest to a VAN's CPUs, and return the VAN's guest address."""
        domain = self._domain_to_change(guest, mark.van_uuid)
        with translate_errors(f"pin domain {domain.name!r} to the CPUs of VAN {mark.van_uuid}"):
            if not domain.live_topology() and (saved := domain.saved_topology()):
                _require_saved_with(saved, mark.van_uuid)
            cpu_pinning.pin_van(domain, mark)
        return mark.address

    def _cold_plug(
        self,
        domain: Domain,
        defined: Topology,
        van: Van,
        wanted: Address | None,
        reserved: set[Address],
    ) -> None:
        """Add the VAN to a stopped domain's definition, with spare ports for later hot-plugs."""
        if self.source(van) in defined.devices:
            return
        address_allocator.rebuild(defined, filter(None, (wanted, *reserved)))
        if wanted:
            place = address_allocator.reuse_address(defined, wanted, running=False)
        else:
            node = self._guest_node(defined, van)
            place = address_allocator.choose_for_cold_plug(defined, reserved, node)
        taken = {place, *reserved}
        address_allocator.add_spare_ports(defined, taken, place.expander, self._spare_ports)
        self._add_to_definition(domain, defined, van, place)

    def _hot_plug(
        self,
        domain: Domain,
        live: Topology,
        van: Van,
        wanted: Address | None,
        reserved: set[Address],
    ) -> None:
        """Add the VAN to a running domain, and at the same address to its definition."""
        source, defined = self.source(van), domain.defined_topology()
        wanted = _address_in(defined, source) or wanted
        needed = [] if source in live.devices else self._bars(source)
        pci = _guest_pci(domain, [needed])
        if source in live.devices:
            place = _address_in(live, source)
        elif wanted:
            place = address_allocator.reuse_address(live, wanted, running=True)
        else:
            place = address_allocator.choose_for_hot_plug(
                live,
                reserved | _pending(live, defined),
                self._guest_node(live, van),
                lambda at: not pci or pci.port_holds(live.buses[at.bus].alias, needed),
            )
        if place and pci:
            pci.require_room(domain.name, van, live.buses[place.bus].alias, needed)
        # The definition first: that can be taken back without the guest's consent.
        if place and defined and source not in defined.devices:
            same_place = address_allocator.reuse_address(defined, place, running=False)
            self._add_to_definition(domain, defined, van, same_place)
        if source not in live.devices:
            domain.plug(device_xml.hostdev(van, place, self.settings))

    def _add_to_definition(
        self, domain: Domain, defined: Topology, van: Van, place: Address
    ) -> None:
        """Add the VAN's <hostdev> to the definition, after the controllers that it needs."""
        for element in (*defined.added, device_xml.hostdev(van, place, self.settings)):
            domain.add_to_definition(element)

    def _guest_node(self, topology: Topology, van: Van) -> int | None:
        """Return the guest NUMA node that the VAN should be on, or None if any will do."""
        return None if self.settings.get("numa") == "off" else topology.guest_node(van.numa_node)

    @property
    def _spare_ports(self) -> int:
        return int(self.settings.get("spare_ports", 4))

    def _check_guest(self, guest: str, vans: Sequence[Van]) -> None:
        if not vans:
            return
        domain = Domain(self._connection.find_domain(guest))
        with translate_errors(f"reserve windows in domain {domain.name!r}"):
            topology, running = _effective_topology(domain)
            if topology is None:
                return
            if running:
                by_alias = {
                    device_xml.alias(topology.devices[source]): van
                    for van in vans
                    if (source := self.source(van)) in topology.devices
                    and self._may_need_window(source)
                }
                guest_pci.require_mappable(
                    domain.name, domain.ask_qemu, windows.REMEDIES, by_alias, self._timeout
                )
            elif self._is_local() and not domain.saved_topology():
                needed = {source: bars.read(source) for source in topology.devices}
                windows.require_address_space(topology, needed)
                wanted = windows.plan_reserves(
                    topology, needed, self._spare_ports, self._reserve_gb
                )
                if wanted != windows.read_reserves(topology.domain):
                    domain.set_reserves(wanted)
            if self._reserve_gb and not (running or _has_reserves(domain)):
                LOG.warning(
                    "No port of domain %r reserves a window. That needs libvirt 8.2, a free "
                    "pcie-root-port, accel on the domain's host, and enough address bits.",
                    domain.name,
                )
        if self._uses_switches and topology.is_pcie:
            found = {van.uuid: _address_in(topology, self.source(van)) for van in vans}
            ports = {uuid: address.port for uuid, address in found.items() if address}
            switches.warn_if_apart(domain.name, vans, ports)

    def _cpu_set(self, guest: str) -> Collection[int]:
        domain = Domain(self._connection.find_domain(guest))
        with translate_errors(f"read domain {domain.name!r}"):
            topology, _ = _effective_topology(domain)
            if topology is None:
                return ()
            pins = cputune_xml.read_pins(topology.domain).values()
            return frozenset().union(*pins) or domain.default_cpus(topology.domain)

    def _is_local(self) -> bool:
        return same_host(self.hostname(), socket.gethostname())

    def detach(self, guest: str, van: Van) -> None:
        source = self.source(van)
        domain = self._domain_to_change(guest, source)
        what = f"detach VAN {van.uuid} from domain {domain.name!r}"
        with suppress(UnknownGuest), translate_errors(what, "stop the domain, and detach again"):
            if live := domain.live_topology():
                if source in live.devices:
                    # A request cannot be withdrawn, so none is made that cannot be answered.
                    if domain.is_paused():
                        raise vfio.guest_paused_error(domain.name, van)
                    if not domain.unplug(source, live.devices[source], self._timeout):
                        raise vfio.unplug_timeout_error(domain.name, van, self._timeout)
            elif (saved := domain.saved_topology()) and _has_source(saved, source):
                raise HypervisorError(
                    f"Domain {domain.name!r} was saved with VAN {van.uuid}, and needs it to "
                    "resume; start it and detach again, or run `virsh managedsave-remove`."
                )
            if van.type == CPUSET:
                cpu_pinning.unpin_van(domain, van.uuid)
            elif (defined := domain.defined_topology()) and source in defined.devices:
                domain.remove_from_definition(defined.devices[source])

    @contextmanager
    def changing(self, guest: str) -> Iterator[None]:
        """Restore the definition on failure: undoing an attach leaves the ports added for it."""
        domain = Domain(self._connection.find_domain(guest))
        try:
            with domain.restore_on_error(self._changed_sources.setdefault(domain.uuid, set())):
                yield
        finally:
            self._changed_sources.pop(domain.uuid, None)

    def _domain_to_change(self, guest: str, source: str) -> Domain:
        """Look up the domain, and note for `changing` that this device of it is being changed."""
        domain = Domain(self._connection.find_domain(guest))
        self._changed_sources.get(domain.uuid, set()).add(source)
        return domain

    def location(self) -> str:
        with translate_errors("tell its URI"):
            return str(self._connection.get().getURI())

    def hostname(self) -> str:
        with translate_errors("tell its host's name"):
            return str(self._connection.get().getHostname())

    def close(self) -> None:
        self._connection.close()


def _parse_pci_address(address: str | None) -> Address | None:
    """Parse a stored address. Return None if there is none, or if it was a CPU set's."""
    if not address or address.startswith(cputune_xml.ADDRESS_PREFIX):
        return None
    return Address.parse(address)


def _guest_pci(domain: Domain, needed: Iterable[Sequence[bars.Bar]]) -> GuestPci | None:
    """Return the running guest's windows if a device's BARs are large. Asking taints the domain."""
    large = any(map(bars.are_large, needed))
    return GuestPci(domain.ask_qemu, windows.REMEDIES) if large else None


def _has_reserves(domain: Domain) -> bool:
    """Return whether a port of the domain's definition has a reserve that accel wrote."""
    defined = domain.defined_topology()
    return bool(defined and windows.read_reserves(defined.domain))


def _pending(live: Topology, defined: Topology | None) -> set[Address]:
    """Return the free addresses at which the definition has devices for the next start."""
    return {
        address
        for root in live.roots
        for address in live.free_addresses(root)
        if defined and defined.occupant(address) is not None
    }


def _has_source(topology: Topology, source: str) -> bool:
    """Return whether the domain has this host device or CPU set."""
    return source in topology.devices or source in cputune_xml.read_marks(topology.domain)


def _require_saved_with(saved: Topology, source: str) -> None:
    """Raise HypervisorError unless the domain's managed save already has the device."""
    if not _has_source(saved, source):
        raise HypervisorError(
            f"Domain {saved.name!r} has a managed save, and would resume without the "
            "device; start it and attach again, or run `virsh managedsave-remove`."
        )


def _address_in(topology: Topology | None, source: str) -> Address | None:
    """Return the host device's address in the topology, if it is there."""
    if topology is None or source not in topology.devices:
        return None
    return topology.address_of(topology.devices[source])


def _effective_topology(domain: Domain) -> tuple[Topology | None, bool]:
    """Return the topology that the domain runs or will start with, and whether it runs."""
    live = domain.live_topology()
    return live or domain.saved_topology() or domain.defined_topology(), live is not None


def _to_guest(domain: Domain) -> Guest:
    """Return the domain as a Guest, with its host devices and CPU sets."""
    with translate_errors(f"read domain {domain.name!r}"):
        topology, running = _effective_topology(domain)
    devices = []
    if topology:
        for source, device in topology.devices.items():
            address = topology.address_of(device)
            text = str(address) if address else None
            devices.append(GuestDevice(source, address=text, van_uuid=device_xml.van_uuid(device)))
        for uuid, mark in cputune_xml.applied_marks(topology.domain).items():
            devices.append(GuestDevice(uuid, address=mark.address, van_uuid=uuid))
    return Guest(domain.name, instance_uuid=domain.uuid, running=running, devices=tuple(devices))
