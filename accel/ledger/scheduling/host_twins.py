"""Finds the hosts that would give a request the same answer, so that only one is planned on."""

import functools
from collections.abc import Sequence
from typing import Any

import sqlalchemy as sa

from accel.db.tables import capacity_rows
from accel.ledger.availability import Closure
from accel.ledger.scheduling.capacity_query import CapacityQuery
from accel.ledger.scheduling.host_filter import MAX_QUERIES, has_offer_hash, offer_hashes
from accel.ledger.transaction import Transaction

HASH_MODULUS = 2**40 - 87
"""A prime that keeps the sum of a host's hashes within 63 bits."""


def _sum_by_host(row_hash: sa.ColumnElement[int]) -> sa.Select[Any]:
    reduced = row_hash % sa.literal_column(str(HASH_MODULUS), sa.BigInteger)
    return (
        sa.select(capacity_rows.c.host_id)
        .add_columns(sa.func.sum(reduced).label("host_hash"))
        .where(capacity_rows.c.host_id.in_(sa.bindparam("hosts")))
        .group_by(capacity_rows.c.host_id)
    )


_WHOLE_HOST_HASHES = _sum_by_host(
    (capacity_rows.c.state_hash + capacity_rows.c.closed) * capacity_rows.c.location_hash
).where(capacity_rows.c.ordinal == 0)


def distinct_hosts(
    tx: Transaction, queries: Sequence[CapacityQuery], host_ids: Sequence[int]
) -> list[int]:
    """Return the hosts, without those whose room for the queries equals an earlier one's."""
    # The hosts may differ in an offer, or in a location, for a request that got no query.
    all_known = len(queries) < MAX_QUERIES
    by_location = not all_known or any(
        query.request.affinity or any(each.needs_partition for each in query.ranges)
        for query in queries
    )
    statement = _host_hashes_statement(all_known, by_location)
    return _first_of_each_hash(tx, statement, host_ids, hashes=offer_hashes(queries))


def without_twins(tx: Transaction, host_ids: Sequence[int]) -> list[int]:
    """Return the hosts, without those that equal an earlier one in all devices and their states.

    The index does not show which places are being cleaned.
    """
    return _first_of_each_hash(tx, _WHOLE_HOST_HASHES, host_ids)


@functools.cache
def _host_hashes_statement(only_offers: bool, by_location: bool) -> sa.Select[Any]:
    """Return a SELECT of a sum that is equal for hosts whose deployables are in the same states.

    They must also be on the same NUMA nodes or, `by_location`, be connected in the same way.
    """
    rows = capacity_rows.c
    weight = rows.location_hash if by_location else sa.func.coalesce(rows.numa_node, -1) + 2
    is_open = rows.closed == int(Closure.NO)
    statement = _sum_by_host(rows.state_hash * weight).where(rows.free > 0, is_open)
    return statement.where(has_offer_hash(capacity_rows, "hashes")) if only_offers else statement


def _first_of_each_hash(
    tx: Transaction, statement: sa.Select[Any], host_ids: Sequence[int], **values: object
) -> list[int]:
    if not host_ids:
        return []
    rows = tx.execute(statement, {"hosts": list(host_ids), **values})
    hashes = {row.host_id: row.host_hash for row in rows}
    first_hosts: dict[object, int] = {}
    for host in host_ids:
        first_hosts.setdefault(hashes.get(host), host)
    return list(first_hosts.values())
