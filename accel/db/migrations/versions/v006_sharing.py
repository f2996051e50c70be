"""Adds tokens, quotas, usage, leases and the queue."""

import sqlalchemy as sa
from alembic import op

from accel.db.migrations.versions.v001_ledger import ID, OPTIONS, TIME, UUID
from accel.errors import BadConfiguration

revision = "006"
down_revision = "005"

NAME = sa.String(255)


def upgrade() -> None:
    # The first step adds this table, and MariaDB commits each change of the schema by itself.
    if sa.inspect(op.get_bind()).has_table("accel_tokens"):
        raise BadConfiguration(
            "An earlier upgrade to schema 006 was interrupted; "
            "restore the backup into an empty database, and upgrade again."
        )
    _add_projects()
    for column in (
        sa.Column("expires_at", TIME),
        sa.Column("overdue", sa.Text),
        sa.Column("leased_at", TIME),
        sa.Column("lease_due_at", TIME, index=True),
        sa.Column("lease_asked_at", TIME),
        sa.Column("self_service", sa.Boolean, nullable=False, server_default=sa.false()),
        sa.Column("bound_by", NAME, index=True),
        sa.Column("failed_at", TIME, index=True),
        sa.Column("fault", sa.Text),
    ):
        op.add_column("accel_bindings", column)
    _add_queue()


def _add_queue() -> None:
    op.create_table(
        "accel_queue",
        sa.Column("id", ID, primary_key=True),
        sa.Column("binding_uuid", UUID, nullable=False, unique=True),
        sa.Column("project_id", NAME),
        sa.Column("shape", sa.String(32), nullable=False),
        sa.Column("size", sa.Double, nullable=False),
        sa.Column("profile_uuid", UUID, nullable=False),
        sa.Column("expires_at", TIME, nullable=False, index=True),
        sa.Column("request", sa.JSON, nullable=False),
        sa.Column("reason", sa.Text, nullable=False),
        sa.Index("ix_accel_queue_project_id_shape_id", "project_id", "shape", "id"),
        **OPTIONS,
    )
    op.add_column("accel_deployables", sa.Column("held_for", UUID, index=True))
    op.add_column("accel_deployables", sa.Column("held_until", TIME))
    op.add_column("accel_deployables", sa.Column("freed_at", TIME, index=True))


def _add_projects() -> None:
    """Leave the usage empty: the upgrade starts it for what is bound."""
    op.create_table(
        "accel_tokens",
        sa.Column("id", ID, primary_key=True),
        sa.Column("uuid", UUID, nullable=False, unique=True),
        sa.Column("created_at", TIME, nullable=False),
        sa.Column("updated_at", TIME),
        sa.Column("project_id", NAME, nullable=False),
        sa.Column("role", sa.String(32), nullable=False),
        sa.Column("secret_hash", sa.String(64), nullable=False),
        sa.Column("expires_at", TIME),
        **OPTIONS,
    )
    op.create_table(
        "accel_quotas",
        sa.Column("id", ID, primary_key=True),
        sa.Column("project_id", NAME, nullable=False, unique=True),
        sa.Column("quota", sa.JSON, nullable=False),
        **OPTIONS,
    )
    op.create_table(
        "accel_usage",
        sa.Column("id", ID, primary_key=True),
        sa.Column("van_uuid", UUID, nullable=False, index=True),
        sa.Column("project_id", NAME),
        sa.Column("instance_uuid", UUID, nullable=False),
        sa.Column("resource_class", NAME, nullable=False),
        sa.Column("model", NAME, nullable=False),
        sa.Column("share", sa.Double, nullable=False),
        sa.Column("started", sa.Double, nullable=False),
        sa.Column("ended", sa.Double),
        sa.Index("ix_accel_usage_ended_project_id", "ended", "project_id"),
        sa.Index("ix_accel_usage_report", "project_id", "model", "ended", "started", "share"),
        sa.Index("ix_accel_usage_instances", "instance_uuid", "ended", "started"),
        **OPTIONS,
    )
