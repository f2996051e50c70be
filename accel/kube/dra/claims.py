"""Reads a ResourceClaim's devices and parameters, and builds its metadata file for KubeVirt."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from accel.kube.errors import KubeError
from accel.kube.k8s_client import K8sObject, dig
from accel.kube.settings import DRIVER

NAME = re.compile(r"[a-z0-9]([-a-z0-9.]*[a-z0-9])?")
# Where KubeVirt looks for a claim's devices.
METADATA_DIR = "/var/run/kubernetes.io/dra-device-attributes"


@dataclass(frozen=True)
class AllocatedDevice:
    """One of a claim's devices, as the scheduler chose it."""

    name: str
    pool: str
    request: str
    """REQUEST, or REQUEST/SUBREQUEST if the claim gave alternatives."""
    admin_access: bool
    """An admin's access to a device that may be another's. Nothing is bound for it."""

    @property
    def main_request(self) -> str:
        """The request's name without its subrequest."""
        return self.request.partition("/")[0]


def allocated_devices(claim: K8sObject) -> list[AllocatedDevice]:
    """Return the devices that the scheduler has given the claim from accel's driver."""
    return [
        AllocatedDevice(
            each["device"], each["pool"], each["request"], bool(each.get("adminAccess"))
        )
        for each in dig(claim, "status", "allocation", "devices", "results")
        if each["driver"] == DRIVER
    ]


def profile_of(claim: K8sObject, device: AllocatedDevice) -> tuple[str | None, bool]:
    """Return the profile named for the device, and whether an admin named it in the DeviceClass.

    The class's configuration comes first in the list, so the claim's overrides it.
    """
    profile = None
    class_profiles = set()
    for config in _configs_for(claim, device):
        parameters = config["opaque"]["parameters"]
        if unknown := parameters.keys() - {"apiVersion", "kind", "profile"}:
            raise KubeError(f"{min(unknown)!r} is no parameter of {DRIVER}; 'profile' is.")
        if "profile" not in parameters:
            continue
        given = parameters["profile"]
        if not (isinstance(given, str) and given.strip()):
            raise KubeError(f"The parameter 'profile' must be a name, not {given!r}.")
        profile = given.strip()
        if config.get("source") == "FromClass":
            class_profiles.add(profile)
    return profile, profile in class_profiles


def _configs_for(claim: K8sObject, device: AllocatedDevice) -> Iterator[K8sObject]:
    """Yield the allocation's configurations that are for accel's driver and for this device."""
    for config in dig(claim, "status", "allocation", "devices", "config"):
        requests = config.get("requests") or [device.request]
        applies = device.request in requests or device.main_request in requests
        if applies and dig(config, "opaque", "driver") == DRIVER:
            yield config


def metadata_file(
    claim: K8sObject, request: str, devices: Sequence[K8sObject]
) -> tuple[str, K8sObject]:
    """Return the container path and the content of the file that lists a request's devices."""
    metadata = {key: claim["metadata"][key] for key in ("name", "namespace", "uid")}
    content = {
        "apiVersion": "metadata.resource.k8s.io/v1alpha1",
        "kind": "DeviceMetadata",
        "metadata": metadata,
        "requests": [{"name": request, "devices": devices}],
    }
    folder = f"resourceclaims/{metadata['name']}"
    name_in_pod = dig(claim, "metadata", "annotations", "resource.kubernetes.io/pod-claim-name")
    # Anyone may write that annotation, and it becomes part of a path.
    if name_in_pod and NAME.fullmatch(name_in_pod):
        content["podClaimName"] = name_in_pod
        folder = f"resourceclaimtemplates/{name_in_pod}"
    return f"{METADATA_DIR}/{folder}/{request}/{DRIVER}-metadata.json", content
