"""The node's ResourceSlices: one pool, named after the node."""

from collections.abc import Mapping, Sequence

from accel.kube.inventory import MAX_SLICE_DEVICES, DeviceGroup, short_hash
from accel.kube.k8s_client import K8sClient, K8sObject
from accel.kube.settings import DRA, DRIVER

TYPES = {str: "string", int: "int", bool: "bool"}


def devices(kinds: Sequence[DeviceGroup], leased: Mapping[str, str]) -> list[K8sObject]:
    found = []
    for kind in kinds:
        if kind.route == DRA and kind.supplied:
            attributes = {name: {TYPES[type(v)]: v} for name, v in kind.attributes().items()}
            # A slice has no way to say "unhealthy" without an alpha feature.
            names = [
                n for n in kind.names(leased) if n in leased or not kind.deployable.unavailable
            ]
            found += [{"name": name, "attributes": attributes} for name in names]
    return found


def publish(cluster: K8sClient, node: str, listed: Sequence[K8sObject]) -> None:
    """It looks each time, as a kubelet deletes the node's slices when it starts."""
    chunks = [
        listed[start : start + MAX_SLICE_DEVICES]
        for start in range(0, len(listed), MAX_SLICE_DEVICES)
    ]
    prefix = node if len(node) < 200 else short_hash(node)
    wanted = {f"{prefix}-{DRIVER}-{n}": chunk for n, chunk in enumerate(chunks)}
    old = {each["metadata"]["name"]: each for each in cluster.slices()}
    pools = [each["spec"]["pool"] for each in old.values()]
    whole = all(pool == pools[0] and pool["resourceSliceCount"] == len(old) for pool in pools)
    if whole and wanted == {name: each["spec"].get("devices") for name, each in old.items()}:
        return
    generation = 1 + max((pool["generation"] for pool in pools), default=0)
    pool = {"name": node, "generation": generation, "resourceSliceCount": len(wanted)}
    for name, chunk in wanted.items():
        metadata = old[name]["metadata"] if name in old else _new(cluster, node, name)
        spec = {"driver": DRIVER, "nodeName": node, "pool": pool, "devices": chunk}
        cluster.save_slice({"metadata": metadata, "spec": spec})
    for name in old.keys() - wanted.keys():
        cluster.delete_slice(name)


def _new(cluster: K8sClient, node: str, name: str) -> K8sObject:
    uid = cluster.node()["metadata"]["uid"]
    owner = {"apiVersion": "v1", "kind": "Node", "name": node, "uid": uid, "controller": True}
    return {"name": name, "ownerReferences": [owner]}
