"""The DRA driver. A claim's UID is its instance in the ledger, and each device is one binding."""

import re
import time
from collections.abc import Callable, Mapping, Sequence

import grpc

from accel.client import Van
from accel.hypervisor.nvidia_toolkit import DriverEdits
from accel.kube.checkpoint import USABLE_STATES, PreparedDevice, new_uuid
from accel.kube.dra.claims import (
    NAME,
    AllocatedDevice,
    allocated_devices,
    metadata_file,
    profile_of,
)
from accel.kube.errors import EXPECTED_ERRORS, LOG, KubeError, message_for_tenant
from accel.kube.k8s_client import K8sObject
from accel.kube.kubelet import rpc
from accel.kube.kubelet.pod_resources import PodResources
from accel.kube.kubelet.rpc import Message
from accel.kube.route import Route
from accel.kube.settings import DRA, DRIVER
from accel.model.handles import MDEV, PCI

UID = re.compile(r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}")
# The kubelet allows 45 s. An answer in time tells the pod why it waits, and the bind goes on.
PREPARE_TIMEOUT = 30
# The attribute that KubeVirt reads for each type.
ADDRESSES = {PCI: "resource.kubernetes.io/pciBusID", MDEV: "mdevUUID"}


class DraDriver(Route):
    def serve(self) -> grpc.Server:
        """The kubelet finds the socket by itself, also after a restart."""
        socket = self._settings.kubelet_dir / "plugins_registry" / f"{DRIVER}.sock"
        info = {
            "type": "DRAPlugin",
            "name": DRIVER,
            "endpoint": str(socket),
            "versions": ["v1.DRAPlugin"],
        }
        handlers: dict[rpc.Method, rpc.Handler] = {
            rpc.GET_INFO: lambda _request, _context: info,
            rpc.NOTIFY: _note_registration,
            rpc.PREPARE: self._prepare_all,
            rpc.UNPREPARE: lambda request, _context: _each(request, self._unprepare),
        }
        return rpc.serve(socket, handlers)

    def sweep(self) -> None:
        """Free the claims that ended with no call from the kubelet."""
        claims = {each.instance: each for each in self._leases.all() if each.route == DRA}
        for lease in claims.values():
            self._free_if_gone(lease)

    def follow(
        self,
        leases: Sequence[PreparedDevice],
        vans: Mapping[str, Van] | None,
        nvidia: DriverEdits | None,
    ) -> None:
        """Keep the CDI files up to date. `vans` was read second, or could not be."""

        def follow_one(lease: PreparedDevice) -> None:
            assert lease.van
            now = vans.get(lease.van.uuid) if vans else None
            ready = now is not None and now.state in USABLE_STATES
            self._edits.follow(lease.name, lease.van, None if vans is None else ready, nvidia)

        for lease in leases:
            if lease.route == DRA and lease.van:
                self._leases.if_unchanged(lease, follow_one)

    def _prepare_all(self, request: Message, _context: grpc.ServicerContext) -> Message:
        until = time.monotonic() + PREPARE_TIMEOUT
        return _each(request, lambda named: self._prepare(named, until))

    def _prepare(self, named: Message, until: float) -> Message:
        uid, owner = named["uid"], _title(named)
        self._stock.known()
        with self._leases.lock(uid):
            claim = self._claim(named)
            devices = allocated_devices(claim)
            used = [each for each in devices if not each.watching]
            self._clear_the_way(uid, owner, used)
            # All are under way before any is waited for.
            for deadline in (0, until):
                leases = [self._bind(claim, owner, each, deadline) for each in used]
            vans = {lease.name: lease.van for lease in leases if lease.van}
            if late := [each.name for each in used if each.name not in vans]:
                raise KubeError(f"Still preparing {', '.join(late)}; the kubelet will try again.")
            ids = {each.name: self._write(claim, each, used, vans) for each in used}
            for lease in leases:
                self._leases.record(lease, vans[lease.name])
        LOG.info("Prepared claim %s with %s", owner, ", ".join(ids) or "no unit")
        shown = [
            {
                "requests": [each.main_request],
                "pool": each.pool,
                "device": each.name,
                "cdi_ids": [] if each.watching else ids[each.name],
            }
            for each in devices
        ]
        return {"devices": shown}

    def _unprepare(self, named: Message) -> Message:
        self._stock.known()  # Until then, a lease may be missing.
        self._release(named["uid"])
        return {}

    def _claim(self, named: Message) -> K8sObject:
        if not (UID.fullmatch(named["uid"]) and all(map(NAME.fullmatch, _title(named).split("/")))):
            raise KubeError(f"That is not a claim's name and UID (UID {named['uid']!r}).")
        claim = self._cluster.claim(named["namespace"], named["name"])
        if claim is None:
            raise KubeError("Kubernetes has no such claim.")
        if claim["metadata"]["uid"] != named["uid"]:
            raise KubeError(f"It has the UID {claim['metadata']['uid']}, not {named['uid']}.")
        pools = {each.pool for each in allocated_devices(claim)}
        if not pools:
            raise KubeError(f"It has no allocation from {DRIVER}.")
        if others := pools - {self._settings.node}:
            raise KubeError(f"It is allocated on {min(others)}, not on {self._settings.node}.")
        return claim

    def _clear_the_way(self, uid: str, owner: str, used: Sequence[AllocatedDevice]) -> None:
        names = {each.name for each in used}
        leases = self._leases.all()
        if not any(lease.instance == uid for lease in leases):
            self._leases.release_elsewhere(uid)
        for lease in leases:
            if lease.instance == uid:
                if lease.name not in names:  # From an earlier allocation.
                    with self._leases.lock(lease.name):
                        self._leases.release(lease)
            elif lease.route == DRA and lease.owner == owner:
                # The kubelet prepares a name again only when it is done with the former claim.
                self._release(lease.instance)
            elif lease.route == DRA and lease.name in names:
                self._free_if_gone(lease)

    def _bind(
        self, claim: K8sObject, owner: str, device: AllocatedDevice, until: float
    ) -> PreparedDevice:
        uid = claim["metadata"]["uid"]
        with self._leases.lock(device.name):
            lease = self._leases.get(device.name)
            if lease and lease.instance != uid:
                raise KubeError(f"Device {device.name} has not been given up by its last owner.")
            if lease is None:
                kind = self._stock.kind(device.name, DRA)
                first = not any(each.instance == uid for each in self._leases.all())
                profile, of_class = profile_of(claim, device)
                lease = PreparedDevice(
                    name=device.name,
                    route=DRA,
                    instance=uid,
                    binding=uid if first else new_uuid(),
                    deployable=kind.deployable.uuid,
                    offer=kind.offer.name,
                    profile=profile,
                    private_bitstreams=of_class,
                    owner=owner,
                )
            return self._leases.bind(lease, until)

    def _write(
        self,
        claim: K8sObject,
        device: AllocatedDevice,
        used: Sequence[AllocatedDevice],
        vans: dict[str, Van],
    ) -> list[str]:
        request = device.main_request
        alike = [each for each in used if each.main_request == request]
        label = f"{request.replace('-', '_')}_{alike.index(device)}"
        edits = self._edits.of(vans[device.name], label)
        if device == alike[0] and vans[device.name].type in ADDRESSES:
            described = [self._described(each, vans[each.name]) for each in alike]
            edits["mounts"] = [
                self._edits.mount(device.name, *metadata_file(claim, request, described))
            ]
        with self._leases.lock(device.name):
            return self._edits.write(device.name, vans[device.name], edits)

    def _described(self, device: AllocatedDevice, van: Van) -> K8sObject:
        key = ADDRESSES.get(van.type or "")
        attributes = {key: {"string": self._edits.source(van)}} if key else {}
        return {
            "driver": DRIVER,
            "pool": device.pool,
            "name": device.name,
            "attributes": attributes,
        }

    def _release(self, uid: str) -> None:
        with self._leases.lock(uid):
            for lease in self._leases.all():
                if (lease.route, lease.instance) == (DRA, uid):
                    with self._leases.lock(lease.name):
                        self._leases.release(lease)

    def _free_if_gone(self, lease: PreparedDevice) -> None:
        if self._is_gone(lease):
            with self._leases.lock(lease.instance):
                if self._is_gone(lease):  # It may have been allocated and prepared meanwhile.
                    self._release(lease.instance)

    def _is_gone(self, lease: PreparedDevice) -> bool:
        """The API must say so, and the kubelet too: a pod deleted by force may still run."""
        namespace, _, name = (lease.owner or "").partition("/")
        claim = self._cluster.claim(namespace, name)
        same = claim and claim["metadata"]["uid"] == lease.instance
        if (
            claim
            and same
            and any(each.pool == self._settings.node for each in allocated_devices(claim))
        ):
            return False
        return lease.owner not in PodResources.read(self._settings.kubelet_dir).claims


def _each(request: Message, work: Callable[[Message], Message]) -> Message:
    answers = {}
    for named in request["claims"]:
        try:
            answers[named["uid"]] = work(named)
        except EXPECTED_ERRORS as error:
            answers[named["uid"]] = {"error": f"Claim {_title(named)}: {message_for_tenant(error)}"}
            LOG.warning("Claim %s: %s", _title(named), error)
    return {"claims": answers}


def _title(named: Message) -> str:
    return f"{named['namespace']}/{named['name']}"


def _note_registration(status: Message, _context: grpc.ServicerContext) -> Message:
    if status["registered"]:
        LOG.info("The kubelet has registered %s", DRIVER)
    else:
        LOG.error("The kubelet has refused %s: %s", DRIVER, status["error"])
    return {}
