"""Faults that do harm only together. tests/simulation looks for more of them."""

import json
from dataclasses import replace
from datetime import timedelta
from unittest.mock import Mock

import pytest

from accel.conductor.conductor import Conductor
from accel.drivers.passthrough.nvme import NvmeDriver
from accel.model.messages import Apply, Report
from accel.sim.cards.nvme import Drive
from accel.sim.machine import Machine
from tests.support.api import function, new_uuid, vgpu
from tests.support.drives import clean_drives
from tests.support.hardware import GPU, OFS
from tests.support.nvidia import vgpu_card, with_audio

WHOLE = {"resources:PGPU": "1"}
DRIVE = {"resources:CUSTOM_NVME_1B36_0010": "1"}
DRIVES = """enabled_drivers = nvme_driver, pci_driver
[nvme]
device_spec = {"vendor_id": "1b36"}
[pci]
device_spec = {"vendor_id": "1b36"}
"""


@pytest.fixture
def drives(open_rig):
    with open_rig(DRIVES, hosts=()) as rig:
        yield rig


def start_with_drive(rig):
    rig.start_agent(machine=Machine(drives=[Drive(address="0000:3b:00.0")]))
    clean_drives(rig)


def damage_journal(rig):
    rig.stop_agent()
    for file in (rig.directory / "agents/one/journal").iterdir():
        file.write_text("{")
    rig.start_agent()


def reboot(rig):
    rig.stop_agent()
    with rig.hardware["one"].machine() as machine:
        machine.reboot()
    rig.start_agent()


def program(rig, binding, name):
    path = f"/v2/vans/{binding['vans'][0]['uuid']}/program"
    rig.api.expect(202, "POST", path, {"function_name": name})
    rig.settle()


def test_a_release_that_overtakes_a_reprogramming_ends_clean(rig, api):
    binding = rig.bind(function("gzip"), on=OFS)
    with rig.losing(Apply):
        program(rig, binding, "crypto")

    rig.release(binding)

    assert (api.all("vans"), api.free(OFS)["region"]) == ([], 1)


@pytest.mark.parametrize("released", [False, True])
def test_a_vf_that_neither_the_journal_nor_a_report_tells_of_is_still_ours(
    rig, api, hardware, released
):
    with rig.losing(Report):
        binding = rig.bind(function("gzip"), on=OFS, expect="BindStarted")
    if released:
        with rig.losing(Apply):
            rig.release(binding)

    damage_journal(rig)
    rig.advance(4)

    if not released:
        assert api.binding(binding)["state"] == "Bound"
        rig.release(binding)
    assert (api.deployable(OFS)["foreign"], api.free(OFS)["region"]) == ([], 1)
    assert "vfio-pci" not in [vf.driver for vf in hardware.fpga(OFS).vfs]


def release_unowned(rig):
    (van,) = rig.api.all("vans")
    assert van["instance_uuid"] is None
    rig.api.expect(204, "DELETE", f"/v2/vans/{van['uuid']}")
    rig.settle()


def drop_as_the_first_release_did(rig):
    """Its agents gave up a unit that the ledger had forgotten, once a reboot had removed it."""
    rig.stop_agent()
    with rig.hardware["one"].machine() as machine:
        machine.reboot()
    (file,) = (rig.directory / "agents/one/journal").glob("0000*.json")
    record = json.loads(file.read_text())
    for book in record["books"].values():
        book.update(uncleaned=[entry["unit"] for entry in book["entries"].values()], entries={})
    file.write_text(json.dumps(record))


def test_a_forgotten_drive_keeps_its_data_until_it_is_released(drives):
    start_with_drive(drives)
    backup, machine = drives.dump(), drives.hardware["one"].machine
    drives.bind(DRIVE)
    with machine() as state:
        state.drives[0].data[1] = "a tenant's"
    drives.restore(backup)
    drives.advance(10)

    reboot(drives)
    with machine() as state:
        assert (state.drives[0].data, state.drives[0].driver) == ({1: "a tenant's"}, "vfio-pci")

    release_unowned(drives)
    with machine() as state:
        assert state.drives[0].data == {1: ""}


def test_a_release_from_before_a_restore_does_not_reset_a_whole_gpu_under_its_next_owner(open_rig):
    with open_rig("enabled_drivers = nvidia_gpu_driver\n", hosts=()) as rig:
        rig.start_agent(machine=Machine(nvidia=[with_audio()]))
        rig.api.release(rig.bind(WHOLE))
        backup = rig.dump()
        rig.settle()
        new = rig.bind(WHOLE)["vans"][0]["uuid"]

        rig.restore(backup)
        rig.advance(10)

        with rig.hardware["one"].machine() as machine:
            assert (machine.nvidia[0].driver, machine.nvidia[0].resets) == ("vfio-pci", 1)
        assert [van["uuid"] for van in rig.api.all("vans")] == [new]


def test_a_reprogramming_from_before_a_restore_does_not_take_the_next_owners_vf(rig, api, hardware):
    old = rig.bind(function("gzip"), on=OFS)
    with rig.losing(Apply):
        program(rig, old, "crypto")
    backup = rig.dump()
    rig.release(old)
    new = rig.bind(function("gzip"), on=OFS)["vans"][0]["uuid"]
    card = hardware.fpga(OFS)

    rig.restore(backup)
    rig.advance(10)
    rig.release(old)

    assert ([van["uuid"] for van in api.all("vans")], hardware.fpga(OFS)) == ([new], card)


@pytest.mark.parametrize("late_outcome", ["ready", "released"])
def test_a_late_report_after_a_restore_leaves_the_van_and_its_card_agreed(
    rig, api, hardware, late_outcome
):
    def last_report():
        return [each for each in rig.sent if isinstance(each, Report)][-1]

    binding = rig.bind(function("gzip"), on=OFS)
    backup = rig.dump()
    rig.release(rig.bind(function("gzip"), on=OFS))
    before = last_report()
    program(rig, binding, "crypto")
    late = {"ready": last_report()}
    rig.release(binding)
    late["released"] = last_report()

    rig.restore(backup)
    with rig.losing(Report):
        rig.conductor.receive(before)  # So the agent is told to make the unit again, with gzip.
        rig.settle()
    rig.conductor.receive(late[late_outcome])
    rig.advance(10)

    (van,) = api.all("vans")
    assert (van["state"], van["bitstream"]["function_id"]) == ("Ready", hardware.fpga(OFS).function)


def test_a_unit_from_an_order_that_outlived_a_restore_has_a_van_without_an_owner(
    rig, api, hardware
):
    backup = rig.dump()
    with rig.losing(Apply):
        rig.bind(vgpu("simgpu-small"), expect="BindStarted")
    late = rig.sent[-1]
    rig.restore(backup)
    kept = rig.bind(vgpu("simgpu-small"))["vans"][0]
    rig.to_agent("one", late)
    rig.settle()

    reboot(rig)
    rig.advance(4)

    owners = {van["uuid"]: van["instance_uuid"] for van in api.all("vans")}
    assert owners == {kept["uuid"]: kept["instance_uuid"], late.wanted[0].uuid: None}
    assert (hardware.mdevs().keys(), api.deployable(GPU)["foreign"]) == (owners.keys(), [])


def test_a_unit_released_by_an_order_that_outlived_a_restore_is_made_again(rig, api, hardware):
    first = rig.bind(vgpu("simgpu-small"))
    backup = rig.dump()
    with rig.losing(Apply):
        rig.release(first)
    late = rig.sent[-1]
    rig.restore(backup)
    rig.bind(vgpu("simgpu-small"))

    rig.to_agent("one", late)
    rig.settle()

    assert sorted(hardware.mdevs()) == sorted(van["uuid"] for van in api.all("vans"))
    assert [van["state"] for van in api.all("vans")] == ["Ready", "Ready"]


def test_no_order_from_before_a_restore_passes_for_the_ledgers_next(rig, api, hardware):
    backup = rig.dump()
    rig.bind(vgpu("simgpu-small"))
    with rig.losing(Apply):
        rig.bind(vgpu("simgpu-small"), expect="BindStarted")
        late = rig.sent[-1]
        rig.restore(backup)
        rig.advance(10)
    rig.to_agent("one", late)
    rig.advance(20)

    reboot(rig)

    assert hardware.mdevs().keys() == {van["uuid"] for van in api.all("vans")}


def test_a_unit_that_old_orders_removed_and_could_not_make_again_shows_as_lost(rig, hardware):
    binding, foreign = rig.bind(vgpu("simgpu-small")), new_uuid()
    order = next(each for each in rig.sent if isinstance(each, Apply))
    with rig.losing(Report):
        rig.to_agent("one", replace(order, wanted=(), released=order.wanted))
        rig.settle()
    hardware.create_mdev(hardware.large, foreign)

    rig.to_agent("one", order)
    rig.settle()
    assert rig.van(binding)["state"] == "Lost"

    hardware.remove_mdev(foreign)
    rig.advance(4)
    assert (rig.van(binding)["state"], len(hardware.mdevs())) == ("Ready", 1)


@pytest.mark.parametrize("ignored", ["*/driver_override", "*/drivers_probe"])
def test_a_gpu_serves_vgpus_again_though_a_write_of_its_release_did_nothing(open_rig, ignored):
    with open_rig("enabled_drivers = nvidia_gpu_driver\n", hosts=()) as rig:
        rig.start_agent(machine=Machine(nvidia=[vgpu_card("mdev-pf")]))
        binding = rig.bind(WHOLE)
        with rig.hardware["one"].fault(ignored, "ignore"):
            rig.release(binding)
        rig.advance(2)

        rig.bind({"resources:VGPU": "1"})


@pytest.mark.parametrize("known", [False, True])
def test_no_later_driver_takes_a_device_while_an_earlier_ones_first_scan_fails(
    drives, monkeypatch, known
):
    if known:
        start_with_drive(drives)
        drives.stop_agent()

    with monkeypatch.context() as patch:
        patch.setattr(NvmeDriver, "scan", Mock(side_effect=OSError("no sysfs")))
        start_with_drive(drives)
        drives.advance(3)
        assert [each["driver"] for each in drives.api.all("devices")] == ["nvme_driver"] * known
        assert "may belong to nvme_driver" in str(drives.api.get("/v2/hosts/one")["skipped"])

    drives.advance(60, step=30)
    clean_drives(drives)
    drives.bind(DRIVE)


def test_a_forgotten_drive_that_is_replaced_does_not_block_its_place(drives):
    start_with_drive(drives)
    backup = drives.dump()
    drives.bind(DRIVE)
    drives.restore(backup)
    drives.advance(120, step=20)
    drives.stop_agent()
    with drives.hardware["one"].machine() as machine:
        machine.reboot()
        machine.drives[0].serial = "NEW"
    drives.start_agent()
    (van,) = drives.api.all("vans")
    assert van["state"] == "Lost"

    release_unowned(drives)
    drives.api.expect(202, "POST", f"/v2/vans/{van['uuid']}/mark_clean", {"reason": "replaced"})
    drives.settle()

    clean_drives(drives)
    assert drives.bind(DRIVE)["vans"][0]["details"]["serial"] == "NEW"


def test_a_drive_that_the_first_release_dropped_is_withheld_until_it_is_erased(drives):
    start_with_drive(drives)
    backup, machine = drives.dump(), drives.hardware["one"].machine
    drives.bind(DRIVE)
    with machine() as state:
        state.drives[0].data[1] = "a tenant's"
    drives.restore(backup)
    drop_as_the_first_release_did(drives)
    drives.start_agent()
    assert "accel device clean" in drives.api.try_bind(DRIVE).fault

    clean_drives(drives)
    drives.bind(DRIVE)

    with machine() as state:
        assert state.drives[0].data == {1: ""}


def test_a_bind_in_progress_at_the_backup_is_resumed_and_not_failed(rig, api, hardware):
    binding = api.try_bind(vgpu("simgpu-small")).json
    backup = rig.dump()
    rig.settle()
    rig.advance(600, step=100)
    rig.restore(backup)
    timeout = timedelta(seconds=240)
    rig.conductor = Conductor(rig.ledger, rig, timeout)

    rig.conductor.tick()
    rig.advance(300, step=20)

    assert (api.binding(binding)["state"], len(hardware.mdevs())) == ("Bound", 1)
