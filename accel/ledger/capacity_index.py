"""Keeps the stock: an index of what each deployable could still serve.

Offers that match the same requests are of one kind, so a request is matched against the few
kinds and never against the fleet. Each offer of each deployable has a line on a shelf: a number
made of what would have to be set up, how many units are free, and the kind's tag. So the best
hosts for a request are the first entries on a few shelves.

What a region has loaded stays out of its kind, or every bitstream would make a new one. It has
further lines instead, under tags that join the kind to the digest, or to a trait of its content.

A region that is reserved for one project has no room on those lines. It has each of them once
more, with its room, under a tag that joins the line's own to the project.

An offer that a deployable cannot make now has a line with no room, by which a refusal finds it.

A release that changes how lines or tags are worked out has to rewrite the stock as it upgrades.
"""

import functools
import hashlib
import itertools
from collections.abc import Iterator
from typing import Any

import sqlalchemy as sa

from accel.db.tables import deployables, devices, hosts, kinds, stock
from accel.ledger import availability
from accel.ledger.transaction import Condition, Transaction
from accel.model.hardware import Deployable, Offer
from accel.model.scheduling import fit, ranking
from accel.model.scheduling.ranking import MAX_COUNTED_FREE, Disruption
from accel.model.scheduling.state import DeployableState

OFFER_HASH_RANGE = 2**48
IDLE_LEVEL = MAX_COUNTED_FREE + 1
"""The levels below it are numbers of free units."""
MATCHED = (
    "name",
    "resource_class",
    "handle_type",
    "interface",
    "per_context",
    "function_id",
    "needs_image",
)
"""What `fit.matching` reads of an offer, beside its traits and `for_container`."""

OURS = stock.c.deployable_id == sa.bindparam("deployable")
ADD, CHANGE, REMOVE = stock.insert(), stock.update().where(OURS), stock.delete().where(OURS)
KNOWN = sa.select(kinds.c.tag).where(kinds.c.tag.in_(sa.bindparam("tags")))
STATES = sa.select(deployables.c.id, devices.c.numa_node, *availability.COLUMNS).select_from(
    deployables.join(devices).join(hosts)
)


def sort_key(setup: Disruption, level: int, tag: int) -> int:
    return (setup * (IDLE_LEVEL + 1) + level) * OFFER_HASH_RANGE + tag


def content_hash(kind: int, content: str | None) -> int:
    """The tag of a kind's regions that have this digest, or this trait."""
    return _hash((kind, content))


def project_hash(tag: int, project: str | None) -> int:
    """The tag of those lines under `tag` whose regions only this project may use."""
    return _hash((tag, "project", project or ""))


def update(
    tx: Transaction, row: sa.Row[Any], before: DeployableState, after: DeployableState
) -> None:
    """No statement unless something has changed, and one if the offers are the same."""
    old, new = before.deployable, after.deployable
    recounted = (before.reserved_for is None) != (after.reserved_for is None)
    if recounted or _described(old) != _described(new):
        rebuild_deployable(tx, row, after)
    elif (new.offers or new.not_offered) and _state(before) != _state(after):
        lines = list(_lines(after))
        values = {"deployable": row.id, "likeness": _likeness(after, lines)}
        for number, (where, free) in enumerate(lines):
            values |= {f"shelf{number}": where, f"free{number}": free}
        tx.execute(_change(len(lines)), values)


def rebuild_deployable(tx: Transaction, row: sa.Row[Any], site: DeployableState) -> None:
    tx.execute(REMOVE, {"deployable": row.id})
    lines = list(_lines(site))
    if not lines:
        return
    _add_kinds(tx, site.deployable)
    same = {"deployable_id": row.id, "host_id": row.host_id, "likeness": _likeness(site, lines)}
    same |= _copied(row)
    tx.execute(ADD, [{**same, "line": n, "shelf": s, "free": f} for n, (s, f) in enumerate(lines)])


def copy_device_state(tx: Transaction, where: Condition) -> list[int]:
    """Copy the state of the devices that match, and return the ids of their deployables."""
    rows = tx.execute(STATES.where(where)).all()
    if rows:
        tx.execute(CHANGE, [{"deployable": row.id, **_copied(row)} for row in rows])
    return [row.id for row in rows]


def _copied(row: sa.Row[Any]) -> dict[str, Any]:
    closed = availability.find_closure(row, silent=row.silent)
    return {"numa_node": row.numa_node, "closed": int(closed)}


@functools.cache
def _change(lines: int) -> sa.Update:
    def by_line(name: str) -> sa.Case[Any]:
        cases = (sa.bindparam(f"{name}{n}", type_=sa.BigInteger) for n in range(lines))
        numbered = {sa.literal_column(str(n), sa.Integer): each for n, each in enumerate(cases)}
        return sa.case(numbered, value=stock.c.line, else_=stock.c[name])

    return CHANGE.values(shelf=by_line("shelf"), free=by_line("free"))


def _described(shape: Deployable) -> object:
    """All that the kinds, and the number of lines, depend on."""
    absent = [each.offer for each in shape.not_offered]
    return shape.offers, absent, shape.counters, shape.content_traits


def _state(site: DeployableState) -> object:
    """All that the lines depend on, apart from the offers."""
    taken = [(each.place, each.tenure) for each in site.occupants()]
    return taken, site.effective_digest(), site.deployable.closed, _listed(site), site.reserved_for


def _listed(site: DeployableState) -> object:
    return site.assignment.scheduler, site.assignment.offer, site.assignment.draining


def _lines(site: DeployableState) -> Iterator[tuple[int, int]]:
    """Each line's shelf and free units."""
    lines = list(_unreserved_lines(site))
    if site.reserved_for is None:
        return iter(lines)
    own = (
        (at - at % OFFER_HASH_RANGE + project_hash(at % OFFER_HASH_RANGE, site.reserved_for), free)
        for at, free in lines
    )
    return itertools.chain(((at % OFFER_HASH_RANGE, 0) for at, _ in lines), own)


def _unreserved_lines(site: DeployableState) -> Iterator[tuple[int, int]]:
    """Their number depends on the offers alone."""
    shape, idle = site.deployable, not site.occupants()
    tie, runs = site.required_digest(), site.effective_digest()

    def line(setup: Disruption, tag: int, free: int) -> tuple[int, int]:
        level = IDLE_LEVEL if idle else min(free, MAX_COUNTED_FREE)
        return (sort_key(setup, level, tag) if free else tag), free

    for offer in shape.offers:
        kind, free = _hash(_terms(shape, offer)), fit.free_units(shape, site.held, offer)
        yield line(ranking.disruption_of(site, offer, None), kind, 0 if tie else free)
        if offer.interface:
            yield line(Disruption.NONE, content_hash(kind, runs), free if runs else 0)
        for trait in shape.content_traits:
            yield line(Disruption.NONE, content_hash(kind, trait), free)
    for terms in _absent_terms(shape):
        yield line(Disruption.NONE, _hash(terms), 0)


def _likeness(site: DeployableState, lines: list[tuple[int, int]]) -> int:
    """Deployables that share it give a request the same answer, so one can speak for all."""
    taken = {(e.place.mode, e.tenure.value, bool(e.place.owner)) for e in site.occupants()}
    return _hash((lines, sorted(taken), site.deployable.closed, _listed(site))) % 2**36


def _terms(shape: Deployable, offer: Offer) -> dict[str, Any]:
    limits = [shape.counters.get(counter, 0) // draw for counter, draw in offer.draws.items()]
    return {
        **{name: getattr(offer, name) for name in MATCHED},
        # Only where it is set, so that the tags of other offers stay as they are stored.
        **({"for_container": True} if offer.for_container else {}),
        "traits": sorted(set(offer.traits) - set(shape.content_traits)),
        "most": min([*limits, len(offer.positions)] if offer.positions else limits, default=0),
        "varies": bool(offer.interface or shape.content_traits),
    }


def _absent_terms(shape: Deployable) -> list[dict[str, Any]]:
    return [_terms(shape, each.offer) | {"most": 0, "absent": True} for each in shape.not_offered]


def _add_kinds(tx: Transaction, shape: Deployable) -> None:
    every = [*(_terms(shape, offer) for offer in shape.offers), *_absent_terms(shape)]
    found = {_hash(terms): terms for terms in every}
    known = set(tx.execute(KNOWN, {"tags": list(found)}).scalars())
    rows = [
        {
            "tag": tag,
            "traits": f" {' '.join(terms['traits'])} ",
            "offer": {name: terms[name] for name in terms if name not in ("most", "varies")},
            **{name: terms[name] for name in ("resource_class", "most", "varies")},
        }
        for tag, terms in sorted(found.items())
        if tag not in known
    ]
    if rows:
        tx.execute(kinds.insert(), rows)


def _hash(value: object) -> int:
    return int.from_bytes(hashlib.blake2b(repr(value).encode(), digest_size=6).digest())
