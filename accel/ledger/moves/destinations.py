"""Finds where the instances of a host could all go.

Their moves are started one after another, by the code that starts real ones, in a transaction that
is then rolled back. So each sees the cards and the quota that those before it have taken.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import sqlalchemy as sa

from accel.db import tables
from accel.errors import AccelError, Conflict, Invalid, NotFound, Refused
from accel.ledger.allocation.arqs import ARQ
from accel.ledger.inventory import hosts
from accel.ledger.moves import sources, starting
from accel.ledger.moves.sources import FindImage, HasScheduler, Replacement, Source
from accel.ledger.transaction import Ledger, Transaction

MAX_PLANNED = 64
"""The moves that one call tries, as it holds their hosts' locks meanwhile."""
MAX_REASONS = 3

INSTANCES = (
    sa.select(ARQ.instance_uuid, sa.func.count().label("units"))
    .where(ARQ.host_id == sa.bindparam("host"), ARQ.van_uuid.is_not(None))
    .group_by(ARQ.instance_uuid)
    .order_by(sa.func.count().desc(), sa.func.min(ARQ.id))
)


@dataclass(frozen=True)
class Destination:
    """Where one instance could go, or why it has no place."""

    instance_uuid: str
    units: int
    hostname: str | None = None
    is_moving: bool = False
    """Its move to that host has begun."""
    reason: str | None = None


Move = tuple[Source, Sequence[Replacement]]


def plan(ledger: Ledger, hostname: str, find_image: FindImage, spread: bool) -> list[Destination]:
    """Return a destination for each instance on the host. The largest choose first."""
    host = ledger.read(hosts.get_host, hostname)
    found, moves = {}, list[Move]()
    for instance, units in ledger.read(_list_instances, host.id):
        found[instance] = each = Destination(instance, units)
        try:
            source = ledger.read(sources.read, instance)
            if source.has_failed:
                raise Conflict(f"its move to {source.destination} has failed; revert it")
            if source.destination == host.name:
                raise Conflict("its move to this host has to be confirmed or reverted first")
            if source.destination:
                found[instance] = replace(each, hostname=source.destination, is_moving=True)
            elif len(moves) < MAX_PLANNED:
                moves.append((source, sources.replacements(source, find_image, spread=spread)))
            else:
                raise Conflict(f"only {MAX_PLANNED} moves are planned at a time; make those first")
        except (Conflict, Invalid, NotFound) as error:
            found[instance] = replace(each, reason=_describe(error))
    for instance, result in (ledger.dry_run(_try_moves, moves) if moves else {}).items():
        found[instance] = replace(found[instance], **result)
    return list(found.values())


def _list_instances(tx: Transaction, host_id: int) -> list[tuple[str, int]]:
    rows = tx.execute(INSTANCES.where(tx.visible(tables.arqs)), {"host": host_id})
    return [(row.instance_uuid, row.units) for row in rows]


def _try_moves(tx: Transaction, moves: Sequence[Move]) -> dict[str, dict[str, Any]]:
    """Start each move that fits, and return by instance its `hostname`, or else the `reason`."""
    results: dict[str, dict[str, Any]] = {}
    run = partial(_in_savepoint, tx)
    for source, wanted in moves:
        try:
            results[source.instance] = {"hostname": starting.place(run, run, source, wanted)}
        except starting.SourceChanged:
            results[source.instance] = {"reason": "its bindings have just changed; ask again"}
        except AccelError as error:
            is_crowded = isinstance(error, Refused) and any(
                "hostname" in r for r in results.values()
            )
            after = "once those before it have moved, " if is_crowded else ""
            results[source.instance] = {"reason": after + _describe(error)}
    return results


def _in_savepoint(tx: Transaction, work: Callable[[Transaction], Any]) -> Any:
    """Call `work`, and undo its changes alone if it is refused."""
    tx.execute(sa.text("SAVEPOINT move"))
    try:
        result = work(tx)
        tx.flush()
    except AccelError:
        tx.execute(sa.text("ROLLBACK TO SAVEPOINT move"))
        raise
    finally:
        tx.deployables.clear()  # They may be undone, or were read without their host's lock.
    return result


def _describe(error: AccelError) -> str:
    if isinstance(error, Refused | HasScheduler) and error.reasons:
        return "; ".join(error.reasons[:MAX_REASONS])
    return str(error).removesuffix(".")
