"""What the ledger can say against starting a server with the requests that it has."""

from dataclasses import dataclass

import sqlalchemy as sa

from accel.db.tables import arqs, deployables, devices, hosts, profiles, vans
from accel.ledger.transaction import Transaction
from accel.model.profiles import parse_groups

INSTANCE = sa.bindparam("instance", type_=sa.String)
HELD_ELSEWHERE = (
    sa.exists()
    .select_from(vans.join(deployables).join(devices))
    .where(vans.c.instance_uuid == INSTANCE, devices.c.host_id != arqs.c.host_id)
    .correlate(arqs)
)
REQUESTS = (
    sa.select(profiles.c.id, profiles.c.groups, hosts.c.node, HELD_ELSEWHERE.label("moved"))
    .select_from(arqs.join(profiles).outerjoin(hosts, hosts.c.id == arqs.c.host_id))
    .where(arqs.c.instance_uuid == INSTANCE, arqs.c.binding_uuid.is_(None))
)


@dataclass(frozen=True)
class StartRisks:
    moved: bool
    """It has had a unit on another host, so it need not be where its requests are."""
    missing: int
    """How many requests its profiles have that it lacks, as after a forced release."""
    node: str | None
    """Nova's name for the host of its requests. An adopted request has only accel's."""


def find_start_risks(tx: Transaction, instance: str) -> StartRisks:
    rows = tx.execute(REQUESTS, {"instance": instance}).all()
    missing = 0
    for profile, groups in {row.id: row.groups for row in rows}.items():
        units = sum(len(list(group.classes())) for group in parse_groups(groups))
        # Several ports may name one profile, and each has a whole set of its requests.
        missing += -sum(row.id == profile for row in rows) % units
    return StartRisks(any(row.moved for row in rows), missing, rows[0].node if rows else None)
