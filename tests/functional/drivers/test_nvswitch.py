"""Hosts with NVSwitches: Fabric Manager's partitions, and the switches of a VM with all GPUs."""

import json
from contextlib import closing, contextmanager

import pytest

from accel.errors import Invalid
from accel.model.topology import Partitioning
from accel.sim import named_machines
from accel.sim.cards.nvidia import NvidiaGpu
from accel.sim.cards.plain_pci import PlainCard
from accel.sim.fabric_manager import FabricManager
from accel.sim.machine import Machine, Process
from tests.support.api import ARQS, bind_patch, new_uuid
from tests.support.benches import simulated_bench
from tests.support.nvidia import CONTAINER, WHOLE, mig
from tests.support.rig import Rig

A, B, C, D = GPUS = [f"0000:4{n}:00.0" for n in range(4)]
MODULE_IDS = (3, 2, 1, 4)
SWITCHES = ["0000:05:00.0", "0000:06:00.0"]
ALL, AC, BD, ONLY_C, ONLY_B, ONLY_A, ONLY_D = range(7)
PARTITIONS = ((1, 2, 3, 4), (1, 3), (2, 4), (1,), (2,), (3,), (4,))


def board(manager=None, **fields):
    """Half of an HGX board, which is quicker to simulate. `manager` has FabricManager's fields."""
    fields = {"product": "2330", "nvswitch_links": 18, **fields}
    ids = {"vendor": "10de", "product": "22a3", "kind": "068000"}
    return Machine(
        nvidia=[
            NvidiaGpu(address=address, module_id=module, **fields)
            for address, module in zip(GPUS, MODULE_IDS, strict=True)
        ],
        plain=[PlainCard(address=address, **ids) for address in SWITCHES],
        fabric_manager=None if manager is None else FabricManager(partitions=PARTITIONS, **manager),
    )


class BoardRig(Rig):
    def machine(self):
        return self.hardware["one"].machine()

    def active(self):
        with self.machine() as machine:
            return sorted(machine.fabric_manager.active)

    def drivers(self, addresses):
        return {self.hardware["one"].driver_of(address) for address in addresses}

    def vans(self, binding):
        return [self.api.get(f"/v2/vans/{van['uuid']}") for van in binding["vans"]]

    def states(self, binding):
        return {van["state"] for van in self.vans(binding)}

    def bind_as_nova(self, *addresses):
        """Claim these very cards, and return the instance without letting the agent work."""
        instance, arqs = new_uuid(), self.api.arqs(*[WHOLE] * len(addresses))
        patches = [bind_patch(self.api.deployable(each), instance) for each in addresses]
        self.api.expect(202, "PATCH", ARQS, dict(zip(arqs, patches, strict=True)))
        return instance

    def arqs(self, instance):
        return self.api.all("accelerator_requests", f"instance={instance}")

    def reboot(self, **manager):
        self.stop_agent()
        with self.machine() as machine:
            machine.reboot()
            if manager:
                vars(machine.fabric_manager).update(manager)
        self.start_agent()


@contextmanager
def running(directory, machine, config="", drivers="nvidia_gpu_driver"):
    config = f"[agent]\nenabled_drivers = {drivers}\n{config}"
    with closing(BoardRig(directory, config=config)) as rig:
        rig.start_agent(machine=machine)
        yield rig


@pytest.fixture
def shared(tmp_path):
    with running(tmp_path, board({})) as rig:
        yield rig


def gpus(count):
    return {"resources:PGPU": str(count)}


def addresses(binding):
    return sorted(van["deployable_name"].partition("_")[2] for van in binding["vans"])


def inspect(directory, machine, address=A, config=""):
    bench = simulated_bench(directory, "nvidia_gpu_driver", machine, address, config)
    return bench.driver.inspect(address, (), None)


def test_an_hgx_h100_has_fifteen_partitions_whose_members_follow_module_ids(tmp_path):
    driver = simulated_bench(
        tmp_path, "nvidia_gpu_driver", named_machines.hgx_h100_shared(), A
    ).driver
    devices = [driver.inspect(address, (), None) for address in driver.scan()]

    found = {p.name: [m[5:7] for m in p.members] for each in devices for p in each.partitions}
    assert sorted(map(len, found.values())) == [1] * 8 + [2] * 4 + [4, 4, 8]
    assert (found["1"], found["3"], found["8"]) == (["97", "a8", "b9", "ca"], ["97", "a8"], ["ca"])
    offers = devices[0].deployables[0].offers
    required = {each.name for each in offers if each.partitioning is Partitioning.REQUIRED}
    assert (required, len(offers) > 2) == ({"whole", "container"}, True)


def test_a_vms_partition_is_active_from_bound_until_its_release(shared):
    first, second = shared.bind(gpus(2)), shared.bind(gpus(2))

    assert sorted([addresses(first), addresses(second)]) == [[A, C], [B, D]]
    assert (shared.active(), shared.drivers(GPUS)) == ([AC, BD], {"vfio-pci"})
    assert shared.drivers(SWITCHES) == {"nvidia-nvswitch"}
    shared.release(first)
    assert shared.active() == [AC if A in addresses(second) else BD]
    shared.release(second)
    assert (shared.active(), shared.drivers(GPUS)) == ([], {"nvidia"})
    assert not any(each["foreign"] for each in shared.api.all("deployables"))


def test_a_partition_is_activated_before_its_gpus_leave_the_driver(tmp_path):
    with running(tmp_path, board({}, ampere=True)) as rig:  # Its links are trained through that.
        rig.bind(gpus(4))
        assert rig.active() == [ALL]


def test_cards_that_are_still_being_released_go_to_new_partitions(shared):
    old = shared.bind(gpus(4))
    shared.api.release(old)
    new = [shared.api.try_bind(gpus(2)).json, shared.api.try_bind(WHOLE).json]
    shared.deliver()
    shared.jobs.reverse()
    shared.settle()

    assert [shared.api.binding(each)["state"] for each in new] == ["Bound", "Bound"]
    assert shared.active() in ([AC, ONLY_B], [AC, ONLY_D], [BD, ONLY_C], [BD, ONLY_A])


def test_containers_get_a_partition_and_mig_instances_need_none(tmp_path):
    with running(tmp_path, board({}, model="h100")) as rig:
        rig.bind(mig("3G_40GB"), on=B)
        assert rig.active() == []
        binding = rig.bind(CONTAINER, CONTAINER)
        assert (rig.active(), rig.drivers(GPUS)) == ([AC], {"nvidia"})
        rig.reboot()
        assert (rig.active(), rig.states(binding)) == ([AC], {"Ready"})

        with rig.machine() as machine:
            machine.processes = [Process(8, "python3", ["/dev/nvidia2"])]
        rig.release(binding)
        assert (rig.active(), rig.states(binding)) == ([AC], {"Withheld"})


def test_no_member_is_freed_while_a_guest_has_any_of_them(shared):
    binding = shared.bind(gpus(4))
    with shared.hardware["one"].held(D):
        shared.release(binding)
        assert (shared.active(), shared.states(binding)) == ([ALL], {"Withheld"})
        assert f"{D} is " in shared.van(binding)["fault"]
    shared.advance(2)
    assert (shared.active(), shared.states(binding)) == ([], {"Released"})


def test_a_member_that_is_released_alone_is_withheld_for_the_rest(shared):
    binding = shared.bind(gpus(2))
    one, other = (van["uuid"] for van in binding["vans"])
    shared.api.expect(204, "DELETE", f"/v2/vans/{one}")
    shared.settle()
    shared.advance(32, step=32)

    alone, kept = shared.vans(binding)
    assert (alone["state"], kept["state"], len(shared.active())) == ("Withheld", "Ready", 1)
    assert f"still has VAN {other}; release that too" in alone["fault"]
    shared.release(binding)
    assert (shared.active(), shared.states(binding)) == ([], {"Released"})


def test_a_reboot_restores_the_partition_before_guests_may_start(shared):
    binding = shared.bind(gpus(4))
    shared.stop_agent()
    with shared.machine() as machine:
        machine.reboot()
    settle, shared.settle = shared.settle, lambda: None
    shared.start_agent()
    while not shared.agents["one"].is_restored():
        shared.jobs.pop()()  # The first member comes last.

    assert (shared.active(), shared.drivers(GPUS)) == ([ALL], {"vfio-pci"})
    settle()
    assert shared.states(binding) == {"Ready"}


def test_after_a_restart_of_the_service_the_partition_waits_for_its_guest_to_stop(shared):
    binding = shared.bind(gpus(4))
    with shared.hardware["one"].held(D):
        with shared.machine() as machine:
            machine.fabric_manager.restart()
        shared.advance(60, step=60)
        assert (shared.active(), shared.states(binding)) == ([], {"Lost"})
        assert all(
            "only while all of its GPUs are closed" in v["fault"] for v in shared.vans(binding)
        )
    shared.advance(2)
    assert (shared.active(), shared.states(binding)) == ([ALL], {"Ready"})


def test_a_lost_partition_says_what_it_lacks_and_can_still_be_released(shared):
    binding = shared.bind(gpus(2))
    first, second = addresses(binding)
    shared.reboot(mode=0)
    assert all("needs Fabric Manager in shared mode" in v["fault"] for v in shared.vans(binding))

    with shared.machine() as machine:
        machine.nvidia = [each for each in machine.nvidia if each.address != second]
    shared.reboot(mode=1)
    faults = {van["deployable_name"]: van["fault"] for van in shared.vans(binding)}
    assert f"lacks {second}, which is missing" in faults[f"one_{first}"]
    shared.release(binding)
    assert shared.states(binding) == {"Released", "Quarantined"}
    shared.bind(WHOLE, on=first)


def test_nothing_succeeds_while_the_service_is_down(shared):
    kept, released = shared.bind(WHOLE, on=A), shared.bind(WHOLE, on=B)
    with shared.machine() as machine:
        machine.fabric_manager.state = "stopped"
    shared.bind(WHOLE, on=C, expect="BindFailed")
    shared.release(released)
    shared.advance(60, step=60)

    assert (shared.states(kept), shared.states(released)) == ({"Lost"}, {"Quarantined"})
    assert "start nvidia-fabricmanager" in shared.van(kept)["fault"]
    assert shared.api.try_bind(WHOLE).status == 409
    with shared.machine() as machine:
        machine.fabric_manager.state = "running"
    shared.advance(60, step=60)
    assert (shared.states(kept), shared.states(released)) == ({"Ready"}, {"Released"})
    assert shared.active() == [ONLY_A]


@pytest.mark.parametrize("fault", ["ignore", "fail"])
def test_an_activation_that_did_nothing_fails_the_bind(shared, monkeypatch, fault):
    def activate(*_arguments):
        return 0 if fault == "ignore" else -10

    monkeypatch.setattr(FabricManager, "_activate", activate)
    binding = shared.bind(gpus(2), expect="BindFailed")
    assert "did not activate partition" in binding["fault"]
    assert shared.drivers(GPUS) == {"nvidia"}


@pytest.mark.parametrize("held", [0, 2])
def test_a_member_that_is_refused_leaves_no_partition_active(shared, monkeypatch, held):
    def activate(manager, *arguments, real=FabricManager._activate):
        arguments[1][MODULE_IDS[held]].boot_vga = True
        return real(manager, *arguments)

    monkeypatch.setattr(FabricManager, "_activate", activate)
    shared.bind(gpus(4), expect="BindFailed")
    assert (shared.active(), shared.drivers(GPUS)) == ([], {"nvidia"})


def test_a_partition_of_other_software_is_never_used_or_deactivated(shared):
    with shared.machine() as machine:
        machine.fabric_manager.active = [AC]
    instance = shared.bind_as_nova(A, C)  # The ledger has yet to hear of it.
    shared.settle()
    assert {arq["state"] for arq in shared.arqs(instance)} == {"BindFailed"}

    assert shared.api.free(A)["whole"] == shared.api.free(C)["container"] == 0
    binding = shared.bind(gpus(2))
    shared.reboot(active=[BD])
    assert (shared.states(binding), shared.drivers(GPUS)) == ({"Lost"}, {"nvidia"})
    assert all("run `fmpm -d 2`" in van["fault"] for van in shared.vans(binding))
    shared.release(binding)
    assert (shared.active(), shared.states(binding)) == ([BD], {"Released"})


def test_module_ids_outlast_the_agent_while_the_cards_are_on_vfio(shared):
    binding = shared.bind(gpus(4))
    shared.stop_agent()
    shared.start_agent()
    assert shared.states(binding) == {"Ready"}
    assert {len(each["partitions"]) for each in shared.api.all("devices")} == {3}


def test_cards_that_boot_on_vfio_need_their_module_ids_in_the_options(tmp_path):
    machine = board({}, driver="vfio-pci", in_vfio_ids=True)
    machine.vfio_loaded = True
    with running(tmp_path, machine) as rig:
        assert "set [gpu_devices] module_ids" in json.dumps(rig.api.get("/v2/hosts"))
        pairs = ",".join(f"{m}:{a}" for a, m in zip(GPUS, MODULE_IDS, strict=True))
        rig.config.write_text(f"{rig.config.read_text()}[gpu_devices]\nmodule_ids = {pairs}\n")
        rig.reboot()
        assert addresses(rig.bind(gpus(2))) in ([A, C], [B, D])


@pytest.mark.parametrize("value", [f"one:{A}", "1:41", f"1:{A},2:{A}"])
def test_bad_module_ids_are_refused_at_the_start(tmp_path, value):
    with pytest.raises(Invalid, match=r"module_ids: .*such as 1:0000"):
        inspect(tmp_path, board({}), config=f"[gpu_devices]\nmodule_ids = {value}\n")


@pytest.mark.parametrize(
    ("manager", "expected"),
    [
        ({"in_container": True}, Partitioning.REQUIRED),
        ({"in_container": True, "mode": 0}, Partitioning.FOR_LINKS),
        ({"mode": 0, "state": "stopped"}, Partitioning.FOR_LINKS),
        ({"mode": 2}, Partitioning.FOR_LINKS),
        ({"in_container": True, "state": "stopped"}, "start nvidia-fabricmanager"),
        ({"state": "starting"}, "it is starting"),
        ({"has_fmpm": False}, "install NVIDIA's fmpm"),
    ],
)
def test_the_mode_is_told_by_the_service_or_else_by_its_file(tmp_path, manager, expected):
    spec = inspect(tmp_path, board(manager, model="h100")).deployables[0]
    if isinstance(expected, Partitioning):
        assert spec.offer("whole").partitioning is expected
    else:
        assert [expected in each.reason for each in spec.not_offered] == [True, True]


def test_a_vm_with_all_gpus_gets_the_switches_and_gives_them_back_clean(tmp_path):
    with running(tmp_path, board()) as rig:
        for groups in ([gpus(3)], [CONTAINER] * 4):
            binding = rig.bind(*groups)
            assert rig.drivers(SWITCHES) == {"nvidia-nvswitch"}
            rig.release(binding)
        binding = rig.bind(gpus(4))
        rig.reboot()

        companions = [van["details"].get("companions") for van in rig.vans(binding)]
        assert list(filter(None, companions)) == [",".join(SWITCHES)]
        assert rig.drivers(SWITCHES) == {"vfio-pci"}
        with rig.hardware["one"].held(SWITCHES[1]):
            rig.release(binding)
            assert (rig.states(binding), rig.drivers(SWITCHES)) == ({"Withheld"}, {"vfio-pci"})
        rig.advance(2)
        with rig.machine() as machine:
            assert [(s.driver, s.resets) for s in machine.plain] == [("nvidia-nvswitch", 1)] * 2


@pytest.mark.parametrize("manager", [None, {"mode": 0}])
def test_a_nova_server_with_all_gpus_leaves_the_switches_alone(tmp_path, manager):
    with running(tmp_path, board(manager)) as rig:
        instance = rig.bind_as_nova(*GPUS)
        rig.settle()
        assert {arq["state"] for arq in rig.arqs(instance)} == {"Bound"}
        assert rig.drivers(SWITCHES) == {"nvidia-nvswitch"}


def test_the_switches_are_not_taken_from_a_running_fabric_manager(tmp_path):
    with running(tmp_path, board({"mode": 0})) as rig:
        for group in (gpus(4), {**gpus(4), "accel:affinity": "nvlink"}):
            refusal = rig.api.try_bind(group)
            assert refusal.status == 409
            assert "needs the NVSwitches too" in refusal.fault
            assert "stop and disable that, or run Fabric Manager in shared mode" in refusal.fault
        explained = rig.api.get(f"/v2/candidates?device_profile_name={rig.api.profile(gpus(4))}")
        assert (explained["candidates"], explained["summary"]) == ([], *refusal.json["reasons"])
        rig.release(rig.bind(gpus(3)))

        with rig.machine() as machine:
            machine.fabric_manager.state = "stopped"
        rig.advance(60, step=60)
        with rig.machine() as machine:
            machine.fabric_manager.state = "running"  # The ledger has yet to hear of it.
        fault = rig.bind(gpus(4), expect="BindFailed")["fault"]
        assert "needs the NVSwitches too" in fault
        assert "'nv-fabricmanage' (pid 910); stop that" in fault
        assert rig.drivers([*GPUS, *SWITCHES]) == {"nvidia", "nvidia-nvswitch"}
        assert rig.api.try_bind(gpus(4)).status == 409


def test_a_vm_with_all_gpus_goes_to_a_host_whose_switches_are_free(tmp_path):
    with running(tmp_path, board({"mode": 0})) as rig:
        rig.start_agent("two", machine=board())
        binding = rig.bind(gpus(4))
        assert {van["hostname"] for van in binding["vans"]} == {"two"}

        with rig.hardware["two"].held(SWITCHES[0]):
            rig.advance(60, step=60)
        rig.api.release(binding)
        rig.bind(gpus(4))  # The guest that had the switches was their owner.


def test_a_card_in_a_slot_is_not_taken_for_the_first_module(tmp_path):
    machine = board({})
    machine.nvidia.append(NvidiaGpu(address="0000:af:00.0", module_id=1))  # As a T4 or an L40S has.
    found = inspect(tmp_path, machine, C).partitions
    assert [each.members for each in found] == [tuple(GPUS), (A, C), (C,)]


def test_a_switch_is_a_device_of_the_pci_driver_or_part_of_the_board_but_not_both(tmp_path):
    listed = '[pci]\ndevice_spec = {"vendor_id": "10de", "product_id": "22a3"}\n'
    switch = {"resources:CUSTOM_PCI": "1"}
    with running(tmp_path, board(), drivers="nvidia_gpu_driver, pci_driver") as rig:
        binding = rig.bind(gpus(4))
        rig.config.write_text(rig.config.read_text() + listed)
        rig.stop_agent()
        rig.start_agent()
        assert "it is bound with partition all" in rig.api.try_bind(switch).fault
        rig.release(binding)

        binding = rig.bind(gpus(4), switch, switch)
        assert not any("companions" in van["details"] for van in rig.vans(binding))
