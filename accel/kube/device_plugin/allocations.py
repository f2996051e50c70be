"""Binds, checks and releases the units that pods get through the device plugin.

The kubelet's calls name no pod, and it never says when a pod is done with a device. Both have to
be found out from its PodResources API.
"""

import time
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path

from accel.client import ApiError, BindError, Unreachable, Van
from accel.hypervisor.nvidia_toolkit import NO_OTHER_GPUS, gpu_uuid
from accel.kube import pod_requests
from accel.kube.binder import USABLE_STATES, Binder
from accel.kube.cdi_files import CdiFiles
from accel.kube.checkpoint import SUPPLY_LOCK, Checkpoint, PreparedDevice, new_uuid
from accel.kube.device_plugin.booking import PodBookings
from accel.kube.errors import LOG, KubeError
from accel.kube.inventory import DeviceGroup, NodeInventory, require_partition
from accel.kube.k8s_client import K8sClient, K8sObject, namespaced_name
from accel.kube.kubelet.pod_resources import PodResources
from accel.kube.kubelet.proto.device_plugin_pb2 import CdiDevice, ContainerAllocation, DeviceSpec
from accel.kube.settings import DRA, Settings
from accel.model.handles import CPUSET, MDEV, PCI

VARIABLE_PREFIXES = {PCI: "PCI_RESOURCE", MDEV: "MDEV_PCI_RESOURCE"}
# An error fails the pod for good, but the kubelet admits no other pod while Allocate runs.
ALLOCATE_TIMEOUT = 60
BUSY_STATUSES = (429, 502, 503, 504)


def kubevirt_variable(handle_type: str, resource: str) -> str:
    """Return the variable from which KubeVirt reads a resource's addresses. It keeps hyphens."""
    suffix = resource.upper().replace("/", "_").replace(".", "_")
    return f"{VARIABLE_PREFIXES[handle_type]}_{suffix}"


def boot_id() -> str:
    return Path("/proc/sys/kernel/random/boot_id").read_text().strip()


class PluginAllocations:
    def __init__(
        self,
        settings: Settings,
        k8s: K8sClient,
        inventory: NodeInventory,
        checkpoint: Checkpoint,
        binder: Binder,
        cdi_files: CdiFiles,
    ) -> None:
        self._settings = settings
        self._k8s = k8s
        self._inventory = inventory
        self._checkpoint = checkpoint
        self._binder = binder
        self._cdi_files = cdi_files
        self._bookings = PodBookings(settings, k8s, checkpoint, binder)
        # Both by allocation id.
        self._unused_since: dict[str, float] = {}
        self._faults: dict[str, str] = {}

    def in_use(self, device: PreparedDevice) -> bool:
        """Return whether the device is bound, and a pod may still have it."""
        return device.van is not None and device.allocation_id not in self._unused_since

    def fault_of(self, device: PreparedDevice) -> str | None:
        """Return why the device's unit cannot be used, as the ledger last told."""
        return self._faults.get(device.allocation_id)

    def allocate(self, resource: str, names: Sequence[str]) -> ContainerAllocation:
        """Bind a clean unit for each named device, and return what the container gets.

        While accel is busy or unreachable, it tries again until ALLOCATE_TIMEOUT.
        """
        deadline = time.monotonic() + ALLOCATE_TIMEOUT
        while True:
            try:
                batches = self._inventory.split_into_bindings(names)
                for batch in batches:  # Start every bind before waiting for any.
                    self._bind_clean_units(resource, batch, deadline=0)
                bound = (self._bind_clean_units(resource, batch, deadline) for batch in batches)
                devices = [device for each in bound for device in each]
                break
            except (Unreachable, ApiError) as error:
                refused = isinstance(error, ApiError) and error.status not in BUSY_STATUSES
                if refused or time.monotonic() > deadline:
                    raise
                time.sleep(0.5)
        if late := [device.name for device in devices if not device.van]:
            raise KubeError(f"{', '.join(late)} was not ready within {ALLOCATE_TIMEOUT} s.")
        LOG.info("Allocated %s as %s", ", ".join(names), resource)
        return self._hand_over(resource, devices)

    def before_start(self, resource: str, names: Sequence[str]) -> None:
        """Raise unless a container may start with these devices, which are then booked to it."""
        devices = filter(None, map(self._checkpoint.get, names))
        if not any(map(self.fault_of, devices)):  # Otherwise the fault is the better answer.
            self._bookings.book_before_start(resource, names)
        for name in names:
            self._check_before_start(resource, name)

    def book_to_projects(self) -> None:
        """Book to their projects the units whose pods are known, as far as quotas allow."""
        devices = self._checkpoint.plugin_devices()
        self._bookings.book_listed([d for d in devices if self.in_use(d) and not self.fault_of(d)])

    def _check_before_start(self, resource: str, name: str) -> None:
        """Mark the device as used by a container. Raise if it is not what Allocate answered.

        The kubelet repeats Allocate's answer at every start of the container, even after a reboot.
        """
        with self._checkpoint.lock(name):
            device = self._checkpoint.get(name)
            if device is None or device.van is None or device.resource != resource:
                raise KubeError(f"{name} is not allocated as {resource}; delete the pod.")
            if fault := self.fault_of(device):
                raise KubeError(f"{name} cannot be used: {fault}.")
            van = device.van
            if device.boot != boot_id():
                self._inventory.require_groups()
                van = self._binder.fetch_ready_van(device)
            nodes, _ = self._nodes_and_cdi_ids(name, van)
            if device.nodes is not None and list(device.nodes) != nodes:
                raise KubeError(
                    f"{name} is now {', '.join(nodes)}, and the kubelet would give the container "
                    f"{', '.join(device.nodes)}, which may be another's; delete the pod."
                )
            self._checkpoint.save(replace(device, van=van, started=True, boot=boot_id()))

    def sync_with_ledger(self, devices: Sequence[PreparedDevice], vans: Mapping[str, Van]) -> None:
        """Note which units the ledger has as lost or released, and tell it the others' owners.

        `vans` must have been read after `devices`.
        """
        faults, usable = {}, []
        for device in devices:
            if device.resource == DRA or device.van is None:
                continue
            van = vans.get(device.van.uuid)
            if van and van.state in USABLE_STATES:
                usable.append((device, van))
            else:
                fault = van.fault if van else None
                faults[device.allocation_id] = fault or f"VAN {device.van.uuid} has been released"
        self._faults = faults
        for device, van in usable:
            if device.started or device.owner:
                record = partial(self._binder.record_attachment, van=van)
                self._checkpoint.run_if_unchanged(device, record)

    def sync_with_kubelet(self) -> None:
        """Learn which pod has each device, and release those that none has had for `--grace`."""
        devices, now = self._checkpoint.plugin_devices(), self._settings.clock()
        # Emptied first, so that the grace period starts again if a call below fails.
        unused_before, self._unused_since = self._unused_since, {}
        if not devices:
            return
        pod_resources = PodResources.read(self._settings.kubelet_dir)
        unlisted = []
        for device in devices:
            if owner := pod_resources.owners.get((device.resource, device.name)):
                self._checkpoint.run_if_unchanged(device, partial(self._set_owner, owner))
            else:
                unlisted.append(device)
        # A kubelet that starts without its API server lists no pods, though they still run.
        pods = self._k8s.list_node_pods() if unlisted else []
        for device in unlisted:
            if not any(_may_hold(pod, device, pod_resources) for pod in pods):
                key = device.allocation_id
                self._unused_since[key] = unused_before.get(key, now)
        for device in unlisted:
            if now - self._unused_since.get(device.allocation_id, now) >= self._settings.grace:
                self._checkpoint.run_if_unchanged(device, self._binder.release)

    def _set_owner(self, owner: str, device: PreparedDevice) -> None:
        self._checkpoint.save(replace(device, owner=owner))

    def _bind_clean_units(
        self, resource: str, names: Sequence[str], deadline: float
    ) -> list[PreparedDevice]:
        """Bind one binding's devices, first releasing any unit that is faulty or has been used."""
        with self._checkpoint.lock_all(names), ExitStack() as stack:
            groups = [self._inventory.group_for_new_owner(name, resource) for name in names]
            devices = list(filter(None, map(self._checkpoint.get, names)))
            for device in devices:
                if device.resource != resource:
                    through = device.resource or "a claim"
                    raise KubeError(f"{device.name} is in use through {through}.")
            # Allocate proves that the last owner has gone. A unit on which no container started
            # is kept: an init container's is allocated again, and its answer must stay true.
            together = self._checkpoint.of_binding(devices[0].binding) if devices else []
            # One that is booked to a project was another pod's, and must stop counting there.
            is_clean = not any(d.started or d.project or self.fault_of(d) for d in devices)
            if not (is_clean and {each.name for each in together} == set(names)):
                if any(group.is_withdrawn for group in groups):
                    stack.enter_context(self._checkpoint.lock(SUPPLY_LOCK))
                for device in devices:
                    self._binder.release(device)
                devices = self._new_records(resource, dict(zip(names, groups, strict=True)))
            devices = [
                replace(each, allocation_id=new_uuid(), owner=None, unbooked=True)
                for each in devices
            ]
            try:
                return self._binder.bind(devices, deadline)
            except BindError:
                # A device in the checkpoint stays advertised, and would fail one pod after another.
                self._binder.release(self._checkpoint.get(names[0]) or devices[0])
                raise

    def _new_records(
        self, resource: str, groups: Mapping[str, DeviceGroup]
    ) -> list[PreparedDevice]:
        """Return the records of a new binding's devices. `groups` is by their names."""
        profile, instance, binding = self._settings.profile_for(resource), new_uuid(), new_uuid()
        require_partition(list(groups.values()))
        self._binder.check_profile(profile)
        return [
            PreparedDevice(
                name=name,
                resource=resource,
                instance=instance,
                binding=binding,
                deployable=group.deployable.uuid,
                offer=group.offer.name,
                profile=profile,
                private_bitstreams=profile is not None,
            )
            for name, group in groups.items()
        ]

    def _hand_over(self, resource: str, devices: Sequence[PreparedDevice]) -> ContainerAllocation:
        """Build Allocate's answer for bound devices, and save the nodes that it gives for each."""
        addresses: dict[str, list[str]] = {}
        all_nodes: list[str] = []
        all_cdi_ids: list[str] = []
        for device in devices:
            assert device.van
            nodes, cdi_ids = self._nodes_and_cdi_ids(device.name, device.van)
            all_nodes += nodes
            all_cdi_ids += cdi_ids
            if device.van.type in VARIABLE_PREFIXES:
                variable = kubevirt_variable(device.van.type, resource)
                addresses.setdefault(variable, []).append(self._cdi_files.source(device.van))
            with self._checkpoint.lock(device.name):
                current = self._checkpoint.get(device.name)
                if current is None or current.allocation_id != device.allocation_id:
                    raise KubeError(f"{device.name} was released before it could be handed over.")
                self._checkpoint.save(replace(current, nodes=nodes, boot=boot_id()))
        envs = {variable: ",".join(values) for variable, values in addresses.items()}
        if any(gpu_uuid(device.van) for device in devices if device.van):
            envs |= NO_OTHER_GPUS  # The CDI file has it too, but a runtime may ignore that.
        return ContainerAllocation(
            envs=envs,
            devices=[
                DeviceSpec(container_path=path, host_path=path, permissions="mrw")
                for path in dict.fromkeys(all_nodes)
            ],
            cdi_devices=[CdiDevice(name=name) for name in dict.fromkeys(all_cdi_ids)],
        )

    def _nodes_and_cdi_ids(self, name: str, van: Van) -> tuple[list[str], list[str]]:
        """Return the unit's device nodes and CDI ids, and write its CDI file if it needs one.

        Only CPU sets and GPUs' libraries need CDI, which old runtimes lack. A VFIO group needs no
        hook here, because `_check_before_start` checks its number.
        """
        edits = self._cdi_files.edits_for(van, name.replace("-", "_"))
        nodes = [each["path"] for each in edits.get("deviceNodes", ())]
        if van.type == CPUSET or gpu_uuid(van):
            return nodes, self._cdi_files.write(name, van, edits)
        return nodes, []


def _may_hold(pod: K8sObject, device: PreparedDevice, listed: PodResources) -> bool:
    """Return whether the pod may have the device, though the kubelet does not list it so."""
    name = namespaced_name(pod)
    if device.owner not in (None, name):
        return False
    requested = pod_requests.requested_units(pod, device.resource)
    return requested > listed.count_devices(name, device.resource)
