"""Reads PCI functions in sysfs, and binds, unbinds and resets them, for any driver."""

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
"""Devices by PCI class that vfio-pci would take, but that the host cannot run without."""
NO_DMA_DRIVERS = (None, "pci-stub", "pcieport")
"""The drivers besides VFIO's that set driver_managed_dma, and so leave a group usable."""


def normalize_address(text: str) -> str:
    """Return a PCI address as the kernel spells it, from the forms that people type."""
    part = r"(?:0x)?([0-9a-f]{1,8})"
    found = re.fullmatch(
        rf"(?:pci_)?(?:{part}[:_])?{part}[:_]{part}[._]{part}", text.strip().lower()
    )
    if found:
        domain, bus, slot, function = (int(each or "0", 16) for each in found.groups())
        if bus <= 0xFF and slot <= 0x1F and function <= 7:
            return f"{domain:04x}:{bus:02x}:{slot:02x}.{function:x}"
    raise ValueError(f"{text!r} is not a PCI address such as 0000:3b:00.0")


class AddressType(types.String):
    """The oslo.config type of a PCI address."""

    def __call__(self, value: object) -> str:
        return normalize_address(super().__call__(value))


def numa_node(host: Host, path: str) -> int | None:
    """Return the NUMA node of the device at a sysfs path, or None if it has none."""
    node = int(host.read_optional(f"{path}/numa_node") or -1)
    return node if node >= 0 else None


def require_closed(host: Host, path: str, what: str) -> None:
    """Raise InUse if a guest has the VFIO device at `path` open, or a container was given it.

    Otherwise the kernel would block or take the device from the guest, and the container could open
    the next owner's device. `what` names the device in the message.
    """
    nodes = device_nodes.vfio_nodes(host, path)
    device_nodes.require_unused(host, nodes, what)
    # A process can keep the device after closing the group's node. Only an open reveals that.
    if nodes and host.is_open(nodes[0]):
        raise InUse(f"{what} is still open in a guest or another process")


class Function:
    """A PCI function, which need not exist. Nothing is cached: each call reads sysfs."""

    def __init__(self, host: Host, address: str) -> None:
        self.host = host
        self.address = address
        self.path = f"{DEVICES}/{address}"

    def exists(self) -> bool:
        return self.host.exists(self.path)

    def read_id(self, name: str) -> str:
        """Return `vendor`, `device` or `class` as lower-case hex without 0x, or "" if absent."""
        return (self.host.read_optional(f"{self.path}/{name}") or "").lower().removeprefix("0x")

    def read_int(self, name: str) -> int:
        """Return a decimal sysfs attribute, or 0 if it is absent."""
        return int(self.host.read_optional(f"{self.path}/{name}") or 0)

    def driver(self) -> str | None:
        """Return the name of the kernel driver that it is bound to, or None."""
        return self.host.link(f"{self.path}/driver")

    def is_vf(self) -> bool:
        return self.host.link(f"{self.path}/physfn") is not None

    def vf(self, number: int) -> "Function | None":
        """Return its VF with this number, or None if that is not enabled."""
        address = self.host.link(f"{self.path}/virtfn{number}")
        return Function(self.host, address) if address else None

    def vfs(self) -> dict[int, "Function"]:
        """Return its enabled VFs, by number."""
        links = (re.fullmatch(r"virtfn([0-9]+)", name) for name in self.host.names(self.path))
        numbers = sorted(int(link[1]) for link in links if link)
        return {number: vf for number in numbers if (vf := self.vf(number))}

    def planned_vf_addresses(self, count: int) -> list[str]:
        """Return the addresses that `count` VFs will have, by SR-IOV's rule for routing ids."""
        domain, bus, slot, function = (int(part, 16) for part in re.split("[:.]", self.address))
        first = (bus << 8 | slot << 3 | function) + self.read_int("sriov_offset")
        stride = self.read_int("sriov_stride")
        routes = (first + number * stride for number in range(count))
        return [f"{domain:04x}:{r >> 8:02x}:{r >> 3 & 0x1F:02x}.{r & 7}" for r in routes]

    def on_vfio(self) -> bool:
        """Return whether it is bound to a VFIO driver, variants such as mlx5_vfio_pci included."""
        # NVIDIA's host driver makes VFIO devices of VFs that carry a vGPU, but is not one of them.
        return self.is_vfio_device() and self.driver() != "nvidia"

    def is_vfio_device(self) -> bool:
        """Return whether a guest can open it, which vfio-dev shows since Linux 6.1."""
        return "vfio" in (self.driver() or "") or self.host.exists(f"{self.path}/vfio-dev")

    def why_unassignable(self) -> str | None:
        """Return why no guest may ever have it, or None. It may be a bridge, or the chipset."""
        kind = self.read_id("class")[:4]
        # VFIO takes header type 0 only. sysfs shows bus numbers for the other types.
        if kind == PCI_BRIDGE or self.host.exists(f"{self.path}/secondary_bus_number"):
            return f"{self.address} is a bridge"
        return f"{self.address} is {CHIPSET[kind]}" if kind in CHIPSET else None

    def has_iommu_group(self) -> bool:
        return self.host.link(f"{self.path}/iommu_group") is not None

    def group(self) -> list[str]:
        """Return the addresses of itself and the assignable members of its IOMMU group."""
        if self.why_unassignable():
            return [self.address]
        others = (each.address for each in self._others_in_group() if not each.why_unassignable())
        return sorted({self.address, *others})

    def group_blockers(self) -> list[str]:
        """Return the other members of its IOMMU group that keep it from being handed out alone.

        The kernel refuses a group while a member's driver may do DMA. It accepts a member on VFIO,
        but whoever has the group could then open that member too.
        """
        return [
            each.address for each in self._others_in_group() if each.driver() not in NO_DMA_DRIVERS
        ]

    def _others_in_group(self) -> list["Function"]:
        """Return the other functions in its IOMMU group, or none if it has no group."""
        if not self.has_iommu_group():
            return []
        directory = f"{self.path}/iommu_group/devices"
        members = self.host.names(directory)
        if self.address not in members:
            raise DriverError(f"{directory} cannot be read, so its IOMMU group is unknown")
        return [Function(self.host, each) for each in members if each != self.address]

    def require_own_group(self) -> None:
        """Raise DriverError unless it has an IOMMU group in which no other member is a blocker."""
        if not self.has_iommu_group():
            raise DriverError(f"{self.address} has no IOMMU group; enable the IOMMU")
        if others := self.group_blockers():
            raise DriverError(f"{self.address} shares its IOMMU group with {', '.join(others)}")

    def nodes(self) -> list[str]:
        """Return its nodes under /dev, on its present driver. On VFIO, the group's comes first."""
        if self.is_vfio_device():
            return device_nodes.vfio_nodes(self.host, self.path)
        if self.driver() is None:
            return []
        if self.driver() == device_nodes.NVSWITCH_DRIVER:
            return list(device_nodes.NVSWITCH_NODES)
        nvidia = device_nodes.nvidia_nodes(self.host, self.address)
        return [*nvidia, *device_nodes.child_nodes(self.host, self.path)]

    def holders(self) -> list[Holder]:
        """Return the processes that have its nodes, or raise DriverError if that is unknown."""
        return device_nodes.find_holders(self.host, self.nodes(), self.address)

    def require_closed(self) -> None:
        """Raise InUse if it is a VFIO device that a guest or a container has."""
        if self.is_vfio_device():
            require_closed(self.host, self.path, self.address)

    def require_unused(self) -> None:
        """Raise InUse if anybody has it, whichever driver it is on."""
        if self.is_vfio_device():
            self.require_closed()
        elif why := device_nodes.why_kernel_holds(self.host, self.path):
            raise InUse(f"{self.address} cannot leave its driver: {why}")
        else:
            device_nodes.require_unused(self.host, self.nodes(), self.address)

    def bind_vfio_alone(self) -> None:
        """Bind it to VFIO, and raise DriverError if its IOMMU group has another usable member."""
        self.require_own_group()
        self.bind_vfio()
        self.require_own_group()  # A member with no driver may have been bound meanwhile.

    def bind_vfio(self) -> None:
        """Bind it to the VFIO driver that suits it best, unless it is on a variant already."""
        if self.on_vfio() and self.driver() != VFIO:
            return
        module = self._vfio_module()
        if module == VFIO:
            self.bind(VFIO)
        # A guest that has it on vfio-pci keeps it, though a variant has been installed since.
        elif not (self.on_vfio() and self.host.is_open(self.nodes()[0])):
            self.bind(self._variant_driver(module))

    def _vfio_module(self) -> str:
        """Return its VFIO module. As in libvirt, the alias with the fewest wildcards wins."""
        modalias = f"vfio_{self.host.read_optional(f'{self.path}/modalias')}"
        matching = [
            (len(re.findall(r"[a-z]\*", pattern)), module)
            for pattern, module in self.host.vfio_aliases()
            if fnmatch.fnmatchcase(modalias, pattern) and module != "vfio_pci"
        ]
        return min(matching, key=lambda each: each[0])[1] if matching else VFIO

    def _variant_driver(self, module: str) -> str:
        """Load a VFIO variant module, and return the name of its PCI driver, which may differ."""
        directory = f"/sys/module/{module}/drivers"
        if not self.host.names(directory):
            self._load_module(module)
        for name in self.host.names(directory):
            if name.startswith("pci:"):
                return name.removeprefix("pci:")
        raise DriverError(f"{module} was loaded for {self.address}, but has no PCI driver")

    def _load_module(self, module: str) -> None:
        loaded = self.host.run("modprobe", [module])
        if loaded.status:
            raise DriverError(f"{module} cannot be loaded: {loaded.complaint()}")

    def bind(self, driver: str) -> None:
        """Move it to a kernel driver, and raise DriverError if the driver does not take it."""
        if self.driver() == driver:
            return
        if driver == VFIO and not self.host.exists(f"/sys/bus/pci/drivers/{VFIO}"):
            self._load_module(VFIO)
        self.unbind()
        self.host.write(f"{self.path}/driver_override", driver)
        self.probe()
        if self.driver() != driver:
            raise DriverError(f"{driver} did not take {self.address}; see the kernel's log")

    def probe(self) -> None:
        """Let the kernel choose a driver. This succeeds whether or not one takes the function."""
        self.host.write("/sys/bus/pci/drivers_probe", self.address)

    def unbind(self) -> None:
        """Unbind it from its driver, or raise InUse: many drivers would wait for their users."""
        if self.driver():
            self.require_unused()
            self.host.write(f"{self.path}/driver/unbind", self.address)
        self.clear_override()
        if driver := self.driver():
            raise DriverError(f"{driver} was not unbound from {self.address}")

    def clear_override(self) -> None:
        """Clear `driver_override`, or the next probe would put the function back on VFIO."""
        path = f"{self.path}/driver_override"
        self.host.write(path, "\n")
        if self.host.read(path) not in ("", "(null)"):
            raise DriverError(f"{self.address} kept its driver_override")

    def reset(self) -> None:
        """Reset the function, or raise InUse if a guest has it."""
        self.require_closed()
        self.host.write(f"{self.path}/reset", "1")

    def can_reset(self) -> bool:
        return self.host.exists(f"{self.path}/reset")
