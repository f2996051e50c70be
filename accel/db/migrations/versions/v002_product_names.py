"""Add each device's product name, memory and PCI path, and each VAN's name and memory."""

import sqlalchemy as sa
from alembic import op

revision = "002"
down_revision = "001"


def upgrade() -> None:
    op.add_column("accel_devices", sa.Column("product_name", sa.Text))
    op.add_column("accel_devices", sa.Column("memory_mb", sa.BigInteger))
    op.add_column("accel_devices", sa.Column("pci_path", sa.JSON))
    op.add_column("accel_vans", sa.Column("display_name", sa.Text))
    op.add_column("accel_vans", sa.Column("memory_mb", sa.BigInteger))
