"""Reads what a CUDA container needs beside its GPU from the NVIDIA Container Toolkit's CDI file.

The libraries must match the host's kernel module, so images do not carry them. Which card a
container gets is never taken from that file: only a VAN's handle says so.
"""

import os
import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path, PurePath

from accel.client import Van
from accel.hypervisor import cdi_spec
from accel.hypervisor.base import HypervisorError
from accel.hypervisor.cdi_spec import ContainerEdits, Device, DeviceNode, Edits, Mount, Spec
from accel.model.handles import DEVICE_NODE

KIND = "nvidia.com/gpu"
# CUDA images set it to `all`, and NVIDIA's runtime would then add every GPU of the host.
NO_OTHER_GPUS = {"NVIDIA_VISIBLE_DEVICES": "void"}
# As in a runtime, the first overrides the second.
DIRECTORIES = ("/var/run/cdi", "/etc/cdi")
CONTROL_NODES = {"nvidiactl", "nvidia-uvm", "nvidia-uvm-tools", "nvidia-modeset"}
MAX_SIZE = 2**20
MAX_LINKS = 40

_HAS_KIND = re.compile(rb"""kind["']?\s*:\s*["']?nvidia\.com/gpu(?![\w.-])""")
_DRIVER_VERSION = re.compile(r"libcuda\.so\.([0-9]{3,}(\.[0-9]+)+)")
_GENERATE = "`nvidia-ctk cdi generate --output={}`"


def gpu_uuid(van: Van) -> str | None:
    """Return the UUID of an NVIDIA GPU or MIG device that stays on its own driver, or None."""
    uuid = van.info.get("uuid", "") if van.type == DEVICE_NODE else ""
    return uuid if uuid.startswith(("GPU-", "MIG-")) else None


@dataclass(frozen=True)
class DriverEdits:
    """The CDI edits that give a container the host's NVIDIA driver."""

    common: Edits
    """Its libraries, tools, control nodes and hooks, which a container needs once."""
    devices: Sequence[Device]

    def hooks(self, uuid: str, nodes: Collection[str]) -> Edits:
        """Return the toolkit's hooks for one GPU, which make its links in /dev/dri/by-path.

        An entry with a node outside `nodes` is skipped: it is another card's, or out of date.
        The entry's `additionalGids` are left out: a runtime that runs as root gives the nodes to
        the container's user.
        """
        named = [each for each in self.devices if each.name == uuid]
        for device in named or self.devices:
            edits = device.container_edits
            paths = {node.path for node in edits.device_nodes}
            if edits.hooks and paths and paths.issubset(nodes):
                return {"hooks": edits.as_json()["hooks"]}
        return {}


@dataclass(frozen=True, kw_only=True)
class Toolkit:
    """Finds the toolkit's specification, and checks it against the host."""

    own_directory: Path
    named: Path | None
    """A file or directory to read in place of the usual directories."""
    root: Path
    """Where this process sees the host's files."""
    sysfs: Path

    def read_driver(self) -> DriverEdits:
        """Return the driver's edits. Raise if the specification is missing, malformed or stale."""
        specs = self._find_specs()
        (path, spec), *others = specs.items()
        for other, each in others:
            if each.container_edits != spec.container_edits:
                raise HypervisorError(
                    f"{path} and {other} both describe {KIND}, and differ; remove the older one."
                )
        devices = [device for each in specs.values() for device in each.devices]
        common = self._without_card_access(spec.container_edits)
        if why := self._why_stale(common, devices):
            raise HypervisorError(f"{path} is stale: {why}. {self._remedy(path)}")
        return DriverEdits(common.as_json(), devices)

    def _find_specs(self) -> dict[Path, Spec]:
        """Return NVIDIA's specifications from the first directory that has any, or raise."""
        if self.named and os.path.isfile(self.named):
            return {self.named: self._parse(self.named, self._read(self.named))}
        places = [self.named] if self.named else list(map(self._resolve_on_host, DIRECTORIES))
        if not self.named and self.own_directory.resolve() not in places:
            places.insert(0, self.own_directory)
        for directory in places:
            if found := self._specs_in(directory):
                return found
        raise HypervisorError(
            f"A container needs NVIDIA's libraries, and there is no CDI specification of {KIND} "
            f"at {' or '.join(map(str, places))}. Install the NVIDIA Container Toolkit (package "
            f"nvidia-container-toolkit), and run {_GENERATE.format('/var/run/cdi/nvidia.yaml')}."
        )

    def _specs_in(self, directory: Path) -> dict[Path, Spec]:
        """Return the directory's specifications of NVIDIA's GPUs.

        Other vendors' files and NVIDIA's other kinds are not parsed, so they may be broken.
        """
        try:
            names = sorted(os.listdir(directory)) if directory.exists() else []
        except OSError as error:
            raise HypervisorError(f"{directory} cannot be read: {error.strerror}.") from error
        found = {}
        for path in (directory / name for name in names if name.endswith((".json", ".yaml"))):
            has_usual_name = path.stem == "nvidia"  # It may be damaged where its kind was.
            try:
                content = self._read(path)
            except HypervisorError:
                if has_usual_name:
                    raise
                continue
            if has_usual_name or _HAS_KIND.search(content):
                spec = self._parse(path, content)
                if spec.kind == KIND:
                    found[path] = spec
        return found

    def _read(self, path: Path) -> bytes:
        """Return the file's content, up to one byte more than MAX_SIZE."""
        try:
            if not path.is_file():  # Opening a pipe would block.
                raise HypervisorError(f"{path} is not a file. {self._remedy(path)}")
            with path.open("rb") as file:
                return file.read(MAX_SIZE + 1)
        except OSError as error:
            raise HypervisorError(f"{path} cannot be read: {error.strerror}.") from error

    def _parse(self, path: Path, content: bytes) -> Spec:
        """Parse NVIDIA's specification. Raise HypervisorError if it is malformed."""
        try:
            if len(content) > MAX_SIZE:
                raise ValueError(f"it has more than {MAX_SIZE // 2**20} MiB")
            spec = cdi_spec.parse(content, is_json=path.suffix == ".json")
            if not any(map(_is_libcuda, spec.container_edits.mounts)):
                raise ValueError("its common edits do not mount libcuda.so")
        except ValueError as error:
            raise HypervisorError(f"{path} is malformed: {error}. {self._remedy(path)}") from error
        return spec

    def _without_card_access(self, edits: ContainerEdits) -> ContainerEdits:
        """Return the common edits, without anything that selects or reaches a card."""
        selecting = (*NO_OTHER_GPUS, "CUDA_VISIBLE_DEVICES")
        env = [each for each in edits.env if each.partition("=")[0] not in selecting]
        changed = {
            "env": [*env, *map("=".join, NO_OTHER_GPUS.items())],
            "device_nodes": list(filter(_is_control_node, edits.device_nodes)),
            "mounts": list(filter(self._should_mount, edits.mounts)),
        }
        return edits.model_copy(update=changed)

    def _should_mount(self, mount: Mount) -> bool:
        """Return whether a container gets this mount: not a device, MPS or a missing socket."""
        source, target = PurePath(mount.host_path), PurePath(mount.container_path)
        is_dev = source.is_relative_to("/dev") and not source.is_relative_to("/dev/shm")
        # The host's MPS daemon runs its clients' work on any card that it has.
        if is_dev or target.is_relative_to("/dev") or target.name == "nvidia-mps":
            return False
        # The sockets of nvidia-persistenced and Fabric Manager come and go with these daemons.
        return target.name != "socket" or self._exists_on_host(mount.host_path)

    def _why_stale(self, common: ContainerEdits, devices: Sequence[Device]) -> str | None:
        """Return how the specification differs from the host's driver and files, or None."""
        hooks = [*common.hooks, *(hook for each in devices for hook in each.container_edits.hooks)]
        needed = [mount.host_path for mount in common.mounts]
        # A startContainer hook's path is one in the container.
        needed += [hook.path for hook in hooks if hook.hook_name != "startContainer"]
        module = self.sysfs / "module/nvidia/version"
        if os.path.exists(module):  # A host with only simulated cards has no module and no nodes.
            loaded = module.read_text().strip()
            for mount in common.mounts:
                found = _DRIVER_VERSION.fullmatch(PurePath(mount.host_path).name)
                if found and found[1] != loaded:
                    return (
                        f"it is for driver {found[1]}, and the loaded module is {loaded} "
                        "(if the driver has just been upgraded, reboot)"
                    )
            needed += [node.host_path or node.path for node in common.device_nodes]
        for path in dict.fromkeys(needed):
            if not self._exists_on_host(path):
                return f"{path} does not exist"
        return None

    def _remedy(self, path: Path) -> str:
        """Return the advice to generate the file again, with its path as the host sees it."""
        on_host = "/" / path.relative_to(self.root) if path.is_relative_to(self.root) else path
        return f"Write it again with {_GENERATE.format(on_host)}."

    def _exists_on_host(self, path: str) -> bool:
        try:
            self._resolve_on_host(path).stat()
        except PermissionError:  # The runtime may see what this user cannot.
            return True
        except OSError:
            return False
        return True

    def _resolve_on_host(self, path: str) -> Path:
        """Return where this process finds a path of the host, following links within `root`.

        The kernel would follow an absolute link out of `root`.
        """
        found, left, links = self.root, list(PurePath(path).parts), 0
        while left:
            part = left.pop(0)
            if part.startswith("/"):
                found = self.root
            elif part == "..":
                found = found if found == self.root else found.parent
            elif os.path.islink(found / part) and links < MAX_LINKS:
                left[:0] = (found / part).readlink().parts
                links += 1
            else:
                found /= part
        return found


def _is_libcuda(mount: Mount) -> bool:
    return PurePath(mount.container_path).name.startswith("libcuda.so")


def _is_control_node(node: DeviceNode) -> bool:
    return {PurePath(each).name for each in (node.path, node.host_path) if each} <= CONTROL_NODES
