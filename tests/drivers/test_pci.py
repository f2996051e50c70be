"""The model of PCI that all drivers share: VFIO drivers, IOMMU groups and holders of nodes."""

import json
from dataclasses import replace

import pytest

from accel.agent import discovery
from accel.drivers import InUse, Unit
from accel.drivers.contract.host import Holder, describe_holders
from accel.drivers.host_access import pci
from accel.drivers.linux import LinuxHost
from accel.errors import BadConfiguration
from accel.sim.cards.mdev_gpu import Gpu
from accel.sim.cards.nvidia import NvidiaGpu
from accel.sim.cards.nvidia_state import VgpuSlot
from accel.sim.cards.nvme import Drive
from accel.sim.cards.plain_pci import PlainCard
from accel.sim.host import SimulatedHost
from accel.sim.machine import Machine, Process
from accel.sim.pci_bus import Function
from tests.support.api import new_uuid
from tests.support.benches import load_driver
from tests.support.passthrough import bound, unit_of

A, A1, B, LOW = "0000:3b:00.0", "0000:3b:00.1", "0000:5e:00.0", "0000:3a:01.0"
NODE, VARIANT = "/dev/accel/accel0", "mlx5_vfio_pci"


def spec(section="pci", **entry):
    return f"[{section}]\ndevice_spec = {json.dumps(entry or {'address': A})}\n"


@pytest.fixture
def make(tmp_path):
    def made(*plain, config=None, name="pci_driver", **fields):
        host = SimulatedHost(tmp_path / "m.json", Machine(plain=list(plain), **fields))
        return load_driver(name, host, tmp_path, config or spec())

    return made


def state(driver):
    with driver.host.machine() as machine:
        return machine


def run(driver, *processes):
    with driver.host.machine() as machine:
        machine.processes = list(processes)


def discover(driver):
    """The addresses that are open to binds, and the reasons for the others."""
    devices, skipped = discovery.discover_devices({"driver": driver})
    parts = (part for _, device in devices for part in device.deployables if not part.closed)
    offered = [p.name for part in parts for offer in part.offers for p in offer.positions]
    return offered, " ".join(each.reason for each in skipped)


def group_node(driver, path):
    return f"/dev/vfio/{driver.host.link(f'{path}/iommu_group')}"


@pytest.mark.parametrize(
    ("found", "variant", "opened", "expected"),
    [
        ("simpci", None, False, "vfio-pci"),
        ("simpci", VARIANT, False, VARIANT),
        (VARIANT, None, False, VARIANT),
        ("vfio-pci", VARIANT, False, VARIANT),
        ("vfio-pci", VARIANT, True, "vfio-pci"),
    ],
)
def test_a_function_goes_to_its_best_vfio_driver(make, found, variant, opened, expected):
    other = PlainCard(address=B, product="ffff", vfio_variant="qat_vfio_pci")
    card = PlainCard(address=A, driver=found, vfio_variant=variant)
    function = pci.Function(make(other, card, opened=[A] * opened).host, A)
    function.bind_vfio()
    assert (function.driver(), function.on_vfio()) == (expected, True)


def test_of_several_variants_the_one_with_the_fewest_wildcards_wins(make, monkeypatch):
    host = make(PlainCard(address=A)).host
    aliases = [
        ("vfio_pci:v00001234d*sv*sd*bc*sc*i*", "vendor_vfio_pci"),
        ("vfio_pci:v00001234d000011E8sv*sd*bc*sc*i*", "product_vfio_pci"),
        ("vfio_pci:v00001234d000011E8sv*sd*bc03sc02i00*", "display_vfio_pci"),
        ("vfio_pci:v*d*sv*sd*bc*sc*i*", "vfio_pci"),
    ]
    monkeypatch.setattr(host, "vfio_aliases", lambda: aliases)
    pci.Function(host, A).bind_vfio()
    assert pci.Function(host, A).driver() == "product_vfio_pci"


def test_a_function_that_a_guest_holds_on_a_variant_is_foreign_and_left_alone(make):
    driver = make(PlainCard(address=A, driver=VARIANT), opened=[A])
    (part,) = driver.inspect(A, (), None).deployables
    assert [each.place.position.name for each in part.foreign] == [A]
    function = pci.Function(driver.host, A)
    for call in (function.unbind, function.reset):
        with pytest.raises(InUse, match="still open"):
            call()


@pytest.mark.parametrize(
    ("kind", "its_driver", "blocks"),
    [
        ("060000", None, False),
        ("060400", "pcieport", False),
        ("130000", None, False),
        ("020000", "pci-stub", False),
        ("060000", "skl_uncore", True),
        ("060400", "shpchp", True),
        ("020000", "vfio-pci", True),
        ("020000", VARIANT, True),
    ],
)
def test_a_member_blocks_its_group_by_its_driver_and_not_by_its_class(
    make, kind, its_driver, blocks
):
    member = PlainCard(address=LOW, kind=kind, driver=its_driver, group="g")
    driver = make(PlainCard(address=A, group="g"), member)
    assert pci.Function(driver.host, A).group_blockers() == [LOW] * blocks

    offered, reasons = discover(driver)
    if blocks:
        assert (offered, f"shares its IOMMU group with {LOW}" in reasons) == ([], True)
    else:
        unit = bound(driver, A)
        assert (offered, unit.deployable, driver.verify(A, unit)) == ([A], f"one_{A}", True)
        driver.release(A, unit)
        assert state(driver).plain[1] == member


def test_a_driverless_member_goes_to_no_other_owner_and_does_not_leak(make, tmp_path):
    ascend = PlainCard(address=B, vendor="19e5", product="d100", driver=None, group="g")
    driver = make(PlainCard(address=A, group="g"), ascend)
    rival = load_driver("huawei_ascend_driver", driver.host, tmp_path)
    devices, _ = discovery.discover_devices({"pci": driver, "ascend": rival})
    assert [device.address for _, device in devices] == [A]

    unit = unit_of(driver, A)
    pci.Function(driver.host, B).bind_vfio()
    with pytest.raises(InUse, match=f"{B} is in its IOMMU group"):
        driver.prepare(A, unit)


@pytest.mark.parametrize(
    ("kind", "reason"),
    [("068000", ""), ("060400", "a bridge"), ("060000", "a host bridge"), ("080600", "an IOMMU")],
)
def test_an_nvswitch_is_handed_out_but_nothing_that_the_host_needs(make, kind, reason):
    driver = make(PlainCard(address=A, kind=kind))
    assert discover(driver) == (([], f"{A} is {reason}") if reason else ([A], ""))
    if not reason:
        assert driver.verify(A, bound(driver, A))


def test_a_group_that_cannot_be_listed_is_reported(tmp_path):
    card = tmp_path / "sys/bus/pci/devices" / A
    card.mkdir(parents=True)
    (card / "reset").touch()
    (card / "iommu_group").symlink_to("../../../../kernel/iommu_groups/7")
    offered, reasons = discover(
        load_driver("pci_driver", LinuxHost(tmp_path / "sys"), tmp_path, spec())
    )
    assert not offered
    assert f"{A}/iommu_group/devices cannot be read" in reasons


@pytest.mark.parametrize(("enable", "foreign"), [(None, 0), ("0", 0), ("1", 1)])
def test_in_a_copy_of_sysfs_only_an_enabled_function_counts_as_open(tmp_path, enable, foreign):
    card, group = tmp_path / "bus/pci/devices" / A, tmp_path / "kernel/iommu_groups/7"
    for directory in (card / "reset", group / "devices" / A):
        directory.mkdir(parents=True)
    (card / "iommu_group").symlink_to(group)
    (card / "driver").symlink_to(VARIANT)
    if enable:
        (card / "enable").write_text(enable)
    driver = load_driver("pci_driver", LinuxHost(tmp_path), tmp_path, spec())
    assert len(driver.inspect(A, (), None).deployables[0].foreign) == foreign


def test_a_function_lies_below_its_root_complex_and_bridges(make):
    host = make(PlainCard(address=A, pci_path=("pci0000:3a", LOW))).host
    assert host.resolve(f"{pci.DEVICES}/{A}") == f"/sys/devices/pci0000:3a/{LOW}/{A}"
    assert pci.Function(host, LOW).why_unassignable() == f"{LOW} is a bridge"


@pytest.mark.parametrize(
    ("process", "reason"),
    [
        (Process(812, "exporter", opened=[NODE]), "open in 'exporter' (pid 812)"),
        (Process(9, "sleep", given=[NODE]), "given to the container of 'sleep' (pid 9)"),
    ],
)
def test_a_held_member_closes_its_group_and_a_bind_moves_nothing(make, process, reason):
    cards = PlainCard(address=A, group="g"), PlainCard(address=A1, group="g", node=NODE)
    driver = make(*cards, config=spec(address="3b:00.*"))
    unit = unit_of(driver, A, A1)
    run(driver, process)

    assert discover(driver) == ([], f"{A1} is still {reason}")
    with pytest.raises(InUse) as refusal:
        driver.prepare(A, unit)
    assert str(refusal.value) == f"{A1} is still {reason}"
    assert [card.driver for card in state(driver).plain] == ["simpci", "simpci"]

    run(driver, Process(9, "sleep", given=[NODE], privileged=True))
    assert driver.prepare(A, unit)


def test_a_proc_that_cannot_be_read_means_no(make):
    driver = make(PlainCard(address=A, node=NODE), faults={"/proc": "fail"})
    assert discover(driver) == (
        [],
        f"cannot tell who is using {A}: [Errno 5] Input/output error: '/proc'",
    )
    with pytest.raises(InUse, match="cannot tell who is using"):
        driver.prepare(A, unit_of(driver, A))
    assert state(driver).plain[0].driver == "simpci"


@pytest.mark.parametrize("node", ["/dev/nvme0", "/dev/nvme7n1", "/dev/nvme7n1p1", "/dev/ng7n1"])
def test_a_drive_is_held_through_any_of_its_nodes_but_not_by_udev(make, node):
    function = pci.Function(make(drives=[Drive(address=A)]).host, A)
    run(function, Process(5, "qemu", [node]), Process(6, "(udev-worker)", ["/dev/nvme7n1"]))
    assert [each.pid for each in function.holders()] == [5]


def test_a_bind_outwaits_whoever_probes_a_drive_that_it_showed_to_the_host(make, monkeypatch):
    drive = Drive(address=A, driver="vfio-pci")
    driver = make(name="nvme_driver", config=spec("nvme"), drives=[drive])
    run(driver, Process(7, "multipathd", ["/dev/nvme7n1"]))
    monkeypatch.setattr("time.sleep", lambda seconds: run(driver))
    assert driver.verify(A, bound(driver, A))


def test_holders_are_named_briefly_and_as_text():
    many = [Holder(pid, "a\n\x1b[2J", node) for pid in range(1, 100) for node in ("x", "y")]
    assert (
        describe_holders(many)
        == ", ".join(f"'a??[2J' (pid {n})" for n in (1, 2, 3, 4)) + " and 95 more"
    )


def test_a_function_is_not_released_while_a_container_has_its_group(make):
    driver = make(PlainCard(address=A))
    unit = bound(driver, A)
    node = group_node(driver, f"{pci.DEVICES}/{A}")
    run(driver, Process(9, "sleep", given=["/dev/vfio/vfio", node]))
    with pytest.raises(InUse, match="the container of 'sleep'"):
        driver.release(A, unit)

    run(driver, Process(10, "neighbour", given=["/dev/vfio/vfio"]))
    driver.release(A, unit)
    assert state(driver).plain[0].driver == "simpci"


def first_unit(driver, address):
    (part,) = driver.inspect(address, (), None).deployables
    unit = Unit(uuid=new_uuid(), deployable=part.name, place=part.offers[0].at())
    return replace(unit, handle=driver.prepare(address, unit))


def test_an_mdev_is_not_removed_while_a_container_has_its_group(make):
    driver = make(name="mdev_driver", config="\n", gpus=[Gpu(address=A)])
    unit = first_unit(driver, A)
    node = group_node(driver, f"/sys/bus/mdev/devices/{unit.uuid}")
    run(driver, Process(9, "sleep", given=[node]))
    with pytest.raises(InUse, match="the container of 'sleep'"):
        driver.release(A, unit)
    assert list(state(driver).gpus[0].mdevs) == [unit.uuid]


def test_a_host_device_waits_for_containers_only_if_it_has_one_owner(make):
    driver = make(name="host_device_driver", config="[host_devices]\nnodes=/dev/kvm,/dev/hwrng=1")
    shared, own = first_unit(driver, "/dev/kvm"), first_unit(driver, "/dev/hwrng")
    rngd = Process(3, "rngd", opened=["/dev/hwrng"])
    run(driver, rngd, Process(9, "sleep", given=["/dev/kvm", "/dev/hwrng"]))

    driver.release("/dev/kvm", shared)
    with pytest.raises(InUse, match=r"given to the container of 'sleep' \(pid 9\)$"):
        driver.release("/dev/hwrng", own)
    run(driver, rngd)
    driver.release("/dev/hwrng", own)


VF = "0000:3b:00.4"


def with_vgpu():
    vfs, slots = [Function(address=VF, driver="nvidia")], {VF: VgpuSlot(current=746)}
    return [NvidiaGpu(address=A, interface="vfio", vfs=vfs, slots=slots)]


@pytest.mark.parametrize(
    ("value", "managed"),
    [
        *((each, False) for each in ("no", "No", "false", "off", "n", "0", False, 0)),
        *((each, True) for each in ("yes", "TRUE", True, None)),
    ],
)
def test_an_unmanaged_function_stays_on_its_driver(make, value, managed):
    driver = make(config=spec(address=VF, managed=value), nvidia=with_vgpu())
    (part,) = driver.inspect(VF, (), None).deployables
    assert [offer.unmanaged for offer in part.offers] == [not managed]

    unit = bound(driver, VF)
    assert unit.handle.details.get("managed") == (None if managed else "no")
    assert state(driver).nvidia[0].vfs[0].driver == ("vfio-pci" if managed else "nvidia")
    assert driver.verify(VF, unit)


def test_an_unmanaged_function_is_guarded_and_reset_though_its_tag_has_gone(make):
    unit = bound(make(config=spec(address=VF, managed="no"), nvidia=with_vgpu()), VF)
    driver = make(config=spec(address=VF))
    with driver.host.machine() as machine:
        machine.opened = [VF]
    assert driver.inspect(VF, (), None).deployables[0].foreign
    with pytest.raises(InUse):
        driver.release(VF, unit)

    with driver.host.machine() as machine:
        machine.opened = []
    driver.release(VF, unit)
    card = state(driver).nvidia[0]
    assert (card.vfs[0].driver, card.vfs[0].resets, card.vgpus()) == ("nvidia", 1, [746])


def test_a_group_is_managed_or_unmanaged_as_a_whole(make):
    config = spec(address=A, managed="no") + spec(address=A1)
    driver = make(*(PlainCard(address=each, group="g") for each in (A, A1)), config=config)
    assert discover(driver) == ([], f"{A}, {A1} share an IOMMU group, but differ in `managed`")


def test_an_unmanaged_drive_is_not_offered_as_it_could_not_be_erased(make):
    config = spec("nvme", address=A, managed=False)
    offered, reasons = discover(make(name="nvme_driver", config=config, drives=[Drive(address=A)]))
    assert (offered, "managed=no" in reasons) == ([], True)


@pytest.mark.parametrize(
    ("tags", "reason"),
    [
        ({"managed": "never"}, "managed must be yes or no"),
        ({"managed": ""}, "managed must be yes or no"),
        ({"managed": ["no"]}, "managed must be yes or no"),
        ({"manged": "no"}, "is 'managed' meant"),
        ({"physical-network": "a"}, "is 'physical_network' meant"),
    ],
)
def test_a_tag_that_cannot_be_read_is_refused(make, tags, reason):
    with pytest.raises(BadConfiguration, match=reason):
        make(config=spec(address=A, **tags))


def test_tags_that_accel_does_not_act_on_are_shown(make):
    config = spec(address=A, one_time_use="true", remote_managed="false", managed="yes")
    device = make(PlainCard(address=A), config=config).inspect(A, (), None)
    assert device.board_info["ignored_tags"] == "one_time_use, remote_managed"


def test_qat_enables_every_vf_but_only_as_many_as_were_asked_for_are_offered(make):
    card = PlainCard(address=A, vendor="8086", product="4940", total_vfs=16, vf_product="4941")
    driver = make(card, name="intel_qat_driver", config=f"[pci]\nnum_vfs = {A}=2")
    before = discover(driver)[0]
    bound(driver, A, A1)
    assert len(state(driver).plain[0].vfs) == len(driver.parts(A)) == 16
    assert discover(driver)[0] == before == [A1, "0000:3b:00.2"]
