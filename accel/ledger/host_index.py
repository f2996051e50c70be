"""Writes the part of the capacity index that is about whole hosts: the table `host_rows`.

It has what no single deployable knows: how many cards of its host are idle, and how many units are
free together on the host, a NUMA node, a switch, an island or a partition. A row is one
`host_room.HostRoom`. Its sort key orders hosts as packing does, and a search skips those with too
little `room` without reading them.

A host's rows follow from the `CardRoom` that each of its deployables has in `capacity_rows`. They
are written again, under the host's lock, when a transaction that changed one is flushed.
"""

import functools
import hashlib
import json
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable

import sqlalchemy as sa

from accel.db.json_columns import parsed
from accel.db.tables import capacity_rows, deployables, devices, host_rows
from accel.ledger.availability import Closure
from accel.ledger.transaction import Transaction
from accel.model.scheduling import host_room
from accel.model.scheduling.host_room import LEVELS, WHOLE_HOST, Card, CardRoom, Scope
from accel.model.scheduling.ranking import Disruption
from accel.model.topology import UNKNOWN_LOCATION, Location

OFFER_HASH_RANGE = 2**48

canonical_json = json.JSONEncoder(sort_keys=True, separators=(",", ":")).encode

_ROOMS = (
    sa.select(devices.c.host_id, parsed(capacity_rows.c.card_room, CardRoom))
    .select_from(devices.join(deployables).join(capacity_rows))
    .where(
        devices.c.host_id.in_(sa.bindparam("hosts")),
        capacity_rows.c.ordinal == 0,
        capacity_rows.c.card_room.is_not(None),
    )
)
_OPEN_ROOMS = _ROOMS.where(capacity_rows.c.closed == int(Closure.NO))
# A silent host may be heard again before its rows are, so a search may ask for those too.
# The queue, and a refusal, ask for the cards that are held back.
_SEARCHED = (Closure.NO, Closure.SILENT, Closure.HELD_BACK)
_CARDS = _ROOMS.add_columns(
    capacity_rows.c.closed, devices.c.numa_node, parsed(devices.c.location, Location)
).where(sa.or_(*(capacity_rows.c.closed == int(each) for each in _SEARCHED)))
# In a small fleet MariaDB would read the whole table, and wait for other hosts' transactions.
# It takes an index hint only in the form `DELETE table FROM table`.
_BY_HOST = "FORCE INDEX (ix_accel_host_rows_host_id)"
_DELETE_ROWS = (
    host_rows.delete()
    .where(host_rows.c.host_id.in_(sa.bindparam("hosts")))
    .prefix_with(host_rows.name, dialect="mysql")
    .prefix_with(host_rows.name, dialect="mariadb")
    .with_hint(_BY_HOST, dialect_name="mysql")
    .with_hint(_BY_HOST, dialect_name="mariadb")
)
_INSERT_ROWS = host_rows.insert()


def stable_hash(value: object) -> int:
    """Return 48 bits of the BLAKE2b of canonical JSON, which no version of Python changes."""
    return int.from_bytes(hashlib.blake2b(canonical_json(value).encode(), digest_size=6).digest())


@functools.lru_cache(maxsize=16384)
def scope_hash(offer_hash: int, scope: Scope) -> int:
    """Return the offer hash of the rows that count a class within this scope."""
    return offer_hash if scope == WHOLE_HOST else stable_hash(["scope", offer_hash, *scope])


def sort_key(disruption: Disruption, level: int, offer_hash: int) -> int:
    """Return one number that orders rows by disruption, then by level, then by offer hash."""
    return (disruption * LEVELS + level) * OFFER_HASH_RANGE + offer_hash


def mark_stale(tx: Transaction, host_ids: Iterable[int]) -> None:
    """Have these hosts' rows written again at the next flush. The hosts must be locked."""
    tx.after_saving.setdefault(_rewrite, set()).update(host_ids)


def idle_cards(tx: Transaction, host_ids: Collection[int]) -> dict[int, Counter[str]]:
    """Return each host's `ranking.count_idle_cards`."""
    found: dict[int, Counter[str]] = {host: Counter() for host in host_ids}
    for row in tx.execute(_OPEN_ROOMS, {"hosts": list(found)}):
        found[row.host_id].update(row.card_room.idle_kinds)
    return found


def build_rows(cards: list[Card]) -> list[dict[str, int | None]]:
    """Return the columns, other than `host_id` and `closed`, of the rows for one host's cards."""
    return [
        {
            "sort_key": sort_key(each.disruption, each.level, scope_hash(*each[:2])),
            "room": each.room,
            "free": each.free,
            "numa_node": each.numa_node,
        }
        for each in host_room.host_rooms(cards)
    ]


def _rewrite(tx: Transaction, host_ids: set[int]) -> None:
    """Replace the hosts' rows. It takes three statements at most, for any number of hosts."""
    values = {"hosts": sorted(host_ids)}
    cards = defaultdict(list)
    for row in tx.execute(_CARDS, values):
        card = Card(row.card_room, row.numa_node, row.location or UNKNOWN_LOCATION)
        cards[row.host_id, row.closed].append(card)
    tx.execute(_DELETE_ROWS, values)
    rows = [
        {"host_id": host_id, "closed": closed, **row}
        for (host_id, closed), own in sorted(cards.items())
        for row in build_rows(own)
    ]
    if rows:
        tx.execute(_INSERT_ROWS, rows)
