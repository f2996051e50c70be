"""What the passthrough drivers offer and refuse, and how they clean."""

import itertools
import json
from dataclasses import replace

import pytest

from accel.agent import discovery
from accel.drivers import DriverError, InUse, pci_handle
from accel.drivers.linux import LinuxHost
from accel.errors import BadConfiguration, Invalid
from accel.sim.cards.nvme import Drive
from accel.sim.cards.plain_pci import PlainCard
from accel.sim.host import SimulatedHost
from accel.sim.machine import Machine
from accel.sim.pci_bus import Function
from tests.support.benches import load_driver
from tests.support.passthrough import bound, unit_of

A, A1, A2, B = "0000:3b:00.0", "0000:3b:00.1", "0000:3b:00.2", "0000:5e:00.0"
ALL = '[pci]\ndevice_spec = {"address": "*"}\n'
NVME = '[nvme]\ndevice_spec = {"address": "*"}\n'


def nic(address=A, **fields):
    return PlainCard(address=address, vendor="8086", product="1572", kind="020000", **fields)


def with_vfs(**fields):
    vfs = [Function(address=each, driver="simpci") for each in (A1, A2)]
    return nic(total_vfs=4, vf_product="154c", vfs=vfs, **fields)


@pytest.fixture
def make(tmp_path):
    def made(name, config, *cards, **fields):
        plain = [card for card in cards if isinstance(card, PlainCard)]
        drives = [card for card in cards if isinstance(card, Drive)]
        machine = Machine(plain=plain, drives=drives, **fields)
        return load_driver(name, SimulatedHost(tmp_path / "m.json", machine), tmp_path, config)

    return made


def discover(driver):
    devices, skipped = discovery.discover_devices({"driver": driver})
    offers = (o for _, device in devices for part in device.deployables for o in part.offers)
    return {p.name: o for o in offers for p in o.positions}, " ".join(s.reason for s in skipped)


def card_of(driver):
    with driver.host.machine() as machine:
        return machine.cards()[0]


def used(driver):
    """A drive's unit, whose owner has written to every namespace."""
    unit = bound(driver, A)
    with driver.host.machine() as machine:
        machine.drives[0].data = dict.fromkeys(machine.drives[0].data, "secret")
    return unit


@pytest.mark.parametrize(
    ("spec", "expected"),
    [
        ({"vendor_id": "0x1234", "product_id": "11E8"}, [B]),
        ([{"product_id": "154c"}, {"address": "0x5E:0.0"}], [A1, A2, B]),
        ({"address": "*:3b:00.2", "trusted": "true"}, [A2]),
        ({"address": ".1"}, [A1]),
        ({"address": A, "product_id": "154c"}, [A1, A2]),
        ({"address": {"bus": "3b|5e", "function": "[02]"}}, [A2, B]),
        ({"devname": "eth0"}, [A1, A2]),
        ({"devname": "eth0v1"}, [A2]),
        ({"address": "0001:5e:00.0"}, []),
    ],
)
def test_the_allow_list_selects_as_novas_does(make, spec, expected):
    config = f"[pci]\ndevice_spec = {json.dumps(spec)}"
    offers, _ = discover(make("pci_driver", config, with_vfs(), PlainCard(address=B)))
    assert sorted(offers) == expected


@pytest.mark.parametrize(
    ("option", "complaint"),
    [
        ("device_spec = {vendor_id: 1}", "not JSON"),
        ("device_spec = [[]]", "neither a JSON object"),
        ("device_spec = {}", "at least one of"),
        ('passthrough_whitelist = {"vendor_id": "10de", "adress": "1"}', "is 'address' meant"),
        ('device_spec = {"vendor_id": 8086}', "string of hex digits"),
        ('device_spec = {"address": "3b:20.0"}', "up to 1f"),
        ('device_spec = {"address": {"bus": "("}}', "bad regular expression"),
        ('device_spec = {"address": {"device": "00"}}', "domain, bus, slot, function"),
        ('device_spec = {"address": "3b:00.0", "devname": "eth0"}', "not both"),
        ("num_vfs = 3b:00.0", "a number of VFs"),
    ],
)
def test_a_bad_option_is_refused_with_its_cause(make, option, complaint):
    with pytest.raises(BadConfiguration, match=rf"\[pci\] {option.split()[0]}.*{complaint}"):
        make("pci_driver", f"[pci]\n{option}")


@pytest.mark.parametrize(
    ("tags", "complaint"),
    [
        ({"clear_action": "shred"}, "clear_action must be one of auto, sanitize, zero"),
        ({"clear_strategy": 4}, "clear_strategy must be one of auto, crypto, block"),
        ({"clear_action": "zero", "clear_strategy": "crypto"}, "cannot go with"),
        ({"clear_stratgy": "crypto"}, "is 'clear_strategy' meant"),
        ({"keep_data": "yes"}, "always erases"),
        ({"keep_data": "perhaps"}, "keep_data must be yes or no"),
    ],
)
def test_a_tag_that_cannot_be_honoured_is_refused(make, tags, complaint):
    with pytest.raises(BadConfiguration, match=complaint):
        make("nvme_driver", f"[nvme]\ndevice_spec = {json.dumps({'address': '*', **tags})}")


def test_a_bad_nic_section_is_refused(make):
    config = "[nic_devices]\nenabled_nic_types = x\n[x]\nphysical_device_mappings = eth0"
    with pytest.raises(Invalid, match=r"\[x\] physical_device_mappings.*physnet1:eth2"):
        make("intel_nic_driver", config)


@pytest.mark.parametrize(
    ("card", "reason"),
    [
        (nic(up=["eth0"]), "eth0 is up"),
        (nic(masters={"eth0": "bond0"}), "enslaved to bond0"),
        (nic(in_container=["eth0"]), "another network namespace"),
        (PlainCard(address=A, kind="030000", boot_display=True), "boot display"),
        (PlainCard(address=A, kind="060400"), "is a bridge"),
        (PlainCard(address=A, resettable=False), "allow_without_reset"),
        (with_vfs(), "has 2 VFs enabled"),
        (Drive(address=A, mounted=["nvme7n1p1"]), "nvme7n1p1 is mounted"),
        (Drive(address=A, holders={"nvme7n1": "dm-3"}), "part of dm-3"),
    ],
)
def test_what_cannot_be_offered_has_its_reason_on_a_copy_of_sysfs_too(make, tmp_path, card, reason):
    config = ALL.replace("}", ', "keep_data": "yes"}')
    driver = make("pci_driver", config, card)
    tree = Machine(plain=[card]).tree()
    for path in tree.children:
        (tmp_path / path[1:]).mkdir(parents=True, exist_ok=True)
    for path, file in tree.files.items():
        (tmp_path / path[1:]).write_text(f"{file.text}\n")
    for path, target in tree.links.items():
        (tmp_path / path[1:]).symlink_to(tmp_path / target[1:])
    for directory, names in tree.children.items():
        for path in (tmp_path / directory[1:] / name for name in names):
            if not (path.exists() or path.is_symlink()):
                path.mkdir()

    for each in (driver, load_driver("pci_driver", LinuxHost(tmp_path / "sys"), tmp_path, config)):
        offers, reasons = discover(each)
        assert A not in offers
        assert reason in reasons


def test_a_group_needs_all_its_members_listed_but_not_its_bridge(make):
    cards = [PlainCard(address=each, group="g") for each in (A, A1)]
    cards += [PlainCard(address=B, group="h"), PlainCard(address=A2, group="h", kind="060400")]
    config = '[pci]\ndevice_spec = {"address": ".0"}'
    offers, reasons = discover(make("pci_driver", config, *cards))
    assert list(offers) == [B]
    assert f"shares its IOMMU group with {A1}" in reasons


def test_a_card_that_errors_on_every_read_does_not_hide_the_others(make):
    cards, faults = (nic(total_vfs=4), nic(B, interface="eth1")), {f"*{A}/*": "fail"}
    driver = make("intel_nic_driver", "[pci]\nnum_vfs = 3b:00.0=2", *cards, faults=faults)
    offers, reasons = discover(driver)
    assert list(offers) == [B]
    assert "Input/output error" in reasons


def test_a_function_without_a_reset_serves_if_the_operator_accepts_it(make):
    card = PlainCard(address=A, resettable=False)
    driver = make("pci_driver", ALL + "allow_without_reset = 3b:00.0", card)
    driver.release(A, bound(driver, A))
    assert card_of(driver) == card


def test_a_disk_that_the_host_took_since_discovery_is_left_alone(make):
    driver = make("nvme_driver", NVME, Drive(address=A, data={1: "the host's"}))
    unit = unit_of(driver, A)
    with driver.host.machine() as machine:
        machine.opened.append("/dev/nvme7n1p1")
    before = card_of(driver)

    with pytest.raises(InUse, match="nvme7n1 is mounted or held open"):
        driver.prepare(A, unit)
    with pytest.raises(InUse):
        driver.release(A, replace(unit, handle=pci_handle(A)))
    driver.release(A, unit)

    assert card_of(driver) == before


@pytest.mark.parametrize("interrupted", ["prepare", "release"])
def test_a_crash_at_any_write_still_gives_the_group_back(make, monkeypatch, interrupted):
    driver = make("pci_driver", ALL, *(PlainCard(address=a, group="g") for a in (A, A1)))
    write = driver.host.write
    for last in itertools.count():
        unit = bound(driver, A) if interrupted == "release" else unit_of(driver, A)
        writes = iter(range(last))

        def crashing(path, value, writes=writes):
            next(writes)
            write(path, value)

        with monkeypatch.context() as patch:
            patch.setattr(driver.host, "write", crashing)
            try:
                getattr(driver, interrupted)(A, unit)
                break
            except StopIteration:
                pass
        driver.release(A, unit)
        with driver.host.machine() as machine:
            assert [(card.driver, card.override) for card in machine.plain] == [
                ("simpci", None)
            ] * 2
    assert last > 3


def test_a_bind_that_the_kernel_ignores_fails(make):
    driver = make("pci_driver", ALL, PlainCard(address=A), faults={"*/drivers_probe": "ignore"})
    with pytest.raises(DriverError, match="vfio-pci did not take"):
        bound(driver, A)


def test_a_handle_from_cyborg_is_located_and_released(make):
    card = with_vfs()
    card.vfs[1].driver = "vfio-pci"
    config = "[nic_devices]\nenabled_nic_types = x\n[x]\ndevice_addresses = 3b:00.2"
    driver = make("intel_nic_driver", config, card, opened=[A2])
    (deployable,) = driver.inspect(A, (), None).deployables
    handle = pci_handle(A2)
    handle = replace(handle, info={**handle.info, "bus": "3B", "physical_network": "old"})

    unit = replace(
        unit_of(driver, A, A2), place=driver.locate(A, deployable, handle), handle=handle
    )

    assert (deployable.name, driver.parts(A)) == (f"one_{A2}", [A1, A2])
    assert driver.verify(A, unit)
    assert driver.prepare(A, unit).info["physical_network"] == "old"
    with driver.host.machine() as machine:
        machine.opened.clear()
    driver.release(A, unit)
    assert [vf.resets for vf in card_of(driver).vfs] == [0, 1]


@pytest.mark.parametrize(
    ("name", "card", "expected"),
    [
        ("pci", nic(), "CUSTOM_PCI OWNER_CYBORG CUSTOM_PCI_PRODUCT_ID_1572 CUSTOM_PCI_INTEL"),
        ("intel_nic", nic(), "CUSTOM_NIC CUSTOM_PF"),
        ("intel_qat", PlainCard(address=A, vendor="8086", product="37c8"), "CUSTOM_QAT"),
        (
            "inspur_fpga",
            PlainCard(address=A, vendor="1bd4", product="a115"),
            "FPGA CUSTOM_FPGA_INSPUR CUSTOM_FPGA_PRODUCT_ID_A115",
        ),
        (
            "inspur_nvme_ssd",
            Drive(address=A, vendor="1bd4", product="1003"),
            "CUSTOM_SSD CUSTOM_SSD_INSPUR CUSTOM_SSD_PRODUCT_ID_1003",
        ),
        ("inspur_fpga", Drive(address=A, vendor="1bd4"), ""),
        ("amd_mxgpu", PlainCard(address=A, vendor="1002", product="73a1", total_vfs=4), ""),
    ],
)
def test_classes_and_traits_are_cyborgs(make, name, card, expected):
    offers, _ = discover(make(f"{name}_driver", ALL, card))
    assert [w for o in offers.values() for w in (o.resource_class, *o.traits)] == expected.split()


def test_naming_the_spdk_driver_gives_a_warning(make, caplog):
    assert discover(make("nvmf_spdk_driver", "", Drive(address=A))) == ({}, "")
    assert "nvmf_spdk_driver discovers nothing" in caplog.text


@pytest.mark.parametrize(
    ("fields", "erasures"),
    [
        ({"sanicap": 0b111}, ["sanitize 4"]),
        ({"sanicap": 0b110, "sanitize_status": 1}, ["sanitize 2"]),
        ({"sanicap": 0b100, "sanitize_status": 3}, ["sanitize 3"]),
        ({}, ["format 1 1", "format 5 1"]),
        ({"oacs": 0}, ["zero 1", "zero 5"]),
        ({"fna": 0b110, "detached": [1]}, ["format 5 2"]),
    ],
)
def test_the_strongest_erase_reaches_every_namespace_and_no_other_drive(make, fields, erasures):
    other = Drive(address=B, controller=7, subsystem=0, data={1: "another's"})
    driver = make("nvme_driver", NVME, Drive(address=A, data={1: "", 5: ""}, **fields), other)

    driver.release(A, used(driver))

    with driver.host.machine() as machine:
        drive = machine.drives[0]
        assert (drive.erasures, drive.data, drive.driver) == (erasures, {1: "", 5: ""}, "nvme")
        assert machine.drives[1] == other


@pytest.mark.parametrize(
    ("fields", "complaint"),
    [
        ({"sanicap": 1, "broken": True}, "its log shows status 3"),
        ({"broken": True}, "still has its data"),
        ({"detached": [2]}, "namespace 2 is detached"),
        ({"oacs": 0, "broken": True}, "still has its data after it was zeroed"),
    ],
)
def test_an_erase_that_may_have_left_data_fails_the_release(make, fields, complaint):
    driver = make("nvme_driver", NVME, Drive(address=A, data={1: "", 2: ""}, **fields))
    with pytest.raises(DriverError, match=complaint):
        driver.release(A, used(driver))


def test_a_sanitize_that_outlasts_its_timeout_is_not_started_again(make, monkeypatch):
    drive = Drive(address=A, sanicap=1, sanitize_polls=6)
    driver = make("nvme_driver", NVME + "cleanup_timeout = 30", drive)
    unit = used(driver)
    with monkeypatch.context() as patch:
        patch.setattr("time.monotonic", itertools.count(step=10).__next__)
        with pytest.raises(DriverError, match=r"cleanup_timeout \(30 s\)"):
            driver.release(A, unit)

    driver.release(A, unit)

    assert (card_of(driver).erasures, card_of(driver).data) == (["sanitize 4"], {1: ""})


def test_controllers_that_share_their_media_are_not_offered(make):
    drives = Drive(address=A), Drive(address=B, controller=1)
    offers, reasons = discover(make("nvme_driver", NVME, *drives))
    assert not offers
    assert f"{A} shares its media with nvme1" in reasons


@pytest.mark.parametrize("call", ["prepare", "verify", "release"])
def test_another_product_at_a_units_address_is_left_alone(make, call):
    driver = make("pci_driver", ALL, PlainCard(address=A))
    unit = bound(driver, A)
    with driver.host.machine() as machine:
        machine.plain[0].product = "aaaa"
    before = card_of(driver)

    with pytest.raises(DriverError, match="now a 1234:aaaa, not the 1234:11e8"):
        getattr(driver, call)(A, unit)

    assert card_of(driver) == before


@pytest.mark.parametrize("cmic", [0b01, 0b10])
def test_a_drive_that_may_have_another_port_is_not_offered(make, cmic):
    offers, reasons = discover(make("nvme_driver", NVME, Drive(address=A, cmic=cmic)))
    assert not offers
    assert "allow_shared_media" in reasons


def test_a_dual_port_drive_on_vfio_is_neither_bound_nor_erased(make):
    fields = {"driver": "vfio-pci", "cmic": 0b11, "sanicap": 1}
    drives = Drive(address=A, **fields), Drive(address=B, controller=1, **fields)
    driver = make("nvme_driver", NVME, *drives, vfio_loaded=True, opened=[B])
    unit = unit_of(driver, A)

    with pytest.raises(DriverError, match="allow_shared_media"):
        driver.prepare(A, unit)
    assert card_of(driver).driver == "vfio-pci"
    with pytest.raises(DriverError, match="allow_shared_media"):
        driver.release(A, replace(unit, handle=pci_handle(A)))
    assert card_of(driver).erasures == []


def test_a_dual_port_drive_serves_if_the_operator_accepts_it(make):
    driver = make("nvme_driver", NVME + "allow_shared_media = 3b:00.0", Drive(address=A, cmic=3))
    driver.release(A, used(driver))
    assert card_of(driver).data == {1: ""}


GPU_ONLY = '[pci]\npassthrough_whitelist = {"product_id": "aaaa"}'


def gpu_with(other, its_driver, gpu=A):
    return (
        PlainCard(address=gpu, product="aaaa", group="g"),
        PlainCard(address=other, group="g", driver=its_driver),
    )


@pytest.mark.parametrize("its_driver", ["vfio-pci", "pci-stub", None])
@pytest.mark.parametrize(("gpu", "audio"), [(A, A1), (A1, A)])
def test_an_idle_unlisted_function_of_the_card_is_never_offered_or_moved(
    make, its_driver, gpu, audio
):
    cards = gpu_with(audio, its_driver, gpu)
    driver = make("pci_driver", GPU_ONLY, *cards, vfio_loaded=True)
    assert (list(discover(driver)[0]), driver.scan(), driver.parts(A)) == ([gpu], [A], [A1])

    unit = bound(driver, A, gpu)
    assert driver.verify(A, unit)
    driver.release(A, unit)

    with driver.host.machine() as machine:
        assert (machine.plain[0].driver, machine.plain[1]) == ("simpci", cards[1])
        assert (machine.plain[1].driver, machine.plain[1].resets) == (its_driver, 0)


def test_an_unlisted_function_of_another_slot_on_vfio_is_no_companion(make):
    offers, reasons = discover(make("pci_driver", GPU_ONLY, *gpu_with(B, "vfio-pci")))
    assert not offers
    assert f"shares its IOMMU group with {B}" in reasons


def test_a_companion_that_the_host_took_since_discovery_is_left_alone(make):
    driver = make("pci_driver", GPU_ONLY, *gpu_with(A1, None))
    unit = unit_of(driver, A)
    driver.host.write("/sys/bus/pci/drivers_probe", A1)
    with pytest.raises(InUse, match="unlisted, and on simpci"):
        driver.prepare(A, unit)
