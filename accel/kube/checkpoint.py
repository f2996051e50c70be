"""The node's records on disk of which binding stands behind each device that is in use."""

import threading
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any
from uuid import uuid4

from pydantic import ConfigDict, Field

from accel import codec, files
from accel.client import Van
from accel.kube.errors import LOG
from accel.kube.settings import DRA

SUPPLY_LOCK = "the supply"
"""Held to ask accel for the supply, and to swap a unit of a withdrawn type for a clean one.
Otherwise the unit's place could be advertised as the new type in between."""


def new_uuid() -> str:
    return str(uuid4())


@dataclass(frozen=True, kw_only=True)
class PreparedDevice:
    """An advertised device that a claim or a pod has. It is saved before its bind is sent."""

    # The aliases are the names in the files, which earlier releases wrote too.
    __pydantic_config__ = ConfigDict(serialize_by_alias=True)

    name: str
    resource: Annotated[str, Field(alias="route")]
    """The device plugin's resource, or DRA."""
    instance: str
    binding: str
    deployable: str
    offer: str
    profile: str | None = None
    private_bitstreams: bool = False
    """An admin named the profile, and not the claim, so its bitstream need not be public."""
    owner: str | None = None
    """The claim or the pod, as NAMESPACE/NAME."""
    project: str | None = None
    """The project that it counts against. None is accel-kube's own."""
    unbooked: bool = False
    """A device plugin's unit that has yet to be transferred to its pod's project."""
    van: Van | None = None
    """Set once the unit is ready."""
    refused: bool = False
    """accel had no place for it at the last attempt."""
    allocation_id: Annotated[str, Field(alias="turn")] = field(default_factory=new_uuid)
    """New for each of the kubelet's Allocate calls."""
    started: bool = False
    """A device plugin's container may have used it."""
    boot: str = ""
    """The id of the boot in which accel last said that the unit is ready."""
    nodes: Sequence[str] | None = None
    """The device nodes that the kubelet was told to give the container."""
    given_up: bool = False
    """Its claim is done with it. It stays bound until the scheduler cannot allocate it again."""


class Checkpoint:
    """The PreparedDevices, one file each. Whoever changes one must hold the lock of its name."""

    def __init__(self, directory: Path) -> None:
        self._directory = directory
        self._locks = weakref.WeakValueDictionary[str, Any]()
        self._locks_guard = threading.Lock()
        self._devices: dict[str, PreparedDevice] = {}
        directory.mkdir(parents=True, exist_ok=True)
        files.remove_partial(directory)
        for path in directory.glob("*.json"):
            try:
                self._devices[path.stem] = codec.from_json(PreparedDevice, path.read_bytes())
            except ValueError:
                LOG.warning("%s is damaged; it will be rebuilt from the ledger", path)
                path.unlink()

    def get(self, name: str) -> PreparedDevice | None:
        return self._devices.get(name)

    def all(self) -> list[PreparedDevice]:
        return list(self._devices.copy().values())

    def dra_devices(self) -> list[PreparedDevice]:
        return [device for device in self.all() if device.resource == DRA]

    def plugin_devices(self) -> list[PreparedDevice]:
        return [device for device in self.all() if device.resource != DRA]

    def of_binding(self, uuid: str) -> list[PreparedDevice]:
        """Return a binding's devices. Only the members of a partition share one."""
        return [device for device in self.all() if device.binding == uuid]

    def vans(self) -> list[Van]:
        """Return the VANs of the devices that are bound."""
        return [device.van for device in self.all() if device.van]

    def resources_by_name(self) -> dict[str, str]:
        """Return, for each device name in use, the resource through which it was given out."""
        return {device.name: device.resource for device in self.all()}

    def lock(self, key: str) -> Any:
        """Return the reentrant lock of a device's name, a claim's UID or another such key."""
        with self._locks_guard:
            return self._locks.setdefault(key, threading.RLock())

    @contextmanager
    def lock_all(self, names: Iterable[str]) -> Iterator[None]:
        """Hold the locks of several devices."""
        with ExitStack() as stack:
            for name in sorted(names):
                stack.enter_context(self.lock(name))
            yield

    def run_if_unchanged(
        self, device: PreparedDevice, action: Callable[[PreparedDevice], object]
    ) -> None:
        """Call `action(device)` under its lock, unless the lock is held or the record has changed.

        Background work decides without the lock, and gives way to the kubelet's calls.
        """
        lock = self.lock(device.name)
        if lock.acquire(blocking=False):
            try:
                if self.get(device.name) == device:
                    action(device)
            finally:
                lock.release()

    def save(self, device: PreparedDevice) -> PreparedDevice:
        """Write the record if it has changed, and return it."""
        if device != self.get(device.name):
            with files.atomic_write(self._directory / f"{device.name}.json") as file:
                file.write(codec.to_json(device))
            self._devices[device.name] = device
        return device

    def remove(self, name: str) -> None:
        (self._directory / f"{name}.json").unlink(missing_ok=True)
        self._devices.pop(name, None)
