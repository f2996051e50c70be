"""What a passthrough unit's place records.

A place is in the journal before the hardware is touched, and outlives the options. So it carries
what sysfs stops showing after the bind: its offer's name has the physical network, and its mode
says how the IOMMU group was found.
"""

from collections.abc import Sequence
from typing import NamedTuple, Self

from accel.drivers.contract.driver import DriverError, Replaced
from accel.model.hardware import Unit

ON_NETWORK = " on "
PREBOUND, COMPANIONS, UNMANAGED = "prebound ", " beside ", " unmanaged "


class GroupOrigin(NamedTuple):
    """The members of an IOMMU group that are not simply moved to VFIO and back."""

    prebound: Sequence[str] = ()
    """They were on VFIO already, and go back there."""
    companions: Sequence[str] = ()
    """The operator has not listed them."""
    unmanaged: Sequence[str] = ()
    """The operator chooses their driver."""

    @classmethod
    def of(cls, unit: Unit) -> Self:
        rest, _, unmanaged = unit.place.mode.partition(UNMANAGED)
        prebound, _, companions = rest.partition(COMPANIONS)
        return cls(prebound.removeprefix(PREBOUND).split(), companions.split(), unmanaged.split())

    def mode(self) -> str:
        lists = zip((PREBOUND, COMPANIONS, UNMANAGED), self, strict=True)
        return "".join(title + " ".join(members) for title, members in lists if members)

    def may_move(self, address: str) -> bool:
        return address not in (*self.companions, *self.unmanaged)


def address_of(unit: Unit) -> str:
    if unit.place.position is None:
        raise DriverError(f"{unit.place.offer} is not a PCI function")
    return unit.place.position.name


def require_same_ids(address: str, found: str, unit: Unit) -> None:
    """An address can pass to another device, when cards are swapped or buses renumbered."""
    offered = unit.place.offer.partition(ON_NETWORK)[0]
    if found != offered:
        raise Replaced(f"{address} is now a {found}, not the {offered} that was handed out")
