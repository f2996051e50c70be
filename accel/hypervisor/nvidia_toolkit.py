"""What a CUDA container needs beside its GPU's nodes, from the NVIDIA Container Toolkit's CDI file.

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
    """The UUID of an NVIDIA GPU or MIG device that stays on its own driver, or else None."""
    uuid = van.info.get("uuid", "") if van.type == DEVICE_NODE else ""
    return uuid if uuid.startswith(("GPU-", "MIG-")) else None


@dataclass(frozen=True)
class DriverEdits:
    """The host's NVIDIA driver, as containers get it."""

    common: Edits
    """Its libraries, tools, control nodes and hooks, which a container needs once."""
    devices: Sequence[Device]

    def hooks(self, uuid: str, nodes: Collection[str]) -> Edits:
        """The toolkit's hooks for this one GPU, which make its links in /dev/dri/by-path.

        An entry that has any node but these is another card's, or was written before a change.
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

    def driver(self) -> DriverEdits:
        """Raise HypervisorError if the specification is missing, malformed or stale."""
        (path, spec), *others = specs = self._find().items()
        for other, each in others:
            if each.container_edits != spec.container_edits:
                raise HypervisorError(
                    f"{path} and {other} both describe {KIND}, and differ; remove the older one."
                )
        devices = [device for _, each in specs for device in each.devices]
        common = self._shareable(spec.container_edits)
        if why := self._why_stale(common, devices):
            raise HypervisorError(f"{path} is stale: {why}. {self._remedy(path)}")
        return DriverEdits(common.as_json(), devices)

    def _find(self) -> dict[Path, Spec]:
        """Those of the first directory that has any."""
        if self.named and os.path.isfile(self.named):
            return {self.named: self._parse(self.named, self._content(self.named))}
        places = [self.named] if self.named else list(map(self._on_host, DIRECTORIES))
        if not self.named and self.own_directory.resolve() not in places:
            places.insert(0, self.own_directory)
        for directory in places:
            if found := self._scan(directory):
                return found
        raise HypervisorError(
            f"A container needs NVIDIA's libraries, and there is no CDI specification of {KIND} "
            f"at {' or '.join(map(str, places))}. Install the NVIDIA Container Toolkit (package "
            f"nvidia-container-toolkit), and run {_GENERATE.format('/var/run/cdi/nvidia.yaml')}."
        )

    def _scan(self, directory: Path) -> dict[Path, Spec]:
        """Other vendors' files and NVIDIA's other kinds are not parsed, so they may be broken."""
        try:
            names = sorted(os.listdir(directory)) if directory.exists() else []
        except OSError as error:
            raise HypervisorError(f"{directory} cannot be read: {error.strerror}.") from error
        found = {}
        for path in (directory / name for name in names if name.endswith((".json", ".yaml"))):
            has_usual_name = path.stem == "nvidia"  # It may be damaged where its kind was.
            try:
                content = self._content(path)
            except HypervisorError:
                if has_usual_name:
                    raise
                continue
            if has_usual_name or _HAS_KIND.search(content):
                spec = self._parse(path, content)
                if spec.kind == KIND:
                    found[path] = spec
        return found

    def _content(self, path: Path) -> bytes:
        try:
            if not path.is_file():  # Opening a pipe would block.
                raise HypervisorError(f"{path} is not a file. {self._remedy(path)}")
            with path.open("rb") as file:
                return file.read(MAX_SIZE + 1)
        except OSError as error:
            raise HypervisorError(f"{path} cannot be read: {error.strerror}.") from error

    def _parse(self, path: Path, content: bytes) -> Spec:
        try:
            if len(content) > MAX_SIZE:
                raise ValueError(f"it has more than {MAX_SIZE // 2**20} MiB")
            spec = cdi_spec.parse(content, is_json=path.suffix == ".json")
            if not any(map(_is_libcuda, spec.container_edits.mounts)):
                raise ValueError("its common edits do not mount libcuda.so")
        except ValueError as error:
            raise HypervisorError(f"{path} is malformed: {error}. {self._remedy(path)}") from error
        return spec

    def _shareable(self, edits: ContainerEdits) -> ContainerEdits:
        """The common edits, without anything that selects or reaches a card."""
        selecting = (*NO_OTHER_GPUS, "CUDA_VISIBLE_DEVICES")
        env = [each for each in edits.env if each.partition("=")[0] not in selecting]
        changed = {
            "env": [*env, *map("=".join, NO_OTHER_GPUS.items())],
            "device_nodes": list(filter(_is_control_node, edits.device_nodes)),
            "mounts": list(filter(self._is_wanted, edits.mounts)),
        }
        return edits.model_copy(update=changed)

    def _is_wanted(self, mount: Mount) -> bool:
        source, target = PurePath(mount.host_path), PurePath(mount.container_path)
        is_dev = source.is_relative_to("/dev") and not source.is_relative_to("/dev/shm")
        # The host's MPS daemon runs its clients' work on any card that it has.
        if is_dev or target.is_relative_to("/dev") or target.name == "nvidia-mps":
            return False
        # The sockets of nvidia-persistenced and Fabric Manager come and go with these daemons.
        return target.name != "socket" or self._exists(mount.host_path)

    def _why_stale(self, common: ContainerEdits, devices: Sequence[Device]) -> str | None:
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
        missing = (path for path in dict.fromkeys(needed) if not self._exists(path))
        return next((f"{path} does not exist" for path in missing), None)

    def _remedy(self, path: Path) -> str:
        on_host = "/" / path.relative_to(self.root) if path.is_relative_to(self.root) else path
        return f"Write it again with {_GENERATE.format(on_host)}."

    def _exists(self, path: str) -> bool:
        try:
            self._on_host(path).stat()
        except PermissionError:  # The runtime may see what this user cannot.
            return True
        except OSError:
            return False
        return True

    def _on_host(self, path: str) -> Path:
        """Follow links within `root`, where the kernel would follow an absolute one out of it."""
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
