"""How a host's devices are connected, as drivers state it: PCIe paths, links and partitions."""

from dataclasses import dataclass
from enum import StrEnum

NVLINK = "nvlink"
XGMI = "xgmi"


@dataclass(frozen=True)
class Link:
    """The links of one kind, such as NVLink, that a device has to one peer, beside PCIe."""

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
