"""Which type each idle deployable should offer to Nova: one pure function."""

from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from enum import IntEnum

MIN_HOSTS = 2

TypeKey = tuple[str, str]


@dataclass(frozen=True)
class SupplyOptions:
    """The options of the same names."""

    spare_units: int = 2
    blank_deployables: int = 4
    drain_time: int = 10
    supply_wait: int = 20
    hold_time: int = 60


@dataclass(frozen=True)
class NovaDeployable:
    """A deployable. Those with one `menu` have the same types."""

    id: int
    host: int
    offer_set: str
    types: Mapping[str, int]
    """The units of each, the preferred type first."""
    offer: str | None = None
    """None if it is blank or draining."""
    free: int = 0
    idle: bool = True
    retyping: bool = False
    one_mode: bool = False


@dataclass(frozen=True)
class TypeDemand:
    """What a profile's group asks for."""

    offers: Collection[tuple[str, str]]
    """The types that serve it, each with its menu."""
    amount: int = 1
    waiting: int = 0
    """How many requests for it Nova is scheduling."""
    recent: int = 0
    """How many were bound within the length of a drain, so as many may come in the next."""
    host: int | None = None
    """The only host that will do. Nothing is kept spare for such a need."""

    def requests_served_by(self, card: NovaDeployable) -> int:
        suits = (card.offer_set, card.offer) in self.offers and self.host in (None, card.host)
        return card.free // self.amount if suits else 0

    def best_type_on(self, card: NovaDeployable) -> str | None:
        if self.host not in (None, card.host):
            return None
        roomy = (name for name, units in card.types.items() if units >= self.amount)
        return next((name for name in roomy if (card.offer_set, name) in self.offers), None)


@dataclass(frozen=True)
class RetypePlan:
    changes: Mapping[int, str | None]
    """By card: the type to open a blank one as, or None to drain an open one."""
    expected: Sequence[NovaDeployable]
    """The cards as they are meant to end up. Those that must drain first are `draining`."""


class Shortage(IntEnum):
    """The worst first."""

    WAITING = 0
    NONE_SPARE = 1
    FEW_SPARE = 2
    ONE_HOST = 3
    NONE = 4


def plan_types(
    cards: Iterable[NovaDeployable], needs: Sequence[TypeDemand], settings: SupplyOptions
) -> RetypePlan:
    """Meet the worst shortages first, keep some cards blank, and share out the rest.

    `cards` may be a sample, if it has several of each type and state that exists.
    """
    board = _Board(cards, needs, settings)
    short = set(range(len(needs)))
    while short:
        worst = min(short, key=lambda n: (board.shortage(n), -needs[n].waiting, board.units(n), n))
        if board.shortage(worst) is Shortage.NONE:
            break
        if not board.relieve(worst):
            short.remove(worst)
    for menu in dict.fromkeys(card.offer_set for card in board.cards.values()):
        board.share_out(menu)
    return RetypePlan(board.moves, list(board.cards.values()))


class _Board:
    def __init__(
        self, cards: Iterable[NovaDeployable], needs: Sequence[TypeDemand], settings: SupplyOptions
    ) -> None:
        self.cards = {card.id: card for card in sorted(cards, key=lambda card: card.id)}
        self.moves: dict[int, str | None] = {}
        self._needs, self._settings = needs, settings
        self._askers: dict[tuple[str, str | None], list[int]] = defaultdict(list)
        for number, need in enumerate(needs):
            for offer in need.offers:
                self._askers[offer].append(number)
        self._by_host: list[Counter[int]] = [Counter() for _ in needs]
        for card in self.cards.values():
            self._count(card, 1)

    def units(self, need: int) -> int:
        return self._by_host[need].total()

    def shortage(self, need: int) -> Shortage:
        spare = self.units(need) - self._needs[need].waiting
        if spare >= 0 and self._needs[need].host is not None:
            return Shortage.NONE
        if spare < 1:
            return Shortage.WAITING if spare < 0 else Shortage.NONE_SPARE
        if spare < self._settings.spare_units + self._needs[need].recent:
            return Shortage.FEW_SPARE
        return Shortage.ONE_HOST if len(+self._by_host[need]) < MIN_HOSTS else Shortage.NONE

    def relieve(self, number: int) -> bool:
        """Give a need one more card: a blank one, or one that the others miss less."""
        need, hosts, shortage = self._needs[number], self._by_host[number], self.shortage(number)
        able = [
            card
            for card in self._movable(lambda card: not need.requests_served_by(card))
            if need.best_type_on(card) and not (shortage is Shortage.ONE_HOST and hosts[card.host])
        ]
        losses = {card.id: self._without(card) for card in able}
        able = [card for card in able if losses[card.id] > shortage]
        if not able:
            return False
        best = min(able, key=lambda c: (bool(c.offer), c.retyping, -losses[c.id], hosts[c.host]))
        self._turn(best, need.best_type_on(best))
        return True

    def share_out(self, menu: str) -> None:
        """Nova may need a particular host, or many units at once, so few cards stay blank."""
        sample = next(card for card in self.cards.values() if card.offer_set == menu)
        wanted = list(
            dict.fromkeys(
                filter(None, (n.best_type_on(sample) for n in self._needs if n.host is None))
            )
        )
        if sample.one_mode and not wanted:
            for card in self._movable(lambda card: card.offer_set == menu and not card.offer):
                self._turn(card, next(iter(card.types)))
            return

        def idle(offer: str | None) -> list[NovaDeployable]:
            return self._movable(lambda card: card.offer_set == menu and card.offer == offer)

        def drain_one(offer: str) -> bool:
            spare = [card for card in idle(offer) if self._without(card) is Shortage.NONE]
            if spare:
                self._turn(spare[-1], None)
                stock[offer] -= 1
            return bool(spare)

        stock = Counter(c.offer for c in self.cards.values() if c.offer_set == menu and c.idle)
        for offer in [name for name in sample.types if stock[name] and name not in wanted]:
            while drain_one(offer):
                pass
        if not wanted:
            return
        blanks = 0 if sample.one_mode or len(wanted) == 1 else self._settings.blank_deployables
        while len(idle(None)) < blanks:
            if not any(map(drain_one, sorted(wanted, key=lambda name: -stock[name]))):
                break
        while True:
            if surplus := sorted(idle(None), key=lambda card: card.retyping)[blanks:]:
                poorest = min(wanted, key=lambda name: stock[name])
                self._turn(surplus[0], poorest)
                stock[poorest] += 1
                continue
            # The margin keeps cards from going back and forth.
            richest = max(wanted, key=lambda name: stock[name])
            if stock[richest] <= 2 * min(stock[n] for n in wanted) + 2 or not drain_one(richest):
                return

    def _movable(self, suits: Callable[[NovaDeployable], bool]) -> list[NovaDeployable]:
        """A card that this plan gives a type is left alone, so the plan comes to an end."""
        return [
            card
            for card in self.cards.values()
            if card.idle
            and not (card.offer and (card.retyping or card.id in self.moves))
            and suits(card)
        ]

    def _without(self, card: NovaDeployable) -> Shortage:
        """The worst shortage of those that the card serves, if it were closed."""
        served = [
            n
            for n in self._askers[card.offer_set, card.offer]
            if self._needs[n].requests_served_by(card)
        ]
        self._count(card, -1)
        worst = min(map(self.shortage, served), default=Shortage.NONE)
        self._count(card, 1)
        return worst

    def _turn(self, card: NovaDeployable, offer: str | None) -> None:
        if not card.retyping:
            self.moves[card.id] = None if card.offer else offer
        draining, free = card.retyping or bool(card.offer), card.types[offer] if offer else 0
        self._count(card, -1)
        self.cards[card.id] = replace(card, offer=offer, free=free, retyping=draining)
        self._count(self.cards[card.id], 1)

    def _count(self, card: NovaDeployable, sign: int) -> None:
        for number in self._askers[card.offer_set, card.offer]:
            self._by_host[number][card.host] += sign * self._needs[number].requests_served_by(card)
