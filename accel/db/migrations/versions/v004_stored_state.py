"""Store the state that was derived from other rows, or from the wording of a message."""

import uuid
from collections import defaultdict
from typing import Any

import sqlalchemy as sa
from alembic import op

from accel.db.migrations.versions.v001_ledger import ID, NAME, OPTIONS, TIME, UUID, WORD

revision = "004"
down_revision = "003"

JSON = sa.JSON(none_as_null=True)
BINDINGS = sa.table(
    "accel_bindings",
    *map(sa.column, ("uuid", "state", "instance_uuid", "profile_name", "hostname", "project_id")),
    *(sa.column(name, TIME) for name in ("created_at", "bound_at", "released_at")),
    sa.column("units"),
    sa.column("request", JSON),
)
ARQS = sa.table(
    "accel_arqs",
    *map(sa.column, ("binding_uuid", "state", "van_uuid", "profile_id")),
    sa.column("updated_at", TIME),
)
VANS = sa.table(
    "accel_vans",
    *map(sa.column, ("uuid", "arq_uuid", "instance_uuid", "project_id")),
    *(sa.column(name, TIME) for name in ("created_at", "updated_at")),
    sa.column("request", JSON),
)


def upgrade() -> None:
    _add_binding_columns()
    _fill_bindings()
    _add_released_bindings()
    _add_forgotten_vans()
    _add_flag("accel_devices", "name_clash", "fault", "another device already has a deployable")
    _add_flag("accel_hosts", "drained_for_clone", "drained", "a clone would obey its orders")


def _add_binding_columns() -> None:
    state = sa.Column("state", WORD, nullable=False, server_default="BindStarted")
    op.add_column("accel_bindings", state)
    op.add_column("accel_bindings", sa.Column("request", JSON))
    op.add_column("accel_bindings", sa.Column("bound_at", TIME))
    op.add_column("accel_bindings", sa.Column("released_at", TIME))
    op.create_index("ix_accel_bindings_released_at", "accel_bindings", ["released_at"])


def _fill_bindings() -> None:
    """Give each binding the state of its ARQs, and as much of its request as was stored."""
    connection = op.get_bind()
    profiles = sa.table("accel_profiles", sa.column("id"), sa.column("groups", JSON))
    groups = {row.id: row.groups for row in connection.execute(profiles.select())}
    with_vans = ARQS.outerjoin(VANS, VANS.c.uuid == ARQS.c.van_uuid)
    query = sa.select(ARQS, VANS.c.request).select_from(with_vans)
    arqs_of = defaultdict(list)
    for arq in connection.execute(query.where(ARQS.c.binding_uuid.is_not(None))):
        arqs_of[arq.binding_uuid].append(arq)

    changes = []
    for binding in connection.execute(BINDINGS.select()):
        arqs = arqs_of[binding.uuid]
        states = {arq.state for arq in arqs}
        change = {"binding": binding.uuid, "request": None, "bound_at": None}
        if not arqs or len(arqs) < binding.units or "BindFailed" in states:
            change["state"] = "BindFailed"
        elif "BindStarted" in states:
            change["state"] = "BindStarted"
        else:
            change["state"] = "Bound"
            change["bound_at"] = max(arq.updated_at or binding.created_at for arq in arqs)
        if arqs:
            asked = arqs[0].request or {}
            options = {k: asked[k] for k in ("offer", "scheduler", "handle_types") if asked.get(k)}
            change["request"] = {"groups": groups[arqs[0].profile_id], **options}
        changes.append(change)
    if changes:
        update = BINDINGS.update().where(BINDINGS.c.uuid == sa.bindparam("binding"))
        connection.execute(update, changes)


def _add_released_bindings() -> None:
    """Add a row for each binding that was released, and is still known by its first VAN.

    The UUID of that VAN's ARQ is a hash (version 5) of the binding's and the instance's. The
    binding's own cannot be recovered from it, so the row takes the ARQ's.
    """
    connection = op.get_bind()
    unreleased = {
        str(uuid.uuid5(uuid.UUID(row.uuid), row.instance_uuid))
        for row in connection.execute(sa.select(BINDINGS.c.uuid, BINDINGS.c.instance_uuid))
    }
    columns = VANS.c["arq_uuid", "instance_uuid", "project_id", "created_at", "updated_at"]
    is_hash = VANS.c.arq_uuid.like("________-____-5%")
    query = sa.select(*columns).where(is_hash, VANS.c.instance_uuid.is_not(None))
    rows: dict[str, dict[str, Any]] = {}
    for van in connection.execute(query.order_by(VANS.c.created_at)):
        if van.arq_uuid not in unreleased:
            rows[van.arq_uuid] = {
                "uuid": van.arq_uuid,
                "state": "Released",
                "instance_uuid": van.instance_uuid,
                "project_id": van.project_id,
                "profile_name": "",
                "hostname": "",
                "created_at": van.created_at,
                "released_at": van.updated_at or van.created_at,
            }
    if rows:
        connection.execute(BINDINGS.insert(), list(rows.values()))


def _add_forgotten_vans() -> None:
    """Add the table, and fill it from each VAN's latest `van.forgotten` event."""
    forgotten = op.create_table(
        "accel_forgotten_vans",
        sa.Column("id", ID, primary_key=True),
        sa.Column("uuid", UUID, nullable=False),
        sa.Column("created_at", TIME, nullable=False),
        sa.Column("arq_uuid", UUID),
        sa.Column("instance_uuid", UUID),
        sa.Column("project_id", NAME),
        sa.Column("request_id", NAME),
        sa.UniqueConstraint("uuid", name="uq_accel_forgotten_vans_uuid"),
        **OPTIONS,
    )
    copied = ("created_at", "arq_uuid", "instance_uuid", "project_id", "request_id")
    history = sa.table("accel_history", *map(sa.column, ("id", "event", "van_uuid", *copied)))
    latest = (
        sa.select(sa.func.max(history.c.id))
        .where(history.c.event == "van.forgotten")
        .group_by(history.c.van_uuid)
        .correlate(None)
    )
    events = sa.select(history.c.van_uuid, *history.c[copied]).where(history.c.id.in_(latest))
    op.execute(forgotten.insert().from_select(["uuid", *copied], events))


def _add_flag(table_name: str, flag: str, text_column: str, prefix: str) -> None:
    """Add a boolean column, and set it where `text_column` starts with `prefix`."""
    column = sa.Column(flag, sa.Boolean, nullable=False, server_default=sa.false())
    op.add_column(table_name, column)
    table = sa.table(table_name, sa.column(flag, sa.Boolean), sa.column(text_column))
    op.execute(table.update().where(table.c[text_column].like(f"{prefix}%")).values({flag: True}))
