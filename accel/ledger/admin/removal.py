"""Hosts and devices that are gone for good. Their history stays."""

from collections.abc import Collection, Sequence
from typing import Any

import sqlalchemy as sa

from accel.db import tables
from accel.db.tables import arqs, demands, deployables, devices, history, hosts, vans
from accel.errors import Conflict
from accel.ledger import deployable_store
from accel.ledger.deployable_store import Owner, StoredDeployable, Van
from accel.ledger.inventory.devices import lock_device
from accel.ledger.inventory.hosts import lock_host
from accel.ledger.supply import retired_providers
from accel.ledger.sync import host_clones
from accel.ledger.transaction import Condition, Transaction
from accel.model.hardware import Unit
from accel.model.messages import Apply, DeployableReport, DeviceReport, ToAgent, Unknown
from accel.model.profiles import Request
from accel.model.states import HOLDS_PLACE, LEAVING_OUTCOMES, WANTED, VanState

FORGOTTEN = "van.forgotten"
MAX_NAMED = 20


def forget_host(tx: Transaction, name: str) -> None:
    host = lock_host(tx, name)
    if host.alive:
        raise Conflict(
            f"Host {host.name} is alive; stop its agent, and wait until the host is silent."
        )
    _remove(tx, f"Host {host.name}", devices.c.host_id == host.id)
    tx.execute(demands.delete().where(demands.c.host_id == host.id))
    # Requests whose binds failed there.
    tx.execute(arqs.update().where(arqs.c.host_id == host.id).values(host_id=None))
    tx.execute(hosts.delete().where(hosts.c.id == host.id))
    tx.record_event("host.forgotten", hostname=host.name)


def forget_device(tx: Transaction, uuid: str) -> None:
    device = lock_device(tx, uuid)
    title = f"Device {device.address} of {device.hostname}"
    if not device.missing:
        raise Conflict(
            f"{title} was present when its agent last reported; disable it to keep binds off it, "
            "or forget the host if that is gone."
        )
    _remove(tx, title, devices.c.id == device.id)
    # The next heartbeat then has the agent report, and hear that the address is free again.
    tx.execute(hosts.update().where(hosts.c.name == device.hostname).values(digest=""))
    tx.record_event("device.forgotten", hostname=device.hostname, subject=device.address)


def release_reappeared_units(
    tx: Transaction, account: StoredDeployable, report: DeployableReport
) -> None:
    """What was forgotten has come back. The units that were released meanwhile are still ours.

    Not only its first report may have one: an old order, or a bitstream, may arrive after that.
    """
    # An mdev bears its VAN's UUID, so it is recognised even if the journal is gone.
    held = {
        each.name: Unit(uuid=each.name, deployable=account.row.name, place=each.place)
        for each in account.spec.foreign
    }
    held |= {news.unit.uuid: news.unit for news in report.units if news.outcome in HOLDS_PLACE}
    for uuid, event in _forgotten(tx, held.keys() - account.vans.keys()).items():
        offer = account.spec.offer(held[uuid].place.offer)
        request = Request(offer.resource_class if offer else "")
        owner = Owner(event.arq_uuid, event.instance_uuid, event.project_id)
        van = Van(VanState.RELEASING, request, held[uuid], owner, event.request_id)
        account.add_van(van, "reappeared")


def answer_forgotten_device(
    tx: Transaction, news: DeviceReport, boot_id: str, stored_boots: object
) -> Sequence[ToAgent]:
    """What to tell the agent of a missing device that the ledger does not have.

    It must first hear of each release, or a drive that turns up elsewhere would never be erased.
    """
    address, orders = news.device.address, []
    for book in news.deployables:
        held = [each for each in book.units if each.outcome in HOLDS_PLACE]
        released = _forgotten(tx, [each.unit.uuid for each in held])
        if any(
            each.unit.uuid in released and each.outcome not in LEAVING_OUTCOMES for each in held
        ):
            order = Apply(
                address=address,
                deployable=book.name,
                generation=book.generation + 1,
                wanted=(),
                released=tuple(each.unit for each in held if each.unit.uuid in released),
            )
            orders.append(order)
    if not orders:
        return [Unknown(address)]
    return [
        each for order in orders for each in host_clones.address_order(order, boot_id, stored_boots)
    ]


def _forgotten(tx: Transaction, uuids: Collection[str]) -> dict[str, sa.Row[Any]]:
    """Those of these VANs that are forgotten, each with the event of that."""
    if not uuids:
        return {}
    query = sa.select(history).where(
        history.c.van_uuid.in_(list(uuids)),
        history.c.event == FORGOTTEN,
        ~sa.exists().where(vans.c.uuid == history.c.van_uuid),
    )
    return {row.van_uuid: row for row in tx.execute(query.order_by(history.c.id))}


def _remove(tx: Transaction, title: str, which: Condition) -> None:
    found = deployable_store.load(tx, which)
    _require_unowned(title, [van for account in found for van in account.vans.values()])
    for account in found:
        for uuid, van in account.vans.items():
            account.record_event(FORGOTTEN, van_uuid=uuid, detail=van.fault, **vars(van.owner))
    # A publication is noted before its provider is made, and by an import.
    published = (account for account in found if account.row.publication)
    retired_providers.retire(
        tx, {each.row.rp_uuid: each.publication.own_traits for each in published}
    )
    ids = [account.row.id for account in found]
    for table in (vans, tables.attributes, tables.stock):
        tx.execute(table.delete().where(table.c.deployable_id.in_(ids)))
    tx.execute(deployables.delete().where(deployables.c.id.in_(ids)))
    tx.execute(devices.delete().where(which))


def _require_unowned(title: str, held: Sequence[Van]) -> None:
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
