"""Add what tracks boots, clock jumps, drives, FPGA users, bindings' units and Nova's version."""

import sqlalchemy as sa
from alembic import op

from accel.db.migrations.versions.v001_ledger import ID, OPTIONS

revision = "003"
down_revision = "002"


def _count_units_of_bindings() -> None:
    """Add `units`, counted from the profile: a binding may already have lost an ARQ."""
    units = sa.Column("units", sa.Integer, nullable=False, server_default="0")
    op.add_column("accel_bindings", units)
    bindings = sa.table("accel_bindings", sa.column("profile_name"), sa.column("units"))
    profiles = sa.table("accel_profiles", sa.column("name"), sa.column("groups", sa.JSON))
    used = profiles.c.name.in_(sa.select(bindings.c.profile_name))
    for name, groups in op.get_bind().execute(profiles.select().where(used)).all():
        amounts = (int(g[key]) for g in groups for key in g if key.startswith("resources:"))
        of_profile = bindings.update().where(bindings.c.profile_name == name)
        op.execute(of_profile.values(units=sum(amounts)))


def _add_last_project() -> None:
    """Add `last_project`, with a mark that `accel.ledger.fpga_memory` replaces afterwards."""
    op.add_column("accel_deployables", sa.Column("last_project", sa.String(255)))
    deployables = sa.table("accel_deployables", sa.column("shape"), sa.column("last_project"))
    shape = sa.cast(deployables.c.shape, sa.Text)
    may_be_fpga = shape.like('%"FPGA"%') | shape.like('%"CUSTOM_PCI"%')
    op.execute(deployables.update().where(may_be_fpga).values(last_project="(unexamined)"))


def _record_drives() -> None:
    op.add_column("accel_devices", sa.Column("storage", sa.JSON(none_as_null=True)))
    op.create_table(
        "accel_drives",
        sa.Column("id", ID, primary_key=True),
        sa.Column("serial", sa.String(255), nullable=False),
        sa.Column("device_id", ID, nullable=False),
        sa.Column("lapsed_erasure", sa.String(36)),
        sa.UniqueConstraint("serial", name="uq_accel_drives_serial"),
        **OPTIONS,
    )


def _record_boots_and_clock() -> None:
    op.add_column("accel_hosts", sa.Column("boots", sa.JSON(none_as_null=True)))
    op.create_table(
        "accel_clock",
        sa.Column("id", ID, primary_key=True),
        sa.Column("timeline", sa.JSON(none_as_null=True), nullable=False),
        **OPTIONS,
    )


def upgrade() -> None:
    _record_boots_and_clock()
    _record_drives()
    op.add_column("accel_devices", sa.Column("journal_id", sa.String(36)))
    _count_units_of_bindings()
    _add_last_project()
    op.create_table(
        "accel_nova",
        sa.Column("id", ID, primary_key=True),
        sa.Column("api_attaches_mdev", sa.Boolean),
        sa.Column("mdev_refusal", sa.Text, nullable=False),
        **OPTIONS,
    )
