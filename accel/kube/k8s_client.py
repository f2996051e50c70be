"""A Kubernetes API client that returns plain dictionaries.

etc/kubernetes/accel-kube.yaml must allow each call.
"""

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

_DRA_GROUP = "resource.k8s.io"
Node = create_global_resource("", "v1", "Node", "nodes")
Pod = create_namespaced_resource("", "v1", "Pod", "pods")
Claim = create_namespaced_resource(_DRA_GROUP, "v1", "ResourceClaim", "resourceclaims")
DeviceClass = create_global_resource(_DRA_GROUP, "v1", "DeviceClass", "deviceclasses")
Slice = create_global_resource(_DRA_GROUP, "v1", "ResourceSlice", "resourceslices")
KubeVirt = create_namespaced_resource("kubevirt.io", "v1", "KubeVirt", "kubevirts")


def dig(value: Any, *path: str) -> Any:
    """Return a nested field, or {} if it is missing. Kubernetes leaves out what is empty."""
    for name in path:
        value = value.get(name) or {}
    return value


def namespaced_name(obj: Mapping[str, Any]) -> str:
    """Return a Kubernetes object's name as NAMESPACE/NAME."""
    return f"{obj['metadata']['namespace']}/{obj['metadata']['name']}"


class K8sClient:
    """The calls that one node makes. Each raises KubeError if it fails."""

    def __init__(self, node: str, kubeconfig: Path | None = None) -> None:
        self._node = node
        try:
            config = lightkube.KubeConfig.from_file(kubeconfig) if kubeconfig else None
            self._client: Any = lightkube.Client(config)
        except Exception as error:  # lightkube lets YAML, TLS and other errors through.
            source = kubeconfig or "a service account, KUBECONFIG or ~/.kube/config"
            raise KubeError(f"No usable Kubernetes credentials in {source}: {error}") from error

    def close(self) -> None:
        self._client.close()

    def get_node(self) -> K8sObject:
        if found := self._get(Node, self._node):
            return found
        raise KubeError(f"Kubernetes has no node {self._node!r}; see --node.")

    def get_claim(self, namespace: str, name: str) -> K8sObject | None:
        return self._get(Claim, name, namespace)

    def list_claims(self) -> list[K8sObject]:
        """Return the ResourceClaims of all namespaces."""
        return self._list(Claim, "*")

    def get_device_class(self, name: str) -> K8sObject | None:
        return self._get(DeviceClass, name)

    def list_device_classes(self) -> list[K8sObject]:
        return self._list(DeviceClass, None)

    def list_node_pods(self) -> list[K8sObject]:
        """Return the pods on this node that have not ended."""
        found = self._list(Pod, "*", {"spec.nodeName": self._node})
        return [pod for pod in found if dig(pod, "status", "phase") not in ("Succeeded", "Failed")]

    def list_unscheduled_pods(self) -> list[K8sObject]:
        return self._list(Pod, "*", {"spec.nodeName": "", "status.phase": "Pending"})

    def list_kubevirts(self) -> list[K8sObject]:
        """Return the cluster's KubeVirt resources, or none if KubeVirt is not installed."""
        with _translate_errors():
            try:
                return [dict(each) for each in self._client.list(KubeVirt, namespace="*")]
            except httpx2.HTTPStatusError as error:  # Also lightkube's own errors.
                if error.response.status_code == 404:
                    return []
                raise

    def list_slices(self) -> list[K8sObject]:
        """Return accel's ResourceSlices for this node."""
        return self._list(Slice, None, {"spec.nodeName": self._node, "spec.driver": DRIVER})

    def save_slice(self, body: K8sObject) -> None:
        """Create the ResourceSlice, or replace it if it has a resourceVersion."""
        with _translate_errors():
            if "resourceVersion" in body["metadata"]:
                self._client.replace(Slice(**body))
            else:
                self._client.create(Slice(**body))

    def delete_slice(self, name: str) -> None:
        with _translate_errors():
            self._client.delete(Slice, name)

    def _get(self, kind: Any, name: str, namespace: str | None = None) -> K8sObject | None:
        """Return the object, or None if the API server says that it does not exist."""
        with _translate_errors():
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
        """Return the objects of a kind that match the field selector, in all pages."""
        with _translate_errors():
            found = self._client.list(kind, namespace=namespace, fields=fields, chunk_size=500)
            return [dict(each) for each in found]


@contextmanager
def _translate_errors() -> Iterator[None]:
    """Turn a failed call to the Kubernetes API into a KubeError."""
    try:
        yield
    except lightkube.ApiError as error:
        status = error.response.status_code
        raise KubeError(f"The Kubernetes API answered {status}: {error}") from error
    except (httpx2.HTTPError, lightkube.ConfigError, ValueError) as error:
        raise KubeError(f"No answer from the Kubernetes API: {error}") from error
