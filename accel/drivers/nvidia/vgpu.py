"""Creates and removes vGPUs on a PF or a VF, through mdev or NVIDIA's own VFIO interface."""

import errno
import re

from accel.drivers.contract.driver import DriverError
from accel.drivers.contract.nvml import VgpuType
from accel.drivers.host_access import mdevs, pci
from accel.model.handles import MDEV, PCI, Handle, pci_handle

PREFIX = "nvidia-"
# GPU-SIZE, or GPU-SLICES-SIZE if it is MIG-backed. The GPU's name may hold hyphens too.
NAME = re.compile(r".*?(?P<slices>-[0-9])?-(?P<gigabytes>[0-9]+)[A-Z][A-Z0-9]*")
# A row of creatable_vgpu_types, as the driver prints it and as NVIDIA's guide shows it.
ID_FIRST = re.compile(r"(?P<id>[0-9]+)\s*:\s*(?P<name>.+)")
NAME_FIRST = re.compile(r"(?P<name>.+-[0-9]+[A-Z]\w*)\s+(?P<id>[0-9]+)")


class MdevParent:
    """A function whose vGPUs are mdevs: a PF with many, or a VF with one."""

    handle_type = MDEV

    def __init__(self, function: pci.Function) -> None:
        self.function = function
        self._parent = mdevs.Parent(function.host, function.path)

    def types(self) -> list[VgpuType]:
        """Return the time-sliced vGPU types that sysfs lists."""
        found = []
        for kind in self._parent.types():
            numbers, name = self._parent.description(kind), self._parent.attribute(kind, "name")
            number = kind.removeprefix(PREFIX)
            if number.isdecimal() and "framebuffer" in numbers and not _is_mig_backed(name):
                size, limit = numbers["framebuffer"], numbers.get("max_instance", 1)
                found.append(VgpuType(int(number), name, size, limit, numbers.get("num_heads")))
        return found

    def available(self) -> dict[str, int]:
        """Return how many more vGPUs of each type can be created now."""
        return {kind: self._parent.available(kind) for kind in self._parent.types()}

    def live(self) -> dict[str, str]:
        """Return the type of each existing vGPU, by its UUID."""
        return self._parent.mdevs()

    def name(self, uuid: str) -> str:
        """Return the key that `live` uses for the unit with this UUID."""
        return uuid

    def create(self, kind: str, uuid: str) -> Handle:
        return self._parent.create(kind, uuid)

    def require_unused(self, kind: str, uuid: str) -> None:
        self._parent.require_unused(uuid)

    def remove(self, kind: str, uuid: str) -> None:
        self._parent.remove(uuid)

    def instance(self, uuid: str) -> int | None:
        """Return the id of the MIG instance behind a vGPU, if the driver shows one."""
        return _read_instance_id(self.function, f"{uuid}/nvidia")


class VfioParent:
    """A VF that is itself the vGPU. It stays on the nvidia driver."""

    handle_type = PCI

    def __init__(self, function: pci.Function) -> None:
        self.function = function
        self._current = f"{function.path}/nvidia/current_vgpu_type"

    def types(self) -> list[VgpuType]:
        """Return the time-sliced vGPU types that can be created.

        sysfs lists only names, so sizes are parsed from those. On an idle card, the largest type is
        all of its memory, which gives each type's limit.
        """
        sizes = {}
        for number, name in self._creatable_types().items():
            parsed = NAME.fullmatch(name)
            if parsed and not parsed["slices"]:
                sizes[number, name] = int(parsed["gigabytes"]) * 1024 or 512  # "0Q" has 512 MB.
        memory = max(sizes.values(), default=0)
        return [VgpuType(*key, size, memory // size) for key, size in sizes.items()]

    def available(self) -> dict[str, int]:
        """Return 1 for each type that can be created now."""
        return {f"{PREFIX}{number}": 1 for number in self._creatable_types()}

    def live(self) -> dict[str, str]:
        """Return the type of the VF's vGPU, if it has one, keyed by the VF's address."""
        number = int(self.function.host.read(self._current))
        return {self.function.address: f"{PREFIX}{number}"} if number else {}

    def name(self, uuid: str) -> str:
        """Return the key that `live` uses for the unit with this UUID."""
        return self.function.address

    def create(self, kind: str, uuid: str) -> Handle:
        """Give the VF this vGPU type, read it back, and return a PCI handle."""
        address = self.function.address
        if not self.live():
            if kind not in self.available():
                raise DriverError(f"{address} has no {kind} instance left")
            self.function.host.write(self._current, kind.removeprefix(PREFIX))
        made = self.live().get(address)
        if made is None:
            raise DriverError(f"{address} accepted the request for {kind} but made nothing")
        if made != kind:
            raise DriverError(f"{address} already carries a {made} vGPU")
        return pci_handle(address, vgpu_type=kind, managed="no")

    def require_unused(self, kind: str, uuid: str) -> None:
        """Raise InUse if the VF has a vGPU of this type, and a guest has it open."""
        if kind in self.live().values():
            pci.require_closed(self.function.host, self.function.path, self.function.address)

    def remove(self, kind: str, uuid: str) -> None:
        """Clear the VF's vGPU if it has this type, or raise InUse if a guest has it open."""
        function = self.function
        # The address outlives its owners, so a vGPU of another type is somebody else's.
        if kind in self.live().values():
            self.require_unused(kind, uuid)
            function.host.write(self._current, "0")
            if self.live():
                raise DriverError(f"{function.address} still carries its vGPU after the removal")

    def instance(self, uuid: str) -> int | None:
        """Return the id of the MIG instance behind the vGPU, if the driver shows one."""
        return _read_instance_id(self.function, "nvidia")

    def _creatable_types(self) -> dict[int, str]:
        """Return the name of each type in `creatable_vgpu_types`, by id."""
        path, found = f"{self.function.path}/nvidia/creatable_vgpu_types", {}
        for row in map(str.strip, self.function.host.read(path).splitlines()):
            if parsed := ID_FIRST.fullmatch(row) or NAME_FIRST.fullmatch(row):
                found[int(parsed["id"])] = parsed["name"]
            elif re.search("[0-9]", row):  # The heading has no digits.
                raise DriverError(f"{path} has a row that is no vGPU type: {row[:80]!r}")
        return found


VgpuParent = MdevParent | VfioParent


def find_parent(function: pci.Function) -> VgpuParent | None:
    """Return the vGPU interface that a function's sysfs files show, or None."""
    host, path = function.host, function.path
    if host.exists(f"{path}/nvidia/creatable_vgpu_types"):
        return VfioParent(function)
    if host.exists(f"{path}/mdev_supported_types") or mdevs.Parent(host, path).mdevs():
        return MdevParent(function)
    return None


def _is_mig_backed(name: str) -> bool:
    """Return whether a vGPU type's name has a number of MIG slices, as A100-1-5C does."""
    parsed = NAME.fullmatch(name)
    return bool(parsed and parsed["slices"])


def _read_instance_id(function: pci.Function, directory: str) -> int | None:
    """Return the id of the MIG instance behind a vGPU, if the kernel driver shows it."""
    try:
        text = function.host.read(f"{function.path}/{directory}/gpu_instance_id")
    except OSError as error:
        if error.errno not in (errno.ENOENT, errno.ENXIO):
            raise
        return None
    return int(text) if text.isdecimal() else None
