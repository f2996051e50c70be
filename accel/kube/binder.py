"""Binds and releases the node's devices through accel's API, in step with the checkpoint."""

import re
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial

from accel.client import ApiError, Attachment, Binding, Van
from accel.client.kube_supply import SupplyClient
from accel.errors import Invalid
from accel.kube.cdi_files import CdiFiles
from accel.kube.checkpoint import Checkpoint, PreparedDevice, new_uuid
from accel.kube.errors import LOG, KubeError, OverQuota
from accel.kube.settings import DRA, KUBERNETES
from accel.model.profiles import AFFINITY, parse_groups

USABLE_STATES = ("Ready", "Programming")
# In an attachment's location, this stands where a device plugin's pod has the resource name.
_CLAIM = "ResourceClaim"
_UNKNOWN_OWNER = "unknown/unknown"


class Binder:
    """Binds, records and releases devices in the ledger. The caller holds the device's lock."""

    def __init__(self, client: SupplyClient, checkpoint: Checkpoint, cdi_files: CdiFiles) -> None:
        self._client = client
        self._checkpoint = checkpoint
        self._cdi_files = cdi_files
        self.hostname = ""
        """This host's name in the ledger."""

    def bind(self, devices: Sequence[PreparedDevice], deadline: float = 0) -> list[PreparedDevice]:
        """Bind the units of one binding's devices unless they are bound. Return the new records.

        Their `van` is None if they were not ready by `deadline`, a time of `time.monotonic`.
        """
        while True:
            for device in devices:
                self._checkpoint.save(device)
            if binding := self._send_bind(devices, wait=max(0, deadline - time.monotonic())):
                break
            # Saved first, or a crash could leave records that look like several live bindings.
            unbound = [self._checkpoint.save(replace(device, van=None)) for device in devices]
            uuid = new_uuid()
            devices = [replace(device, binding=uuid) for device in unbound]
        if len(binding.vans) > len(devices):  # The profile has been replaced since it was checked.
            self._release_if_on_this_host(binding.uuid)
            raise _several_units(devices[0].profile, len(binding.vans) // len(devices))
        vans = {van.deployable_uuid: van for van in binding.vans if binding.state == "Bound"}
        bound = [replace(each, van=vans.get(each.deployable), refused=False) for each in devices]
        for device in bound:
            if device.van and device.van.state != "Ready":
                raise KubeError(f"Device {device.name} is {device.van.state}: {device.van.fault}.")
        return [self._checkpoint.save(device) for device in bound]

    def transfer(self, devices: Sequence[PreparedDevice], pod: str, project: str) -> None:
        """Give a pod's bound units to its project: all of them, or none and raise OverQuota."""
        try:
            self._client.transfer({device.binding for device in devices}, project)
        except ApiError as error:
            if error.code == "over_quota":
                raise _over_quota(error) from error
            raise
        for device in devices:
            self._checkpoint.save(replace(device, owner=pod, project=project, unbooked=False))

    def check_profile(self, name: str | None) -> None:
        """Raise KubeError if the profile asks for what only Kubernetes' scheduler can decide."""
        try:
            groups = parse_groups(self._client.profile(name).groups) if name else []
        except Invalid as error:  # It was stored under laxer rules.
            raise KubeError(f"Profile {name} cannot be used: {error}") from error
        if (units := sum(len(group.classes()) for group in groups)) > 1:
            raise _several_units(name, units)
        if any(group.affinity for group in groups):
            raise KubeError(
                f"Profile {name} has {AFFINITY}, and Kubernetes chooses the devices itself: "
                "give the claim a constraint with matchAttribute instead."
            )

    def fetch_ready_van(self, device: PreparedDevice) -> Van:
        """Return the device's VAN as the ledger has it now. Raise KubeError unless it is ready."""
        assert device.van
        van = self._client.van(device.van.uuid)
        if van.state != "Ready":
            raise KubeError(f"Device {device.name} is {van.state}: {van.fault or 'not ready'}.")
        return van

    def update_handles(
        self, devices: Sequence[PreparedDevice], vans: Mapping[str, Van]
    ) -> list[PreparedDevice]:
        """Save each attach handle that has changed in the ledger, and return the updated devices.

        A GPU or a MIG device that is made again, as after a reboot, may have other device nodes.
        `vans` must have been read after `devices`.
        """
        updated = {device.name: device for device in devices}

        def update(van: Van, device: PreparedDevice) -> None:
            updated[device.name] = self._checkpoint.save(replace(device, van=van))

        for device in devices:
            if device.van is None:
                continue
            van = vans.get(device.van.uuid)
            if van and van.state in USABLE_STATES and van.info != device.van.info:
                self._checkpoint.run_if_unchanged(device, partial(update, van))
        return list(updated.values())

    def record_attachment(self, device: PreparedDevice, van: Van) -> None:
        """Record the claim or pod as the VAN's attachment, so that nobody else can release it."""
        wanted = _attachment_of(device)
        if van.attachment != wanted:
            if van.attachment:
                self._client.clear_attachment(van.uuid)
            self._client.set_attachment(van.uuid, wanted)

    def release(self, device: PreparedDevice) -> None:
        """Release the device's binding, and delete the CDI files and records of all its devices."""
        # The other devices' locks are not held, but whoever reuses one of them comes here first.
        with self._checkpoint.lock(f"binding {device.binding}"):
            names = [each.name for each in self._checkpoint.of_binding(device.binding)]
            for name in names:  # First, so that no container gets a stale unit.
                self._cdi_files.remove(name)
            self._release_if_on_this_host(device.binding)
            for name in names:
                self._checkpoint.remove(name)
                LOG.info("Released %s, which was held for %s", name, device.owner or "a pod")
        self._cdi_files.remove_driver_if_unused(self._checkpoint.vans)

    def release_on_other_hosts(self, instance: str) -> None:
        """Release the bindings that a claim still has on another node, such as one that died."""
        for binding in self._client.bindings(instance):
            if binding.hostname != self.hostname:
                self._detach_and_release(binding)

    def recover_unrecorded(self, vans: Sequence[Van]) -> None:
        """Restore or release each of Kubernetes' VANs that the checkpoint lacks.

        Such a VAN comes from a bind that arrived late, or the node's files were lost.
        """
        known = {van.uuid for van in self._checkpoint.vans()}
        for van in vans:
            if van.scheduler != KUBERNETES or van.slot is None or van.uuid in known:
                continue
            for binding in self._client.bindings(van.instance_uuid):
                # Read after the binding, because a record is saved before its bind is sent.
                recorded = self._checkpoint.of_binding(binding.uuid)
                if not recorded and any(each.uuid == van.uuid for each in binding.vans):
                    self._restore_or_release(binding)

    def _restore_or_release(self, binding: Binding) -> None:
        """Rebuild the binding's records from its attachments. Release it if that cannot be done."""
        devices = [each for van in binding.vans if (each := _device_from_attachment(binding, van))]
        if len(devices) < len(binding.vans) or any(self._checkpoint.get(d.name) for d in devices):
            LOG.info("Releasing binding %s, which no claim or pod has", binding.uuid)
            self._detach_and_release(binding)
            return
        for device in devices:
            with self._checkpoint.lock(device.name):
                if not self._checkpoint.get(device.name):
                    self._checkpoint.save(device)

    def _send_bind(self, devices: Sequence[PreparedDevice], wait: float) -> Binding | None:
        """Ask accel for the devices' binding. Return None if it needs a new UUID."""
        device, *others = devices
        try:
            binding = self._client.bind(
                device.instance,
                device.profile,
                uuid=device.binding,
                deployable_uuid=device.deployable,
                more_deployable_uuids=[each.deployable for each in others],
                offer=device.offer,
                scheduler=KUBERNETES,
                project_id=device.project,
                private_bitstreams=device.private_bitstreams,
                wait=wait,
            )
        except ApiError as error:
            if error.code == "released":
                return None
            if error.code == "over_quota":
                for each in devices:
                    self._cdi_files.remove(each.name)
                    self._checkpoint.remove(each.name)
                raise (_over_quota(error) if device.project else _own_quota(error)) from error
            if error.code == "bind_failed":  # So that the next attempt starts afresh.
                self._release_if_on_this_host(device.binding)
            for each in devices:
                self._checkpoint.save(replace(each, refused=error.code == "refused"))
            raise
        if binding.hostname == self.hostname:
            return binding
        if device.binding == device.instance:  # The claim's former node used its UID.
            return None
        raise KubeError(f"{device.name} is a device of {binding.hostname}; see --host.")

    def _release_if_on_this_host(self, binding_uuid: str) -> None:
        """Release the binding, unless a claim that has moved now uses its UUID on another host."""
        with _ignore_not_found():
            binding = self._client.binding(binding_uuid)
            if binding.hostname == self.hostname:
                self._detach_and_release(binding)

    def _detach_and_release(self, binding: Binding) -> None:
        with _ignore_not_found():
            for van in binding.vans:
                if van.attachment and van.attachment.hypervisor == KUBERNETES:
                    self._client.clear_attachment(van.uuid)
            self._client.release(binding.uuid)


def _over_quota(error: ApiError) -> OverQuota:
    return OverQuota(
        f"over_quota: {error} The project's pods and VMs count together. "
        "The pod starts once others have ended, or an admin has raised the quota."
    )


def _own_quota(error: ApiError) -> KubeError:
    """Log a refusal of accel-kube's own project, and return one that does not describe it."""
    LOG.warning("accel-kube's own project is over its quota: %s", error)
    return KubeError("accel-kube's own project is over its quota, which an admin can raise.")


def _several_units(profile: str | None, units: int) -> KubeError:
    return KubeError(
        f"Profile {profile} asks for {units} units, and Kubernetes needs one that asks for 1: "
        "it does the counting itself, so put the number in the claim or the pod."
    )


def _attachment_of(device: PreparedDevice) -> Attachment:
    """Return the attachment that names the device's owner, and from which it can be rebuilt."""
    namespace, _, name = (device.owner or _UNKNOWN_OWNER).partition("/")
    location = f"{device.resource or _CLAIM} in {namespace}"
    return Attachment(hypervisor=KUBERNETES, guest=name, address=device.name, location=location)


def _device_from_attachment(binding: Binding, van: Van) -> PreparedDevice | None:
    """Rebuild the record of a binding's VAN, or return None if accel-kube did not attach it."""
    attachment = van.attachment
    if attachment is None or attachment.hypervisor != KUBERNETES:
        return None
    name = attachment.address or ""
    if not re.fullmatch("[a-z0-9-]+", name):  # It becomes a file's name.
        return None
    resource, _, namespace = attachment.location.partition(" in ")
    owner = f"{namespace}/{attachment.guest}"
    return PreparedDevice(
        name=name,
        resource=DRA if resource == _CLAIM else resource,
        instance=binding.instance_uuid,
        binding=binding.uuid,
        deployable=van.deployable_uuid,
        offer=van.offer,
        profile=binding.device_profile_name,
        owner=None if owner == _UNKNOWN_OWNER else owner,
        project=binding.project_id,
        unbooked=resource != _CLAIM,  # It may have been waiting for quota.
        van=van,
        started=True,
    )


@contextmanager
def _ignore_not_found() -> Iterator[None]:
    """Suppress accel's own 404, but not a proxy's, which has no error code."""
    try:
        yield
    except ApiError as error:
        if error.code != "not_found":
            raise
