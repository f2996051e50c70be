"""Each kind of drift, planted. Those in a real Placement are in tests/openstack."""

import threading
from contextlib import closing
from dataclasses import asdict
from pathlib import Path

import pytest

from accel import hypervisor
from accel.api import audit_sources
from accel.api.controllers import audit as audit_route
from accel.ledger.reporting import audit_snapshot
from tests.support.api import ARQS, bind_patch, new_uuid, vgpu
from tests.support.guests import open_site
from tests.support.hardware import GPU
from tests.support.remedies import run
from tests.support.stand_in import StandIn


def audit(site, **options):
    return hypervisor.audit(site.client, site.machines["one"], pause=0, **options)


def found(site, **options):
    return sorted((f.kind, f.guest, f.repaired) for f in audit(site, **options).findings)


def mend(site, kind, containing, **blanks):
    """Run a command of the first finding of this kind, and check that this ends the finding."""
    finding = next(each for each in audit(site).findings if each.kind == kind)
    run(site, asdict(finding), containing, **blanks)
    assert finding not in audit(site).findings


def test_a_sound_site_has_no_drift_and_says_what_it_could_not_see(site):
    site.define("running").attach("running", profile="two")
    site.define("stopped", running=False).bind("one")
    site.client.bind(new_uuid(), "one", hostname="one")  # Its guest is yet to be defined.
    site.define("far", host="two").attach("far", profile="one")

    report = site.accel("audit --format json")

    assert (report["hosts"], report["findings"]) == (["one", "two"], [])
    assert [each["source"] for each in report["unchecked"]] == ["placement", "guests"]
    assert [each.source for each in audit(site, only="one").unchecked] == ["placement"]
    assert [each["cause"] for each in report["unchecked"]] == ["not_configured", "not_on_host"]
    assert site.accel("audit").splitlines() == [
        "compared: hardware: 5 units on 2 of 2 hosts",
        "compared: guests: 2 guests on 1 of 2 hosts",
        "unchecked: placement: accel is not configured to use Placement",
        "unchecked: guests: only `accel audit` on a host sees its guests",
        "Hosts audited: 2. Drift: none.",
    ]


def test_a_look_audits_each_host_once(site, monkeypatch):
    audited, books = [], audit_snapshot.read_snapshot

    def noting(tx, hosts, **options):
        audited.extend(host.name for host in hosts)
        return books(tx, hosts, **options)

    monkeypatch.setattr(audit_snapshot, "read_snapshot", noting)
    for only, hosts in ((None, ["one", "two"]), ("one", ["one"]), ("two", ["two"])):
        audited.clear()
        assert audit(site, only=only).hosts == audited == hosts


def test_a_running_guest_without_its_device_is_drift_and_the_device_stays_held(site):
    """Known fault: a guest runs without its device. The audit reports it, and the unit
    stays held.
    """
    site.define("lost").attach("lost", profile="two")
    site.define("never").bind("one")
    before = site.plugged("lost")
    with site.partition("lost") as partition:
        del partition["io"]["C3"]

    assert "is bound, but guest 'lost' lacks it" in site.accel("audit", 4)
    said = site.accel("audit --repair", 4).splitlines()

    assert [line.split(":")[0] for line in said if "lacks" in line] == ["repaired", "left"]
    assert (site.plugged("lost"), site.plugged("never")) == (before, {})
    assert site.api.free("one_drawer") == {"adapter": 3}
    mend(site, "missing_from_guest", "accel attach")


def test_a_device_that_is_not_bound_to_its_guest_is_reported_and_left(site):
    site.define("owner").attach("owner", profile="one")
    evicted = site.define("evicted")
    evicted.attach("evicted", profile="one")
    site.client.force_release(instance_uuid=evicted.uuid)
    for name, index in {"thief": "0x21010000", "squatter": "0x21010005", "apart": "0x9"}.items():
        site.define(name)
        with site.partition(name) as partition:
            partition["io"]["C3"] = index, "gpu0"

    assert found(site, repair=True) == [
        ("not_bound_to_guest", name, False) for name in ("evicted", "squatter", "thief")
    ]
    assert all(site.plugged(name) for name in ("evicted", "squatter", "thief"))


def test_what_other_software_gave_its_own_guest_is_no_drift(site):
    mdev = new_uuid()
    site.rig.hardware["one"].create_mdev("simgpu-small", mdev)
    site.rig.advance(60, step=30)
    instance = site.define("vm")
    with site.partition("vm") as partition:
        partition["io"]["C6"] = mdev, None
    assert found(site) == []

    instance.attach("vm", profile="one")
    assert found(site) == [("not_bound_to_guest", "vm", False)]


def test_a_device_that_was_added_by_hand_is_recorded(site):
    instance = site.define("vm")
    (van,) = instance.bind("one").vans
    with site.partition("vm") as partition:
        partition["io"]["C5"] = van.info["index"], None

    assert found(site, repair=True) == [("attachment_unrecorded", "vm", True)]
    assert instance.vans()[0].attachment.address == "C5"
    site.accel("audit")


def test_a_binding_whose_instance_is_gone_is_reported_and_kept(site):
    attached, stopped, never = map(site.define, "abc")
    attached.attach("a", profile="one")
    stopped.attach("b", profile="one")
    stopped.detach()
    never.bind("one")
    for name in "abc":
        site.undefine(name)
    assert {f.instance_uuid for f in audit(site).findings} == {attached.uuid, stopped.uuid}

    site.rig.advance(260, step=20)
    assert found(site, repair=True) == [("instance_gone", None, False)] * 3
    assert len(site.client.bindings()) == 3
    assert f"accel detach --release --instance {never.uuid}" in site.accel("audit", 4)
    for _ in "abc":
        mend(site, "instance_gone", "detach")
    assert site.client.bindings() == []


def test_the_commands_of_findings_repair_and_adopt(site):
    backup = site.rig.dump()
    instance = site.define("vm")
    instance.attach("vm", profile="one")
    site.rig.restore(backup)
    site.rig.advance(10)

    mend(site, "not_bound_to_guest", f"--instance {instance.uuid}", PROFILE="one", PROJECT="p")
    mend(site, "attachment_unrecorded", "--repair")
    assert found(site) == []


def test_a_guest_is_known_by_its_uuid_and_not_by_its_name(site):
    renamed = site.define("old")
    renamed.attach("old", profile="one")
    site.rename("old", "new")
    site.define("web").attach("web", profile="one")
    site.define("web")

    assert found(site, repair=True) == [("instance_gone", None, False)]
    assert site.plugged("web") == {}


def test_the_source_of_a_move_is_not_gone(site):
    instance = site.define("vm")
    instance.attach("vm", profile="one")
    instance.move("two")
    instance.detach()
    assert found(site) == []
    site.undefine("vm")
    assert found(site) == []


def test_a_repair_does_not_undo_a_detach_that_is_in_progress(site, monkeypatch):
    instance, plugin = site.define("vm"), site.machines["one"]
    instance.attach("vm", profile="two")

    def slowly(guest, van, detach=plugin.detach):
        audit(site, repair=True)
        detach(guest, van)

    monkeypatch.setattr(plugin, "detach", slowly)
    instance.delete()
    assert (site.plugged("vm"), site.client.vans()) == ({}, [])


def test_drift_in_the_hardware(site):
    rig, hardware = site.rig, site.rig.hardware["one"]
    lost, opened, dirty = (rig.bind(vgpu("simgpu-small"), hostname="one") for _ in range(3))
    uuid = {
        name: b["vans"][0]["uuid"] for name, b in zip("lod", (lost, opened, dirty), strict=True)
    }
    hardware.remove_mdev(uuid["l"])
    with (
        hardware.held(uuid["o"]),
        hardware.fault("*/create", "fail"),
        hardware.fault(f"*{uuid['d']}/remove", "fail"),
    ):
        rig.release(opened)
        rig.release(dirty)
        kinds = {each["van_uuid"]: each["kind"] for each in site.api.get("/v2/audit")["findings"]}
    assert kinds == {uuid["l"]: "lost", uuid["o"]: "still_open", uuid["d"]: "quarantined"}

    rig.advance(20, step=5)
    assert found(site) == []


def test_a_change_in_progress_is_not_drift(site):
    instance = site.define("vm")
    (van,) = instance.bind("one").vans
    looks = []

    def finish_attaching(request):
        if request.method == "POST" and not looks:
            looks.append(request)
            with site.partition("vm") as partition:
                partition["running"] = False

    site.intercept = finish_attaching
    assert (found(site), len(looks)) == ([], 1)
    assert site.client.van(van.uuid).attachment is None


NOVA_34 = "oldest_compute_release = 34\n"


def test_sources_that_do_not_answer_are_unchecked_and_nova_knows_its_own(open_rig):
    instance, down = new_uuid(), []

    def answer(request):
        if down or not request.path.startswith("/servers/"):
            return 503, {}
        return 404, {"itemNotFound": {"message": f"Instance {instance} could not be found."}}

    with (
        closing(StandIn(answer)) as others,
        open_site(open_rig, others.section("placement") + others.section("nova") + NOVA_34) as site,
    ):
        (arq,) = site.api.arqs(vgpu("simgpu-small"))
        patch = {arq: bind_patch(site.api.deployable(f"one_{GPU}"), instance)}
        site.api.expect(202, "PATCH", ARQS, patch)
        (finding,) = audit(site).findings
        assert (finding.kind, finding.instance_uuid) == ("instance_gone", instance)
        assert finding.source == "nova"

        down.append(True)
        Path(site.machines["one"].connection).unlink()
        site.rig.stop_agent("two")
        site.rig.advance(200, step=20)
        report = site.accel("audit --format json")
        assert "Drift: none, but not everything could be compared." in site.accel("audit")
        run(site, asdict(finding), "release")
        assert site.client.vans() == []

    assert report["findings"] == []
    assert [each["cause"] for each in report["unchecked"]].count("failed") == 3
    assert {each["source"]: each["hosts"] for each in report["compared"]} == {"hardware": ["one"]}
    unchecked = {each["source"]: each["reason"] for each in report["unchecked"]}
    assert unchecked.keys() == {"hardware", "placement", "nova", "guests"}
    assert "two is silent" in unchecked["hardware"]
    assert "does not answer" in unchecked["guests"]


@pytest.mark.parametrize(("timeout", "host_seconds"), [(1, 60), (60, 1)])
def test_a_hung_placement_is_waited_for_once(open_rig, monkeypatch, timeout, host_seconds):
    monkeypatch.setattr(audit_sources, "HOST_SECONDS", host_seconds)
    monkeypatch.setattr(audit_route, "PAGE_SECONDS", -1)
    ended = threading.Event()

    def answer(request):
        if request.path.startswith("/resource_providers"):
            ended.wait(120)
        return 404, {}

    with closing(StandIn(answer)) as hung:
        config = f"{hung.section('placement')}timeout = {timeout}\n{hung.section('nova')}{NOVA_34}"
        with open_site(open_rig, config) as site:
            try:
                report = site.client.audit()
            finally:
                ended.set()

    assert report.hosts == ["one", "two"]
    assert sum(each.path == "/v2/audit" for each in site.requests) == 2
    assert sum(each.path == "/resource_providers" for each in hung.requests) == 1
    causes = [(each.source, each.cause) for each in report.unchecked]
    assert causes == [("placement", "timed_out"), ("guests", "not_on_host")]
    compared = {each.source: each.hosts for each in report.compared}
    assert compared == {"hardware": report.hosts, "nova": report.hosts}


def test_hosts_come_a_page_at_a_time(site):
    first = site.api.get("/v2/audit?limit=1")
    second = site.api.get(first["next"].removeprefix("http://localhost"))
    assert (first["hosts"], second["hosts"], "next" in second) == (["one"], ["two"], False)
