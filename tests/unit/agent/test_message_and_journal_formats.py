"""Messages and journals that earlier releases wrote are still read, and so are later ones'.

A golden file only ever gains versions, so that a change cannot hide what it has broken.
"""

import json
from dataclasses import fields, is_dataclass
from datetime import datetime

import pytest

from accel import codec
from accel.agent import journal
from accel.agent.journal import DeployableJournal, DeviceJournal, Journal, UnitRecord
from accel.errors import BadConfiguration
from accel.model import messages as m
from accel.model.devices.drives import Drive, PendingErase, StorageOrder, StorageReport
from accel.model.handles import pci_handle
from accel.model.hardware import Deployable, Device, Holding, Image, Offer, Position, Skipped, Unit
from accel.model.states import Outcome
from accel.rpc import send_queue, wire
from tests.support.golden import GOLDEN, HINT, REGENERATE, is_superset

ADDRESS, NAME = "0000:05:00.0", "one_0000:05:00.0"
IMAGE = Image("gzip", "ab" * 32, 4096, "interface", "function", "gzip", 4, 96, public=False)
OFFER = Offer(
    name="function",
    resource_class="FPGA",
    handle_type="PCI",
    traits=("CUSTOM_FPGA_INTEL",),
    draws={"functions": 1},
    positions=(Position("vf0", ("vf0", "vf1")),),
    interface="interface",
)
PLACE = OFFER.at(OFFER.positions[0], IMAGE)
UNIT = Unit(uuid="van", deployable=NAME, place=PLACE, handle=pci_handle(ADDRESS, function_id="f"))
SPEC = Deployable(
    name=NAME, offers=(OFFER,), counters={"functions": 4}, foreign=(Holding("theirs", PLACE),)
)
DEVICE = Device(address=ADDRESS, type="FPGA", vendor="0x8086", model="OFS", deployables=(SPEC,))
UNITS = (m.UnitReport(UNIT, Outcome.LOST, "the host rebooted"),)
STATE = m.DeployableReport(name=NAME, generation=7, units=UNITS, loaded=IMAGE)
DEPLOYABLE = DeployableJournal(
    7, {"van": UnitRecord(UNIT, Outcome.READY, inherited=IMAGE)}, IMAGE, True, ["function"]
)
JOURNAL = DeviceJournal(
    ADDRESS, boot_id="boot", driver="fpga", device=DEVICE, deployables={NAME: DEPLOYABLE}
)
DRIVE = JOURNAL.drives[ADDRESS] = Drive(ADDRESS, "SERIAL", 12, "erasure")
STORAGE = StorageReport(
    drives=(DRIVE,),
    ticket="new",
    watched=(ADDRESS,),
    answered="old",
    pending=(PendingErase("erase", "van", "SERIAL"),),
)
ASKED_AT = datetime(2030, 1, 1, microsecond=1)
EXAMPLES = {
    "Wake": m.Wake((1, 2)),
    "Apply": m.Apply(
        address=ADDRESS,
        deployable=NAME,
        generation=7,
        wanted=(UNIT,),
        unconfirmed=("van",),
        storage=StorageOrder(
            lapsed=("SERIAL",), ticket="old", owners={"erase": "van", "other": None}
        ),
    ),
    "Report": m.Report(
        host="one",
        node="one.example",
        boot_id="boot",
        serial=3,
        addresses=(ADDRESS,),
        skipped=(Skipped("pci_driver", "0000:06:00.0", "it is a bridge"),),
        devices=(
            m.DeviceReport(
                driver="fpga", device=DEVICE, deployables=(STATE,), storage=STORAGE, digest="d"
            ),
        ),
    ),
    "Heartbeat": m.Heartbeat("one", "digest", wants_answer=True),
    "Probe": m.Probe("token"),
    "StrictApply": m.StrictApply(address=ADDRESS, deployable=NAME, generation=7, boot_id="boot"),
    "Acknowledge": m.Acknowledge("digest"),
    "Resync": m.Resync(3),
    "Unknown": m.Unknown(ADDRESS),
    "CheckUse": m.CheckUse(
        binding="binding", asked_at=ASKED_AT, boot_id="boot", units={ADDRESS: ("van",)}
    ),
    "UseReport": m.UseReport(host="one", binding="binding", asked_at=ASKED_AT, in_use="it is open"),
}


def written(name, current):
    """Every form that it has had. The last must be today's."""
    file = GOLDEN / f"{name}.jsonl"
    forms = [json.loads(line) for line in file.read_text().splitlines()] if file.exists() else []
    if REGENERATE and forms[-1:] != [current]:
        forms.append(current)
        file.write_text("".join(f"{json.dumps(form)}\n" for form in forms))
    assert forms[-1:] == [current], f"{name} has a new form; {HINT}"
    return forms


def with_later_fields(record, data):
    """The data, with one more field in each of its records."""
    if is_dataclass(record):
        # By position, since a field may be stored under another name.
        pairs = zip(fields(record), data, strict=True)
        known = {key: with_later_fields(getattr(record, f.name), data[key]) for f, key in pairs}
        return {**known, "invented_later": [1]}
    if isinstance(record, dict):
        return {key: with_later_fields(record[key], value) for key, value in data.items()}
    return list(map(with_later_fields, record, data)) if isinstance(data, list) else data


@pytest.mark.parametrize("kind", wire.KINDS)
def test_a_message_of_an_earlier_or_a_later_release_is_read(kind):
    message = EXAMPLES[kind]
    current = wire.encode(message)

    for old in written(f"message-{kind}", current):
        assert is_superset(wire.encode(wire.decode(**old)), old)
    assert wire.decode(kind, with_later_fields(message, current["body"])) == message


def test_a_kind_of_message_from_a_later_release_costs_one_line_in_the_log(caplog):
    send_queue.run_logging_errors(lambda: wire.decode("InventedLater", {}))

    (line,) = caplog.records
    assert (line.levelname, line.exc_info) == ("WARNING", None)
    assert "InventedLater" in line.getMessage()


def test_a_journal_of_an_earlier_or_a_later_release_is_read(tmp_path):
    def read(data):
        file.write_text(json.dumps(data))
        (record,) = Journal(tmp_path).load()
        return record

    Journal(tmp_path).save(JOURNAL)
    (file,) = tmp_path.iterdir()
    current = json.loads(file.read_text())

    for old in written("journal", current):
        assert is_superset(codec.dump(read(old)), old)
    assert read(with_later_fields(JOURNAL, current)) == JOURNAL


@pytest.mark.parametrize("version", [journal.VERSION + 1, "2.0", [2]])
def test_a_journal_of_an_unknown_version_is_refused_and_nothing_in_it_is_touched(tmp_path, version):
    files = {"a.json": "{torn", "b.json": json.dumps({"version": version}), ".c.partial": ""}
    for name, text in files.items():
        (tmp_path / name).write_text(text)

    with pytest.raises(BadConfiguration, match=r"b\.json .* upgrade this agent"):
        Journal(tmp_path).load()

    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == files
