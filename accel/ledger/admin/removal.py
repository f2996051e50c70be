"""Forgets the hosts and devices that are gone for good. Their history stays.

Their records, attributes, VANs and any drain are deleted. A provider that still has allocations
stays in Placement, reserved in full, until they have gone.

A host that comes back without its journal has its released mdevs recognised by their UUIDs, and
removed; its other units count as foreign while they are in use. The agent keeps the journal file
of a card that stays away. That may be deleted while the agent is stopped.
"""

from collections.abc import Sequence

from accel.db import tables
from accel.db.tables import arqs, demands, deployables, devices, hosts, vans
from accel.errors import Conflict
from accel.ledger import deployable_store, host_index
from accel.ledger.deployable_store import Van
from accel.ledger.inventory.devices import lock_device
from accel.ledger.inventory.hosts import lock_host
from accel.ledger.projects import usage_rows
from accel.ledger.supply import retired_providers
from accel.ledger.sync import forgotten_devices
from accel.ledger.transaction import Condition, Transaction
from accel.model.states import WANTED

MAX_NAMED = 20


def forget_host(tx: Transaction, name: str) -> None:
    """Delete a host and its devices. Raise Conflict if it is alive, or a unit on it is bound."""
    host = lock_host(tx, name)
    if host.alive:
        raise Conflict(
            f"Host {host.name} is alive; stop its agent, and wait until the host is silent."
        )
    _delete_devices(tx, f"Host {host.name}", devices.c.host_id == host.id)
    tx.execute(demands.delete().where(demands.c.host_id == host.id))
    # Requests whose binds failed there.
    tx.execute(arqs.update().where(arqs.c.host_id == host.id).values(host_id=None))
    tx.execute(hosts.delete().where(hosts.c.id == host.id))
    tx.record_event("host.forgotten", hostname=host.name)


def forget_device(tx: Transaction, uuid: str) -> None:
    """Delete a device. Raise Conflict unless it is missing, and no unit on it is bound."""
    device = lock_device(tx, uuid)
    title = f"Device {device.address} of {device.hostname}"
    if not device.missing:
        raise Conflict(
            f"{title} was present when its agent last reported; disable it to keep binds off it, "
            "or forget the host if that is gone."
        )
    _delete_devices(tx, title, devices.c.id == device.id)
    # The next heartbeat then has the agent report, and hear that the address is free again.
    tx.execute(hosts.update().where(hosts.c.name == device.hostname).values(digest=""))
    tx.record_event("device.forgotten", hostname=device.hostname, subject=device.address)


def _delete_devices(tx: Transaction, title: str, which: Condition) -> None:
    """Delete devices with all that is on them, and have their providers removed from Placement."""
    found = deployable_store.load(tx, which)
    live_vans = [van for deployable in found for van in deployable.vans.values()]
    _require_released(title, live_vans)
    forgotten_devices.remember_vans(tx, live_vans)
    usage_rows.end(tx, [van.unit.uuid for van in live_vans])  # A withheld unit still counts.
    for deployable in found:
        for uuid, van in deployable.vans.items():
            owner = vars(van.owner)
            deployable.record_event("van.forgotten", van_uuid=uuid, detail=van.fault, **owner)
    # A publication is stored before its provider is made, and by an import.
    published = [each for each in found if each.row.publication]
    own_traits = {each.row.rp_uuid: each.publication.own_traits for each in published}
    retired_providers.retire(tx, own_traits)
    ids = [each.row.id for each in found]
    for table in (vans, tables.attributes, tables.capacity_rows):
        tx.execute(table.delete().where(table.c.deployable_id.in_(ids)))
    host_index.mark_stale(tx, (each.row.host_id for each in found))
    tx.execute(deployables.delete().where(deployables.c.id.in_(ids)))
    tx.execute(devices.delete().where(which))


def _require_released(title: str, held: Sequence[Van]) -> None:
    """Raise Conflict, naming the owners, if any of these VANs has not been released."""
    owners = {
        f"instance {van.owner.instance_uuid}" if van.owner.instance_uuid else f"VAN {van.unit.uuid}"
        for van in held
        if van.state in WANTED
    }
    if named := sorted(owners)[:MAX_NAMED]:
        more = f" and {len(owners) - len(named)} more" if len(owners) > len(named) else ""
        raise Conflict(
            f"{title} still has units of {', '.join(named)}{more}; move or release them first.",
            named,
        )
