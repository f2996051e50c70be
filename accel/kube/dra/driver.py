"""The DRA driver, which prepares and unprepares claims for the kubelet.

A claim's UID is its instance in the ledger, and each of its devices is one binding. The members
of a partition share one.
"""

import re
import time
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace

import grpc

from accel.client import Van
from accel.hypervisor.nvidia_toolkit import DriverEdits
from accel.kube.binder import USABLE_STATES, Binder
from accel.kube.cdi_files import CdiFiles, Readiness
from accel.kube.checkpoint import SUPPLY_LOCK, Checkpoint, PreparedDevice, new_uuid
from accel.kube.dra import claims
from accel.kube.dra.claims import AllocatedDevice, allocated_devices
from accel.kube.errors import EXPECTED_ERRORS, LOG, KubeError, OverQuota, message_for_tenant
from accel.kube.inventory import NodeInventory, require_partition
from accel.kube.k8s_client import K8sClient, K8sObject
from accel.kube.kubelet import rpc
from accel.kube.kubelet.pod_resources import PodResources
from accel.kube.kubelet.proto import dra_pb2, registration_pb2
from accel.kube.settings import DRA, DRIVER, Settings
from accel.model.handles import MDEV, PCI

UID = re.compile(r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}")
# The kubelet allows 45 s. An answer in time tells the pod why it waits, and the bind goes on.
PREPARE_TIMEOUT = 30
# The attribute from which KubeVirt reads the address of each type of handle.
ADDRESS_ATTRIBUTES = {PCI: "resource.kubernetes.io/pciBusID", MDEV: "mdevUUID"}


class DraDriver:
    """Serves claims to the kubelet. A claim's lock is taken before those of its devices."""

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
        self.over_quota: set[str] = set()
        """The UIDs of the claims that a quota has refused at their last attempt."""

    def serve(self) -> grpc.Server:
        """Start the gRPC server. The kubelet finds its socket by itself, also after a restart."""
        socket = self._settings.kubelet_dir / "plugins_registry" / f"{DRIVER}.sock"
        info = registration_pb2.PluginInfo(
            type="DRAPlugin", name=DRIVER, endpoint=str(socket), versions=["v1.DRAPlugin"]
        )
        handlers: rpc.Handlers = {
            rpc.GET_INFO: lambda _request, _context: info,
            rpc.NOTIFY: _log_registration,
            rpc.PREPARE: self._prepare_claims,
            rpc.UNPREPARE: self._unprepare_claims,
        }
        return rpc.serve(socket, handlers)

    def release_deleted_claims(self) -> None:
        """Release the devices of claims that ended with no call from the kubelet."""
        one_per_claim = {device.instance: device for device in self._checkpoint.dra_devices()}
        for device in one_per_claim.values():
            self._release_if_claim_is_gone(device)

    def refresh_cdi_files(
        self,
        devices: Sequence[PreparedDevice],
        vans: Mapping[str, Van] | None,
        nvidia: DriverEdits | None,
    ) -> None:
        """Bring the CDI files of claims' devices up to date.

        `vans` must have been read after `devices`. It is None if accel could not be reached.

        The files lag by up to `--interval`, and stay as they are while accel-kube is down.
        Meanwhile a hook fails a container's start if its unit's nodes have changed. That hook
        notices a release by force only of an mdev.
        """

        def refresh(device: PreparedDevice) -> None:
            assert device.van
            self._cdi_files.refresh(device.name, device.van, _readiness(device.van, vans), nvidia)

        for device in devices:
            if device.resource == DRA and device.van and not device.given_up:
                self._checkpoint.run_if_unchanged(device, refresh)

    def _prepare_claims(
        self, request: dra_pb2.ClaimsRequest, _context: grpc.ServicerContext
    ) -> dra_pb2.PrepareResponse:
        """Handle NodePrepareResources. Each claim succeeds or fails by itself."""
        deadline = time.monotonic() + PREPARE_TIMEOUT
        results = {}
        for ref in request.claims:
            try:
                results[ref.uid] = dra_pb2.PrepareResult(devices=self._prepare(ref, deadline))
            except EXPECTED_ERRORS as error:
                results[ref.uid] = dra_pb2.PrepareResult(error=_report_failure(ref, error))
        return dra_pb2.PrepareResponse(claims=results)

    def _unprepare_claims(
        self, request: dra_pb2.ClaimsRequest, _context: grpc.ServicerContext
    ) -> dra_pb2.UnprepareResponse:
        """Handle NodeUnprepareResources. Each claim succeeds or fails by itself."""
        results = {}
        for ref in request.claims:
            try:
                self._inventory.require_groups()  # Until then, the checkpoint may lack devices.
                self._release_claim(ref.uid)
                results[ref.uid] = dra_pb2.UnprepareResult()
            except EXPECTED_ERRORS as error:
                results[ref.uid] = dra_pb2.UnprepareResult(error=_report_failure(ref, error))
        return dra_pb2.UnprepareResponse(claims=results)

    def _prepare(self, ref: dra_pb2.Claim, deadline: float) -> list[dra_pb2.Device]:
        """Bind one claim's devices and write their CDI files. Raise if any is not ready in time."""
        owner = _owner_name(ref)
        self._inventory.require_groups()
        with self._checkpoint.lock(ref.uid):
            claim = self._fetch_claim(ref)
            allocated = allocated_devices(claim)
            wanted = [each for each in allocated if not each.admin_access]
            self._release_stale_devices(ref.uid, owner, wanted)
            by_name = {each.name: each for each in wanted}
            batches = [
                [by_name[name] for name in names]
                for names in self._inventory.split_into_bindings(by_name)
            ]
            self._start_binds(claim, owner, batches)
            devices = [d for batch in batches for d in self._bind(claim, owner, batch, deadline)]
            vans = {device.name: device.van for device in devices if device.van}
            if late := [each.name for each in wanted if each.name not in vans]:
                raise KubeError(f"Still preparing {', '.join(late)}; the kubelet will try again.")
            ids = {each.name: self._write_cdi_file(claim, each, wanted, vans) for each in wanted}
            for device in devices:
                self._binder.record_attachment(device, vans[device.name])
        LOG.info("Prepared claim %s with %s", owner, ", ".join(ids) or "no unit")
        return [
            dra_pb2.Device(
                requests=[each.main_request],
                pool=each.pool,
                device=each.name,
                cdi_ids=[] if each.admin_access else ids[each.name],
            )
            for each in allocated
        ]

    def _fetch_claim(self, ref: dra_pb2.Claim) -> K8sObject:
        """Return the ResourceClaim. Raise unless it has this UID and is allocated on this node."""
        names_are_valid = all(map(claims.NAME.fullmatch, (ref.namespace, ref.name)))
        if not (names_are_valid and UID.fullmatch(ref.uid)):
            raise KubeError(f"That is not a claim's name and UID (UID {ref.uid!r}).")
        claim = self._k8s.get_claim(ref.namespace, ref.name)
        if claim is None:
            raise KubeError("Kubernetes has no such claim.")
        if claim["metadata"]["uid"] != ref.uid:
            raise KubeError(f"It has the UID {claim['metadata']['uid']}, not {ref.uid}.")
        pools = {each.pool for each in allocated_devices(claim)}
        if not pools:
            raise KubeError(f"It has no allocation from {DRIVER}.")
        if others := pools - {self._settings.node}:
            raise KubeError(f"It is allocated on {min(others)}, not on {self._settings.node}.")
        return claim

    def _release_stale_devices(
        self, uid: str, owner: str, wanted: Sequence[AllocatedDevice]
    ) -> None:
        """Release what is left from this claim's earlier allocations, or from ended claims."""
        names = {each.name for each in wanted}
        devices = self._checkpoint.all()
        if not any(device.instance == uid for device in devices):
            self._binder.release_on_other_hosts(uid)
        for device in devices:
            if device.instance == uid:
                if device.name not in names:
                    self._release_device(device)
            elif device.resource == DRA and device.owner == owner:
                # The kubelet prepares a name again only when it is done with the former claim.
                self._release_claim(device.instance)
            elif device.resource == DRA and device.name in names:
                self._release_if_claim_is_gone(device)

    def _start_binds(
        self, claim: K8sObject, owner: str, batches: Sequence[Sequence[AllocatedDevice]]
    ) -> None:
        """Start every bind without waiting for any. If a quota refuses one, undo the new ones.

        Otherwise two claims could each keep a part of the quota, and neither would ever start.
        """
        uid = claim["metadata"]["uid"]
        bound = {each.name for each in self._devices_of(uid) if each.van}
        self.over_quota.discard(uid)
        try:
            for batch in batches:
                self._bind(claim, owner, batch, deadline=0)
        except OverQuota as error:
            self.over_quota.add(uid)
            for device in self._devices_of(uid):
                if device.name not in bound:
                    self._release_device(device)
            if len(batches) == 1:
                raise
            count = sum(map(len, batches))
            raise OverQuota(
                f"{error} The claim needs all its {count} devices at once; "
                "those of them that fit are counted as held here."
            ) from error

    def _devices_of(self, uid: str) -> list[PreparedDevice]:
        return [each for each in self._checkpoint.dra_devices() if each.instance == uid]

    def _bind(
        self, claim: K8sObject, owner: str, batch: Sequence[AllocatedDevice], deadline: float
    ) -> list[PreparedDevice]:
        """Bind one binding's devices, or go on with their bind. Raise if another claim has one."""
        uid, names = claim["metadata"]["uid"], [each.name for each in batch]
        with self._checkpoint.lock_all(names), ExitStack() as stack:
            known = list(filter(None, map(self._checkpoint.get, names)))
            for device in known:
                if device.instance != uid and not device.given_up:
                    raise KubeError(
                        f"Device {device.name} has not been given up by its last owner."
                    )
            # Devices that were bound before the host had partitions have a binding each.
            # Unbound ones differ only if a crash came while their records were being written.
            uuids = dict.fromkeys(device.binding for device in known)
            is_partial = len(uuids) > 1 and not any(device.van for device in known)
            if len(known) == len(names) and not (is_partial or any(d.given_up for d in known)):
                bindings = ([d for d in known if d.binding == uuid] for uuid in uuids)
                return [d for each in bindings for d in self._binder.bind(each, deadline)]
            devices = self._new_records(claim, owner, batch)
            if known:
                stack.enter_context(self._checkpoint.lock(SUPPLY_LOCK))
            for device in known:
                self._binder.release(device)
            return self._binder.bind(devices, deadline)

    def _new_records(
        self, claim: K8sObject, owner: str, batch: Sequence[AllocatedDevice]
    ) -> list[PreparedDevice]:
        """Return the records of a new binding's devices. Raise if they may not be bound."""
        uid = claim["metadata"]["uid"]
        groups = [self._inventory.group_for_new_owner(each.name, DRA) for each in batch]
        require_partition(groups)
        (profile, from_class), *others = {claims.profile_of(claim, each) for each in batch}
        if others:
            raise KubeError("The devices of a partition are bound together, so need one profile.")
        self._binder.check_profile(profile)
        earlier = self._devices_of(uid)
        binding = new_uuid() if earlier else uid
        # An instance has one project, even if the mapping has changed since its first bind.
        project = earlier[0].project if earlier else self._settings.project_for(owner)
        return [
            PreparedDevice(
                name=each.name,
                resource=DRA,
                instance=uid,
                binding=binding,
                deployable=group.deployable.uuid,
                offer=group.offer.name,
                profile=profile,
                private_bitstreams=from_class,
                owner=owner,
                project=project,
            )
            for each, group in zip(batch, groups, strict=True)
        ]

    def _write_cdi_file(
        self,
        claim: K8sObject,
        device: AllocatedDevice,
        all_devices: Sequence[AllocatedDevice],
        vans: Mapping[str, Van],
    ) -> list[str]:
        """Write one device's CDI file, and return its CDI ids.

        The first device of each request also mounts the metadata file that KubeVirt reads.
        """
        request, van = device.main_request, vans[device.name]
        siblings = [each for each in all_devices if each.main_request == request]
        label = f"{request.replace('-', '_')}_{siblings.index(device)}"
        edits = self._cdi_files.edits_for(van, label)
        if device == siblings[0] and van.type in ADDRESS_ATTRIBUTES:
            entries = [self._metadata_entry(each, vans[each.name]) for each in siblings]
            path, content = claims.metadata_file(claim, request, entries)
            edits["mounts"] = [self._cdi_files.write_mount(device.name, path, content)]
        with self._checkpoint.lock(device.name):
            return self._cdi_files.write(device.name, van, edits)

    def _metadata_entry(self, device: AllocatedDevice, van: Van) -> K8sObject:
        """Return the device's entry in the metadata file that KubeVirt reads."""
        key = ADDRESS_ATTRIBUTES.get(van.type or "")
        attributes = {key: {"string": self._cdi_files.source(van)}} if key else {}
        return {
            "driver": DRIVER,
            "pool": device.pool,
            "name": device.name,
            "attributes": attributes,
        }

    def _release_claim(self, uid: str) -> None:
        """Release every device that the claim has on this node."""
        with self._checkpoint.lock(uid):
            self.over_quota.discard(uid)
            for device in self._devices_of(uid):
                self._release_device(device)

    def _release_device(self, device: PreparedDevice) -> None:
        """Release a device, or leave it to `GivenUpDevices` if its type has been withdrawn."""
        with self._checkpoint.lock(device.name):
            current = self._checkpoint.get(device.name)
            if current is None or current.instance != device.instance:
                return
            if current.van and self._inventory.is_withdrawn(current.name):
                self._cdi_files.remove(current.name)
                self._checkpoint.save(replace(current, given_up=True))
            else:
                self._binder.release(current)

    def _release_if_claim_is_gone(self, device: PreparedDevice) -> None:
        if self._claim_is_gone(device):
            with self._checkpoint.lock(device.instance):
                if self._claim_is_gone(device):  # It may have been prepared again meanwhile.
                    self._release_claim(device.instance)

    def _claim_is_gone(self, device: PreparedDevice) -> bool:
        """Return whether both the API and the kubelet say that the claim has left this node.

        The API is not enough: a pod that was deleted by force may still run.
        """
        namespace, _, name = (device.owner or "").partition("/")
        claim = self._k8s.get_claim(namespace, name)
        if claim and claim["metadata"]["uid"] == device.instance:
            pools = {each.pool for each in allocated_devices(claim)}
            if self._settings.node in pools:
                return False
        return device.owner not in PodResources.read(self._settings.kubelet_dir).claims


def _readiness(van: Van, ledger_vans: Mapping[str, Van] | None) -> Readiness:
    """Return whether the ledger has the VAN as usable. `ledger_vans` is None in an outage."""
    if ledger_vans is None:
        return Readiness.UNKNOWN
    current = ledger_vans.get(van.uuid)
    return Readiness.READY if current and current.state in USABLE_STATES else Readiness.NOT_READY


def _owner_name(ref: dra_pb2.Claim) -> str:
    return f"{ref.namespace}/{ref.name}"


def _report_failure(ref: dra_pb2.Claim, error: Exception) -> str:
    """Log a claim's failure, and return the message for its pod's events."""
    LOG.warning("Claim %s: %s", _owner_name(ref), error)
    return f"Claim {_owner_name(ref)}: {message_for_tenant(error)}"


def _log_registration(
    status: registration_pb2.RegistrationStatus, _context: grpc.ServicerContext
) -> registration_pb2.RegistrationStatusResponse:
    """Handle NotifyRegistrationStatus, by logging whether the kubelet accepted the driver."""
    if status.registered:
        LOG.info("The kubelet has registered %s", DRIVER)
    else:
        LOG.error("The kubelet has refused %s: %s", DRIVER, status.error)
    return registration_pb2.RegistrationStatusResponse()
