"""Bindings, where accel chooses the devices."""

import pytest

from accel.sim import bitstreams
from accel.sim.cards.intel_fpga import Fpga
from accel.sim.cards.mdev_gpu import Gpu, GpuType
from accel.sim.machine import Machine
from tests.support.api import ARQS, function, new_uuid, vgpu
from tests.support.hardware import GPU, OFS, PAC

pytestmark = pytest.mark.short
SMALL, LARGE = vgpu("simgpu-small"), vgpu("simgpu-large")
WHOLE = {"resources:FPGA": "1", "trait:CUSTOM_FPGA_WHOLE_REGION": "required"}


def places(binding):
    return [(van["deployable_name"], van["offer"]) for van in binding["vans"]]


def test_a_profile_of_several_groups_is_bound_on_one_host_in_order(rig):
    rig.start_agent("two")

    binding = rig.bind(function("gzip"), vgpu("simgpu-small", 2), hostname="two")

    assert [van["slot"] for van in binding["vans"]] == [0, 1, 2]
    assert [van["type"] for van in binding["vans"]] == ["PCI", "MDEV", "MDEV"]
    assert (len(rig.hardware["one"].mdevs()), len(rig.hardware["two"].mdevs())) == (0, 2)


def test_a_card_in_use_is_filled_before_an_idle_one_loses_its_freedom(rig):
    rig.start_agent("two")
    rig.bind(SMALL, hostname="two")

    assert rig.bind(SMALL)["hostname"] == "two"
    assert rig.bind(LARGE)["hostname"] == "one"


def test_a_loose_group_leaves_the_only_suitable_card_to_a_strict_one(rig):
    other = Gpu(address="0000:09:00.0", types={"other": GpuType("OTHER", 1, 1, 512)})
    rig.start_agent("two", Machine([Gpu(address=GPU), other]))

    binding = rig.bind({"resources:VGPU": "1"}, vgpu("simgpu-large", 2))

    assert places(binding) == [("two_0000:09:00.0", "other"), *[(f"two_{GPU}", "simgpu-large")] * 2]


def test_heads_and_frame_buffer_are_asked_for_as_traits(rig):
    traits = ["trait:CUSTOM_VGPU_HEADS_4", "trait:CUSTOM_VGPU_FRAMEBUFFER_8192M"]
    binding = rig.bind({"resources:VGPU": "1", **dict.fromkeys(traits, "required")})
    assert binding["vans"][0]["offer"] == "simgpu-large"


def test_a_refusal_gives_each_cards_reason_and_stores_nothing(rig, api):
    for host in ("two", "three"):
        rig.start_agent(host)
    rig.bind(SMALL, hostname="one")
    rig.bind(vgpu("simgpu-large", 2), hostname="two")
    api.expect(204, "POST", f"/v2/devices/{api.deployable(f'three_{GPU}')['device_uuid']}/disable")
    profile = api.profile(LARGE)
    before = rig.dump()

    reply = api.try_bind(device_profile_name=profile)

    assert (reply.status, reply.json["code"]) == (409, "refused")
    assert reply.json["reasons"] == [
        f"two_{GPU}: no SIM-8Q unit is free; it holds 2 x SIM-8Q (in use)",
        f"one_{GPU}: SIM-8Q cannot share it with 1 x SIM-4Q (in use)",
        f"three_{GPU}: its device is disabled; enable it",
    ]
    assert rig.dump() == before


def test_a_refusal_says_what_no_device_has(api):
    assert "no device offers CUSTOM_QAT" in api.try_bind({"resources:CUSTOM_QAT": "1"}).fault
    assert "lacks CUSTOM_MDEV_HUGE" in api.try_bind(vgpu("huge")).fault
    assert "room for 4 of the group's 5 units" in api.try_bind(vgpu("simgpu-small", 5)).fault
    assert "on NUMA node 1" in api.try_bind(SMALL, numa_node=1).fault
    assert api.try_bind(SMALL, hostname="absent").status == 404


def test_a_numa_node_can_be_required(rig):
    rig.start_agent("two", Machine([Gpu(address=GPU), Gpu(address="0000:81:00.0", numa_node=1)]))
    (van,) = rig.bind(SMALL, numa_node=1)["vans"]
    assert (van["deployable_name"], van["numa_node"]) == ("two_0000:81:00.0", 1)


def test_a_binding_can_require_or_prefer_one_numa_node(rig, api):
    near = Gpu(address="0000:81:00.0", numa_node=1)
    rig.start_agent("two", Machine([Gpu(address=GPU), near], [Fpga(address=PAC, numa_node=1)]))

    def nodes(*groups, **fields):
        binding = rig.bind(*groups, hostname="two", **fields)
        rig.release(binding)
        return [van["numa_node"] for van in binding["vans"]]

    both, large = (SMALL, function("gzip")), vgpu("simgpu-large")
    assert nodes(*both) == [1, 1]
    assert nodes(*both, numa_policy="required") == nodes(*both, numa_policy="preferred") == [1, 1]
    assert nodes(*both, numa_node=0, numa_policy="preferred") == [1, 1]
    assert nodes(SMALL, numa_node=1, numa_policy="preferred") == [1]
    assert sorted(nodes(SMALL, large, numa_policy="preferred")) == [0, 1]
    refusal = api.try_bind(SMALL, large, hostname="two", numa_policy="required")
    assert "must be on one NUMA node" in refusal.fault


def test_a_uuid_makes_a_bind_repeatable(rig, api, hardware):
    same = {
        "uuid": new_uuid(),
        "instance_uuid": new_uuid(),
        "device_profile_name": api.profile(SMALL),
    }
    binding = rig.bind(**same)

    again = api.try_bind(**same)

    assert (again.status, again.json, len(hardware.mdevs())) == (201, binding, 1)
    assert api.try_bind(**same | {"instance_uuid": new_uuid()}).status == 409


def test_an_instances_bindings_share_a_host_and_go_together(rig, api):
    rig.start_agent("two")
    instance = new_uuid()
    rig.bind(SMALL, instance_uuid=instance, hostname="two")

    assert rig.bind(function("gzip"), instance_uuid=instance)["hostname"] == "two"
    refused = api.try_bind(SMALL, instance_uuid=instance, hostname="one")
    assert "already has accelerators on two" in refused.fault
    assert "Only two was tried" in api.try_bind(LARGE, instance_uuid=instance).fault
    elsewhere = api.deployable(f"one_{GPU}")["uuid"]
    assert api.try_bind(SMALL, hostname="two", deployable_uuid=elsewhere).status == 404

    assert len(api.all("bindings", f"instance={instance}")) == 2
    api.expect(204, "DELETE", f"/v2/bindings?instance={instance}")
    rig.settle()
    assert api.all("bindings") == api.all("vans") == api.all("accelerator_requests") == []


def test_a_binding_goes_with_its_last_request(rig, api):
    binding = rig.bind(vgpu("simgpu-small", 2))
    for left, arq in zip((1, 0), binding["arqs"], strict=True):
        api.expect(204, "DELETE", f"{ARQS}/{arq['uuid']}")
        assert len(api.all("bindings")) == left
    api.expect(404, "DELETE", f"/v2/bindings/{binding['uuid']}")


def test_when_one_unit_fails_the_whole_binding_is_undone(rig, api, hardware):
    hardware.fail_next_load()
    on_pac = {**function("gzip"), "trait:CUSTOM_FPGA_INTEL_PAC_ARRIA10": "required"}

    binding = rig.bind(SMALL, on_pac, expect="BindFailed")

    assert "programming failed: reconfig CRC error" in binding["fault"]
    assert (binding["vans"], api.all("vans"), hardware.mdevs()) == ([], [], {})
    ends = [each for each in api.all("history") if each["event"] in ("van.failed", "van.released")]
    assert [each["detail"] for each in ends] == [binding["fault"]] * 2


def test_a_region_serves_several_owners_with_one_programming(rig, api, hardware):
    bindings = [rig.bind(function("gzip"), on=OFS) for _ in range(4)]

    assert [b["vans"][0]["info"]["function"] for b in bindings] == ["1", "2", "3", "4"]
    assert (hardware.fpga(OFS).loads, api.free(OFS)) == (1, {"function": 0, "region": 0})

    rig.release(bindings[1])
    fpga = hardware.fpga(OFS)
    assert ([vf.resets for vf in fpga.vfs], fpga.port_resets) == ([0, 1, 0, 0], 0)
    chosen = api.deployable(OFS)["uuid"]
    assert (
        "one bitstream at a time" in api.try_bind(function("crypto"), deployable_uuid=chosen).fault
    )
    assert api.try_bind(WHOLE, deployable_uuid=chosen).status == 409
    assert hardware.fpga(OFS).function == bitstreams.function_id("gzip")

    for binding in (bindings[0], *bindings[2:]):
        rig.release(binding)
    assert hardware.fpga(OFS).port_resets == 1


def test_the_whole_region_excludes_its_functions(rig, api, hardware):
    binding = rig.bind({**WHOLE, "accel:function_name": "gzip"}, on=OFS)
    assert api.free(OFS) == {"function": 0, "region": 0}

    rig.release(binding)
    assert api.free(OFS) == {"function": 4, "region": 1}
    assert hardware.fpga(OFS).port_resets == 1


def test_a_bitstream_serves_only_as_many_as_it_has_contexts(rig, api):
    rig.bind(function("inference"), on=OFS)
    assert api.free(OFS)["function"] == 0
    assert rig.bind(function("inference"))["vans"][0]["deployable_name"] == f"one_{PAC}"


def test_the_region_that_has_the_bitstream_loaded_is_preferred(rig, hardware):
    rig.release(rig.bind(function("gzip"), on=OFS))

    assert places(rig.bind(function("gzip"))) == [(f"one_{OFS}", "function")]
    assert hardware.fpga(OFS).loads == 1


def test_an_image_that_claims_the_loaded_function_is_programmed_all_the_same(rig, hardware):
    rig.release(rig.bind(function("gzip"), on=PAC))
    (rig.bitstreams / "twin.gbs").write_bytes(bitstreams.build("gzip", body=b"different"))

    rig.bind({"resources:FPGA": "1", "accel:bitstream_id": "twin"}, on=PAC)

    assert hardware.loads() == 2
    assert "matches several bitstreams" in rig.api.try_bind(function("gzip")).fault


def test_an_image_that_lies_about_its_function_does_not_bind(rig):
    (rig.bitstreams / "liar.gbs").write_bytes(bitstreams.build("liar")[:-16] + bytes(range(16)))
    assert "shows function 00010203" in rig.bind(function("liar"), expect="BindFailed")["fault"]


def test_a_bitstream_that_changes_after_the_request_is_not_programmed(rig, api, hardware):
    started = api.try_bind(function("gzip"), deployable_uuid=api.deployable(PAC)["uuid"])
    (rig.bitstreams / "simulated-gzip.gbs").write_bytes(bitstreams.build("gzap", 4))
    rig.settle()

    assert "differs here" in api.binding(started.json)["fault"]
    assert hardware.loads() == 0


def test_the_history_tells_a_vans_life(rig, api):
    started = api.try_bind(SMALL)
    rig.settle()
    rig.release(started.json)

    events = api.all("history", f"instance={started.json['instance_uuid']}")
    assert [event["event"] for event in events] == [
        "van.claimed",
        "van.bound",
        "van.released",
        "van.cleaned",
    ]
    assert events[1]["request_id"] == started.headers["X-OpenStack-Request-Id"]
    assert rig.van(started.json)["state"] == "Released"
