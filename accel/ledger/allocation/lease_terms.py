"""Decides which lease a new binding gets. `accel.ledger.sharing` extends and ends leases."""

from datetime import timedelta

import sqlalchemy as sa

from accel.db.tables import bindings
from accel.errors import Invalid, OverQuota
from accel.ledger.projects import quotas
from accel.ledger.transaction import Transaction
from accel.model.records import BindingOptions
from accel.model.sharing.durations import format_duration

BINDING = bindings.c
LEASE = sa.select(*BINDING["leased_at", "expires_at", "overdue"]).where(
    BINDING.uuid == sa.bindparam("uuid")
)


def require_leasable(options: BindingOptions, replaces: str | None) -> None:
    """Raise Invalid if a binding that cannot have a lease of its own names a duration."""
    if options.duration and options.scheduler:
        raise Invalid(
            f"duration: a binding with scheduler={options.scheduler} has no lease; "
            "its scheduler releases it."
        )
    if options.duration and replaces:
        raise Invalid("duration: a binding that replaces another keeps its lease; extend that.")


def allowed_duration(tx: Transaction, project: str | None, asked: int | None) -> int | None:
    """Return the seconds of a project's new lease: those asked for, or else its `max_duration`.

    Raise OverQuota if more were asked for.
    """
    longest = max_duration(tx, project)
    if asked and longest and asked > longest:
        raise OverQuota(
            f"duration: project {project} has max_duration={format_duration(longest)}, "
            f"and {format_duration(asked)} was asked."
        )
    return asked or longest


def max_duration(tx: Transaction, project: str | None) -> int | None:
    """Return the seconds of the longest lease that the project's quota allows, if it has any."""
    quota = quotas.find(tx, project)
    return quota.max_duration if quota else None


def new_lease(
    tx: Transaction, project: str | None, options: BindingOptions, replaces: str | None
) -> dict[str, object]:
    """Return the lease's columns for a binding whose units are being claimed now.

    In a move, the caller holds the lock of the replaced binding's host, as an extension does.
    """
    if replaces:
        kept = tx.execute(LEASE, {"uuid": replaces}).one()
        return {**kept._asdict(), "lease_due_at": kept.expires_at}
    seconds = None if options.scheduler else allowed_duration(tx, project, options.duration)
    if seconds is None:
        return {}
    end = tx.now + timedelta(seconds=seconds)
    return {"leased_at": tx.now, "expires_at": end, "lease_due_at": end}


def recheck_expired(tx: Transaction, instance: str | None) -> None:
    """Have a conductor look at an instance's expired leases at once, as they may be free to end."""
    expired = (BINDING.instance_uuid == instance) & (BINDING.expires_at <= tx.now)
    waiting = bindings.update().where(expired, BINDING.released_at.is_(None))
    tx.execute(waiting.values(lease_due_at=tx.now, lease_asked_at=None))
