"""Encodes and decodes what a passthrough unit's place records. No other module knows the format.

A place is in the journal before the hardware is touched, and outlives the options. So it carries
what sysfs stops showing after the bind: its offer's name is an `OfferName`, and its mode is a
`GroupOrigin`. Journals and databases hold both as strings, so their format must not change.
"""

from collections.abc import Sequence
from typing import NamedTuple, Self

from accel.drivers.contract.driver import DriverError, Replaced
from accel.model.hardware import Unit

ON_NETWORK = " on "
PREBOUND, COMPANIONS, UNMANAGED = "prebound ", " beside ", " unmanaged "


class OfferName(NamedTuple):
    """What an offer's name says, as in "8086:154c on physnet1"."""

    pci_ids: str
    """VENDOR:PRODUCT."""
    physical_network: str = ""

    @classmethod
    def of(cls, unit: Unit) -> Self:
        """Decode the name of the offer that a unit was placed on."""
        pci_ids, _, network = unit.place.offer.partition(ON_NETWORK)
        return cls(pci_ids, network)

    def encode(self) -> str:
        """Return the string for an offer's name."""
        return self.with_network(self.pci_ids)

    def with_network(self, product: str) -> str:
        """Return a product's name or ids, followed by the physical network if there is one."""
        return product + ON_NETWORK + self.physical_network if self.physical_network else product


class GroupOrigin(NamedTuple):
    """How an IOMMU group was found: the members that are not simply moved to VFIO and back."""

    prebound: Sequence[str] = ()
    """The addresses that were on VFIO already, and go back there."""
    companions: Sequence[str] = ()
    """Those that the operator has not listed."""
    unmanaged: Sequence[str] = ()
    """Those whose driver the operator chooses."""

    @classmethod
    def of(cls, unit: Unit) -> Self:
        """Decode the mode of a unit's place."""
        rest, _, unmanaged = unit.place.mode.partition(UNMANAGED)
        prebound, _, companions = rest.partition(COMPANIONS)
        return cls(prebound.removeprefix(PREBOUND).split(), companions.split(), unmanaged.split())

    def encode(self) -> str:
        """Return the string for an offer's mode. It is empty for an ordinary group."""
        lists = zip((PREBOUND, COMPANIONS, UNMANAGED), self, strict=True)
        return "".join(title + " ".join(members) for title, members in lists if members)

    def may_move(self, address: str) -> bool:
        """Return whether accel may change this member's driver."""
        return address not in (*self.companions, *self.unmanaged)


def address_of(unit: Unit) -> str:
    """Return the PCI address of the function that a unit was placed on."""
    if unit.place.position is None:
        raise DriverError(f"{unit.place.offer} is not a PCI function")
    return unit.place.position.name


def require_same_ids(address: str, found: str, unit: Unit) -> None:
    """Raise Replaced unless `found`, a function's VENDOR:PRODUCT, is what the unit was placed on.

    An address can pass to another device, when cards are swapped or buses renumbered.
    """
    offered = OfferName.of(unit).pci_ids
    if found != offered:
        raise Replaced(f"{address} is now a {found}, not the {offered} that was handed out")
