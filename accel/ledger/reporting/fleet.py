"""Reads the fleet map: a page of hosts with their cards, deployables and VANs."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import timedelta
from typing import NamedTuple

import sqlalchemy as sa

from accel.db.tables import arqs, bindings, deployables, devices, history, profiles, vans
from accel.ledger import deployable_store
from accel.ledger.deployable_store import WITH_DEVICE_AND_HOST, Van
from accel.ledger.inventory import hosts
from accel.ledger.inventory.devices import find_devices
from accel.ledger.inventory.profiles import NAME as PROFILE_NAME
from accel.ledger.reporting import fleet_sharing, open_moves
from accel.ledger.transaction import Transaction
from accel.model.hardware import Holding
from accel.model.records import DeviceRecord, HostRecord, Page, Paging
from accel.model.scheduling import fit
from accel.model.scheduling.state import DeployableState
from accel.model.states import VanState

RECENT = timedelta(hours=1)
MAX_FAILURES = 100

# Nova deletes a failed request at once, but its VAN stays. Only the history says that it failed:
# a VAN that was marked clean has a fault too.
FAILURE_EVENT = (history.c.van_uuid == vans.c.uuid) & (history.c.event == "van.failed")
FAILED_VANS = (
    sa.select(*deployable_store.VAN_COLUMNS, deployables.c.device_id, history.c.detail)
    .select_from(WITH_DEVICE_AND_HOST.join(vans).join(history, FAILURE_EVENT))
    .where(vans.c.state.in_([VanState.RELEASING, VanState.RELEASED]), vans.c.fault.is_not(None))
    .order_by(vans.c.id.desc())
    .limit(MAX_FAILURES)
)
REQUESTS = sa.select(
    arqs.c.uuid,
    PROFILE_NAME,
    *arqs.c["binding_uuid", "incoming"],
    bindings.c.id.is_not(None),
).select_from(arqs.join(profiles).outerjoin(bindings, bindings.c.replaces == arqs.c.binding_uuid))


class UnitRequest(NamedTuple):
    """What the map shows of a VAN's accelerator request."""

    profile_name: str
    binding_uuid: str | None
    incoming: bool
    """It is at the destination of an open move."""
    outgoing: bool


@dataclass(frozen=True)
class DeployableContents:
    state: DeployableState
    vans: Sequence[Van]
    placement_fault: str | None

    def vacancies(self) -> int:
        """Count the empty places, in its smallest units, whether or not they can be bound now."""
        spec = self.state.deployable
        spec = replace(spec, closed=None) if spec.closed else spec
        # A place that is being cleaned can be claimed, but is not empty.
        held = [Holding(each.name, each.place) for each in self.state.held]
        return max((fit.free_units(spec, held, offer) for offer in spec.offers), default=0)


@dataclass(frozen=True)
class CardContents:
    device: DeviceRecord
    deployables: Sequence[DeployableContents]
    failures: Sequence[Van]
    """The VANs of binds that have lately failed on it, newest first."""


@dataclass(frozen=True)
class HostContents:
    host: HostRecord
    cards: Sequence[CardContents]
    overdue: Sequence[fleet_sharing.Lease]
    moves: Sequence[open_moves.OpenMove]
    """The open moves from it and to it."""
    requests: Mapping[str | None, UnitRequest]
    """By UUID, for the whole page."""

    def vans(self) -> Iterator[Van]:
        return (van for card in self.cards for part in card.deployables for van in part.vans)

    def request_of(self, van: Van) -> UnitRequest | None:
        """Return a VAN's request, or None if that has been deleted."""
        return self.requests.get(van.owner.arq_uuid)


def list_hosts(
    tx: Transaction, wanted: Paging, *, with_leases: bool, with_moves: bool
) -> Page[HostContents]:
    """Return a page of hosts with all that is on them, in at most eight statements.

    It has every project's units: the API decides what the caller sees of them.
    """
    page = hosts.list_hosts(tx, wanted, None)
    ids, names = [host.id for host in page.items], [host.name for host in page.items]
    on_page = devices.c.host_id.in_(ids)
    parts, failures, cards = defaultdict(list), defaultdict(list), defaultdict(list)
    for each in deployable_store.load(tx, on_page):
        part = DeployableContents(each.state(), list(each.vans.values()), each.publication.problem)
        parts[each.row.device_id].append(part)
    recent = vans.c.created_at.between(tx.now - RECENT, tx.now + RECENT)
    for row in tx.execute(FAILED_VANS.where(on_page, recent, tx.visible(vans))):
        failures[row.device_id].append(replace(Van.from_row(row), fault=row.detail))
    for device in find_devices(tx, on_page):
        cards[device.hostname].append(CardContents(device, parts[device.id], failures[device.id]))
    overdue = defaultdict(list)
    if with_leases:
        for lease in fleet_sharing.list_overdue(tx, names):
            overdue[lease.hostname].append(lease)
    moves = defaultdict(list)
    for move in open_moves.list_open(tx, names) if with_moves else ():
        for name in {move.source, move.destination}:
            moves[name].append(move)
    rows = tx.execute(REQUESTS.where(arqs.c.host_id.in_(ids)))
    requests = {row.uuid: UnitRequest._make(row[1:]) for row in rows}
    found = [
        HostContents(host, cards[host.name], overdue[host.name], moves[host.name], requests)
        for host in page.items
    ]
    return Page(found, page.next)
