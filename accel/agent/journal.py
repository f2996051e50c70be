"""What the agent has done to each device, kept on disk so that it survives crashes and reboots."""

import json
import uuid
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Final
from urllib.parse import quote, unquote

from oslo_log import log
from pydantic import ConfigDict, Field, with_config

from accel import codec, files
from accel.agent import unit_states
from accel.errors import BadConfiguration
from accel.model.devices.drives import Drive
from accel.model.hardware import UNLOCATED, Device, Identity, Image, Unit
from accel.model.states import HOLDS_PLACE, Outcome

LOG = log.getLogger(__name__)
VERSION = 1

# A field's alias is its key in the file.
_STORED_BY_ALIAS = ConfigDict(serialize_by_alias=True)


@with_config(_STORED_BY_ALIAS)
@dataclass
class UnitRecord:
    """The state of one unit, and the flags that qualify it.

    When each flag is set and cleared:

    * `must_remake`: set by a reboot, a missing card or a new bitstream, or if the unit may be half
      made. Cleared when the unit is made.
    * `vacated`: set by a reboot, or by a failed attempt that left nothing. Cleared as making it
      begins.
    * `reloading`: set by a new bitstream for an intact unit. Cleared as the attempt begins, and by
      a reboot.
    * `disowned`: set by an order that omits the unit, and cleared by one that names it. Meanwhile
      the unit keeps other projects off its FPGA.
    * `marked_clean`: set by an admin on a quarantined unit. Cleared after the next cleaning.
    """

    unit: Unit
    outcome: Final[Outcome]
    """Only `transition` changes it."""
    fault: str | None = None
    inherited: Image | None = None
    """The bitstream that was loaded when a unit that names none was made. A reboot restores it."""
    must_remake: Annotated[bool, Field(alias="wiped")] = False
    """It must be made again, not verified: its card lost power, or its bitstream is to change."""
    vacated: Annotated[bool, Field(alias="rebooted")] = False
    """Since a reboot or a loss the agent has made no part of it, so others may have its place."""
    reloading: bool = False
    """Its owner has asked for another bitstream, and may keep the unit open meanwhile."""
    disowned: bool = False
    """The last order did not name it, as after a database restore. It is kept all the same."""
    marked_clean: bool = False
    """An admin has declared it clean, which takes effect if its next cleaning fails too."""
    request_id: str | None = None
    """The API request that last asked to prepare or release it."""
    seconds: float = 0
    """How long its driver took to make it."""

    def transition(self, event: unit_states.Event, fault: str | None = None) -> None:
        """Change the state as the transition table says, and replace the fault."""
        self.outcome = unit_states.next_state(self.outcome, event)  # type: ignore[misc]
        self.fault = fault

    @property
    def located(self) -> bool:
        """Whether its place is known. An imported unit has only a handle at first."""
        return self.unit.place != UNLOCATED

    @property
    def holds_place(self) -> bool:
        """Whether something may have been made for it that has not been cleaned yet."""
        return self.outcome in HOLDS_PLACE

    @property
    def image(self) -> Image | None:
        """The bitstream that must be loaded for it: its own, or else the inherited one."""
        return self.unit.place.image or self.inherited


@with_config(_STORED_BY_ALIAS)
@dataclass
class DeployableJournal:
    """One deployable's part of a device's journal."""

    generation: int = 0
    """That of the newest accepted order."""
    records: Annotated[dict[str, UnitRecord], Field(alias="entries")] = field(default_factory=dict)
    """By the unit's UUID."""
    loaded: Image | None = None
    tenant_loaded: bool = False
    """It may hold a private bitstream, so what it says of its function is not reported."""
    tenant_functions: list[str] = field(default_factory=list)
    """The function ids of the private bitstreams that it may still hold."""
    projects: dict[str, str] = field(default_factory=dict)
    """The project of each unit of an FPGA."""
    wiped: bool = False
    """An FPGA's memory has been wiped since a unit was last handed out."""
    last_project: str | None = None
    """The project whose data is in an FPGA's memory, if that is known."""
    uncleaned: list[Unit] = field(default_factory=list)
    """Units that were dropped without cleaning. Their places are cleaned for the next owner."""

    def held_records(self) -> list[UnitRecord]:
        """Return the records of the units that hold a place."""
        return [record for record in self.records.values() if record.holds_place]


@with_config(_STORED_BY_ALIAS)
@dataclass
class DeviceJournal:
    """All that is stored about the device at one address."""

    address: str
    version: int = VERSION
    boot_id: str = ""
    driver: str | None = None
    device: Device | None = None
    """The description from the last inspection that worked."""
    deployables: Annotated[dict[str, DeployableJournal], Field(alias="books")] = field(
        default_factory=dict
    )
    identity: Identity | None = None
    """Of the card that `device` describes. The first release recorded none."""
    displaced_by: Identity | None = None
    """Of the other hardware that was last seen at the address, until the card is seen again."""
    was_away: bool = False
    """The host has rebooted, or the card has been missing, since it was last recognized."""
    reprogrammed: bool = False
    """A bitstream has been sent to the card since it was last recognized."""
    drives: dict[str, Drive] = field(default_factory=dict)
    """By address, if its driver hands out whole drives."""
    failures: list[str] = field(default_factory=list)
    """The reasons of the binds that have failed since the last one that worked."""
    journal_id: str | None = None
    """Set when it replaces a damaged journal. Orders that lack it are from before the damage."""
    rebuilt: bool = False
    """It replaces a damaged journal, so the device may hold units that it does not list.

    Those that its first order names are taken to be half made.
    """

    def all_records(self) -> list[UnitRecord]:
        return [record for each in self.deployables.values() for record in each.records.values()]

    def held_records(self) -> list[UnitRecord]:
        """Return the records of the units that hold a place, on any deployable."""
        return [record for record in self.all_records() if record.holds_place]


class Journal:
    """The journal's directory, which has one JSON file for each device."""

    def __init__(self, directory: Path) -> None:
        self._directory = directory
        self._written: dict[str, bytes] = {}

    def load(self) -> list[DeviceJournal]:
        """Read every device's file. A damaged one is renamed, and an empty journal replaces it.

        Raise BadConfiguration, and change nothing, if a newer accel wrote any of them.
        """
        journals, damaged = [], {}
        for path in sorted(self._directory.glob("*.json")):
            try:
                data = json.loads(path.read_bytes())
                if data["version"] not in range(1, VERSION + 1):
                    raise BadConfiguration(f"{path} is from a newer accel; upgrade this agent.")
                journals.append(codec.load(DeviceJournal, data))
            except (ValueError, LookupError, TypeError) as error:
                damaged[path] = error
        # Only now is it certain that the directory is not a newer agent's.
        files.remove_partial(self._directory)
        for path, why in damaged.items():
            # Until the conductor has named the device's units again, they count as foreign.
            LOG.error("Setting the damaged journal %s aside: %s", path, why)
            path.replace(path.with_suffix(".damaged"))
        for path in sorted(self._directory.glob("*.damaged")):
            if not path.with_suffix(".json").exists():
                address, journal_id = unquote(path.stem), str(uuid.uuid4())
                journals.append(DeviceJournal(address, journal_id=journal_id, rebuilt=True))
        return journals

    def save(self, journal: DeviceJournal) -> None:
        """Replace the device's file atomically, unless nothing has changed."""
        data = codec.to_json(journal)
        if data != self._written.get(journal.address):
            path = self._directory / f"{quote(journal.address, ':')}.json"
            with files.atomic_write(path) as file:
                file.write(data)
            self._written[journal.address] = data
