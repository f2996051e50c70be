"""An NVIDIA GPU on NVIDIA's driver: siblings, three vGPU interfaces, and MIG."""

import errno
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

from accel.drivers import Output
from accel.drivers.contract.host import Holder
from accel.drivers.contract.nvml import MigInstance, VgpuType
from accel.sim.cards.nvidia_software import NvidiaSoftware
from accel.sim.cards.nvidia_state import DRIVER, NvidiaState, VgpuSlot
from accel.sim.pci_bus import VFIO, Bus, Function
from accel.sim.sysfs_tree import WouldBlock, os_error

FIRST_VF = 4


@dataclass(kw_only=True)
class NvidiaGpu(NvidiaState):
    """What the kernel and NVIDIA's driver do with the card: sysfs, VFs and vGPUs."""

    def populate(self, bus: Bus) -> None:
        ids = "10de", self.product, "030200"
        path, software = bus.add(self, self, *ids), NvidiaSoftware(self, bus)
        if self.name:
            bus.tree.pci_names["10de", self.product] = self.name
        if self.has_nvml and self.has_module:
            bus.tree.tools["nvidia-smi"].append(software.nvidia_smi)
        if self.has_admin_tools:
            bus.tree.tools["nvidia_gpu_tools.py"].append(software.admin_tools)
        bus.tree.add_attributes(path, {"boot_vga": int(self.boot_vga)})
        if self.resettable:
            bus.tree.add(f"{path}/reset", write=self._reset)
        if self.audio:
            bus.add(self.audio, self, "10de", "10f8", "040300")
        parents = {self.address: path} if self.interface == "mdev-pf" else {}
        if self.interface in ("mdev-vf", "vfio"):
            paths = bus.add_vfs(self, self.total_vfs, ids, _refuse_vf_count)
            bus.tree.add_attributes(path, {"sriov_offset": FIRST_VF, "sriov_stride": 1})
            bus.tree.tools["sriov-manage"].append(partial(self._sriov_manage, bus))
            pairs = zip(self.vfs, paths, strict=True)
            parents = {vf.address: each for vf, each in pairs if vf.driver == DRIVER}
        if self.interface == "vfio":
            bus.tree.add_entry("/sys/module/vfio_pci_core/holders/nvidia_vgpu_vfio")
        if self.driver == DRIVER:
            self._add_driver(bus, path, software)
            for address, each in parents.items():
                add_vgpu_files = self._add_vfio if self.interface == "vfio" else self._add_mdevs
                add_vgpu_files(bus, address, each)

    def default_driver(self, function: Function) -> str | None:
        if self.in_vfio_ids:
            return VFIO
        gpu_driver, audio_driver = self.drivers
        return audio_driver if function is self.audio else gpu_driver

    def before_unbind(self, bus: Bus, function: Function) -> None:
        if function is self and self.driver == DRIVER:
            # The driver's removal waits for every open node, whether or not it runs anything.
            is_old = [int(number) for number in self.version.split(".")] < [580, 105]
            if NvidiaSoftware(self, bus).has_clients() or (self.drm and self.modeset and is_old):
                raise WouldBlock
            self._recreate_vfs(bus, 0)
            self.persistent = self.persistence_daemon = self.locked = False
            self.mig = self.mig and self.ampere

    def settle(self, opened: Sequence[str]) -> None:
        for slot in self.slots.values():
            slot.finish_removals(opened)
            if not slot.type_ids():
                slot.instance = None
            elif slot.instance is None:
                idle = self._idle_instances(self._vgpu_type(slot.type_ids()[0]))
                slot.instance = idle[0].id if idle else None
        self.slots = {address: slot for address, slot in self.slots.items() if slot.type_ids()}

    def reboot(self) -> None:
        super().reboot()
        self.finish_reset()
        self.slots, self.processes, self.locked, self.persistence_daemon = {}, 0, False, True
        self.xids, self.xids_overwritten = [], 0
        if self.audio:
            self.audio.driver, self.audio.override = self.default_driver(self.audio), None

    def vgpus(self) -> list[int]:
        """Return the type id of each vGPU on the card."""
        return [kind for slot in self.slots.values() for kind in slot.type_ids()]

    def _add_driver(self, bus: Bus, path: str, software: NvidiaSoftware) -> None:
        """Add the files, nodes and holders that exist while NVIDIA's driver has the card."""
        tree, minor = bus.tree, self.minor_number(bus)
        tree.nvml[self.address] = software
        information = f"Model: \t\t {self.name}\nDevice Minor: \t {minor}"
        tree.add(f"/proc/driver/nvidia/gpus/{self.address}/information", information)
        for name in (f"card{minor + 1}", f"renderD{minor + 128}") if self.drm else ():
            tree.add_device(f"{path}/drm/{name}", f"/dev/dri/{name}")
        if self.interface:
            tree.add(f"/proc/driver/nvidia/gpus/{self.address}/unbindLock", f"{self.locked:d}")
        tree.add("/sys/module/nvidia/version", self.version)
        if self.drm:
            tree.add("/sys/module/nvidia_drm/parameters/modeset", "Y" if self.modeset else "N")
        node = f"/dev/nvidia{minor}"
        tree.holders += [Holder(3000 + n, "python3", node) for n in range(self.processes)]
        if software.is_held_by_daemon():
            tree.holders.append(Holder(900, "nvidia-persiste", node))

    def _reset(self, _value: str) -> None:
        self.resets += 1
        self.finish_reset()

    def _vgpu_type(self, number: int) -> VgpuType:
        return next(kind for kind in self.types if kind.id == number)

    def _idle_instances(self, kind: VgpuType) -> list[MigInstance]:
        """Return the MIG instances of the type's profile that back no vGPU yet."""
        used = {slot.instance for slot in self.slots.values()}
        return [i for i in self.instances if i.profile == kind.profile and i.id not in used]

    def _available(self, slot: VgpuSlot, kind: VgpuType) -> int:
        """Return how many more vGPUs of this type the function can hold."""
        live = self.vgpus()
        if self.mig or kind.profile is not None:
            room = len(self._idle_instances(kind))
        else:
            mixed = any(
                self._vgpu_type(each).framebuffer_mb != kind.framebuffer_mb for each in live
            )
            room = 0 if mixed else kind.limit - len(live)
        return room if self.interface == "mdev-pf" else min(room, 1 - len(slot.type_ids()))

    def _add_mdevs(self, bus: Bus, address: str, path: str) -> None:
        """Add one function's vGPU types as mdev types."""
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
        slot.add_mdevs(bus, path, types)

    def _add_vfio(self, bus: Bus, address: str, path: str) -> None:
        """Add one VF's files of the vendor VFIO interface for vGPUs."""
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
        tree.add_iommu_group(path, address, None, vfio=True)

    def _sriov_manage(self, bus: Bus, arguments: Sequence[str]) -> Output | None:
        """Handle NVIDIA's `sriov-manage` script, which enables or disables all VFs."""
        flag, address = arguments
        if address != self.address:
            return None
        if not NvidiaSoftware(self, bus).lock_for_unbind():
            return Output(1, f"Cannot obtain unbindLock for {address}")
        self.locked = False
        self._recreate_vfs(bus, self.total_vfs if flag == "-e" else 0)
        return Output(0)

    def _recreate_vfs(self, bus: Bus, new: int) -> None:
        """Set the number of VFs. That rebinds the driver, so vGPUs and MIG instances go."""
        bus.block_if_open(name for slot in self.slots.values() for name in slot.mdevs)
        bus.set_vfs(self, new, FIRST_VF)
        self.slots, self.instances = {}, []


def _refuse_vf_count(count: int) -> None:
    raise os_error(errno.ENOENT)  # Only sriov-manage can change the number of VFs.
