"""Reads from the kubelet's checkpoint which pod it has given a device plugin's device to.

The file is internal to the kubelet. It is the only source for a plain init container's devices,
which PodResources leaves out. The kubelet writes it after each Allocate.
"""

import json
from pathlib import Path

from accel.kube.errors import LOG, KubeError


def find_pod_uid(kubelet_dir: Path, resource: str, device_id: str) -> str | None:
    """Return the UID of the pod that has the device, or None if the file cannot be read."""
    path = kubelet_dir / "device-plugins/kubelet_internal_checkpoint"
    try:
        for entry in json.loads(path.read_bytes())["Data"]["PodDeviceEntries"] or ():
            ids_by_numa_node = entry["DeviceIDs"].values()
            if entry["ResourceName"] == resource and any(device_id in i for i in ids_by_numa_node):
                return str(entry["PodUID"])
    except (OSError, ValueError, LookupError, TypeError, AttributeError) as error:
        LOG.warning("Cannot read %s: %r", path, error)
        return None
    raise KubeError(f"The kubelet has given {device_id} to no pod.")
