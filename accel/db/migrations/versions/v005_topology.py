"""Store where each device is in its host, and index what requests may now ask of it."""

import sqlalchemy as sa
from alembic import op

from accel.db.migrations.versions.v001_ledger import ID, OPTIONS, TIME, UUID
from accel.errors import BadConfiguration

revision = "005"
down_revision = "004"


def upgrade() -> None:
    # The first step adds this column, and MariaDB commits each change of the schema by itself.
    columns = sa.inspect(op.get_bind()).get_columns("accel_devices")
    if any(each["name"] == "location" for each in columns):
        raise BadConfiguration(
            "An earlier upgrade to schema 005 was interrupted; "
            "restore the backup into an empty database, and upgrade again."
        )
    # The agents report every device again, because their digests cover the new fields.
    op.add_column("accel_devices", sa.Column("location", sa.JSON))
    op.drop_column("accel_devices", "pci_path")
    op.add_column("accel_deployables", sa.Column("free_part", sa.String(255)))
    op.create_index(
        "ix_accel_deployables_free_part", "accel_deployables", ["offer_set", "free_part"]
    )
    _extend_capacity_index()
    _add_marks()


def _extend_capacity_index() -> None:
    """Leave it empty: the upgrade fills it, with products and sizes in the offers' hashes."""
    op.execute("DELETE FROM accel_capacity_rows")
    op.execute("DELETE FROM accel_offer_classes")
    op.add_column("accel_capacity_rows", sa.Column("card_room", sa.Text))
    op.add_column(
        "accel_capacity_rows",
        sa.Column("location_hash", sa.Integer, nullable=False, server_default="0"),
    )
    op.create_table(
        "accel_host_rows",
        sa.Column("id", ID, primary_key=True),
        sa.Column("host_id", ID, nullable=False, index=True),
        sa.Column("sort_key", sa.BigInteger, nullable=False),
        sa.Column("closed", sa.SmallInteger, nullable=False),
        sa.Column("room", sa.Integer, nullable=False),
        sa.Column("free", sa.Integer, nullable=False),
        sa.Column("numa_node", sa.Integer),
        sa.Index(
            "ix_accel_host_rows_search",
            "sort_key",
            "closed",
            "room",
            "host_id",
            "free",
            "numa_node",
        ),
        **OPTIONS,
    )


def _add_marks() -> None:
    op.add_column("accel_deployables", sa.Column("marks", sa.JSON))
    op.create_table(
        "accel_marked_profiles",
        sa.Column("id", ID, primary_key=True),
        sa.Column("profile_uuid", UUID, nullable=False, unique=True),
        sa.Column("choices", sa.JSON, nullable=False),
        sa.Column("changed_at", TIME, nullable=False),
        sa.Column("asked_at", TIME, nullable=False),
        sa.Column("marked_to", ID),
        sa.Column("turn", sa.Integer, nullable=False),
        sa.Column("unbound", sa.JSON, nullable=False),
        **OPTIONS,
    )
