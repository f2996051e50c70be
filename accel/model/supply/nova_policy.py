"""Decides which type each deployable should offer to Nova: the pure function `plan_types`."""

from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from enum import IntEnum

MIN_HOSTS = 2
"""Each demand should have spare units on this many hosts."""

TypeKey = tuple[str, str]
"""The digest of an offer set, and the name of one of its types."""


@dataclass(frozen=True)
class SupplyOptions:
    """The options of the same names in `[placement]`."""

    spare_units: int = 2
    blank_deployables: int = 4
    drain_time: int = 10
    supply_wait: int = 20
    hold_time: int = 60

    @property
    def waits_out_retype(self) -> bool:
        """Whether Nova's fetch of a profile can wait until a retype has ended."""
        return self.supply_wait > self.drain_time


@dataclass(frozen=True)
class NovaDeployable:
    """A deployable as the policy sees it. Those with one `offer_set` have the same types."""

    id: int
    host: int
    offer_set: str
    types: Mapping[str, int]
    """The total units of each type, the preferred type first."""
    offer: str | None = None
    """None if it is blank, or being retyped as a whole."""
    free: int = 0
    idle: bool = True
    """Its type may be changed."""
    retyping: bool = False
    one_mode: bool = False
    free_part: Mapping[str, int] = field(default_factory=dict)
    """If it is in use: the other types that its free part may become, with their units."""

    @property
    def possible_types(self) -> Mapping[str, int]:
        """The types that it could be changed to, with the units that it would then offer."""
        return self.types if self.idle else self.free_part


@dataclass(frozen=True)
class TypeDemand:
    """The demand for units of certain types, from one group of a profile."""

    offers: Collection[TypeKey]
    """The types that serve it."""
    amount: int = 1
    waiting: int = 0
    """How many requests for it Nova is scheduling."""
    recent: int = 0
    """How many were bound within the length of a retype, so as many may come in the next."""
    host: int | None = None
    """The only host that will do. Nothing is kept spare for such a demand."""

    def requests_served_by(self, deployable: NovaDeployable) -> int:
        """Return how many of this demand's requests fit in what a deployable offers now."""
        suits = (deployable.offer_set, deployable.offer) in self.offers
        on_host = self.host in (None, deployable.host)
        return deployable.free // self.amount if suits and on_host else 0

    def best_type_on(self, deployable: NovaDeployable) -> str | None:
        """Return the first type that a deployable could become to serve this demand, or None."""
        if self.host not in (None, deployable.host):
            return None
        roomy = (name for name, units in deployable.possible_types.items() if units >= self.amount)
        return next((name for name in roomy if (deployable.offer_set, name) in self.offers), None)


@dataclass(frozen=True)
class RetypePlan:
    """The changes of type that the policy has decided on."""

    changes: Mapping[int, str | None]
    """By id: the type for a blank deployable or a free part, or None to withdraw an open one."""
    expected: Sequence[NovaDeployable]
    """The deployables as they will end up. Those that must be withdrawn first are `retyping`."""


class Shortage(IntEnum):
    """How badly a demand lacks units, the worst first."""

    WAITING = 0
    """Requests that Nova is scheduling have no units."""
    NONE_SPARE = 1
    FEW_SPARE = 2
    ONE_HOST = 3
    NONE = 4


def plan_types(
    deployables: Iterable[NovaDeployable], demands: Sequence[TypeDemand], options: SupplyOptions
) -> RetypePlan:
    """Return the changes of type that best meet the demands.

    It meets the worst shortages first, puts the free parts of deployables in use on offer, keeps
    some idle ones blank, and shares out the rest.
    `deployables` may be a sample, if it has several of each type and state that exists.
    """
    planner = _TypePlanner(deployables, demands, options)
    short = set(range(len(demands)))
    while short:
        worst = min(short, key=planner.urgency)
        if planner.shortage(worst) is Shortage.NONE:
            break
        if not planner.relieve(worst):
            short.remove(worst)
    planner.offer_free_parts()
    for offer_set in dict.fromkeys(each.offer_set for each in planner.deployables.values()):
        planner.share_out(offer_set)
    return RetypePlan(planner.changes, list(planner.deployables.values()))


class _TypePlanner:
    """The deployables as the plan so far leaves them. Demands are known by their index."""

    def __init__(
        self,
        deployables: Iterable[NovaDeployable],
        demands: Sequence[TypeDemand],
        options: SupplyOptions,
    ) -> None:
        self.deployables = {each.id: each for each in sorted(deployables, key=lambda each: each.id)}
        self.changes: dict[int, str | None] = {}
        self._demands, self._options = demands, options
        self._demands_by_type: dict[tuple[str, str | None], list[int]] = defaultdict(list)
        for index, demand in enumerate(demands):
            for offer in demand.offers:
                self._demands_by_type[offer].append(index)
        self._by_host: list[Counter[int]] = [Counter() for _ in demands]
        self._in_free_parts: Counter[int] = Counter()
        for deployable in self.deployables.values():
            self._add_to_counts(deployable, 1)

    def units(self, index: int) -> int:
        """Return how many of a demand's requests all the deployables could serve."""
        return self._by_host[index].total()

    def urgency(self, index: int) -> tuple[int, ...]:
        """Return a sort key by which the demand in most need of units comes first."""
        return self.shortage(index), -self._demands[index].waiting, self.units(index), index

    def shortage(self, index: int) -> Shortage:
        """Return how badly a demand lacks units, as the plan stands."""
        spare = self.units(index) - self._demands[index].waiting
        if spare >= 0 and self._demands[index].host is not None:
            return Shortage.NONE
        if spare < 1:
            return Shortage.WAITING if spare < 0 else Shortage.NONE_SPARE
        if spare < self._options.spare_units + self._demands[index].recent:
            return Shortage.FEW_SPARE
        return Shortage.ONE_HOST if len(+self._by_host[index]) < MIN_HOSTS else Shortage.NONE

    def relieve(self, index: int) -> bool:
        """Give a demand one more deployable, and return whether there was one to give.

        That is a blank one, or an idle one or a free part whose loss leaves other demands better
        off than this one is.
        """
        demand, hosts, shortage = self._demands[index], self._by_host[index], self.shortage(index)
        candidates = [
            each
            for each in (*self._movable(lambda _: True), *self._with_free_part())
            if not demand.requests_served_by(each)
            and demand.best_type_on(each)
            and not (shortage is Shortage.ONE_HOST and hosts[each.host])
        ]
        losses = {each.id: self._shortage_without(each) for each in candidates}
        candidates = [each for each in candidates if losses[each.id] > shortage]
        if not candidates:
            return False
        can_wait = shortage is not Shortage.WAITING or self._options.waits_out_retype

        def preference(each: NovaDeployable) -> tuple[int, ...]:
            # A free part saves an idle deployable, and a blank one is quickest. Next comes one
            # that is missed least, on a host with few units.
            speed = bool(each.offer), each.retyping
            return each.idle and can_wait, *speed, -losses[each.id], hosts[each.host]

        best = min(candidates, key=preference)
        self._change_type(best, demand.best_type_on(best))
        return True

    def offer_free_parts(self) -> None:
        """Retype free parts, so that requests fill deployables in use before they open idle ones.

        A free part goes to the demand with the fewest units in free parts. That is done if it
        serves no demand as it is, or if that demand has none and those that it serves have others.
        """
        for deployable in self._with_free_part():
            types = {n: each.best_type_on(deployable) for n, each in enumerate(self._demands)}
            served = self._demands_served(deployable)
            takers = [n for n, offer in types.items() if offer and n not in served]
            if not takers:
                continue
            taker = min(takers, key=lambda n: (self._in_free_parts[n], self.units(n)))
            can_spare = self._shortage_without(deployable) is Shortage.NONE and all(
                self._in_free_parts[n] > units for n, units in served.items()
            )
            if not served or (can_spare and not self._in_free_parts[taker]):
                self._change_type(deployable, types[taker])

    def share_out(self, offer_set: str) -> None:
        """Divide an offer set's idle deployables evenly among the wanted types, with a few blank.

        Nova may need a particular host, or many units at once, so most must be open.
        """
        sample = next(each for each in self.deployables.values() if each.offer_set == offer_set)
        sample = replace(sample, idle=True)
        best_types = (each.best_type_on(sample) for each in self._demands if each.host is None)
        wanted = list(dict.fromkeys(filter(None, best_types)))
        if sample.one_mode and not wanted:
            for deployable in self._movable(lambda d: d.offer_set == offer_set and not d.offer):
                self._change_type(deployable, next(iter(deployable.types)))
            return

        def idle(offer: str | None) -> list[NovaDeployable]:
            return self._movable(lambda each: each.offer_set == offer_set and each.offer == offer)

        def withdraw_one(offer: str) -> bool:
            """Withdraw an idle deployable of this type that no demand needs, if there is one."""
            spare = [each for each in idle(offer) if self._shortage_without(each) is Shortage.NONE]
            if spare:
                self._change_type(spare[-1], None)
                idle_counts[offer] -= 1
            return bool(spare)

        # Withdraw the types that nothing asks for, then enough others to have the blanks.
        idle_counts = Counter(
            c.offer for c in self.deployables.values() if c.offer_set == offer_set and c.idle
        )
        for offer in [name for name in sample.types if idle_counts[name] and name not in wanted]:
            while withdraw_one(offer):
                pass
        if not wanted:
            return
        blanks = 0 if sample.one_mode or len(wanted) == 1 else self._options.blank_deployables
        while len(idle(None)) < blanks:
            if not any(map(withdraw_one, sorted(wanted, key=lambda name: -idle_counts[name]))):
                break
        # Open the surplus blanks as the scarcest type, and even out the rest.
        while True:
            if surplus := sorted(idle(None), key=lambda each: each.retyping)[blanks:]:
                scarcest = min(wanted, key=lambda name: idle_counts[name])
                self._change_type(surplus[0], scarcest)
                idle_counts[scarcest] += 1
                continue
            # The margin keeps cards from going back and forth.
            commonest = max(wanted, key=lambda name: idle_counts[name])
            balanced = idle_counts[commonest] <= 2 * min(idle_counts[n] for n in wanted) + 2
            if balanced or not withdraw_one(commonest):
                return

    def _movable(self, suits: Callable[[NovaDeployable], bool]) -> list[NovaDeployable]:
        """Return the idle deployables that suit, and whose type may still be changed.

        One that this plan has given a type is left alone, so that planning comes to an end.
        """
        return [
            each
            for each in self.deployables.values()
            if each.idle
            and not (each.offer and (each.retyping or each.id in self.changes))
            and suits(each)
        ]

    def _with_free_part(self) -> list[NovaDeployable]:
        """Return the deployables in use whose free part may still be changed."""
        return [each for each in self.deployables.values() if each.free_part]

    def _demands_served(self, deployable: NovaDeployable) -> dict[int, int]:
        """Return the demands that a deployable serves now, each with its number of requests."""
        asking = self._demands_by_type[deployable.offer_set, deployable.offer]
        return +Counter({n: self._demands[n].requests_served_by(deployable) for n in asking})

    def _shortage_without(self, deployable: NovaDeployable) -> Shortage:
        """Return the worst shortage among the demands that a deployable serves, were it closed."""
        served = self._demands_served(deployable)
        self._add_to_counts(deployable, -1)
        worst = min(map(self.shortage, served), default=Shortage.NONE)
        self._add_to_counts(deployable, 1)
        return worst

    def _change_type(self, deployable: NovaDeployable, offer: str | None) -> None:
        """Plan for a deployable to become this type, or blank. An open one is withdrawn first."""
        if not deployable.retyping:
            self.changes[deployable.id] = None if deployable.offer and deployable.idle else offer
        retyping = deployable.retyping or bool(deployable.offer)
        free = deployable.possible_types[offer] if offer else 0
        self._add_to_counts(deployable, -1)
        changed = replace(deployable, offer=offer, free=free, retyping=retyping, free_part={})
        self.deployables[deployable.id] = changed
        self._add_to_counts(changed, 1)

    def _add_to_counts(self, deployable: NovaDeployable, sign: int) -> None:
        """Add what a deployable serves to each demand's count, or subtract it if `sign` is -1."""
        for index in self._demands_by_type[deployable.offer_set, deployable.offer]:
            served = self._demands[index].requests_served_by(deployable)
            self._by_host[index][deployable.host] += sign * served
            if not deployable.idle:
                self._in_free_parts[index] += sign * served
