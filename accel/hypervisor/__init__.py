"""Attaches VANs to guests, through a hypervisor plugin. The names in `__all__` are public."""

from accel.hypervisor.base import (
    Guest,
    GuestDevice,
    Hypervisor,
    HypervisorError,
    UnknownGuest,
    load,
)
from accel.hypervisor.guest_audit import audit
from accel.hypervisor.instance import Instance

__all__ = [
    "Guest",
    "GuestDevice",
    "Hypervisor",
    "HypervisorError",
    "Instance",
    "UnknownGuest",
    "audit",
    "load",
]
