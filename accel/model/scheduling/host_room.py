"""Counts the free units that a host has together: in all, and within each `Scope`.

The host index stores the result. A count may be too high, as the planner has the last word, but it
is never too low.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from accel.model.hardware import Offer, Place
from accel.model.profiles import ANY_GPU, Affinity
from accel.model.scheduling import fit, ranking
from accel.model.scheduling.locality import affinity
from accel.model.scheduling.ranking import MAX_COUNTED_FREE, MAX_COUNTED_IDLE, Disruption
from accel.model.scheduling.state import DeployableState
from accel.model.topology import Location, Partitioning

LEVELS = MAX_COUNTED_FREE + MAX_COUNTED_IDLE + 1
"""A card in use has its free units as its level. An idle card has MAX_COUNTED_FREE, and one more
for each idle card of its kind on the host."""
ROOT_PORT_DEPTH = 2
"""Devices that share a switch share this much of their `pci_path`."""


class Scope(NamedTuple):
    """Which of a host's free units are counted together with those of one offer class."""

    affinity: Affinity | None = None
    partition_size: int = 0
    """If set, only those of one partition with so many devices."""
    beside: str = ""
    """If set, only as many as there are free units of this other kind, such as NICs, with them."""
    mixed: bool = False
    """Those of larger offers count too. So units of several classes are found by the smallest."""


WHOLE_HOST = Scope()


class OfferRoom(NamedTuple):
    """The free units of one offer of a card."""

    offer_hash: int
    kind: str
    size: tuple[int, int]
    """Its memory, and then the negative of its number of units."""
    partitioned: bool
    disruption: Disruption
    free: int
    mixed: int
    """At most this many fit of it and the card's larger offers together."""


class CardRoom(NamedTuple):
    """The free units of one deployable. It does not depend on the device or the host."""

    offers: tuple[OfferRoom, ...]
    idle_kinds: tuple[str, ...]
    """The kinds among whose idle cards it counts."""


class Card(NamedTuple):
    room: CardRoom
    numa_node: int | None
    location: Location


class HostRoom(NamedTuple):
    """The free units of one offer class on a host, within one scope."""

    offer_hash: int
    scope: Scope
    numa_node: int | None
    disruption: Disruption
    level: int
    free: int
    """The most that one card has."""
    room: int
    """The most that the scope has."""


def card_room(state: DeployableState, offer_hashes: Mapping[str, int]) -> CardRoom | None:
    """Return a deployable's free units, or None if it has none of any `ranking.card_kind`."""
    spec, taken = state.deployable, [each.place for each in state.occupants()]
    free = [
        ((offer.memory_mb or 0, -fit.total_units(spec, offer)), offer, kind, units)
        for offer in spec.offers
        if (kind := ranking.card_kind(offer)) and (units := fit.free_units(spec, state.held, offer))
    ]
    free.sort(key=lambda each: each[0], reverse=True)
    by_mode: dict[tuple[str, str], _SharedRoom] = {}
    mixed: dict[tuple[str, tuple[int, int]], int] = {}
    for size, offer, kind, units in free:
        shared = by_mode.setdefault((kind, offer.mode), _SharedRoom(spec.counters, taken))
        mixed[kind, size] = max(shared.add(offer, units), mixed.get((kind, size), 0))
    offers = tuple(
        OfferRoom(
            offer_hashes[offer.name],
            kind,
            size,
            offer.partitioning is not Partitioning.NONE,
            ranking.disruption_of(state, offer, None),
            units,
            mixed[kind, size],
        )
        for size, offer, kind, units in free
    )
    idle = ranking.count_idle_cards([replace(state, closed=spec.closed)])
    return CardRoom(offers, tuple(sorted(idle))) if offers else None


class _SharedRoom:
    """Bounds the units that fit on one card of a growing set of offers of one mode."""

    def __init__(self, counters: Mapping[str, int], taken: Sequence[Place]) -> None:
        self._counters, self._taken = counters, taken
        self._least_draws: Mapping[str, int] | None = None
        self._first_cells: set[object] = set()
        self._total = self._without_position = 0

    def add(self, offer: Offer, free: int) -> int:
        """Add an offer with so many free units, and return the bound for all that were added."""
        self._total += free
        if not offer.positions:
            self._without_position += free
        # No two units have the same first cell.
        used = fit.occupied_cells(self._taken)
        cells = (position.cells or (position.name,) for position in offer.positions)
        self._first_cells.update(each[0] for each in cells if used.isdisjoint(each))
        limits = [self._total, len(self._first_cells) + self._without_position]
        # Only a counter that all the offers draw on limits them all.
        known = offer.draws if self._least_draws is None else self._least_draws
        self._least_draws = {c: min(n, known[c]) for c, n in offer.draws.items() if c in known}
        for counter, draw in self._least_draws.items():
            drawn = sum(place.draws.get(counter, 0) for place in self._taken)
            limits.append((self._counters.get(counter, 0) - drawn) // draw)
        return min(limits)


def host_rooms(cards: Sequence[Card]) -> list[HostRoom]:
    """Return the room on one host's cards, for each offer class and each scope that has some."""
    idle = Counter(kind for card in cards for kind in card.room.idle_kinds)
    classes = {offer.offer_hash: offer for card in cards for offer in card.room.offers}
    sets = [
        (scope, node, members, _units_by_kind([cards[n] for n in members]))
        for scope, node, members in _card_sets(cards)
    ]
    return [
        room
        for offer in classes.values()
        for room in _class_rooms(offer, cards, min(idle[offer.kind], MAX_COUNTED_IDLE), sets)
    ]


def _class_rooms(
    offer: OfferRoom,
    cards: Sequence[Card],
    idle_cards: int,
    sets: Sequence[tuple[Scope, int | None, Sequence[int], Mapping[str, int]]],
) -> Iterator[HostRoom]:
    """Yield the room for one offer's class: at each level on the host, and in each other scope."""
    own, mixed = [0] * len(cards), [0] * len(cards)
    orders: dict[int, tuple[Disruption, int]] = {}
    for n, card in enumerate(cards):
        for each in card.room.offers:
            if each.kind == offer.kind and each.size >= offer.size:
                mixed[n] = max(mixed[n], each.mixed)
            if each.offer_hash == offer.offer_hash:
                own[n] = each.free
                idle_level = MAX_COUNTED_FREE + idle_cards if card.room.idle_kinds else 0
                orders[n] = each.disruption, idle_level or min(each.free, MAX_COUNTED_FREE)

    most_free: Counter[tuple[int | None, Disruption, int]] = Counter()
    for n, order in orders.items():
        where = (cards[n].numa_node, *order)
        most_free[where] = max(most_free[where], own[n])
    for where, free in most_free.items():
        yield HostRoom(offer.offer_hash, WHOLE_HOST, *where, free, sum(own))

    # For each scope: the room in this class alone, and that with the larger offers.
    rooms: dict[tuple[Scope, int | None], tuple[int, int]] = {}
    for scope, node, members, units in sets:
        if scope.partition_size and not offer.partitioned:
            continue
        if not (alone := sum(own[n] for n in members)):
            continue
        together = sum(mixed[n] for n in members)
        limits = {"": together} if together >= _least_useful_room(scope) else {}
        if offer.kind == ANY_GPU and can_be_beside(scope):
            limits |= {kind: count for kind, count in units.items() if kind != ANY_GPU}
        for kind, limit in limits.items():
            key = scope._replace(beside=kind), node
            best = rooms.get(key, (0, 0))
            rooms[key] = max(best[0], min(alone, limit)), max(best[1], min(together, limit))
    order, free = min(orders.values()), max(own)
    for (scope, node), (alone, together) in rooms.items():
        if scope != WHOLE_HOST:
            yield HostRoom(offer.offer_hash, scope, node, *order, free, alone)
        if together > alone:
            yield HostRoom(
                offer.offer_hash, scope._replace(mixed=True), node, *order, free, together
            )


def can_be_beside(scope: Scope) -> bool:
    """Return whether GPUs are counted beside other kinds in this scope."""
    return scope.affinity is not Affinity.NVLINK and not scope.partition_size


def narrowest_scope(scope: Scope, units: int) -> Scope:
    """Return the scope under which so many units are counted: one alone shares any switch."""
    return scope if scope.beside or units >= _least_useful_room(scope) else WHOLE_HOST


def _least_useful_room(scope: Scope) -> int:
    if scope.affinity in (Affinity.NUMA, Affinity.SWITCH):
        return 2
    return scope.partition_size or 1


def _units_by_kind(cards: Sequence[Card]) -> Counter[str]:
    """Return how many units of each kind the cards have free, at most."""
    units: Counter[str] = Counter()
    for card in cards:
        most: Counter[str] = Counter()
        for offer in card.room.offers:
            most[offer.kind] = max(most[offer.kind], offer.mixed)
        units.update(most)
    return units


def _card_sets(cards: Sequence[Card]) -> Iterator[tuple[Scope, int | None, Sequence[int]]]:
    """Yield each largest set of cards that is within one scope, with its NUMA node if it is one."""
    yield WHOLE_HOST, None, range(len(cards))
    for node in dict.fromkeys(card.numa_node for card in cards):
        on_node = [n for n, card in enumerate(cards) if card.numa_node in (node, None)]
        yield Scope(Affinity.NUMA), node, on_node

    # Only cards with room are known here, and it takes all to tell a switch from a root port.
    by_address, by_port = defaultdict(list), defaultdict(list)
    for n, card in enumerate(cards):
        address, path = card.location.address, card.location.pci_path
        by_address[address].append(n)
        by_port[path[:ROOT_PORT_DEPTH] if len(path) >= ROOT_PORT_DEPTH else (address,)].append(n)
    for members in by_port.values():
        yield Scope(Affinity.SWITCH), None, members

    devices = {n: (card.numa_node, card.location) for n, card in enumerate(cards)}
    for island in affinity.domains(devices, Affinity.NVLINK):
        yield Scope(Affinity.NVLINK), None, sorted(island)
    for addresses in dict.fromkeys(p.members for card in cards for p in card.location.partitions):
        if all(address in by_address for address in addresses):
            members = [n for address in addresses for n in by_address[address]]
            yield Scope(partition_size=len(addresses)), None, members
