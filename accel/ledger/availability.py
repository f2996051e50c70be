"""Decides whether a deployable takes new claims, by the state of its device and its host.

Claims, the capacity index and the metrics all go by this module. A `row` is any row that has
`COLUMNS`.
"""

from dataclasses import replace
from enum import IntEnum
from typing import Any

import sqlalchemy as sa

from accel.db.tables import deployables, devices, hosts
from accel.ledger.transaction import ALIVE
from accel.model.scheduling.state import DeployableState

COLUMNS = (
    deployables.c.held_for,
    devices.c.enabled,
    devices.c.disabled_reason,
    devices.c.fault,
    hosts.c.name.label("hostname"),
    hosts.c.silent,
    hosts.c.drained,
)

HOST_DRAINED = hosts.c.drained.is_not(None)
HOST_SILENT = ~ALIVE
DEVICE_DISABLED = ~devices.c.enabled
DEVICE_FAULTY = devices.c.fault.is_not(None)

ALLOCATED_IN_PLACEMENT = "Placement has granted its free units to a server that is yet to be bound"


class Closure(IntEnum):
    """Why a deployable takes no new claims. The capacity index stores these numbers."""

    NO = 0
    DISABLED = 1
    FAULTY = 2
    SILENT = 3
    DRAINED = 4
    HELD_BACK = 5


def find_closure(row: sa.Row[Any], *, silent: bool, allow_drained: bool = False) -> Closure:
    """Return the first cause that closes a deployable, or `Closure.NO`.

    A claim takes `silent` from the time of the last heartbeat. The capacity index and Placement
    take it from `row.silent`, which a conductor sets a little later, as only a change of that
    flag has them rewritten. So silence comes last: it alone may be out of date.
    """
    if row.drained is not None and not allow_drained:
        return Closure.DRAINED
    if not row.enabled:
        return Closure.DISABLED
    if row.fault:
        return Closure.FAULTY
    if row.held_for:
        return Closure.HELD_BACK
    return Closure.SILENT if silent else Closure.NO


def why_closed(
    row: sa.Row[Any], *, silent: bool, for_admin: bool, allow_drained: bool = False
) -> str | None:
    """Return why a deployable takes no new claims and what to change, or None if it is open.

    That it is held back is left to `DeployableState.with_hold`, as some claims ignore it.
    """
    closure = find_closure(row, silent=silent, allow_drained=allow_drained)
    # The operator's words are not for tenants.
    if closure is Closure.DRAINED:
        reason = f" ({row.drained})" if row.drained and for_admin else ""
        return f"host {row.hostname} is drained{reason}; resume it"
    if closure is Closure.DISABLED:
        reason = f" ({row.disabled_reason})" if row.disabled_reason and for_admin else ""
        return f"its device is disabled{reason}; enable it"
    return why_unusable(row, silent=silent)


def why_unusable(row: sa.Row[Any], *, silent: bool) -> str | None:
    """Return why a deployable cannot even serve the claims that it already has, or None."""
    if silent:
        return f"host {row.hostname} is silent; check its agent and the conductor"
    return f"its device is unusable: {row.fault}" if row.fault else None


def close_for_allocations(state: DeployableState) -> DeployableState:
    """Return the state, closed because Placement has granted the deployable's free units."""
    return replace(state, closed=state.closed or ALLOCATED_IN_PLACEMENT)
