"""Which binding stands behind each advertised name. A lease is on disk before its bind is sent."""

import re
import threading
import time
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any
from uuid import uuid4

from accel import codec, files
from accel.client import ApiError, Attachment, Binding, Client, Van
from accel.kube.cdi_files import CdiFiles
from accel.kube.errors import LOG, KubeError
from accel.kube.settings import DRA

KUBERNETES = "kubernetes"
# In an attachment's location, where a pod's has the resource name.
CLAIM = "ResourceClaim"
USABLE_STATES = ("Ready", "Programming")
UNKNOWN_OWNER = "unknown/unknown"


def new_uuid() -> str:
    return str(uuid4())


@dataclass(frozen=True, kw_only=True)
class PreparedDevice:
    name: str
    route: str
    instance: str
    binding: str
    deployable: str
    offer: str
    profile: str | None = None
    private_bitstreams: bool = False
    """An admin named the profile, and not the claim, so its bitstream need not be public."""
    owner: str | None = None
    """The claim or the pod, as NAMESPACE/NAME."""
    van: Van | None = None
    """Set once it is ready."""
    refused: bool = False
    """accel had no place for it at the last attempt."""
    turn: str = field(default_factory=new_uuid)
    """Tells each Allocate from the last."""
    started: bool = False
    """A device plugin's container may have used it."""
    boot: str = ""
    """The boot in which accel last said that it is ready."""
    nodes: Sequence[str] | None = None
    """What the kubelet was told to give the container."""

    def attachment(self) -> Attachment:
        namespace, _, name = (self.owner or UNKNOWN_OWNER).partition("/")
        location = f"{self.route or CLAIM} in {namespace}"
        return Attachment(hypervisor=KUBERNETES, guest=name, address=self.name, location=location)


class Checkpoint:
    """Whoever changes a lease holds the lock of its name."""

    def __init__(self, directory: Path, client: Client, edits: CdiFiles) -> None:
        self._directory = directory
        self._client = client
        self._edits = edits
        self._guard = threading.Lock()
        self._locks = weakref.WeakValueDictionary[str, Any]()
        self._leases: dict[str, PreparedDevice] = {}
        self.hostname = ""
        """This host's name in the ledger."""
        directory.mkdir(parents=True, exist_ok=True)
        files.remove_partial(directory)
        for path in directory.glob("*.json"):
            try:
                self._leases[path.stem] = codec.from_json(PreparedDevice, path.read_bytes())
            except ValueError:
                LOG.warning("%s is damaged; the ledger will stand in for it", path)
                path.unlink()

    def get(self, name: str) -> PreparedDevice | None:
        return self._leases.get(name)

    def all(self) -> list[PreparedDevice]:
        return list(self._leases.copy().values())

    def vans(self) -> list[Van]:
        return [lease.van for lease in self.all() if lease.van]

    def routes(self) -> dict[str, str]:
        return {lease.name: lease.route for lease in self.all()}

    def lock(self, key: str) -> Any:
        with self._guard:
            return self._locks.setdefault(key, threading.RLock())

    def if_unchanged(
        self, lease: PreparedDevice, action: Callable[[PreparedDevice], object]
    ) -> None:
        """For decisions made without the lock: the kubelet's calls go first."""
        lock = self.lock(lease.name)
        if lock.acquire(blocking=False):
            try:
                if self.get(lease.name) == lease:
                    action(lease)
            finally:
                lock.release()

    def put(self, lease: PreparedDevice) -> PreparedDevice:
        if lease != self.get(lease.name):
            with files.atomic_write(self._directory / f"{lease.name}.json") as file:
                file.write(codec.to_json(lease))
            self._leases[lease.name] = lease
        return lease

    def bind(self, lease: PreparedDevice, until: float = 0) -> PreparedDevice:
        """Bind it unless it is bound. Its `van` is None if it was not ready at `until`."""
        while True:
            self.put(lease)
            try:
                binding = self._send(lease, max(0, until - time.monotonic()))
            except ApiError as error:
                if error.code == "bind_failed":  # The next attempt starts afresh.
                    self._give_back(lease.binding)
                if error.code != "released":
                    self.put(replace(lease, refused=error.code == "refused"))
                    raise
            else:
                if binding.hostname == self.hostname:
                    break
                if lease.binding != lease.instance:  # Or else it is the claim's former node's.
                    raise KubeError(f"{lease.name} is a device of {binding.hostname}; see --host.")
            lease = replace(lease, binding=new_uuid(), van=None)
        if len(binding.vans) > 1:
            self._give_back(lease.binding)
            raise KubeError(
                f"Profile {lease.profile} asks for {len(binding.vans)} units, and Kubernetes "
                "needs one that asks for 1: it does the counting itself."
            )
        if binding.state != "Bound":
            return self.put(replace(lease, van=None, refused=False))
        van = binding.vans[0]
        if van.state != "Ready":
            raise KubeError(f"Device {lease.name} is {van.state}: {van.fault}.")
        return self.put(replace(lease, van=van, refused=False))

    def confirm(self, lease: PreparedDevice) -> Van:
        """Return the lease's unit as the ledger has it now. Raise unless it is ready."""
        assert lease.van
        van = self._client.van(lease.van.uuid)
        if van.state != "Ready":
            raise KubeError(f"Device {lease.name} is {van.state}: {van.fault or 'not ready'}.")
        return van

    def update_handles(
        self, leases: Sequence[PreparedDevice], vans: Mapping[str, Van]
    ) -> list[PreparedDevice]:
        """Return the leases, each with the handle that its unit has now. `vans` was read second.

        A GPU or a MIG device that is made again, as after a reboot, may have other nodes.
        """
        updated = {lease.name: lease for lease in leases}

        def update(van: Van, lease: PreparedDevice) -> None:
            updated[lease.name] = self.put(replace(lease, van=van))

        for lease in leases:
            van = vans.get(lease.van.uuid) if lease.van else None
            if van and lease.van and van.state in USABLE_STATES and van.info != lease.van.info:
                self.if_unchanged(lease, partial(update, van))
        return list(updated.values())

    def record(self, lease: PreparedDevice, van: Van) -> None:
        """Name the owner in the ledger, which then refuses a release by anyone else."""
        wanted = lease.attachment()
        if van.attachment != wanted:
            if van.attachment:
                self._client.clear_attachment(van.uuid)
            self._client.set_attachment(van.uuid, wanted)

    def release(self, lease: PreparedDevice) -> None:
        self._edits.remove(lease.name)  # First, so that no container is made with a stale unit.
        self._give_back(lease.binding)
        (self._directory / f"{lease.name}.json").unlink(missing_ok=True)
        self._leases.pop(lease.name, None)
        self._edits.tidy_driver(self.vans)
        LOG.info("Released %s, which was held for %s", lease.name, lease.owner or "a pod")

    def release_elsewhere(self, instance: str) -> None:
        """An instance is on one host, and a node that died has not let go of its claim."""
        for binding in self._client.bindings(instance):
            if binding.hostname != self.hostname:
                self._end(binding)

    def recover(self, vans: Sequence[Van]) -> None:
        """Deal with Kubernetes' units that have no lease: a late bind's, or a wiped node's."""
        known = {van.uuid for van in self.vans()}
        for van in vans:
            if van.scheduler != KUBERNETES or van.slot is None or van.uuid in known:
                continue
            for binding in self._client.bindings(van.instance_uuid):
                # Read after the binding, as a lease is made before it.
                ours = any(lease.binding == binding.uuid for lease in self.all())
                if not ours and [each.uuid for each in binding.vans] == [van.uuid]:
                    self._recover(binding)

    def _recover(self, binding: Binding) -> None:
        van = binding.vans[0]
        record = van.attachment
        name = (record.address or "") if record and record.hypervisor == KUBERNETES else ""
        # The name becomes a file's.
        if not record or not re.fullmatch("[a-z0-9-]+", name) or self.get(name):
            LOG.info("Releasing binding %s, which no claim or pod has", binding.uuid)
            self._end(binding)
            return
        route, _, namespace = record.location.partition(" in ")
        owner = f"{namespace}/{record.guest}"
        lease = PreparedDevice(
            name=name,
            route=DRA if route == CLAIM else route,
            instance=binding.instance_uuid,
            binding=binding.uuid,
            deployable=van.deployable_uuid,
            offer=van.offer,
            profile=binding.device_profile_name,
            owner=None if owner == UNKNOWN_OWNER else owner,
            van=van,
            started=True,
        )
        with self.lock(name):
            if not self.get(name):
                self.put(lease)

    def _send(self, lease: PreparedDevice, wait: float) -> Binding:
        return self._client.bind(
            lease.instance,
            lease.profile,
            uuid=lease.binding,
            deployable_uuid=lease.deployable,
            offer=lease.offer,
            scheduler=KUBERNETES,
            private_bitstreams=lease.private_bitstreams,
            wait=wait,
        )

    def _give_back(self, uuid: str) -> None:
        with _if_there():
            binding = self._client.binding(uuid)
            if binding.hostname == self.hostname:  # Or else the claim has moved, with its UID.
                self._end(binding)

    def _end(self, binding: Binding) -> None:
        with _if_there():
            for van in binding.vans:
                if van.attachment and van.attachment.hypervisor == KUBERNETES:
                    self._client.clear_attachment(van.uuid)
            self._client.release(binding.uuid)


@contextmanager
def _if_there() -> Iterator[None]:
    try:
        yield
    except ApiError as error:
        if error.code != "not_found":  # A proxy's 404 has no code.
            raise
