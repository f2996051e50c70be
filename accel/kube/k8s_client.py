"""The Kubernetes API, as plain dictionaries. etc/kubernetes/accel-kube.yaml allows each call."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import httpx2
import lightkube
from lightkube.generic_resource import create_global_resource, create_namespaced_resource

from accel.kube.errors import KubeError
from accel.kube.settings import DRIVER

K8sObject = dict[str, Any]

_DRA = "resource.k8s.io"
Node = create_global_resource("", "v1", "Node", "nodes")
Pod = create_namespaced_resource("", "v1", "Pod", "pods")
Claim = create_namespaced_resource(_DRA, "v1", "ResourceClaim", "resourceclaims")
DeviceClass = create_global_resource(_DRA, "v1", "DeviceClass", "deviceclasses")
Slice = create_global_resource(_DRA, "v1", "ResourceSlice", "resourceslices")
KubeVirt = create_namespaced_resource("kubevirt.io", "v1", "KubeVirt", "kubevirts")


def dig(found: Any, *path: str) -> Any:
    """A nested field, or an empty dictionary: Kubernetes leaves out what is empty."""
    for name in path:
        found = found.get(name) or {}
    return found


def namespaced_name(found: Mapping[str, Any]) -> str:
    return f"{found['metadata']['namespace']}/{found['metadata']['name']}"


class K8sClient:
    def __init__(self, node: str, kubeconfig: Path | None = None) -> None:
        self._node = node
        try:
            config = lightkube.KubeConfig.from_file(kubeconfig) if kubeconfig else None
            self._client: Any = lightkube.Client(config)
        except Exception as error:  # It passes on those of YAML, TLS and its own records.
            source = kubeconfig or "a service account, KUBECONFIG or ~/.kube/config"
            raise KubeError(f"No usable Kubernetes credentials in {source}: {error}") from error

    def close(self) -> None:
        self._client.close()

    def node(self) -> K8sObject:
        if found := self._get(Node, self._node):
            return found
        raise KubeError(f"Kubernetes has no node {self._node!r}; see --node.")

    def claim(self, namespace: str, name: str) -> K8sObject | None:
        return self._get(Claim, name, namespace)

    def claims(self) -> list[K8sObject]:
        return self._list(Claim, "*")

    def device_class(self, name: str) -> K8sObject | None:
        return self._get(DeviceClass, name)

    def own_pods(self) -> list[K8sObject]:
        """Those on this node that have not ended."""
        found = self._list(Pod, "*", {"spec.nodeName": self._node})
        return [pod for pod in found if dig(pod, "status", "phase") not in ("Succeeded", "Failed")]

    def unscheduled_pods(self) -> list[K8sObject]:
        return self._list(Pod, "*", {"spec.nodeName": "", "status.phase": "Pending"})

    def kubevirts(self) -> list[K8sObject]:
        with _calling():
            try:
                return [dict(each) for each in self._client.list(KubeVirt, namespace="*")]
            except httpx2.HTTPStatusError as error:  # Also lightkube's own errors.
                if error.response.status_code == 404:  # KubeVirt is not installed.
                    return []
                raise

    def slices(self) -> list[K8sObject]:
        return self._list(Slice, None, {"spec.nodeName": self._node, "spec.driver": DRIVER})

    def save_slice(self, body: K8sObject) -> None:
        exists = "resourceVersion" in body["metadata"]
        with _calling():
            (self._client.replace if exists else self._client.create)(Slice(**body))

    def delete_slice(self, name: str) -> None:
        with _calling():
            self._client.delete(Slice, name)

    def _get(self, kind: Any, name: str, namespace: str | None = None) -> K8sObject | None:
        with _calling():
            try:
                return dict(self._client.get(kind, name, namespace=namespace))
            except lightkube.ApiError as error:
                # A proxy, or a server without that API, says 404 too, but names no object.
                details = error.status.details
                if error.status.code == 404 and details and details.name == name:
                    return None
                raise

    def _list(
        self, kind: Any, namespace: str | None, fields: Mapping[str, str] | None = None
    ) -> list[K8sObject]:
        with _calling():
            found = self._client.list(kind, namespace=namespace, fields=fields, chunk_size=500)
            return [dict(each) for each in found]


@contextmanager
def _calling() -> Iterator[None]:
    try:
        yield
    except lightkube.ApiError as error:
        status = error.response.status_code
        raise KubeError(f"The Kubernetes API answered {status}: {error}") from error
    except (httpx2.HTTPError, lightkube.ConfigError, ValueError) as error:
        raise KubeError(f"No answer from the Kubernetes API: {error}") from error
