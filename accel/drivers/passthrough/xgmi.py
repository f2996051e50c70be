"""Finds the xGMI links between AMD GPUs.

amdgpu shows which hive, or set of linked GPUs, a card is in. VFIO and gim show nothing, so there
the links come from the card's last description, or else from the kind of baseboard.
"""

from contextlib import suppress

from accel.drivers.host_access import pci
from accel.drivers.passthrough.candidates import PciCandidate
from accel.model.hardware import Device
from accel.model.topology import XGMI, Link

AMD_VENDOR = "1002"
MESHED_PRODUCTS = ("74a1", "74a2", "74a5", "74a8", "74a9", "75a0", "75a3")
"""MI300X to MI355X, whose only baseboard links each GPU to all the others."""


def find_links(card: PciCandidate, last: Device | None) -> tuple[Link, ...]:
    """Return one link to each other GPU of the card's hive. Other vendors' cards have none."""
    if card.vendor != AMD_VENDOR:
        return ()
    own = _hive_id(card)
    known = {link.peer for link in last.links} if last else set()

    def is_linked(other: PciCandidate) -> bool:
        if own and (theirs := _hive_id(other)):
            return own == theirs
        return other.address in known or card.product in MESHED_PRODUCTS

    others = (PciCandidate.at(card.host, address) for address in card.host.names(pci.DEVICES))
    return tuple(
        Link(XGMI, other.address)
        for other in others
        if (other.vendor, other.product) == (card.vendor, card.product)
        and other.address != card.address
        and is_linked(other)
    )


def _hive_id(card: PciCandidate) -> str | None:
    # The hive's nodeN links cannot be used: an unbind removes the last one, whoever has left.
    with suppress(OSError):
        return card.host.read(f"{card.function.path}/xgmi_hive_info/xgmi_hive_id")
    return None
