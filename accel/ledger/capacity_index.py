"""Writes the capacity index: how many units of each offer each deployable has free.

A host search reads it (see `accel.ledger.scheduling.host_filter`), but it never decides a claim.
It is updated in the transaction that changes a deployable. `accel.ledger.host_index` derives a
table for whole hosts from these two:

`offer_classes` has a row for each distinct offer, identified by its *offer hash*. Offers that
match the same requests are one class, so a request is matched against a few classes and never
against the whole fleet.

`capacity_rows` has a row for each offer of each deployable. Its *sort key* is one number made of
the disruption that a claim would cause, the free units and the offer hash. So the best hosts for
a request are the first rows under a few sort keys. There are extra rows in three cases:

* An FPGA region has a row for its loaded bitstream, and one for each trait of that, under a
  `content_hash`. If the bitstream were part of the class, each one would make a new class.
* A region that is reserved for a project has no free units on its usual rows. It has a copy of
  each, with the free units, under a `project_hash`.
* An offer that the driver cannot make now has a row with no free units, so that a refusal can
  find it and give the driver's reason.

The hashes are stored, so tests pin them. A migration that changes the rows must delete them all;
`accel.ledger.admin.index_rebuild` then writes them again.
"""

import functools
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import sqlalchemy as sa

from accel import codec
from accel.db.json_columns import parsed
from accel.db.tables import capacity_rows, deployables, devices, hosts, offer_classes
from accel.ledger import availability, host_index
from accel.ledger.host_index import OFFER_HASH_RANGE, canonical_json, stable_hash
from accel.ledger.transaction import Condition, Transaction
from accel.model.hardware import Deployable, Offer
from accel.model.scheduling import fit, host_room, ranking
from accel.model.scheduling.ranking import MAX_COUNTED_FREE, Disruption
from accel.model.scheduling.state import DeployableState
from accel.model.topology import Location

STATE_HASH_RANGE = 2**36
"""Small enough for the database to add up those of a host."""
LOCATION_HASH_RANGE = 2**26
"""Small enough for it to multiply a state hash by one."""
IDLE_LEVEL = MAX_COUNTED_FREE + 1
"""The level of a deployable that holds nothing. Each lower level is a number of free units."""
MATCHED_FIELDS = (
    "name",
    "resource_class",
    "handle_type",
    "interface",
    "per_context",
    "function_id",
    "needs_image",
    "for_container",
    "product_name",
    "display_name",
    "memory_mb",
    "partitioning",
)
"""What matching and ranking read of an offer, beside its traits."""

_OF_DEPLOYABLE = capacity_rows.c.deployable_id == sa.bindparam("deployable")
_INSERT_ROWS = capacity_rows.insert()
_UPDATE_ROWS = capacity_rows.update().where(_OF_DEPLOYABLE)
_DELETE_ROWS = capacity_rows.delete().where(_OF_DEPLOYABLE)
_STORED_HASHES = sa.select(offer_classes.c.offer_hash).where(
    offer_classes.c.offer_hash.in_(sa.bindparam("hashes"))
)
_DEVICE_STATES = sa.select(
    deployables.c.id,
    *devices.c["host_id", "numa_node"],
    parsed(devices.c.location, Location),
    *availability.COLUMNS,
).select_from(deployables.join(devices).join(hosts))


class _IndexRow(NamedTuple):
    sort_key: int
    free: int


def sort_key(disruption: Disruption, level: int, offer_hash: int) -> int:
    """Return one number that orders rows by disruption, then by level, then by offer hash."""
    return (disruption * (IDLE_LEVEL + 1) + level) * OFFER_HASH_RANGE + offer_hash


def content_hash(offer_hash: int, digest_or_trait: str | None) -> int:
    """Return the offer hash for those regions of a class that have this bitstream or trait."""
    return stable_hash(["content", offer_hash, digest_or_trait])


def project_hash(offer_hash: int, project: str | None) -> int:
    """Return the offer hash for those regions under `offer_hash` that a project has reserved."""
    return stable_hash(["project", offer_hash, project or ""])


def update(
    tx: Transaction, row: sa.Row[Any], before: DeployableState, after: DeployableState
) -> None:
    """Bring the index up to date with a change to the deployable whose row is given.

    This takes no statement if the index is not affected, and one if the offers are the same.
    If a card's free units change, its host's rows are also written, at the end of the flush.
    """
    spec = after.deployable
    if _layout_inputs(before) != _layout_inputs(after):
        _replace_rows(tx, row, after)
        if any(map(ranking.card_kind, (*before.deployable.offers, *spec.offers))):
            host_index.mark_stale(tx, [row.host_id])
    elif (spec.offers or spec.not_offered) and _value_inputs(before) != _value_inputs(after):
        hashes = class_hashes(spec)
        index_rows, room = _build_rows(after, hashes), _card_room(after, hashes)
        values = {"deployable": row.id, "state_hash": _state_hash(after, index_rows), "room": room}
        for ordinal, each in enumerate(index_rows):
            values |= {f"sort_key{ordinal}": each.sort_key, f"free{ordinal}": each.free}
        tx.execute(_update_statement(len(index_rows)), values)
        if room != _card_room(before, hashes):
            host_index.mark_stale(tx, [row.host_id])


def rebuild_deployable(tx: Transaction, row: sa.Row[Any], state: DeployableState) -> None:
    """Replace one deployable's index rows, and its host's."""
    _replace_rows(tx, row, state)
    host_index.mark_stale(tx, [row.host_id])


def _replace_rows(tx: Transaction, row: sa.Row[Any], state: DeployableState) -> None:
    """Replace all of one deployable's index rows, and store its offer classes if they are new."""
    tx.execute(_DELETE_ROWS, {"deployable": row.id})
    hashes = class_hashes(state.deployable)
    index_rows = _build_rows(state, hashes)
    if not index_rows:
        return
    _add_offer_classes(tx, state.deployable)
    common = {
        "deployable_id": row.id,
        "host_id": row.host_id,
        "state_hash": _state_hash(state, index_rows),
        "card_room": None,
        **_device_columns(row),
    }
    numbered = [{**common, "ordinal": n, **each._asdict()} for n, each in enumerate(index_rows)]
    numbered[0]["card_room"] = _card_room(state, hashes)
    tx.execute(_INSERT_ROWS, numbered)


def copy_device_state(tx: Transaction, where: Condition) -> list[int]:
    """Copy the location and availability of the matching devices to their index rows.

    Return the ids of their deployables.
    """
    rows = tx.execute(_DEVICE_STATES.where(where)).all()
    if rows:
        tx.execute(_UPDATE_ROWS, [{"deployable": row.id, **_device_columns(row)} for row in rows])
        host_index.mark_stale(tx, (row.host_id for row in rows))
    return [row.id for row in rows]


def delete_damaged_classes(tx: Transaction) -> None:
    """Delete the offer classes whose columns contradict each other."""
    for row in tx.execute(sa.select(offer_classes)).mappings().all():
        if not isinstance(row["offer"], dict) or dict(row) != _class_row(dict(row)):
            tx.execute(offer_classes.delete().where(offer_classes.c.id == row["id"]))


def _device_columns(row: sa.Row[Any]) -> dict[str, Any]:
    """Return the columns that are copies of the state of the device and its host."""
    closed = availability.find_closure(row, silent=row.silent)
    location_hash = stable_hash([row.numa_node, row.location and codec.dump(row.location)])
    return {
        "numa_node": row.numa_node,
        "location_hash": location_hash % LOCATION_HASH_RANGE,
        "closed": int(closed),
    }


def class_hashes(spec: Deployable) -> dict[str, int]:
    """Return the hash of each offer's class, by the offer's name."""
    return {offer.name: _class_hash(_offer_class(spec, offer)) for offer in spec.offers}


def _card_room(state: DeployableState, hashes: Mapping[str, int]) -> str | None:
    room = host_room.card_room(state, hashes)
    return canonical_json(room) if room else None


@functools.cache
def _update_statement(row_count: int) -> sa.Update:
    """Return one UPDATE that gives each of a deployable's rows its own sort key and free units."""

    def by_ordinal(column: str) -> sa.Case[Any]:
        cases = {
            sa.literal_column(str(n), sa.Integer): sa.bindparam(f"{column}{n}", type_=sa.BigInteger)
            for n in range(row_count)
        }
        return sa.case(cases, value=capacity_rows.c.ordinal, else_=capacity_rows.c[column])

    return _UPDATE_ROWS.values(
        sort_key=by_ordinal("sort_key"),
        free=by_ordinal("free"),
        card_room=sa.case((capacity_rows.c.ordinal == 0, sa.bindparam("room", type_=sa.Text))),
    )


def _layout_inputs(state: DeployableState) -> object:
    """Return what decides a deployable's offer classes and rows. A change rebuilds them."""
    spec = state.deployable
    absent = [each.offer for each in spec.not_offered]
    return spec.offers, absent, spec.counters, spec.content_traits, state.reserved_for is None


def _value_inputs(state: DeployableState) -> object:
    """Return what else decides the values in its rows. A change updates them in place."""
    return (
        [(each.place, each.tenure) for each in state.occupants()],
        state.effective_digest(),
        state.deployable.closed,
        _assignment_inputs(state),
        state.reserved_for,
    )


def _assignment_inputs(state: DeployableState) -> object:
    """Return the parts of the scheduler assignment that affect ranking."""
    return state.assignment.scheduler, state.assignment.offer, state.assignment.retyping


def _build_rows(state: DeployableState, hashes: Mapping[str, int]) -> list[_IndexRow]:
    """Return a deployable's index rows, with the copies for the project that has reserved it."""
    rows = list(_unreserved_rows(state, hashes))
    if state.reserved_for is None:
        return rows
    for_others, for_project = [], []
    for row in rows:
        offer_hash = row.sort_key % OFFER_HASH_RANGE
        project_key = row.sort_key - offer_hash + project_hash(offer_hash, state.reserved_for)
        for_others.append(_IndexRow(offer_hash, 0))
        for_project.append(_IndexRow(project_key, row.free))
    return for_others + for_project


def _unreserved_rows(state: DeployableState, hashes: Mapping[str, int]) -> Iterator[_IndexRow]:
    """Yield a deployable's rows as if any project could use it. The offers fix their number."""
    spec, idle = state.deployable, not state.occupants()
    required, digest = state.required_digest(), state.effective_digest()

    def index_row(disruption: Disruption, offer_hash: int, free: int) -> _IndexRow:
        if not free:
            return _IndexRow(offer_hash, 0)
        level = IDLE_LEVEL if idle else min(free, MAX_COUNTED_FREE)
        return _IndexRow(sort_key(disruption, level, offer_hash), free)

    for offer in spec.offers:
        offer_hash = hashes[offer.name]
        free = fit.free_units(spec, state.held, offer)
        disruption = ranking.disruption_of(state, offer, None)
        # A region in use has room only for its own bitstream, which the next row shows.
        yield index_row(disruption, offer_hash, 0 if required else free)
        if offer.interface:
            loaded = content_hash(offer_hash, digest)
            yield index_row(Disruption.NONE, loaded, free if digest else 0)
        for trait in spec.content_traits:
            yield index_row(Disruption.NONE, content_hash(offer_hash, trait), free)
    for each in spec.not_offered:
        yield _IndexRow(_class_hash(_offer_class(spec, each.offer, absent=True)), 0)


def _state_hash(state: DeployableState, rows: list[_IndexRow]) -> int:
    """Return a hash that deployables share if they give every request the same answer."""
    occupants = {(e.place.mode, e.tenure.value, bool(e.place.owner)) for e in state.occupants()}
    inputs = [rows, sorted(occupants), state.deployable.closed, _assignment_inputs(state)]
    return stable_hash(inputs) % STATE_HASH_RANGE


def _offer_class(spec: Deployable, offer: Offer, *, absent: bool = False) -> dict[str, Any]:
    """Return the columns that identify an offer's class. An absent offer cannot be made now."""
    limits = [spec.counters.get(counter, 0) // draw for counter, draw in offer.draws.items()]
    if offer.positions:
        limits.append(len(offer.positions))
    matched = {name: getattr(offer, name) for name in MATCHED_FIELDS}
    matched["traits"] = sorted(set(offer.traits) - set(spec.content_traits))
    return {
        "offer": matched,
        "max_units": 0 if absent else min(limits, default=0),
        "content_varies": bool(offer.interface or spec.content_traits),
        "absent": absent,
    }


def _class_hash(columns: Mapping[str, Any]) -> int:
    """Return the offer hash of a class, from its columns."""
    return stable_hash([columns[k] for k in ("offer", "max_units", "content_varies", "absent")])


def _class_row(columns: Mapping[str, Any]) -> dict[str, Any]:
    """Return a class's columns, together with those that are derived from them for look-ups."""
    return {
        **columns,
        "offer_hash": _class_hash(columns),
        "resource_class": columns["offer"].get("resource_class"),
        "traits": f" {' '.join(columns['offer'].get('traits', ()))} ",
    }


def _add_offer_classes(tx: Transaction, spec: Deployable) -> None:
    """Store the classes of a deployable's offers, unless they are stored already."""
    classes = [_offer_class(spec, offer) for offer in spec.offers]
    classes += [_offer_class(spec, each.offer, absent=True) for each in spec.not_offered]
    by_hash = {row["offer_hash"]: row for row in map(_class_row, classes)}
    stored = set(tx.execute(_STORED_HASHES, {"hashes": list(by_hash)}).scalars())
    new_rows = [by_hash[each] for each in sorted(by_hash.keys() - stored)]
    if new_rows:
        tx.execute(offer_classes.insert(), new_rows)
