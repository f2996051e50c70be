"""Finds the hosts on which a request fits within its project's quota."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace

import sqlalchemy as sa

from accel.db.json_columns import parsed
from accel.db.tables import capacity_rows, deployables
from accel.errors import OverQuota, Refused
from accel.ledger.host_index import OFFER_HASH_RANGE
from accel.ledger.scheduling import capacity_query, host_filter, host_search
from accel.ledger.scheduling.host_search import HostCandidate
from accel.ledger.transaction import Transaction
from accel.model.hardware import Deployable, Offer, Place
from accel.model.profiles import OfferKey, Request
from accel.model.scheduling import matching
from accel.model.scheduling.planner import BindRequest
from accel.model.sharing import card_share, quota_variants
from accel.model.sharing.allowance import Allowance
from accel.model.sharing.quota import CARDS, Units
from accel.model.sharing.quota_variants import Offers

NO_ROOM_WITHIN = "the models and forms that are within the quota have no room"

_SAMPLE = (
    sa.select(capacity_rows.c.sort_key, parsed(deployables.c.shape, Deployable, kept=16))
    .join_from(capacity_rows, deployables, capacity_rows.c.deployable_id == deployables.c.id)
    .where(capacity_rows.c.sort_key.in_(sa.bindparam("sort_keys")))
    .limit(1)
)


def within_quota(
    tx: Transaction, request: BindRequest, allowance: Allowance | None
) -> Iterator[BindRequest]:
    """Return the request narrowed to what the quota permits, in one or more ways, best first.

    Raise OverQuota if it is over the quota on any of the fleet's cards, whether free or not.
    """
    if allowance is None or _is_far_within(request, allowance):
        return iter([request])
    offers = find_offers(tx, list(dict.fromkeys(u for group in request.groups for u in group)))
    variants = quota_variants.list_variants(request.groups, offers, allowance)
    return (replace(request, groups=groups) for groups in variants)


def rank_hosts(
    tx: Transaction, request: BindRequest, only_host: int | None, allowance: Allowance | None
) -> tuple[BindRequest, list[HostCandidate]]:
    """Return the first of `within_quota` that has room, with `host_search.rank_hosts` for it.

    Raise OverQuota if the quota is in the way, and otherwise Refused.
    """
    for variant in within_quota(tx, request, allowance):
        if variant == request:
            return request, host_search.rank_hosts(tx, request, only_host)
        with suppress(Refused):
            return variant, host_search.rank_hosts(tx, variant, only_host)
    assert allowance is not None
    best = host_search.rank_hosts(tx, request, only_host)[0]
    try:
        allowance.require(_planned_units(best))
    except OverQuota as error:
        message = f"{str(error).removesuffix('.')}; {NO_ROOM_WITHIN}."
        raise OverQuota(message, [*error.reasons, NO_ROOM_WITHIN], error.project) from None
    return request, [best]  # Room has appeared, or the variants had left this plan out.


def find_offers(tx: Transaction, requests: Sequence[Request]) -> dict[Request, Offers]:
    """Return the fleet's offers that could serve each request, whether free or not."""
    matches = {request: list(capacity_query.matching_classes(tx, request)) for request in requests}
    # A class without units is an offer that a card cannot make now.
    present = {c.offer_hash: c.offer for own in matches.values() for c, _ in own if c.max_units}
    samples = _sample_deployables(tx, present)

    def offers_for(request: Request) -> Iterator[tuple[OfferKey, Units]]:
        ranked = ((matching.rank(request, c.offer), _key(c.offer), i) for c, i in matches[request])
        for _, key, image in sorted(ranked, key=lambda each: each[:2]):
            if (spec := samples.get(key)) and (offer := spec.offer(key[1])):
                yield key, _unit_at(spec, offer.at(None, image))

    return {request: dict(offers_for(request)) for request in requests}


def _is_far_within(request: BindRequest, allowance: Allowance) -> bool:
    """Return whether the request is within the quota even if each unit is a card of any model."""
    wanted = [matching.classes_serving(u.resource_class) for g in request.groups for u in g]

    def most(key: str) -> int:
        counted = set(matching.classes_serving(key))
        return sum(key.startswith(CARDS) or not counted.isdisjoint(each) for each in wanted)

    limits = allowance.headroom.items()
    return not allowance.self_service and all(most(key) <= room for key, room in limits)


def _sample_deployables(tx: Transaction, offers: Mapping[int, Offer]) -> dict[OfferKey, Deployable]:
    """Return a deployable that has each offer, if any still does. `offers` is by offer hash.

    The index does not say what part of a card a unit is, so one card of each kind is read.
    """
    found: dict[OfferKey, Deployable] = {}
    unknown = set(offers)
    while unknown:
        runs = host_filter.all_sort_keys(unknown)
        rows = (tx.execute(_SAMPLE, {"sort_keys": run}).first() for run in runs)
        if (row := next(filter(None, rows), None)) is None:
            break
        found = {_key(offer): row.shape for offer in row.shape.offers} | found
        unknown.remove(row.sort_key % OFFER_HASH_RANGE)
        unknown = {each for each in unknown if _key(offers[each]) not in found}
    return found


def _planned_units(host: HostCandidate) -> list[Units]:
    """Return what the units of a host's plans would count as."""
    specs = {each.row.name: each.spec for each in host.deployables}
    return [_unit_at(specs[plan.deployable], place) for plan in host.plans for place in plan.places]


def _unit_at(spec: Deployable, place: Place) -> Units:
    """Return what a unit would count as, at a place of one of the deployable's offers."""
    name = next(offer.resource_class for offer in spec.offers if offer.name == place.offer)
    return Units(name, card_share.model_of(spec), card_share.share_of(spec, name, place))


def _key(offer: Offer) -> OfferKey:
    return offer.product_name, offer.name
