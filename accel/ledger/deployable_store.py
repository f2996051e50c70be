"""A deployable and its VANs within one transaction.

Every change to either goes through an Account, which keeps the generation, the stock
and the history in step. Whoever changes one holds its host's lock.
"""

import functools
from collections.abc import Iterable
from dataclasses import dataclass, replace
from datetime import datetime
from typing import Any, cast

import sqlalchemy as sa

from accel import codec
from accel.db.database import Raced
from accel.db.json_columns import parsed
from accel.db.tables import deployables, devices, hosts, nova, vans
from accel.errors import escape_unprintable
from accel.ledger import availability, capacity_index, delays
from accel.ledger.transaction import ALIVE, Condition, Transaction
from accel.model.devices import fpga_wiping
from accel.model.hardware import Deployable, Holding, Image, Unit, was_handed_out
from accel.model.profiles import Request
from accel.model.records import Attachment
from accel.model.scheduling.assignments import BLANK, SchedulerAssignment
from accel.model.scheduling.state import DeployableState
from accel.model.states import LIVE, TENURE, WANTED, VanState, is_unowned
from accel.model.supply.placement_inventory import Publication

AWAITED = (VanState.PREPARING, VanState.PROGRAMMING)


@dataclass(frozen=True)
class Overrides:
    """What operators have added to the driver's description."""

    traits: tuple[str, ...] = ()
    modes: tuple[str, ...] = ()
    """If there are any, the only offers or modes that it may serve."""
    outside: tuple[str, ...] = ()
    """Traits that others have set on its provider in Placement."""

    @property
    def all_traits(self) -> tuple[str, ...]:
        return self.traits + self.outside


@dataclass(frozen=True)
class Owner:
    arq_uuid: str | None = None
    instance_uuid: str | None = None
    project_id: str | None = None


@dataclass(frozen=True)
class Recovery:
    """An operator's call to end a quarantine. The report of this generation answers it."""

    generation: int
    marked_clean: bool = False


WITH_DEVICE_AND_HOST = deployables.join(devices).join(hosts)
# The database's driver works for each column, so binds and reports read only these.
BRIEF_ROWS = sa.select(
    *deployables.c["id", "uuid", "device_id", "name", "rp_uuid", "generation", "due_at"],
    parsed(deployables.c.shape, Deployable, kept=16),
    parsed(deployables.c.added, Overrides),
    parsed(deployables.c.loaded, Image),
    deployables.c.last_project,
    parsed(deployables.c.listing, SchedulerAssignment),
    devices.c.numa_node,
    devices.c.host_id,
    hosts.c.node,
    *availability.COLUMNS,
    ALIVE.label("alive"),
).select_from(WITH_DEVICE_AND_HOST)
ROWS = BRIEF_ROWS.add_columns(
    *(column for column in deployables.c if column.name not in BRIEF_ROWS.selected_columns),
    devices.c.uuid.label("device_uuid"),
    devices.c.address,
    devices.c.driver,
    devices.c.product_name,
    devices.c.digest,
    sa.select(nova.c.mdev_refusal).scalar_subquery().label("mdev_refusal"),
)
"""What `open_rows` takes, and publishing needs."""
BY_PROVIDER = deployables.c.rp_uuid.in_(sa.bindparam("providers"))

VAN_COLUMNS = (
    *vans.c["state", "arq_uuid", "instance_uuid", "project_id", "request_id", "fault", "by_nova"],
    *vans.c["created_at", "updated_at"],
    parsed(vans.c.request, Request),
    parsed(vans.c.unit, Unit),
    parsed(vans.c.attachment, Attachment),
    parsed(vans.c.recovery, Recovery),
)
"""What `Van.of` takes."""
LIVE_VANS = (
    sa.select(vans.c.deployable_id, *VAN_COLUMNS)
    .where(vans.c.deployable_id.in_(sa.bindparam("ids")), vans.c.state.in_(LIVE))
    .order_by(vans.c.id)
)
ADD_VANS = vans.insert()
UPDATE_VAN = vans.update().where(vans.c.uuid == sa.bindparam("van"))
CHANGE = deployables.update().where(deployables.c.id == sa.bindparam("which"))
NEXT_REVISION = deployables.c.revision + 1
REVISE = CHANGE.values(revision=NEXT_REVISION)


@dataclass(frozen=True)
class Van:
    state: VanState
    request: Request
    unit: Unit
    owner: Owner
    request_id: str | None
    fault: str | None = None
    by_nova: bool = False
    claimed_at: datetime | None = None
    recovery: Recovery | None = None
    changed_at: datetime | None = None
    attachment: Attachment | None = None

    @classmethod
    def from_row(cls, row: sa.Row[Any]) -> "Van":
        return cls(
            VanState(row.state),
            row.request,
            row.unit,
            Owner(row.arq_uuid, row.instance_uuid, row.project_id),
            row.request_id,
            row.fault,
            row.by_nova,
            row.created_at,
            row.recovery,
            row.updated_at,
            row.attachment,
        )

    @property
    def unowned(self) -> bool:
        return is_unowned(self.state, self.owner.instance_uuid)

    @property
    def project(self) -> str:
        return (
            (self.owner.project_id or "")
            if self.owner.instance_uuid
            else fpga_wiping.UNKNOWN_PROJECT
        )

    def columns(self) -> dict[str, object]:
        # After a restore, a VAN from the backup may still have the seat of an unowned one.
        position = None if self.unowned else self.unit.place.position
        attachment = None if self.state is VanState.RELEASED else self.attachment
        return {
            "state": self.state,
            "unit": codec.dump(self.unit),
            "seat": position.name if position and self.state in WANTED else None,
            "request_id": self.request_id,
            "fault": self.fault,
            "attachment": attachment and codec.dump(attachment),
            "recovery": self.recovery and codec.dump(self.recovery),
        }


class StoredDeployable:
    def __init__(self, tx: Transaction, row: sa.Row[Any], held: Iterable[Van]) -> None:
        self._tx = tx
        self.row = row
        self.spec: Deployable = row.shape
        self.overrides: Overrides = row.added
        self.loaded: Image | None = row.loaded
        self.last_project: str | None = row.last_project
        self.assignment: SchedulerAssignment = row.listing or BLANK
        self.generation: int = row.generation
        self.order_due: bool = row.due_at is not None
        self.vans = {van.unit.uuid: van for van in held}
        self._new: set[str] = set()
        self._changed: set[str] = set()
        self._stored = self._columns()
        self._stocked = self.state()

    @property
    def publication(self) -> Publication:
        return codec.load(Publication, self.row.publication)

    def state(self, without: str | None = None, *, for_placement: bool = False) -> DeployableState:
        """Return the deployable as the planner sees it, leaving out the VAN `without`.

        `for_placement` leaves out the traits that others set there, and goes by the host's
        `silent` flag: see `availability.find_closure`.
        """
        spec, overrides, row = self.spec, self.overrides, self.row
        if traits := overrides.traits if for_placement else overrides.all_traits:
            spec = spec.with_traits(traits)
        if overrides.modes:
            spec = spec.pinned(overrides.modes)
        held = tuple(
            Holding(uuid, van.unit.place, TENURE[van.state])
            for uuid, van in self.vans.items()
            if van.state in LIVE and uuid != without
        )
        silent = row.silent if for_placement else not row.alive
        closed = availability.why_closed(row, silent=silent, for_admin=self._tx.caller.sees_all)
        users = ((van.state, van.project) for van in self.vans.values() if not van.unit.preloads)
        reserved_for = fpga_wiping.reserved_by_vans(self.spec, users, self.last_project)
        state = DeployableState(
            spec,
            held,
            self.loaded.digest if self.loaded else None,
            closed or self.spec.closed,
            row.numa_node,
            self.assignment,
            reserved_for,
        )
        if reserved_for == fpga_wiping.UNKNOWN_PROJECT:
            return state.for_project(None)  # It is closed to every project.
        return state

    def why_unusable(self, alive: bool) -> str | None:
        """What keeps it from serving even the claims that it has taken."""
        return availability.why_unusable(self.row, silent=not alive) or self.spec.closed

    def set_assignment(self, listing: SchedulerAssignment) -> None:
        if listing.serial != self.assignment.serial:
            self.record_event(f"deployable.{listing.state}", detail=str(listing))
        self.assignment = listing

    def add_van(self, van: Van, event: str) -> None:
        self._new.add(van.unit.uuid)
        self.update_van(van, event)
        self.increment_generation()

    def reassign_van(self, van: Van, event: str | None) -> None:
        """Like `update_van`, for a VAN whose owner or request has changed too."""
        request = codec.dump(van.request)
        values = {"request": request, "by_nova": van.by_nova, **vars(van.owner)}
        self._tx.execute(UPDATE_VAN, {"van": van.unit.uuid, **values})
        self.update_van(van, event)

    def release_van(self, van: Van, event: str = "released", fault: str | None = None) -> None:
        request_id = self._tx.caller.request_id or van.request_id
        self.update_van(
            replace(van, state=VanState.RELEASING, fault=fault, request_id=request_id), event
        )
        self.increment_generation()

    def update_van(self, van: Van, event: str | None) -> None:
        self.vans[van.unit.uuid] = van
        self._changed.add(van.unit.uuid)
        used = was_handed_out(van.unit) and van.state in (VanState.READY, VanState.RELEASED)
        if used and fpga_wiping.applies_to(self.spec):
            self.last_project = van.project
        if event:
            self.record_event(
                f"van.{event}",
                van_uuid=van.unit.uuid,
                request_id=van.request_id,
                detail=van.fault or van.unit.place.offer,
                **vars(van.owner),
            )

    def record_event(self, event: str, **fields: object) -> None:
        self._tx.record_event(event, hostname=self.row.hostname, subject=self.row.name, **fields)

    def increment_generation(self, beyond: int = 0) -> None:
        """What the agent should hold has changed: outdate every order sent so far."""
        self.generation = max(self.generation, self.row.generation + 1, beyond + 1)
        self.request_order()

    def request_order(self) -> None:
        self.order_due = True
        self._tx.orders_due.add(self.row.id)

    def has_waiting_caller(self) -> bool:
        return any(van.state in AWAITED for van in self.vans.values())

    def save(self) -> None:
        tx = self._tx
        # A seat must be given up before another VAN can take it.
        changed = sorted(self._changed - self._new, key=lambda n: self.vans[n].state in WANTED)
        if changed:
            tx.execute(
                UPDATE_VAN,
                [{"van": n, "updated_at": tx.now, **self.vans[n].columns()} for n in changed],
            )
        if self._new:
            rows = [self._new_row(van) for name, van in self.vans.items() if name in self._new]
            tx.execute(ADD_VANS, rows)
        self._save_deployable()
        self._new, self._changed = set(), set()
        before, self._stocked = self._stocked, self.state()
        capacity_index.update(tx, self.row, before, self._stocked)

    def _new_row(self, van: Van) -> dict[str, object]:
        offer = self.spec.offer(van.unit.place.offer)
        return {
            "display_name": offer and escape_unprintable(offer.display_name),
            "memory_mb": offer and offer.memory_mb,
            "uuid": van.unit.uuid,
            "created_at": self._tx.now,
            "deployable_id": self.row.id,
            "request": codec.dump(van.request),
            "by_nova": van.by_nova,
            **vars(van.owner),
            **van.columns(),
        }

    def _columns(self) -> dict[str, Any]:
        return {
            "shape": self.spec,
            "added": self.overrides,
            "loaded": self.loaded,
            "last_project": self.last_project,
            "listing": self.assignment,
            "generation": self.generation,
            "due": self.order_due,
        }

    def _save_deployable(self) -> None:
        current = self._columns()
        values = {name: value for name, value in current.items() if value != self._stored[name]}
        self._stored = current
        if revised := bool(self._changed or values.keys() & {"shape", "added", "listing"}):
            values["publish_at"] = self._tx.now
        if not values:
            return
        for name in values.keys() & {"shape", "added", "loaded", "listing"}:
            values[name] = values[name] and codec.dump(values[name])
            values["updated_at"] = self._tx.now
        if values.pop("due", None) is not None or "generation" in values:
            values |= {
                "due_at": self._tx.now + delays.ORDER_RESEND.first if self.order_due else None,
                "attempts": 0,
            }
        self._tx.execute(REVISE if revised else CHANGE, {"which": self.row.id, **values})


def publish_values(tx: Transaction) -> dict[str, Any]:
    """What to write on a deployable whose provider in Placement may need to change."""
    return {"publish_at": tx.now, "revision": NEXT_REVISION}


def mark_for_publish(tx: Transaction, where: Condition) -> None:
    """After a change to the devices that match, or to their host."""
    # By id, because MariaDB reads the whole table for an UPDATE with a subquery.
    if parts := capacity_index.copy_device_state(tx, where):
        tx.execute(
            deployables.update().where(deployables.c.id.in_(parts)).values(publish_values(tx))
        )


def cached(tx: Transaction) -> dict[int, StoredDeployable]:
    """Return the deployables that this transaction has loaded, by id."""
    return cast(dict[int, StoredDeployable], tx.deployables)


def load(tx: Transaction, where: Condition, **values: object) -> list[StoredDeployable]:
    """In two statements, however many match."""
    return load_from_rows(tx, tx.execute(_rows(where), values).all())


def load_from_rows(tx: Transaction, rows: Iterable[sa.Row[Any]]) -> list[StoredDeployable]:
    rows = list(rows)
    held: dict[int, list[Van]] = {row.id: [] for row in rows if row.id not in cached(tx)}
    if held:
        for van in tx.execute(LIVE_VANS, {"ids": list(held)}):
            held[van.deployable_id].append(Van.from_row(van))
    for row in rows:
        if row.id in held:
            cached(tx)[row.id] = StoredDeployable(tx, row, held[row.id])
    return [cached(tx)[row.id] for row in rows]


def lock(tx: Transaction, where: Condition, **values: object) -> list[StoredDeployable]:
    """Load for changing."""
    return load_locked(tx, lock_hosts_of(tx, where, **values), where, **values)


def load_locked(
    tx: Transaction, locked: set[int], where: Condition, **values: object
) -> list[StoredDeployable]:
    """A host that was forgotten, or came back, while the locks were taken leaves some untaken."""
    found = load(tx, where, **values)
    if any(account.row.host_id not in locked for account in found):
        raise Raced
    return found


def lock_one(tx: Transaction, where: Condition) -> StoredDeployable:
    """For a deployable that has just been read. It may have been forgotten since."""
    for account in lock(tx, where):
        return account
    raise Raced


def lock_hosts_of(tx: Transaction, where: Condition, **values: object) -> set[int]:
    return tx.lock_hosts_in(_hosts(where), values)


# A condition that is a constant, with parameters for its values, is found here again.
@functools.lru_cache(32)
def _rows(where: Condition) -> sa.Select[Any]:
    return (BRIEF_ROWS if where is BY_PROVIDER else ROWS).where(where).order_by(deployables.c.id)


@functools.lru_cache(32)
def _hosts(where: Condition) -> sa.Select[Any]:
    return sa.select(hosts.c.id).select_from(WITH_DEVICE_AND_HOST).where(where)
