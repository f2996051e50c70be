"""Store the state that was derived from other rows, or from the wording of a message."""

import sqlalchemy as sa
from alembic import op

from accel.db.migrations.versions.v001_ledger import ID, NAME, OPTIONS, TIME, UUID

revision = "004"
down_revision = "003"


def upgrade() -> None:
    _add_forgotten_vans()
    _add_flag("accel_devices", "name_clash", "fault", "another device already has a deployable")
    _add_flag("accel_hosts", "drained_for_clone", "drained", "a clone would obey its orders")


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
