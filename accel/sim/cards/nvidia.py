"""An NVIDIA GPU on NVIDIA's driver: siblings, three vGPU interfaces, and MIG."""

import errno
from collections.abc import Sequence
from dataclasses import dataclass, field, fields
from functools import partial
from typing import Literal

from accel.drivers import Output
from accel.drivers.contract.host import Holder
from accel.drivers.contract.nvml import MigInstance, MigProfile, VgpuType
from accel.sim.cards.nvidia_models import MODELS
from accel.sim.cards.nvidia_software import NvidiaSoftware
from accel.sim.mdevs import MdevParent
from accel.sim.pci_bus import VFIO, Bus, Card, Function
from accel.sim.sysfs_tree import WouldBlock, os_error

DRIVER = "nvidia"
FIRST_VF = 4
TYPES = (
    VgpuType(746, "NVIDIA A2-4Q", 4096, 4, 4),
    VgpuType(747, "NVIDIA A2-8Q", 8192, 2, 4),
    VgpuType(754, "NVIDIA A2-4C", 4096, 4, 1),
)
PROFILES = (
    MigProfile(19, "1g.5gb", 7, 1, tuple(range(7))),
    MigProfile(20, "1g.5gb+me", 1, 1, tuple(range(7))),
    MigProfile(9, "3g.20gb", 2, 4, (0, 4)),
    MigProfile(5, "4g.20gb", 1, 4, (0,)),
)


@dataclass(kw_only=True)
class VgpuSlot(MdevParent):
    """What the PF or one VF carries."""

    current: int = 0
    """The type that was set through the vendor's VFIO interface."""
    instance: int | None = None

    def kinds(self) -> list[int]:
        numbers = [int(kind.removeprefix("nvidia-")) for kind in self.mdevs.values()]
        return [*numbers, self.current] if self.current else numbers


@dataclass(kw_only=True)
class NvidiaGpu(Card):
    drivers = (DRIVER, "snd_hda_intel")

    driver: str | None = DRIVER
    model: str | None = None
    """A key of MODELS, which gives the values of the fields that are left at their defaults."""
    product: str = "25b6"
    name: str = ""
    memory_mb: int | None = None
    serial: str = ""
    """Its UUIDs are made from this, or else from its address."""
    minor: int | None = None
    """Of /dev/nvidiaN. By default, the card's place among the machine's NVIDIA cards."""
    drm: bool = False
    """nvidia-drm has given it nodes in /dev/dri."""
    modeset: bool = False
    """nvidia-drm has that parameter set, and so keeps the card open from within the kernel."""
    version: str = "580.105.08"
    """Of the kernel driver. From this one on, an unbind makes nvidia-drm close the card."""
    interface: Literal["mdev-pf", "mdev-vf", "vfio"] | None = None
    """None is the driver for compute, which has no vGPUs."""
    types: tuple[VgpuType, ...] = TYPES
    total_vfs: int = 6
    audio: Function | None = None
    slots: dict[str, VgpuSlot] = field(default_factory=dict)
    profiles: tuple[MigProfile, ...] = ()
    mig: bool = False
    mig_pending: bool = False
    """The next reset changes the mode."""
    ampere: bool = False
    """Its MIG mode changes only with a reset, outlasts reboots, and hides profiles when off."""
    nvml_resets: bool = True
    """NVML itself resets an idle Ampere card to change its mode, as nvml.h says that it may."""
    in_guest: bool = False
    """The machine is a VM, where the card cannot be reset."""
    instances: list[MigInstance] = field(default_factory=list)
    processes: int = 0
    boot_vga: bool = False
    persistent: bool = False
    persistence_daemon: bool = True
    """nvidia-persistenced manages it. The daemon loses a card that has left the driver."""
    locked: bool = False
    """The unbind lock, which only the vGPU host driver has, is held."""
    lock_refusals: int = 0
    """How many more times a passing client keeps the unbind lock from being taken."""
    has_nvml: bool = True
    """NVIDIA's programs come with it."""
    has_module: bool = True
    """NVIDIA's kernel driver is installed."""
    has_admin_tools: bool = False
    in_vfio_ids: bool = False
    """`vfio-pci.ids` lists it, so a probe gives it to that driver, if it is loaded."""
    ecc_errors: int = 0
    needs_reset: bool = False
    xids: list[int | None] = field(default_factory=list)
    """The kernel's log of it. None is the record of a reset."""
    xids_overwritten: int = 0
    """How many of those the log no longer has."""

    def __post_init__(self) -> None:
        if self.model is not None and self.model not in MODELS:
            raise ValueError(f"there is no model {self.model!r}; use {', '.join(MODELS)}")
        values = MODELS[self.model] if self.model else {}
        for each in fields(self):
            if each.name in values and getattr(self, each.name) == each.default:
                setattr(self, each.name, values[each.name])
        if not self.has_module:
            vars(self)["drivers"] = ("nouveau", "snd_hda_intel")

    def show(self, bus: Bus) -> None:
        ids = "10de", self.product, "030200"
        path, software = bus.add(self, self, *ids), NvidiaSoftware(self, bus)
        if self.name:
            bus.tree.pci_names["10de", self.product] = self.name
        if self.has_nvml and self.has_module:
            bus.tree.tools["nvidia-smi"].append(software.nvidia_smi)
        if self.has_admin_tools:
            bus.tree.tools["nvidia_gpu_tools.py"].append(software.admin_tools)
        bus.tree.attributes(path, {"boot_vga": int(self.boot_vga)})
        if self.resettable:
            bus.tree.add(f"{path}/reset", write=self._reset)
        if self.audio:
            bus.add(self.audio, self, "10de", "10f8", "040300")
        carriers = {self.address: path} if self.interface == "mdev-pf" else {}
        if self.interface in ("mdev-vf", "vfio"):
            paths = bus.add_vfs(self, self.total_vfs, ids, _refuse)
            bus.tree.attributes(path, {"sriov_offset": FIRST_VF, "sriov_stride": 1})
            bus.tree.tools["sriov-manage"].append(partial(self._sriov_manage, bus))
            pairs = zip(self.vfs, paths, strict=True)
            carriers = {vf.address: each for vf, each in pairs if vf.driver == DRIVER}
        if self.interface == "vfio":
            bus.tree.enter("/sys/module/vfio_pci_core/holders/nvidia_vgpu_vfio")
        if self.driver == DRIVER:
            self._show_driver(bus, path, software)
            for address, each in carriers.items():
                show = self._show_vfio if self.interface == "vfio" else self._show_mdevs
                show(bus, address, each)

    def own_driver(self, function: Function) -> str | None:
        return VFIO if self.in_vfio_ids else self.drivers[function is self.audio]

    def unbinding(self, bus: Bus, function: Function) -> None:
        if function is self and self.driver == DRIVER:
            # The driver's removal waits for every open node, whether or not it runs anything.
            is_old = [int(number) for number in self.version.split(".")] < [580, 105]
            if NvidiaSoftware(self, bus).has_clients() or (self.drm and self.modeset and is_old):
                raise WouldBlock
            self._drop_vfs(bus, 0)
            self.persistent = self.persistence_daemon = self.locked = False
            self.mig = self.mig and self.ampere

    def minor_number(self, bus: Bus) -> int:
        others = [card.address for card in bus.cards if isinstance(card, NvidiaGpu)]
        return others.index(self.address) if self.minor is None else self.minor

    def finish_reset(self) -> None:
        self.mig = self.ampere and self.mig != self.mig_pending
        self.mig_pending, self.instances, self.ecc_errors, self.needs_reset = False, [], 0, False

    def settle(self, opened: Sequence[str]) -> None:
        for slot in self.slots.values():
            slot.finish_removals(opened)
            if not slot.kinds():
                slot.instance = None
            elif slot.instance is None:
                idle = self._idle_instances(self._type(slot.kinds()[0]))
                slot.instance = idle[0].id if idle else None
        self.slots = {address: slot for address, slot in self.slots.items() if slot.kinds()}

    def reboot(self) -> None:
        super().reboot()
        self.finish_reset()
        self.slots, self.processes, self.locked, self.persistence_daemon = {}, 0, False, True
        self.xids, self.xids_overwritten = [], 0
        if self.audio:
            self.audio.driver, self.audio.override = self.own_driver(self.audio), None

    def vgpus(self) -> list[int]:
        return [kind for slot in self.slots.values() for kind in slot.kinds()]

    def _show_driver(self, bus: Bus, path: str, software: NvidiaSoftware) -> None:
        tree, minor = bus.tree, self.minor_number(bus)
        tree.nvml[self.address] = software
        information = f"Model: \t\t {self.name}\nDevice Minor: \t {minor}"
        tree.add(f"/proc/driver/nvidia/gpus/{self.address}/information", information)
        for name in (f"card{minor + 1}", f"renderD{minor + 128}") if self.drm else ():
            tree.device(f"{path}/drm/{name}", f"/dev/dri/{name}")
        if self.interface:
            tree.add(f"/proc/driver/nvidia/gpus/{self.address}/unbindLock", f"{self.locked:d}")
        tree.add("/sys/module/nvidia/version", self.version)
        if self.drm:
            tree.add("/sys/module/nvidia_drm/parameters/modeset", "Y" if self.modeset else "N")
        node = f"/dev/nvidia{minor}"
        tree.holders += [Holder(3000 + n, "python3", node) for n in range(self.processes)]
        if software.daemon_has_it():
            tree.holders.append(Holder(900, "nvidia-persiste", node))

    def _reset(self, _value: str) -> None:
        self.resets += 1
        self.finish_reset()

    def _type(self, number: int) -> VgpuType:
        return next(kind for kind in self.types if kind.id == number)

    def _idle_instances(self, kind: VgpuType) -> list[MigInstance]:
        used = {slot.instance for slot in self.slots.values()}
        return [i for i in self.instances if i.profile == kind.profile and i.id not in used]

    def _available(self, slot: VgpuSlot, kind: VgpuType) -> int:
        live = self.vgpus()
        if self.mig or kind.profile is not None:
            room = len(self._idle_instances(kind))
        else:
            mixed = any(self._type(each).framebuffer_mb != kind.framebuffer_mb for each in live)
            room = 0 if mixed else kind.limit - len(live)
        return room if self.interface == "mdev-pf" else min(room, 1 - len(slot.kinds()))

    def _show_mdevs(self, bus: Bus, address: str, path: str) -> None:
        slot = self.slots.setdefault(address, VgpuSlot())
        types = {
            f"nvidia-{kind.id}": {
                "name": kind.name,
                "description": f"num_heads={kind.heads}, frl_config=60, framebuffer="
                f"{kind.framebuffer_mb}M, max_resolution=7680x4320, max_instance={kind.limit}",
                "available_instances": self._available(slot, kind),
            }
            for kind in self.types
        }
        slot.show_mdevs(bus, path, types)

    def _show_vfio(self, bus: Bus, address: str, path: str) -> None:
        slot, tree = self.slots.setdefault(address, VgpuSlot()), bus.tree
        creatable = {kind.id: kind.name for kind in self.types if self._available(slot, kind)}

        def change(value: str) -> None:
            if address in bus.opened:
                raise os_error(errno.EPERM)
            if int(value) and int(value) not in creatable:
                raise os_error(errno.EIO)
            slot.current = int(value)

        rows = [
            f"{number:<6}: {name}" for number, name in [("ID", "vGPU Name"), *creatable.items()]
        ]
        tree.add(f"{path}/nvidia/creatable_vgpu_types", "\n".join(rows))
        tree.add(f"{path}/nvidia/current_vgpu_type", str(slot.current), change)
        instance = errno.ENXIO if slot.instance is None else str(slot.instance)
        tree.add(f"{path}/nvidia/gpu_instance_id", instance)
        tree.iommu_group(path, address, None, vfio=True)

    def _sriov_manage(self, bus: Bus, arguments: Sequence[str]) -> Output | None:
        flag, address = arguments
        if address != self.address:
            return None
        if not NvidiaSoftware(self, bus).lock_for_unbind():
            return Output(1, f"Cannot obtain unbindLock for {address}")
        self.locked = False
        self._drop_vfs(bus, self.total_vfs if flag == "-e" else 0)
        return Output(0)

    def _drop_vfs(self, bus: Bus, new: int) -> None:
        """The driver lets go of the card, and so forgets all that was made on it."""
        bus.wait_for(name for slot in self.slots.values() for name in slot.mdevs)
        bus.set_vfs(self, new, FIRST_VF)
        self.slots, self.instances = {}, []


def _refuse(count: int) -> None:
    raise os_error(errno.ENOENT)  # Only sriov-manage can change the number of VFs.
