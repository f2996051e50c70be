"""Finds the mdev types that KubeVirt would remove from this node.

At each heartbeat, virt-handler removes every mdev on its node whose type its configuration does
not name, whoever made it and whatever uses it.

The agent makes a removed mdev again at its next inspection, if it is still bound.
"""

import re
from collections.abc import Iterator

from accel.client import Offer
from accel.kube.errors import LOG
from accel.kube.k8s_client import K8sClient, K8sObject, dig
from accel.kube.settings import Settings
from accel.model.handles import MDEV

# virt-handler sets this label, to either value, on each node that it runs on.
VIRT_HANDLER_LABEL = "kubevirt.io/schedulable"
FEATURE_GATE = "DisableMDEVConfiguration"
NOT_CHECKED = "accel-kube has not yet been able to check whether KubeVirt would remove its mdevs"


class KubeVirtCheck:
    def __init__(self, settings: Settings, k8s: K8sClient) -> None:
        self._settings = settings
        self._k8s = k8s
        self._kept: list[set[str]] | None = None
        """For each KubeVirt that removes mdevs here, the types that it keeps. None if unknown."""
        self._next_refresh = 0.0
        self._logged: set[str] = set()

    def refresh(self) -> None:
        """Read KubeVirt's configuration, once per `--grace`. If that fails, keep the last one."""
        if (now := self._settings.clock()) < self._next_refresh:
            return
        labels = dig(self._k8s.get_node(), "metadata", "labels")
        installed = self._k8s.list_kubevirts() if VIRT_HANDLER_LABEL in labels else []
        configs = (dig(each, "spec", "configuration") for each in installed)
        kept = [set(_kept_types(each, labels)) for each in configs if _removes_mdevs(each)]
        if kept != self._kept:
            self._logged.clear()
        self._kept, self._next_refresh = kept, now + self._settings.grace

    def why_withheld(self, offer: Offer) -> str | None:
        """Return why no pod may be given a unit of this offer, or None if one may."""
        if offer.handle_type != MDEV:
            return None
        if self._kept is None:
            return NOT_CHECKED
        if all(kept.intersection(_type_names(offer)) for kept in self._kept):
            return None
        why = (
            f"KubeVirt would remove mdevs of type {offer.name} from this node; in the KubeVirt "
            "resource set mediatedDevicesConfiguration.enabled to false (before 1.8, the feature "
            f"gate {FEATURE_GATE}), or list the type with externalResourceProvider"
        )
        if offer.name not in self._logged:
            self._logged.add(offer.name)
            LOG.warning("Not offering %s: %s", offer.name, why)
        return why


def _removes_mdevs(config: K8sObject) -> bool:
    """Return whether KubeVirt's configuration lets virt-handler remove mdevs."""
    enabled = dig(config, "mediatedDevicesConfiguration").get("enabled")
    if enabled is None:
        return FEATURE_GATE not in dig(config, "developerConfiguration", "featureGates")
    return bool(enabled)


def _kept_types(config: K8sObject, labels: K8sObject) -> Iterator[str]:
    """Yield the mdev types that KubeVirt leaves alone on a node with these labels."""
    for device in dig(config, "permittedHostDevices", "mediatedDevices"):
        if device.get("externalResourceProvider"):
            yield device.get("mdevNameSelector", "").replace(" ", "_").strip()
    own = dig(config, "mediatedDevicesConfiguration")
    for_this_node = [
        name
        for entry in dig(own, "nodeMediatedDeviceTypes")
        if dig(entry, "nodeSelector").items() <= labels.items()
        for name in _listed_types(entry)
    ]
    yield from for_this_node or _listed_types(own)


def _listed_types(entry: K8sObject) -> list[str]:
    """Return an entry's mdev types, from the current field or from its deprecated spelling."""
    return list(dig(entry, "mediatedDeviceTypes") or dig(entry, "mediatedDevicesTypes"))


def _type_names(offer: Offer) -> Iterator[str]:
    """Yield the names by which KubeVirt may know the offer's mdev type: its id and sysfs name.

    The offer's display name lacks the brand that sysfs has, so that is found from a trait.
    """
    yield offer.name
    for brand in ("", "NVIDIA ", "GRID "):
        name = brand + offer.display_name
        if re.sub(r"[^A-Z0-9]+", "_", f"CUSTOM_MDEV_NAME_{name}".upper()) in offer.traits:
            yield name.replace(" ", "_")
