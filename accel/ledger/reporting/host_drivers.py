"""Which drivers have devices on which hosts."""

from collections import defaultdict

import sqlalchemy as sa

from accel.db.tables import devices, hosts
from accel.ledger.transaction import Transaction


def drivers_by_host(tx: Transaction) -> dict[str, set[str]]:
    query = sa.select(hosts.c.name, devices.c.driver).join_from(devices, hosts)
    found = defaultdict(set)
    for row in tx.execute(query.where(~devices.c.missing).distinct()):
        found[row.name].add(row.driver)
    return dict(found)
