"""How a host's devices are connected, as drivers state it: PCIe paths, links and partitions."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from enum import StrEnum

NVLINK = "nvlink"
XGMI = "xgmi"


@dataclass(frozen=True)
class Link:
    """The links of one kind, such as NVLink, that a device has to one peer, beside PCIe.

    A link counts for both ends if either states it, as a device on VFIO cannot be asked.
    """

    kind: str
    peer: str | None = None
    """The other device's address. None stands for the host's switches of that kind, which join
    all the devices that have a link to them."""
    count: int = 1


@dataclass(frozen=True)
class Partition:
    """A set of devices that the hardware lets one guest have together, with their links."""

    name: str
    members: tuple[str, ...]
    """The devices' addresses."""
    companions: tuple[str, ...] = ()
    """The addresses of other PCI functions, such as switches, that the guest must attach too."""
    closed: str | None = None
    """Why no guest can have it now, with the remedy. Tenants read this."""


class Partitioning(StrEnum):
    """What its device's partitions mean for the units of an offer."""

    NONE = "none"
    """Nothing: the links work among any devices."""
    FOR_LINKS = "for links"
    """The links work only if the instance's devices are exactly one partition."""
    REQUIRED = "required"
    """The instance's devices must be exactly one partition."""


@dataclass(frozen=True)
class Location:
    """Where one device is in its host. The fields are those of `Device`."""

    address: str = ""
    pci_path: tuple[str, ...] = ()
    links: tuple[Link, ...] = ()
    partitions: tuple[Partition, ...] = ()


UNKNOWN_LOCATION = Location()


def switches(pci_path: Sequence[str]) -> tuple[str, ...]:
    """Return the upstream port of each PCIe switch on a device's path, from the top down.

    Below the root port, each switch is two bridges: its upstream port, and a downstream port.
    """
    bridges = tuple(pci_path[1:])
    # Intel's VMD controller is no port. The root ports below it are in a domain of five digits.
    if bridges[1:] and bridges[1].find(":") > bridges[0].find(":"):
        bridges = bridges[1:]
    return bridges[1::2]


@dataclass(frozen=True)
class Island:
    """Devices that reach each other over links of one kind, if need be through one another."""

    kind: str
    members: tuple[str, ...]
    switched: bool
    """Whether the host's switches of that kind join them."""


def islands(locations: Iterable[Location]) -> list[Island]:
    """Return the islands of two or more among one host's devices, by kind and first member."""
    links = {each.address: each.links for each in locations}
    joined: dict[tuple[str, str | None], set[str | None]] = {}
    for address, own in links.items():
        for link in own:
            if link.peer is None or link.peer in links:
                ends = (joined.get((link.kind, end), {end}) for end in (address, link.peer))
                merged = set[str | None]().union(*ends)
                joined.update({(link.kind, end): merged for end in merged})
    found = {
        Island(kind, tuple(sorted(filter(None, ends))), None in ends)
        for (kind, _), ends in joined.items()
    }
    return sorted((i for i in found if len(i.members) > 1), key=lambda i: (i.kind, i.members))
