"""Bitstreams for simulated cards: real GBS containers around a payload that names its function."""

import json
import uuid
from pathlib import Path

from accel import files
from accel.bitstreams import gbs
from accel.sim import xclbins
from accel.sim.cards.intel_fpga import INTERFACE

EXAMPLES = {"gzip": 4, "crypto": 4, "inference": 1}


def function_id(name: str) -> str:
    """Return the UUID that the simulated function with this name has."""
    return str(uuid.uuid5(uuid.UUID(INTERFACE), name))


def build(
    name: str, contexts: int = 1, interface: str = INTERFACE, body: bytes = b"", megahertz: int = 0
) -> bytes:
    """Return a GBS file for a simulated Intel FPGA, with one function of this name."""
    cluster = {"name": name, "total-contexts": contexts, "accelerator-type-uuid": function_id(name)}
    afu = {
        "interface-uuid": interface,
        "magic-no": gbs.MAGIC_NUMBER,
        "accelerator-clusters": [cluster],
    }
    if megahertz:
        afu |= {"clock-frequency-high": megahertz, "clock-frequency-low": megahertz // 2}
    metadata = json.dumps({"version": 1, "afu-image": afu}).encode()
    payload = uuid.UUID(interface).bytes + uuid.UUID(function_id(name)).bytes + body
    return gbs.PREFIX.pack(gbs.GUID, len(metadata)) + metadata + payload


def install_examples(directory: Path) -> None:
    """Write the example GBS files to the directory, unless they are there."""
    for name, contexts in EXAMPLES.items():
        _write_if_absent(directory / f"simulated-{name}.gbs", build(name, contexts))


def install_alveo_example(directory: Path) -> None:
    _write_if_absent(directory / "simulated-vadd.xclbin", xclbins.build("vadd"))


def _write_if_absent(path: Path, data: bytes) -> None:
    if not path.exists():
        with files.atomic_write(path, mode=files.READABLE) as file:
            file.write(data)
