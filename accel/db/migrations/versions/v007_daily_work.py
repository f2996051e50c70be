"""Adds the reason why a device is disabled, earlier versions of profiles, and rows to lock."""

import sqlalchemy as sa
from alembic import op

from accel.db.migrations.versions.v001_ledger import ID, OPTIONS
from accel.errors import BadConfiguration

revision = "007"
down_revision = "006"

NAME = sa.String(255)


def upgrade() -> None:
    # The first step adds this table, and MariaDB commits each change of the schema by itself.
    if sa.inspect(op.get_bind()).has_table("accel_last_commit"):
        raise BadConfiguration(
            "An earlier upgrade to schema 007 was interrupted; "
            "restore the backup into an empty database, and upgrade again."
        )
    op.create_table(
        "accel_last_commit",
        sa.Column("id", ID, primary_key=True),
        sa.Column("node", sa.Text, nullable=False),
        sa.Column("serial", sa.BigInteger, nullable=False),
        sa.Column("serial_elsewhere", sa.BigInteger, nullable=False),
        **OPTIONS,
    )
    op.create_table(
        "accel_job_locks",
        sa.Column("id", ID, primary_key=True),
        sa.Column("name", NAME, nullable=False, unique=True),
        sa.Column("serial", sa.BigInteger, nullable=False),
        **OPTIONS,
    )
    op.add_column("accel_devices", sa.Column("disabled_reason", NAME))
    op.add_column("accel_profiles", sa.Column("former_name", NAME, index=True))
