"""Reads the state file of the kubelet's CPU manager."""

import errno
import json

from accel.model.devices import cpuset

STATE = "cpu_manager_state"


def managed_cpus(state: bytes) -> frozenset[int]:
    """Return the CPUs in the CPU manager's state: those of pods, and its shared pool.

    The shared pool includes `reservedSystemCPUs`, unless `strict-cpu-reservation` is set.
    """
    try:
        said = json.loads(state)
        if said["policyName"] == "none":
            return frozenset()
        given = (each for pod in said.get("entries", {}).values() for each in pod.values())
        return cpuset.parse(",".join([said["defaultCpuSet"], *given]))
    except (ValueError, LookupError, TypeError, AttributeError):
        # The privileged helper calls this too, and must not repeat what the file holds.
        raise OSError(errno.EINVAL, "it is not the state of a CPU manager") from None
