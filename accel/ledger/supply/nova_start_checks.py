"""Finds the signs that a Nova server would start with the wrong devices, or too few."""

from dataclasses import dataclass

import sqlalchemy as sa

from accel.db.tables import arqs, deployables, devices, hosts, profiles, vans
from accel.ledger.transaction import Transaction
from accel.model.profiles import parse_groups

_INSTANCE = sa.bindparam("instance", type_=sa.String)
_HELD_ELSEWHERE = (
    sa.exists()
    .select_from(vans.join(deployables).join(devices))
    .where(vans.c.instance_uuid == _INSTANCE, devices.c.host_id != arqs.c.host_id)
    .correlate(arqs)
)
_NOVA_ARQS = (
    sa.select(profiles.c.id, profiles.c.groups, hosts.c.node, _HELD_ELSEWHERE.label("moved"))
    .select_from(arqs.join(profiles).outerjoin(hosts, hosts.c.id == arqs.c.host_id))
    .where(arqs.c.instance_uuid == _INSTANCE, arqs.c.binding_uuid.is_(None))
)


@dataclass(frozen=True)
class StartRisks:
    """What the ledger knows against starting a server with the ARQs that it has."""

    moved: bool
    """It has had a unit on another host, so it need not be where its ARQs are."""
    missing: int
    """How many ARQs its profiles have that it lacks, as after a forced release."""
    node: str | None
    """Nova's name for the host of its ARQs. An adopted ARQ has only accel's."""


def find_start_risks(tx: Transaction, instance: str) -> StartRisks:
    """Return whether the server has been on another host, and how many ARQs it lacks."""
    rows = tx.execute(_NOVA_ARQS, {"instance": instance}).all()
    missing = 0
    for profile, groups in {row.id: row.groups for row in rows}.items():
        units = sum(len(list(group.classes())) for group in parse_groups(groups))
        # Several ports may name one profile, and each has a whole set of its ARQs.
        present = sum(row.id == profile for row in rows)
        missing += -present % units  # As many as would complete the last set.
    return StartRisks(any(row.moved for row in rows), missing, rows[0].node if rows else None)
