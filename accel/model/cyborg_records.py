"""Cyborg's records, as they are read for the import. Every UUID is kept."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime

from accel.model.handles import Handle
from accel.model.states import ArqState


@dataclass(frozen=True, kw_only=True)
class CyborgProfile:
    uuid: str
    name: str
    description: str | None
    groups: Sequence[Mapping[str, str]]
    created_at: datetime | None


@dataclass(frozen=True, kw_only=True)
class CyborgAttribute:
    uuid: str
    key: str
    value: str
    from_driver: bool


@dataclass(frozen=True, kw_only=True)
class CyborgDeployable:
    uuid: str
    name: str
    rp_uuid: str
    attributes: Sequence[CyborgAttribute]
    function_traits: Sequence[str]
    """Traits of its provider that stop being true when it is programmed again."""


@dataclass(frozen=True, kw_only=True)
class CyborgDevice:
    uuid: str
    hostname: str
    address: str
    type: str
    vendor: str
    model: str
    enabled: bool
    deployables: Sequence[CyborgDeployable]


@dataclass(frozen=True, kw_only=True)
class CyborgHandle:
    """An attach handle that is in use. If it has a fault, its owner is not known."""

    uuid: str
    rp_uuid: str
    handle: Handle
    fault: str | None = None
    restorable: bool = True
    """False if Cyborg programmed its region, which accel then cannot do again."""


@dataclass(frozen=True, kw_only=True)
class CyborgArq:
    uuid: str
    state: ArqState
    profile_uuid: str
    group_id: int
    resource_class: str
    project_id: str | None
    created_at: datetime | None
    hostname: str | None = None
    rp_uuid: str | None = None
    instance_uuid: str | None = None
    handle: CyborgHandle | None = None
    fault: str | None = None


@dataclass
class CyborgSnapshot:
    """All that can be imported from Cyborg's database, and what to tell the operator about it."""

    profiles: list[CyborgProfile] = field(default_factory=list)
    devices: list[CyborgDevice] = field(default_factory=list)
    arqs: list[CyborgArq] = field(default_factory=list)
    ownerless: list[CyborgHandle] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
