"""Turns a request for units into the sort keys of the index rows that could serve it."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import sqlalchemy as sa

from accel import codec
from accel.db.tables import offer_classes
from accel.ledger import capacity_index, host_index
from accel.ledger.capacity_index import IDLE_LEVEL
from accel.ledger.transaction import Transaction
from accel.model.devices import fpga_wiping
from accel.model.hardware import Deployable, Image, Offer
from accel.model.profiles import Affinity, Request
from accel.model.scheduling import fit, host_room, matching, ranking
from accel.model.scheduling.host_room import WHOLE_HOST, Scope
from accel.model.scheduling.ranking import MAX_COUNTED_FREE, MAX_COUNTED_IDLE, Disruption
from accel.model.topology import Partitioning

_CLASSES = sa.select(*offer_classes.c["offer_hash", "offer", "max_units", "content_varies"]).where(
    offer_classes.c.resource_class.in_(sa.bindparam("classes")),
    offer_classes.c.traits.like(sa.bindparam("trait")) | offer_classes.c.content_varies,
)


@dataclass(frozen=True)
class OfferClass:
    """All the offers in the fleet that match the same requests."""

    offer_hash: int
    offer: Offer
    max_units: int
    """No deployable has more units of it."""
    content_varies: bool
    """A loaded bitstream may give it further traits."""


@dataclass(frozen=True)
class IndexRange:
    """The index rows with one offer hash and any of these disruptions."""

    offer_hash: int
    max_units: int
    disruptions: Sequence[Disruption] = tuple(Disruption)
    programs: bool = False
    """A claim on these rows would load a bitstream."""
    choice_cost: float = 0
    kind: str | None = None
    """Its `ranking.card_kind`, if the host index has it too."""
    needs_partition: bool = False
    """Each unit is a device, and the request's devices must be exactly one partition."""


@dataclass(frozen=True)
class CapacityQuery:
    """What the index must show for the units of one request."""

    request: Request
    ranges: Sequence[IndexRange]
    """The rows that could serve it."""
    amount: int
    """The units that one deployable must have free."""
    total: int
    """The units that the host must have free."""
    scope: Scope = WHOLE_HOST
    """Within what it must have them."""
    has_all_gpus: bool = False
    """No other request of the bind is for a GPU, so a partition must have `total` devices."""
    choice_cost: float | None = None
    """If set, one of the units must be of a range with this cost."""

    @property
    def kind(self) -> str | None:
        """The `ranking.card_kind` of its units, if the host index has all its ranges."""
        kinds = {each.kind for each in self.ranges}
        return kinds.pop() if len(kinds) == 1 else None

    def choice_costs(self) -> list[float]:
        """Return the costs of the models and sizes that could serve it, the best first."""
        return sorted({each.choice_cost for each in self.ranges})

    def without_programming(self) -> "CapacityQuery":
        """Return the query narrowed to the rows on which no bitstream would be loaded."""
        return replace(self, ranges=[each for each in self.ranges if not each.programs])

    def reads_hosts(self, spread: bool) -> bool:
        """Return whether its hosts are listed from the host index, and not from deployables' rows.

        When spreading, the idle cards of a host do not order it, so one card's row may be enough.
        """
        return bool(self.kind) and (not spread or self.total > self.amount or self.is_scoped())

    def is_scoped(self) -> bool:
        """Return whether it takes more than a count of the host's free units to check it."""
        return bool(self.kind) and any(self._scope_of(each) != WHOLE_HOST for each in self.ranges)

    def scope_hashes(self) -> list[int]:
        """Return the offer hashes of its rows in the host index."""
        return [host_index.scope_hash(each.offer_hash, scope) for each, scope in self._scopes()]

    def sort_key_costs(self, spread: bool) -> dict[int, float]:
        """Return the sort keys that have room, cheapest first, each with its least cost."""
        if not self.reads_hosts(spread):
            return dict(sorted(self._deployable_keys(spread), key=lambda item: item[::-1]))
        # Of keys that cost the same, spreading takes those of the hosts with more idle cards.
        sign = -1 if spread else 1
        return dict(sorted(self._host_keys(spread), key=lambda item: (item[1], sign * item[0])))

    def _wanted_ranges(self) -> Iterator[IndexRange]:
        for each in self.ranges:
            if each.max_units >= self.amount and self.choice_cost in (None, each.choice_cost):
                yield each

    def _scope_of(self, index_range: IndexRange) -> Scope:
        if index_range.needs_partition and self.has_all_gpus:
            return Scope(partition_size=self.total)
        return host_room.narrowest_scope(self.scope, self.total)

    def _scopes(self) -> Iterator[tuple[IndexRange, Scope]]:
        """Yield each range with the scopes under which the host index may show its room."""
        for each in self._wanted_ranges():
            scope = self._scope_of(each)
            yield each, scope
            if len(self.ranges) > 1 and self.total > self.amount:
                yield each, scope._replace(mixed=True)

    def _deployable_keys(self, spread: bool) -> Iterator[tuple[int, float]]:
        lowest = min(self.amount, MAX_COUNTED_FREE)
        for each in self._wanted_ranges():
            for level in (*range(lowest, min(each.max_units, MAX_COUNTED_FREE) + 1), IDLE_LEVEL):
                fullness = ranking.fullness_cost(None if level == IDLE_LEVEL else level, spread)
                for disruption in each.disruptions:
                    cost = ranking.disruption_cost(disruption, loads_image=each.programs)
                    key = capacity_index.sort_key(disruption, level, each.offer_hash)
                    yield key, each.choice_cost + cost + fullness

    def _host_keys(self, spread: bool) -> Iterator[tuple[int, float]]:
        has_choice = len(self.choice_costs()) > 1
        for each, scope in self._scopes():
            # A row of any other scope has the level of the class's best card, however full.
            lowest = min(self.amount, MAX_COUNTED_FREE) if scope == WHOLE_HOST else 1
            levels = {
                free: ranking.fullness_cost(free, spread)
                for free in range(lowest, min(each.max_units, MAX_COUNTED_FREE) + 1)
            }
            for idle in range(1, MAX_COUNTED_IDLE + 1):
                packing = 0 if spread else ranking.packing_cost(each.kind, idle)
                levels[MAX_COUNTED_FREE + idle] = ranking.fullness_cost(None, spread) + packing
            # A host that needs other classes too has some units of a worse choice.
            choice = each.choice_cost + (scope.mixed and has_choice) * ranking.COST_SIZE_STEP / 2
            offer_hash = host_index.scope_hash(each.offer_hash, scope)
            for disruption in each.disruptions:
                cost = choice + ranking.disruption_cost(disruption, loads_image=False)
                for level, fullness in levels.items():
                    yield host_index.sort_key(disruption, level, offer_hash), cost + fullness


def find_classes(tx: Transaction, resource_class: str, trait: str | None) -> list[OfferClass]:
    """Return the offer classes of a resource class that may have the trait. Some may lack it."""
    pattern = f"% {trait} %" if trait else "%"
    values = {"classes": list(matching.classes_serving(resource_class)), "trait": pattern}
    return [
        OfferClass(row.offer_hash, codec.load(Offer, row.offer), row.max_units, row.content_varies)
        for row in tx.execute(_CLASSES, values)
    ]


def matching_classes(
    tx: Transaction, request: Request
) -> Iterator[tuple[OfferClass, Image | None]]:
    """Yield the offer classes that could serve a request, with each bitstream that would do."""
    longest_trait = max(request.required, key=len, default=None)
    for offer_class in find_classes(tx, request.resource_class, longest_trait):
        traits = offer_class.offer.traits
        lacking = [trait for trait in request.required if trait not in traits]
        if lacking and not offer_class.content_varies:
            continue
        offer = replace(offer_class.offer, traits=(*traits, *lacking))
        matches = fit.matching_offers(Deployable(name="", offers=(offer,)), request)
        if not isinstance(matches, fit.Refusal):
            yield from ((offer_class, image) for _, image in matches)


def matching_ranges(
    tx: Transaction, request: Request, amount: int, project: str | None
) -> Iterator[IndexRange]:
    """Yield the ranges of index rows that could serve `amount` units of a project's request."""
    for offer_class, image in matching_classes(tx, request):
        offer = offer_class.offer
        lacking = [trait for trait in request.required if trait not in offer.traits]
        ranges = [
            replace(each, choice_cost=ranking.choice_cost(request, offer))
            for each in _class_ranges(offer_class, request, image, lacking, amount)
        ]
        yield from ranges
        if fpga_wiping.keeps_data(offer):
            for each in ranges:
                reserved = capacity_index.project_hash(each.offer_hash, project)
                yield replace(each, offer_hash=reserved)


def _class_ranges(
    offer_class: OfferClass,
    request: Request,
    image: Image | None,
    content_traits: Sequence[str],
    amount: int,
) -> list[IndexRange]:
    """Return the ranges of one class for a request with this image or these bitstream traits."""
    offer_hash, max_units = offer_class.offer_hash, offer_class.max_units
    if image and offer_class.offer.per_context and image.contexts < amount:
        max_units = 0  # It is too small, but still helps to explain a refusal.

    def already_loaded(content: str) -> IndexRange:
        loaded = capacity_index.content_hash(offer_hash, content)
        return IndexRange(loaded, max_units, [Disruption.NONE])

    if content_traits:
        return [already_loaded(content_traits[0])]
    if image:
        disruptions = [Disruption.MINOR, Disruption.DISPLACING]
        to_program = IndexRange(offer_hash, max_units, disruptions, programs=True)
        return [already_loaded(image.digest), to_program]
    partitioning = offer_class.offer.partitioning
    needs_partition = max_units == 1 and (
        partitioning is Partitioning.REQUIRED
        or (partitioning is Partitioning.FOR_LINKS and request.affinity is Affinity.NVLINK)
    )
    kind = ranking.card_kind(offer_class.offer)
    return [IndexRange(offer_hash, max_units, kind=kind, needs_partition=needs_partition)]
