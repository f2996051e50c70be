"""Drift that is planted in real libvirt's domains."""

import json

from accel import hypervisor
from accel.hypervisor import Instance
from tests.kernel.virt.guests import FAR, addresses, domain_xml
from tests.support.processes import run
from tests.support.vans import function_van


def test_drift_among_domains_is_reported_and_what_is_safe_is_repaired(client, domains, virt, serve):
    web, thief, gone = (domains.define(domain_xml(name)) for name in ("web", "thief", "gone"))
    instance, orphan = Instance(client, web.uuid, virt), Instance(client, gone.uuid, virt)
    instance.attach("web", profile="pair")
    orphan.attach("gone", profile="serial")
    first, (mdev, edu) = addresses(instance), instance.vans()
    web.start()
    assert not hypervisor.audit(client, virt, pause=0).findings

    web.agreeing(virt.detach, "web", mdev)
    for van in (edu, function_van(FAR)):
        by_hand = virt.render([van], {}).replace("ua-accel-", "ua-mine-")
        thief.handle.attachDeviceFlags(by_hand, domains.libvirt.VIR_DOMAIN_AFFECT_CONFIG)
    gone.handle.undefine()
    stolen = thief.definition()

    done = run("accel", "audit", "--repair", "--format", "json", env=serve.env)

    assert done.returncode == 4, done.stderr
    found = json.loads(done.stdout)["findings"]
    assert {(f["kind"], f["van_uuid"], f["repaired"]) for f in found if f["guest"] == "web"} == {
        ("missing_from_guest", mdev.uuid, True)
    }
    assert [(f["kind"], f["repaired"]) for f in found if f["guest"] == "thief"] == [
        ("not_bound_to_guest", False)
    ] * 2
    assert [f["instance_uuid"] for f in found if f["kind"] == "instance_gone"] == [gone.uuid]
    assert len(found) == 4
    assert (web.sees(), thief.definition(), len(orphan.vans())) == (first, stolen, 1)


def test_a_libvirtd_that_does_not_answer_is_unchecked_and_no_drift(client, libvirtd, tmp_path):
    absent = hypervisor.load("libvirt", f"qemu+unix:///system?socket={tmp_path}/absent")

    report = hypervisor.audit(client, absent)

    (reason,) = (each.reason for each in report.unchecked if each.source == "guests")
    assert "that libvirtd runs" in reason
    assert not report.findings
