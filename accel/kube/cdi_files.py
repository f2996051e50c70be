"""The CDI files that tell a container runtime what a pod's container gets for each device."""

import json
import threading
from collections.abc import Callable, Iterable
from enum import Enum, auto
from pathlib import Path
from typing import Any

from accel import files
from accel.client import Van
from accel.hypervisor import HypervisorError, cdi_spec
from accel.hypervisor.cdi import Cdi
from accel.hypervisor.cdi_spec import Edits
from accel.hypervisor.nvidia_toolkit import NO_OTHER_GPUS, DriverEdits, gpu_uuid
from accel.kube.settings import DRIVER, Settings

# It differs from the cdi plugin's vendor, because that plugin takes its files to be guests.
VENDOR = f"kube.{DRIVER}"
UNIT_KIND = f"{VENDOR}/unit"
DRIVER_KIND = f"{VENDOR}/driver"


class Readiness(Enum):
    """What the ledger says of a unit."""

    READY = auto()
    NOT_READY = auto()
    UNKNOWN = auto()
    """accel could not be reached."""


class CdiFiles:
    """Each device has a file. NVIDIA's driver has one more, which all GPUs share.

    A runtime applies a file's common edits once, so a container with GPUs from several claims
    runs the driver's hooks once.
    """

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        paths = {
            "sysfs": settings.sysfs,
            "nvidia_spec": settings.nvidia_spec,
            "host_root": settings.host_root,
        }
        given = {name: str(path) for name, path in paths.items() if path}
        self._cdi = Cdi(str(settings.cdi_dir), settings=given)
        self._driver_file = settings.cdi_dir / f"{VENDOR}_nvidia-driver.json"
        self._driver_lock = threading.Lock()

    def source(self, van: Van) -> str:
        """Return the host's name for the VAN's unit, such as a PCI address or an mdev's UUID."""
        return self._cdi.source(van)

    def edits_for(self, van: Van, label: str) -> Edits:
        """Return the VAN's containerEdits, with variables named ACCEL_<label>_*."""
        driver = self._cdi.nvidia_driver() if gpu_uuid(van) else None
        return self._cdi.edits_for(van, label, driver)

    def write(self, name: str, van: Van, edits: Edits) -> list[str]:
        """Write the device's file, and for a GPU the driver's too. Return their CDI ids."""
        # With the owner in the id, a runtime's cache cannot confuse two owners' units.
        cdi_name = f"{van.instance_uuid}_{name}"
        ids = [f"{UNIT_KIND}={cdi_name}"]
        if gpu_uuid(van):
            self._write_driver()
            ids.append(f"{DRIVER_KIND}=nvidia")
        _write_if_changed(self._spec_path(name), cdi_spec.build_spec(UNIT_KIND, {cdi_name: edits}))
        self._hidden_path(name).unlink(missing_ok=True)
        return ids

    def refresh(
        self, name: str, van: Van, readiness: Readiness, driver: DriverEdits | None
    ) -> None:
        """Rewrite the device's file with its unit's current nodes, or hide it if that is unusable.

        A container restarts with no new call from the kubelet. A unit that was made again may have
        other nodes, and its old ones another owner. A hidden file returns once the unit is ready.
        """
        visible, hidden = self._spec_path(name), self._hidden_path(name)
        current = hidden if readiness is Readiness.READY and hidden.exists() else visible
        if not current.exists():
            return
        (device,) = json.loads(current.read_bytes())["devices"]
        old_edits = device["containerEdits"]
        try:
            edits = self._cdi.edits_for(van, _label_of(old_edits), driver)
        except HypervisorError:
            readiness = Readiness.NOT_READY
        if readiness is Readiness.NOT_READY:
            current.replace(hidden)
            return
        if "mounts" in old_edits:
            edits["mounts"] = old_edits["mounts"]
        _write_if_changed(visible, cdi_spec.build_spec(UNIT_KIND, {device["name"]: edits}))
        hidden.unlink(missing_ok=True)

    def refresh_driver(self, list_vans: Callable[[], Iterable[Van]]) -> DriverEdits | None:
        """Rewrite the driver's file from NVIDIA's and return its edits, if any VAN is a GPU.

        If NVIDIA's file cannot be used, remove ours and raise HypervisorError.
        """
        return None if self.remove_driver_if_unused(list_vans) else self._write_driver()

    def remove_driver_if_unused(self, list_vans: Callable[[], Iterable[Van]]) -> bool:
        """Remove the driver's file if no VAN is a GPU, and return whether that is so."""
        # The VANs are listed under the lock, or a GPU prepared meanwhile would lose the file.
        with self._driver_lock:
            unused = not any(map(gpu_uuid, list_vans()))
            if unused:
                self._driver_file.unlink(missing_ok=True)
        return unused

    def write_mount(self, name: str, container_path: str, content: object) -> dict[str, Any]:
        """Write a JSON file that lasts as long as the device, and return the CDI mount for it."""
        path = self._mount_path(name)
        _write_if_changed(path, content)
        return {"hostPath": str(path), "containerPath": container_path, "options": ["ro", "bind"]}

    def remove(self, name: str) -> None:
        """Remove all of the named device's files."""
        for path in (self._spec_path(name), self._hidden_path(name), self._mount_path(name)):
            path.unlink(missing_ok=True)

    def _write_driver(self) -> DriverEdits:
        """Write the driver's file from NVIDIA's. If that is unusable, remove ours and raise."""
        # CDI requires a device to have edits of its own.
        devices = {"nvidia": {"env": list(map("=".join, NO_OTHER_GPUS.items()))}}
        with self._driver_lock:
            try:
                driver = self._cdi.nvidia_driver()
            except HypervisorError:
                self._driver_file.unlink(missing_ok=True)
                raise
            spec = cdi_spec.build_spec(DRIVER_KIND, devices, driver.common)
            _write_if_changed(self._driver_file, spec)
        return driver

    def _spec_path(self, name: str) -> Path:
        return self._settings.cdi_dir / f"{VENDOR}-{name}.json"

    def _hidden_path(self, name: str) -> Path:
        """Return where the device's file is kept while runtimes must not see it."""
        return self._spec_path(name).with_suffix(".withheld")

    def _mount_path(self, name: str) -> Path:
        return self._settings.state_dir / "mounts" / f"{name}.json"


def _write_if_changed(path: Path, content: object) -> None:
    """Write JSON unless the file has it already. After any write, a runtime reloads every file."""
    text = f"{json.dumps(content, indent=2)}\n".encode()
    if path.exists() and path.read_bytes() == text:
        return
    # Readable by all, because a container's user is seldom root.
    with files.atomic_write(path, mode=files.READABLE) as file:
        file.write(text)


def _label_of(edits: Edits) -> str:
    """Return the label with which `CdiFiles.edits_for` made these edits."""
    variables = (each.partition("=")[0] for each in edits["env"])
    variable: str = next(each for each in variables if each.endswith("_SOURCE"))
    return variable.removeprefix("ACCEL_").removesuffix("_SOURCE")
