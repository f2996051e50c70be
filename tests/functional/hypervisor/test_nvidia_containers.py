"""Whole NVIDIA cards and MIG instances for containers."""

import pytest

from accel.drivers.contract.nvml import CONTROL_NODES
from accel.sim.cards.nvidia import NvidiaGpu
from accel.sim.machine import Process
from tests.support.nvidia import (
    CARD,
    CONTAINER,
    OTHER,
    WHOLE,
    bench,
    card_of,
    change,
    free,
    mig,
    reasons,
    running,
)

DRM = ["/dev/dri/card1", "/dev/dri/renderD128"]


def gpu(model, address=CARD, **fields):
    return NvidiaGpu(address=address, model=model, persistent=True, **fields)


def nodes(rig, binding):
    info = rig.van(binding)["info"]
    return [info["path"], *info["other_paths"].split(",")]


def run(rig, *processes):
    with rig.hardware["one"].machine() as machine:
        machine.processes = list(processes)


def test_a_container_gets_its_own_cards_nodes_and_the_card_stays_on_its_driver(tmp_path):
    with running(tmp_path, gpu("l40s", drm=True), gpu("l40s", OTHER, drm=True)) as rig:
        before = card_of(rig)
        binding = rig.bind(CONTAINER, on=CARD)

        assert nodes(rig, binding) == ["/dev/nvidia0", *DRM, *CONTROL_NODES]
        assert rig.van(binding)["info"]["uuid"].startswith("GPU-")
        assert card_of(rig) == before
        assert rig.van(rig.bind(WHOLE))["info"]["bus"] == "42"
        assert rig.api.try_bind(CONTAINER).status == 409


def test_a_container_needs_no_iommu(tmp_path):
    cards = bench(tmp_path, gpu("t4"))
    link = cards.driver.host.link
    cards.driver.host.link = lambda path: None if path.endswith("iommu_group") else link(path)
    assert free(cards) == {"container": 1}
    assert "enable the IOMMU" in reasons(cards)["whole"]


@pytest.mark.parametrize(
    ("fields", "says"),
    [({"interface": "vfio"}, "runs no CUDA"), ({"driver": "vfio-pci"}, "needs it on the nvidia")],
)
def test_a_card_that_cannot_run_cuda_says_why(tmp_path, fields, says):
    assert says in reasons(bench(tmp_path, gpu("l40s", **fields)))["container"]


@pytest.mark.parametrize(("profile", "drm"), [("1G_24GB_GFX", DRM), ("1G_24GB", [])])
def test_only_an_instance_for_graphics_gets_the_drm_nodes(tmp_path, profile, drm):
    with running(tmp_path, gpu("rtx-pro-6000", drm=True)) as rig:
        assert nodes(rig, rig.bind(mig(profile)))[2:] == ["/dev/nvidia0", *CONTROL_NODES, *drm]


def test_the_owners_processes_are_not_foreign_and_the_offers_stay(tmp_path):
    with running(tmp_path, gpu("h100")) as rig:
        binding, room = rig.bind(CONTAINER), rig.api.free(CARD)
        change(rig, processes=2)
        rig.advance(120, step=60)
        assert (rig.van(binding)["state"], rig.api.free(CARD)) == ("Ready", room)
        assert "other software" not in str(rig.api.try_bind(WHOLE).body)


@pytest.mark.parametrize("group", [CONTAINER, mig("3G_40GB")], ids=["whole", "mig"])
@pytest.mark.parametrize("command", ["sleep", "dcgm-exporter"])
def test_a_unit_is_withheld_while_a_container_that_was_given_it_runs(tmp_path, group, command):
    with running(tmp_path, gpu("h100")) as rig:
        binding = rig.bind(group)
        run(rig, Process(7, command, given=nodes(rig, binding)))
        rig.release(binding)
        assert rig.van(binding)["state"] == "Withheld"
        assert f"the container of '{command}' (pid 7)" in rig.van(binding)["fault"]
        assert rig.api.try_bind(CONTAINER).status == 409

        run(rig)
        rig.advance(60, step=60)
        assert rig.van(binding)["state"] == "Released"


@pytest.mark.parametrize(
    ("process", "state"),
    [
        (Process(7, "train", opened=list(CONTROL_NODES), given=list(CONTROL_NODES)), "Released"),
        (Process(7, "agent", given=["/dev/nvidia0"], privileged=True), "Released"),
        (Process(7, "agent", ["/dev/nvidia0"], ["/dev/nvidia0"], privileged=True), "Withheld"),
        (Process(7, "dcgm-exporter", ["/dev/nvidia0"], ["/dev/nvidia0"], True), "Released"),
        (Process(7, "nv-fabricmanage", ["/dev/nvidia0"]), "Released"),
    ],
)
def test_shared_nodes_monitors_and_unopened_privileges_do_not_count(tmp_path, process, state):
    with running(tmp_path, gpu("h100")) as rig:
        binding = rig.bind(CONTAINER)
        run(rig, process)
        rig.release(binding)
        assert rig.van(binding)["state"] == state


def test_an_instance_is_released_while_its_neighbours_container_runs(tmp_path):
    with running(tmp_path, gpu("h100")) as rig:
        first, second = rig.bind(mig("3G_40GB")), rig.bind(mig("3G_40GB"))
        run(rig, Process(7, "train", nodes(rig, second), nodes(rig, second)))
        rig.release(first)
        assert rig.van(first)["state"] == "Released"
        rig.bind(mig("1G_10GB"))


@pytest.mark.parametrize(("monitors", "room"), [("nvtop", 0), ("our-long-named-monitor", 1)])
def test_an_operator_can_name_another_monitor(tmp_path, monitors, room):
    config, monitor = f"[gpu_devices]\nmonitors = {monitors}\n", "our-long-named-"
    processes = [Process(7, monitor, ["/dev/nvidia0"])]
    cards = bench(tmp_path, gpu("t4"), config=config, processes=processes)
    assert free(cards).get("container", 0) == room
    assert room or "[gpu_devices] monitors" in reasons(cards)["container"]


def test_the_handle_follows_a_card_that_a_reboot_has_renumbered(tmp_path):
    with running(tmp_path, gpu("t4")) as rig:
        binding = rig.bind(CONTAINER)
        rig.stop_agent()
        with rig.hardware["one"].machine() as machine:
            machine.reboot()
            machine.nvidia[0].minor = 3
        rig.start_agent()
        assert (rig.van(binding)["state"], nodes(rig, binding)[0]) == ("Ready", "/dev/nvidia3")


def test_an_instance_that_others_destroyed_is_withheld_while_its_container_runs(tmp_path):
    with running(tmp_path, gpu("h100")) as rig:
        binding = rig.bind(mig("3G_40GB"))
        run(rig, Process(7, "sleep", given=nodes(rig, binding)))
        change(rig, instances=[])
        rig.release(binding)
        assert rig.van(binding)["state"] == "Withheld"


def test_a_held_card_in_mig_mode_is_offered_only_as_instances(tmp_path):
    processes = [Process(7, "telegraf", ["/dev/nvidia0"])]
    cards = bench(tmp_path, gpu("h100", mig=True), processes=processes)
    assert "telegraf" in reasons(cards)["container"]
    assert free(cards)["mig-1g.10gb"] == 7
