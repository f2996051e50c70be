"""What the services tell each other. Any message may be lost, late or repeated."""

import hashlib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from datetime import datetime
from typing import Protocol

from accel.model.devices.drives import StorageOrder, StorageReport
from accel.model.hardware import Device, Image, Skipped, Unit
from accel.model.states import Outcome


@dataclass(frozen=True)
class Wake:
    """API to conductor: these deployables have changed in the ledger."""

    deployables: tuple[int, ...]
    urgent: bool = True
    """False if nobody waits for the change, so that it may be held to go with the next."""


@dataclass(frozen=True, kw_only=True)
class Apply:
    """Conductor to agent: all that a deployable should hold, and should give up."""

    address: str
    deployable: str
    generation: int
    boot_id: str | None = None
    """The boot that it is for. Other machines with the host's name ignore it."""
    journal_id: str | None = None
    """As the device was last reported. It shows that the order is newer than that journal."""
    wanted: tuple[Unit, ...] = ()
    released: tuple[Unit, ...] = ()
    storage: StorageOrder | None = None
    unconfirmed: tuple[str, ...] = ()
    """The wanted units whose handles may be from before their present bitstream."""
    private: bool = False
    """As far as the ledger knows, it holds a tenant's bitstream."""
    projects: Mapping[str, str] = field(default_factory=dict)
    """The project of each unit of an FPGA."""
    last_project: str | None = None
    """As far as the ledger knows, the project whose data is in an FPGA's memory."""
    requests: Mapping[str, str] = field(default_factory=dict)
    """By unit, the id of the API request that waits for it. It is only for the log."""
    marked_clean: Mapping[str, int] = field(default_factory=dict)
    """The quarantined units that an admin has declared clean, each with the generation of that."""


@dataclass(frozen=True, kw_only=True)
class StrictApply(Apply):
    """The same order, as a kind that is unknown to the agents that would not check its boot id."""


@dataclass(frozen=True)
class UnitReport:
    """How far the agent has got with one unit."""

    unit: Unit
    outcome: Outcome
    fault: str | None = None
    seconds: float = 0
    """How long its driver took to make it."""


@dataclass(frozen=True, kw_only=True)
class DeployableReport:
    """A deployable's units, as of the last order that the agent accepted."""

    name: str
    generation: int = 0
    units: tuple[UnitReport, ...] = ()
    loaded: Image | None = None
    wiped: bool = False
    last_project: str | None = None
    """The project whose data is in an FPGA's memory. None if it is wiped, or that is not known."""


@dataclass(frozen=True, kw_only=True)
class DeviceReport:
    """A device as it was last seen. With a fault, it takes no new units."""

    driver: str
    device: Device
    deployables: tuple[DeployableReport, ...]
    storage: StorageReport | None = None
    journal_id: str | None = None
    """Set if the agent has had to replace the device's journal."""
    missing: bool = False
    fault: str | None = None
    digest: str = ""


@dataclass(frozen=True, kw_only=True)
class Report:
    """Agent to conductor: the state of some devices, and the addresses of all."""

    host: str
    node: str
    boot_id: str
    serial: int
    """Rises with each report, so that a late one can be recognized."""
    addresses: tuple[str, ...]
    skipped: tuple[Skipped, ...] = ()
    devices: tuple[DeviceReport, ...] = ()
    routine: bool = False
    """No bind is known to wait for it."""
    checks_boot_id: bool = False
    """Its agent ignores the orders for other boots, and answers probes."""
    previous_boot_id: str | None = None


@dataclass(frozen=True)
class Heartbeat:
    """Agent to conductor: alive, and in the state that has this digest."""

    host: str
    digest: str
    wants_answer: bool = False
    boot_id: str | None = None
    previous_boot_id: str | None = None
    probe: str | None = None
    """The token of the probe that it answers."""
    stopping: bool = False
    """The agent is about to exit."""


@dataclass(frozen=True)
class Probe:
    """Conductor to every agent with a host's name: show that you are running."""

    token: str


@dataclass(frozen=True)
class Acknowledge:
    """Conductor to agent: the ledger knows the state that has this digest."""

    digest: str


@dataclass(frozen=True)
class Resync:
    """Conductor to agent: report everything, with a serial above this one."""

    serial: int


@dataclass(frozen=True)
class Unknown:
    """Conductor to agent: the ledger has forgotten this device, so omit it while it is missing."""

    address: str


@dataclass(frozen=True, kw_only=True)
class CheckUse:
    """Conductor to agent: say whether anything has this binding's units open. Change nothing."""

    binding: str
    asked_at: datetime
    """By the ledger's clock. It tells the answer from those to earlier questions."""
    boot_id: str
    """The boot that it is for. Other machines with the host's name ignore it."""
    units: Mapping[str, tuple[str, ...]]
    """The units' UUIDs, by the address of their device."""


@dataclass(frozen=True, kw_only=True)
class UseReport:
    """Agent to conductor: the answer to a `CheckUse`, for all its units."""

    host: str
    binding: str
    asked_at: datetime
    in_use: str | None
    """Why a unit is or may be open. None only if the drivers have found them all unused."""


ToConductor = Wake | Report | Heartbeat | UseReport
ToAgent = Apply | StrictApply | Probe | Acknowledge | Resync | Unknown | CheckUse


class MessageTransport(Protocol):
    """Sends messages between the services, without blocking and without raising."""

    def to_conductor(self, message: ToConductor) -> None: ...

    def to_agent(self, host: str, message: ToAgent) -> None: ...


def host_digest(node: str, boot_id: str, skipped: Iterable[Skipped], devices: Iterable[str]) -> str:
    """Return a hash of a host's reported state. `devices` are the digests of its devices.

    The agent and the ledger each work it out, and theirs differ when a report was lost.
    """
    parts = [node, boot_id, *(f"{s.driver} {s.address} {s.reason}" for s in skipped)]
    return hashlib.sha256("\n".join([*parts, *sorted(devices)]).encode()).hexdigest()[:32]
