"""cpu_pool_driver and host_device_driver, on their own."""

import os
import subprocess
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from accel.agent import discovery
from accel.drivers import InUse, Unit
from accel.drivers.conformance import Conformance
from accel.drivers.linux import LinuxHost
from accel.errors import AccelError
from accel.model.devices import cpuset
from accel.model.scheduling import fit
from accel.sim.host import SimulatedHost
from accel.sim.machine import Machine, Process
from accel.sim.system import System
from tests.support.benches import load_driver, simulated_bench
from tests.support.pools import NODES, POOLS, kubelet_state


class TestCpuPools(Conformance):
    @pytest.fixture
    def bench(self, tmp_path):
        bench = simulated_bench(tmp_path, "cpu_pool_driver", Machine(), "cpus-node1", POOLS)
        return replace(bench, hold=None)


class TestHostDevices(Conformance):
    @pytest.fixture(params=["/dev/kvm", "/dev/hwrng"])
    def bench(self, tmp_path, request):
        bench = simulated_bench(tmp_path, "host_device_driver", Machine(), request.param, NODES)
        return replace(bench, hold=None)


def discover(directory, config, host=None, **system):
    """The capacity of each open deployable, and the reasons for what is not offered."""
    name = "cpu_pool_driver" if "cpu_pools" in config else "host_device_driver"
    host = host or SimulatedHost(directory / "machine.json", Machine(system=System(**system)))
    found, skipped = discovery.discover_devices({name: load_driver(name, host, directory, config)})
    parts = [part for _, device in found for part in device.deployables if not part.closed]
    totals = {part.name.removeprefix("one_"): fit.total_units(part, *part.offers) for part in parts}
    return totals, sorted({each.reason for each in skipped})


@settings(derandomize=True, max_examples=50, deadline=None)
@given(st.frozensets(st.integers(0, 40)))
def test_a_list_of_cpus_is_read_as_it_was_written(numbers):
    assert cpuset.parse(cpuset.to_text(numbers)) == numbers


@pytest.mark.parametrize(
    "line",
    ["fast:2-3,10-11", "Fast = 11, 10 , 2 - 3,", '"fast:2-11,^4-9"', "fast: 2-3,\n  10-11\r"],
)
def test_a_pool_is_read_as_people_write_it(tmp_path, line):
    config = f"[cpu_pools]\nshared =\nexclusive = {line}\n"
    assert discover(tmp_path, config) == ({"cpus-node0_fast": 2}, [])


@pytest.mark.parametrize(
    "lines",
    ["/dev/kvm = Unlimited , /dev/hwrng = 3,", "/dev/kvm\r\nnodes =\nnodes = '/dev/hwrng=03'"],
)
def test_nodes_are_read_as_people_write_them(tmp_path, lines):
    config = f"[host_devices]\nnodes = {lines}\n"
    assert discover(tmp_path, config) == ({"dev-hwrng": 3, "dev-kvm": 10_000}, [])


@pytest.mark.parametrize(
    ("config", "says"),
    [
        ("[cpu_pools]\nexclusive = a:2-3\nshared = b:3-4", "a and b both have CPU 3"),
        ("[cpu_pools]\nshared = a-b:1\nshared = A_B:2", "a-b and a_b are two pools of one name"),
        ("[cpu_pools]\nshared = 1-3", r"shared \(.*driver.conf:4\): '1-3' is not a pool's name"),
        ("[cpu_pools]\nshared = a:3-1", "pool a: '3-1' is neither"),
        ("[cpu_pools]\nshared = a:1 2", "pool a: '1 2' is neither"),
        ("[cpu_pools]\nshared = a:0-99999999999", "pool a: '0-99999999999' is neither"),
        ("[cpu_pools]\nshared = a:1, b:2", "repeat the option for each pool"),
        ("[cpu_pools]\nshared = a:1,^1", "pool a has no CPUs"),
        ("[cpu_pools]\nshared = a:1\nshares_per_cpu =", "shares_per_cpu is empty"),
        ("[host_devices]\nnodes = kvm", "'kvm' is not one path under /dev"),
        ("[host_devices]\nnodes = /dev/../etc/shadow", "is not one path under /dev"),
        ("[host_devices]\nnodes = /dev/tty*", "is not one path under /dev"),
        ("[host_devices]\nnodes = /dev/kvm:3", "write /dev/kvm=3"),
        ("[host_devices]\nnodes = /dev/kvm=0", "/dev/kvm takes 1 to 10000 owners"),
        ("[host_devices]\nnodes = /dev/kvm, /dev/kvm=2", "are both CUSTOM_DEV_KVM"),
    ],
)
def test_a_mistake_in_the_options_is_named(tmp_path, config, says):
    with pytest.raises(AccelError, match=says):
        discover(tmp_path, config)


@pytest.mark.parametrize(
    ("pool", "system", "says"),
    [
        ("2,10,16-19", {}, "names CPUs 16-19, which this host does not have online"),
        ("99", {}, "names CPU 99, which this host does not have online"),
        ("2,10", {"offline": [10]}, "names CPU 10, which this host does not have online"),
        ("2-3,10", {}, "has only part of a core; add CPU 11"),
        ("2,10", {"kubelet_state": kubelet_state("0,2-3")}, "names CPU 2, which the kubelet's"),
        ("2,10", {"kubelet_state": kubelet_state("0", "10")}, "names CPU 10, which the kubelet's"),
    ],
)
def test_a_pool_that_the_host_cannot_serve_is_refused_and_the_others_are_not(
    tmp_path, caplog, pool, system, says
):
    config = f"[cpu_pools]\nexclusive = fast:{pool}\nshared = batch:1\n"
    totals, (reason,) = discover(tmp_path, config, **system)
    assert totals == {"cpus-node0_batch": 4}
    assert reason.startswith(f"CPU pool fast is refused: it {says}")
    assert reason in caplog.messages


@pytest.mark.parametrize("state", [kubelet_state("", policy="none"), kubelet_state("0,8", "4,12")])
def test_pools_lie_beside_a_kubelet_that_leaves_their_cpus_alone(tmp_path, state):
    totals, refused = discover(tmp_path, POOLS, kubelet_state=state)
    assert (list(totals.values()), refused) == ([8, 2, 8, 2], [])


@pytest.mark.parametrize("state", ["", "[]", '{"policyName": "static"}', kubelet_state("x")])
def test_a_kubelet_state_that_cannot_be_read_is_not_taken_for_none(tmp_path, state):
    totals, reasons = discover(tmp_path, POOLS, kubelet_state=state)
    assert (totals, len(reasons)) == ({}, 2)
    assert "cannot be checked against the kubelet's state in /var/lib/kubelet" in reasons[0]


def test_a_core_of_one_thread_is_a_unit_too(tmp_path):
    config = "[cpu_pools]\nexclusive = fast:1-3\n"
    assert discover(tmp_path, config, threads=1, numa_nodes=1) == ({"cpus-node0_fast": 3}, [])


def test_this_machines_nodes_cpus_and_kubelet_are_read(tmp_path):
    host = LinuxHost(probing=False)
    assert discover(tmp_path, "[host_devices]\nnodes = /dev/null=2, /dev/shm", host) == (
        {"dev-null": 2},
        ["this host has no character device /dev/shm"],
    )
    cpu = min(os.sched_getaffinity(0))
    config = f"[cpu_pools]\nshared = all:{cpu}\nkubelet_directory = {tmp_path}"
    assert list(discover(tmp_path, config, host)[0].values()) == [4]
    (tmp_path / "cpu_manager_state").write_text(kubelet_state(str(cpu)))
    assert "the kubelet's CPU manager uses" in discover(tmp_path, config, host)[1][0]


def test_a_core_is_not_released_while_a_process_is_pinned_to_it(tmp_path):
    driver = simulated_bench(tmp_path, "cpu_pool_driver", Machine(), "cpus-node1", POOLS).driver
    parts = driver.inspect("cpus-node1", (), None).deployables
    part, offer = next((p, o) for p in parts for o in p.offers if o.positions)
    unit = Unit(uuid="unit", deployable=part.name, place=offer.at(offer.positions[0]))
    unit = replace(unit, handle=driver.prepare("cpus-node1", unit))
    core = sorted(cpuset.parse(unit.handle.info["cpus"]))
    unpinned, guest = Process(7, "sshd", cpus=list(range(16))), Process(8, "qemu", cpus=core[:1])

    with driver.host.machine() as machine:
        machine.processes = [unpinned, guest]
    with pytest.raises(InUse, match=r"threads of 'qemu' \(pid 8\) are still pinned"):
        driver.release("cpus-node1", unit)
    with driver.host.machine() as machine:
        machine.processes = [unpinned]
    driver.release("cpus-node1", unit)


@pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="needs two CPUs")
def test_the_real_kernel_shows_a_pinned_process_and_none_of_its_own_threads():
    first, second, *_ = allowed = sorted(os.sched_getaffinity(0))

    def found(cpu):
        return [(each.pid, each.command) for each in LinuxHost().pinned_processes([cpu], [cpu])]

    with subprocess.Popen(["cat"], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as child:
        child.stdin.write(b"\n")
        child.stdin.flush()
        child.stdout.readline()
        os.sched_setaffinity(child.pid, [first])
        assert (child.pid, "cat") in found(first)
        assert (child.pid, "cat") not in found(second)
        assert not any(name.startswith("ksoftirqd") for _, name in found(first))
        os.sched_setaffinity(child.pid, allowed)
        assert (child.pid, "cat") not in found(first)
