"""The OCI hook that fails a container's start if its device nodes are no longer its unit's.

The kernel gives a lost unit's numbers to the next unit, and a CDI file may be older than that.
A hook runs on the host, which need not have accel, so the script is in the CDI file itself.
"""

import re
from collections.abc import Sequence
from pathlib import PurePath
from typing import Any

from accel.client import Van
from accel.hypervisor import vfio
from accel.hypervisor.nvidia_toolkit import gpu_uuid
from accel.model.handles import MDEV, PCI, PciAddress

# The arguments are the VAN's UUID, then three for each node: its path, a file that must exist, and
# a line that the file must have, if any. Stdin is read so that the runtime's write to it succeeds.
SCRIPT = r"""
cat >/dev/null
van=$1
shift
while [ $# -gt 0 ]; do
    if [ -n "$3" ]; then grep -qsx "$3" "$2"; else [ -e "$2" ]; fi || {
        echo "accel: $1 is no longer a node of VAN $van, and may be another's." \
            "Once the VAN is Ready, attach it again; accel-kube does that for a claim." >&2
        exit 1
    }
    shift 3
done
"""


def hooks(van: Van, nodes: Sequence[str]) -> list[dict[str, Any]]:
    """Return the CDI hook that checks the VAN's nodes, or none if no node can be checked."""
    checks: list[str] = []
    # After VFIO's container come the groups of the VAN's device and of its companions.
    owners = dict(zip(nodes[2:], vfio.companions(van), strict=False))
    for node in nodes:
        if check := _ownership_check(owners.get(node, van), node):
            checks += [node, *check]
    hook = {
        "hookName": "createRuntime",
        "path": "/bin/sh",
        "args": ["sh", "-c", SCRIPT, "accel-nodes", van.uuid, *checks],
        "env": ["PATH=/usr/bin:/bin"],
    }
    return [hook] if checks else []


def _ownership_check(van: Van, node: str) -> tuple[str, str] | None:
    """Return a host file, and a pattern for a line in it, that show the node to be the VAN's."""
    name = PurePath(node).name
    if van.type in (PCI, MDEV) and name.isdigit():
        return f"/sys/kernel/iommu_groups/{name}/devices/{vfio.source(van)}", ""
    card = PciAddress.parse(van.deployable_name.rpartition("_")[2])
    if not (card and gpu_uuid(van)):
        return None
    # This covers a MIG slice's own nodes, whose numbers follow from its card's and from its place.
    if minor := re.fullmatch("nvidia([0-9]+)", name):
        return (
            f"/proc/driver/nvidia/gpus/{card}/information",
            f"Device Minor:[[:space:]]*{minor[1]}",
        )
    if node.startswith("/dev/dri/"):
        return f"/sys/bus/pci/devices/{card}/drm/{name}", ""
    return None
