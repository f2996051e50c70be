"""`accel host show --topology`"""

import json
from contextlib import ExitStack
from dataclasses import replace

import pytest

from accel.cli.exit_status import ExitStatus
from accel.drivers import Link, Partition
from accel.drivers.generic.fake import FakeDriver
from accel.sim.cards.mdev_gpu import Gpu
from accel.sim.cards.nvidia import NvidiaGpu
from accel.sim.machine import Machine
from tests.support.api import vgpu
from tests.support.commands import invoke
from tests.support.guests import Served
from tests.support.hardware import GPU

A, B, C, D = "0000:16:00.0", "0000:17:00.0", "0000:18:00.0", "10000:03:00.0"
TOP = ("pci0000:10", "0000:10:01.0", "0000:11:00.0")
LOWER = (*TOP, "0000:12:00.0", "0000:13:00.0")
BEHIND_VMD = ("pci0000:80", "0000:80:05.5", "10000:00:02.0", "10000:01:00.0", "10000:02:00.0")
INSTANCE = "11111111-1111-4111-8111-111111111111"
TREE = f"""\
Host one is alive.
NUMA node 0
|- root complex pci0000:00
|  `- {GPU}  1234 acce  (in use)
|       instance {INSTANCE}, SIM-4Q x2
`- root complex pci0000:10
   `- switch 0000:11:00.0
      |- switch 0000:13:00.0
      |  |- {A}  Tesla T4  (free)
      |  `- {B}  Tesla T4  (free)
      `- {C}  Tesla T4  (held by other software)
NUMA node 1
`- root complex pci0000:80
   `- switch 10000:01:00.0
      `- {D}  Tesla T4  (free)
No NUMA node
`- fake  0xABCD miss model info  (free)

NVLink island of 3, linked directly:
  {A} {B} {C}
"""


@pytest.fixture
def served(open_rig):
    machine = Machine(
        gpus=[Gpu(address=GPU)],
        nvidia=[
            NvidiaGpu(model="t4", address=A, pci_path=(*LOWER, "0000:14:00.0"), nvlinks={B: 2}),
            NvidiaGpu(model="t4", address=B, pci_path=(*LOWER, "0000:14:01.0"), nvlinks={C: 1}),
            NvidiaGpu(model="t4", address=C, pci_path=(*TOP, "0000:12:01.0"), processes=1),
            NvidiaGpu(model="t4", address=D, pci_path=BEHIND_VMD, numa_node=1),
        ],
    )
    config = "[agent]\nenabled_drivers = nvidia_gpu_driver, mdev_driver, fake_driver\n"
    with open_rig(config, hosts=()) as rig, ExitStack() as stack:
        rig.start_agent(machine=machine)
        rig.bind(vgpu("simgpu-small", 2), instance_uuid=INSTANCE)
        yield Served(rig, stack)


def show(served, options="", status=0):
    env = {"ACCEL_URL": served.url, "COLUMNS": "80"}
    return invoke(f"host show one --topology {options}", status, env=env)


def act_as(served, roles, project):
    def answer(request):
        request.headers.update({"X-Roles": roles, "X-Project-Id": project})
        reply = request.get_response(served.api.target)
        return reply.status_int, reply.json

    served.intercept = answer


def test_the_tree_has_one_line_for_each_switch_and_shows_the_holders(served):
    assert show(served) == TREE


def test_the_json_form_has_the_same_tree(served):
    shown = show(served, "--format json")["topology"]

    def paths(nodes):
        for node in nodes:
            own = (node["kind"], node["name"])
            yield from ([own, *rest] for rest in [*paths(node["children"])] or [[]])

    assert list(paths(shown["tree"]))[-2:] == [
        [
            ("numa_node", "1"),
            ("root_complex", "pci0000:80"),
            ("switch", "10000:01:00.0"),
            ("device", D),
        ],
        [("numa_node", None), ("device", "fake")],
    ]
    device = shown["tree"][0]["children"][0]["children"][0]
    assert device["state"] == "in use"
    assert [(v["instance_uuid"], v["pci_path"]) for v in device["vans"]] == [
        (INSTANCE, ["pci0000:00"])
    ] * 2
    assert shown["islands"] == [{"kind": "nvlink", "members": [A, B, C], "switched": False}]


def test_a_manager_sees_use_but_not_other_projects_instances_and_a_member_nothing(served):
    act_as(served, "manager,member,reader", "another-project")
    assert show(served).splitlines() == [line for line in TREE.splitlines() if INSTANCE not in line]
    assert INSTANCE not in json.dumps(show(served, "--format json"))
    act_as(served, "member,reader", "admin-project")
    assert GPU not in show(served, status=ExitStatus.DENIED)


def test_any_drivers_links_and_partitions_are_shown_escaped_and_wrapped(served, monkeypatch):
    inspect, odd = FakeDriver.inspect, "\x1b[2J\n[bold]"
    stated = {
        "product_name": f"{odd} " + "long name " * 12,
        "links": (Link(f"bus{odd}", D), Link("other", "a device that accel does not have")),
        "partitions": (Partition(odd, ("fake",)), Partition("all", ("fake", A, B, C, D))),
    }
    monkeypatch.setattr(FakeDriver, "inspect", lambda *given: replace(inspect(*given), **stated))
    served.rig.advance(60, step=60)

    lines = show(served).splitlines()

    assert all(line.isprintable() and len(line) <= 80 for line in lines)
    assert r"bus\x1b[2J\n[bold] island of 2, linked directly:" in lines
    assert "other island" not in str(lines)
    assert [line.split()[:2] for line in lines[-3:]] == [
        ["Partitions:"],
        ["all", "fake"],
        [r"\x1b[2J\n[bold]", "fake"],
    ]
    assert "1 nvlink to 0000:18:00.0" in invoke(
        f"device show one {B}", env={"ACCEL_URL": served.url}
    )
