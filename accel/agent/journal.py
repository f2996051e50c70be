"""What the agent has done to each device, kept so that it survives crashes and reboots."""

import json
import uuid
from dataclasses import dataclass, field
from pathlib import Path
from urllib.parse import quote, unquote

from oslo_log import log

from accel import codec, files
from accel.errors import BadConfiguration
from accel.model.devices.drives import Drive
from accel.model.hardware import UNLOCATED, Device, Identity, Image, Unit
from accel.model.states import Outcome

LOG = log.getLogger(__name__)
VERSION = 1


@dataclass
class UnitRecord:
    unit: Unit
    outcome: Outcome
    fault: str | None = None
    inherited: Image | None = None
    """The bitstream that a unit which named none found loaded, and gets back after a reboot."""
    wiped: bool = False
    """Its device has lost power or been half programmed, so what is in its place is not it."""
    rebooted: bool = False
    """Since a reboot or a loss the agent has made no part of it, so others may have its place."""
    reloading: bool = False
    """Its owner has asked for another bitstream, and may keep it open meanwhile."""
    disowned: bool = False
    """The last order did not name it, as after a database restore. It is kept all the same."""
    marked_clean: bool = False
    """If its next cleaning fails as well, an admin's word stands in for it."""
    request_id: str | None = None
    """The API request that last asked for something of it."""
    seconds: float = 0
    """How long its driver took to make it."""

    @property
    def located(self) -> bool:
        return self.unit.place != UNLOCATED


@dataclass
class DeployableJournal:
    """One deployable's part of the record."""

    generation: int = 0
    entries: dict[str, UnitRecord] = field(default_factory=dict)
    loaded: Image | None = None
    tenant_loaded: bool = False
    """The last bitstream sent to it was not public, so its word is not passed on."""
    tenant_functions: list[str] = field(default_factory=list)
    """The functions of the non-public bitstreams that it may still hold."""
    projects: dict[str, str] = field(default_factory=dict)
    """The project of each unit of an FPGA."""
    wiped: bool = False
    """An FPGA's memory has been wiped since a unit was last handed out."""
    last_project: str | None = None
    """The project whose data is in an FPGA's memory, if that is known."""
    uncleaned: list[Unit] = field(default_factory=list)
    """Disowned units that the first release dropped. Their places are cleaned for a next owner."""


@dataclass
class DeviceJournal:
    address: str
    version: int = VERSION
    boot_id: str = ""
    driver: str | None = None
    device: Device | None = None
    books: dict[str, DeployableJournal] = field(default_factory=dict)
    identity: Identity | None = None
    """Of the card that `device` describes. The first release recorded none."""
    displaced_by: Identity | None = None
    """Of the other hardware that was last seen at its address, until the card is seen again."""
    was_away: bool = False
    """The host has rebooted, or the card has been missing, since it was last recognized."""
    reprogrammed: bool = False
    """A bitstream has been sent to it since it was last recognized."""
    drives: dict[str, Drive] = field(default_factory=dict)
    """By address, if its driver hands out whole drives."""
    failures: list[str] = field(default_factory=list)
    """Why the last binds failed, since the last that worked."""
    journal_id: str | None = None
    """Set when it replaces a damaged record. Orders that lack it are from before that."""
    rebuilt: bool = False
    """An earlier record was damaged, so the device may hold work that this one never saw."""


class Journal:
    """One JSON file for each device, replaced whole."""

    def __init__(self, directory: Path) -> None:
        self._directory = directory
        self._written: dict[str, bytes] = {}

    def load(self) -> list[DeviceJournal]:
        records, damaged = [], {}
        for path in sorted(self._directory.glob("*.json")):
            try:
                data = json.loads(path.read_bytes())
                if data["version"] not in range(1, VERSION + 1):
                    raise BadConfiguration(f"{path} is from a newer accel; upgrade this agent.")
                records.append(codec.load(DeviceJournal, data))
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
                records.append(DeviceJournal(address, journal_id=journal_id, rebuilt=True))
        return records

    def save(self, record: DeviceJournal) -> None:
        data = codec.to_json(record)
        if data != self._written.get(record.address):
            with files.atomic_write(self._directory / f"{quote(record.address, ':')}.json") as file:
                file.write(data)
            self._written[record.address] = data
