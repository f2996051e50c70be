"""What the kubelet says that its pods hold."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

from accel.kube.kubelet import rpc


@dataclass
class PodResources:
    """PodResources. It leaves out plain init containers, and pods not yet admitted."""

    owners: dict[tuple[str, str], str] = field(default_factory=dict)
    """The pod that has each resource name and device id."""
    claims: set[str] = field(default_factory=set)

    @classmethod
    def read(cls, kubelet_dir: Path) -> Self:
        found = cls()
        socket = kubelet_dir / "pod-resources/kubelet.sock"
        for pod in rpc.call(socket, rpc.LIST_PODS, {})["pods"]:
            for container in pod["containers"]:
                found.claims |= {f"{c['namespace']}/{c['name']}" for c in container["claims"]}
                for held in container["devices"]:
                    keys = ((held["resource"], name) for name in held["ids"])
                    found.owners |= dict.fromkeys(keys, f"{pod['namespace']}/{pod['name']}")
        return found

    def count(self, pod: str, resource: str) -> int:
        return sum(key[0] == resource and owner == pod for key, owner in self.owners.items())
