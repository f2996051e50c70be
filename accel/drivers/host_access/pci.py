"""PCI functions and VFIO, for any driver."""

import fnmatch
import re

from oslo_config import types

from accel.drivers.contract.driver import DriverError, InUse
from accel.drivers.contract.host import Holder, Host
from accel.drivers.host_access import device_nodes

DEVICES = "/sys/bus/pci/devices"
VFIO = "vfio-pci"
DISPLAY_CLASS, PCI_BRIDGE = "03", "0604"
CHIPSET = {"0600": "a host bridge", "0601": "an ISA bridge", "0806": "an IOMMU"}
"""By class. vfio-pci would take these, but the host cannot run without them."""
NO_DMA_DRIVERS = (None, "pci-stub", "pcieport")
"""Besides VFIO's, the drivers that set driver_managed_dma, and so leave a group usable."""


def normalize_address(text: str) -> str:
    """The kernel's spelling of an address as people type it."""
    part = r"(?:0x)?([0-9a-f]{1,8})"
    found = re.fullmatch(
        rf"(?:pci_)?(?:{part}[:_])?{part}[:_]{part}[._]{part}", text.strip().lower()
    )
    numbers = [int(each or "0", 16) for each in found.groups()] if found else []
    if not numbers or numbers[1] > 0xFF or numbers[2] > 0x1F or numbers[3] > 7:
        raise ValueError(f"{text!r} is not a PCI address such as 0000:3b:00.0")
    return "{:04x}:{:02x}:{:02x}.{:x}".format(*numbers)


class AddressType(types.String):
    """The type of an option that holds a PCI address."""

    def __call__(self, value: object) -> str:
        return normalize_address(super().__call__(value))


def numa_node(host: Host, path: str) -> int | None:
    node = int(host.read_optional(f"{path}/numa_node") or -1)
    return node if node >= 0 else None


def require_closed(host: Host, path: str, what: str) -> None:
    """Refuse a VFIO device that a guest has open, or that a running container was given.

    The kernel would block or pull it away, and the container could open the next owner's device.
    """
    nodes = device_nodes.vfio_nodes(host, path)
    device_nodes.require_unused(host, nodes, what)
    # A process can keep the device after closing the group's node, which only this shows.
    if nodes and host.is_open(nodes[0]):
        raise InUse(f"{what} is still open in a guest or another process")


class Function:
    def __init__(self, host: Host, address: str) -> None:
        self.host = host
        self.address = address
        self.path = f"{DEVICES}/{address}"

    def exists(self) -> bool:
        return self.host.exists(self.path)

    def read_id(self, name: str) -> str:
        """`vendor`, `device` or `class`, as lower-case hex without 0x."""
        return (self.host.read_optional(f"{self.path}/{name}") or "").lower().removeprefix("0x")

    def read_int(self, name: str) -> int:
        return int(self.host.read_optional(f"{self.path}/{name}") or 0)

    def driver(self) -> str | None:
        return self.host.link(f"{self.path}/driver")

    def is_vf(self) -> bool:
        return self.host.link(f"{self.path}/physfn") is not None

    def vf(self, number: int) -> "Function | None":
        address = self.host.link(f"{self.path}/virtfn{number}")
        return Function(self.host, address) if address else None

    def vfs(self) -> dict[int, "Function"]:
        """Those that are enabled, by number."""
        links = (re.fullmatch(r"virtfn([0-9]+)", name) for name in self.host.names(self.path))
        numbers = sorted(int(link[1]) for link in links if link)
        return {number: vf for number in numbers if (vf := self.vf(number))}

    def planned_vf_addresses(self, count: int) -> list[str]:
        """The addresses that so many VFs will have, by SR-IOV's rule for routing ids."""
        domain, bus, slot, function = (int(part, 16) for part in re.split("[:.]", self.address))
        first = (bus << 8 | slot << 3 | function) + self.read_int("sriov_offset")
        stride = self.read_int("sriov_stride")
        routes = (first + number * stride for number in range(count))
        return [f"{domain:04x}:{r >> 8:02x}:{r >> 3 & 0x1F:02x}.{r & 7}" for r in routes]

    def on_vfio(self) -> bool:
        """Whether any VFIO driver has it, variants such as mlx5_vfio_pci included."""
        # NVIDIA's host driver makes VFIO devices of VFs that carry a vGPU, but is not one of them.
        return self.is_vfio_device() and self.driver() != "nvidia"

    def is_vfio_device(self) -> bool:
        """Whether a guest can open it. Since Linux 6.1, vfio-dev shows that for any driver."""
        return "vfio" in (self.driver() or "") or self.host.exists(f"{self.path}/vfio-dev")

    def why_unassignable(self) -> str | None:
        """Why no guest may ever have it: VFIO would refuse it, or the host needs it."""
        kind = self.read_id("class")[:4]
        # VFIO takes header type 0 only. sysfs shows bus numbers for the other types.
        if kind == PCI_BRIDGE or self.host.exists(f"{self.path}/secondary_bus_number"):
            return f"{self.address} is a bridge"
        return f"{self.address} is {CHIPSET[kind]}" if kind in CHIPSET else None

    def group(self) -> list[str]:
        """Itself, and the members of its IOMMU group that a guest could be given with it."""
        if self.why_unassignable():
            return [self.address]
        others = (each.address for each in self._others_in_group() if not each.why_unassignable())
        return sorted({self.address, *others})

    def group_blockers(self) -> list[str]:
        """The other members of its IOMMU group that keep it from being handed out alone.

        The kernel refuses a group while a member's driver may do DMA. It accepts a member on
        VFIO, but whoever has the group could then open that member too.
        """
        return [
            each.address for each in self._others_in_group() if each.driver() not in NO_DMA_DRIVERS
        ]

    def _others_in_group(self) -> list["Function"]:
        if self.host.link(f"{self.path}/iommu_group") is None:
            return []
        listing = f"{self.path}/iommu_group/devices"
        members = self.host.names(listing)
        if self.address not in members:
            raise DriverError(f"{listing} cannot be read, so its IOMMU group is unknown")
        return [Function(self.host, each) for each in members if each != self.address]

    def require_own_group(self) -> None:
        """Call it again after `bind_vfio`: a driverless member may have been bound meanwhile."""
        if self.host.link(f"{self.path}/iommu_group") is None:
            raise DriverError(f"{self.address} has no IOMMU group; enable the IOMMU")
        if others := self.group_blockers():
            raise DriverError(f"{self.address} shares its IOMMU group with {', '.join(others)}")

    def nodes(self) -> list[str]:
        """Its nodes under /dev, on its present driver. On VFIO, the group's comes first."""
        if self.is_vfio_device():
            return device_nodes.vfio_nodes(self.host, self.path)
        if self.driver() is None:
            return []
        nvidia = device_nodes.nvidia_nodes(self.host, self.address)
        return [*nvidia, *device_nodes.child_nodes(self.host, self.path)]

    def holders(self) -> list[Holder]:
        """Who has its nodes. It raises DriverError if that cannot be found out."""
        return device_nodes.find_holders(self.host, self.nodes(), self.address)

    def require_closed(self) -> None:
        """Refuse it while it is on VFIO and somebody has it."""
        if self.is_vfio_device():
            require_closed(self.host, self.path, self.address)

    def require_unused(self) -> None:
        """Refuse it while somebody has it, whichever driver it is on."""
        if self.is_vfio_device():
            self.require_closed()
        elif why := device_nodes.why_kernel_holds(self.host, self.path):
            raise InUse(f"{self.address} cannot leave its driver: {why}")
        else:
            device_nodes.require_unused(self.host, self.nodes(), self.address)

    def bind_vfio_alone(self) -> None:
        """Bind it to VFIO as the only member of its IOMMU group that anybody can open."""
        self.require_own_group()
        self.bind_vfio()
        self.require_own_group()

    def bind_vfio(self) -> None:
        """Move it to the VFIO driver that suits it best, unless it is on a variant already."""
        if self.on_vfio() and self.driver() != VFIO:
            return
        module = self._vfio_module()
        if module == VFIO:
            self.bind(VFIO)
        # A guest that has it on vfio-pci keeps it, though a variant has been installed since.
        elif not (self.on_vfio() and self.host.is_open(self.nodes()[0])):
            self.bind(self._variant_driver(module))

    def _vfio_module(self) -> str:
        """As in libvirt, the matching alias with the fewest wildcards wins."""
        modalias = f"vfio_{self.host.read_optional(f'{self.path}/modalias')}"
        matching = [
            (len(re.findall(r"[a-z]\*", pattern)), module)
            for pattern, module in self.host.vfio_aliases()
            if fnmatch.fnmatchcase(modalias, pattern) and module != "vfio_pci"
        ]
        return min(matching, key=lambda each: each[0])[1] if matching else VFIO

    def _variant_driver(self, module: str) -> str:
        """Load the module. Its driver need not have the same name."""
        listing = f"/sys/module/{module}/drivers"
        if not self.host.names(listing):
            self._load(module)
        for name in self.host.names(listing):
            if name.startswith("pci:"):
                return name.removeprefix("pci:")
        raise DriverError(f"{module} was loaded for {self.address}, but has no PCI driver")

    def _load(self, module: str) -> None:
        loaded = self.host.run("modprobe", [module])
        if loaded.status:
            raise DriverError(f"{module} cannot be loaded: {loaded.complaint()}")

    def bind(self, driver: str) -> None:
        if self.driver() == driver:
            return
        if driver == VFIO and not self.host.exists(f"/sys/bus/pci/drivers/{VFIO}"):
            self._load(VFIO)
        self.unbind()
        self.host.write(f"{self.path}/driver_override", driver)
        self.probe()
        if self.driver() != driver:
            raise DriverError(f"{driver} did not take {self.address}; see the kernel's log")

    def probe(self) -> None:
        """Let the kernel choose a driver. It succeeds whether or not one takes the function."""
        self.host.write("/sys/bus/pci/drivers_probe", self.address)

    def unbind(self) -> None:
        """Take it from its driver, or raise InUse. Many drivers would wait for their users."""
        if self.driver():
            self.require_unused()
            self.host.write(f"{self.path}/driver/unbind", self.address)
        self.clear_override()
        if driver := self.driver():
            raise DriverError(f"{driver} was not unbound from {self.address}")

    def clear_override(self) -> None:
        """One that stayed would have the next probe put the function back on VFIO."""
        path = f"{self.path}/driver_override"
        self.host.write(path, "\n")
        if self.host.read(path) not in ("", "(null)"):
            raise DriverError(f"{self.address} kept its driver_override")

    def reset(self) -> None:
        self.require_closed()
        self.host.write(f"{self.path}/reset", "1")

    def can_reset(self) -> bool:
        return self.host.exists(f"{self.path}/reset")
