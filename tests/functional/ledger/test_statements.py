"""The SQL statements of a request do not grow with the rows stored."""

from dataclasses import replace

from accel.model.messages import Heartbeat, Report
from tests.support.api import ARQS, bind_patch, new_uuid, vgpu

FAKE = {"resources:FPGA": "1", "trait:CUSTOM_FAKE_DEVICE": "required"}
LISTS = """device_profiles accelerator_requests bindings vans
           devices deployables attributes hosts history"""


def count_each(rig):
    api, counts, instance = rig.api, {}, new_uuid()
    profile, target = api.profile(FAKE), api.deployable("one_FakeDevice")
    small, impossible = api.profile(vgpu("simgpu-small")), api.profile(vgpu("simgpu-small", 5))

    def counted(name, step):
        with rig.statements() as seen:
            result = step()
        counts[name] = len(seen)
        return result

    made = counted(
        "create", lambda: api.expect(201, "POST", ARQS, {"device_profile_name": profile})
    )
    patch = {made.json["arqs"][0]["uuid"]: bind_patch(target, instance)}
    counted("patch", lambda: api.expect(202, "PATCH", ARQS, patch))
    counted("conductor, bind", rig.settle)
    counted("lookup", lambda: api.get(f"{ARQS}?instance={instance}&bind_state=resolved"))
    binding = counted("bind", lambda: api.try_bind(device_profile_name=small)).json
    rig.settle()
    assert counted("refusal", lambda: api.try_bind(device_profile_name=impossible)).status == 409
    for name in LISTS.split():
        assert counted(f"list {name}", lambda name=name: api.all(name))
    counted("delete", lambda: api.expect(204, "DELETE", f"{ARQS}?instance={instance}"))
    counted("release", lambda: api.release(binding))
    counted("conductor, release", rig.settle)
    counted("tick", rig.conductor.tick)
    return counts


def add_hosts(rig, count):
    """Copies of the first host, through the conductor."""
    reports = [m for m in rig.sent if isinstance(m, Report) and m.host == "one"]
    devices = {each.device.address: each for report in reports for each in report.devices}
    for host in (f"copy{number}" for number in range(count)):
        copies = []
        for each in devices.values():
            parts = (replace(d, name=host + d.name) for d in each.device.deployables)
            copies.append(
                replace(each, device=replace(each.device, deployables=tuple(parts)), deployables=())
            )
        rig.conductor.receive(replace(reports[-1], host=host, node=host, devices=tuple(copies)))


def test_statements_do_not_grow_with_the_rows_stored(rig, api):
    few = count_each(rig)

    add_hosts(rig, 40)
    for _ in range(8):
        api.arqs({"resources:FPGA": "250"})
    for _ in range(12):
        rig.bind(FAKE, hostname="one")
    many = count_each(rig)

    assert len(api.all("deployables")) == 164
    assert {name: (few[name], count) for name, count in many.items() if count != few[name]} == {}
    assert few["lookup"] == 1


def test_an_unchanged_host_costs_one_message_and_one_statement(rig):
    rig.advance(5)
    rig.sent.clear()

    rig.advance(120, step=10)

    assert [type(message) for message in rig.sent] == [Heartbeat] * 12
    with rig.statements() as seen:
        rig.conductor.receive(rig.sent[-1])
    assert len(seen) == 1
