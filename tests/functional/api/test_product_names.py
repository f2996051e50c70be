"""Products' and offers' names, from the hardware to the API and the commands."""

from contextlib import ExitStack
from dataclasses import replace

import pytest

from accel.agent import discovery
from accel.drivers.generic.mdev import MdevDriver
from accel.drivers.linux import LinuxHost
from accel.model.hardware import Device, NotOffered
from accel.sim.cards.mdev_gpu import Gpu, GpuType
from accel.sim.cards.nvidia import NvidiaGpu
from accel.sim.cards.plain_pci import PlainCard
from accel.sim.machine import Machine
from tests.support.api import new_uuid, vgpu
from tests.support.commands import invoke
from tests.support.guests import Served

GPU, NIC, UNLISTED = "0000:06:00.0", "0000:13:00.0", "0000:14:00.0"
PATH = ("pci0000:10", "0000:10:01.0", "0000:11:00.0", "0000:12:08.0")
CONFIG = """
enabled_drivers = nvidia_gpu_driver, mdev_driver, pci_driver
[pci]
passthrough_whitelist = {"vendor_id": "15b3"}
"""


def machine(name="Mellanox ConnectX-7", vgpu_name="NVIDIA L40S-12Q"):
    types = {
        "nvidia-1147": GpuType(vgpu_name, 4, 4, 12288),
        "nvidia-1148": GpuType("NVIDIA L40S-24Q", 2, 4, 24576),
    }
    cards = [
        PlainCard(address=NIC, vendor="15b3", product="1021", name=name, pci_path=PATH),
        PlainCard(address=UNLISTED, vendor="15b3", product="ffff"),
    ]
    return Machine(gpus=[Gpu(address=GPU, types=types)], plain=cards)


@pytest.fixture
def rig(open_rig):
    with open_rig(CONFIG, hosts=()) as rig:
        rig.start_agent("one", machine())
        yield rig


@pytest.fixture
def accel(rig):
    with ExitStack() as stack:
        env = {"ACCEL_URL": Served(rig, stack).url}
        yield lambda line, status=0: invoke(line, status, env=env)


def device(api, address):
    return next(each for each in api.all("devices") if each["address"] == address)


def test_a_device_has_its_name_and_path_beside_cyborgs_model(api):
    fields = ("model", "product_name", "memory_mb", "pci_path")
    assert [[device(api, address)[name] for name in fields] for address in (NIC, UNLISTED)] == [
        ["1021", "Mellanox ConnectX-7", None, list(PATH)],
        ["ffff", None, None, ["pci0000:00"]],
    ]


def test_offers_and_their_units_have_names_and_memory(rig, api):
    fields = ("display_name", "memory_mb")
    offers = {
        o["name"]: [o[n] for n in fields] for e in api.all("deployables") for o in e["offers"]
    }
    assert offers == {
        "nvidia-1147": ["L40S-12Q", 12288],
        "nvidia-1148": ["L40S-24Q", 24576],
        "15b3:1021": ["Mellanox ConnectX-7", None],
        "15b3:ffff": ["15b3:ffff", None],
    }
    (van,) = rig.bind(vgpu("nvidia-1147"))["vans"]
    assert [van[name] for name in ("offer", *fields)] == ["nvidia-1147", "L40S-12Q", 12288]


def test_a_card_on_vfio_keeps_its_name(rig, api):
    (van,) = rig.bind(
        {"resources:CUSTOM_PCI": "1", "trait:CUSTOM_PCI_PRODUCT_ID_1021": "required"}
    )["vans"]
    assert rig.hardware["one"].driver_of(NIC) == "vfio-pci"
    assert van["product_name"] == device(api, NIC)["product_name"] == "Mellanox ConnectX-7"


def test_commands_show_names_in_place_of_ids(accel):
    for name, kind in (("small", "1147"), ("large", "1148")):
        accel(f"profile create {name} --resource VGPU --trait CUSTOM_MDEV_NVIDIA_{kind}")
    said = [accel("explain small"), accel(f"bind small --instance {new_uuid()}")]
    said += [accel("van list"), accel("fleet"), accel("fleet --type l40s-12q")]
    said += [accel(f"bind large --instance {new_uuid()}", 6)]

    for each in said:
        assert "L40S-12Q" in each
        assert "nvidia-114" not in each
    assert "1 card is in mode L40S-12Q" in accel("explain large")
    assert accel("fleet --type nvidia-1147") == accel("fleet --type L40S-12Q")
    assert "  Mellanox ConnectX-7\n" in accel("fleet")
    assert "1021" not in accel("fleet") + accel("device list")


def test_a_card_for_a_vm_is_told_from_the_same_card_for_a_container(rig, accel):
    h100 = "NVIDIA H100 80GB HBM3"
    rig.start_agent("two", Machine(nvidia=[NvidiaGpu(model="h100", address=GPU)]))
    accel("profile create vm --resource PGPU")
    assert h100 in accel("explain vm")

    said = " ".join(accel("fleet two").split())
    for text in (f"{h100} PGPU 1", f"{h100} (container) PGPU 1", "1 whole or 1 container"):
        assert text in said

    assert h100 in accel(f"bind vm --instance {new_uuid()}")
    assert rig.hardware["two"].driver_of(GPU) == "vfio-pci"
    assert h100 in accel("device list --host two")


def test_a_list_of_offers_also_gives_the_ids_that_attributes_take(accel):
    for line in ("host show one", f"device show one {GPU}"):
        assert "L40S-12Q nvidia-1147 12 GiB VGPU 4 of 4" in " ".join(accel(line).split())


def test_device_show_gives_the_name_and_the_path(accel):
    said = " ".join(accel("device show one 13:00.0").split())
    assert "Product Mellanox ConnectX-7" in said
    assert f"PCI path {' > '.join(PATH)}" in said
    shown = accel(f"device show one {NIC} --format json")
    assert (shown["pci_path"], len(shown["deployables"])) == (list(PATH), 1)


def test_device_show_says_why_a_card_is_closed_even_when_it_is_disabled(rig, accel, monkeypatch):
    inspect = MdevDriver.inspect

    def unhealthy(*arguments):
        found = inspect(*arguments)
        (part,) = found.deployables
        absent = (NotOffered(part.offers[1], "its licence has ended"),)
        parts = (replace(part, closed="it reported Xid 79", not_offered=absent),)
        reasons = {"not_offered_as_mig": "it has no MIG", "not_offered_whole": "pid 7 has it open"}
        return replace(found, deployables=parts, board_info=reasons)

    monkeypatch.setattr(MdevDriver, "inspect", unhealthy)
    rig.advance(70, step=10)
    accel(f"device disable one {GPU}")

    assert set(accel(f"device show one {GPU}").splitlines()[-5:]) == {
        f"one_{GPU} is closed: it reported Xid 79",
        f"one_{GPU} takes no binds: its device is disabled; enable it",
        "Not offered as nvidia-1148: its licence has ended",
        "Not offered as MIG: it has no MIG",
        "Not offered whole: pid 7 has it open",
    }
    assert "closed, disabled it reported Xid 79" in " ".join(accel("device list").split())


def test_device_show_says_why_a_card_was_skipped(rig, accel):
    nic = PlainCard(address=NIC, vendor="15b3", kind="020000", up=["eth0"])
    rig.start_agent("two", Machine(plain=[nic]))
    said = accel(f"device show two {NIC}", 7)
    assert "pci_driver skipped it: " in said
    assert "eth0" in said


def test_a_name_from_hardware_stays_text(rig, accel):
    name = "[red]<b>\x1b[2J\0'"
    rig.start_agent("two", machine(name, name))
    for line in ("device list", f"device show two {NIC}", "host show two", "fleet two"):
        said = accel(line)
        assert r"[red]<b>\x1b[2J\x00'" in said
        assert not {"\x1b", "\0"} & set(said)


class ThirdPartyDriver:
    def __init__(self, host, **stated):
        self.host, self.stated = host, stated

    def inspect(self, address, ours, last):
        return Device(address=address, type="X", vendor="", model="", deployables=(), **self.stated)


@pytest.mark.parametrize(
    ("directory", "path"),
    [
        ("devices/pci0000:00/0000:00:02.0", ["pci0000:00"]),
        (f"devices/{'/'.join(PATH)}/{NIC}", PATH),
        (
            "devices/pci0000:4a/0000:4a:00.5/pci10000:80/10000:80:02.0/10000:81:00.0",
            ["pci0000:4a", "0000:4a:00.5", "10000:80:02.0"],
        ),
        (
            "devices/platform/soc/a0000.pcie/pci0009:00/0009:00:00.0/0009:01:00.0",
            ["pci0009:00", "0009:00:00.0"],
        ),
        ("bus/pci/devices/0000:26:00.4", []),
    ],
    ids=["on the root", "behind a switch", "behind VMD", "on Arm", "in a copy without links"],
)
def test_any_drivers_device_gets_its_pci_path(tmp_path, directory, path):
    real = tmp_path / directory
    real.mkdir(parents=True)
    if not (link := tmp_path / "bus/pci/devices" / real.name).exists():
        link.parent.mkdir(parents=True)
        link.symlink_to(f"../../../{directory}")
    found = discovery.inspect(ThirdPartyDriver(LinuxHost(tmp_path)), real.name, (), None)
    assert found.pci_path == tuple(path)


def test_a_drivers_own_name_for_a_card_is_kept(hardware):
    def name(**stated):
        return discovery.inspect(
            ThirdPartyDriver(hardware.host, **stated), NIC, (), None
        ).product_name

    assert (name(), name(product_name="MCX75310AAS")) == ("Mellanox ConnectX-7", "MCX75310AAS")
