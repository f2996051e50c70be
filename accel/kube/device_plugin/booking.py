"""Books the device plugin's units to their pods' projects.

Allocate names no pod, and its failure ends the pod, so it binds for accel-kube's own project. The
units pass to the pod's project once the kubelet names the pod, and no container starts before
that. The kubelet keeps trying to start one that a quota has refused.
"""

from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress

from accel.kube.binder import Binder
from accel.kube.checkpoint import Checkpoint, PreparedDevice
from accel.kube.errors import LOG, KubeError, OverQuota
from accel.kube.k8s_client import K8sClient, dig, namespaced_name
from accel.kube.kubelet import device_checkpoint
from accel.kube.kubelet.pod_resources import PodResources
from accel.kube.settings import Settings

STATIC_POD_UID = "kubernetes.io/config.mirror"
"""The annotation of a mirror pod that has the UID by which the kubelet knows it."""


class PodBookings:
    def __init__(
        self, settings: Settings, k8s: K8sClient, checkpoint: Checkpoint, binder: Binder
    ) -> None:
        self._settings = settings
        self._k8s = k8s
        self._checkpoint = checkpoint
        self._binder = binder

    def book_before_start(self, resource: str, names: Sequence[str]) -> None:
        """Book a container's units and the rest of its pod's, all or none. Raise if refused."""
        unbooked = self._unbooked()
        starting = [each for each in unbooked if each.resource == resource and each.name in names]
        if not starting:
            return
        owners = PodResources.read(self._settings.kubelet_dir).owners
        first = starting[0].name
        pod = owners.get((resource, first)) or self._pod_of_init_container(resource, first)
        if pod is None:  # No tenant can cause this, and a later kubelet must not stop all pods.
            LOG.warning("%s counts against no pod's project: its pod is not known", first)
            return
        own = [d for d in unbooked if d in starting or owners.get((d.resource, d.name)) == pod]
        self._book(pod, own)

    def book_listed(self, usable: Sequence[PreparedDevice]) -> None:
        """Book the units of pods that the kubelet lists, so that they count before any start."""
        by_pod = defaultdict(list)
        for device in self._unbooked():
            if device.owner and device in usable:
                by_pod[device.owner].append(device)
        for pod, devices in by_pod.items():
            with suppress(OverQuota):  # The pod is told when its container is to start.
                self._book(pod, devices)

    def _unbooked(self) -> list[PreparedDevice]:
        return [each for each in self._checkpoint.plugin_devices() if each.van and each.unbooked]

    def _book(self, pod: str, devices: Sequence[PreparedDevice]) -> None:
        """Book those of the devices that the kubelet has not allocated again since."""
        allocations = {device.allocation_id for device in devices}
        with self._checkpoint.lock_all(device.name for device in devices):
            if current := [each for each in self._unbooked() if each.allocation_id in allocations]:
                self._binder.transfer(current, pod, self._settings.project_for(pod))

    def _pod_of_init_container(self, resource: str, name: str) -> str | None:
        """Return the pod, as NAMESPACE/NAME, of a device that PodResources does not list.

        If the kubelet's checkpoint cannot be read, the container starts on accel-kube's own
        project.
        """
        uid = device_checkpoint.find_pod_uid(self._settings.kubelet_dir, resource, name)
        if uid is None:
            return None
        pods = self._k8s.list_node_pods()
        found = [pod for pod in pods if pod["metadata"]["uid"] == uid]
        # Only after those, because anyone may write an annotation.
        found += [p for p in pods if dig(p, "metadata", "annotations", STATIC_POD_UID) == uid]
        if not found:
            raise KubeError(f"Kubernetes has no pod {uid} on this node, which has {name}.")
        return namespaced_name(found[0])
