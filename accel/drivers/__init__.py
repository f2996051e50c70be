"""The public API for driver authors: the names in `__all__`.

`contract` holds the interfaces. `host_access`, `linux` and `privileged` reach the machine. The
other packages are accel's own drivers.
"""

from accel.drivers.contract.driver import (
    Declined,
    Driver,
    DriverError,
    InUse,
    Missing,
    Replaced,
    Unsuitable,
    partition_holding,
    trait,
)
from accel.drivers.contract.host import Holder, Host, Output
from accel.model.handles import Handle, mdev_handle, pci_handle
from accel.model.hardware import (
    Deployable,
    Device,
    Holding,
    Identity,
    Image,
    NotOffered,
    Offer,
    Place,
    Position,
    Tenure,
    Unit,
    Wiping,
)
from accel.model.topology import Link, Partition, Partitioning

__all__ = [
    "Declined",
    "Deployable",
    "Device",
    "Driver",
    "DriverError",
    "Handle",
    "Holder",
    "Holding",
    "Host",
    "Identity",
    "Image",
    "InUse",
    "Link",
    "Missing",
    "NotOffered",
    "Offer",
    "Output",
    "Partition",
    "Partitioning",
    "Place",
    "Position",
    "Replaced",
    "Tenure",
    "Unit",
    "Unsuitable",
    "Wiping",
    "mdev_handle",
    "partition_holding",
    "pci_handle",
    "trait",
]
