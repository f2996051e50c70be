"""No drive reaches a tenant with another's data, and none is erased that accel was not told to."""

import json
from contextlib import ExitStack, closing
from copy import deepcopy
from dataclasses import replace

import pytest

from accel.model.messages import Apply, Report
from accel.sim.cards.nvme import Drive
from accel.sim.cards.plain_pci import PlainCard
from accel.sim.machine import Machine
from tests.support.commands import invoke
from tests.support.drives import clean_drive, clean_drives, device_at, try_clean
from tests.support.hardware import SimulatedHardware
from tests.support.processes import Serve, run
from tests.support.rig import Rig

A, A1, B = "0000:3b:00.0", "0000:3b:00.1", "0000:5e:00.0"
DRIVE = {"resources:CUSTOM_NVME_1B36_0010": "1"}
ANY = {"resources:CUSTOM_PCI": "1"}
REMEDY = f"accel device clean one {A}"
EITHER_DRIVER = pytest.mark.parametrize("driver", ["nvme", "vfio-pci"])


def listing(section="nvme", **tags):
    entry = json.dumps({"vendor_id": "1b36", **tags})
    return f"enabled_drivers = {section}_driver\n[{section}]\ndevice_spec = {entry}\n"


@pytest.fixture
def start(tmp_path, open_rig):
    def started(*drives, config=None, plain=()):
        rig = stack.enter_context(open_rig(config or listing(), hosts=()))
        rig.start_agent(machine=Machine(drives=list(drives), plain=list(plain), vfio_loaded=True))
        return rig

    with ExitStack() as stack:
        yield started


def drive_of(rig, host="one"):
    with rig.hardware[host].machine() as machine:
        return machine.drives[0]


def change(rig, host="one", **fields):
    with rig.hardware[host].machine() as machine:
        vars(machine.drives[0]).update(fields)


def reboot(rig, host="one", drives=None):
    if host in rig.agents:
        rig.stop_agent(host)
    with rig.hardware[host].machine() as machine:
        machine.reboot()
        machine.drives = machine.drives if drives is None else drives
    rig.start_agent(host)


def take_out(rig, host):
    with rig.hardware[host].machine() as machine:
        drive = deepcopy(machine.drives.pop())
    drive.driver, drive.override = "nvme", None
    return drive


def add_host(rig, drive):
    rig.start_agent("two", Machine(drives=[drive], vfio_loaded=True))


def refusal(rig, group=DRIVE, **fields):
    reply = rig.api.try_bind(group, **fields)
    assert reply.status == 409, reply.body
    return reply.fault


def orders_to_erase(rig):
    return [m for m in rig.sent if isinstance(m, Apply) and m.storage and m.storage.ticket]


@EITHER_DRIVER
def test_a_new_drive_is_neither_offered_nor_erased_until_an_admin_has_it_cleaned(start, driver):
    rig = start(Drive(address=A, data={1: "payroll"}, driver=driver))
    rig.advance(180, step=60)

    assert REMEDY in refusal(rig)
    assert REMEDY in str(rig.api.get("/v2/fleet")["hosts"][0]["problems"])
    assert (drive_of(rig).data, drive_of(rig).erasures) == ({1: "payroll"}, [])

    device = clean_drive(rig, A)

    assert device["drives"] == [{"address": A, "serial": "SIM0001", "clean": True}]
    assert (drive_of(rig).data, drive_of(rig).driver) == ({1: ""}, driver)
    assert "clean already" in try_clean(rig, A).fault
    events = [each["event"] for each in rig.api.all("history")]
    assert events[-2:] == ["device.clean_requested", "device.cleaned"]
    reboot(rig)
    rig.release(rig.bind(DRIVE))
    reboot(rig)
    rig.bind(DRIVE)
    assert len(drive_of(rig).erasures) == 2


def test_inspurs_driver_offers_no_drive_of_unknown_history(start):
    drive = Drive(address=A, vendor="1bd4", data={1: "payroll"})
    rig = start(drive, config="enabled_drivers = inspur_nvme_ssd_driver\n")

    assert REMEDY in refusal(rig, {"resources:CUSTOM_SSD": "1"})
    clean_drive(rig, A)
    rig.bind({"resources:CUSTOM_SSD": "1"})


def test_each_drive_of_one_iommu_group_is_erased(start):
    second = Drive(address=A1, serial="TWO", controller=1, subsystem=8, data={1: "b"}, group="g")
    rig = start(Drive(address=A, data={1: "a"}, group="g"), second)
    assert REMEDY in refusal(rig)

    clean_drive(rig, A)

    with rig.hardware["one"].machine() as machine:
        assert [each.data for each in machine.drives] == [{1: ""}] * 2
    rig.release(rig.bind({"resources:CUSTOM_NVME_1B36_0010": "2"}))
    rig.bind({"resources:CUSTOM_NVME_1B36_0010": "2"})


@pytest.mark.parametrize("kind", ["010802", "010601", "010400", "050210"])
def test_pci_driver_refuses_storage(start, kind):
    rig = start(plain=[PlainCard(address=A, vendor="1b36", kind=kind)], config=listing("pci"))

    refusal(rig, ANY)
    assert '"keep_data": "yes"' in rig.api.get("/v2/hosts/one")["skipped"][0]["reason"]


def test_no_driver_hands_out_a_group_in_which_a_guest_could_open_unlisted_storage(start):
    fields = {"group": "g", "driver": "vfio-pci"}
    card = PlainCard(address=A, vendor="19e5", product="d100", **fields)
    config = "enabled_drivers = huawei_ascend_driver\n"

    rig = start(Drive(address=A1, **fields), plain=[card], config=config)

    refusal(rig, {"resources:CUSTOM_AICHIP": "1"})
    assert f"{A1} is a storage controller" in str(rig.api.get("/v2/hosts/one")["skipped"])


def test_pci_driver_keeps_a_drives_data_if_told_to_and_restores_it_even_if_no_longer_told(start):
    rig = start(Drive(address=A, data={1: "dataset"}), config=listing("pci", keep_data="yes"))
    rig.release(rig.bind(ANY))
    binding = rig.bind(ANY)

    rig.config.write_text(rig.config.read_text().replace(', "keep_data": "yes"', ""))
    reboot(rig)

    assert (rig.van(binding)["state"], drive_of(rig).driver) == ("Ready", "vfio-pci")
    rig.api.release(binding)
    waiting = rig.api.try_bind(ANY).json
    rig.settle()
    assert rig.api.binding(waiting)["state"] == "BindFailed"
    assert "storage controller" in refusal(rig, ANY)
    assert drive_of(rig).data == {1: "dataset"}


@pytest.mark.parametrize("journal", ["of the first release", "lost"])
def test_a_bound_drive_with_no_record_is_restored_and_erased_on_release(start, journal):
    rig = start(Drive(address=A))
    clean_drives(rig)
    binding = rig.bind(DRIVE)
    change(rig, data={1: "secret"})
    rig.stop_agent()
    file = rig.directory / f"agents/one/journal/{A}.json"
    record = {key: value for key, value in json.loads(file.read_text()).items() if key != "drives"}
    file.unlink() if journal == "lost" else file.write_text(json.dumps(record))

    reboot(rig)
    rig.advance(10)

    assert (rig.van(binding)["state"], drive_of(rig).data) == ("Ready", {1: "secret"})
    rig.release(binding)
    rig.bind(DRIVE)
    assert drive_of(rig).data == {1: ""}


def test_a_tenants_drive_on_another_host_is_withheld_and_erased_only_after_its_release(start):
    rig = start(Drive(address=A))
    clean_drives(rig)
    binding = rig.bind(DRIVE)
    change(rig, data={1: "secret"})
    add_host(rig, take_out(rig, "one"))
    rig.advance(120, step=60)

    assert f"accel device clean two {A}" in refusal(rig)
    assert f"VAN {rig.van(binding)['uuid']}" in try_clean(rig, A, "two").fault
    rig.release(binding)
    rig.advance(120, step=60)
    assert drive_of(rig, "two").data == {1: "secret"}

    clean_drive(rig, A, "two")

    assert (drive_of(rig, "two").data, rig.van(binding)["state"]) == ({1: ""}, "Released")
    assert rig.bind(DRIVE)["hostname"] == "two"


def test_a_drive_gets_no_new_owner_while_its_silent_host_is_still_to_erase_it(start):
    rig = start(Drive(address=A))
    clean_drives(rig)
    binding = rig.bind(DRIVE)
    rig.stop_agent()
    add_host(rig, take_out(rig, "one"))
    rig.release(binding)
    rig.advance(180, step=60)
    assert "not known to be clean" in refusal(rig, hostname="two")
    assert "forget that host" in try_clean(rig, A, "two").fault

    rig.api.expect(204, "DELETE", "/v2/hosts/one")

    assert clean_drive(rig, A, "two")["drives"][0]["clean"]


def test_a_tenants_drive_that_hides_its_serial_on_another_host_is_not_erased(start):
    rig = start(Drive(address=A))
    clean_drives(rig)
    binding = rig.bind(DRIVE)
    drive = take_out(rig, "one")
    drive.data, drive.driver = {1: "secret"}, "vfio-pci"
    add_host(rig, drive)

    assert "not known to be clean" in refusal(rig, hostname="two")
    assert rig.van(binding)["uuid"] in clean_drive(rig, A, "two")["cleaning_fault"]
    assert drive_of(rig, "two").data == {1: "secret"}


@pytest.mark.parametrize("claimed_first", [False, True])
def test_clean_lapses_when_a_drive_has_been_on_another_host(start, claimed_first):
    """Nothing is written, so that only the ledger can know of it."""
    rig = start(Drive(address=A))
    clean_drives(rig)
    rig.stop_agent()
    add_host(rig, take_out(rig, "one"))
    drive = take_out(rig, "two")
    rig.stop_agent("two")

    if claimed_first:
        with rig.hardware["one"].machine() as machine:
            machine.drives = [drive]
        with rig.losing(Report):
            rig.start_agent()
        assert REMEDY in rig.bind(DRIVE, hostname="one", expect="BindFailed")["fault"]
    else:
        reboot(rig, drives=[drive])

    assert REMEDY in refusal(rig, hostname="one")
    reboot(rig)
    assert REMEDY in refusal(rig, hostname="one")
    clean_drive(rig, A)
    reboot(rig)
    rig.bind(DRIVE, hostname="one")


def unplugged(rig):
    for present in (False, True):
        change(rig, present=present)
        rig.advance(60, step=60)


def forgotten(rig):
    rig.stop_agent()
    rig.advance(180, step=60)
    rig.api.expect(204, "DELETE", "/v2/hosts/one")
    reboot(rig)


def journal_lost(rig):
    rig.stop_agent()
    (rig.directory / f"agents/one/journal/{A}.json").unlink()
    reboot(rig)


def written_while_the_agent_was_down(rig):
    rig.stop_agent()
    change(rig, data={1: "payroll"})
    reboot(rig)


def opened_by_another_manager(rig):
    change(rig, driver="vfio-pci")
    with rig.hardware["one"].held(A):
        rig.advance(60, step=60)
    rig.advance(60, step=60)


def swapped(rig):
    reboot(rig, drives=[Drive(address=A, serial="OTHER")])


@pytest.mark.parametrize(
    "event",
    [
        unplugged,
        forgotten,
        journal_lost,
        written_while_the_agent_was_down,
        opened_by_another_manager,
        swapped,
    ],
)
def test_clean_lapses(start, event):
    """Known fault: a forgotten host comes back with a drive that was clean. The drive is withheld
    until `accel device clean`.
    """
    rig = start(Drive(address=A))
    clean_drives(rig)

    event(rig)

    assert REMEDY in refusal(rig)
    assert drive_of(rig).erasures == []
    clean_drive(rig, A)
    rig.bind(DRIVE)


@pytest.mark.parametrize("fields", [{"serial": "OTHER"}, {}], ids=["swapped", "written"])
def test_a_change_that_vfio_hides_is_found_by_the_bind(start, fields):
    rig = start(Drive(address=A, driver="vfio-pci"))
    clean_drives(rig)
    change(rig, data={1: "payroll"}, **fields)

    assert REMEDY in rig.bind(DRIVE, expect="BindFailed")["fault"]
    assert REMEDY in refusal(rig)
    assert drive_of(rig).data == {1: "payroll"}


def test_a_failed_bind_leaves_a_drive_clean(start):
    rig = start(Drive(address=A))
    clean_drives(rig)
    with rig.hardware["one"].fault("*/unbind", "fail"):
        rig.bind(DRIVE, expect="BindFailed")
    rig.advance(60, step=10)

    rig.bind(DRIVE)


def test_mark_clean_covers_the_drive_that_was_handed_out(start):
    rig = start(Drive(address=A))
    clean_drives(rig)
    binding = rig.bind(DRIVE)
    change(rig, data={1: "secret"}, broken=True)
    rig.release(binding)
    van = rig.van(binding)["uuid"]
    assert f"accel van clean {van}" in try_clean(rig, A).fault

    rig.api.expect(202, "POST", f"/v2/vans/{van}/mark_clean", {"reason": "by hand"})
    rig.settle()

    rig.bind(DRIVE)


def test_what_is_bound_silent_or_no_drive_is_not_erased(start):
    config = listing().replace("nvme_driver", "nvme_driver, pci_driver")
    config += f'[pci]\ndevice_spec = {{"address": "{B}"}}\n'
    rig = start(Drive(address=A), plain=[PlainCard(address=B)], config=config)
    rig.stop_agent()
    rig.advance(180, step=60)
    assert "silent" in try_clean(rig, A).fault
    rig.start_agent()
    clean_drives(rig)
    binding = rig.bind(DRIVE)

    bound, card = try_clean(rig, A), try_clean(rig, B)

    assert (bound.status, card.status) == (409, 400)
    assert rig.van(binding)["uuid"] in bound.fault


@pytest.mark.parametrize(
    ("fields", "opened", "reason"),
    [
        ({"mounted": ["nvme7n1p1"]}, [], "is mounted"),
        ({"holders": {"nvme7n1": "dm-3"}}, [], "part of dm-3"),
        ({}, ["/dev/nvme7n1"], "open"),
        ({"driver": "vfio-pci"}, [A], "open"),
        ({"serial": "OTHER"}, [], "serial 'OTHER'"),
        ({"serial": "OTHER", "driver": "vfio-pci"}, [], "serial 'OTHER'"),
        ({"writes": 99}, [], "written to"),
        ({"present": False}, [], "not on the bus"),
    ],
)
def test_an_order_that_finds_the_drive_in_use_or_changed_erases_nothing(
    start, fields, opened, reason
):
    rig = start(Drive(address=A, data={1: "payroll"}))
    assert try_clean(rig, A).status == 202
    change(rig, **fields)
    with rig.hardware["one"].machine() as machine:
        machine.opened = opened

    rig.settle()

    assert reason in device_at(rig, A)["cleaning_fault"]
    with rig.hardware["one"].machine() as machine:
        machine.opened = []
    change(rig, mounted=[], holders={}, present=True)
    rig.to_agent("one", orders_to_erase(rig)[0])
    rig.advance(120, step=30)
    assert (drive_of(rig).data, drive_of(rig).erasures) == ({1: "payroll"}, [])
    assert reason in refusal(rig)


@pytest.mark.parametrize("meanwhile", [lambda rig: None, reboot, journal_lost])
def test_a_repeated_order_erases_nothing(start, meanwhile):
    rig = start(Drive(address=A))
    clean_drive(rig, A)
    (order,) = orders_to_erase(rig)
    change(rig, data={1: "payroll"})
    meanwhile(rig)

    rig.to_agent("one", order)
    rig.advance(120, step=60)

    assert (drive_of(rig).data, len(drive_of(rig).erasures)) == ({1: "payroll"}, 1)


def test_lost_messages_delay_an_erase_but_do_not_repeat_it(start):
    rig = start(Drive(address=A))
    with rig.losing(Apply):
        assert clean_drive(rig, A)["cleaning"]
    assert "being erased" in refusal(rig)
    assert "being erased" in try_clean(rig, A).fault
    with rig.losing(Report):
        rig.advance(20)
    rig.advance(20)

    assert not device_at(rig, A)["cleaning"]
    assert len(drive_of(rig).erasures) == 1
    rig.bind(DRIVE)


def test_an_order_does_not_outlive_its_agent(start):
    rig = start(Drive(address=A, data={1: "payroll"}))
    with rig.losing(Apply):
        clean_drive(rig, A)

    reboot(rig)
    rig.to_agent("one", orders_to_erase(rig)[0])
    rig.advance(20)

    assert "its agent restarted" in device_at(rig, A)["cleaning_fault"]
    assert drive_of(rig).data == {1: "payroll"}


def test_a_failed_erase_is_shown_and_can_be_ordered_again(start):
    rig = start(Drive(address=A, data={1: "payroll"}, broken=True))

    assert "still has its data" in clean_drive(rig, A)["cleaning_fault"]

    rig.advance(120, step=60)
    assert "still has its data" in refusal(rig)
    assert len(drive_of(rig).erasures) == 1
    change(rig, broken=False)
    assert clean_drive(rig, A)["cleaning_fault"] is None
    rig.bind(DRIVE)


@pytest.mark.parametrize(
    ("action", "strategy", "sanicap", "erasure"),
    [
        ("auto", "auto", 0b111, "sanitize 4"),
        ("auto", "auto", 0b000, "format 1 1"),
        ("auto", "crypto", 0b111, "sanitize 4"),
        ("auto", "crypto", 0b110, None),
        ("auto", "block", 0b111, "sanitize 2"),
        ("auto", "block", 0b101, "zero 1"),
        ("sanitize", "auto", 0b111, "sanitize 4"),
        ("sanitize", "auto", 0b110, "sanitize 2"),
        ("sanitize", "auto", 0b000, None),
        ("sanitize", "crypto", 0b011, "sanitize 4"),
        ("sanitize", "crypto", 0b010, None),
        ("sanitize", "block", 0b011, "sanitize 2"),
        ("sanitize", "block", 0b001, None),
        ("zero", "auto", 0b111, "zero 1"),
        ("zero", "block", 0b111, "zero 1"),
    ],
)
def test_cyborgs_tags_choose_the_erase(start, action, strategy, sanicap, erasure):
    config = listing(clear_action=action, clear_strategy=strategy)
    rig = start(Drive(address=A, sanicap=sanicap, sanitize_polls=0), config=config)
    if erasure is None:
        refusal(rig)
        assert f"clear_strategy {strategy} requires" in str(rig.api.get("/v2/hosts/one")["skipped"])
        return
    clean_drives(rig)
    binding = rig.bind(DRIVE)
    change(rig, data={1: "secret"})

    rig.release(binding)

    assert (drive_of(rig).erasures, drive_of(rig).data) == ([erasure], {1: ""})


def test_space_that_a_tenant_took_out_of_its_namespaces_is_not_taken_for_erased(start):
    rig = start(Drive(address=A))
    clean_drives(rig)
    binding = rig.bind(DRIVE)
    change(rig, unvmcap=4096)

    rig.release(binding)

    assert rig.van(binding)["state"] == "Quarantined"
    assert "4096 bytes are in no namespace" in rig.van(binding)["fault"]


def test_discover_gives_the_remedy(tmp_path):
    (tmp_path / "machine.json").write_text(json.dumps({"drives": [{"address": A}]}))

    shown = invoke(["discover", "--machine", tmp_path / "machine.json"], env={})

    assert f"accel device clean HOST {A}" in shown


def test_host_show_gives_the_remedy_and_the_command_works(tmp_path):
    drives = [Drive(address=A, data={1: "payroll"}, broken=True)]
    hardware = SimulatedHardware(tmp_path / "state", "one", Machine(drives=drives))
    serve = Serve(tmp_path, "--simulate", config=f"[DEFAULT]\nhost = one\n[agent]\n{listing()}")
    try:
        assert REMEDY in invoke("host show one", env=serve.env)
        clean = "device clean one 3b:00.0"
        assert "still has its data" in invoke(clean, 1, env=serve.env)
        with hardware.machine() as machine:
            machine.drives[0].broken = False

        assert "is erased" in invoke(clean, env=serve.env)

        assert "clean already" in invoke(clean, env=serve.env)
        assert "1 of 1" in invoke("host show one", env=serve.env)
        assert "SIM0001" in invoke(f"device show one {A}", env=serve.env)
    finally:
        serve.kill()


def test_the_upgrade_check_names_what_older_agents_offer(tmp_path):
    config = listing(address=A).replace("nvme_driver", "nvme_driver, pci_driver")
    config += f'[pci]\ndevice_spec = {{"address": "{B}", "keep_data": "yes"}}\n'
    other = Drive(address=B, serial="OTHER", controller=1, subsystem=8)
    file = tmp_path / "status.conf"
    file.write_text(f"[database]\nconnection = sqlite:///{tmp_path}/accel.db\n")

    def check():
        done = run("accel-status", "--config-file", file, "upgrade", "check", "--json")
        return {c["check"]: c["details"] for c in json.loads(done.stdout)["checks"]}["Drives"]

    with closing(Rig(tmp_path, config=config)) as rig:
        rig.start_agent(machine=Machine(drives=[Drive(address=A), other]))
        assert check() is None

        # What an agent of the first release reports: no record of drives, and no such tag.
        report = [m for m in rig.sent if isinstance(m, Report)][-1]
        for each in report.devices:
            each.device.board_info.pop("keep_data", None)
        older = tuple(replace(each, storage=None) for each in report.devices)
        rig.conductor.receive(replace(report, devices=older, serial=report.serial + 1))

        assert REMEDY in check()
        assert f"{B} of one is storage" in check()
        assert "upgrade it" in try_clean(rig, A).fault
        assert rig.api.try_bind(DRIVE).status == 202
