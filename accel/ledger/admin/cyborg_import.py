"""Takes another service's estate into the ledger. Nothing is taken twice, even once deleted.

Hosts and devices start as placeholders, which their agents' first reports fill in.
"""

import itertools
from collections import Counter
from dataclasses import dataclass, field, replace
from datetime import datetime

import sqlalchemy as sa

from accel import codec
from accel.db import tables
from accel.db.tables import deployables, devices, hosts, profiles
from accel.ledger import deployable_store
from accel.ledger.allocation import arqs, claims
from accel.ledger.deployable_store import Owner, StoredDeployable, Van
from accel.ledger.inventory import attributes
from accel.ledger.sync import deployable_names, reports
from accel.ledger.transaction import Transaction
from accel.model.cyborg_records import (
    CyborgArq,
    CyborgDeployable,
    CyborgDevice,
    CyborgHandle,
    CyborgProfile,
    CyborgSnapshot,
)
from accel.model.devices import fpga_wiping
from accel.model.handles import MDEV, PciAddress
from accel.model.hardware import UNLOCATED, Unit
from accel.model.hostnames import same_host
from accel.model.messages import Report
from accel.model.profiles import Request
from accel.model.states import WANTED, ArqState, VanState
from accel.model.supply.placement_inventory import Publication

NEVER = datetime(1970, 1, 2)
NOT_YET_REPORTED = "it was imported, and its agent has not reported it yet"


@dataclass
class ImportSummary:
    new: Counter[str] = field(default_factory=Counter)
    earlier: Counter[str] = field(default_factory=Counter)
    problems: list[str] = field(default_factory=list)


def import_snapshot(tx: Transaction, estate: CyborgSnapshot) -> ImportSummary:
    tx.lock_hosts(tx.execute(sa.select(hosts.c.id)).scalars())
    work = _Import(tx)
    for profile in estate.profiles:
        if work.is_new("device profiles", profile.uuid):
            work.add_profile(profile)
    for device in estate.devices:
        if work.is_new("devices", device.uuid):
            work.add_device(device)
    for handle in estate.ownerless:
        if work.is_new("handles without an owner", handle.uuid):
            work.add_van(handle, "", Owner())
    for arq in estate.arqs:
        if work.is_new("accelerator requests", arq.uuid):
            work.add_arq(arq)
    return work.summary


class _Import:
    def __init__(self, tx: Transaction) -> None:
        self._tx = tx
        self.summary = ImportSummary()
        self._done = set(tx.execute(sa.select(tables.imported.c.uuid)).scalars())
        self._hosts: dict[str, int] = {
            name: row.id for row in tx.execute(sa.select(hosts)) for name in (row.name, row.node)
        }

    def is_new(self, kind: str, uuid: str) -> bool:
        if uuid in self._done:
            self.summary.earlier[kind] += 1
            return False
        self._tx.execute(tables.imported.insert(), {"uuid": uuid})
        self.summary.new[kind] += 1
        return True

    def add_profile(self, old: CyborgProfile) -> None:
        taken = (profiles.c.name == old.name) | (profiles.c.uuid == old.uuid)
        if self._tx.execute(sa.select(profiles.c.id).where(taken)).first():
            self._problem(
                "device profiles",
                old.uuid,
                f"accel has another device profile {old.name}; Cyborg's is left out.",
            )
            return
        self._tx.execute(
            profiles.insert(), {**vars(old), "created_at": old.created_at or self._tx.now}
        )

    def add_device(self, old: CyborgDevice) -> None:
        tx, host_id = self._tx, self._host(old.hostname)
        this = (devices.c.host_id == host_id) & (devices.c.address == old.address)
        if tx.execute(sa.select(devices.c.id).where(this)).first() is None:
            described = {
                name: getattr(old, name) for name in ("uuid", "address", "type", "vendor", "model")
            }
            blank = {"driver": "", "board_info": {}, "vendor_info": "", "serial": 0, "digest": ""}
            state = {
                "host_id": host_id,
                "enabled": True,
                "missing": True,
                "fault": NOT_YET_REPORTED,
            }
            tx.execute(devices.insert(), {**described, **blank, **state, "created_at": tx.now})
        # An agent that came first has given it another UUID.
        kept = {"uuid": old.uuid} if old.enabled else {"uuid": old.uuid, "enabled": False}
        tx.execute(devices.update().where(this), kept)
        if not old.enabled:
            deployable_store.mark_for_publish(tx, this)
        device = tx.execute(sa.select(devices).where(this)).one()
        for part in old.deployables:
            self._add_deployable(device.id, part, reported=bool(device.serial))
        # Cyborg keeps no record of who had it, and its PCI driver's FPGAs have another type.
        for account in deployable_store.load(tx, this):
            account.last_project = fpga_wiping.UNKNOWN_PROJECT
        tx.record_event("device.imported", hostname=old.hostname, subject=old.address)

    def add_arq(self, old: CyborgArq) -> None:
        tx = self._tx
        profile = tx.execute(
            sa.select(profiles.c.id).where(profiles.c.uuid == old.profile_uuid)
        ).scalar()
        owner = Owner(old.uuid, old.instance_uuid, old.project_id)
        account = old.handle and self._hold(old.handle, old.resource_class, owner)
        if profile is None:
            held = " Its unit stays reserved." if account else ""
            text = f"Request {old.uuid} is left out, as its profile is.{held}"
            self._problem("accelerator requests", old.uuid, text)
            return
        copied = ("uuid", "state", "group_id", "resource_class", "project_id", "fault")
        row = {
            name: getattr(old, name) for name in (*copied, "hostname", "rp_uuid", "instance_uuid")
        }
        row |= {"profile_id": profile, "created_at": old.created_at or tx.now, "updated_at": tx.now}
        if old.handle and old.instance_uuid:
            if account:
                taken = {each.slot for each in arqs.list_holding_units(tx, [old.instance_uuid])}
                slot = next(number for number in itertools.count() if number not in taken)
                row |= claims.bound_columns(account, old.handle.uuid, owner, slot)
                row |= {"state": old.state, "hostname": old.hostname}
            else:
                row |= {"state": ArqState.BIND_FAILED, "fault": "its handle could not be imported"}
        tx.execute(tables.arqs.insert(), row)

    def _hold(
        self, old: CyborgHandle, resource_class: str, owner: Owner
    ) -> StoredDeployable | None:
        """None unless the unit is now this owner's."""
        for account in deployable_store.load(self._tx, deployables.c.rp_uuid == old.rp_uuid):
            for van in (each for each in account.vans.values() if each.state in WANTED):
                if van.unit.uuid == old.uuid and van.owner == owner:
                    return account  # Reserved by an import that had to leave its request out.
                if old.handle.type != MDEV and _same_function(van.unit, old):
                    fault = f"accel has already given its function to VAN {van.unit.uuid}"
                    self.summary.problems.append(
                        f"Attach handle {old.uuid} has two owners: {fault}. It stays reserved; "
                        f"once no guest uses it, run `accel release --van {old.uuid}`."
                    )
                    self.add_van(replace(old, fault=fault), resource_class, Owner())
                    return None
        return self.add_van(old, resource_class, owner)

    def add_van(
        self, old: CyborgHandle, resource_class: str, owner: Owner
    ) -> StoredDeployable | None:
        tx = self._tx
        found = deployable_store.load(tx, deployables.c.rp_uuid == old.rp_uuid)
        used = tx.execute(sa.select(tables.vans.c.id).where(tables.vans.c.uuid == old.uuid)).first()
        if used or not found:
            why = "was imported before, for another owner" if used else "has no deployable"
            self.summary.problems.append(
                f"Attach handle {old.uuid} {why}; import into an empty database."
            )
            return None
        (account,) = found
        unit = Unit(
            uuid=old.uuid,
            deployable=account.row.name,
            place=UNLOCATED,
            handle=old.handle,
            restorable=old.restorable,
        )
        van = Van(VanState.READY, Request(resource_class), unit, owner, None, old.fault)
        account.add_van(replace(van, by_nova=owner.arq_uuid is not None), "imported")
        account.save()
        return account

    def _host(self, name: str) -> int:
        """Cyborg names a host as the hypervisor does, which need not be as its agent does."""
        if name not in self._hosts:
            alike = {number for known, number in self._hosts.items() if same_host(known, name)}
            unheard = Report(host=name, node=name, boot_id="", serial=0, addresses=())
            self._hosts[name] = (
                alike.pop() if len(alike) == 1 else reports.add_host(self._tx, unheard, NEVER)
            )
        return self._hosts[name]

    def _add_deployable(self, device_id: int, old: CyborgDeployable, *, reported: bool) -> None:
        tx, this = self._tx, deployables.c.rp_uuid == old.rp_uuid
        if not deployable_store.load(tx, this) and not reported:
            publication = codec.dump(Publication(own_traits=tuple(old.function_traits)))
            deployable_names.add_imported(
                tx, device_id, old.name, uuid=old.uuid, rp_uuid=old.rp_uuid, publication=publication
            )
        found = deployable_store.load(tx, this & (deployables.c.device_id == device_id))
        if not found:
            self.summary.problems.append(
                f"Deployable {old.name} is not what accel has for its device; "
                "import into an empty database, before any agent starts."
            )
            return
        tx.execute(deployables.update().where(this), {"uuid": old.uuid})
        kept = [each for each in old.attributes if not (reported and each.from_driver)]
        if fitting := [each for each in kept if max(len(each.key), len(each.value)) <= 255]:
            stamp = {"created_at": tx.now, "deployable_id": found[0].row.id}
            tx.execute(tables.attributes.insert(), [vars(each) | stamp for each in fitting])
        for each in set(kept) - set(fitting):
            self.summary.problems.append(
                f"Attribute {each.uuid} is over 255 characters, and is left out."
            )
        attributes.load_overrides(tx, found[0])

    def _problem(self, kind: str, uuid: str, text: str) -> None:
        """It can be imported once the cause is mended."""
        self.summary.new[kind] -= 1
        self.summary.problems.append(text)
        self._tx.execute(tables.imported.delete().where(tables.imported.c.uuid == uuid))


def _same_function(unit: Unit, old: CyborgHandle) -> bool:
    if unit.handle is None or unit.uuid == old.uuid:
        return False
    try:
        return PciAddress.of(unit.handle.info) == PciAddress.of(old.handle.info)
    except (ValueError, LookupError):
        return False
