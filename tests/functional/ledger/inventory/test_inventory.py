"""Versions, hosts, devices, deployables and attributes."""

import json
import threading
import uuid

import pytest

from accel.sim import bitstreams
from tests.support.api import function, vgpu
from tests.support.hardware import GPU, OFS, PAC

VERSION = "OpenStack-API-Version"


def test_versions_are_discovered_without_credentials(api):
    anonymous = api.with_headers({})
    assert (
        anonymous.get("/v2")
        == anonymous.get("/v2/")
        == {
            "id": "v2.0",
            "status": "CURRENT",
            "min_version": "2.0",
            "max_version": "2.3",
            "links": [{"rel": "self", "href": "http://localhost/v2/"}],
        }
    )
    assert anonymous.get("/")["versions"][0]["id"] == "v2"
    assert anonymous.get("/healthcheck") == {"status": "ok"}


def test_the_microversion_is_negotiated(api):
    for asked, given in {
        "": "2.0",
        "2.2": "2.2",
        "latest": "2.3",
        "accelerator 2.3": "2.3",
        "compute 2.90": "2.0",
        "compute 2.90, accelerator latest": "2.3",
    }.items():
        reply = api.expect(200, "GET", "/v2/devices", headers={VERSION: asked})
        assert reply.headers[VERSION] == f"accelerator {given}"
        assert ("status" in reply.json["devices"][0]) == (given == "2.3")


def test_the_fake_device_is_cyborgs(api):
    (device,) = api.all("devices", "vendor=0xABCD&type=FPGA&hostname=one")
    deployable = api.deployable("one_FakeDevice")

    assert (device["model"], device["vendor_board_info"]) == ("miss model info", "fake_vendor_info")
    assert json.loads(device["std_board_info"]) == {"device_id": "0xabcd", "class": "Fake class"}
    assert deployable["rp_uuid"] == str(uuid.uuid3(uuid.NAMESPACE_DNS, "one_FakeDevice"))
    assert (deployable["num_accelerators"], deployable["driver_name"]) == (16, "fake")
    assert json.loads(deployable["attributes_list"]) == [
        {"traits1": "CUSTOM_FAKE_DEVICE"},
        {"rc": "FPGA"},
    ]
    assert api.get(f"/v2/devices/{device['uuid']}") == device
    assert api.get(f"/v2/deployables/{deployable['uuid']}") == deployable


def test_lists_filter_sort_and_page(rig, api):
    instance = rig.bind(vgpu("simgpu-small"))["instance_uuid"]
    descending = sorted((each["name"] for each in api.all("deployables")), reverse=True)

    assert api.all("devices", "type=NIC") == []
    for name in ("devices", "deployables"):
        assert len(api.all(name, f"filters.field=instance_uuid&filters.value={instance}")) == 1
        assert len(api.all(name, "filters.field=name&filters.value=one_FakeDevice")) == 1
    sorting = "filters.field=sort_key&filters.value=name&filters.field=sort_dir&filters.value=desc"
    first = api.get(f"/v2/deployables?{sorting}&filters.field=limit&filters.value=3")
    second = api.get(first["next"].removeprefix("http://localhost"))
    assert [each["name"] for each in first["deployables"] + second["deployables"]] == descending
    assert "next" not in second


def test_a_disabled_device_keeps_its_units_and_takes_no_more(rig, api, hardware):
    rig.bind(vgpu("simgpu-small"))
    path = f"/v2/devices/{api.deployable(GPU)['device_uuid']}"

    api.expect(204, "POST", f"{path}/disable")
    rig.stop_agent()
    rig.start_agent()

    assert api.expect(200, "GET", path, headers={VERSION: "2.3"}).json["status"] == "maintaining"
    assert "disabled" in api.try_bind(vgpu("simgpu-small")).fault
    assert len(hardware.mdevs()) == 1
    api.expect(204, "POST", f"{path}/enable")
    rig.bind(vgpu("simgpu-small"))


def test_an_operators_trait_can_be_asked_for_and_outlives_reports(rig, api):
    gold = {"resources:VGPU": "1", "trait:CUSTOM_GOLD": "required"}
    body = {
        "deployable_id": api.deployable(GPU)["deployable_id"],
        "key": "trait_tier",
        "value": "CUSTOM_GOLD",
    }

    made = api.expect(201, "POST", "/v2/attributes", {"attribute": body}).json
    rig.stop_agent()
    rig.start_agent()

    rig.bind(gold)
    assert api.all("attributes", f"deployable_id={body['deployable_id']}&key=trait_tier") == [made]
    api.expect(204, "DELETE", f"/v2/attributes/{made['uuid']}")
    assert api.try_bind(gold).status == 409
    api.expect(409, "DELETE", f"/v2/attributes/{api.all('attributes', 'key=rc')[0]['uuid']}")


@pytest.fixture
def program(rig, api):
    """The call waits for the agent, so the rig has to run beside it."""

    def send(address, image):
        path = f"/v2/deployables/{api.deployable(address)['uuid']}/program"
        body = [{"op": "replace", "path": "/program", "value": [{"image_uuid": image}]}]
        replies = []
        caller = threading.Thread(target=lambda: replies.append(api.send("PATCH", path, body)))
        caller.start()
        while caller.is_alive():
            caller.join(0.01)
            rig.settle()
        return replies[0]

    return send


def test_an_idle_region_is_programmed_on_request_and_then_offers_the_function(rig, api, program):
    reply = program(PAC, "simulated-gzip")

    assert (reply.status, reply.json["bitstream_id"]) == (200, "simulated-gzip")
    assert api.all("vans") == []
    loaded = uuid.UUID(bitstreams.function_id("gzip")).hex.upper()
    rig.bind({"resources:FPGA": "1", f"trait:CUSTOM_FPGA_FUNCTION_ID_INTEL_{loaded}": "required"})

    rig.stop_agent()
    with rig.hardware["one"].machine() as machine:
        machine.reboot()
    rig.start_agent()
    assert rig.hardware["one"].fpga().function == bitstreams.function_id("gzip")


def test_programming_is_refused_or_fails_with_the_reason(rig, hardware, program):
    rig.bind(function("gzip"), on=OFS)
    hardware.fail_next_load()

    assert program(OFS, "simulated-crypto").status == 409
    assert program("FakeDevice", "simulated-crypto").status == 400
    assert program(PAC, "../bitstreams/simulated-crypto").status == 404
    assert "reconfig CRC error" in program(PAC, "simulated-crypto").fault
    assert hardware.fpga(OFS).loads == 1


def test_a_file_with_the_longest_name_does_not_spoil_the_list_of_bitstreams(rig, api):
    (rig.bitstreams / f"{'a' * 251}.gbs").write_bytes(bitstreams.build("long"))
    assert len(api.all("bitstreams")) == 4
