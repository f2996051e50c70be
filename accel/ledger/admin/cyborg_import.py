"""Imports Cyborg's records into the ledger. Nothing is imported twice, even once deleted.

Hosts and devices start as placeholders, which their agents' first reports fill in.
"""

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
MAX_LENGTH = 255
"""Of an attribute's key or value."""
NOT_YET_REPORTED = "it was imported, and its agent has not reported it yet"


@dataclass
class ImportSummary:
    new: Counter[str] = field(default_factory=Counter)
    """How many records of each kind this run has imported."""
    earlier: Counter[str] = field(default_factory=Counter)
    """How many it has skipped, as an earlier run imported them."""
    problems: list[str] = field(default_factory=list)


def import_snapshot(tx: Transaction, snapshot: CyborgSnapshot) -> ImportSummary:
    """Write the profiles, devices, units and requests of Cyborg's that are not yet imported."""
    tx.lock_hosts(tx.execute(sa.select(hosts.c.id)).scalars())
    importer = _Importer(tx)
    for profile in snapshot.profiles:
        if importer.mark_imported("device profiles", profile.uuid):
            importer.add_profile(profile)
    for device in snapshot.devices:
        if importer.mark_imported("devices", device.uuid):
            importer.add_device(device)
    for handle in snapshot.ownerless:
        if importer.mark_imported("handles without an owner", handle.uuid):
            importer.add_van(handle, "", Owner())
    for arq in snapshot.arqs:
        if importer.mark_imported("accelerator requests", arq.uuid):
            importer.add_arq(arq)
    return importer.summary


class _Importer:
    """One run of the import, within one transaction."""

    def __init__(self, tx: Transaction) -> None:
        self._tx = tx
        self.summary = ImportSummary()
        self._done = set(tx.execute(sa.select(tables.imported.c.uuid)).scalars())
        self._hosts: dict[str, int] = {
            name: row.id for row in tx.execute(sa.select(hosts)) for name in (row.name, row.node)
        }

    def mark_imported(self, kind: str, uuid: str) -> bool:
        """Mark a record as imported and count it. Return False if an earlier run imported it."""
        if uuid in self._done:
            self.summary.earlier[kind] += 1
            return False
        self._tx.execute(tables.imported.insert(), {"uuid": uuid})
        self.summary.new[kind] += 1
        return True

    def add_profile(self, old: CyborgProfile) -> None:
        """Add a device profile, unless accel has one with its name or UUID."""
        taken = (profiles.c.name == old.name) | (profiles.c.uuid == old.uuid)
        if self._tx.execute(sa.select(profiles.c.id).where(taken)).first():
            self._skip(
                "device profiles",
                old.uuid,
                f"accel has another device profile {old.name}; Cyborg's is left out.",
            )
            return
        self._tx.execute(
            profiles.insert(), {**vars(old), "created_at": old.created_at or self._tx.now}
        )

    def add_device(self, old: CyborgDevice) -> None:
        """Add a device and its deployables, or give Cyborg's UUIDs to those already reported."""
        tx, host_id = self._tx, self._find_or_add_host(old.hostname)
        this = (devices.c.host_id == host_id) & (devices.c.address == old.address)
        if tx.execute(sa.select(devices.c.id).where(this)).first() is None:
            placeholder = {
                **{n: getattr(old, n) for n in ("uuid", "address", "type", "vendor", "model")},
                "driver": "",
                "board_info": {},
                "vendor_info": "",
                "serial": 0,
                "digest": "",
                "created_at": tx.now,
                "host_id": host_id,
                "enabled": True,
                "missing": True,
                "fault": NOT_YET_REPORTED,
            }
            tx.execute(devices.insert(), placeholder)
        # An agent that came first has given it another UUID.
        kept = {"uuid": old.uuid} if old.enabled else {"uuid": old.uuid, "enabled": False}
        tx.execute(devices.update().where(this), kept)
        if not old.enabled:
            deployable_store.mark_for_publish(tx, this)
        device = tx.execute(sa.select(devices).where(this)).one()
        for part in old.deployables:
            self._add_deployable(device.id, part, reported=bool(device.serial))
        # Cyborg keeps no record of who had it, and its PCI driver's FPGAs have another type.
        for deployable in deployable_store.load(tx, this):
            deployable.last_project = fpga_wiping.UNKNOWN_PROJECT
        tx.record_event("device.imported", hostname=old.hostname, subject=old.address)

    def add_arq(self, old: CyborgArq) -> None:
        """Add an accelerator request, with a VAN for its attach handle if it is bound."""
        tx = self._tx
        profile = tx.execute(
            sa.select(profiles.c.id).where(profiles.c.uuid == old.profile_uuid)
        ).scalar()
        owner = Owner(old.uuid, old.instance_uuid, old.project_id)
        deployable = old.handle and self._reserve_unit(old.handle, old.resource_class, owner)
        if profile is None:
            held = " Its unit stays reserved." if deployable else ""
            text = f"Request {old.uuid} is left out, as its profile is.{held}"
            self._skip("accelerator requests", old.uuid, text)
            return
        copied = ("uuid", "state", "group_id", "resource_class", "project_id", "fault")
        row = {
            name: getattr(old, name) for name in (*copied, "hostname", "rp_uuid", "instance_uuid")
        }
        row |= {"profile_id": profile, "created_at": old.created_at or tx.now, "updated_at": tx.now}
        if old.handle and old.instance_uuid:
            if deployable:
                taken = {each.slot for each in arqs.list_holding_units(tx, [old.instance_uuid])}
                slot = next(claims.free_slots(taken))
                row |= claims.bound_columns(deployable, old.handle.uuid, owner, slot)
                row |= {"state": old.state, "hostname": old.hostname}
            else:
                row |= {"state": ArqState.BIND_FAILED, "fault": "its handle could not be imported"}
        tx.execute(tables.arqs.insert(), row)

    def _reserve_unit(
        self, old: CyborgHandle, resource_class: str, owner: Owner
    ) -> StoredDeployable | None:
        """Give an attach handle a VAN of this owner's, and return its deployable.

        Return None if that fails. If accel has given the PCI function away, the VAN gets no owner.
        """
        for deployable in deployable_store.load(self._tx, deployables.c.rp_uuid == old.rp_uuid):
            for van in (each for each in deployable.vans.values() if each.state in WANTED):
                if van.unit.uuid == old.uuid and van.owner == owner:
                    return deployable  # Reserved by an import that had to leave its request out.
                if old.handle.type != MDEV and _has_same_pci_function(van.unit, old):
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
        """Add a ready VAN for an attach handle. Return its deployable, or None on a problem."""
        tx = self._tx
        found = deployable_store.load(tx, deployables.c.rp_uuid == old.rp_uuid)
        used = tx.execute(sa.select(tables.vans.c.id).where(tables.vans.c.uuid == old.uuid)).first()
        if used or not found:
            why = "was imported before, for another owner" if used else "has no deployable"
            self.summary.problems.append(
                f"Attach handle {old.uuid} {why}; import into an empty database."
            )
            return None
        (deployable,) = found
        unit = Unit(
            uuid=old.uuid,
            deployable=deployable.row.name,
            place=UNLOCATED,
            handle=old.handle,
            restorable=old.restorable,
        )
        van = Van(VanState.READY, Request(resource_class), unit, owner, None, old.fault)
        deployable.add_van(replace(van, by_nova=owner.arq_uuid is not None), "imported")
        deployable.save()
        return deployable

    def _find_or_add_host(self, name: str) -> int:
        """Return the id of the host with this name, adding a placeholder if there is none.

        Cyborg names a host as the hypervisor does, which need not be as its agent does.
        """
        if name not in self._hosts:
            matches = {number for known, number in self._hosts.items() if same_host(known, name)}
            if len(matches) == 1:
                self._hosts[name] = matches.pop()
            else:
                blank = Report(host=name, node=name, boot_id="", serial=0, addresses=())
                self._hosts[name] = reports.add_host(self._tx, blank, NEVER)
        return self._hosts[name]

    def _add_deployable(self, device_id: int, old: CyborgDeployable, *, reported: bool) -> None:
        """Add a deployable and its attributes. `reported`: its agent has described the device."""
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
        if fitting := [each for each in kept if max(len(each.key), len(each.value)) <= MAX_LENGTH]:
            stamp = {"created_at": tx.now, "deployable_id": found[0].row.id}
            tx.execute(tables.attributes.insert(), [vars(each) | stamp for each in fitting])
        for each in set(kept) - set(fitting):
            self.summary.problems.append(
                f"Attribute {each.uuid} is over {MAX_LENGTH} characters, and is left out."
            )
        attributes.load_overrides(tx, found[0])

    def _skip(self, kind: str, uuid: str, text: str) -> None:
        """Note why a record is left out, and unmark it, so that a later run can import it."""
        self.summary.new[kind] -= 1
        self.summary.problems.append(text)
        self._tx.execute(tables.imported.delete().where(tables.imported.c.uuid == uuid))


def _has_same_pci_function(unit: Unit, old: CyborgHandle) -> bool:
    """Whether a unit other than the handle's own has the handle's PCI address."""
    if unit.handle is None or unit.uuid == old.uuid:
        return False
    try:
        return PciAddress.of(unit.handle.info) == PciAddress.of(old.handle.info)
    except (ValueError, LookupError):
        return False
