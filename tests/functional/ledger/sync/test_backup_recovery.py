"""Units that were bound or released after the backup from which the database was restored."""

import json
import shutil
from contextlib import ExitStack

import pytest

from accel.model.messages import Heartbeat, Report
from accel.sim import bitstreams
from tests.support import kubelets, supply
from tests.support.api import ARQS, bind_patch, function, new_uuid, vgpu
from tests.support.commands import invoke
from tests.support.guests import Served
from tests.support.hardware import GPU, OFS, PAC

SMALL, LARGE = vgpu("simgpu-small"), vgpu("simgpu-large")
PLACEMENT = "[placement]\nauth_type = none\nendpoint_override = http://placement.invalid\n"
PLACEMENT += "[nova]\noldest_compute_release = 34\n"


def restore(rig, backup):
    rig.restore(backup)
    rig.advance(10)


def forget(rig, *groups, **fields):
    """Bind, and restore a backup from before that. Returns the binding as it was."""
    profile = rig.api.profile(*groups)
    backup = rig.dump()
    binding = rig.bind(device_profile_name=profile, **fields)
    restore(rig, backup)
    return binding


def reboot(rig):
    rig.stop_agent()
    with rig.hardware["one"].machine() as machine:
        machine.reboot()
    rig.start_agent()


def uuids(binding):
    return [van["uuid"] for van in binding["vans"]]


def adopt(api, binding, status=200, **changes):
    body = {
        "van_uuids": uuids(binding),
        "instance_uuid": binding["instance_uuid"],
        "device_profile_name": binding["device_profile_name"],
        "project_id": "tenant",
    }
    return api.expect(status, "POST", "/v2/adoptions", body | changes)


def problems(api):
    (host,) = api.get("/v2/fleet")["hosts"]
    return [(each["kind"], each["van_uuid"]) for each in host["problems"]]


@pytest.fixture
def accel(rig):
    with ExitStack() as stack:
        url = Served(rig, stack).url
        yield lambda line, status=0: invoke(line, status, env={"ACCEL_URL": url, "COLUMNS": "300"})


def test_forgotten_units_are_made_again_after_a_reboot(rig, api, hardware):
    """Known fault: an older database is restored. Later units are kept, through reboots, until an
    admin adopts or releases them.
    """
    mdev, _ = uuids(forget(rig, LARGE, function("crypto")))

    reboot(rig)
    rig.advance(10)

    assert hardware.mdevs() == {mdev: "simgpu-large"}
    assert bitstreams.function_id("crypto") in {hardware.fpga(e).function for e in (PAC, OFS)}
    assert [van["state"] for van in api.all("vans")] == ["Ready", "Ready"]


def test_a_reboot_before_the_restored_database_has_heard_of_a_unit_loses_nothing(rig, hardware):
    backup = rig.dump()
    (forgotten,) = uuids(rig.bind(SMALL))
    rig.restore(backup)
    with rig.losing(Report, Heartbeat):
        rig.bind(SMALL, expect="BindStarted")
        reboot(rig)

    assert forgotten in hardware.mdevs()


def test_a_forgotten_unit_is_a_problem_and_counts_until_it_is_released(rig, api, hardware, accel):
    (van,) = uuids(forget(rig, LARGE))

    assert problems(api) == [("unowned", van)]
    assert (api.free(GPU), api.deployable(GPU)["foreign"]) == (
        {"simgpu-small": 0, "simgpu-large": 1},
        [],
    )
    for view in ("fleet --problems", "host show one"):
        assert f"accel release --van {van}" in " ".join(accel(view).split())

    accel(f"release --van {van}")

    assert (hardware.mdevs(), problems(api), api.free(GPU)["simgpu-small"]) == ({}, [], 4)


def test_a_forgotten_unit_whose_cleaning_failed_can_be_cleaned(rig, api, hardware):
    backup = rig.dump()
    binding = rig.bind(SMALL)
    with hardware.machine() as machine:
        machine.opened += uuids(binding)
    rig.release(binding)
    restore(rig, backup)
    assert problems(api) == [("withheld", *uuids(binding))]

    with hardware.machine() as machine:
        machine.opened.clear()
    rig.advance(20)

    assert (hardware.mdevs(), api.all("vans")) == ({}, [])


def test_a_unit_that_was_released_after_the_backup_is_not_made_again(rig, api, hardware):
    """Known fault: the backup has a unit that was released since. It is not made again."""
    old, kept = rig.bind(SMALL), rig.bind(SMALL)
    backup = rig.dump()
    rig.release(old)
    rig.release(rig.bind(SMALL))

    restore(rig, backup)

    assert list(hardware.mdevs()) == uuids(kept) == [van["uuid"] for van in api.all("vans")]
    assert api.binding(old)["state"] == "BindFailed"
    assert "released after the backup" in api.binding(old)["fault"]


def test_an_adopted_binding_is_as_it_was_and_the_hardware_untouched(rig, api, hardware, accel):
    old = forget(rig, vgpu("simgpu-small", 2), function("gzip"))
    before = hardware.mdevs(), hardware.fpga(PAC), hardware.fpga(OFS)
    first, second, fpga = uuids(old)
    line = (
        f"van adopt {fpga} {first} {second} --instance {old['instance_uuid']} --project tenant "
        f"--profile {old['device_profile_name']} --binding {old['uuid']}"
    )

    accel(line)
    accel(line)  # As after a lost reply.

    tenant = api.with_headers({"X-Roles": "member,service", "X-Project-Id": "tenant"})
    new = tenant.binding(old)
    assert (new["state"], new["fault"], problems(api)) == ("Bound", None, [])
    same = ("uuid", "slot", "info", "instance_uuid", "resource_class")
    assert [[van[key] for key in same] for van in new["vans"]] == [
        [van[key] for key in same] for van in old["vans"]
    ]
    assert (hardware.mdevs(), hardware.fpga(PAC), hardware.fpga(OFS)) == before
    assert api.all("history", f"van={first}")[-1]["event"] == "van.adopted"

    tenant.release(old)
    rig.settle()
    assert (hardware.mdevs(), api.all("vans")) == ({}, [])


def test_each_unit_is_given_to_a_group_that_it_suits_whatever_their_order(rig, api):
    old = forget(rig, {"resources:FPGA": "1"}, function("gzip"))

    adopt(api, old, van_uuids=uuids(old)[::-1])

    assert [van["uuid"] for van in sorted(api.all("vans"), key=lambda v: v["slot"])] == uuids(old)


@pytest.mark.parametrize(
    ("group", "says"),
    [
        (LARGE, "lacks CUSTOM_MDEV_SIMGPU_LARGE"),
        ({"resources:FPGA": "1"}, "is a VGPU"),
        (vgpu("simgpu-small", 2), "asks for 2"),
        ({**SMALL, "accel:attach_target": "container"}, "rules out"),
    ],
)
def test_a_profile_that_does_not_describe_the_units_is_refused(rig, api, group, says):
    old = forget(rig, SMALL)

    assert says in adopt(api, old, 409, device_profile_name=api.profile(group)).fault
    assert problems(api) == [("unowned", *uuids(old))]


def test_a_region_is_not_adopted_for_another_function(rig, api):
    old = forget(rig, function("gzip"))
    other = api.profile(function("crypto"))

    assert "accel:function_name=crypto" in adopt(api, old, 409, device_profile_name=other).fault


def test_an_adoption_is_not_repeated_with_another_profile(rig, api):
    old = forget(rig, SMALL)
    other = api.profile({"resources:VGPU": "1"})
    adopt(api, old)

    refused = adopt(api, old, 409, device_profile_name=other)

    assert f"with profile {old['device_profile_name']}, not {other}" in refused.fault
    adopt(api, old)


def test_adoption_takes_nothing_from_an_owner_and_keeps_an_instance_whole(rig, api):
    rig.start_agent("two")
    owned, away = rig.bind(SMALL, hostname="one"), rig.bind(SMALL, hostname="two")
    old = forget(rig, SMALL, hostname="one")

    assert owned["instance_uuid"] in adopt(api, old, 409, van_uuids=uuids(owned)).fault
    assert "project" in adopt(api, old, 409, instance_uuid=owned["instance_uuid"]).fault
    elsewhere = {"instance_uuid": away["instance_uuid"], "project_id": away["project_id"]}
    assert "on two" in adopt(api, old, 409, **elsewhere).fault
    assert "exists" in adopt(api, old, 409, binding_uuid=owned["uuid"]).fault
    assert "twice" in adopt(api, old, 400, van_uuids=uuids(old) * 2).fault
    assert "project_id" in adopt(api, old, 400, project_id=None).fault
    adopt(api, old, 404, van_uuids=[new_uuid()])

    beside = {"instance_uuid": owned["instance_uuid"], "project_id": owned["project_id"]}
    assert [van["slot"] for van in adopt(api, old, **beside).json["vans"]] == [1]


def test_a_unit_in_the_place_of_one_that_the_backup_still_has_can_be_adopted(rig, api, hardware):
    first, profile = rig.bind(function("gzip"), on=OFS), api.profile(function("gzip"))
    backup = rig.dump()
    rig.release(first)
    second = rig.bind(device_profile_name=profile, on=OFS)
    card = hardware.fpga(OFS)
    assert first["vans"][0]["position"] == second["vans"][0]["position"]

    restore(rig, backup)
    adopt(api, second)
    rig.advance(10)

    assert [van["instance_uuid"] for van in api.all("vans")] == [second["instance_uuid"]]
    assert hardware.fpga(OFS) == card


def test_a_server_gets_its_request_back_and_placement_counts_its_unit_once(open_rig, monkeypatch):
    placement = supply.Placement(monkeypatch, ["one"])
    with open_rig(PLACEMENT) as rig:
        api, nova = rig.api, supply.Nova(rig, placement)
        nova.boot(SMALL)
        backup, provider = rig.dump(), api.deployable(GPU)["rp_uuid"]
        server = nova.boot(SMALL)
        (old,) = api.all("accelerator_requests", f"instance={server}")
        restore(rig, backup)
        nova.conduct(5)
        assert placement.free(provider, "VGPU") < 2
        lost = {**old, "vans": [{"uuid": old["attach_handle_uuid"]}]}
        assert "no allocation" in (
            adopt(api, lost, 409, instance_uuid=new_uuid(), scheduler="nova").fault
        )

        adopt(api, lost)
        nova.conduct(5)

        (new,) = api.all("accelerator_requests", f"instance={server}&bind_state=resolved")
        differing = {key for key in old if old[key] != new[key]}
        assert differing <= {"uuid", "links", "project_id", "created_at", "updated_at"}
        assert placement.free(provider, "VGPU") == 2
        assert api.get("/v2/audit")["findings"] == []
        nova.delete(server)
        assert (placement.free(provider, "VGPU"), len(api.all("vans"))) == (3, 1)


def test_a_server_that_moved_after_the_backup_keeps_only_its_new_request(rig, api):
    server, profile = new_uuid(), api.profile(SMALL)

    def bind():
        made = api.expect(201, "POST", ARQS, {"device_profile_name": profile}).json["arqs"]
        api.expect(202, "PATCH", ARQS, {made[0]["uuid"]: bind_patch(api.deployable(GPU), server)})
        rig.settle()
        return api.all("vans", f"instance={server}")

    bind()
    backup = rig.dump()
    api.expect(204, "DELETE", f"{ARQS}?instance={server}")
    (van,) = bind()
    restore(rig, backup)

    lost = {"vans": [van], "instance_uuid": server, "device_profile_name": profile}
    adopt(api, lost, scheduler="nova", project_id=van["project_id"])

    (arq,) = api.all("accelerator_requests", f"instance={server}")
    assert (arq["state"], arq["attach_handle_uuid"]) == ("Bound", van["uuid"])


def test_a_claims_unit_is_adopted_by_accel_kubes_record_and_freed_with_the_claim(rig, api):
    with ExitStack() as stack:
        site = kubelets.Site(rig, stack)
        plugin, backup = kubelets.Plugin(site, "one"), rig.dump()
        claim = plugin.allocate("job", plugin.want(supply.SMALL)[0])
        prepared = plugin.prepare(claim)
        restore(rig, backup)
        plugin.step()
        (lease,) = (json.loads(file.read_text()) for file in plugin.checkpoint_dir.iterdir())

        site.client.adopt(
            [lease["van"]["uuid"]],
            lease["instance"],
            lease["profile"],
            project_id="admin-project",
            scheduler="kubernetes",
            binding_uuid=lease["binding"],
        )
        plugin.step()

        assert plugin.prepare(claim) == prepared
        (van,) = api.all("vans")
        assert (van["uuid"], van["attachment"]["guest"]) == (lease["van"]["uuid"], "job")
        plugin.unprepare(claim)
        assert (api.all("vans"), rig.hardware["one"].mdevs()) == ([], {})


def test_an_audit_names_the_guest_that_has_a_forgotten_unit(site):
    rig = site.rig
    backup, instance = rig.dump(), site.define("web")
    (van,) = site.client.bind(instance.uuid, "one", hostname="one").vans
    site.accel("attach web")
    restore(rig, backup)

    found = " ".join(site.accel("audit --host one", 4).split())

    assert f"accel van adopt {van.uuid} --instance {instance.uuid}" in found
    site.client.adopt([van.uuid], instance.uuid, "one", project_id="tenant")
    site.accel("audit --host one --repair")
    assert site.client.van(van.uuid).attachment.guest == "web"


def test_a_bind_that_ended_after_the_backup_survives_its_hosts_long_silence(rig, api, hardware):
    old = api.try_bind(vgpu("simgpu-small", 2)).json
    backup = rig.dump()
    rig.advance(600, step=100)
    old = api.binding(old)
    rig.stop_agent()
    rig.restore(backup)
    rig.advance(600, step=20)
    assert api.binding(old)["state"] == "BindFailed"

    rig.start_agent()
    rig.advance(10)

    assert sorted(hardware.mdevs()) == sorted(uuids(old))
    api.release(old)
    adopt(api, old, binding_uuid=old["uuid"])
    assert api.binding(old)["state"] == "Bound"


def test_a_forgotten_host_without_its_journal_has_its_released_mdevs_removed(rig, api, hardware):
    binding = rig.bind(SMALL)
    rig.stop_agent()
    rig.advance(120, step=20)
    rig.release(binding)
    api.expect(204, "DELETE", "/v2/hosts/one")
    shutil.rmtree(rig.directory / "agents/one/journal")

    rig.start_agent()
    rig.advance(10)

    assert (hardware.mdevs(), api.all("vans"), api.free(GPU)["simgpu-small"]) == ({}, [], 4)


def test_a_unit_is_shown_though_its_card_is_missing_and_unknown_to_the_backup(open_rig):
    with open_rig(hosts=()) as rig:
        api, backup = rig.api, rig.dump()
        rig.start_agent("one")
        (van,) = uuids(rig.bind(LARGE))
        with rig.hardware["one"].machine() as machine:
            machine.gpus[0].present = False
        rig.advance(70, step=10)
        restore(rig, backup)
        rig.advance(70, step=10)

        def missing():
            return [each for each in api.get("/v2/devices")["devices"] if each["missing"]]

        assert ("unowned", van) in problems(api)
        api.expect(204, "DELETE", f"/v2/vans/{van}")
        api.expect(204, "DELETE", f"/v2/devices/{missing()[0]['uuid']}")
        rig.advance(70, step=10)
        assert (missing(), problems(api)) == ([], [])
