"""The passthrough drivers behind the API, judged by the simulated hardware."""

import threading
from contextlib import ExitStack, closing
from unittest.mock import Mock

import pytest

from accel.drivers.passthrough.nvme import NvmeDriver
from accel.sim.cards.nvme import Drive
from accel.sim.cards.plain_pci import PlainCard
from accel.sim.machine import Machine
from tests.support.api import eventually, new_uuid
from tests.support.drives import clean_drives, try_clean
from tests.support.queue import conduct, states
from tests.support.quotas import set_quota
from tests.support.rig import Rig

A, A1, B, B1 = "0000:3b:00.0", "0000:3b:00.1", "0000:5e:00.0", "0000:5e:00.1"
ANY = {"resources:CUSTOM_PCI": "1"}
DRIVE = {"resources:CUSTOM_NVME_1B36_0010": "1"}
CONFIG = """enabled_drivers = nvme_driver, intel_nic_driver, pci_driver
[nvme]
device_spec = {"vendor_id": "1b36"}
[pci]
passthrough_whitelist = {"vendor_id": "1234"}
"""


@pytest.fixture
def start(tmp_path):
    def started(config="", **cards):
        rig = stack.enter_context(closing(Rig(tmp_path, config=CONFIG + config)))
        rig.start_agent(machine=Machine(**cards))
        clean_drives(rig)
        return rig, rig.hardware["one"]

    with ExitStack() as stack:
        yield started


def state(hardware):
    with hardware.machine() as machine:
        return machine


def address(van):
    return "{domain}:{bus}:{device}.{function}".format(**van["info"])


def reboot(rig):
    rig.stop_agent()
    with rig.hardware["one"].machine() as machine:
        machine.reboot()
    rig.start_agent()


def test_a_group_has_one_owner_and_a_card_is_not_mistaken_for_its_audio(start):
    """Known fault: functions share an IOMMU group. They go to one owner."""
    cards = [
        PlainCard(address=each, group=each[:7], product="aaaa" if each in (A, B) else "bbbb")
        for each in (A, A1, B, B1)
    ]
    rig, hardware = start(plain=cards)
    gpu, audio = (ANY | {f"trait:CUSTOM_PCI_PRODUCT_ID_{p * 4}": "required"} for p in "AB")
    owner = new_uuid()

    binding = rig.bind(gpu, gpu, instance_uuid=owner)

    assert sorted(map(address, binding["vans"])) == [A, B]
    assert "share an IOMMU group" in rig.api.try_bind(audio).fault
    sound = rig.bind(audio, on=A, instance_uuid=owner)
    assert [hardware.driver_of(each) for each in (A, A1, B, B1)] == ["vfio-pci"] * 3 + [None]
    rig.release(binding)
    assert [hardware.driver_of(each) for each in (A, A1)] == [None, "vfio-pci"]
    rig.release(sound)
    assert [(card.driver, card.override, card.resets) for card in state(hardware).plain] == [
        ("simpci", None, resets) for resets in (1, 1, 1, 0)
    ]


@pytest.mark.parametrize("queued", [False, True])
def test_a_member_that_took_an_instance_shares_no_group_with_its_owner(start, queued):
    rig, _ = start(plain=[PlainCard(address=each, group=A[:7]) for each in (A, A1)])
    set_quota(rig.api, {"CUSTOM_PCI": 1, "self_service": True}, "red")
    member = rig.api.with_headers({"X-Roles": "member", "X-Project-Id": "red"})
    fields = {"instance_uuid": new_uuid(), "device_profile_name": rig.api.profile(ANY)}
    if queued:
        rig.api.expect(204, "POST", "/v2/hosts/one/drain", {})
    taken = member.try_bind(queue=queued, **fields).json
    rig.api.expect(204, "POST", "/v2/hosts/one/resume")
    conduct(rig)
    assert (taken["state"] == "Queued", states(rig, taken)) == (queued, ["Bound"])

    assert "share an IOMMU group" in rig.api.try_bind(project_id="blue", **fields).fault


def test_vfs_are_made_for_ports_and_come_back_after_a_reboot_without_their_options(start):
    nic = PlainCard(address=A, vendor="8086", product="158b", kind="020000", total_vfs=8)
    options = "num_vfs = 3B:00.0=2\n[nic_devices]\nenabled_nic_types = x710_static\n[x710_static]\n"
    options += (
        "physical_device_mappings = physnet1:eth2|eth0\nfunction_device_mappings = GTPv1:eth0"
    )
    rig, hardware = start(options, plain=[nic])
    traits = {f"trait:CUSTOM_{name}": "required" for name in ("VF", "PHYSNET1", "GTPV1")}
    assert state(hardware).plain[0].vfs == []

    binding = rig.bind({"resources:CUSTOM_NIC": "1", **traits}, on=A1)
    rig.config.write_text(rig.config.read_text().replace(options, ""))
    reboot(rig)

    van = rig.van(binding)
    assert (van["state"], address(van), van["info"]["physical_network"]) == (
        "Ready",
        A1,
        "physnet1",
    )
    assert [vf.driver for vf in state(hardware).plain[0].vfs] == ["vfio-pci", "simpci"]
    rig.release(binding)
    assert [(vf.driver, vf.resets) for vf in state(hardware).plain[0].vfs] == [
        ("simpci", 1),
        ("simpci", 0),
    ]


def test_new_vfs_that_fall_into_one_group_are_offered_as_one(start):
    rig, hardware = start(
        "num_vfs = 3b:00.0=2", plain=[PlainCard(address=A, total_vfs=2, vf_group="g")]
    )

    assert "shares its IOMMU group" in rig.bind(ANY, expect="BindFailed")["fault"]

    rig.bind(ANY)
    assert rig.api.try_bind(ANY).status == 409
    assert [vf.driver for vf in state(hardware).plain[0].vfs] == ["vfio-pci", None]


def test_a_prebound_function_is_foreign_while_open_then_usable_and_left_on_vfio(start):
    rig, hardware = start(plain=[PlainCard(address=A, driver="vfio-pci")], opened=[A])
    assert "held by other software" in rig.api.try_bind(ANY).fault
    with hardware.machine() as machine:
        machine.opened.clear()
    rig.advance(60, step=60)

    binding = rig.bind(ANY)
    reboot(rig)
    rig.release(binding)

    assert (hardware.driver_of(A), state(hardware).plain[0].resets) == ("vfio-pci", 1)


def test_a_stopped_guest_keeps_its_drive_and_its_data(start):
    rig, hardware = start(drives=[Drive(address=A)])
    binding = rig.bind(DRIVE)
    with hardware.machine() as machine:  # What libvirt does with a managed device.
        drive = machine.drives[0]
        drive.data, drive.driver, drive.override = {1: "secret"}, "nvme", None
    rig.advance(60, step=60)

    assert rig.api.try_bind(DRIVE).status == 409
    assert (rig.van(binding)["state"], hardware.driver_of(A)) == ("Ready", "vfio-pci")
    assert state(hardware).drives[0].data == {1: "secret"}
    with hardware.held(A):
        rig.release(binding)
        assert rig.van(binding)["state"] == "Withheld"
        assert state(hardware).drives[0].data == {1: "secret"}
    rig.advance(60, step=60)
    assert (hardware.driver_of(A), state(hardware).drives[0].data) == ("nvme", {1: ""})


def test_a_long_erase_is_no_hang_and_the_next_owner_waits_for_it(start):
    rig, hardware = start(drives=[Drive(address=A, sanicap=1)])
    first = rig.bind(DRIVE)
    with hardware.machine() as machine:
        machine.drives[0].data[1], machine.drives[0].sanitize_polls = "secret", 10**6
    rig.api.release(first)
    rig.deliver()
    erasing = threading.Thread(target=rig.jobs.popleft())
    erasing.start()
    try:
        eventually(lambda: state(hardware).drives[0].erasures)
        rig.advance(200, step=10)
        assert not rig.api.all("devices")[0]["fault"]
        second = rig.api.try_bind(DRIVE).json
        rig.settle()
        assert rig.api.binding(second)["state"] == "BindStarted"
    finally:
        with hardware.machine() as machine:
            machine.drives[0].polls_left = 0
        erasing.join()
    rig.settle()

    assert rig.api.binding(second)["state"] == "Bound"
    assert state(hardware).drives[0].data == {1: ""}


def test_a_drive_that_its_driver_refuses_does_not_pass_to_one_that_would_not_erase_it(start):
    twins = [Drive(address=A), Drive(address=B, controller=1)]
    config = 'passthrough_whitelist = {"vendor_id": "1b36"}\n'

    rig, _ = start(config, drives=twins)

    assert rig.api.get("/v2/devices")["devices"] == []
    assert rig.api.try_bind(ANY).status == 409


def test_a_drive_stays_with_its_driver_while_that_cannot_scan(start, monkeypatch):
    rig, hardware = start('device_spec = {"vendor_id": "1b36"}\n', drives=[Drive(address=A)])

    monkeypatch.setattr(NvmeDriver, "scan", Mock(side_effect=OSError("no sysfs")))
    rig.advance(120, step=60)

    assert rig.api.try_bind(ANY).status == 409
    rig.release(rig.bind(DRIVE))
    assert state(hardware).drives[0].erasures


@pytest.mark.parametrize("in_use", [False, True])
def test_a_vf_keeps_its_deployable_when_its_pf_comes_to_be_managed(start, in_use):
    rig, hardware = start(plain=[PlainCard(address=A, vendor="4321", total_vfs=2)])
    rig.config.write_text(rig.config.read_text() + 'device_spec = {"address": "3b:00.1"}\n')
    rig.reload()
    hardware.host.write(f"/sys/bus/pci/devices/{A}/sriov_numvfs", "1")
    rig.advance(60, step=60)
    [before] = rig.api.get("/v2/deployables")["deployables"]
    binding = rig.bind(ANY) if in_use else None

    rig.config.write_text(rig.config.read_text() + "num_vfs = 3b:00.0=1\n")
    rig.reload()
    rig.advance(120, step=60)
    if binding:
        assert rig.van(binding)["state"] == "Ready"
        assert rig.api.try_bind(ANY).status == 409
        rig.release(binding)
        rig.advance(120, step=60)

    [after] = rig.api.get("/v2/deployables")["deployables"]
    assert after["uuid"] == before["uuid"]
    assert after["device_id"] != before["device_id"]
    assert address(rig.van(rig.bind(ANY))) == A1
    assert rig.api.try_bind(ANY).status == 409


@pytest.mark.parametrize("driver", ["nvme", "vfio-pci"])
@pytest.mark.parametrize(
    ("other", "reason"),
    [({"vendor": "144d"}, "now a 144d:0010"), ({"serial": "OTHER"}, "serial 'OTHER'")],
)
def test_another_drive_at_the_address_is_neither_handed_out_nor_erased(
    start, other, reason, driver
):
    rig, hardware = start(drives=[Drive(address=A, serial="MINE", driver=driver)])
    binding = rig.bind(DRIVE)
    assert rig.van(binding)["details"]["serial"] == "MINE"
    rig.stop_agent()
    with hardware.machine() as machine:
        machine.reboot()
        machine.drives = [Drive(address=A, data={1: "backup"}, driver=driver, **other)]
    rig.start_agent()

    assert rig.van(binding)["state"] != "Ready"
    assert reason in rig.van(binding)["fault"]
    assert hardware.driver_of(A) == driver
    rig.release(binding)
    assert rig.van(binding)["state"] == "Quarantined"
    assert reason in rig.van(binding)["fault"]
    assert (state(hardware).drives[0].data, state(hardware).drives[0].erasures) == (
        {1: "backup"},
        [],
    )


def move_drives(rig, *, swap):
    rig.stop_agent()
    with rig.hardware["one"].machine() as machine:
        machine.reboot()
        for drive in machine.drives:
            drive.address = {A: B, B: A}[drive.address] if swap else B
    rig.start_agent()


@pytest.mark.parametrize("prebound", [False, True])
def test_a_tenants_drive_that_has_moved_is_offered_only_after_its_release_has_erased_it(
    start, prebound
):
    rig, hardware = start(drives=[Drive(address=A)])
    binding = rig.bind(DRIVE)
    with hardware.machine() as machine:
        machine.drives[0].data[1] = "secret"
    move_drives(rig, swap=False)
    if prebound:  # It shows no serial then.
        rig.stop_agent()
        with hardware.machine() as machine:
            machine.drives[0].driver, machine.vfio_loaded = "vfio-pci", True
        rig.start_agent()
        assert rig.van(binding)["uuid"] in try_clean(rig, B).fault
    rig.advance(120, step=60)

    assert f"handed out at {A} as VAN {rig.van(binding)['uuid']}" in rig.api.try_bind(DRIVE).fault
    assert (rig.van(binding)["state"], state(hardware).drives[0].data) == ("Lost", {1: "secret"})
    rig.release(binding)
    assert rig.api.try_bind(DRIVE).status == 409
    rig.advance(120, step=60)

    assert (rig.van(binding)["state"], state(hardware).drives[0].data) == ("Released", {1: ""})
    assert address(rig.van(rig.bind(DRIVE))) == B
    assert len(state(hardware).drives[0].erasures) == 1


def test_of_two_drives_that_have_changed_places_only_the_released_one_is_erased(start):
    other = Drive(address=B, serial="OTHER", controller=1, subsystem=8)
    rig, hardware = start(drives=[Drive(address=A), other])
    first, second = rig.bind(DRIVE, on=A), rig.bind(DRIVE, on=B)
    with hardware.machine() as machine:
        machine.drives[0].data[1], machine.drives[1].data[1] = "first", "second"
    move_drives(rig, swap=True)

    rig.release(first)
    rig.advance(180, step=60)
    assert [drive.data[1] for drive in state(hardware).drives] == ["", "second"]
    assert rig.api.try_bind(DRIVE).status == 409
    rig.release(second)
    rig.advance(180, step=60)

    assert [drive.data[1] for drive in state(hardware).drives] == ["", ""]
    rig.bind(DRIVE, DRIVE)


def test_a_drive_is_not_erased_for_another_of_the_same_serial(start):
    rig, hardware = start(drives=[Drive(address=A, controller=1, subsystem=8), Drive(address=B)])
    binding = rig.bind(DRIVE, on=B)
    with hardware.machine() as machine:
        machine.drives[0].data[1], machine.drives[1].data[1] = "idle", "secret"
        machine.drives[1].broken = True
    rig.release(binding)
    rig.stop_agent()
    rig.start_agent()
    rig.advance(120, step=60)

    assert rig.van(binding)["state"] == "Quarantined"
    assert [drive.data[1] for drive in state(hardware).drives] == ["idle", "secret"]


def test_a_drive_that_cannot_be_erased_where_it_has_moved_to_stays_closed(start):
    rig, hardware = start(drives=[Drive(address=A)])
    binding = rig.bind(DRIVE)
    with hardware.machine() as machine:
        machine.drives[0].data[1], machine.drives[0].broken = "secret", True
    move_drives(rig, swap=False)

    rig.release(binding)
    rig.advance(180, step=60)

    assert rig.van(binding)["state"] == "Quarantined"
    assert "has not been erased" in rig.api.try_bind(DRIVE).fault


def test_a_card_serves_although_its_prebound_audio_is_not_listed(start):
    fields = {"group": "g", "driver": "vfio-pci"}
    cards = [PlainCard(address=A, **fields), PlainCard(address=A1, vendor="aaaa", **fields)]
    rig, hardware = start(plain=cards, vfio_loaded=True)
    owner = new_uuid()

    binding = rig.bind(ANY, instance_uuid=owner)

    assert address(rig.van(binding)) == A
    assert rig.api.try_bind(ANY, instance_uuid=owner).status == 409
    rig.release(binding)
    assert [(card.driver, card.resets) for card in state(hardware).plain] == [
        ("vfio-pci", 1),
        ("vfio-pci", 0),
    ]
