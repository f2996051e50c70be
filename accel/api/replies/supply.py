"""Replies that tell accel-kube what Kubernetes may have."""

from accel.api.replies.base import PciPath, ProductName, Reply, Scheduler, Unavailable, Uuid
from accel.api.replies.inventory import Offer


class SupplyOffer(Offer):
    sold_memory_mb: int | None
    """The size at which one unit is sold, which `accel:min_memory` goes by."""
    partitioning: str
    """`none`; or `for links` or `required`, if an instance's units are bound as one partition."""


class SupplyDeployable(Reply):
    uuid: Uuid
    name: str
    address: str
    product_name: ProductName
    numa_node: int | None
    pci_path: PciPath
    islands: dict[str, str]
    """By kind of link, such as `nvlink`: the first address among the devices that those join."""
    partitions: dict[str, list[str]]
    """The addresses in each partition that it is a member of, by name."""
    unavailable: Unavailable
    held_back: bool
    """It is kept for a queued request, so no further pod should be scheduled to it."""
    scheduler: Scheduler
    state: str
    serial: int
    """What `withdrawn` and `kept` name in an answer about it."""
    offers: list[SupplyOffer]
    """What Kubernetes may have now. Here `total` is its own units and the `free` ones."""
    possible: list[SupplyOffer]
    """Every type that the deployable could offer."""


class SupplyAnswer(Reply):
    key: str
    state: str
    """`offered`, `coming`, `elsewhere` or `refused`."""
    reason: str | None


class HostSupply(Reply):
    hostname: str
    deployables: list[SupplyDeployable]
    demands: list[SupplyAnswer]
