"""What `accel-status upgrade check` reads about devices."""

from collections import defaultdict

import sqlalchemy as sa

from accel.db.tables import devices, hosts
from accel.ledger.transaction import Transaction
from accel.model.devices.drives import ERASING_DRIVERS, STORAGE_CLASSES, clean_command

PRESENT = (
    sa.select(hosts.c.name, *devices.c["address", "driver", "board_info"])
    .select_from(devices.join(hosts))
    .where(devices.c.driver.in_([*ERASING_DRIVERS, "pci_driver"]))
    .where(devices.c.storage.is_(None), ~devices.c.missing)
    .order_by(hosts.c.name, devices.c.address)
)


def drive_warnings(tx: Transaction) -> list[str]:
    """Return a warning for each drive that an older agent offers, and an upgraded one will not."""
    found = []
    for row in tx.execute(PRESENT):
        title, info = f"{row.address} of {row.name}", row.board_info
        if row.driver in ERASING_DRIVERS:
            found.append(
                f"{title} is offered whatever its history until its agent is upgraded; if it is "
                f"idle then, it needs {clean_command(row.name, row.address)}"
            )
        elif info.get("class", "").startswith(STORAGE_CLASSES) and "keep_data" not in info:
            found.append(
                f"{title} is storage that pci_driver does not erase, and will refuse once its "
                'agent is upgraded; list it in [nvme] device_spec, or add "keep_data": "yes"'
            )
    return found


def drivers_by_host(tx: Transaction) -> dict[str, set[str]]:
    """Return the names of the drivers that have a device present, by the host's name."""
    query = sa.select(hosts.c.name, devices.c.driver).join_from(devices, hosts)
    found = defaultdict(set)
    for row in tx.execute(query.where(~devices.c.missing).distinct()):
        found[row.name].add(row.driver)
    return dict(found)
