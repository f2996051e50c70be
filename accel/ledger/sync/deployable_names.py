"""Creates and renames the rows of deployables. A name is unique across the whole fleet."""

import uuid
from collections.abc import Sequence
from typing import Any

import sqlalchemy as sa

from accel import codec
from accel.db.database import Raced
from accel.db.tables import deployables, devices, vans
from accel.ledger import deployable_store
from accel.ledger.supply import retired_providers
from accel.ledger.transaction import Transaction
from accel.model.hardware import Deployable
from accel.model.messages import DeviceReport
from accel.model.states import LIVE


def add_reported(
    tx: Transaction, device_id: int, report: DeviceReport, own: Sequence[sa.Row[Any]]
) -> bool:
    """Make a row for each reported deployable that the device's `own` rows lack.

    Return whether there was any. If a device's only deployable has a new name, it is renamed.
    """
    names = [spec.name for spec in report.device.deployables]
    new = sorted(set(names) - {row.name for row in own})
    for name in new:
        if _is_name_taken(tx, name):
            if not report.fault:
                _transfer_from_other_device(tx, device_id, name)
        elif len(own) == len(names) == 1:
            # Its provider, with the allocations on it, lives on under the old UUID.
            tx.execute(deployables.update().where(deployables.c.id == own[0].id), {"name": name})
        else:
            _insert(tx, device_id, name)
    return bool(new)


def add_imported(tx: Transaction, device_id: int, name: str, **columns: object) -> None:
    """Make the row of a deployable from Cyborg. If its name is taken, fault the device instead."""
    if _is_name_taken(tx, name):
        _record_name_clash(tx, device_id, name, "rename one of the hosts")
    else:
        _insert(tx, device_id, name, **columns)


def _is_name_taken(tx: Transaction, name: str) -> bool:
    return bool(tx.execute(sa.select(deployables.c.id).where(deployables.c.name == name)).first())


def _transfer_from_other_device(tx: Transaction, device_id: int, name: str) -> None:
    """Move the deployable with this name to this device, or else record a name clash.

    A VF passes between devices when its PF comes to be managed, or ceases to be. The former device
    must be on the same host, have a fault, and have no VANs on it.
    """
    old = tx.execute(deployable_store.ROWS.where(deployables.c.name == name)).first()
    if old is None:  # It was another host's, which has just been forgotten.
        raise Raced
    host_id = tx.execute(sa.select(devices.c.host_id).where(devices.c.id == device_id)).scalar()
    live = sa.select(vans.c.id).where(vans.c.deployable_id == old.id, vans.c.state.in_(LIVE))
    if old.host_id != host_id:
        _record_name_clash(tx, device_id, name, "rename one of the hosts")
    elif not old.fault or tx.execute(live).first():
        _record_name_clash(
            tx, device_id, name, f"it passes to this one once {old.address} has given it up"
        )
    else:
        tx.execute(deployables.update().where(deployables.c.id == old.id), {"device_id": device_id})
        deployable_store.mark_for_publish(tx, devices.c.id == device_id)


def _record_name_clash(tx: Transaction, device_id: int, name: str, remedy: str) -> None:
    """Give a device the fault that another device has the name of one of its deployables."""
    fault = f"another device already has a deployable named {name}; {remedy}"
    tx.execute(
        devices.update().where(devices.c.id == device_id), {"fault": fault, "name_clash": True}
    )
    deployable_store.mark_for_publish(tx, devices.c.id == device_id)


def _insert(tx: Transaction, device_id: int, name: str, **columns: object) -> None:
    """Add a deployable that offers nothing yet. `columns` override the defaults."""
    # Cyborg's rule, so that allocations in Placement carry over.
    provider = str(uuid.uuid3(uuid.NAMESPACE_DNS, name))
    row = {
        "uuid": str(uuid.uuid4()),
        "created_at": tx.now,
        "device_id": device_id,
        "name": name,
        "rp_uuid": provider,
        "shape": codec.dump(Deployable(name=name, offers=())),
        "added": {},
        "publication": retired_providers.inherited_publication(tx, provider),
        "publish_at": tx.now,
        "revision": 0,
        "generation": 0,
        "attempts": 0,
    }
    tx.execute(deployables.insert(), row | columns)
