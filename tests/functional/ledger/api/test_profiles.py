import re

import pytest

from tests.support.api import new_uuid
from tests.support.hardware import GPU

PROFILES = "/v2/device_profiles"
GROUP = {"resources:FPGA": "1", "trait:CUSTOM_FAKE_DEVICE": "required"}


def create(api, name, status=201, **more):
    return api.expect(status, "POST", PROFILES, [{"name": name, "groups": [GROUP], **more}])


def test_a_profile_comes_back_as_it_was_given(api):
    text = "Ünïcode 🎛 <b>'; DROP TABLE profiles; --\nsecond line"
    made = create(api, "one", description=text).json

    assert (made["name"], made["description"], made["groups"]) == ("one", text, [GROUP])
    assert re.fullmatch(r"2030-01-01T00:00:00\+00:00", made["created_at"])
    assert made["links"] == [{"href": f"http://localhost{PROFILES}/{made['uuid']}", "rel": "self"}]
    for key in ("one", made["uuid"], made["uuid"].upper()):
        assert api.get(f"{PROFILES}/{key}") == {"device_profile": made}
    assert api.get(PROFILES) == {"device_profiles": [made]}


@pytest.mark.parametrize("name", ["index", "_route", "_lookup", "get_all"])
def test_a_name_is_never_taken_for_a_part_of_the_framework(api, name):
    create(api, name)
    assert api.get(f"{PROFILES}/{name}")["device_profile"]["name"] == name


def test_an_amount_may_be_a_json_number(api):
    assert create(api, "n", groups=[{"resources:VGPU": 2}]).json["groups"] == [
        {"resources:VGPU": "2"}
    ]


def test_names_and_uuids_are_unique_and_case_matters_in_names(api):
    uuid = create(api, "one", uuid=new_uuid()).json["uuid"]

    assert create(api, "one", 409).fault.startswith("name:")
    assert create(api, "two", 409, uuid=uuid).fault.startswith("uuid:")
    create(api, "ONE")
    assert [p["name"] for p in api.all("device_profiles", "name=one,absent")] == ["one"]


def test_several_are_deleted_together_or_not_at_all(api):
    for name in "abc":
        create(api, name)

    assert "'absent'" in api.expect(404, "DELETE", f"{PROFILES}?value=a,absent").fault
    assert len(api.all("device_profiles")) == 3
    api.expect(204, "DELETE", f"{PROFILES}?value=a,b")
    assert [p["name"] for p in api.all("device_profiles")] == ["c"]


def test_a_profile_in_use_stays(rig, api):
    binding = rig.bind(GROUP)
    path = f"{PROFILES}/{binding['device_profile_name']}"

    assert binding["arqs"][0]["uuid"] in api.expect(409, "DELETE", path).fault
    rig.release(binding)
    api.expect(204, "DELETE", path)
    api.expect(404, "GET", path)


def test_pages_go_on_after_their_last_item_is_deleted(api):
    made = [create(api, f"p{n}").json for n in range(5)]

    first = api.get(f"{PROFILES}?limit=2")
    api.expect(204, "DELETE", f"{PROFILES}/p1")
    second = api.get(first["next"].removeprefix("http://localhost"))

    assert first["device_profiles"] + second["device_profiles"] == made[:4]
    assert api.get(f"{PROFILES}?marker={made[3]['uuid']}") == {"device_profiles": made[4:]}


def requiring(resource_class, *traits):
    return {f"resources:{resource_class}": "1", **{f"trait:CUSTOM_{t}": "required" for t in traits}}


def test_a_profile_that_nothing_could_ever_meet_is_refused_with_the_reason(api):
    for group, reason in [
        ({**GROUP, "accel:bitstream_id": "a", "accel:function_id": "b"}, "both name a bitstream"),
        ({"resources:VGPU": "1", "resources:VGPU_DISPLAY_HEAD": "2"}, "CUSTOM_VGPU_HEADS_4"),
        ({"resources:CUSTOM_VGPU_DISPLAY_HEADS": "2"}, "are no amount"),
        ({"resources:VGPU": "1", "resources:PGPU": "1"}, "PGPU and VGPU exclude each other"),
        ({**requiring("FPGA", "FPGA_WHOLE_REGION"), "resources:FPGA": "2"}, "whole only once"),
        (requiring("VGPU", "MDEV_SIMGPU_SMALL", "MDEV_SIMGPU_LARGE"), "a unit has one type"),
        (requiring("VGPU", "MDEV_NVIDIA_22", "MDEV_NVIDIA_222"), "a unit has one type"),
        (requiring("VGPU", "NVIDIA_1EB8", "NVIDIA_1EB8_T4_2B", "NVIDIA_1EB8_T4_4Q"), "one type"),
        (requiring("VGPU", "VGPU_HEADS_2", "VGPU_HEADS_4"), "one number of display heads"),
        (requiring("CUSTOM_MIG", "MIG_1G_5GB", "MIG_3G_20GB"), "a group of its own"),
    ]:
        fault = create(api, "never", 400, groups=[GROUP, group]).fault
        assert fault.startswith("groups[1]")
        assert reason in fault


def test_keys_that_could_never_be_met_together_are_refused(api):
    card, large = {"resources:PGPU": "1"}, {"accel:min_memory": "48G"}
    for group, reason in [
        ({"resources:PGPU": "2", "resources:CUSTOM_X": "1"}, "PGPU=2 is several cards"),
        ({**card, "resources:CUSTOM_PCI": "1"}, "give each a group of its own"),
        ({"resources:GPU": "1", "resources:FPGA": "1"}, "GPU and FPGA exclude each other"),
        ({"resources:CUSTOM_NIC": "2", "accel:affinity": "nvlink"}, "has no NVLink; use 'switch'"),
        ({"resources:CUSTOM_MIG": "2", "accel:affinity": "NVLink"}, "CUSTOM_MIG has no NVLink"),
        ({**requiring("GPU", "MIG_3G_20GB"), **large}, "CUSTOM_MIG_3G_20GB has only 20G"),
        ({**requiring("VGPU", "VGPU_FRAMEBUFFER_4096M"), **large}, "4096M has only 4G"),
        ({**card, "accel:model": "A100 40GB,V100-32GB", **large}, "has only 40G"),
    ]:
        fault = create(api, "never", 400, groups=[{"resources:PGPU": "2"}, group]).fault
        assert fault.startswith("groups[1]")
        assert reason in fault

    linked = [
        {f"resources:{name}": "1", "accel:affinity": "nvlink"} for name in ("PGPU", "CUSTOM_PCI")
    ]
    assert "CUSTOM_PCI has no NVLink" in create(api, "a", 400, groups=linked).fault
    many = {"resources:PGPU": "8", "accel:count": "8"}
    assert "may have 64 groups, not 65" in create(api, "a", 400, groups=[many, card]).fault
    listed = {**card, "accel:model": ["H100", "A100"]}
    assert 'one string, such as "H100,A100"' in create(api, "a", 400, groups=[listed]).fault
    api.profile(many)
    api.profile({**card, "accel:model": "A100 40GB,H100", **large})
    api.profile({**requiring("GPU", "MIG_3G_20GB"), "accel:min_memory": "20G"})


def test_a_profile_that_some_device_could_meet_is_accepted(api):
    added = {"key": "trait", "value": "CUSTOM_MDEV_FAST"}
    card = {"deployable_id": api.deployable(GPU)["deployable_id"]}
    api.expect(201, "POST", "/v2/attributes", card | added)

    api.profile(requiring("VGPU", "MDEV_FAST", "MDEV_SIMGPU_SMALL"))
    api.profile(requiring("VGPU", "MDEV_NVIDIA_222", "MDEV_NAME_GRID_T4_1B", "VGPU_HEADS_4"))
    api.profile(requiring("VGPU", "NVIDIA_20F1", "NVIDIA_20F1_A100", "NVIDIA_20F1_A100_1_5C"))
    api.profile(requiring("VGPU", "MDEV_SIMGPU_SMALL"), requiring("VGPU", "MDEV_SIMGPU_LARGE"))
    api.profile({**requiring("VGPU", "MDEV_A"), "trait:CUSTOM_MDEV_B": "forbidden"})
