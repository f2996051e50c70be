"""Lists, activates and deactivates Fabric Manager's partitions, through NVIDIA's `fmpm`."""

import json
import re
from contextlib import suppress
from typing import NamedTuple

from accel.drivers.contract.driver import DriverError, InUse
from accel.drivers.contract.host import Host
from accel.drivers.host_access import pci
from accel.drivers.host_access.sysfs import FABRIC_MANAGER_CONFIG

TOOL = "fmpm"
BARE_METAL, SHARED, VGPU = "0", "1", "2"
"""The values of FABRIC_MODE."""
# fmpm exits with the library's negative return code.
NOT_SUPPORTED, IN_USE, NOT_CONFIGURED, NOT_CONNECTED = (code % 256 for code in (-3, -7, -8, -9))
REMEDIES = {
    NOT_SUPPORTED: "it is not in shared mode; set FABRIC_MODE=1",
    NOT_CONFIGURED: "it is starting, or waits for `fmpm --set-activated-list` after a restart",
    NOT_CONNECTED: "it does not answer on 127.0.0.1:6666; start nvidia-fabricmanager",
}
LIST_TIMEOUT = 15


class Gpu(NamedTuple):
    """A member of a partition. From the H100 on, Fabric Manager gives no address."""

    module_id: int
    address: str | None


class ListedPartition(NamedTuple):
    name: str
    """Its id."""
    active: bool
    gpus: tuple[Gpu, ...]


def list_partitions(host: Host) -> list[ListedPartition] | None:
    """Return the partitions, or None if the host does not use shared mode.

    Raise DriverError if it is set up for that mode, and they cannot be listed.
    """
    mode = _configured_mode(host)
    # The vGPU mode lists partitions too, but activates them only for VFs.
    if mode == VGPU or not (mode == SHARED or host.has_tool(TOOL)):
        return None
    if not host.has_tool(TOOL):
        raise DriverError(f"Fabric Manager is set to shared mode; install NVIDIA's {TOOL}")
    try:
        done = host.run(TOOL, ["-l"], timeout=LIST_TIMEOUT)
    except OSError as error:
        status, why = None, str(error.strerror or error)
    else:
        if done.status == 0:
            return _parse(done.stdout)
        status, why = done.status, REMEDIES.get(done.status) or done.complaint()
    if status == NOT_SUPPORTED or mode == BARE_METAL:
        return None
    raise DriverError(f"Fabric Manager does not list its partitions: {why}")


def is_active(host: Host, name: str) -> bool:
    """Return whether a partition is active, or raise DriverError if that is unknown."""
    return any(each.name == name and each.active for each in list_partitions(host) or ())


def activate(host: Host, name: str) -> None:
    """Activate a partition and read that back. Raise InUse if it, or an overlapping one, is."""
    done = host.run(TOOL, ["-a", name])
    if done.status == IN_USE:
        raise InUse(f"a GPU of partition {name} is in an active partition; see `{TOOL} -l`")
    if done.status or not is_active(host, name):
        why = REMEDIES.get(done.status) or done.complaint()
        raise DriverError(f"Fabric Manager did not activate partition {name}: {why}")


def deactivate(host: Host, name: str) -> None:
    """Deactivate a partition, and read that back."""
    done = host.run(TOOL, ["-d", name])  # It fails if the partition is not active.
    if is_active(host, name):
        why = REMEDIES.get(done.status) or done.complaint()
        raise DriverError(f"Fabric Manager did not deactivate partition {name}: {why}")


def _configured_mode(host: Host) -> str | None:
    """Return the mode in Fabric Manager's file, or None. In a container it has its own file."""
    try:
        text = host.read(FABRIC_MANAGER_CONFIG)
    except OSError:
        return None
    # SHARED_FABRIC_MODE is the setting's former name.
    modes = re.findall(r"^[ \t]*(?:SHARED_)?FABRIC_MODE[ \t]*=[ \t]*([0-9])", text, re.MULTILINE)
    return str(max(modes, default=BARE_METAL))


def _parse(text: str) -> list[ListedPartition]:
    """Read the JSON of `fmpm -l`."""
    try:
        return [
            ListedPartition(
                str(int(each["partitionId"])),
                bool(each["isActive"]),
                tuple(_parse_gpu(gpu["physicalId"], gpu["pciBusId"]) for gpu in each["gpuInfo"]),
            )
            for each in json.loads(text)["partitionInfo"]
        ]
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        raise DriverError(f"the output of `{TOOL} -l` is not understood: {error!r}") from error


def _parse_gpu(physical_id: int, bus_id: str) -> Gpu:
    with suppress(ValueError):
        return Gpu(int(physical_id), pci.normalize_address(bus_id))
    return Gpu(int(physical_id), None)
