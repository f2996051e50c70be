"""Publishes the node's ResourceSlices: one pool, named after the node."""

from collections.abc import Sequence

from accel.kube.checkpoint import PreparedDevice
from accel.kube.inventory import MAX_SLICE_DEVICES, DeviceGroup, short_hash
from accel.kube.k8s_client import K8sClient, K8sObject
from accel.kube.settings import DRA, DRIVER

ATTRIBUTE_TYPES = {str: "string", int: "int", bool: "bool"}


def list_devices(
    groups: Sequence[DeviceGroup], prepared: Sequence[PreparedDevice]
) -> list[K8sObject]:
    """Return the devices that the slices should list: those on offer, and those in use."""
    in_use = {device.name: device.resource for device in prepared}
    bound = {device.name for device in prepared if device.van and not device.given_up}
    devices = []
    for group in sorted(groups, key=_partition_order):
        # A held-back card's devices in use go too, or a pending pod would get each as it is freed.
        if group.resource != DRA or group.deployable.held_back:
            continue
        names = group.device_names(in_use)
        if group.is_withdrawn:
            names = [name for name in names if name in bound]
        elif group.deployable.unavailable:  # Only an alpha feature lets a slice say "unhealthy".
            names = [name for name in names if name in in_use]
        fields = _device_fields(group) if names else {}
        devices += [{"name": name, **fields} for name in names]
    return devices


def _partition_order(group: DeviceGroup) -> list[list[str]]:
    """Return a sort key that lists a partition's members together, as the scheduler takes them."""
    partitions = map(sorted, group.deployable.partitions.values())
    return sorted(partitions, key=len, reverse=True)


def _device_fields(group: DeviceGroup) -> K8sObject:
    """Return the attributes and capacities of a group's devices, as the API server stores them."""
    attributes = {
        name: {ATTRIBUTE_TYPES[type(value)]: value} for name, value in group.attributes.items()
    }
    capacity = {name: {"value": _quantity(size)} for name, size in group.capacities_mb.items()}
    return {"attributes": attributes} | ({"capacity": capacity} if capacity else {})


def _quantity(size: int) -> str:
    """Return a number of MiB in the canonical form, so that `publish` finds it unchanged."""
    for unit in ("Mi", "Gi"):
        if size % 1024:
            return f"{size}{unit}"
        size //= 1024
    return f"{size}Ti"


def publish(k8s: K8sClient, node: str, devices: Sequence[K8sObject]) -> None:
    """Make the node's slices list exactly these devices, writing nothing if they already do.

    The slices are read each time, because a kubelet deletes them when it starts.
    """
    prefix = node if len(node) < 200 else short_hash(node)
    wanted = {
        f"{prefix}-{DRIVER}-{number}": devices[start : start + MAX_SLICE_DEVICES]
        for number, start in enumerate(range(0, len(devices), MAX_SLICE_DEVICES))
    }
    old = {each["metadata"]["name"]: each for each in k8s.list_slices()}
    pools = [each["spec"]["pool"] for each in old.values()]
    complete = all(pool == pools[0] and pool["resourceSliceCount"] == len(old) for pool in pools)
    if complete and wanted == {name: each["spec"].get("devices") for name, each in old.items()}:
        return
    generation = 1 + max((pool["generation"] for pool in pools), default=0)
    pool = {"name": node, "generation": generation, "resourceSliceCount": len(wanted)}
    for name, chunk in wanted.items():
        metadata = old[name]["metadata"] if name in old else _new_metadata(k8s, node, name)
        spec = {"driver": DRIVER, "nodeName": node, "pool": pool, "devices": chunk}
        k8s.save_slice({"metadata": metadata, "spec": spec})
    for name in old.keys() - wanted.keys():
        k8s.delete_slice(name)


def _new_metadata(k8s: K8sClient, node: str, name: str) -> K8sObject:
    """Return a new slice's metadata. The node owns the slice, so that they are deleted together."""
    uid = k8s.get_node()["metadata"]["uid"]
    owner = {"apiVersion": "v1", "kind": "Node", "name": node, "uid": uid, "controller": True}
    return {"name": name, "ownerReferences": [owner]}
