"""The room that deployables have left, as a graph that hides their offers and positions.

A node stands for all that can still be added to a deployable. An edge adds one unit. Deployables
that can take just the same units share a node, however they came to that, so the graph is small.
"""

from collections.abc import Iterable, Mapping

from accel.model.scheduling.packing import Layouts
from accel.model.scheduling.search_budget import StepBudget

Node = int
"""An edge always leads to a lower number."""
Room = tuple[Node, ...]
"""The nodes at any of which a deployable may be, such as one for each mode of an idle card."""
Units = tuple[int, ...]
"""The label of each unit of a group, in ascending order."""


class RoomGraph:
    """The graph for one search, to which each mode of each deployable is added."""

    def __init__(self, budget: StepBudget) -> None:
        self._budget = budget
        self._edges: list[Mapping[int, Room]] = []
        self._nodes: dict[object, Node] = {}
        self._after: dict[tuple[Node, Units], Room] = {}
        self._modes: dict[Node, str] = {}

    def add(self, layouts: Layouts, types: Mapping[int, int]) -> Node:
        """Add one mode of a deployable, and return the node of the room that it has now.

        `types` maps each label of a unit to the type that the deployable's packer gives it.
        """
        served = {label: layouts.serving[t] for label, t in types.items() if t in layouts.serving}
        self._budget.spend(len(layouts.counts) * (8 * len(layouts.increments) + 10))
        nodes: dict[int, Node] = {}
        seen: dict[tuple[Node | None, ...], Node] = {}
        for counts in sorted(layouts.counts, reverse=True):
            fuller = tuple([nodes.get(counts + each) for each in layouts.increments])
            if fuller not in seen:
                self._budget.spend(20 * len(served))
                ways = ((label, [fuller[n] for n in sizes]) for label, sizes in served.items())
                seen[fuller] = self._intern_node({label: _to_room(found) for label, found in ways})
            nodes[counts] = seen[fuller]
        self._modes.setdefault(nodes[0], layouts.mode)
        return nodes[0]

    def mode(self, room: Room, node: Node) -> str | None:
        """Return the mode that a deployable takes by starting from a node, if it has a choice."""
        return self._modes.get(node) if len(room) > 1 else None

    def after(self, room: Room, units: Units) -> Room:
        """Return the room that is left once the units are added. It is empty if they do not fit."""
        if len(room) == 1:
            return self._follow(room[0], units)
        return _to_room(each for node in room for each in self._follow(node, units))

    def _follow(self, node: Node, units: Units) -> Room:
        """Return the room after adding the units at one node. Results are cached."""
        if len(units) == 1:
            return self._edges[node].get(units[0], ())
        if (found := self._after.get((node, units))) is None:
            half = len(units) // 2
            middle = self._follow(node, units[:half])
            self._budget.spend(20 + 15 * len(middle))
            found = self._after[node, units] = self.after(middle, units[half:])
        return found

    def _intern_node(self, edges: Mapping[int, Room]) -> Node:
        """Return the node that has exactly these edges, and create it if there is none."""
        edges = {label: room for label, room in edges.items() if room}
        node = self._nodes.setdefault(frozenset(edges.items()), len(self._edges))
        if node == len(self._edges):
            self._edges.append(edges)
        return node


def _to_room(nodes: Iterable[Node | None]) -> Room:
    return tuple(sorted({node for node in nodes if node is not None}))
