"""Reads from the kubelet's PodResources API which devices and claims its pods hold."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

from accel.kube.kubelet import rpc
from accel.kube.kubelet.proto.pod_resources_pb2 import ListRequest, ListResponse


@dataclass
class PodResources:
    """The kubelet's answer. It leaves out plain init containers, and pods not yet admitted."""

    owners: dict[tuple[str, str], str] = field(default_factory=dict)
    """The pod, as NAMESPACE/NAME, that holds each pair of resource name and device id."""
    claims: set[str] = field(default_factory=set)
    """The claims in use, as NAMESPACE/NAME."""

    @classmethod
    def read(cls, kubelet_dir: Path) -> Self:
        """Ask the kubelet. Raise KubeError if it does not answer."""
        socket = kubelet_dir / "pod-resources/kubelet.sock"
        response: ListResponse = rpc.call(socket, rpc.LIST_PODS, ListRequest())
        found = cls()
        for pod in response.pods:
            for container in pod.containers:
                found.claims |= {f"{claim.namespace}/{claim.name}" for claim in container.claims}
                for devices in container.devices:
                    for device_id in devices.ids:
                        found.owners[devices.resource, device_id] = f"{pod.namespace}/{pod.name}"
        return found

    def count_devices(self, pod: str, resource: str) -> int:
        """Return how many devices of the resource the pod holds."""
        return sum(name == resource and owner == pod for (name, _), owner in self.owners.items())
