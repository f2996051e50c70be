"""Splits the hard rules of a request into scopes: the partition and the sets that it must be in.

A plan obeys the rules only if it lies in one of the scopes, so the planner searches each.
"""

import itertools
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from accel.model.profiles import GPU_CLASSES, Affinity
from accel.model.scheduling.locality import affinity, partitions
from accel.model.scheduling.state import DeployableState, PlacedUnit
from accel.model.topology import Partition, Partitioning

PLACES = {
    Affinity.NVLINK: "on one NVLink island",
    Affinity.SWITCH: "on one PCIe switch",
    Affinity.NUMA: "on one NUMA node",
}
ON_PARTITION = "on one NVLink partition"
NOUNS = {"VGPU": "vGPU", "CUSTOM_MIG": "MIG slice"}


@dataclass(frozen=True)
class Scope:
    partition: Partition | None
    """The plan's partitioned units are on all its members, and on no other device."""
    names: Mapping[Affinity | None, frozenset[str]]
    """The deployables that the groups with each affinity, or with none, may use."""

    def allowed_partitioning(self, state: DeployableState) -> frozenset[Partitioning]:
        """Return which of the deployable's offers may be used, by their `partitioning`."""
        if self.partition is None:
            return frozenset([Partitioning.NONE, Partitioning.FOR_LINKS])
        if state.location.address in self.partition.members:
            return frozenset([Partitioning.FOR_LINKS, Partitioning.REQUIRED])
        return frozenset([Partitioning.NONE])

    def restrict(self, state: DeployableState) -> DeployableState:
        """Return the state with only the offers that may be used."""
        spec, allowed = state.deployable, self.allowed_partitioning(state)
        offers = tuple(each for each in spec.offers if each.partitioning in allowed)
        if len(offers) == len(spec.offers):
            return state
        return replace(state, deployable=replace(spec, offers=offers))


def list_scopes(
    states: Mapping[str, DeployableState],
    affinities: Sequence[Affinity | None],
    held: Sequence[PlacedUnit],
    *,
    one_node: bool,
) -> Iterator[Scope]:
    """Yield the scopes for groups with these affinities, which may all have to be on one node."""
    devices = {name: (state.numa_node, state.location) for name, state in states.items()}
    nodes = affinity.domains(devices, Affinity.NUMA) if one_node else [frozenset(states)]
    used = [each for each in Affinity if each in affinities]
    domains = [affinity.domains(devices, each) for each in used]
    known = dict.fromkeys(each for state in states.values() for each in state.location.partitions)
    if any(map(partitions.is_partitioned, held)):
        known = {}
    possible = [each for each in known if len(each.members) <= len(affinities)]
    for partition, node in itertools.product([None, *possible], nodes):
        for chosen in itertools.product(*([d & node for d in own if d & node] for own in domains)):
            yield Scope(partition, {None: node, **dict(zip(used, chosen, strict=True))})


def describe_lack(example: Sequence[PlacedUnit], held: Sequence[PlacedUnit]) -> str:
    """Return the `NoFit.reason` of a host that has room, such as `example`, but in no scope."""
    linked = [each for each in example if each.request.affinity is Affinity.NVLINK]
    required = any(partitions.partitioning_of(each) is Partitioning.REQUIRED for each in example)
    members = [each for each in example if partitions.is_partitioned(each)]
    if not required and not any(map(partitions.is_partitioned, linked)):
        members = []
    if members and any(map(partitions.is_partitioned, held)):
        return (
            "can add to the instance's partition: "
            "release what it has, and bind all its GPUs with one profile"
        )
    known = [partition for each in members for partition in each.state.location.partitions]
    size = len({each.state.location.address for each in members})
    if known and all(len(each.members) != size for each in known):
        sizes = partitions.describe_sizes(known)
        # Outside shared mode, the only partition is the whole board.
        or_shared = "" if required else ", or put the host's Fabric Manager in shared mode"
        return f"has {_count(members)} {ON_PARTITION}: ask for {sizes}{or_shared}"
    lacks = [f"{_count(members)} {ON_PARTITION}"] if members else []
    for each, where in PLACES.items():
        units = [unit for unit in example if unit.request.affinity is each]
        if units and not (members and each is Affinity.NVLINK and len(units) <= len(members)):
            lacks.append(f"{_count(units)} {where}")
    return f"has {', and '.join(lacks)}"


def _count(units: Sequence[PlacedUnit]) -> str:
    """Return words such as "2 free GPUs and 1 free device"."""
    classes = (each.request.resource_class for each in units)
    nouns = Counter(NOUNS.get(c, "GPU" if c in GPU_CLASSES else "device") for c in classes)
    requests = (each.request for each in units)
    is_narrowed = any(r.models or r.min_memory_mb or r.required or r.forbidden for r in requests)
    free = "free matching" if is_narrowed else "free"
    return " and ".join(f"{n} {free} {noun}{'s' * (n > 1)}" for noun, n in nouns.items())
