"""Store where each device is in its host, and index what requests may now ask of it."""

import sqlalchemy as sa
from alembic import op

revision = "005"
down_revision = "004"


def upgrade() -> None:
    # The agents report every device again, because their digests cover the new fields.
    op.add_column("accel_devices", sa.Column("location", sa.JSON))
    op.drop_column("accel_devices", "pci_path")
    op.execute("DELETE FROM accel_capacity_rows")
