"""Whole NVIDIA cards for VMs, on hosts as they are really set up."""

from dataclasses import replace

import pytest

from accel.drivers import DriverError, Holder, InUse
from accel.drivers.nvidia import clients
from accel.sim.cards.plain_pci import PlainCard
from accel.sim.machine import Process
from tests.support.nvidia import (
    CARD,
    CONTAINER,
    WHOLE,
    bench,
    card_of,
    change,
    first_unit,
    free,
    gpu,
    mig,
    reasons,
    running,
    shape,
    vgpu_card,
    with_audio,
)

VARIANT = "nvgrace_gpu_vfio_pci"
KEPT_ON_VFIO = {"driver": "vfio-pci", "in_vfio_ids": True}
EXPORTER = Process(812, "dcgm-exporter", opened=["/dev/nvidia0"])


@pytest.fixture(autouse=True)
def no_pauses(monkeypatch):
    monkeypatch.setattr(clients, "PAUSE", 0)


@pytest.mark.parametrize("persistent", [True, False])
def test_persistence_is_off_for_each_handover_and_as_it_was_afterwards(tmp_path, persistent):
    with running(tmp_path, gpu("l40s", persistent=persistent)) as rig:
        for _ in range(2):  # The daemon has lost the card by the second time.
            binding = rig.bind(WHOLE)
            assert (card_of(rig).driver, card_of(rig).persistent) == ("vfio-pci", False)
            rig.stop_agent()
            rig.start_agent()
            rig.release(binding)
            assert (card_of(rig).driver, card_of(rig).persistent) == ("nvidia", persistent)


@pytest.mark.parametrize("step", ["modprobe", "*/driver_override", "*/drivers_probe"])
def test_a_handover_that_fails_leaves_the_card_as_it_was(tmp_path, step):
    cards = bench(tmp_path, gpu("l40s", persistent=True))
    unit, host = first_unit(cards, "whole"), cards.driver.host
    if step == "modprobe":
        host.has_tool = lambda name: name != "modprobe"
    with host.machine() as machine:
        machine.faults[step] = "fail"
    with pytest.raises(OSError, match=r"Input/output|No such file"):
        cards.driver.prepare(CARD, unit)
    with host.machine() as machine:
        machine.faults.clear()
    cards.driver.release(CARD, unit)
    [card] = cards.snapshot().nvidia
    assert (card.driver, card.persistent) == ("nvidia", True)


@pytest.mark.parametrize("persistent", [False, True])
def test_a_release_fails_until_nvidias_driver_takes_the_card_back(tmp_path, persistent):
    cards = bench(tmp_path, gpu("l40s", persistent=persistent))
    unit, host = first_unit(cards, "whole"), cards.driver.host
    cards.driver.prepare(CARD, unit)
    with host.machine() as machine:
        machine.faults["*/drivers_probe"] = "ignore"
    with pytest.raises(DriverError, match=r"nvidia did not take .* back"):
        cards.driver.release(CARD, unit)
    with host.machine() as machine:
        machine.faults.clear()
    cards.driver.release(CARD, unit)
    [card] = cards.snapshot().nvidia
    assert (card.driver, card.persistent) == ("nvidia", persistent)


@pytest.mark.parametrize(
    ("process", "named"),
    [
        (EXPORTER, "'dcgm-exporter' (pid 812)"),
        (Process(7, "sleep", given=["/dev/nvidia0"]), "the container of 'sleep' (pid 7)"),
        (Process(8, "Xorg", opened=["/dev/dri/card1"]), "'Xorg' (pid 8)"),
        (
            Process(9, "nvidia-persiste", ["/dev/nvidia0"], ["/dev/nvidia0"]),
            "'nvidia-persiste' (pid 9)",
        ),
    ],
)
def test_a_held_card_is_not_offered_to_vms_and_a_late_holder_is_not_waited_for(
    tmp_path, process, named
):
    """Known fault: a monitor or a container has a GPU's nodes. It is not offered to VMs, and no
    unbind is started.
    """
    cards = bench(tmp_path, gpu("l40s", persistent=True, drm=True))
    unit = first_unit(cards, "whole")
    with cards.driver.host.machine() as machine:
        machine.processes = [process]
    before = cards.snapshot()

    if process is EXPORTER:
        assert free(cards) == {"container": 1}
    else:
        assert free(cards) == {}
    assert named in reasons(cards)["whole"]
    with pytest.raises(InUse) as refused:
        cards.driver.prepare(CARD, unit)
    assert named in str(refused.value)
    assert cards.snapshot() == before


def test_a_proc_that_cannot_be_read_means_no(tmp_path):
    with running(tmp_path, gpu("h100")) as rig, rig.hardware["one"].fault("/proc", "fail"):
        rig.bind(WHOLE, expect="BindFailed")
        rig.advance(60, step=60)
        assert card_of(rig).driver == "nvidia"
        for group in (WHOLE, CONTAINER, mig("1G_10GB")):
            assert "cannot tell who is using" in str(rig.api.try_bind(group).body)


def test_a_card_that_drives_the_display_is_only_for_containers(tmp_path):
    cards = bench(tmp_path, with_audio(boot_vga=True))
    assert free(cards) == {"container": 1}
    assert "host's display" in reasons(cards)["whole"]


def test_a_process_that_starts_during_the_scan_of_holders_blocks_a_release(tmp_path, monkeypatch):
    cards = bench(tmp_path, gpu("l40s"))
    unit, host = first_unit(cards, "container"), cards.driver.host
    unit = replace(unit, handle=cards.driver.prepare(CARD, unit))

    def scan_that_misses_it(nodes):
        with host.machine() as machine:
            machine.nvidia[0].processes = 1
        return []

    monkeypatch.setattr(host, "holders", scan_that_misses_it)
    with pytest.raises(InUse, match="a process is still running"):
        cards.driver.release(CARD, unit)


@pytest.mark.parametrize(("refusals", "driver"), [(4, "vfio-pci"), (5, "nvidia")])
def test_the_unbind_lock_is_tried_five_times(tmp_path, refusals, driver):
    with running(tmp_path, vgpu_card("mdev-pf", lock_refusals=refusals)) as rig:
        rig.bind(WHOLE, expect="Bound" if driver == "vfio-pci" else "BindFailed")
        assert (card_of(rig).driver, card_of(rig).locked) == (driver, False)


def test_the_unbind_lock_is_given_back_after_a_failure_and_after_a_crash(tmp_path):
    cards = bench(tmp_path, vgpu_card("mdev-pf"), faults={"*/unbind": "ignore"})
    unit = first_unit(cards, "whole")
    with pytest.raises(DriverError, match="was not unbound"):
        cards.driver.prepare(CARD, unit)
    assert not cards.snapshot().nvidia[0].locked

    host = cards.driver.host
    host.nvml(CARD).lock_for_unbind()
    assert f"write 0 to /proc/driver/nvidia/gpus/{CARD}/unbindLock" in shape(cards).closed
    with host.machine() as machine:
        machine.faults = {"nvml/*/unlock": "ignore"}
    with pytest.raises(DriverError, match="kept its unbind lock"):
        cards.driver.release(CARD, unit)
    with host.machine() as machine:
        machine.faults = {}
    cards.driver.release(CARD, unit)
    assert not cards.snapshot().nvidia[0].locked


def test_a_card_on_a_variant_driver_stays_there_and_is_foreign_while_open(tmp_path):
    with running(tmp_path, gpu("gb300", driver=VARIANT)) as rig:
        binding = rig.bind(WHOLE)
        assert card_of(rig).driver == VARIANT
        rig.release(binding)
        assert (card_of(rig).driver, card_of(rig).resets) == (VARIANT, 1)

        with rig.hardware["one"].held(CARD):
            rig.bind(WHOLE, expect="BindFailed")
            assert "held by other software" in str(rig.api.try_bind(WHOLE).body)
        assert (card_of(rig).driver, card_of(rig).resets) == (VARIANT, 1)


@pytest.mark.parametrize("driver", ["nvidia", "vfio-pci"])
def test_a_card_that_needs_a_variant_driver_gets_it(tmp_path, driver):
    with running(tmp_path, gpu("gb300", driver=driver)) as rig:
        rig.bind(WHOLE)
        assert card_of(rig).driver == VARIANT


@pytest.mark.parametrize(
    ("kind", "driver", "offered"),
    [("060000", None, True), ("060400", "pcieport", True), ("060000", "skx_uncore", False)],
)
def test_only_a_member_whose_driver_may_do_dma_blocks_the_group(tmp_path, kind, driver, offered):
    other = PlainCard(address="0000:00:01.0", kind=kind, driver=driver, group="one")
    assert ("whole" in free(bench(tmp_path, gpu("t4", group="one"), plain=[other]))) == offered


def test_a_card_keeps_its_name_on_vfio_and_one_first_seen_there_has_that_of_pci_ids(tmp_path):
    cards = bench(tmp_path, gpu("h100", product="2339"))
    before, unit = cards.driver.inspect(CARD, (), None), first_unit(cards, "whole")
    cards.driver.prepare(CARD, unit)
    cards.driver.host.pci_name = lambda vendor, product: f"{vendor} {product}"

    during = cards.driver.inspect(CARD, [unit], before)
    assert (during.product_name, during.memory_mb) == ("NVIDIA H100 80GB HBM3", 81559)
    assert during.deployables[0].offers == before.deployables[0].offers
    assert shape(cards).offer("whole").display_name == "10de 2339"


@pytest.mark.parametrize(
    ("fields", "driver"),
    [
        ({}, "nvidia"),
        ({"persistent": True, "nvml_resets": False}, "nvidia"),
        ({"driver": "vfio-pci"}, "nvidia"),
        (KEPT_ON_VFIO, "vfio-pci"),
        ({**KEPT_ON_VFIO, "has_module": False, "has_admin_tools": True}, "vfio-pci"),
    ],
)
def test_a_guests_mig_mode_does_not_reach_the_next_owner(tmp_path, fields, driver):
    """Known fault: a guest leaves MIG mode on in an A100. The next owner gets it off."""
    with running(tmp_path, gpu("a100", **fields), vfio_loaded=True) as rig:
        binding = rig.bind(WHOLE)
        change(rig, mig=True)
        rig.release(binding)

        card = card_of(rig)
        assert rig.van(binding)["state"] == "Released"
        assert (card.mig, card.mig_pending, card.driver) == (False, False, driver)
        assert card.persistent == fields.get("persistent", False)


@pytest.mark.parametrize("lacking", ["has_module", "has_nvml"])
def test_an_a100_that_cannot_be_cleared_of_mig_is_not_offered_and_an_h100_is(tmp_path, lacking):
    bare = {"driver": "vfio-pci", lacking: False}
    with pytest.raises(DriverError, match="guest's MIG mode would reach the next owner; install"):
        shape(bench(tmp_path / "a", gpu("a100", **bare)))
    assert free(bench(tmp_path / "b", gpu("h100", **bare))) == {"whole": 1}


def test_a_mig_mode_that_stays_on_quarantines_the_card(tmp_path):
    card = gpu("a100", driver="vfio-pci", has_module=False, has_admin_tools=True)
    with running(tmp_path, card) as rig:
        binding = rig.bind(WHOLE)
        change(rig, mig=True)
        with rig.hardware["one"].fault("*/reset", "ignore"):
            rig.release(binding)
        assert rig.van(binding)["state"] == "Quarantined"
        assert "still in MIG mode" in rig.van(binding)["fault"]


@pytest.mark.parametrize("driver", ["nvidia", "vfio-pci"])
def test_a_cleaning_of_mig_mode_that_is_interrupted_is_finished(tmp_path, driver):
    card = gpu("a100", driver=driver, in_vfio_ids=driver == "vfio-pci")
    with running(tmp_path, card, vfio_loaded=True) as rig:
        binding = rig.bind(WHOLE)
        change(rig, mig=True)
        with rig.hardware["one"].held("/dev/nvidia0"):
            rig.release(binding)
            assert rig.van(binding)["state"] == "Withheld"
        rig.advance(60, step=60)

        assert rig.van(binding)["state"] == "Released"
        assert (card_of(rig).mig, card_of(rig).driver) == (False, driver)


def test_an_owner_gets_back_an_a100_that_could_not_go_to_a_new_one(tmp_path):
    card = gpu("a100", driver="nouveau", has_module=False, has_admin_tools=True)
    with running(tmp_path, card) as rig:
        binding = rig.bind(WHOLE)
        rig.stop_agent()
        with rig.hardware["one"].machine() as machine:
            machine.nvidia[0].has_admin_tools = False
            machine.reboot()
        rig.start_agent()
        assert (rig.van(binding)["state"], card_of(rig).driver) == ("Ready", "vfio-pci")
        rig.release(binding)
        assert rig.van(binding)["state"] == "Quarantined"


@pytest.mark.parametrize(
    ("version", "modeset", "offered"),
    [
        ("570.211.01", True, False),
        ("580.95.05", True, False),
        ("580.105.08", True, True),
        ("570.211.01", False, True),
    ],
)
def test_a_card_that_an_old_nvidia_drm_would_not_release_is_not_unbound(
    tmp_path, version, modeset, offered
):
    cards = bench(tmp_path, gpu("l40s", drm=True, version=version))
    unit = first_unit(cards, "whole")
    with cards.driver.host.machine() as machine:
        machine.nvidia[0].modeset = modeset
    assert (free(cards).get("whole", 0), free(cards)["container"]) == (offered, 1)
    if offered:
        cards.driver.prepare(CARD, unit)
    else:
        assert "modeset=0" in reasons(cards)["whole"]
        with pytest.raises(InUse, match="nvidia-drm"):
            cards.driver.prepare(CARD, unit)


@pytest.mark.parametrize("looks", [1, 3])
def test_accels_own_session_for_another_card_is_waited_for(tmp_path, looks):
    cards = bench(tmp_path, gpu("h100", persistent=True))
    unit, host, left = first_unit(cards, "whole"), cards.driver.host, []
    holders, nvml = host.holders, host.nvml

    def lingering(address):
        """Each use of NVML leaves the card open for the next few looks."""
        left[:] = [Holder(55, "accel-agent", "/dev/nvidia0", ours=True)] * looks
        return nvml(address)

    host.nvml = lingering
    host.holders = lambda nodes: [left.pop()] if left else holders(nodes)
    cards.driver.prepare(CARD, unit)
    assert cards.snapshot().nvidia[0].driver == "vfio-pci"


def test_an_unreadable_proc_is_not_taken_for_a_guest(tmp_path):
    cards = bench(tmp_path, gpu("t4", driver="vfio-pci"), faults={"/proc": "fail"})
    with pytest.raises(DriverError, match="cannot tell who is using"):
        shape(cards)
