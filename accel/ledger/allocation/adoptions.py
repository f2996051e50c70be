"""Adoption: gives VANs that have no owner to an instance. The hardware is not touched."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import sqlalchemy as sa

from accel.db import tables
from accel.errors import Conflict, Invalid
from accel.ledger import deployable_store
from accel.ledger.allocation import arqs, bindings, claims, displacement, releases, vans
from accel.ledger.deployable_store import Owner, StoredDeployable, Van
from accel.ledger.inventory import profiles
from accel.ledger.inventory.profiles import get as get_profile
from accel.ledger.transaction import Transaction
from accel.model import arq_uuids
from accel.model.hardware import UNLOCATED
from accel.model.profiles import MAX_UNITS, Images, parse_groups
from accel.model.records import BindingOptions, ProfileRecord
from accel.model.scheduling import adoption
from accel.model.scheduling.adoption import ExistingUnit, WantedUnit
from accel.model.scheduling.assignments import NOVA
from accel.model.states import WANTED, ArqState

ARQ = tables.arqs.c


@dataclass(frozen=True, kw_only=True)
class Adoption:
    """A request to give unowned VANs to an instance, as if it had bound the profile."""

    van_uuids: Sequence[str]
    """All the units of the profile."""
    instance_uuid: str
    project_id: str
    profile: ProfileRecord
    images: Images
    scheduler: str | None
    binding_uuid: str | None
    """None for Nova, which has ARQs but no bindings."""


def adopt(tx: Transaction, new: Adoption) -> None:
    """Give the VANs their owner, and the ARQs and binding that a bind would have written."""
    held = _lock_vans(tx, new.van_uuids)
    if all(_is_adopted(van, new) for _, van in held):
        _require_same_profile(tx, held, new)
        return  # A repeated call.
    for deployable, van in held:
        _require_adoptable(deployable, van)
    get_profile(tx, new.profile.uuid)  # It may have been deleted since it was read.
    rows = arqs.new_rows(tx, new.profile)
    if len(rows) != len(held):
        raise Conflict(
            f"Profile {new.profile.name} asks for {len(rows)} units, not {len(held)}; "
            "adopt all the VANs of one bind together."
        )
    displacement.free_instance(tx, new.instance_uuid, new.project_id)
    wanted = _wanted_units(new)
    existing = [_existing_unit(*each) for each in held]
    order = adoption.match_units(existing, wanted)
    host = held[0][0].row
    slots = claims.free_slots({row.slot for row in _check_other_arqs(tx, new, host.host_id)})
    if new.binding_uuid:
        options = BindingOptions(scheduler=new.scheduler)
        binding = bindings.NewBinding(new.binding_uuid, new.instance_uuid, new.profile, options)
        bindings.add_adopted(tx, binding, host.hostname, new.project_id, len(rows))
        rows[0]["uuid"] = arq_uuids.first_arq_uuid(new.binding_uuid, new.instance_uuid)
    new_claims = []
    for row, each, index in zip(rows, wanted, order, strict=True):
        deployable, van = held[index]
        # A VAN has its offer's class, also when the profile says `GPU`.
        resource_class = existing[index].resource_class or each.request.resource_class
        adopted = replace(
            van,
            request=replace(each.request, resource_class=resource_class),
            owner=Owner(row["uuid"], new.instance_uuid, new.project_id),
            by_nova=new.scheduler == NOVA,
            request_id=tx.caller.request_id,
        )
        row.update(
            state=ArqState.BOUND, fault=van.fault, updated_at=tx.now, binding_uuid=new.binding_uuid
        )
        new_claims.append(claims.Claim(deployable, adopted, claims.ClaimedArq(next(slots), row)))
    claims.write(tx, new_claims)


def list_providers(tx: Transaction, van_uuids: Sequence[str]) -> list[str]:
    """Return the UUIDs of the resource providers that these VANs are on."""
    query = sa.select(tables.deployables.c.rp_uuid).join(tables.vans).distinct()
    return list(tx.execute(query.where(tables.vans.c.uuid.in_(van_uuids))).scalars())


def _lock_vans(tx: Transaction, uuids: Sequence[str]) -> list[tuple[StoredDeployable, Van]]:
    """Lock the VANs, and return each with its deployable. Raise unless all are on one host."""
    records = [vans.get(tx, uuid) for uuid in uuids]
    if len(hosts := sorted({record.hostname for record in records})) > 1:
        raise Invalid(f"van_uuids: an instance is on one host, not on {' and '.join(hosts)}.")
    chosen = tables.deployables.c.uuid.in_({record.deployable_uuid for record in records})
    locked = deployable_store.lock(tx, chosen)
    live = {
        uuid: (deployable, van) for deployable in locked for uuid, van in deployable.vans.items()
    }
    for uuid in uuids:
        if uuid not in live or live[uuid][1].state not in WANTED:
            raise Conflict(f"VAN {uuid} has been released; bind the profile anew.")
    return [live[uuid] for uuid in uuids]


def _is_adopted(van: Van, new: Adoption) -> bool:
    """Return whether the VAN already belongs to the adoption's instance and project."""
    return (van.owner.instance_uuid, van.owner.project_id) == (new.instance_uuid, new.project_id)


def _require_same_profile(
    tx: Transaction, held: Sequence[tuple[StoredDeployable, Van]], new: Adoption
) -> None:
    """Raise Conflict if the VANs were bound or adopted with another profile."""
    chosen = ARQ.uuid.in_([van.owner.arq_uuid for _, van in held])
    query = sa.select(ARQ.van_uuid, profiles.NAME.label("name")).join(tables.profiles).where(chosen)
    for row in tx.execute(query):
        if row.name != new.profile.name:
            raise Conflict(
                f"Instance {new.instance_uuid} already has VAN {row.van_uuid} with profile "
                f"{row.name}, not {new.profile.name}; a VAN keeps its profile "
                "until it is released."
            )


def _require_adoptable(deployable: StoredDeployable, van: Van) -> None:
    """Raise Conflict unless the VAN has no owner, and a known place that no other VAN has."""
    uuid, owner = van.unit.uuid, van.owner.instance_uuid
    if not van.unowned:
        whose = f"belongs to instance {owner}" if owner else "is only loading a bitstream"
        raise Conflict(f"VAN {uuid} {whose}; only a VAN without an owner can be adopted.")
    if van.unit.place == UNLOCATED:
        raise Conflict(f"VAN {uuid} was imported, and its agent has not found it on the card.")
    for other in deployable.vans.values():
        if other is not van and other.state in WANTED and other.unit.place.overlaps(van.unit.place):
            raise Conflict(
                f"VAN {other.unit.uuid} has the place of VAN {uuid} too; "
                "try again once its agent has answered, or release one of them."
            )


def _existing_unit(deployable: StoredDeployable, van: Van) -> ExistingUnit:
    """Describe a VAN for `adoption.match_units`."""
    spec = deployable.spec.with_traits(deployable.overrides.all_traits)
    offer = spec.offer(van.unit.place.offer)
    return ExistingUnit(van.unit, offer, (offer or van.request).resource_class)


def _wanted_units(new: Adoption) -> list[WantedUnit]:
    """Describe each unit of the adoption's profile for `adoption.match_units`."""
    by_nova, wanted = new.scheduler == NOVA, []
    for group in parse_groups(new.profile.groups):
        for name in group.classes():
            request = group.request(name, new.images, new.instance_uuid)
            request = replace(request, scheduler=None if by_nova else new.scheduler)
            wanted.append(WantedUnit(group.number, request, group.image))
    return wanted


def _check_other_arqs(tx: Transaction, new: Adoption, host_id: int) -> Sequence[sa.Row[Any]]:
    """Return the instance's ARQs that hold units, or raise Conflict if they bar the adoption.

    For a Nova server, its failed ARQs are deleted first.
    """
    instance = new.instance_uuid
    if new.scheduler == NOVA:
        # Those of a bind that the backup still has would keep the server from starting.
        failed = (ARQ.instance_uuid == instance) & arqs.FAILED_UNDER_NOVA
        releases.force_delete(tx, failed, "arq.orphaned")
    others = arqs.list_holding_units(tx, [instance])
    release = f"if they are from before the backup, `accel release --instance {instance} --force`"
    if any(row.incoming for row in others):
        raise Conflict(f"Instance {instance} is being moved; confirm or revert the move first.")
    if others and (new.scheduler == NOVA or others[0].host_id != host_id):
        raise Conflict(f"Instance {instance} already has units on {others[0].hostname}; {release}.")
    if len(others) + len(new.van_uuids) > MAX_UNITS:
        raise Conflict(f"An instance may hold {MAX_UNITS} units, and {instance} has {len(others)}.")
    return others
