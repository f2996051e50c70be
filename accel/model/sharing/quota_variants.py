"""Narrows a request to the offers that keep it within a quota.

A request may leave the model or the form open, and these count differently. A *variant* is the
request with a set of permitted offers for each unit, such that whatever the planner picks from
them is within the quota. So the planner and the capacity index need know nothing of quotas.
"""

import itertools
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from accel.model.profiles import OfferKey, Request
from accel.model.sharing.allowance import Allowance
from accel.model.sharing.quota import Units

MAX_COMBINATIONS = 1000
"""Of the ways to choose a ceiling for each group, how many are looked at."""
MAX_VARIANTS = 8
"""Of those that treat equal groups alike, and again of those that do not."""

Groups = Sequence[Sequence[Request]]
Offers = Mapping[OfferKey, Units]
"""The offers that can serve a request, the preferred first, with what one unit counts as."""


@dataclass(frozen=True)
class _Ceiling:
    """The most that some units may count against each limit, and the offers that keep to it."""

    amounts: tuple[float, ...]
    offers: frozenset[OfferKey]


def list_variants(
    groups: Groups, offers: Mapping[Request, Offers], allowance: Allowance
) -> Iterator[Groups]:
    """Return the variants of the groups, best first. Raise OverQuota if there is none."""
    usable = {
        request: {key: units for key, units in own.items() if allowance.covers(units)}
        for request, own in offers.items()
    }
    if unlisted := [request for request in offers if offers[request] and not usable[request]]:
        raise allowance.unlisted_error(next(iter(offers[each].values())) for each in unlisted)
    counts = Counter(request for group in groups for request in group)

    def bounds(key: str) -> tuple[float, float]:
        """Return the least and the most that the request could count against a limit."""
        each = [[n * u.amount(key) for u in usable[r].values()] or [0] for r, n in counts.items()]
        return sum(map(min, each)), sum(map(max, each))

    headroom = allowance.headroom
    least, most = ({key: bounds(key)[end] for key in headroom} for end in (0, 1))
    if certain := {key: least[key] for key in headroom if least[key] > headroom[key]}:
        raise allowance.excess_error(certain)
    at_risk = {key: headroom[key] for key in headroom if most[key] > headroom[key]}
    if not all(offers.values()) or (not at_risk and usable == offers):
        return iter([groups])  # If nothing serves a request, the planner says so.
    variants = _variants(groups, usable, at_risk)
    if first := next(variants, None):
        return itertools.chain([first], variants)
    raise allowance.excess_error({key: most[key] for key in at_risk})


def _variants(
    groups: Groups, offers: Mapping[Request, Offers], headroom: Mapping[str, float]
) -> Iterator[Groups]:
    """Yield the variants that treat equal groups alike, and then those that mix offers."""
    numbers: dict[tuple[Request, int], list[int]] = {}
    for number, group in enumerate(groups):
        for part in Counter(group).items():
            numbers.setdefault(part, []).append(number)
    order = [(number, request) for (request, _), own in numbers.items() for number in own]
    alike, mixed = [], []
    for (request, amount), own in numbers.items():
        ceilings = _ceilings(offers[request], amount, headroom)
        alike.append([(each,) * len(own) for each in ceilings])
        # The lowest first, as the list may be cut short.
        ceilings.sort(key=lambda each: len(each.offers))
        mixed.append(itertools.combinations_with_replacement(ceilings, len(own)))
    seen = set()
    for choices in (alike, mixed):
        for chosen in _widest(_within(choices, list(headroom.values()))):
            if chosen not in seen:
                seen.add(chosen)
                permitted = {o: tuple(sorted(c.offers)) for o, c in zip(order, chosen, strict=True)}
                yield [
                    [replace(each, permitted=permitted[number, each]) for each in group]
                    for number, group in enumerate(groups)
                ]


def _ceilings(offers: Offers, amount: int, headroom: Mapping[str, float]) -> list[_Ceiling]:
    """Return a ceiling for each way in which `amount` units could count, the preferred first.

    Those that alone exceed the headroom are left out.
    """
    counted = {
        offer: tuple(amount * units.amount(key) for key in headroom)
        for offer, units in offers.items()
    }
    return [
        _Ceiling(top, frozenset(offer for offer in counted if _at_most(counted[offer], top)))
        for top in dict.fromkeys(counted.values())
        if _at_most(top, headroom.values())
    ]


def _within(
    choices: Iterable[Iterable[tuple[_Ceiling, ...]]], headroom: Sequence[float]
) -> Iterator[tuple[_Ceiling, ...]]:
    """Yield the combinations of one of each of the choices whose sums are within the headroom."""
    combinations = itertools.product(*(itertools.islice(c, MAX_COMBINATIONS) for c in choices))
    for combination in itertools.islice(combinations, MAX_COMBINATIONS):
        chosen = tuple(itertools.chain(*combination))
        if _at_most(map(sum, zip(*(each.amounts for each in chosen), strict=True)), headroom):
            yield chosen


def _widest(combinations: Iterable[tuple[_Ceiling, ...]]) -> list[tuple[_Ceiling, ...]]:
    """Return, in their order, the combinations that permit something which no other does."""
    found = list(combinations)
    kept: list[tuple[_Ceiling, ...]] = []
    for chosen in sorted(found, key=lambda chosen: -sum(len(each.offers) for each in chosen)):
        pairs = (zip(chosen, other, strict=True) for other in kept)
        if not any(all(ours.offers <= theirs.offers for ours, theirs in each) for each in pairs):
            kept.append(chosen)
        if len(kept) == MAX_VARIANTS:
            break
    return sorted(kept, key=found.index)


def _at_most(amounts: Iterable[float], limits: Iterable[float]) -> bool:
    return all(amount <= limit for amount, limit in zip(amounts, limits, strict=True))
