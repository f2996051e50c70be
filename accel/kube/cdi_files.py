"""What a container gets for a unit, and the files through which its runtime learns of that."""

import json
import threading
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

from accel import files
from accel.client import Van
from accel.hypervisor import HypervisorError, cdi_spec
from accel.hypervisor.cdi import Cdi
from accel.hypervisor.nvidia_toolkit import NO_OTHER_GPUS, DriverEdits, gpu_uuid
from accel.kube.settings import DRIVER, Settings

# Not the cdi plugin's vendor, whose files are its guests.
VENDOR = f"kube.{DRIVER}"
UNITS = f"{VENDOR}/unit"
DRIVERS = f"{VENDOR}/driver"


class CdiFiles:
    """Each unit has a file. NVIDIA's driver has one more, which all GPUs share.

    A runtime applies a file's common edits once, so a container with GPUs from several claims
    runs the driver's hooks once.
    """

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        places = {
            "sysfs": settings.sysfs,
            "nvidia_spec": settings.nvidia_spec,
            "host_root": settings.host_root,
        }
        given = {name: str(path) for name, path in places.items() if path}
        self._cdi = Cdi(str(settings.cdi_dir), settings=given)
        self._driver_file = settings.cdi_dir / f"{VENDOR}_nvidia-driver.json"
        self._driver_lock = threading.Lock()

    def source(self, van: Van) -> str:
        return self._cdi.source(van)

    def of(self, van: Van, label: str) -> cdi_spec.Edits:
        """CDI's containerEdits. `label` is part of the variables' names."""
        return self._cdi.edits(van, label, self._cdi.nvidia_driver() if gpu_uuid(van) else None)

    def write(self, name: str, van: Van, edits: cdi_spec.Edits) -> list[str]:
        """Return the CDI ids. The unit's has its owner, so a runtime's cache cannot mix two up."""
        device = f"{van.instance_uuid}_{name}"
        ids = [f"{UNITS}={device}"]
        if gpu_uuid(van):
            self._write_driver()
            ids.append(f"{DRIVERS}=nvidia")
        _store(self._specification(name), cdi_spec.build_spec(UNITS, {device: edits}))
        self._withheld(name).unlink(missing_ok=True)
        return ids

    def follow(self, name: str, van: Van, ready: bool | None, driver: DriverEdits | None) -> None:
        """Keep the file true, or out of sight. `ready` is the ledger's word, if it has one.

        A container restarts with no new call from the kubelet, and a unit that was made again
        may have other nodes, and have left its old ones to another owner.
        """
        shown, withheld = self._specification(name), self._withheld(name)
        source = withheld if ready and withheld.exists() else shown
        if not source.exists():
            return
        (device,) = json.loads(source.read_bytes())["devices"]
        before = device["containerEdits"]
        try:
            edits = self._cdi.edits(van, _label(before), driver)
        except HypervisorError:
            ready = False
        if ready is False:
            source.replace(withheld)
            return
        edits |= {"mounts": before["mounts"]} if "mounts" in before else {}
        _store(shown, cdi_spec.build_spec(UNITS, {device["name"]: edits}))
        withheld.unlink(missing_ok=True)

    def follow_driver(self, vans: Callable[[], Iterable[Van]]) -> DriverEdits | None:
        """Keep the driver's file like NVIDIA's, for as long as one of the VANs is a GPU.

        While NVIDIA's cannot be used, ours is removed and this raises.
        """
        return self._write_driver() if self.tidy_driver(vans) else None

    def tidy_driver(self, vans: Callable[[], Iterable[Van]]) -> bool:
        """Remove the driver's file unless one of the VANs is a GPU, and return whether one is."""
        with self._driver_lock:  # Or else a GPU that is prepared meanwhile would lose the file.
            if not (needed := any(map(gpu_uuid, vans()))):
                self._driver_file.unlink(missing_ok=True)
        return needed

    def mount(self, name: str, target: str, content: object) -> dict[str, Any]:
        """Keep a file for as long as the unit, and return its entry in containerEdits."""
        path = self._mounted(name)
        _store(path, content)
        return {"hostPath": str(path), "containerPath": target, "options": ["ro", "bind"]}

    def remove(self, name: str) -> None:
        for path in (self._specification(name), self._withheld(name), self._mounted(name)):
            path.unlink(missing_ok=True)

    def _write_driver(self) -> DriverEdits:
        # A device must have edits of its own.
        devices = {"nvidia": {"env": list(map("=".join, NO_OTHER_GPUS.items()))}}
        with self._driver_lock:
            try:
                driver = self._cdi.nvidia_driver()
            except HypervisorError:
                self._driver_file.unlink(missing_ok=True)
                raise
            _store(self._driver_file, cdi_spec.build_spec(DRIVERS, devices, driver.common))
        return driver

    def _withheld(self, name: str) -> Path:
        return self._specification(name).with_suffix(".withheld")

    def _specification(self, name: str) -> Path:
        return self._settings.cdi_dir / f"{VENDOR}-{name}.json"

    def _mounted(self, name: str) -> Path:
        return self._settings.state_dir / "mounts" / f"{name}.json"


def _store(path: Path, content: object) -> None:
    text = f"{json.dumps(content, indent=2)}\n".encode()
    if path.exists() and path.read_bytes() == text:  # A runtime reloads all files after a change.
        return
    with files.atomic_write(
        path, mode=files.READABLE
    ) as file:  # A container's user is seldom root.
        file.write(text)


def _label(edits: Mapping[str, Any]) -> str:
    """The label with which `CdiFiles.of` made them."""
    names = (each.partition("=")[0] for each in edits["env"])
    name: str = next(each for each in names if each.endswith("_SOURCE"))
    return name.removeprefix("ACCEL_").removesuffix("_SOURCE")
