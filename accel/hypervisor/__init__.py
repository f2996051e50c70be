"""The instance end: turns VANs into a hypervisor's terms. The names in `__all__` are public."""

from accel.hypervisor.base import Hypervisor, HypervisorError, load, ready_vans

__all__ = ["Hypervisor", "HypervisorError", "load", "ready_vans"]
