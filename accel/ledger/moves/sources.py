"""Reads what an instance holds, and makes from it the bindings that a move asks for."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any
from uuid import uuid4

import sqlalchemy as sa

from accel.db import tables
from accel.db.json_columns import parsed
from accel.errors import Conflict, NotFound
from accel.ledger.allocation import bind_options
from accel.ledger.allocation.arqs import ARQ
from accel.ledger.allocation.bindings import BINDING, MOVING_TO, NewBinding
from accel.ledger.inventory import profiles
from accel.ledger.transaction import Transaction
from accel.model.hardware import Image, Unit
from accel.model.profiles import Group, ImageQuery, Request, parse_groups
from accel.model.records import BindingOptions, ProfileRecord
from accel.model.scheduling.planner import BindRequest

FindImage = Callable[[ImageQuery], tuple[Image, ...]]

ARQS = (
    sa.select(
        *ARQ["binding_uuid", "group_id", "resource_class", "project_id", "van_uuid"],
        *ARQ["incoming", "host_id", "hostname"],
        BINDING.profile_name,
        parsed(BINDING.request, BindingOptions).label("options"),
        MOVING_TO,
        parsed(tables.vans.c.request, Request),
        parsed(tables.vans.c.unit, Unit),
    )
    .select_from(
        tables.arqs.outerjoin(tables.bindings, BINDING.uuid == ARQ.binding_uuid).outerjoin(
            tables.vans, tables.vans.c.uuid == ARQ.van_uuid
        )
    )
    .order_by(ARQ.id)
)


class HasScheduler(Conflict):
    """The instance is Nova's or Kubernetes', which must move it. `reasons` says how."""

    def __init__(self, instance: str, reason: str) -> None:
        super().__init__(f"Cannot move instance {instance}: {reason}.", [reason])


@dataclass(frozen=True)
class OldBinding:
    """A binding that holds units, and that nothing replaces yet."""

    uuid: str
    profile: ProfileRecord
    """As it was when the binding was made."""
    options: BindingOptions
    units: Sequence[sa.Row[Any]]
    """Its rows of `ARQS` that have a VAN."""


@dataclass(frozen=True)
class Source:
    """What an instance has yet to move."""

    instance: str
    project: str | None
    host_id: int
    hostname: str
    destination: str | None
    """The host to which it has begun to move, if any."""
    has_failed: bool
    """A bind at the destination has failed."""
    bindings: Sequence[OldBinding]


@dataclass(frozen=True)
class Replacement:
    new: NewBinding
    alternatives: Sequence[BindRequest]
    """The requests to try in turn. The last is the least strict."""


def read(tx: Transaction, instance: str) -> Source:
    """Return what an instance has to move. Raise if it has no units, or accel may not move it."""
    rows = tx.execute(ARQS.where(ARQ.instance_uuid == instance, tx.visible(tables.arqs))).all()
    held = [row for row in rows if row.van_uuid]
    if not held:
        raise NotFound(f"Instance {instance} holds no units, so it has nothing to move.")
    _require_no_scheduler(instance, held)
    incoming = [row for row in rows if row.incoming]
    destination = incoming[0].hostname if incoming else None
    units_of = defaultdict(list)
    for row in held:
        if not (row.moving_to or row.hostname == destination):
            units_of[row.binding_uuid].append(row)
    old = [
        OldBinding(
            uuid, profiles.get_for_move(tx, units[0].profile_name, uuid), units[0].options, units
        )
        for uuid, units in units_of.items()
    ]
    first = min(held, key=lambda row: row.incoming)
    failed = not all(row.van_uuid for row in incoming)
    return Source(
        instance, first.project_id, first.host_id, first.hostname, destination, failed, old
    )


def replacements(source: Source, find_image: FindImage, *, spread: bool) -> list[Replacement]:
    """Return a new binding for each old one. `find_image` may use the network."""
    found = []
    for old in source.bindings:
        # The lease comes from the old binding, and its host and card are what the move leaves.
        options = replace(old.options, hostname=None, deployable_uuid=None, duration=None)
        groups = parse_groups(old.profile.groups)
        request = BindRequest(
            old.profile.name,
            [_unit_requests(old, index, group, find_image) for index, group in enumerate(groups)],
            spread=spread,
            group_numbers=[group.number for group in groups],
        )
        new = NewBinding(str(uuid4()), source.instance, old.profile, options, old.uuid)
        found.append(Replacement(new, bind_options.alternatives(request, options)))
    return found


def _require_no_scheduler(instance: str, held: Sequence[sa.Row[Any]]) -> None:
    if any(row.binding_uuid is None for row in held):
        raise HasScheduler(
            instance,
            "it is Nova's server, so Nova chooses its host; use `openstack server shelve "
            f"--offload {instance}`, and then `openstack server unshelve {instance}`",
        )
    if any(row.options.scheduler for row in held):
        raise HasScheduler(
            instance,
            "it is a pod's, so Kubernetes chooses its host; "
            "use `kubectl drain` on its node, or cordon that and delete the pod",
        )


def _unit_requests(
    old: OldBinding, index: int, group: Group, find_image: FindImage
) -> list[Request]:
    """Return the requests for the units of one of the binding's groups.

    They keep their bitstreams: under the same name, the caller might find another project's.
    """
    units = [row for row in old.units if row.group_id == index]
    images = {}
    if group.image:
        images[group.image] = () if units else find_image(group.image)
    owner, types = old.units[0].request.owner, old.options.handle_types
    requests = [group.request(name, images, owner, types) for name in group.classes()]
    if not units:
        return requests
    # Not the profile's: its owner may have loaded another bitstream, here or before a move.
    kept, function_id = units[0].request.images, units[0].request.function_id
    if len(units) == 1 and units[0].unit.programmings and (image := units[0].unit.place.image):
        kept, function_id = (image,), None
    return [replace(each, images=kept, function_id=function_id) for each in requests]
