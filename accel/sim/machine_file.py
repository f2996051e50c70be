"""Reads and validates a user's JSON description of a simulated machine."""

import hashlib
import json
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import fields, is_dataclass
from pathlib import Path
from typing import Any

from pydantic import ConfigDict, TypeAdapter

from accel import jsonfile
from accel.drivers.host_access import pci
from accel.errors import Invalid
from accel.sim.cards.nvidia import NvidiaGpu
from accel.sim.cards.nvidia_models import TYPES
from accel.sim.machine import Machine
from accel.sim.pci_bus import Card, Function

LIMIT_MB = 1
MAX_CARDS = 64
MAX_VFS = 248
"""A card's VFs have to fit on its bus."""
MAX_CPUS = 4096
MAX_DEPTH = 12
MAX_NVLINKS = 36

ADDRESS = re.compile(r"(?:[0-9a-f]{4,8}:)?[0-9a-f]{2}:[01][0-9a-f]\.[0-7]", re.IGNORECASE)
ROOT = re.compile(r"pci[0-9a-f]{4,8}:[0-9a-f]{2}")
ID_DIGITS = {"vendor": 4, "product": 4, "vf_product": 4, "kind": 6}


def read(path: Path) -> tuple[Machine, str]:
    """Return the machine, and a digest of the description that ignores its formatting."""
    try:
        data = jsonfile.read(path, LIMIT_MB)
        if not isinstance(data, dict):
            raise ValueError('it must be a JSON object, such as {"nvidia": [...]}')
        text = json.dumps(_normalize(data), sort_keys=True)
        # pydantic takes no config for a bare dataclass, but passes a union's down to it.
        adapter: TypeAdapter[Any] = TypeAdapter(Machine | None, config=ConfigDict(extra="forbid"))
        machine: Machine = adapter.validate_json(text, strict=True)
        _validate(machine)
    except ValueError as error:
        why = jsonfile.describe_error(error).rstrip(".")
        raise Invalid(f"The machine file {path} is refused: {why}.") from error
    return machine, hashlib.sha256(text.encode()).hexdigest()


def _normalize(data: Any, key: str = "", depth: int = 0) -> Any:
    """Respell addresses and ids as the kernel does; nvidia-smi and lspci differ from it."""
    if depth > MAX_DEPTH:
        raise ValueError("it is nested too deeply")
    if isinstance(data, dict):
        return {_normalize(name): _normalize(each, name, depth + 1) for name, each in data.items()}
    if isinstance(data, list):
        return [_normalize(each, key, depth + 1) for each in data]
    if not isinstance(data, str):
        return data
    data = data.strip()
    if key == "address" or ADDRESS.fullmatch(data):
        return pci.normalize_address(data)
    return data.lower().removeprefix("0x") if key in ID_DIGITS else data


def _validate(machine: Machine) -> None:
    """Raise ValueError if the machine exceeds a limit or contradicts itself."""
    system, cards = machine.system, machine.cards()
    counts = (system.numa_nodes, system.cores_per_node, system.threads)
    if min(counts) < 1 or counts[0] * counts[1] * counts[2] > MAX_CPUS:
        raise ValueError(f"system: it must have 1 to {MAX_CPUS} CPUs")
    if len(cards) > MAX_CARDS:
        raise ValueError(f"it has {len(cards)} cards, and the limit is {MAX_CARDS}")
    for card in cards:
        if why := _card_error(card, system.numa_nodes):
            raise ValueError(f"card {card.address}: {why}")
    for gpu in machine.nvidia:
        if why := _nvlink_error(gpu, machine.nvidia):
            raise ValueError(f"card {gpu.address}: {why}")
    addresses = Counter(each.address for card in cards for each in _functions(card))
    for address, count in addresses.items():
        if count > 1:
            raise ValueError(f"{count} functions have the address {address}")
    try:
        machine.settle()
        machine.tree()
    except Exception as error:  # The cards' models do not validate their own state.
        raise ValueError(f"its values contradict each other ({error!r})") from error


def _card_error(card: Card, numa_nodes: int) -> str | None:
    """Return what is wrong with the card's description, or None."""
    for name, digits in ID_DIGITS.items():
        value = getattr(card, name, None)
        if value is not None and not re.fullmatch(f"[0-9a-f]{{{digits}}}", value):
            return f"{name} must be {digits} hexadecimal digits, not {value!r}"
    if not -1 <= card.numa_node < numa_nodes:
        return f"numa_node is {card.numa_node}, but system.numa_nodes is {numa_nodes}"
    if not (0 <= getattr(card, "total_vfs", 0) <= MAX_VFS and len(card.vfs) <= MAX_VFS):
        return f"it may have 0 to {MAX_VFS} VFs"
    root, *bridges = card.pci_path or ("",)
    if not ROOT.fullmatch(root) or not all(map(ADDRESS.fullmatch, bridges)):
        return "pci_path must be a root complex such as pci0000:00, and then bridges' addresses"
    if card.address in bridges:
        return "pci_path must not include the card itself"
    if isinstance(card, NvidiaGpu):
        # The default types are those of the default card, an A2.
        if card.interface and card.model and card.types == TYPES:
            return f"model {card.model} has no vGPU types; give `types`, or leave out `interface`"
        if card.mig and not card.profiles:
            return "it has no MIG profiles; choose a model that has them, or leave out `mig`"
    return None


def _nvlink_error(gpu: NvidiaGpu, gpus: list[NvidiaGpu]) -> str | None:
    """Return what is wrong with the GPU's links or its module id, or None."""
    others = {each.address: each for each in gpus if each is not gpu}
    for address, count in gpu.nvlinks.items():
        if address not in others:
            return f"nvlinks names {address!r}, which is no other card in `nvidia`"
        if others[address].nvlinks.get(gpu.address, count) != count:
            return f"it and {address} disagree on the number of nvlinks between them"
    counts = [gpu.nvswitch_links, *gpu.nvlinks.values()]
    if min(counts) < 0 or sum(counts) > MAX_NVLINKS:
        return f"it may have 0 to {MAX_NVLINKS} links in nvlinks and nvswitch_links"
    if gpu.module_id is not None and gpu.module_id < 1:
        return "module_id must be 1 or more"
    return None


def _functions(value: object) -> Iterator[Function]:
    """Yield a card and the PCI functions in its fields, such as VFs and audio."""
    if isinstance(value, Function):
        yield value
    if is_dataclass(value):
        value = [getattr(value, each.name) for each in fields(value)]
    if isinstance(value, list):
        for each in value:
            yield from _functions(each)
