"""Loads, locks and saves a deployable together with its VANs.

Every change to either goes through a `StoredDeployable`, which keeps the generation, the capacity
index and the history in step. Whoever changes one holds its host's lock.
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
from accel.ledger.projects import usage_rows
from accel.ledger.transaction import ALIVE, Condition, Transaction
from accel.model.devices import fpga_wiping
from accel.model.hardware import Deployable, Holding, Image, Unit, was_handed_out
from accel.model.profiles import Request
from accel.model.records import Attachment
from accel.model.scheduling.assignments import BLANK, SchedulerAssignment
from accel.model.scheduling.state import DeployableState, HeldBack
from accel.model.sharing import card_share
from accel.model.states import LIVE, TENURE, WANTED, VanState, is_unowned
from accel.model.supply.placement_inventory import Publication
from accel.model.topology import UNKNOWN_LOCATION, Location

CALLER_WAITS = (VanState.PREPARING, VanState.PROGRAMMING)
CHARGED = (*WANTED, VanState.WITHHELD)
"""The states in which a VAN counts against its project. A withheld unit is still in use."""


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
    """Whom a VAN is for. One that only loads a bitstream has just a project."""

    arq_uuid: str | None = None
    instance_uuid: str | None = None
    project_id: str | None = None


@dataclass(frozen=True)
class Recovery:
    """An operator's call to end a quarantine. The agent's report of `generation` answers it."""

    generation: int
    marked_clean: bool = False


WITH_DEVICE_AND_HOST = deployables.join(devices).join(hosts)
# Each column costs the database driver time, so binds and reports read only these.
BRIEF_ROWS = sa.select(
    *deployables.c["id", "uuid", "device_id", "name", "rp_uuid", "generation", "due_at"],
    parsed(deployables.c.shape, Deployable, kept=16),
    parsed(deployables.c.added, Overrides),
    parsed(deployables.c.loaded, Image),
    *deployables.c["last_project", "held_until"],
    parsed(deployables.c.listing, SchedulerAssignment),
    devices.c.numa_node,
    parsed(devices.c.location, Location),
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
"""All the columns, as publishing and the inventory need them."""
BY_PROVIDER = deployables.c.rp_uuid.in_(sa.bindparam("providers"))

VAN_COLUMNS = (
    *vans.c["state", "arq_uuid", "instance_uuid", "project_id", "request_id", "fault", "by_nova"],
    *vans.c["created_at", "updated_at"],
    parsed(vans.c.request, Request),
    parsed(vans.c.unit, Unit),
    parsed(vans.c.attachment, Attachment),
    parsed(vans.c.recovery, Recovery),
)
"""What `Van.from_row` reads."""
LIVE_VANS = (
    sa.select(vans.c.deployable_id, *VAN_COLUMNS)
    .where(vans.c.deployable_id.in_(sa.bindparam("ids")), vans.c.state.in_(LIVE))
    .order_by(vans.c.id)
)
INSERT_VAN = vans.insert()
UPDATE_VAN = vans.update().where(vans.c.uuid == sa.bindparam("van"))
UPDATE_DEPLOYABLE = deployables.update().where(deployables.c.id == sa.bindparam("which"))
NEXT_REVISION = deployables.c.revision + 1
UPDATE_WITH_REVISION = UPDATE_DEPLOYABLE.values(revision=NEXT_REVISION)


@dataclass(frozen=True)
class Van:
    """A VAN as transactions change it. `VanRecord` is the form that the API shows."""

    state: VanState
    request: Request
    unit: Unit
    owner: Owner
    request_id: str | None
    fault: str | None = None
    by_nova: bool = False
    """It was bound by PATCH, so an allocation in Placement accounts for it."""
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
        """The project whose data the unit may hold, as `fpga_wiping` names projects."""
        if self.owner.instance_uuid:
            return self.owner.project_id or ""
        return fpga_wiping.UNKNOWN_PROJECT

    def as_held(self, spec: Deployable) -> usage_rows.HeldUnit:
        """Return what it counts as on this deployable. An unnamed model goes by the class."""
        resource_class = self.request.resource_class
        return usage_rows.HeldUnit(
            self.unit.uuid,
            self.owner.project_id,
            self.owner.instance_uuid or "",
            resource_class,
            card_share.model_of(spec) or resource_class,
            card_share.share_of(spec, resource_class, self.unit.place),
        )

    def columns(self) -> dict[str, object]:
        """Return the columns of its row that may change after the claim."""
        # After a restore, a VAN from the backup may still have the position of an unowned one.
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
    """A deployable's row and its VANs that are not yet `Released`, within one transaction.

    Changes stay in memory until `save`, which the transaction calls before it commits. `row` stays
    as it was read.
    """

    def __init__(self, tx: Transaction, row: sa.Row[Any], live_vans: Iterable[Van]) -> None:
        self._tx = tx
        self.row = row
        self.spec: Deployable = row.shape
        self.overrides: Overrides = row.added
        self.loaded: Image | None = row.loaded
        self.last_project: str | None = row.last_project
        self.assignment: SchedulerAssignment = row.listing or BLANK
        self.generation: int = row.generation
        self.order_due: bool = row.due_at is not None
        self.vans = {van.unit.uuid: van for van in live_vans}
        self._new_vans: set[str] = set()
        self._changed_vans: set[str] = set()
        self._saved_fields = self._fields()
        self._charged = self._charged_vans()
        self._indexed_state = self.state()

    @property
    def publication(self) -> Publication:
        """What was last written to its provider in Placement."""
        return codec.load(Publication, self.row.publication)

    def state(
        self,
        without: str | None = None,
        *,
        for_placement: bool = False,
        allow_drained: bool = False,
    ) -> DeployableState:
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
        closed = availability.why_closed(
            row, silent=silent, for_admin=self._tx.caller.sees_all, allow_drained=allow_drained
        )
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
            row.location or UNKNOWN_LOCATION,
            HeldBack(row.held_for, row.held_until) if row.held_for else None,
        )
        if reserved_for == fpga_wiping.UNKNOWN_PROJECT:
            return state.for_project(None)  # It is closed to every project.
        return state

    def why_unusable(self, alive: bool) -> str | None:
        """Return why it cannot even serve the claims that it already has, or None."""
        return availability.why_unusable(self.row, silent=not alive) or self.spec.closed

    def set_assignment(self, assignment: SchedulerAssignment) -> None:
        """Change its scheduler assignment, and record a new one in the history."""
        if assignment.serial != self.assignment.serial:
            self.record_event(f"deployable.{assignment.state}", detail=str(assignment))
        self.assignment = assignment

    def add_van(self, van: Van, event: str) -> None:
        """Add a VAN, record `van.EVENT`, and have the agent told."""
        self._new_vans.add(van.unit.uuid)
        self.update_van(van, event)
        self.increment_generation()

    def reassign_van(self, van: Van, event: str | None) -> None:
        """Like `update_van`, for a VAN whose owner or request has changed too."""
        request = codec.dump(van.request)
        values = {"request": request, "by_nova": van.by_nova, **vars(van.owner)}
        self._tx.execute(UPDATE_VAN, {"van": van.unit.uuid, **values})
        self.update_van(van, event)

    def release_van(self, van: Van, event: str = "released", fault: str | None = None) -> None:
        """Make a VAN `Releasing`, record `van.EVENT`, and have the agent clean it."""
        request_id = self._tx.caller.request_id or van.request_id
        self.update_van(
            replace(van, state=VanState.RELEASING, fault=fault, request_id=request_id), event
        )
        self.increment_generation()

    def update_van(self, van: Van, event: str | None) -> None:
        """Replace the VAN of the same UUID, and record `van.EVENT`. The agent is not told."""
        self.vans[van.unit.uuid] = van
        self._changed_vans.add(van.unit.uuid)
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
        """Append an event about this deployable to the history."""
        self._tx.record_event(event, hostname=self.row.hostname, subject=self.row.name, **fields)

    def increment_generation(self, beyond: int = 0) -> None:
        """Supersede every order sent so far, as what the agent should hold has changed.

        The generation rises once in a transaction, and to more than `beyond`.
        """
        self.generation = max(self.generation, self.row.generation + 1, beyond + 1)
        self.request_order()

    def request_order(self) -> None:
        """Have a conductor send the agent this deployable's order, until it is answered."""
        self.order_due = True
        self._tx.orders_due.add(self.row.id)

    def has_waiting_caller(self) -> bool:
        """Return whether a bind or a programming is in progress, which makes its order urgent."""
        return any(van.state in CALLER_WAITS for van in self.vans.values())

    def save(self) -> None:
        """Write the changed VANs, the deployable's row and its rows in the capacity index."""
        tx = self._tx
        changed = [self.vans[uuid] for uuid in self._changed_vans - self._new_vans]
        # A position must be given up before another VAN can take it.
        changed.sort(key=lambda van: van.state in WANTED)
        if changed:
            rows = [{"van": v.unit.uuid, "updated_at": tx.now, **v.columns()} for v in changed]
            tx.execute(UPDATE_VAN, rows)
        if self._new_vans:
            new = [van for uuid, van in self.vans.items() if uuid in self._new_vans]
            tx.execute(INSERT_VAN, [self._new_van_row(van) for van in new])
        self._save_usage(self._saved_fields["shape"])
        self._save_deployable()
        self._new_vans, self._changed_vans = set(), set()
        before, self._indexed_state = self._indexed_state, self.state()
        capacity_index.update(tx, self.row, before, self._indexed_state)

    def held_unit(self, van: Van) -> usage_rows.HeldUnit:
        """Return what a VAN that has an instance counts as, in its project's quota and usage."""
        return van.as_held(self.spec)

    def _charged_vans(self) -> dict[str, Van]:
        """Return the VANs that count against a project, by UUID."""
        charged = (van for van in self.vans.values() if van.state in CHARGED)
        return {van.unit.uuid: van for van in charged if van.owner.instance_uuid}

    def _save_usage(self, spec_before: Deployable) -> None:
        """End and start the usage of the VANs that have lost or gained an owner.

        Correct that of the others once an agent tells more of them, as after an import or upgrade.
        """
        before, after = self._charged, self._charged_vans()
        self._charged = after
        kept = [
            uuid for uuid in after if uuid in before and before[uuid].owner == after[uuid].owner
        ]
        usage_rows.end(self._tx, sorted(before.keys() - kept))
        usage_rows.start(self._tx, [self.held_unit(after[v]) for v in sorted(after.keys() - kept)])
        if self.spec == spec_before:
            kept = [uuid for uuid in kept if before[uuid].unit.place != after[uuid].unit.place]
        described = (uuid for uuid in kept if self.spec.known_offer(after[uuid].unit.place.offer))
        units = (self.held_unit(after[uuid]) for uuid in described)
        usage_rows.correct(
            self._tx, [u for u in units if u != before[u.van_uuid].as_held(spec_before)]
        )

    def _new_van_row(self, van: Van) -> dict[str, object]:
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

    def _fields(self) -> dict[str, Any]:
        """Return the current values that `_save_deployable` compares with the saved ones."""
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
        """Write the changed columns, and when the agent and Placement are next to be told."""
        current = self._fields()
        values = {
            name: value for name, value in current.items() if value != self._saved_fields[name]
        }
        self._saved_fields = current
        revised = bool(self._changed_vans or values.keys() & {"shape", "added", "listing"})
        if revised:
            values["publish_at"] = self._tx.now
        released = any(self.vans[uuid].state not in WANTED for uuid in self._changed_vans)
        if released or values.keys() & {"shape", "added", "loaded", "last_project", "listing"}:
            values["freed_at"] = self._tx.now
        if not values:
            return
        for name in values.keys() & {"shape", "added", "loaded", "listing"}:
            values[name] = values[name] and codec.dump(values[name])
            values["updated_at"] = self._tx.now
        due_changed = values.pop("due", None) is not None
        if due_changed or "generation" in values:
            resend_at = self._tx.now + delays.ORDER_RESEND.first
            values |= {"due_at": resend_at if self.order_due else None, "attempts": 0}
        update = UPDATE_WITH_REVISION if revised else UPDATE_DEPLOYABLE
        self._tx.execute(update, {"which": self.row.id, **values})


def publish_values(tx: Transaction) -> dict[str, Any]:
    """Return the column values that have a deployable published to Placement again."""
    return {"publish_at": tx.now, "revision": NEXT_REVISION}


def mark_for_publish(tx: Transaction, where: Condition) -> None:
    """Update the capacity index and Placement after a change to these devices or their host."""
    # By id, because MariaDB reads the whole table for an UPDATE with a subquery.
    if ids := capacity_index.copy_device_state(tx, where):
        changed = deployables.update().where(deployables.c.id.in_(ids))
        tx.execute(changed.values(freed_at=tx.now, **publish_values(tx)))


def cached(tx: Transaction) -> dict[int, StoredDeployable]:
    """Return the deployables that this transaction has loaded, by id."""
    return cast(dict[int, StoredDeployable], tx.deployables)


def load(tx: Transaction, where: Condition, **values: object) -> list[StoredDeployable]:
    """Return the matching deployables, without locking. It takes two statements at most."""
    return load_from_rows(tx, tx.execute(_select_rows(where), values).all())


def load_from_rows(tx: Transaction, rows: Iterable[sa.Row[Any]]) -> list[StoredDeployable]:
    """Return a deployable for each row of `ROWS` or `BRIEF_ROWS`, reusing those already loaded."""
    rows = list(rows)
    loaded = cached(tx)
    vans_of: dict[int, list[Van]] = {row.id: [] for row in rows if row.id not in loaded}
    if vans_of:
        for van in tx.execute(LIVE_VANS, {"ids": list(vans_of)}):
            vans_of[van.deployable_id].append(Van.from_row(van))
    for row in rows:
        if row.id in vans_of:
            loaded[row.id] = StoredDeployable(tx, row, vans_of[row.id])
    return [loaded[row.id] for row in rows]


def lock(tx: Transaction, where: Condition, **values: object) -> list[StoredDeployable]:
    """Lock the hosts of the matching deployables, and load them for changing."""
    return load_locked(tx, lock_hosts_of(tx, where, **values), where, **values)


def load_locked(
    tx: Transaction, locked: set[int], where: Condition, **values: object
) -> list[StoredDeployable]:
    """Load the matching deployables, and raise Raced unless all their hosts are in `locked`.

    A host that was forgotten, or came back, while the locks were being taken is not.
    """
    found = load(tx, where, **values)
    if any(deployable.row.host_id not in locked for deployable in found):
        raise Raced
    return found


def lock_one(tx: Transaction, where: Condition) -> StoredDeployable:
    """Lock a deployable that has just been read. Raise Raced if it has been forgotten since."""
    found = lock(tx, where)
    if not found:
        raise Raced
    return found[0]


def lock_hosts_of(tx: Transaction, where: Condition, **values: object) -> set[int]:
    """Lock the hosts of the matching deployables, and return their ids."""
    return tx.lock_hosts_in(_select_host_ids(where), values)


# Building a statement is slow. The caches hit for conditions that are constants with parameters.
@functools.lru_cache(32)
def _select_rows(where: Condition) -> sa.Select[Any]:
    return (BRIEF_ROWS if where is BY_PROVIDER else ROWS).where(where).order_by(deployables.c.id)


@functools.lru_cache(32)
def _select_host_ids(where: Condition) -> sa.Select[Any]:
    return sa.select(hosts.c.id).select_from(WITH_DEVICE_AND_HOST).where(where)
