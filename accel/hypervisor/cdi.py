"""The cdi plugin: gives VANs to containers through Container Device Interface files.

A guest is one file, and so one CDI kind. An address is a device's name in that file.
"""

import fcntl
import json
import os
import re
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import count
from pathlib import Path
from typing import Any, ClassVar

from accel import files
from accel.client import Van
from accel.hypervisor import cdi_spec, cpuset_hook, node_hook, vfio
from accel.hypervisor.base import Guest, GuestDevice, Hypervisor, HypervisorError
from accel.hypervisor.cdi_spec import Edits
from accel.hypervisor.nvidia_toolkit import DriverEdits, Toolkit, gpu_uuid
from accel.model.devices import cpuset
from accel.model.handles import CPUSET, DEVICE_NODE, MDEV, PCI, is_shared

VENDOR = "accel.local"
# What CDI 0.3.0 allows in the class of a kind.
GUEST_NAME = re.compile(r"[A-Za-z][A-Za-z0-9_-]{0,61}[A-Za-z0-9]")
# It is emptied by a reboot, which also renumbers the device nodes.
DIRECTORY = "/var/run/cdi"


class Cdi(Hypervisor):
    """Writes a CDI file for each guest. A container that already runs is not changed."""

    name = "cdi"
    options: ClassVar = {"sysfs": (), "nvidia_spec": (), "host_root": ()}
    handle_types: ClassVar = (PCI, MDEV, DEVICE_NODE, CPUSET)

    def source(self, van: Van) -> str:
        if van.type in (PCI, MDEV):
            return vfio.source(van)
        if van.type == DEVICE_NODE:
            return van.uuid if is_shared(van.details) else van.info["path"]
        if van.type == CPUSET:
            return van.uuid
        raise HypervisorError(f"CDI has no device for VAN {van.uuid}, of type {van.type}.")

    def render(self, vans: Sequence[Van], addresses: Mapping[str, str]) -> str:
        devices: dict[str, Edits] = {}
        driver = self.nvidia_driver() if any(map(gpu_uuid, vans)) else None
        for van in vans:
            address = addresses.get(van.uuid) or _free_address(van, {*addresses.values(), *devices})
            devices[address] = self.edits_for(van, address, driver)
        name = f"instance-{vans[0].instance_uuid}"
        return _spec_json(name, devices, driver.common if driver else {})

    def guest(self, name: str) -> Guest:
        """Return the guest that its file describes. With no file yet, it has no devices."""
        instance, devices = None, []
        for address, edits in self._read(name)[0].items():
            instance = _variables(edits).get("ACCEL_INSTANCE")
            source = _variable(edits, address, "SOURCE") or ""
            van_uuid = _variable(edits, address, "UUID")
            devices.append(GuestDevice(source, address=address, van_uuid=van_uuid))
        return Guest(name, instance_uuid=instance, running=False, devices=devices)

    def guests(self) -> list[Guest]:
        try:
            names = os.listdir(self._directory) if self._directory.exists() else []
        except OSError as error:
            raise HypervisorError(f"The CDI directory cannot be read: {error}.") from error
        ours = (re.fullmatch(rf"{re.escape(VENDOR)}-(.+)\.json", name) for name in sorted(names))
        return [self.guest(found[1]) for found in ours if found]

    def attach(self, guest: str, van: Van, address: str | None, reserved: Collection[str]) -> str:
        devices, common = self._read(guest)
        current = self._address_of(guest, van)
        address = current or address or _free_address(van, {*reserved, *devices})
        if address in devices and current is None:
            raise HypervisorError(f"{guest} has another device as {address}; detach that first.")
        driver = self.nvidia_driver() if gpu_uuid(van) else None
        devices[address] = self.edits_for(van, address, driver)
        self._write(guest, devices, driver.common if driver else common)
        return address

    def detach(self, guest: str, van: Van) -> None:
        if address := self._address_of(guest, van):
            devices, common = self._read(guest)
            del devices[address]
            has_gpu = any(_variable(edits, at, "GPU_UUID") for at, edits in devices.items())
            self._write(guest, devices, common if has_gpu else {})

    def check_before_bind(self, units: Callable[[], Sequence[Mapping[str, Any]]]) -> None:
        """Raise if the bind would take an NVIDIA GPU and NVIDIA's specification is unusable."""
        kinds = {(unit["driver_name"], unit["handle_type"]) for unit in units()}
        if ("nvidia_gpu", DEVICE_NODE) in kinds:
            self.nvidia_driver()

    @contextmanager
    def changing(self, guest: str) -> Iterator[None]:
        """Lock the CDI directory against other callers."""
        try:
            self._directory.mkdir(parents=True, exist_ok=True)
            directory = os.open(self._directory, os.O_RDONLY)
        except OSError as error:
            raise HypervisorError(f"The CDI directory cannot be used: {error}.") from error
        try:
            fcntl.flock(directory, fcntl.LOCK_EX)
            yield
        finally:
            os.close(directory)

    def location(self) -> str:
        return str(self._directory.resolve())

    def nvidia_driver(self) -> DriverEdits:
        """Return the edits for NVIDIA's driver. Raise if its specification is unusable."""
        named = self.settings.get("nvidia_spec")
        return Toolkit(
            own_directory=self._directory,
            named=Path(named) if named else None,
            root=Path(self.settings.get("host_root", "/")),
            sysfs=self._sysfs,
        ).read_driver()

    def edits_for(self, van: Van, address: str, driver: DriverEdits | None) -> Edits:
        """Return the containerEdits for one VAN, with variables named ACCEL_<ADDRESS>_*."""
        values = {"UUID": van.uuid, "TYPE": van.type, "SOURCE": self.source(van)}
        edits: Edits
        if van.type == CPUSET:
            values["CPUS"] = van.info["cpus"]
            edits = {"hooks": [cpuset_hook.hook(van.info["cpus"])]}
        else:
            if van.type == DEVICE_NODE:
                values["PATH"] = van.info["path"]
            nodes = self._device_nodes(van)
            edits = {"deviceNodes": [{"path": path} for path in nodes]}
            if uuid := gpu_uuid(van):
                values["GPU_UUID"] = uuid
                edits |= driver.hooks(uuid, nodes) if driver else {}
            if check := node_hook.hooks(van, nodes):
                edits["hooks"] = [*check, *edits.get("hooks", ())]
        variables = (
            f"{_variable_prefix(address)}_{name}={value}" for name, value in values.items()
        )
        return {"env": [f"ACCEL_INSTANCE={van.instance_uuid}", *variables], **edits}

    @property
    def _directory(self) -> Path:
        return Path(self.connection or DIRECTORY)

    @property
    def _sysfs(self) -> Path:
        return Path(self.settings.get("sysfs", "/sys"))

    def _address_of(self, guest: str, van: Van) -> str | None:
        """Return the name under which the guest's file has the VAN's device, if it has it."""
        same = (
            each.address
            for each in self.guest(guest).devices
            if each.van_uuid == van.uuid or each.source == self.source(van)
        )
        return next(same, None)

    def _device_nodes(self, van: Van) -> list[str]:
        """Return the device nodes that a container needs for the VAN."""
        if van.type == DEVICE_NODE:
            return [van.info["path"], *filter(None, van.info.get("other_paths", "").split(","))]
        bus = "pci" if van.type == PCI else "mdev"
        devices = self._sysfs / "bus" / bus / "devices"
        links = (
            devices / self.source(each) / "iommu_group" for each in vfio.with_companions([van])
        )
        try:
            return ["/dev/vfio/vfio", *(f"/dev/vfio/{link.readlink().name}" for link in links)]
        except OSError as error:
            raise HypervisorError(
                f"VAN {van.uuid} has no IOMMU group here ({error}); do this on {van.hostname}, "
                "whose card must be real, not simulated."
            ) from error

    def _spec_path(self, guest: str) -> Path:
        """Return the path of the guest's file. Raise if CDI does not allow the guest's name."""
        if not GUEST_NAME.fullmatch(guest):
            raise HypervisorError(
                f"{guest!r} cannot name a CDI kind; use 2 to 63 letters, digits, - and _, "
                "starting with a letter and ending with a letter or a digit."
            )
        return self._directory / f"{VENDOR}-{guest}.json"

    def _read(self, guest: str) -> tuple[dict[str, Edits], Edits]:
        """Return, from the guest's file, each VAN's edits by address and the common edits."""
        path = self._spec_path(guest)
        try:
            whole = json.loads(path.read_bytes())
            devices = {each["name"]: each["containerEdits"] for each in whole["devices"]}
            devices.pop("all", None)
            return devices, whole.get("containerEdits", {})
        except FileNotFoundError:
            return {}, {}
        except (OSError, ValueError, LookupError, TypeError) as error:
            why = f"{path} cannot be read ({error!r}); remove it, and attach again."
            raise HypervisorError(why) from error

    def _write(self, guest: str, devices: Mapping[str, Edits], common: Edits) -> None:
        """Replace the guest's file, or remove it if there are no devices."""
        path = self._spec_path(guest)
        try:
            if not devices:  # A file with no device is invalid.
                path.unlink(missing_ok=True)
                return
            # Readable by all, because a runtime may be rootless.
            with files.atomic_write(path, mode=files.READABLE) as file:
                file.write(f"{_spec_json(guest, devices, common)}\n".encode())
        except OSError as error:
            raise HypervisorError(f"{path} cannot be written: {error.strerror}.") from error


def _spec_json(guest: str, devices: Mapping[str, Edits], common: Edits) -> str:
    """Return the text of a guest's file: its devices, and one named `all` that has them all."""
    parts: list[Edits] = []
    all_cpus: set[int] = set()
    for address, edits in devices.items():
        if cpus := _variable(edits, address, "CPUS"):
            all_cpus |= cpuset.parse(cpus)
            parts.append({"env": edits["env"]})
        else:
            parts.append(edits)
    if all_cpus:  # One hook takes the place of each CPU set's own.
        parts.append({"hooks": [cpuset_hook.hook(cpuset.to_text(all_cpus))]})
    named = {**devices, "all": cdi_spec.merge_edits(parts)}
    return json.dumps(cdi_spec.build_spec(f"{VENDOR}/{guest}", named, common), indent=2)


def _free_address(van: Van, taken: Collection[str]) -> str:
    """Return the first name vanN that is not taken, counting from the VAN's slot."""
    return next(name for n in count(van.slot or 0) if (name := f"van{n}") not in taken)


def _variable_prefix(address: str) -> str:
    return f"ACCEL_{address.upper()}"


def _variables(edits: Edits) -> dict[str, str]:
    """Return the environment variables that the edits set."""
    pairs = (entry.partition("=") for entry in edits.get("env", ()))
    return {name: value for name, _, value in pairs}


def _variable(edits: Edits, address: str, name: str) -> str | None:
    """Return the value that the edits give to ACCEL_<ADDRESS>_<NAME>, if any."""
    return _variables(edits).get(f"{_variable_prefix(address)}_{name}")
