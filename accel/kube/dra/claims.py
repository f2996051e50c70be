"""What a ResourceClaim says, and the file in which a container is told of it."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from accel.kube.errors import KubeError
from accel.kube.k8s_client import K8sObject, dig
from accel.kube.settings import DRIVER

NAME = re.compile(r"[a-z0-9]([-a-z0-9.]*[a-z0-9])?")
# Where KubeVirt looks for a claim's devices.
METADATA = "/var/run/kubernetes.io/dra-device-attributes"


@dataclass(frozen=True)
class AllocatedDevice:
    """One of a claim's devices, as the scheduler chose it."""

    name: str
    pool: str
    request: str
    """With its subrequest, if the claim gave alternatives."""
    watching: bool
    """An admin's access to a device that may be another's."""

    @property
    def main_request(self) -> str:
        return self.request.partition("/")[0]


def allocated_devices(claim: K8sObject) -> list[AllocatedDevice]:
    return [
        AllocatedDevice(
            each["device"], each["pool"], each["request"], bool(each.get("adminAccess"))
        )
        for each in dig(claim, "status", "allocation", "devices", "results")
        if each["driver"] == DRIVER
    ]


def profile_of(claim: K8sObject, device: AllocatedDevice) -> tuple[str | None, bool]:
    """The profile's name, and whether it is one that an admin gave the class.

    The class's configuration comes first in the list, so the claim's overrides it.
    """
    profile, of_class = None, set()
    for config in dig(claim, "status", "allocation", "devices", "config"):
        requests = config.get("requests") or [device.request]
        ours = dig(config, "opaque", "driver") == DRIVER
        if ours and {device.request, device.main_request} & set(requests):
            parameters: Any = config["opaque"]["parameters"]
            if unknown := parameters.keys() - {"apiVersion", "kind", "profile"}:
                raise KubeError(f"{min(unknown)!r} is no parameter of {DRIVER}; 'profile' is.")
            profile = parameters.get("profile", profile)
            if "profile" in parameters and not (isinstance(profile, str) and profile.strip()):
                raise KubeError(f"The parameter 'profile' must be a name, not {profile!r}.")
            if profile and "profile" in parameters and config.get("source") == "FromClass":
                of_class.add(profile.strip())
    name = profile.strip() if profile else None
    return name, name in of_class


def metadata_file(
    claim: K8sObject, request: str, devices: Sequence[K8sObject]
) -> tuple[str, K8sObject]:
    """The path in the container, and the content."""
    named = {key: claim["metadata"][key] for key in ("name", "namespace", "uid")}
    content = {
        "apiVersion": "metadata.resource.k8s.io/v1alpha1",
        "kind": "DeviceMetadata",
        "metadata": named,
        "requests": [{"name": request, "devices": devices}],
    }
    folder = f"resourceclaims/{named['name']}"
    # Anyone may write that annotation, and it becomes part of a path.
    in_pod = dig(claim, "metadata", "annotations", "resource.kubernetes.io/pod-claim-name")
    if in_pod and NAME.fullmatch(in_pod):
        content["podClaimName"], folder = in_pod, f"resourceclaimtemplates/{in_pod}"
    return f"{METADATA}/{folder}/{request}/{DRIVER}-metadata.json", content
