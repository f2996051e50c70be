"""The cards that a seed may pick, and the truth about each, read from the simulated hardware."""

import uuid
from contextlib import suppress
from typing import ClassVar, NamedTuple

from accel.model.handles import MDEV, PCI, PciAddress
from accel.sim import bitstreams
from accel.sim.cards.intel_fpga import Fpga
from accel.sim.cards.mdev_gpu import Gpu, GpuType
from accel.sim.cards.nvidia import NvidiaGpu
from accel.sim.cards.nvidia_models import PROFILES as MIG_PROFILES
from accel.sim.cards.nvme import Drive
from accel.sim.cards.plain_pci import PlainCard
from accel.sim.pci_bus import VFIO
from tests.support.api import function, vgpu

DRIVERS = ["nvidia_gpu_driver", "mdev_driver", "intel_fpga_driver", "nvme_driver", "pci_driver"]
PRIVATE = "secret"
IMAGES = {"gzip": 2, "crypto": 2, PRIVATE: 2}
NVME = {"resources:CUSTOM_NVME_1B36_0010": "1"}


def _nvidia(resource_class, trait):
    return {f"resources:{resource_class}": "1", f"trait:CUSTOM_{trait}": "required"}


PROFILES = {
    "small": [vgpu("simgpu-small")],
    "two-small": [vgpu("simgpu-small", 2)],
    "large": [vgpu("simgpu-large")],
    **{name: [function(name)] for name in IMAGES},
    "two-gzip": [function("gzip", 2)],
    "region": [{"resources:FPGA": "1"}],
    "drive": [NVME],
    "pci": [{"resources:CUSTOM_PCI": "1"}],
    "whole": [{"resources:PGPU": "1"}],
    "pair": [{"resources:PGPU": "1"}] * 2,
    "board": [{"resources:PGPU": "1"}] * 4,
    "4q": [_nvidia("VGPU", "NVIDIA_25B6_A2_4Q")],
    "8q": [_nvidia("VGPU", "NVIDIA_25B6_A2_8Q")],
    "3g": [_nvidia("CUSTOM_MIG", "MIG_3G_20GB")],
    "4g": [_nvidia("CUSTOM_MIG", "MIG_4G_20GB")],
    "small-and-drive": [vgpu("simgpu-small"), NVME],
}


class Openable(NamedTuple):
    """Something that a guest can open."""

    kind: str | None = None
    """A vGPU's type, or the function that its region runs."""
    wear: object = None
    """It changes whenever it is reset or erased."""
    loads: int = 0


def name_of(unit):
    """The name under which a guest opens a unit."""
    if unit.handle.type == PCI:
        return str(PciAddress.of(unit.handle.info))
    return unit.uuid if unit.handle.type == MDEV else unit.handle.info["path"]


class Card:
    machine_list = driver = None
    """Its list in `Machine`, and accel's driver for it."""
    profiles = ()
    capacity = None
    """The units of each offer that it holds when it is idle."""
    named = False
    """Whether what is made on it bears its maker's UUID."""

    def __init__(self, host):
        self.host, self.hardware = host, self.build()
        self.addresses = {self.address}
        """All that it has had."""
        self.foreign = {}
        """What other software has made, with the way to undo it."""
        self.data = {}
        """Whose data each openable holds, with its `erase_marker` when that was written."""
        self.lost_units_at = -1
        self.profile = None
        """The last that a client asked of it."""
        self.restored = self.amnesic = False
        """Whether the ledger, or the journal, has ever lost its records of it."""
        self.dismissed = False
        """Whether an operator has ever asked to forget it, or its host."""

    def __str__(self):
        return f"{self.host.name} {self.address}"

    @property
    def address(self):
        return self.hardware.address

    @property
    def deployable(self):
        return f"{self.host.name}_{self.address}"

    def openables(self):
        return self.present_openables() if self.hardware.present else {}

    def kind_for(self, unit):
        """What the hardware must show for the unit. None is anything."""

    def write(self, name, instance):
        self.data[name] = instance, self.erase_marker(name)

    def erase_marker(self, name):
        """A value that changes when the data goes. An unbind alone removes none."""
        return self.hardware.resets if name == self.address else name in self.openables()

    def drop_erased_data(self):
        self.data = {n: each for n, each in self.data.items() if each[1] == self.erase_marker(n)}

    def shows_secret(self):
        return False

    def user_of(self, name):
        """The instance whose data is there."""
        return self.data.get(name, [None])[0]

    def overbooked(self, units):
        cells = [c for u in units if (p := u.place.position) for c in p.cells or [p.name]]
        return len(cells) > len(set(cells))

    def intrude(self, pick):
        """Make a unit as other software would. Return its name and how to undo it, or None."""

    def _write(self, path, value):
        with suppress(OSError):
            self.host.direct.write(path, value)

    def _take_function(self, function):
        before = function.driver
        function.driver = VFIO
        return function.address, lambda: setattr(function, "driver", before)


class MdevGpu(Card):
    machine_list, driver, named = "gpus", "mdev_driver", True
    profiles = ("small", "small", "two-small", "large", "small-and-drive")
    capacity: ClassVar = {"simgpu-small": 3, "simgpu-large": 1}

    def build(self):
        types = {"simgpu-small": GpuType("S", 3, 2, 4096), "simgpu-large": GpuType("L", 1, 4, 8192)}
        return Gpu(address="0000:06:00.0", types=types)

    def present_openables(self):
        gpu = self.hardware
        return {
            name: Openable(kind) for name, kind in gpu.mdevs.items() if name not in gpu.removing
        }

    def kind_for(self, unit):
        return unit.place.offer

    def overbooked(self, units):
        kinds = {unit.place.offer for unit in units}
        return len(kinds) > 1 or any(len(units) > self.hardware.types[k].limit for k in kinds)

    def room_for(self, kind):
        held = list(self.hardware.mdevs.values())
        return self.capacity[kind] - len(held) if set(held) <= {kind} else 0

    def intrude(self, pick):
        name = str(uuid.uuid4())
        self.create(pick(self.hardware.types), name)
        return name, lambda: self.remove(name)

    def create(self, kind, name):
        self._write(f"/sys/class/mdev_bus/{self.address}/mdev_supported_types/{kind}/create", name)

    def remove(self, name):
        self._write(f"/sys/bus/mdev/devices/{name}/remove", "1")


class Ofs(Card):
    """Two VFs lead into its one region."""

    machine_list, driver = "fpgas", "intel_fpga_driver"
    profiles = ("gzip", "gzip", "two-gzip", "crypto", PRIVATE, "region")
    capacity: ClassVar = {"function": 2, "region": 1}

    def build(self):
        return Fpga(address="0000:07:00.0", total_vfs=2)

    def present_openables(self):
        card = self.hardware
        return {
            vf.address: Openable(card.function, (vf.resets, card.port_resets), card.loads)
            for vf in card.vfs
            if vf.driver == VFIO
        }

    def kind_for(self, unit):
        return unit.place.image.function_id if unit.place.image else None

    def overbooked(self, units):
        return super().overbooked(units) or len(set(map(self.kind_for, units))) > 1

    def erase_marker(self, name):
        card = self.hardware
        return [(vf.resets, card.port_resets, card.loads) for vf in card.vfs if vf.address == name]

    def shows_secret(self):
        return self.hardware.function == bitstreams.function_id(PRIVATE)

    def intrude(self, pick):
        self._write(f"/sys/bus/pci/devices/{self.address}/sriov_numvfs", "2")
        vf = pick(vf for vf in self.hardware.vfs if vf.driver != VFIO)
        return vf and self._take_function(vf)


class Pac(Ofs):
    """Its one port moves to its one VF."""

    profiles = ("gzip", "crypto", PRIVATE, "region")
    capacity: ClassVar = {"region": 1}
    PORT = "/dev/dfl-port.0"

    def build(self):
        return Fpga(address="0000:05:00.0", total_vfs=1)

    def present_openables(self):
        card, openables = self.hardware, super().present_openables()
        if card.driver and not card.released:
            openables[self.PORT] = Openable(card.function, card.port_resets, card.loads)
        return openables

    def intrude(self, pick):
        return self.PORT, lambda: None


class Passthrough(Card):
    machine_list, driver, profiles = "plain", "pci_driver", ("pci",)
    capacity: ClassVar = {"1234:11e8": 1}

    def build(self):
        return PlainCard(address="0000:3b:00.0")

    def present_openables(self):
        card = self.hardware
        return {self.address: Openable(None, card.resets)} if card.driver == VFIO else {}

    def intrude(self, pick):
        return self._take_function(self.hardware)


class Nvme(Passthrough):
    """It is erased by a format. Its data outlasts resets and the loss of power."""

    machine_list, driver, profiles = "drives", "nvme_driver", ("drive",)
    capacity: ClassVar = {"1b36:0010": 1}
    DISK = "/dev/nvme7n1"

    def build(self):
        return Drive(address="0000:5e:00.0")

    def present_openables(self):
        card = self.hardware
        name = {VFIO: self.address, "nvme": self.DISK}.get(card.driver)
        return {name: Openable(None, (card.resets, len(card.erasures)))} if name else {}

    def write(self, name, instance):
        self.hardware.data[1] = instance

    def user_of(self, name):
        return self.hardware.data[1] or None

    def intrude(self, pick):
        return self.DISK, lambda: None


class SanitizingNvme(Nvme):
    def build(self):
        return Drive(address="0000:5e:00.0", sanicap=1, sanitize_polls=1)


class NvidiaMdevs(Card):
    machine_list, driver, profiles = "nvidia", "nvidia_gpu_driver", ("4q", "4q", "8q", "whole")
    capacity: ClassVar = {"whole": 1, "nvidia-746": 2, "nvidia-747": 2, "nvidia-754": 2}
    interface = "mdev-vf"

    def build(self):
        return NvidiaGpu(address="0000:41:00.0", interface=self.interface, total_vfs=2)

    def present_openables(self):
        card = self.hardware
        openables = {each.nodes[0]: Openable(None, each.uuid) for each in card.instances}
        for address, slot in card.slots.items():
            openables |= {
                n: Openable(kind) for n, kind in slot.mdevs.items() if n not in slot.removing
            }
            if slot.current:
                openables[address] = Openable(f"nvidia-{slot.current}")
        if card.driver == VFIO:
            openables[self.address] = Openable("whole", card.resets)
        return openables

    def kind_for(self, unit):
        return unit.place.offer

    def intrude(self, pick):
        return None if self.hardware.vfs else self._take_function(self.hardware)


class NvidiaVfs(NvidiaMdevs):
    interface = "vfio"


class NvidiaMig(NvidiaMdevs):
    profiles = ("3g", "3g", "4g", "whole")
    capacity: ClassVar = {"whole": 1, "container": 1, "mig-3g.20gb": 2, "mig-4g.20gb": 1}

    def build(self):
        return NvidiaGpu(
            address="0000:41:00.0", product="2330", profiles=MIG_PROFILES[2:], persistent=True
        )

    def kind_for(self, unit):
        return None

    def intrude(self, pick):
        card = self.hardware
        if card.instances or card.driver != "nvidia":
            return None
        card.mig = True
        self.host.direct.nvml(self.address).create(9, pick((0, 4)))
        (made,) = card.instances
        return made.nodes[0], lambda: card.instances.remove(made)


KINDS = [
    *[MdevGpu, Ofs] * 4,
    *[Pac] * 2,
    *[Passthrough, Nvme, SanitizingNvme, NvidiaMdevs, NvidiaVfs, NvidiaMig],
]
