"""Chooses the devices that the device plugin would like the kubelet to give a container."""

from collections import Counter, defaultdict
from collections.abc import Collection, Mapping, Sequence

from accel.kube.inventory import DeviceGroup, group_name_of
from accel.kube.kubelet.proto import device_plugin_pb2 as pb


def choose_preferred(
    choice: pb.ContainerChoice,
    groups: Sequence[DeviceGroup],
    numa: Mapping[str, int | None],
    dirty: Collection[str],
) -> list[str]:
    """Return the devices that a container should best get, of those that the kubelet offers.

    It prefers one partition or island, then one NUMA node, then one card, then units that are not
    `dirty` and so need no cleaning, then the fullest card.
    """
    chosen = list(choice.required)
    left = _best_linked_set(choice, groups) - set(chosen)
    while left and len(chosen) < choice.size:
        needed = choice.size - len(chosen)
        chosen_nodes, chosen_cards = set(map(numa.get, chosen)), set(map(group_name_of, chosen))
        left_on_node, left_on_card = Counter(map(numa.get, left)), Counter(map(group_name_of, left))
        costs = {}
        for name in left:
            node, card = numa.get(name), group_name_of(name)
            costs[name] = (
                node not in chosen_nodes,
                left_on_node[node] < needed,
                card not in chosen_cards,
                left_on_card[card] < needed,
                name in dirty,
                left_on_card[card],
                name,
            )
        best = min(left, key=costs.__getitem__)
        chosen.append(best)
        left.remove(best)
    return chosen


def _best_linked_set(choice: pb.ContainerChoice, groups: Sequence[DeviceGroup]) -> set[str]:
    """Return a free partition of the size asked for, or an island with room, or else all."""
    by_name = {group.name: group for group in groups}
    required, available = set(choice.required), {*choice.required, *choice.available}
    islands, partitions = defaultdict(set), defaultdict(set)
    for name in sorted(available):
        if group := by_name.get(group_name_of(name)):
            for island in group.islands.items():
                islands[island].add(name)
            for members in group.deployable.partitions.values() if group.is_partitioned else ():
                partitions[tuple(members)].add(name)
    free = [names for members, names in partitions.items() if len(names) == len(members)]
    if fitting := [names for names in free if len(names) == choice.size and required <= names]:
        # The one that breaks up the fewest others.
        return min(fitting, key=lambda names: sum(not names.isdisjoint(each) for each in free))
    roomy = (names for names in islands.values() if len(names) >= choice.size and required <= names)
    return min(roomy, key=len, default=available) if choice.size > 1 else available
