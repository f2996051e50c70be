"""Gives VANs to libvirt's domains, and keeps a running domain and its definition in step."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import ClassVar

from accel.client import Van
from accel.hypervisor import vfio
from accel.hypervisor.base import Guest, GuestDevice, Hypervisor, HypervisorError, UnknownGuest
from accel.hypervisor.libvirt import address_allocator, cpu_pinning, cputune_xml, device_xml
from accel.hypervisor.libvirt.address import Address
from accel.hypervisor.libvirt.connection import Connection, translate_errors
from accel.hypervisor.libvirt.domain import Domain
from accel.hypervisor.libvirt.topology import Topology
from accel.model.handles import CPUSET, MDEV, PCI


class Libvirt(Hypervisor):
    name = "libvirt"
    options: ClassVar[Mapping[str, Collection[str] | range]] = {
        "managed": ("no", "yes"),
        "display": ("off", "on"),
        "numa": ("on", "off"),
        "spare_ports": range(17),
        "timeout": range(1, 3601),
        "vcpus": range(1, 4097),
    }
    handle_types = (PCI, MDEV, CPUSET)
    lists_stopped_guests = True

    def __init__(
        self, connection: str | None = None, *, settings: Mapping[str, str | int] | None = None
    ) -> None:
        super().__init__(connection, settings=settings)
        self._host = Connection(connection)
        # By domain, the devices that the run in hand has touched.
        self._runs: dict[str, set[str]] = {}

    def source(self, van: Van) -> str:
        return van.uuid if van.type == CPUSET else vfio.source(van)

    def render(self, vans: Sequence[Van], addresses: Mapping[str, str]) -> str:
        sets = [van for van in vans if van.type == CPUSET]
        hostdevs = (
            device_xml.hostdev(van, _place(addresses.get(van.uuid)), self.settings)
            for van in vans
            if van not in sets
        )
        tuning = cputune_xml.render(sets, int(self.settings.get("vcpus", 0)))
        return "\n".join(map(device_xml.to_xml, (*tuning, *hostdevs)))

    def guest(self, name: str) -> Guest:
        return _describe(Domain(self._host.domain(name)))

    def guests(self) -> list[Guest]:
        with translate_errors("list its domains"):
            handles = self._host.get().listAllDomains(0)
        found = []
        for handle in handles:
            with suppress(UnknownGuest):
                found.append(_describe(Domain(handle)))
        return found

    def attach(self, guest: str, van: Van, address: str | None, reserved: Collection[str]) -> str:
        if van.type == CPUSET:
            return self._pin(guest, cputune_xml.CpuMark.of(van))
        source = self.source(van)
        vfio.require_pci(van)
        wanted, others = _place(address), set(filter(None, map(_place, reserved)))
        domain = self._domain_for(guest, source)
        what = f"attach VAN {van.uuid} to domain {domain.name!r}"
        remedy = "mend that and attach again (`accel audit` shows who holds a device)"
        with translate_errors(what, remedy), domain.restoring({source}):
            if live := domain.live():
                self._hot_plug(domain, live, van, wanted, others)
            elif saved := domain.saved():
                _require_saved_with(saved, source)
            elif defined := domain.defined():
                self._cold_plug(domain, defined, van, wanted, others)
            now = _in_force(domain)[0]
            found = _address(now, source)
            if found is None:
                raise HypervisorError(
                    f"Domain {domain.name!r} shows no PCI address for VAN {van.uuid}; "
                    "if it was starting or stopping just then, attach again."
                )
        return str(found)

    def _pin(self, guest: str, mark: cputune_xml.CpuMark) -> str:
        domain = self._domain_for(guest, mark.van_uuid)
        with translate_errors(f"pin domain {domain.name!r} to the CPUs of VAN {mark.van_uuid}"):
            if not domain.live() and (saved := domain.saved()):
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
        if self.source(van) in defined.devices:
            return
        if wanted:
            place = address_allocator.reuse_address(defined, wanted, running=False)
        else:
            place = address_allocator.choose_for_cold_plug(
                defined, reserved, self._node(defined, van)
            )
        spares = int(self.settings.get("spare_ports", 4))
        address_allocator.add_spare_ports(defined, {place, *reserved}, place.expander, spares)
        self._define(domain, defined, van, place)

    def _hot_plug(
        self,
        domain: Domain,
        live: Topology,
        van: Van,
        wanted: Address | None,
        reserved: set[Address],
    ) -> None:
        source, defined = self.source(van), domain.defined()
        if source in live.devices:
            place = _address(live, source)
        elif wanted := (defined and _address(defined, source)) or wanted:
            place = address_allocator.reuse_address(live, wanted, running=True)
        else:
            # The definition may have devices that wait for the next start.
            pending = {
                address
                for root in live.buses
                for address in live.free(root)
                if defined and defined.occupant(address) is not None
            }
            place = address_allocator.choose_for_hot_plug(
                live, reserved | pending, self._node(live, van)
            )
        # The definition first: that can be taken back without the guest's consent.
        if place and defined and source not in defined.devices:
            self._define(
                domain, defined, van, address_allocator.reuse_address(defined, place, running=False)
            )
        if source not in live.devices:
            domain.plug(device_xml.hostdev(van, place, self.settings))

    def _define(self, domain: Domain, defined: Topology, van: Van, place: Address) -> None:
        for element in (*defined.added, device_xml.hostdev(van, place, self.settings)):
            domain.define(element)

    def _node(self, topology: Topology, van: Van) -> int | None:
        return None if self.settings.get("numa") == "off" else topology.guest_node(van.numa_node)

    def detach(self, guest: str, van: Van) -> None:
        source, seconds = self.source(van), int(self.settings.get("timeout", 60))
        domain = self._domain_for(guest, source)
        what = f"detach VAN {van.uuid} from domain {domain.name!r}"
        with suppress(UnknownGuest), translate_errors(what, "stop the domain, and detach again"):
            if live := domain.live():
                if source in live.devices:
                    # A request cannot be withdrawn, so none is made that cannot be answered.
                    if domain.paused():
                        raise vfio.guest_paused_error(domain.name, van)
                    if not domain.unplug(source, live.devices[source], seconds):
                        raise vfio.unplug_timeout_error(domain.name, van, seconds)
            elif (saved := domain.saved()) and _has(saved, source):
                raise HypervisorError(
                    f"Domain {domain.name!r} was saved with VAN {van.uuid}, and needs it to "
                    "resume; start it and detach again, or run `virsh managedsave-remove`."
                )
            if van.type == CPUSET:
                cpu_pinning.unpin_van(domain, van.uuid)
            elif (defined := domain.defined()) and source in defined.devices:
                domain.undefine(defined.devices[source])

    @contextmanager
    def changing(self, guest: str) -> Iterator[None]:
        """Undoing an attach leaves the ports that were added for it, and this takes them out."""
        domain = Domain(self._host.domain(guest))
        try:
            with domain.restoring(self._runs.setdefault(domain.uuid, set())):
                yield
        finally:
            self._runs.pop(domain.uuid, None)

    def _domain_for(self, guest: str, source: str) -> Domain:
        domain = Domain(self._host.domain(guest))
        self._runs.get(domain.uuid, set()).add(source)
        return domain

    def location(self) -> str:
        with translate_errors("tell its URI"):
            return str(self._host.get().getURI())

    def hostname(self) -> str:
        with translate_errors("tell its host's name"):
            return str(self._host.get().getHostname())

    def close(self) -> None:
        self._host.close()


def _place(address: str | None) -> Address | None:
    """A slot that was last a CPU set's has no place on a bus."""
    return (
        Address.parse(address)
        if address and not address.startswith(cputune_xml.ADDRESS_PREFIX)
        else None
    )


def _has(topology: Topology, source: str) -> bool:
    return source in topology.devices or source in cputune_xml.read_marks(topology.domain)


def _require_saved_with(saved: Topology, source: str) -> None:
    if not _has(saved, source):
        raise HypervisorError(
            f"Domain {saved.name!r} has a managed save, and would resume without the "
            "device; start it and attach again, or run `virsh managedsave-remove`."
        )


def _address(topology: Topology | None, source: str) -> Address | None:
    if topology is None or source not in topology.devices:
        return None
    return topology.address(topology.devices[source])


def _in_force(domain: Domain) -> tuple[Topology | None, bool]:
    """What it runs with or will start with, and whether it runs."""
    live = domain.live()
    return live or domain.saved() or domain.defined(), live is not None


def _describe(domain: Domain) -> Guest:
    with translate_errors(f"read domain {domain.name!r}"):
        topology, running = _in_force(domain)
    devices = []
    for source, device in topology.devices.items() if topology else ():
        address, alias = _address(topology, source), device_xml.alias(device)
        mark = (
            alias.removeprefix(device_xml.ALIAS_PREFIX)
            if alias.startswith(device_xml.ALIAS_PREFIX)
            else None
        )
        shown = str(address) if address else None
        devices.append(GuestDevice(source, address=shown, van_uuid=mark))
    for uuid, pinned in cputune_xml.applied_marks(topology.domain).items() if topology else ():
        devices.append(GuestDevice(uuid, address=pinned.address, van_uuid=uuid))
    return Guest(domain.name, instance_uuid=domain.uuid, running=running, devices=tuple(devices))
