"""What sysfs says of functions, their VFs and their IOMMU groups. Nothing here changes them."""

import re
from dataclasses import dataclass

from accel.drivers import pci
from accel.drivers.host import Host

PCI_BRIDGE = "0604"


@dataclass(frozen=True)
class Candidate:
    """A function that might be offered. A VF need not have been enabled yet."""

    host: Host
    address: str
    vendor: str
    product: str
    kind: str
    """Its PCI class."""
    pf: str | None

    @classmethod
    def at(cls, host: Host, address: str) -> "Candidate":
        function = pci.Function(host, address)
        vendor, product, kind = map(function.id, ("vendor", "device", "class"))
        return cls(host, address, vendor, product, kind, host.link(f"{function.path}/physfn"))

    @property
    def function(self) -> pci.Function:
        return pci.Function(self.host, self.address)

    def interfaces(self) -> list[str]:
        """Its network interfaces, and its PF's."""
        places = filter(None, (self.address, self.pf))
        return [name for each in places for name in self.host.names(f"{pci.DEVICES}/{each}/net")]


def group(function: pci.Function) -> list[str]:
    """The endpoints in its IOMMU group, itself included. VFIO leaves bridges to the host."""
    host = function.host
    members = host.names(f"{function.path}/iommu_group/devices")
    endpoints = (m for m in members if not pci.Function(host, m).id("class").startswith(PCI_BRIDGE))
    return sorted({function.address, *endpoints})


def same_slot(one: str, other: str) -> bool:
    return one.rpartition(".")[0] == other.rpartition(".")[0]


def on_vfio(function: pci.Function) -> bool:
    """Vendors' variants, such as mlx5_vfio_pci, count too."""
    return "vfio" in (function.driver() or "")


def enabled_vfs(pf: pci.Function) -> list[str]:
    links = (name for name in pf.host.names(pf.path) if re.fullmatch(r"virtfn[0-9]+", name))
    return sorted(filter(None, (pf.host.link(f"{pf.path}/{name}") for name in links)))


def planned_vfs(card: Candidate, count: int) -> list[Candidate]:
    """The VFs that enabling so many will make, by SR-IOV's rule for routing ids."""
    host, path = card.host, card.function.path
    domain, bus, slot, function = (int(part, 16) for part in re.split("[:.]", card.address))
    first = (bus << 8 | slot << 3 | function) + int(host.read(f"{path}/sriov_offset"))
    stride = int(host.read(f"{path}/sriov_stride"))
    product = f"{int(host.read(f'{path}/sriov_vf_device'), 16):04x}"
    routes = (first + number * stride for number in range(count))
    addresses = (f"{domain:04x}:{r >> 8:02x}:{r >> 3 & 0x1F:02x}.{r & 7}" for r in routes)
    return [Candidate(host, a, card.vendor, product, card.kind, card.address) for a in addresses]
