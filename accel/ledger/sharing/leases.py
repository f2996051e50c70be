"""Extends leases, and says which are overdue.

A lease runs from a binding's `leased_at` to its `expires_at`. The two bindings of a move share one.
"""

from datetime import timedelta

import sqlalchemy as sa

from accel.db.tables import bindings
from accel.errors import Conflict, OverQuota
from accel.ledger.allocation import arqs, lease_terms, self_service
from accel.ledger.allocation.arqs import ARQ
from accel.ledger.allocation.bindings import BINDING
from accel.ledger.allocation.bindings import get as get_binding
from accel.ledger.transaction import Transaction
from accel.model.records import BindingRecord
from accel.model.sharing.durations import format_duration
from accel.model.sharing.quota import MAX_DURATION

OVERDUE = BINDING.overdue.is_not(None) & BINDING.released_at.is_(None)
"""The binding's lease has ended, and it could not be released."""
OF_INSTANCE = ARQ.instance_uuid == sa.bindparam("instance")


def extend(tx: Transaction, uuid: str, seconds: int) -> BindingRecord:
    """Add to a lease, from its end or, if that has passed, from now. Return the binding.

    Raise OverQuota if the whole lease would be longer than the project's `max_duration`.
    """
    # The hosts' locks order this with the lease's expiry, and with the start and end of a move.
    arqs.lock(tx, OF_INSTANCE, instance=get_binding(tx, uuid).instance_uuid)
    binding = get_binding(tx, uuid)
    self_service.require_own(tx, [uuid])
    lease = tx.execute(lease_terms.LEASE.with_for_update(), {"uuid": uuid}).one()
    if lease.expires_at is None:
        raise Conflict(f"Binding {uuid} is {binding.state}, with no lease to extend.")
    so_far = max(lease.expires_at, tx.now) - lease.leased_at
    _require_within_limit(tx, binding.project_id, int(so_far.total_seconds()), seconds)

    end = lease.leased_at + so_far + timedelta(seconds=seconds)
    in_move = BINDING.uuid.in_([uuid, binding.replaces or uuid]) | (BINDING.replaces == uuid)
    values = {"expires_at": end, "lease_due_at": end, "lease_asked_at": None, "overdue": None}
    tx.execute(bindings.update().where(in_move), {**values, "updated_at": tx.now})
    record_event(tx, "extended", binding, f"by {format_duration(seconds)}")
    return get_binding(tx, uuid)


def record_event(
    tx: Transaction, event: str, binding: BindingRecord | sa.Row[object], detail: str | None
) -> None:
    """Append `binding.EVENT` to the history."""
    named = {name: getattr(binding, name) for name in ("hostname", "instance_uuid", "project_id")}
    tx.record_event(f"binding.{event}", subject=binding.uuid, detail=detail, **named)


def _require_within_limit(tx: Transaction, project: str | None, so_far: int, more: int) -> None:
    """Raise unless a lease of `so_far` seconds may have `more`."""
    asked = f"the lease has {format_duration(so_far)}, and {format_duration(more)} more was asked"
    longest = lease_terms.max_duration(tx, project)
    if longest and so_far + more > longest:
        limit = f"project {project} has max_duration={format_duration(longest)}"
        raise OverQuota(f"duration: {limit}; {asked}.")
    if so_far + more > MAX_DURATION:
        raise Conflict(f"duration: the longest lease is {format_duration(MAX_DURATION)}; {asked}.")
