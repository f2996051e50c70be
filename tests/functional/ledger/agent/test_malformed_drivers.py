"""Whatever one driver gets wrong about one device, the host's other devices go on serving."""

import threading
from dataclasses import replace

import pytest

from accel.drivers import DriverError, Handle, Link, Offer, Partition
from accel.drivers.generic.fake import OFFER, FakeDriver
from accel.drivers.generic.mdev import MdevDriver
from accel.model.hardware import Holding
from accel.model.messages import Report
from tests.support.api import eventually, vgpu
from tests.support.hardware import GPU

SMALL = vgpu("simgpu-small")
FAKE = {"resources:FPGA": "1", "trait:CUSTOM_FAKE_DEVICE": "required"}
UNLIMITED = Offer(name="bad", resource_class="CUSTOM_BAD", handle_type="TEST_PCI")
BAD_OFFERS = {
    "neither draws nor positions": UNLIMITED,
    "draws less than 1": replace(UNLIMITED, draws={"units": 0}),
    "its trait": replace(OFFER, name="bad", traits=("CUSTOM_" + "X" * 300,)),
    "its resource class": replace(OFFER, name="bad", resource_class="CUSTOM_\0"),
    "its interface": replace(OFFER, name="bad", interface="shell\0"),
    "its name": replace(OFFER, name="bad" * 100),
}
BAD_DEVICES = {
    "it: Input should be": lambda device: None,
    "numa_node: Input should be": lambda device: replace(device, numa_node="first"),
    "board_info.rev: Input should be": lambda device: replace(device, board_info={"rev": 3}),
    "surrogates": lambda device: replace(device, vendor="\udc80"),
    "it has the address": lambda device: replace(device, address=GPU),
    "its model": lambda device: replace(device, model="x" * 300),
    "its numa_node is beyond": lambda device: replace(device, numa_node=2**70),
    "a foreign unit's name": lambda device: replace(
        device, deployables=(replace(device.deployables[0], foreign=(Holding("\0", OFFER.at()),)),)
    ),
    "2 of its deployables": lambda device: replace(device, deployables=device.deployables * 2),
    "a part of its pci_path": lambda device: replace(device, pci_path=("\0",)),
    "it has over 1024": lambda device: replace(device, links=(Link("bus"),) * 1025),
    "another device's address": lambda device: replace(device, links=(Link("bus", "fake"),)),
    "a link's count": lambda device: replace(device, links=(Link("bus", count=0),)),
    "same kind and peer": lambda device: replace(device, links=(Link("bus"), Link("bus"))),
    "list the device itself": lambda device: replace(device, partitions=(Partition("1", (GPU,)),)),
    "partitions have the same name": lambda device: replace(
        device, partitions=(Partition("1", ("fake",)), Partition("1", ("fake", GPU)))
    ),
}


def with_offers(*offers):
    return lambda device: replace(
        device, deployables=(replace(device.deployables[0], offers=offers),)
    )


def describe(monkeypatch, change):
    inspect = FakeDriver.inspect
    monkeypatch.setattr(FakeDriver, "inspect", lambda *arguments: change(inspect(*arguments)))


def fake(rig, host="two"):
    found = rig.api.all("devices")
    return next(each for each in found if (each["hostname"], each["address"]) == (host, "fake"))


def skipped(rig, host="two"):
    return " ".join(each["reason"] for each in rig.api.get(f"/v2/hosts/{host}")["skipped"])


@pytest.mark.parametrize("reason", BAD_OFFERS)
def test_a_malformed_offer_is_left_out_with_the_reason(rig, monkeypatch, reason):
    """Known fault: a driver describes a malformed offer or device. Only that is left out, with the
    reason.
    """
    describe(monkeypatch, with_offers(BAD_OFFERS[reason], OFFER))

    rig.start_agent("two")

    rig.bind(SMALL, hostname="two")
    rig.bind(FAKE, hostname="two")
    assert reason in fake(rig)["std_board_info"]


def test_a_deployable_whose_only_offer_is_malformed_says_so(rig, monkeypatch):
    describe(monkeypatch, with_offers(UNLIMITED))

    rig.start_agent("two")

    (shown,) = (each for each in rig.api.all("deployables") if each["name"] == "two_FakeDevice")
    assert "offer bad is malformed" in shown["unavailable"]


@pytest.mark.parametrize("reason", BAD_DEVICES)
def test_a_malformed_description_costs_only_its_device(rig, monkeypatch, reason):
    """Known fault: a driver describes a malformed offer or device. Only that is left out, with the
    reason.
    """
    held = rig.bind(FAKE)
    describe(monkeypatch, BAD_DEVICES[reason])

    rig.start_agent("two")
    rig.advance(60, step=60)

    rig.bind(SMALL, hostname="one")
    rig.bind(SMALL, hostname="two")
    assert reason in skipped(rig)
    assert reason in fake(rig, "one")["fault"]
    assert rig.van(held)["state"] == "Ready"


@pytest.mark.parametrize(
    "change",
    [*map(with_offers, BAD_OFFERS.values()), BAD_DEVICES["its numa_node is beyond"]],
)
def test_the_conductor_records_the_rest_of_an_older_agents_report(rig, change):
    with rig.losing(Report):
        rig.start_agent("two")
    report = next(each for each in reversed(rig.sent) if isinstance(each, Report))
    devices = (
        replace(each, device=change(each.device)) if each.driver == "fake_driver" else each
        for each in report.devices
    )

    rig.to_conductor(replace(report, devices=tuple(devices)))
    rig.settle()

    rig.bind(SMALL, hostname="two")
    assert "is malformed" in str(fake(rig))


@pytest.mark.parametrize(
    ("method", "answer"),
    [
        ("scan", lambda *_: None),
        ("scan", lambda *_: [None, ["fake"]]),
        ("parts", lambda *_: 1 / 0),
        ("parts", lambda *_: [["unhashable"]]),
    ],
)
def test_a_malformed_scan_stops_no_other_driver(rig, monkeypatch, method, answer):
    monkeypatch.setattr(FakeDriver, method, answer)

    rig.start_agent("two")

    rig.bind(SMALL, hostname="two")


@pytest.mark.parametrize(
    "handle", [None, Handle("TEST_PCI", {"bus": 12}), Handle("PCI", {"bus": "0c"})]
)
def test_a_malformed_handle_fails_only_its_bind(rig, monkeypatch, handle):
    monkeypatch.setattr(FakeDriver, "prepare", lambda *_: handle)

    assert "handle is malformed" in rig.bind(FAKE, expect="BindFailed")["fault"]

    rig.stop_agent()
    rig.start_agent()
    assert not list(rig.directory.glob("agents/one/journal/*.damaged"))
    rig.bind(SMALL)


def test_an_errors_text_need_not_be_fit_for_the_database(rig, monkeypatch):
    def fail(*_arguments):
        raise DriverError("the firmware said \0\udc80" + "x" * 100_000)

    monkeypatch.setattr(FakeDriver, "prepare", fail)

    assert r"said \x00\udc80xxx" in rig.bind(FAKE, expect="BindFailed")["fault"]


def test_a_driver_that_hangs_after_a_reboot_leaves_no_vanished_unit_ready(
    rig, hardware, monkeypatch
):
    binding, entered, let_go = rig.bind(SMALL), threading.Event(), threading.Event()
    rig.stop_agent()
    with hardware.machine() as machine:
        machine.reboot()
    with monkeypatch.context() as patch:
        patch.setattr(rig, "settle", lambda: None)
        rig.start_agent()
    rig.jobs.popleft()()  # The scan.
    (hanging,) = (job for job in rig.jobs if job.args[0].address == GPU)
    rig.jobs.remove(hanging)
    monkeypatch.setattr(MdevDriver, "inspect", lambda *_: (entered.set(), let_go.wait()))
    thread = threading.Thread(target=hanging)
    thread.start()
    try:
        eventually(entered.is_set)
        rig.advance(300, step=60)
        van = rig.van(binding)
    finally:
        let_go.set()
        thread.join()

    assert van["state"] == "Lost"
    assert "has not returned" in van["fault"]
