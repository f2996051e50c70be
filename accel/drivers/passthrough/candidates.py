"""Describes the PCI functions that a passthrough driver might offer. It only reads."""

from dataclasses import dataclass

from accel.drivers.contract.host import Host
from accel.drivers.host_access import pci

QAT_VENDOR = "8086"
QAT_PRODUCTS = ("0435", "19e2", "37c8", "4940", "4942", "4944", "4946", "4948")
"""The device ids of the PFs of Intel's QuickAssist cards."""
CARD_CLASSES = (pci.DISPLAY_CLASS, "12")
"""The PCI classes of what counts as a card: display controllers and processing accelerators."""


@dataclass(frozen=True)
class PciCandidate:
    """A function that might be offered. A VF need not have been enabled yet."""

    host: Host
    address: str
    vendor: str
    product: str
    pci_class: str
    pf: str | None

    @classmethod
    def at(cls, host: Host, address: str) -> "PciCandidate":
        """Read the function at an address from sysfs."""
        function = pci.Function(host, address)
        vendor, product, kind = map(function.read_id, ("vendor", "device", "class"))
        return cls(host, address, vendor, product, kind, host.link(f"{function.path}/physfn"))

    @property
    def function(self) -> pci.Function:
        return pci.Function(self.host, self.address)

    def enables_every_vf(self) -> bool:
        """Return whether its driver enables all VFs whatever count it is given, as QAT's does."""
        return self.vendor == QAT_VENDOR and self.product in QAT_PRODUCTS

    def interfaces(self) -> list[str]:
        """Return the names of its network interfaces, and of its PF's."""
        places = filter(None, (self.address, self.pf))
        return [name for each in places for name in self.host.names(f"{pci.DEVICES}/{each}/net")]


def same_slot(one: str, other: str) -> bool:
    """Return whether two PCI addresses differ only in their function number."""
    return one.rpartition(".")[0] == other.rpartition(".")[0]


def planned_vfs(card: PciCandidate, count: int) -> list[PciCandidate]:
    """Return the VFs that the card will have once `count` of them are enabled."""
    host, pf = card.host, card.function
    product = f"{int(host.read(f'{pf.path}/sriov_vf_device'), 16):04x}"
    addresses = pf.planned_vf_addresses(count)
    return [
        PciCandidate(host, a, card.vendor, product, card.pci_class, card.address) for a in addresses
    ]
