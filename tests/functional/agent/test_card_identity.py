"""Other hardware at a recorded address is never touched, whichever driver had the address."""

import json
import runpy
from contextlib import ExitStack, closing
from pathlib import Path

import pytest

from accel.agent import driver_loader
from accel.drivers import Deployable, Device, Driver, Handle, Missing, Offer, Position
from accel.sim import bitstreams
from accel.sim.cards.alveo import Alveo
from accel.sim.cards.intel_fpga import Fpga
from accel.sim.cards.mdev_gpu import Gpu
from accel.sim.cards.nvidia import NvidiaGpu
from accel.sim.cards.nvidia_models import PROFILES
from accel.sim.cards.nvme import Drive
from accel.sim.cards.plain_pci import PlainCard
from accel.sim.machine import Machine
from tests.support.api import ADMIN, function, new_uuid, vgpu
from tests.support.rig import Rig

A, B = "0000:3b:00.0", "0000:5e:00.0"
EXAMPLE = Path(__file__).parents[3] / "examples/driver/edu_driver.py"
CONFIG = """enabled_drivers = nvidia_gpu_driver, mdev_driver, intel_fpga_driver, \
xilinx_fpga_driver, edu_driver, dongle_driver, pci_driver
[pci]
device_spec = {"vendor_id": "4321"}
"""
FPGA, WHOLE = {"resources:FPGA": "1"}, {"resources:PGPU": "1"}
SLICE = {"resources:CUSTOM_MIG": "1", "trait:CUSTOM_MIG_3G_20GB": "required"}
SMALL, DONGLE = vgpu("simgpu-small"), {"resources:CUSTOM_DONGLE": "1"}


def mig_card(address=A, **fields):
    return NvidiaGpu(address=address, product="2330", profiles=PROFILES, **fields)


BOUND = {
    "intel fpga": (lambda: Machine(fpgas=[Fpga(address=A)]), function("gzip")),
    "alveo": (lambda: Machine(alveos=[Alveo(address=A)]), FPGA),
    "mdev": (lambda: Machine(gpus=[Gpu(address=A)]), SMALL),
    "whole gpu": (lambda: Machine(nvidia=[NvidiaGpu(address=A)]), WHOLE),
    "vgpu": (
        lambda: Machine(nvidia=[NvidiaGpu(address=A, interface="vfio")]),
        {"resources:VGPU": "1"},
    ),
    "mig": (lambda: Machine(nvidia=[mig_card()]), SLICE),
    "pci": (
        lambda: Machine(plain=[PlainCard(address=A, vendor="4321")]),
        {"resources:CUSTOM_PCI": "1"},
    ),
    "third party": (
        lambda: Machine(plain=[PlainCard(address=A, driver=None)]),
        {"resources:CUSTOM_EDU": "1"},
    ),
}
OTHERS = {
    "mounted drive": lambda: Machine(drives=[Drive(address=A, mounted=["nvme7n1"])]),
    "driverless card": lambda: Machine(plain=[PlainCard(address=A, vendor="abcd", driver=None)]),
    "another's mdev": lambda: Machine(
        nvidia=[NvidiaGpu(address=A, product="20f1", interface="mdev-pf")]
    ),
}


class Dongle(Driver):
    """A third party's, for hardware that is not on the PCI bus. It trusts the address."""

    plugged = None
    calls = None

    def scan(self):
        return ["usb1"] if self.plugged else []

    def inspect(self, address, ours, last):
        if not self.plugged:
            raise Missing("it is unplugged")
        offer = Offer(
            name="key",
            resource_class="CUSTOM_DONGLE",
            handle_type="USB",
            positions=(Position("0"),),
        )
        return Device(
            address=address,
            type="USB",
            vendor="acme",
            model=self.plugged["model"],
            board_info={"serial": self.plugged["serial"]},
            deployables=(Deployable(name=f"{self.conf.host}_{address}", offers=(offer,)),),
        )

    def prepare(self, address, unit):
        self.calls.append("prepare")
        return Handle("USB", {"port": address})

    def verify(self, address, unit):
        self.calls.append("verify")
        return True

    def release(self, address, unit):
        self.calls.append("release")


@pytest.fixture
def start(tmp_path, monkeypatch):
    extra = {"edu_driver": runpy.run_path(str(EXAMPLE))["EduDriver"], "dongle_driver": Dongle}
    names, load = driver_loader.list_installed(), driver_loader.load_class
    monkeypatch.setattr(driver_loader, "list_installed", lambda: [*names, *extra])
    monkeypatch.setattr(driver_loader, "load_class", lambda name: extra.get(name) or load(name))
    monkeypatch.setattr(Dongle, "calls", [])

    def started(machine, config=""):
        rig = stack.enter_context(closing(Rig(tmp_path, config=CONFIG + config)))
        rig.start_agent(machine=machine)
        return rig

    with ExitStack() as stack:
        yield started


def cards(rig):
    with rig.hardware["one"].machine() as machine:
        return machine.cards()


def reboot(rig, into=None, meanwhile=lambda: None):
    """Return the cards as they are before the agent starts."""
    rig.stop_agent()
    with rig.hardware["one"].machine() as machine:
        machine.reboot()
        if into:
            vars(machine).update(vars(into), vfio_loaded=True)
    meanwhile()
    before = cards(rig)
    rig.start_agent()
    rig.advance(120, step=30)
    return before


def device(rig, address=A):
    return next(each for each in rig.api.all("devices") if each["address"] == address)


def mark_clean(rig, binding):
    path = f"/v2/vans/{binding['vans'][0]['uuid']}/mark_clean"
    assert rig.api.send("POST", path, {"reason": "the card is gone"}).status < 300
    rig.advance(60, step=30)


def forget_identities(rig):
    """Leave the journal as the first release wrote it."""
    for file in (rig.directory / "agents/one/journal").glob("*.json"):
        record = json.loads(file.read_text())
        record.pop("identity", None)
        for book in record["books"].values():
            for entry in book["entries"].values():
                entry["unit"].pop("identity", None)
        file.write_text(json.dumps(record))


def damage_journal(rig):
    (rig.directory / f"agents/one/journal/{A}.json").write_text("{")


@pytest.mark.parametrize("journal", ["whole", "without identities"])
@pytest.mark.parametrize("other", OTHERS)
@pytest.mark.parametrize("kind", BOUND)
def test_another_kind_of_device_is_neither_restored_on_nor_cleaned(start, kind, other, journal):
    """Known fault: other hardware has a bound card's address. It is not touched; the units are
    `Lost`.
    """
    machine, group = BOUND[kind]
    rig = start(machine())
    binding = rig.bind(group)

    def meanwhile():
        if journal != "whole":
            forget_identities(rig)
        if other == "another's mdev":
            path = f"/sys/bus/pci/devices/{A}/mdev_supported_types/nvidia-746/create"
            rig.hardware["one"].host.write(path, new_uuid())

    before = reboot(rig, OTHERS[other](), meanwhile)
    assert cards(rig) == before
    lost = rig.van(binding)
    rig.release(binding)
    rig.advance(60, step=30)

    assert cards(rig) == before
    assert (lost["state"], rig.van(binding)["state"]) == ("Lost", "Quarantined")
    assert f"{A} is now a" in lost["fault"]
    assert "accel device forget" in device(rig)["fault"]


@pytest.mark.parametrize("journal", ["whole", "without identities"])
@pytest.mark.parametrize("kind", BOUND)
def test_the_card_that_is_put_back_gets_its_unit_again(start, kind, journal):
    machine, group = BOUND[kind]
    rig = start(machine())
    binding = rig.bind(group)
    forget = (lambda: None) if journal == "whole" else lambda: forget_identities(rig)

    reboot(rig, machine(), forget)
    assert rig.van(binding)["state"] == "Ready"
    reboot(rig, OTHERS["driverless card"]())
    assert rig.van(binding)["state"] == "Lost"
    reboot(rig, machine())

    assert rig.van(binding)["state"] == "Ready"
    rig.release(binding)
    assert rig.van(binding)["state"] == "Released"


def test_a_card_that_is_exchanged_between_two_inspections_is_not_cleaned(start):
    machine, group = BOUND["third party"]
    rig = start(machine())
    binding = rig.bind(group)
    with rig.hardware["one"].machine() as machine:
        machine.plain = [PlainCard(address=A, vendor="abcd", driver="vfio-pci")]
    before = cards(rig)

    rig.release(binding)
    assert (cards(rig), rig.van(binding)["state"]) == (before, "Quarantined")
    mark_clean(rig, binding)
    assert rig.api.try_bind(group).status == 409
    assert cards(rig) == before


def test_the_ledger_knows_the_card_when_the_journal_is_damaged_too(start):
    rig = start(Machine(alveos=[Alveo(address=A)]))
    binding = rig.bind(FPGA)

    before = reboot(
        rig, Machine(plain=[PlainCard(address=A, driver=None)]), lambda: damage_journal(rig)
    )
    assert (cards(rig), rig.van(binding)["state"]) == (before, "Lost")
    rig.release(binding)

    assert (cards(rig), rig.van(binding)["state"]) == (before, "Quarantined")
    mark_clean(rig, binding)
    rig.bind({"resources:CUSTOM_EDU": "1"})


def test_a_unit_outlasts_a_damaged_journal_and_another_card_at_its_address(start):
    rig = start(Machine(gpus=[Gpu(address=A)]))
    binding = rig.bind(SMALL)

    reboot(rig, Machine(fpgas=[Fpga(address=A)]), lambda: damage_journal(rig))
    assert rig.van(binding)["state"] == "Lost"
    reboot(rig, Machine(gpus=[Gpu(address=A)]))

    assert rig.van(binding)["state"] == "Ready"


@pytest.mark.parametrize("change", [{"model": "fob"}, {"serial": "2"}])
def test_a_third_partys_hardware_off_the_pci_bus_is_known_by_its_description(
    start, monkeypatch, change
):
    own = {"model": "key", "serial": "1"}
    monkeypatch.setattr(Dongle, "plugged", own)
    rig = start(Machine())
    binding = rig.bind(DONGLE)
    Dongle.plugged = own | change

    rig.advance(120, step=30)
    rig.release(binding)
    assert (Dongle.calls, rig.van(binding)["state"]) == (["prepare"], "Quarantined")
    Dongle.plugged = own
    rig.advance(120, step=30)

    assert (Dongle.calls, rig.van(binding)["state"]) == (["prepare", "release"], "Released")


@pytest.mark.parametrize("group", [WHOLE, SLICE])
def test_gpus_of_one_model_that_change_places_are_told_apart(start, group):
    """Known fault: other hardware has a bound card's address. It is not touched; the units are
    `Lost`.
    """

    def machine(*addresses):
        return Machine(nvidia=[mig_card(a, serial=s) for a, s in zip(addresses, "xy", strict=True)])

    rig = start(machine(A, B))
    binding = rig.bind(group, on=A)

    before = reboot(rig, machine(B, A))
    assert (cards(rig), rig.van(binding)["state"]) == (before, "Lost")
    assert "is now the card with serial 'GPU-" in rig.van(binding)["fault"]
    assert (device(rig, A)["missing"], device(rig, B)["missing"]) == (True, False)
    reboot(rig, machine(A, B))

    assert rig.van(binding)["state"] == "Ready"


def test_a_gpu_that_hides_its_serial_on_vfio_is_not_taken_for_the_one_that_it_replaced(start):
    rig = start(Machine(nvidia=[mig_card(serial="x")]))
    binding = rig.bind(WHOLE)
    reboot(rig, Machine(nvidia=[mig_card(serial="y")]))

    before = reboot(rig, Machine(nvidia=[mig_card(serial="y", driver="vfio-pci")]))
    assert rig.van(binding)["state"] == "Lost"
    rig.release(binding)

    assert (cards(rig), rig.van(binding)["state"]) == (before, "Quarantined")


def test_a_gpu_that_starts_on_vfio_is_restored_although_it_hides_its_serial(start):
    rig = start(Machine(nvidia=[mig_card(serial="x")]))
    binding = rig.bind(WHOLE)

    reboot(rig, Machine(nvidia=[mig_card(serial="x", driver="vfio-pci")]))

    assert rig.van(binding)["state"] == "Ready"


def test_a_gpu_that_cannot_be_inspected_after_a_reboot_waits_until_it_can(start):
    rig = start(Machine(nvidia=[mig_card(serial="x")]))
    binding = rig.bind(WHOLE)
    other = Machine(nvidia=[mig_card(serial="y")], faults={"*/numa_node": "fail"})

    before = reboot(rig, other)

    assert (cards(rig), rig.van(binding)["state"]) == (before, "Lost")
    assert "nothing shows that it is the same card" in rig.van(binding)["fault"]


@pytest.mark.parametrize("command", ["mark-clean", "forget", "forget before it is replaced"])
@pytest.mark.parametrize("successor", ["same model", "another kind"])
def test_a_replaced_card_serves_once_the_units_of_the_old_one_are_ended(start, successor, command):
    rig = start(Machine(nvidia=[mig_card(serial="x")]))
    binding = rig.bind(SLICE)
    new, group = {
        "same model": (Machine(nvidia=[mig_card(serial="y")]), SLICE),
        "another kind": (Machine(gpus=[Gpu(address=A)]), SMALL),
    }[successor]
    reboot(rig, Machine() if "before" in command else new)
    assert rig.api.try_bind(group).status == 409

    rig.release(binding)
    if command == "mark-clean":
        mark_clean(rig, binding)
    else:
        rig.api.expect(204, "DELETE", f"/v2/devices/{device(rig)['uuid']}")
        rig.advance(120, step=30)
    if "before" in command:
        reboot(rig, new)

    again = rig.bind(group)
    reboot(rig)
    assert rig.van(again)["state"] == "Ready"
    rig.release(again)
    assert rig.van(again)["state"] == "Released"


def test_an_idle_card_is_replaced_without_a_command(start):
    rig = start(Machine(nvidia=[mig_card(serial="x")]))
    rig.release(rig.bind(SLICE))

    reboot(rig, Machine(nvidia=[NvidiaGpu(address=A, serial="y")]))

    assert device(rig)["fault"] is None
    assert rig.api.try_bind(SLICE).status == 409
    rig.bind(WHOLE)


def test_an_idle_card_that_made_way_for_what_no_driver_offers_can_be_forgotten(start):
    rig = start(Machine(fpgas=[Fpga(address=A)]))
    reboot(rig, OTHERS["mounted drive"]())

    rig.api.expect(204, "DELETE", f"/v2/devices/{device(rig)['uuid']}")
    rig.advance(120, step=30)

    assert rig.api.all("devices") == []


def test_a_card_whose_bitstream_brings_its_own_pci_ids_stays_the_same_card(start, monkeypatch):
    rig = start(Machine(fpgas=[Fpga(address=A, total_vfs=1)]))
    host, read = type(rig.hardware["one"].host), type(rig.hardware["one"].host).read

    def ids_of_the_bitstream(self, path):
        is_loaded = path.endswith(f"{A}/device") and cards(rig)[0].function == loaded
        return "0x0b2b" if is_loaded else read(self, path)

    loaded = bitstreams.function_id("gzip")
    monkeypatch.setattr(host, "read", ids_of_the_bitstream)
    binding = rig.bind(function("gzip"))
    rig.advance(120, step=30)
    assert (rig.van(binding)["state"], device(rig)["model"]) == ("Ready", "PAC_D5005")

    reboot(rig)
    assert rig.van(binding)["state"] == "Ready"
    rig.release(binding)
    assert rig.van(binding)["state"] == "Released"


@pytest.mark.parametrize("released", [False, True])
def test_a_renumbered_fpga_does_not_take_its_last_projects_data_to_another(start, released):
    rig = start(Machine(fpgas=[Fpga(address=A)]), "[agent]\nallow_unwiped_fpgas = false\n")
    first, second = (rig.api.with_headers({**ADMIN, "X-Project-Id": each}) for each in "12")
    binding = first.try_bind(function("gzip")).json
    rig.settle()
    if released:
        rig.release(binding)

    reboot(rig, Machine(fpgas=[Fpga(address=B)]))

    refused = second.try_bind(function("gzip"))
    assert refused.status == 409
    assert "another project's data" in refused.fault
    again = first.try_bind(function("gzip")).json
    rig.settle()
    assert rig.van(again)["state"] == "Ready"
