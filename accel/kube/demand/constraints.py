"""Narrows a claim's requests to the cards that together meet its `matchAttribute` constraints."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import islice

from accel.client.kube_supply import SupplyDeployable
from accel.kube.inventory import DeviceGroup, partition_attribute
from accel.model.scheduling.assignments import NOVA
from accel.model.topology import Partitioning

MAX_STEPS = 200
"""Of the search, which any tenant's claim can start."""
MAX_ALTERNATIVES = 64


@dataclass(frozen=True)
class Need:
    """The units that one request needs, and the groups that may provide them."""

    amount: int
    groups: Sequence[DeviceGroup]

    def with_value(self, attribute: str, value: object) -> "Need":
        return replace(
            self, groups=[g for g in self.groups if g.attributes.get(attribute) == value]
        )


@dataclass(frozen=True)
class Constraint:
    """The devices of some requests must have one value of an attribute."""

    attribute: str
    requests: Collection[str]
    """The keys of those that accel serves."""
    shared: bool = False
    """Another driver serves a further request, so the scheduler may need any value."""


Needs = Mapping[str, Need]
"""By the key of each demand."""


def narrow(needs: Needs, constraints: Sequence[Constraint]) -> Needs | None:
    """Return the needs with only the groups that meet the constraints, or None if none are free.

    Units that must be one partition are narrowed to one, also without a constraint.
    """
    constraints = [*constraints, *_partition_constraints(needs)]
    if not constraints:
        return needs
    own = [each for each in constraints if not each.shared]
    found = next(filter(None, islice(_search(needs, own), MAX_STEPS)), None)
    for each in constraints:
        if found and each.shared:
            found = _for_each_value(found, each)
    return found


def _partition_constraints(needs: Needs) -> list[Constraint]:
    required = {
        key: need.amount
        for key, need in needs.items()
        if all(group.offer.partitioning == Partitioning.REQUIRED for group in need.groups)
    }
    size = sum(required.values())
    return [Constraint(partition_attribute(size), required)] if size > 1 else []


def _search(needs: Needs, constraints: Sequence[Constraint]) -> Iterator[Needs | None]:
    """Yield each way to meet the constraints, and None for every other step."""
    if not constraints:
        yield needs
        return
    for narrowed in _choices(needs, constraints[0]).values():
        yield None
        yield from _search(narrowed, constraints[1:])


def _choices(needs: Needs, constraint: Constraint) -> dict[object, Needs]:
    """Return the narrowed needs for each value that has room. Cards already on offer come first."""
    attribute, keys = constraint.attribute, [key for key in constraint.requests if key in needs]
    groups = sorted((g for key in keys for g in needs[key].groups), key=lambda g: not g.is_open)
    values = dict.fromkeys(g.attributes[attribute] for g in groups if attribute in g.attributes)
    narrowed = {
        value: {**needs, **{key: needs[key].with_value(attribute, value) for key in keys}}
        for value in values
    }
    return {value: each for value, each in narrowed.items() if _has_room(each)}


def _for_each_value(needs: Needs, constraint: Constraint) -> Needs | None:
    """Return the needs with the constraint's requests repeated for every value that has room.

    accel cannot see which of another driver's devices is free, so it opens a card for each value.
    """
    if not any(key in needs for key in constraint.requests):  # Another constraint has done so.
        return needs
    repeated = {
        f"{key}/{value}": narrowed[key]
        for value, narrowed in _choices(needs, constraint).items()
        for key in constraint.requests
        if key in needs
    }
    if len(needs) + len(repeated) > MAX_ALTERNATIVES:
        return needs
    others = {key: need for key, need in needs.items() if key not in constraint.requests}
    return others | repeated if repeated else None


def _can_be_supplied(deployable: SupplyDeployable) -> bool:
    """Return whether Kubernetes could get its free units. Nova keeps all of a card in use."""
    in_use = any(offer.free < offer.total for offer in deployable.possible)
    return not (deployable.unavailable or (in_use and deployable.scheduler == NOVA))


def _has_room(needs: Needs) -> bool:
    """Return whether each need's groups have enough free units, with the needs that share them."""
    names = {key: {group.name for group in need.groups} for key, need in needs.items()}
    for key, need in needs.items():
        free: dict[str, int] = {}
        for group in need.groups:  # A deployable is one type at a time.
            if _can_be_supplied(group.deployable):
                uuid = group.deployable.uuid
                free[uuid] = max(free.get(uuid, 0), group.offer.free)
        if sum(free.values()) < sum(needs[k].amount for k in needs if names[k] <= names[key]):
            return False
    return True
