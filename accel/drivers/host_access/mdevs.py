"""Creates and removes mediated devices through sysfs, for any driver."""

import re

from accel.drivers.contract.driver import DriverError, InUse, trait
from accel.drivers.contract.host import Host
from accel.drivers.host_access import pci, tools
from accel.model.handles import Handle, mdev_handle

PARENTS = "/sys/class/mdev_bus"
MDEVS = "/sys/bus/mdev/devices"
UUID = re.compile(tools.UUID)


class Parent:
    """A device that can create mdevs, at its directory in sysfs."""

    def __init__(self, host: Host, path: str) -> None:
        self.host = host
        self.path = path
        self.address = path.rpartition("/")[2]

    def types(self) -> list[str]:
        return self.host.names(f"{self.path}/mdev_supported_types")

    def attribute(self, kind: str, name: str) -> str:
        """Return the file `name` of the mdev type `kind`, or "" if it is absent."""
        return self.host.read_optional(f"{self._type_path(kind)}/{name}") or ""

    def description(self, kind: str) -> dict[str, int]:
        """Return the numbers in a type's description: `key=value, ...` or lines of `key: value`."""
        pairs = re.findall(r"(\w+)\s*[=:]\s*([0-9]+)", self.attribute(kind, "description"))
        return {key: int(value) for key, value in pairs}

    def available(self, kind: str) -> int:
        """Return how many more mdevs of the type can be created now."""
        return int(self.host.read(f"{self._type_path(kind)}/available_instances"))

    def mdevs(self) -> dict[str, str]:
        """Return the type of each existing mdev, by UUID. One being removed shows no type."""
        return {
            name: self.host.link(f"{self.path}/{name}/mdev_type") or "mdev being removed"
            for name in self.host.names(self.path)
            if UUID.fullmatch(name)
        }

    def holds(self, kind: str, uuid: str) -> bool:
        """Return whether the parent has an mdev of this type and UUID."""
        return self.host.exists(f"{self._type_path(kind)}/devices/{uuid}")

    def create(self, kind: str, uuid: str) -> Handle:
        """Create the mdev unless it exists, check that it is there, and return its handle."""
        if not self.holds(kind, uuid):
            if self.host.exists(f"{MDEVS}/{uuid}"):
                raise DriverError(f"mdev {uuid} exists with another type or parent")
            if not self.available(kind):
                raise DriverError(f"{self.address} has no {kind} instance left")
            self.host.write(f"{self._type_path(kind)}/create", uuid)
            if not self.holds(kind, uuid):
                raise DriverError(
                    f"{self.address} accepted the request for {kind} but made nothing"
                )
        return mdev_handle(self.address, kind, model=self.attribute(kind, "device_api") or pci.VFIO)

    def require_unused(self, uuid: str) -> None:
        """Raise InUse if the mdev exists, and a guest has it open."""
        path = f"{self.path}/{uuid}"
        if not self.host.exists(path):
            return
        # A removal that waits for a guest takes the mdev off the bus, but not off its parent.
        if not self.host.exists(f"{MDEVS}/{uuid}"):
            raise InUse(f"the removal of mdev {uuid} is waiting for its user to close it")
        pci.require_closed(self.host, path, f"mdev {uuid}")

    def remove(self, uuid: str) -> None:
        """Remove the mdev if it exists, or raise InUse if a guest has it open."""
        path = f"{self.path}/{uuid}"
        if not self.host.exists(path):
            return
        self.require_unused(uuid)
        self.host.write(f"{path}/remove", "1")
        if self.host.exists(path):
            raise DriverError(f"mdev {uuid} is still there after its removal")

    def _type_path(self, kind: str) -> str:
        return f"{self.path}/mdev_supported_types/{kind}"


def type_traits(kind: str, name: str, heads: int | None, framebuffer_mb: int | None) -> list[str]:
    """Return the traits of an mdev type, from its id, name, display heads and frame buffer."""
    found = [trait("mdev", kind)]
    if name:
        found.append(trait("mdev_name", name))
    if heads is not None:
        found.append(trait("vgpu_heads", heads))
    if framebuffer_mb is not None:
        found.append(trait("vgpu_framebuffer", f"{framebuffer_mb}M"))
    return found


def display_name(name: str) -> str:
    """Return a type's name without NVIDIA's brand, as its guide lists them: "L40S-12Q"."""
    return name.removeprefix("NVIDIA ").removeprefix("GRID ")
