"""The driver for NVIDIA GPUs. A card is one deployable, however many VFs it has."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import ClassVar

from oslo_config import cfg

from accel.drivers.contract.driver import (
    Driver,
    DriverError,
    InUse,
    Missing,
    Unsuitable,
    partition_holding,
)
from accel.drivers.contract.full_host import FullHost
from accel.drivers.contract.nvml import GpuStatus
from accel.drivers.host_access import mdevs, pci
from accel.drivers.nvidia import health, nvlink, offers, products, units
from accel.drivers.nvidia.availability import OfferAvailability
from accel.drivers.nvidia.card import VENDOR, NvidiaCard
from accel.drivers.nvidia.discovery import GpuSnapshot
from accel.drivers.nvidia.fabric import partitions
from accel.drivers.nvidia.passthrough import handback_mode
from accel.errors import Invalid
from accel.model.handles import MDEV, PCI, Handle, PciAddress
from accel.model.hardware import Deployable, Device, Offer, Place, Unit
from accel.model.topology import Partition

DEVICE_ADDRESSES_OPTION = cfg.ListOpt("device_addresses", default=[], item_type=pci.AddressType())
MONITORS = [
    "dcgm-exporter",
    "nv-fabricmanager",
    "nv-hostengine",
    "nvidia-imex",
    "nvidia-persistenced",
    "nvidia-powerd",
    "nvidia-smi",
    "nvitop",
    "nvtop",
]


class NvidiaGpuDriver(Driver):
    """`nvidia_gpu_driver`: offers a GPU whole, to a VM or a container, or as vGPUs or MIG."""

    host: FullHost
    options: ClassVar = {
        "gpu_devices": [
            cfg.ListOpt(
                "enabled_vgpu_types",
                default=[],
                help="The vGPU types and MIG profiles to offer, by id (nvidia-746) or by name "
                "(A2-4Q, 1g.5gb). A card that has one of them offers nothing else. "
                "device_addresses in a section [vgpu_TYPE] pins a type to those cards or VFs, "
                "which then offer only the types that list them. If types are enabled and a card "
                "has none, it is offered only whole. "
                "Empty means that every card offers all that it can.",
            ),
            cfg.ListOpt(
                "monitors",
                default=MONITORS,
                help="The programs that may keep a GPU or a MIG instance open while containers "
                "come and go, if they run on the host or in a privileged container. Any other "
                "holder counts as a user. No program may hold a GPU that goes to a VM.",
            ),
            cfg.DictOpt(
                "module_ids",
                default={},
                help="The address of each GPU module, as ID:ADDRESS pairs such as "
                "1:0000:97:00.0. Fabric Manager's shared mode needs it for GPUs that boot on "
                "VFIO, where NVML cannot read the id. `nvidia-smi -q` shows it as Module ID.",
            ),
            cfg.BoolOpt(
                "filter_sriov_vfs",
                default=False,
                help="Accepted from Cyborg's files, and ignored: a VF is never offered as a GPU.",
            ),
        ]
    }

    def __init__(self, host: FullHost, conf: cfg.ConfigOpts) -> None:
        super().__init__(host, conf)
        self._pinned_addresses()  # Refuse a bad option at the start.
        monitors = conf.gpu_devices.monitors
        self._partitions = partitions.Partitions(host, self.scan, self._module_ids(), monitors)

    def scan(self) -> Sequence[str]:
        names = {*self.host.names(pci.DEVICES), *self.host.names(mdevs.PARENTS)}
        return sorted(n for n in names if PciAddress.parse(n) and NvidiaCard(self.host, n).is_gpu())

    def parts(self, address: str) -> Sequence[str]:
        card = NvidiaCard(self.host, address)
        return [each.address for each in (*card.functions()[1:], *card.pf.vfs().values())]

    def inspect(self, address: str, ours: Sequence[Unit], last: Device | None) -> Device:
        card = NvidiaCard(self.host, address)
        if not card.is_gpu():
            raise Missing(f"there is no NVIDIA GPU at {address} now")
        if card.is_locked():
            return self._describe_locked(card, last)
        monitors = self.conf.gpu_devices.monitors
        snapshot = GpuSnapshot(card, last.deployables[0] if last else None, ours, monitors)
        foreign, status = snapshot.foreign, snapshot.status or GpuStatus()
        # Off NVIDIA's driver, a card tells neither its name nor its memory.
        known = last if last and last.model == snapshot.product else None
        listed = products.look_up(snapshot.product)
        name = status.name or (known and known.product_name) or listed.name
        name = name or self.host.pci_name(VENDOR, snapshot.product) or ""
        memory_mb = status.memory_mb or (known and known.memory_mb) or listed.memory_mb
        whole = offers.whole_card(
            snapshot.product, name, memory_mb, handback_mode(card, status, ours)
        )
        parts, reserved = self._apply_enabled_types(card, snapshot.partition_offers)
        links = nvlink.find_links(card, status, known)
        membership = self._partitions.describe(card, links, ours, known)
        if not any(unit.place.offer in (offers.WHOLE, offers.CONTAINER) for unit in ours):
            foreign = [*foreign, *map(partition_holding, membership.active)]
        availability = OfferAvailability(card, snapshot, ours, known, reserved, membership)
        offered, not_offered = availability.split_offers(whole, parts)
        reasons = {_reason_key(each.offer): each.reason for each in not_offered}
        if not (offered or ours or foreign or last):
            raise Unsuitable(_join_reasons(reasons))
        xid = health.last_critical_xid(card, known.board_info if known else {})
        # A unit must fit again after a reboot, even if the card does not show its type yet.
        drawn = sum((Counter(unit.place.draws) for unit in ours), Counter[str]())
        info = {
            "product_id": snapshot.product,
            "hardware_id": status.uuid,
            nvlink.MODULE_ID: nvlink.module_id(status, known),
            partitions.MODULES: membership.modules,
            "vfs": str(len(card.pf.vfs()) or ""),
            "held_by": availability.held_by,
            **reasons,
            **xid,
        }
        deployable = Deployable(
            name=f"{self.conf.host}_{address}",
            offers=tuple(offered),
            counters={**drawn, **snapshot.counters},
            foreign=tuple(foreign),
            not_offered=tuple(not_offered),
            closed=health.why_unhealthy(card, status, xid),
        )
        return Device(
            address=address,
            type="GPU",
            vendor=VENDOR,
            model=snapshot.product or "unknown",
            product_name=name,
            memory_mb=memory_mb,
            numa_node=pci.numa_node(self.host, card.pf.path),
            board_info={key: value for key, value in info.items() if value},
            deployables=(deployable,),
            links=links,
            partitions=membership.partitions,
        )

    def prepare(self, address: str, unit: Unit) -> Handle:
        if unit.handle is None:  # The ledger chose the card from an older report.
            health.require_healthy(NvidiaCard(self.host, address))
        if unit.partition and not self._partitions.is_active(unit.partition):
            raise InUse(f"its partition {unit.partition.name} is not active")
        return self._handler(address, unit).prepare()

    def verify(self, address: str, unit: Unit) -> bool:
        if not self._handler(address, unit).verify():
            return False
        return unit.partition is None or self._partitions.is_active(unit.partition)

    def require_unused(self, address: str, unit: Unit) -> None:
        self._handler(address, unit).require_unused()

    def release(self, address: str, unit: Unit) -> None:
        self._handler(address, unit).release()

    def activate_partition(self, partition: Partition, *, ours: bool) -> None:
        self._partitions.activate(partition, ours=ours)

    def deactivate_partition(self, partition: Partition) -> None:
        self._partitions.deactivate(partition)

    def outlasts_reboot(self, address: str, unit: Unit) -> bool:
        """Return True for a passed-through card, and for an mdev that libvirt has restarted.

        Only an mdev carries our UUID, so no other part of a card can be shown to be ours.
        """
        parents = NvidiaCard(self.host, address).vgpu_parents().values()
        return unit.place.offer == offers.WHOLE or any(unit.uuid in p.live() for p in parents)

    def locate(self, address: str, deployable: Deployable, handle: Handle) -> Place:
        if handle.type not in (PCI, MDEV):
            raise DriverError(f"it is a {handle.type} handle, which does not say where it lies")
        card, where = NvidiaCard(self.host, address), str(PciAddress.of(handle.info))
        snapshot = GpuSnapshot(card, deployable)
        if handle.type == PCI and where == address:
            return offers.whole_card(snapshot.product).at()
        vf = next((n for n, each in card.vf_addresses().items() if each == where), None)
        if where != address and vf is None:
            raise DriverError(f"{where} is neither {address} nor one of its VFs")
        parent = card.vgpu_parent(vf)
        live = parent.live() if parent else {}
        kind = handle.info["asked_type"] if handle.type == MDEV else live.get(where)
        offer = next((each for each in snapshot.partition_offers if each.name == kind), None)
        if offer is None or offer.mode == offers.MIG:
            raise DriverError(f"{kind or 'what it carries'} is not a time-sliced type of {where}")
        return offer.at(None if vf is None else offers.vf_position(vf))

    def _handler(self, address: str, unit: Unit) -> units.UnitHandler:
        card = NvidiaCard(self.host, address)
        return units.handler_for(card, unit, self.conf.gpu_devices.monitors)

    def _describe_locked(self, card: NvidiaCard, last: Device | None) -> Device:
        """Describe a card whose unbind lock is held: as it was last seen, but closed to binds.

        It must be described, or no release could unlock it.
        """
        why = f"its unbind lock is held; unless it is being unbound, write 0 to {card.lock_file}"
        bare = Deployable(name=f"{self.conf.host}_{card.address}", offers=())
        device = last or Device(
            address=card.address,
            type="GPU",
            vendor=VENDOR,
            model=card.pf.read_id("device"),
            deployables=(bare,),
        )
        return replace(device, deployables=(replace(device.deployables[0], closed=why),))

    def _module_ids(self) -> dict[int, str]:
        """Return the option `module_ids` as an address for each id, or raise Invalid."""
        pairs = self.conf.gpu_devices.module_ids.items()
        try:
            found = {int(module): pci.normalize_address(address) for module, address in pairs}
            if len({*found.values()}) < len(pairs):
                raise ValueError("a module or an address is listed twice")
        except ValueError as error:
            hint = "write ID:ADDRESS pairs, such as 1:0000:97:00.0"
            raise Invalid(f"[gpu_devices] module_ids: {error}; {hint}") from error
        return found

    def _pinned_addresses(self) -> dict[str, list[str]]:
        """Return the `device_addresses` of each type in `enabled_vgpu_types`.

        The [vgpu_TYPE] sections are registered here, because only that list names them.
        """
        pins = {}
        for kind in filter(None, self.conf.gpu_devices.enabled_vgpu_types):
            section = f"vgpu_{kind}"
            self.conf.register_opt(DEVICE_ADDRESSES_OPTION, section)
            try:
                pins[kind] = self.conf[section].device_addresses
            except cfg.ConfigFileValueError as error:
                cause = error.__context__ or error
                raise Invalid(f"[{section}] device_addresses: {cause}") from error
        return pins

    def _apply_enabled_types(
        self, card: NvidiaCard, parts: Sequence[Offer]
    ) -> tuple[list[Offer], str | None]:
        """Filter a card's vGPU and MIG offers by `enabled_vgpu_types`.

        Return those that are left, and the reason if the options rule out using the card whole.
        """
        pins, vfs = self._pinned_addresses(), card.vf_addresses()
        own = {card.address, *vfs.values()}
        pinned = {kind: listed for kind, listed in pins.items() if own.intersection(listed)}
        # Types that are pinned to this card win. Otherwise it takes those that are pinned nowhere.
        wanted = pinned or {kind: [card.address] for kind, listed in pins.items() if not listed}
        chosen: dict[str, Offer] = {}
        for kind, listed in wanted.items():
            listed_vfs = [n for n in vfs if vfs[n] in listed or card.address in listed]
            allowed = {None, *listed_vfs}  # None stands for a position with no VF.
            for offer in (each for each in parts if offers.matches_name(each, kind)):
                positions = tuple(p for p in offer.positions if offers.vf_number(p) in allowed)
                if positions or not offer.positions:
                    chosen.setdefault(offer.name, replace(offer, positions=positions))
        if chosen or pinned:
            kinds = ", ".join(chosen or pinned)
            lacking = "" if chosen else ", which it does not have"
            return list(chosen.values()), f"[gpu_devices] reserves it for {kinds}{lacking}"
        return ([] if pins else list(parts)), None


def _reason_key(offer: Offer) -> str:
    """Return the `board_info` key under which to say why this offer is not made."""
    if offer.name == offers.WHOLE:
        return "not_offered_whole"
    if offer.name == offers.CONTAINER:
        return "not_offered_for_containers"
    if offer.mode == offers.MIG or offer == offers.ANY_MIG:
        return "not_offered_as_mig"
    return "not_offered_as_vgpu"


def _join_reasons(reasons: Mapping[str, str]) -> str:
    """Return one message from the reasons why a card offers nothing, by `board_info` key."""
    if len(set(reasons.values())) == 1:
        return next(iter(reasons.values()))
    return ". ".join(f"{key.replace('_', ' ')}: {why}" for key, why in reasons.items())
