"""Finds a GPU's NVLinks and its place on the baseboard.

The links that are stated are the wiring, which a guest will have. NVML shows only those that are
up, so the rest comes from the card's last description, or else from the kind of baseboard.

An HGX module (V100 SXM3, A100 to B300) that NVML has never seen is taken to be linked to the host's
NVSwitches, and four modules without switches to each other. Other such cards have no links.
"""

import re
from collections import Counter
from contextlib import suppress

from accel.drivers.contract.driver import DriverError
from accel.drivers.contract.host import Host
from accel.drivers.contract.nvml import GpuStatus
from accel.drivers.host_access import pci
from accel.drivers.nvidia.card import DRIVER, VENDOR, NvidiaCard
from accel.model.hardware import Device
from accel.model.topology import NVLINK, Link

MODULE_ID = "module_id"
"""The key in `board_info`."""
SWITCH_CLASS = "0680"
SWITCH_PRODUCTS = re.compile("1ac2|1ae8|1af.|22a[0-7]")
"""The device ids of NVSwitches. nForce NICs have their class too."""
MODULE_LINKS = {
    "1db8": 6,  # V100 SXM3
    "20b0": 12,  # A100 40GB
    "20b2": 12,  # A100 80GB
    "20bd": 8,  # A800 40GB
    "20f3": 8,  # A800 80GB
    "2324": 8,  # H800
    "2329": 18,  # H20
    "232c": 18,  # H20-3e
    "2330": 18,  # H100
    "2335": 18,  # H200
    "2901": 18,  # B200
    "3182": 18,  # B300
}
"""The number of NVLinks of each product that is made only for HGX baseboards, by device id."""
ALWAYS_SWITCHED = ("2901", "3182")
"""Their baseboards all have NVSwitches, which are not on the PCI bus."""
MESH_SIZE = 4
"""The one HGX baseboard without switches has this many GPUs, each linked to all the others."""

PeerCounts = Counter[str | None]
"""The number of links to each GPU by its address, and to the switches under None."""


def find_links(card: NvidiaCard, status: GpuStatus, known: Device | None) -> tuple[Link, ...]:
    """Return the card's links. `known` is its last description."""
    active = _active_links(card)
    is_blind = active is None or bool(status.mig)  # MIG mode takes the links down.
    counts = active or PeerCounts()
    for link in known.links if known else ():
        if link.peer not in counts and _may_be_down(card.host, link.peer, is_blind=is_blind):
            counts[link.peer] = link.count
    if not counts:
        # Only NVML tells a module id, so a card that has one has been on NVIDIA's driver.
        was_asked = not is_blind or bool(module_id(status, known) and not status.mig)
        counts = _baseboard_links(card, was_asked=was_asked)
    return tuple(Link(NVLINK, peer, counts[peer]) for peer in sorted(counts, key=str))


def module_id(status: GpuStatus, known: Device | None) -> str:
    """Return the card's module id for `board_info`, or "" if NVML has never told it."""
    return str(status.module_id or (known.board_info.get(MODULE_ID, "") if known else ""))


def switches(host: Host) -> list[pci.Function]:
    """Return the NVSwitches on the host's PCI bus."""
    functions = (pci.Function(host, address) for address in host.names(pci.DEVICES))
    return [each for each in functions if _is_switch(each)]


def _is_switch(function: pci.Function) -> bool:
    is_bridge = _is_nvidia(function, SWITCH_CLASS)
    return is_bridge and bool(SWITCH_PRODUCTS.fullmatch(function.read_id("device")))


def _is_nvidia(function: pci.Function, pci_class: str) -> bool:
    return function.read_id("vendor") == VENDOR and function.read_id("class").startswith(pci_class)


def _active_links(card: NvidiaCard) -> PeerCounts | None:
    """Return the links to GPUs and switches that NVML shows, or None if it cannot be asked."""
    with suppress(DriverError, OSError):
        counts = PeerCounts()
        for link, count in Counter(card.nvml().nvlinks()).items():
            remote = pci.Function(card.host, link.remote)
            if link.to_switch or (link.remote and _is_switch(remote)):
                counts[None] += count
            elif link.remote not in ("", card.address) and _is_nvidia(remote, pci.DISPLAY_CLASS):
                counts[link.remote] += count
        return counts
    return None


def _may_be_down(host: Host, peer: str | None, *, is_blind: bool) -> bool:
    """Return whether a link that NVML no longer shows is only down, and has not been removed."""
    if peer is None:  # Fabric Manager takes these down, and the baseboard does not change.
        return True
    other = pci.Function(host, peer)
    return _is_nvidia(other, pci.DISPLAY_CLASS) and (is_blind or other.driver() != DRIVER)


def _baseboard_links(card: NvidiaCard, *, was_asked: bool) -> PeerCounts:
    """Return the links that follow from the card's being an HGX module, by what sysfs shows.

    With `was_asked`, NVML has shown none, which only switches that are not set up can explain.
    """
    product = card.pf.read_id("device")
    if not (total := MODULE_LINKS.get(product)):
        return PeerCounts()
    if product in ALWAYS_SWITCHED or switches(card.host):
        return PeerCounts({None: total})
    functions = (pci.Function(card.host, address) for address in card.host.names(pci.DEVICES))
    modules = [
        each.address
        for each in (() if was_asked else functions)
        if _is_nvidia(each, pci.DISPLAY_CLASS)
        and each.read_id("device") == product
        and not each.is_vf()
    ]
    peers = [each for each in modules if each != card.address and len(modules) == MESH_SIZE]
    return PeerCounts({peer: total // len(peers) for peer in peers})
