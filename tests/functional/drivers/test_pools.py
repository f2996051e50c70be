"""Host devices and CPU pools, from a profile to a CDI file."""

import json
from contextlib import ExitStack

import pytest

from accel import hypervisor
from accel.hypervisor import HypervisorError, Instance
from accel.sim.cards.mdev_gpu import Gpu
from accel.sim.machine import Machine
from tests.functional.cli.test_discover import discover, offers, write_sysfs
from tests.support.api import new_uuid, vgpu
from tests.support.guests import Served
from tests.support.hardware import GPU
from tests.support.pools import DRIVERS, HWRNG, KVM, NODES, POOLS, SHARE, TUN, cores, kubelet_state


@pytest.fixture
def rig(open_rig):
    with open_rig(DRIVERS + NODES + POOLS, hosts=()) as rig:
        rig.start_agent(machine=Machine([Gpu(address=GPU, numa_node=1)]))
        yield rig


def cpus_of(binding):
    return [van["info"]["cpus"] for van in binding["vans"] if van["type"] == "CPUSET"]


def refusal(api, *groups, **fields):
    reply = api.try_bind(*groups, **fields)
    assert reply.status == 409, reply.body
    return reply.fault


def reconfigure(rig, pools):
    rig.config.write_text(rig.config.read_text().split("[cpu_pools]")[0] + f"[cpu_pools]\n{pools}")
    rig.reload()
    rig.advance(1)


def test_a_node_has_as_many_owners_as_its_count_and_only_while_it_exists(rig, api, hardware):
    held = [rig.bind(TUN, KVM) for _ in range(2)]
    assert [(van["type"], van["info"], van["details"]) for van in held[1]["vans"]] == [
        ("DEVICE_NODE", {"path": path}, {"shared": "yes"}) for path in ("/dev/net/tun", "/dev/kvm")
    ]
    assert "it holds 2 x dev-net-tun" in refusal(api, TUN)
    rig.release(held.pop())
    rig.bind(TUN)
    assert rig.bind(HWRNG)["vans"][0]["details"] == {}
    (skipped,) = api.get("/v2/hosts/one")["skipped"]
    assert skipped["reason"] == "this host has no character device /dev/absent"

    with hardware.machine() as machine:
        machine.system.nodes = ["/dev/absent"]
    rig.advance(120, 10)
    assert rig.van(held[0])["state"] == "Lost"
    assert "no character device /dev/kvm" in refusal(api, KVM)
    rig.bind({"resources:CUSTOM_DEV_ABSENT": "1"})


def test_a_core_has_one_owner_with_all_its_threads_and_a_shared_pool_many(rig, api):
    first, second = rig.bind(cores(2), numa_node=0), rig.bind(cores())
    assert (cpus_of(first), cpus_of(second)) == (["2,10", "3,11"], ["6,14"])
    assert "has room for 1 of the group's 2 units" in refusal(api, cores(2))
    rig.release(first)
    assert cpus_of(rig.bind(cores(2))) == ["2,10", "3,11"]

    assert cpus_of(rig.bind({"resources:CUSTOM_CPU_SHARE": "8"}, numa_node=1)) == ["5,13"] * 8
    assert cpus_of(rig.bind(SHARE)) == ["1,9"]


def test_cpus_come_from_the_accelerators_node(rig, api):
    groups = cores(2), vgpu("simgpu-small"), SHARE, KVM
    for policy in ({}, {"numa_policy": "required"}):
        binding = rig.bind(*groups, **policy)
        assert cpus_of(binding) == ["6,14", "7,15", "5,13"]
        rig.release(binding)
    rig.bind(cores(), numa_node=1)
    assert "one NUMA node" in refusal(api, *groups, numa_policy="required")
    assert cpus_of(rig.bind(*groups))[:2] == ["2,10", "3,11"]


@pytest.mark.parametrize("pool", ["exclusive = other", "shared = other", "shared = fast"])
def test_a_core_that_passes_to_another_pool_is_first_given_up_by_its_owner(rig, api, pool):
    reconfigure(rig, "exclusive = fast:2,10")
    old = rig.bind(cores())
    reconfigure(rig, f"{pool}:2,10")
    new = cores(pool="other") if "exclusive" in pool else SHARE
    assert "1 x fast" in refusal(api, new)
    assert rig.van(old)["state"] == "Ready"
    rig.release(old)
    assert cpus_of(rig.bind(new)) == ["2,10"]


def test_an_owner_keeps_its_cpus_through_a_change_of_its_pool_and_a_reboot(rig, api, hardware):
    old = rig.bind(SHARE, numa_node=0)
    reconfigure(rig, "shared = batch:0,8\nexclusive = fast:1,9")
    rig.stop_agent()
    with hardware.machine() as machine:
        machine.reboot()
    rig.start_agent()
    assert (rig.van(old)["state"], rig.van(old)["info"]["cpus"]) == ("Ready", "1,9")
    assert "1 x batch" in refusal(api, cores())
    assert cpus_of(rig.bind(SHARE)) == ["0,8"]


def test_a_kubelet_that_comes_to_use_a_pools_cpus_closes_it(rig, api, hardware):
    held = rig.bind(cores(), numa_node=0)
    with hardware.machine() as machine:
        machine.system.kubelet_state = kubelet_state("0,2,8")
    says = "CPU pool fast is refused: it names CPU 2, which the kubelet's CPU manager uses"
    assert says in rig.bind(cores(), expect="BindFailed")["fault"]
    rig.advance(120, 10)
    assert says in refusal(api, cores())
    assert "the kubelet's CPU manager" in rig.van(held)["fault"]
    rig.bind(SHARE)

    with hardware.machine() as machine:
        machine.system.kubelet_state = None
    rig.advance(120, 10)
    assert rig.van(held)["state"] == "Ready"


def test_containers_that_share_a_node_and_a_pool_are_told_apart(rig, tmp_path):
    plugin = hypervisor.load("cdi", str(tmp_path))
    profile = rig.api.profile(KVM, KVM, cores(), SHARE)
    with ExitStack() as stack:
        client = Served(rig, stack).client
        web, db = (Instance(client, new_uuid(), plugin, hostname="one") for _ in range(2))
        web.attach("web", profile=profile)
        db.attach("db", profile=profile)
        assert hypervisor.audit(client, plugin, hostname="one", pause=0).findings == []

        def everything():
            edits = json.loads((tmp_path / "accel.local-web.json").read_text())["devices"][-1]
            (hook,) = edits["containerEdits"]["hooks"]
            return edits["containerEdits"]["deviceNodes"], hook["args"][-1]

        assert everything() == ([{"path": "/dev/kvm"}], "1-2,9-10")
        vans = [van.uuid for van in web.vans()]
        web.detach(vans=[vans[0], vans[3]])
        assert everything() == ([{"path": "/dev/kvm"}], "2,10")
        with pytest.raises(HypervisorError, match="of type DEVICE_NODE"):
            Instance(client, web.uuid, hypervisor.load("libvirt")).render()


def test_both_are_discovered_in_a_copy_of_sysfs(tmp_path):
    config = tmp_path / "accel.conf"
    config.write_text(f"{NODES}{POOLS}exclusive = far:64-65\n".replace("\n", "\r\n"))
    devices, skipped = discover(write_sysfs(tmp_path, Machine()), f"--config-file={config}")
    assert {address: offers(device) for address, device in devices.items()} == {
        "/dev/hwrng": {"dev-hwrng": (1, 1)},
        "/dev/kvm": {"dev-kvm": (10_000, 10_000)},
        "/dev/net/tun": {"dev-net-tun": (2, 2)},
        "cpus-node0": {"batch": (8, 8)},
        "cpus-node1": {"batch": (8, 8)},
    }
    assert [each["reason"] for each in skipped] == [
        "this host has no character device /dev/absent",
        "CPU pool far is refused: it names CPUs 64-65, which this host does not have online",
    ]
