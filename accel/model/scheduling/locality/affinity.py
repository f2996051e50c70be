"""The hard rule of `accel:affinity`: which devices share links, a PCIe switch or a NUMA node.

It binds only the units of one profile. Nearness to the instance's other bindings is a preference.
Under `nvlink`, `GPU` means whole cards, and a vGPU must have all of its card.
"""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import TypeVar

from accel.model import topology
from accel.model.profiles import Affinity
from accel.model.scheduling.locality import closeness
from accel.model.scheduling.state import DeployableState, PlacedUnit
from accel.model.topology import Location

Name = TypeVar("Name")


def domains(
    devices: Mapping[Name, tuple[int | None, Location]], affinity: Affinity
) -> list[frozenset[Name]]:
    """Return the largest sets of one host's devices that share what the affinity names.

    Each device is given as its NUMA node and its location. One that names no node goes with any.
    Under `nvlink`, the devices that are chosen from a set must also be linked among themselves.
    """
    if affinity is Affinity.NUMA:
        nodes = sorted({node for node, _ in devices.values() if node is not None})
        return [
            frozenset(name for name, (own, _) in devices.items() if own in (node, None))
            for node in nodes
        ] or [frozenset(devices)]

    names_at = defaultdict(list)
    for name, (_, location) in devices.items():
        names_at[location.address].append(name)
    locations = {each.address: each for _, each in devices.values() if each.address}.values()
    if affinity is Affinity.NVLINK:
        shared = [island.members for island in topology.islands(locations)]
        alone = [each.address for each in locations if each.links]
    else:
        shared = _below_switches(locations)
        alone = [each.address for each in locations]  # Units of one device are nearer still.
    covered = {address for addresses in shared for address in addresses}
    shared += [(address,) for address in alone if address not in covered]
    return [
        frozenset(name for each in addresses for name in names_at[each]) for addresses in shared
    ]


def find_broken(
    host: Iterable[DeployableState], new: Sequence[PlacedUnit], held: Sequence[PlacedUnit] = ()
) -> Affinity | None:
    """Return an affinity of the new units that their places do not meet, or None."""
    if not any(each.request.affinity for each in new):
        return None
    devices = {(each.numa_node, each.location): (each.numa_node, each.location) for each in host}
    for affinity in Affinity:
        units = [each for each in new if each.request.affinity is affinity]
        taken = {(each.state.numa_node, each.state.location) for each in units}
        if units and not any(taken <= each for each in domains(devices, affinity)):
            return affinity
        if units and affinity is Affinity.NVLINK and not closeness.links_join(units, new, held):
            return affinity
    return None


def _below_switches(locations: Iterable[Location]) -> list[tuple[str, ...]]:
    """Return the addresses of the devices below each topmost switch."""
    by_first_bridge, found = defaultdict(list), defaultdict(list)
    for each in locations:
        by_first_bridge[each.pci_path[:2]].append(each)
    for first_bridge, below in by_first_bridge.items():
        is_switch = closeness.share_switch(below)
        for each in below:
            # Below a VMD controller there may be several.
            if switch := first_bridge if is_switch else topology.switches(each.pci_path)[:1]:
                found[switch].append(each.address)
    return [tuple(addresses) for addresses in found.values()]
