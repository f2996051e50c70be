"""Reads the fleet map: a page of hosts with their cards, deployables and VANs."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from datetime import timedelta

import sqlalchemy as sa

from accel.db.tables import deployables, devices, history, vans
from accel.ledger import deployable_store
from accel.ledger.deployable_store import WITH_DEVICE_AND_HOST, Van
from accel.ledger.inventory import hosts
from accel.ledger.inventory.devices import find_devices
from accel.ledger.reporting import fleet_sharing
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


def list_hosts(tx: Transaction, wanted: Paging, *, with_leases: bool) -> Page[HostContents]:
    """Return a page of hosts with all that is on them, in five statements and one for leases.

    It has every project's units: the API decides what the caller sees of them.
    """
    page = hosts.list_hosts(tx, wanted, None)
    on_page = devices.c.host_id.in_([host.id for host in page.items])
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
        for lease in fleet_sharing.list_overdue(tx, [host.name for host in page.items]):
            overdue[lease.hostname].append(lease)
    found = [HostContents(host, cards[host.name], overdue[host.name]) for host in page.items]
    return Page(found, page.next)
