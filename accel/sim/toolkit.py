"""Stand-ins for NVIDIA's driver files, and for the CDI specification that its toolkit writes.

The shape is that of `nvidia-ctk cdi generate`. The files hold no code of NVIDIA's.
"""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import yaml

VERSION = "570.86.15"
LIBRARIES = "/usr/lib/x86_64-linux-gnu"
CONTROL_NODES = ("nvidia-modeset", "nvidia-uvm", "nvidia-uvm-tools", "nvidiactl")
# It only records its arguments, in a file beside itself.
HOOK = '#!/bin/sh\necho "$@" >>"$0.log"\n'


def install(
    directory: Path, cards: Mapping[str, Sequence[str]] | None = None, *, version: str = VERSION
) -> Path:
    """Write the files and `nvidia.yaml` in the directory, and return the path of the latter.

    `cards` has each GPU's own device nodes, by its UUID.
    """
    directory = directory.absolute()
    directory.mkdir(parents=True, exist_ok=True)
    program = directory / "nvidia-cdi-hook"
    program.write_text(HOOK)
    program.chmod(0o755)

    def hook(*arguments: str) -> dict[str, Any]:
        return {
            "hookName": "createContainer",
            "path": str(program),
            "args": [program.name, *arguments],
            "env": ["NVIDIA_CTK_DEBUG=false"],
        }

    def mount(target: str) -> dict[str, Any]:
        """Write a stand-in file, and return its CDI mount."""
        source = directory / Path(target).name
        source.write_text(f"stand-in for {source.name}\n")
        options = ["ro", "nosuid", "nodev", "rbind", "rprivate"]
        return {"hostPath": str(source), "containerPath": target, "options": options}

    def edits(paths: Sequence[str]) -> dict[str, Any]:
        """Return the CDI containerEdits for these device nodes."""
        found: dict[str, Any] = {"deviceNodes": [{"path": path} for path in paths]}
        if drm := [Path(path).name for path in paths if path.startswith("/dev/dri/")]:
            links = (f"--link=../{name}::/dev/dri/by-path/stand-in-{name}" for name in drm)
            found["hooks"] = [hook("create-symlinks", *links)]
        return found

    cards = cards or {"GPU-00000000-0000-0000-0000-000000000000": ["/dev/nvidia0"]}
    nodes = {str(index): paths for index, paths in enumerate(cards.values())}
    nodes |= {**cards, "all": [path for paths in cards.values() for path in paths]}
    common = {
        "env": [f"NVIDIA_CTK_LIBCUDA_DIR={LIBRARIES}", "NVIDIA_VISIBLE_DEVICES=void"],
        "deviceNodes": [{"path": f"/dev/{name}"} for name in CONTROL_NODES],
        "hooks": [
            hook("create-symlinks", "--link", f"libcuda.so.1::{LIBRARIES}/libcuda.so"),
            hook("update-ldcache", "--folder", LIBRARIES),
        ],
        "mounts": [
            mount("/usr/bin/nvidia-smi"),
            mount(f"{LIBRARIES}/libcuda.so.{version}"),
            mount(f"{LIBRARIES}/libnvidia-ml.so.{version}"),
        ],
    }
    whole = {
        "cdiVersion": "0.5.0",
        "kind": "nvidia.com/gpu",
        "devices": [{"name": name, "containerEdits": edits(nodes[name])} for name in nodes],
        "containerEdits": common,
    }
    path = directory / "nvidia.yaml"
    path.write_text(yaml.safe_dump(whole, sort_keys=False, explicit_start=True))
    return path
