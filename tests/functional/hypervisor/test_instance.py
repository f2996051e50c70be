"""An instance's life through accel.hypervisor, on a hypervisor that the core has never heard of."""

import re
import subprocess
import sys
import threading

import pytest

from accel.client import ApiError, BindError
from accel.hypervisor import HypervisorError, Instance, UnknownGuest, load
from accel.model.messages import Apply
from tests.support.api import new_uuid, vgpu
from tests.support.processes import ROOT


def ledger(site, instance):
    return [(v.uuid, v.attachment, v.guest_addresses) for v in site.client.vans(instance.uuid)]


def test_a_whole_life_with_every_call_repeated(site):
    instance = site.define("vm")
    assert instance.bind("two").uuid == instance.bind("two").uuid
    first, second = instance.vans()
    assert (first.type, first.info) == ("CONNECTOR", {"index": "0x21010000"})

    for _ in range(2):
        instance.attach("vm")
        assert site.plugged("vm") == {"C3": first.uuid, "C4": second.uuid}
    assert [van.attachment.address for van in instance.vans()] == ["C3", "C4"]
    for _ in range(2):
        instance.detach()
        assert site.plugged("vm") == {}
    assert [(van.uuid, van.attachment) for van in instance.vans()] == [
        (first.uuid, None),
        (second.uuid, None),
    ]
    instance.attach("vm")
    for _ in range(2):
        instance.delete()
    assert (site.plugged("vm"), site.client.vans()) == ({}, [])
    events = [each["event"] for each in site.api.all("history", f"van={first.uuid}")]
    assert events[2:-2] == ["van.attached", "van.detached"] * 2


def test_addresses_outlast_detaching_rebuilding_and_rebinding(site):
    instance = site.define("vm")
    single = instance.bind("one")
    instance.bind("two")
    instance.attach("vm")
    before = site.plugged("vm")

    instance.detach(vans=[before["C3"]])
    assert site.plugged("vm") == {"C4": before["C4"], "C5": before["C5"]}

    # Left to itself, this partition would fill its slots from the other end.
    site.undefine("vm")
    site.define("rebuilt", instance.uuid, slots=["C6", "C5", "C4", "C3"])
    instance.attach("rebuilt")
    assert site.plugged("rebuilt") == before
    assert instance.render().startswith("C3/0x21010000,C4/")

    instance.detach(vans=[before["C3"]])
    instance.release(single.uuid)
    instance.release(single.uuid)
    (other,) = instance.bind("one").vans
    instance.attach("rebuilt")
    assert site.plugged("rebuilt") == {**before, "C3": other.uuid}


def test_an_address_that_is_gone_is_refused_until_it_is_given_up(site):
    instance = site.define("vm")
    instance.attach("vm", profile="one")
    site.define("vm", instance.uuid, slots=["C9"])
    with pytest.raises(HypervisorError, match="no free slot C3"):
        instance.attach("vm")
    instance.attach("vm", readdress=True)
    assert instance.vans()[0].guest_addresses == {"slotted": "C9"}


def test_an_attach_that_fails_half_way_is_undone(site):
    instance = site.define("vm", slots=["C3"])
    with pytest.raises(HypervisorError, match="no free slot"):
        instance.attach("vm", profile="two")
    assert (site.plugged("vm"), site.client.bindings()) == ({}, [])

    instance.bind("two")
    before = ledger(site, instance)
    with pytest.raises(HypervisorError, match="no free slot"):
        instance.attach("vm")
    assert (site.plugged("vm"), ledger(site, instance)) == ({}, before)


@pytest.mark.parametrize("failing", range(4))
def test_an_outage_in_an_attach_leaves_no_device_unrecorded(site, failing):
    instance, writes = site.define("vm"), []
    instance.bind("two")

    def outage(request):
        writes.extend([request] * (request.method != "GET"))
        return (500, {}) if len(writes) > failing else None

    site.intercept = outage
    with pytest.raises(ApiError):
        instance.attach("vm")
    site.intercept = lambda request: None
    assert site.plugged("vm") == {}
    instance.attach("vm")
    assert site.plugged("vm") == {van.attachment.address: van.uuid for van in instance.vans()}


def test_a_guest_that_does_not_close_a_device_keeps_everything(site):
    instance = site.define("vm")
    instance.attach("vm", profile="two")
    before = site.plugged("vm"), ledger(site, instance)
    with site.partition("vm") as partition:
        partition["busy"] = [partition["io"]["C4"][0]]

    with pytest.raises(HypervisorError, match="does not close the device"):
        instance.delete()
    assert (site.plugged("vm"), ledger(site, instance)) == before


def test_an_attached_van_is_not_released_or_given_to_another_guest(site):
    instance = site.define("vm")
    instance.attach("vm", profile="one")
    site.define("other")
    with pytest.raises(ApiError, match="attached to slotted guest 'vm' on one; detach it first"):
        instance.release()
    for call in (instance.attach, instance.detach):
        with pytest.raises(HypervisorError, match="attached to 'vm'"):
            call("other")

    site.undefine("vm")
    instance.delete()
    assert site.client.vans() == []


def test_the_loser_of_a_race_to_attach_leaves_the_winners_record(site, monkeypatch):
    instance = site.define("winner")
    site.define("loser")
    instance.bind("one")
    unattached = site.client.vans(instance.uuid)
    instance.attach("winner")

    with monkeypatch.context() as patch:
        patch.setattr(site.client, "vans", lambda uuid: unattached)
        with pytest.raises(ApiError, match="attached to slotted guest 'winner'"):
            instance.attach("loser")
    assert (instance.vans()[0].attachment.guest, site.plugged("loser")) == ("winner", {})


def test_a_guest_that_is_renamed_or_elsewhere_still_has_its_devices(site):
    instance = site.define("vm")
    instance.attach("vm", profile="one")
    site.rename("vm", "renamed")
    site.define("vm")
    with pytest.raises(HypervisorError, match=r"attached through slotted at .*one\.json"):
        Instance(site.client, instance.uuid, site.machines["two"], hostname="one").delete()
    with pytest.raises(HypervisorError, match="attached to 'renamed'"):
        instance.attach("vm")

    instance.bind(site.api.profile(vgpu("simgpu-small")))  # No partition can have it.
    instance.delete("renamed")
    assert (site.plugged("renamed"), site.client.vans()) == ({}, [])


def test_an_undo_spares_what_another_caller_bound_meanwhile(site, monkeypatch):
    instance, other = site.define("vm"), new_uuid()

    def fail(*_arguments):
        instance.bind("two", uuid=other)
        raise HypervisorError("No.")

    monkeypatch.setattr(site.machines["one"], "attach", fail)
    with pytest.raises(HypervisorError):
        instance.attach("vm", profile="one")
    assert [each.uuid for each in site.client.bindings()] == [other]

    instance.release(other)
    with pytest.raises(ApiError, match="use a new uuid"):
        instance.bind("two", uuid=other)


@pytest.mark.parametrize(("ending", "address"), [("confirm", "C9"), ("revert", "C3")])
def test_a_new_address_at_the_destination_counts_once_it_is_confirmed(site, ending, address):
    source = site.define("vm")
    source.attach("vm", profile="one")
    source.detach()
    target = site.define("vm", source.uuid, host="two", slots=["C9"])
    target.move()
    target.attach("vm", readdress=True)
    getattr(target, f"{ending}_move")()
    assert [van.guest_addresses for van in site.client.vans()] == [{"slotted": address}]


def test_mistakes_change_nothing(site):
    instance = site.define("vm")
    with pytest.raises(UnknownGuest, match="no partition 'typo'"):
        instance.attach("typo", profile="one")
    with pytest.raises(HypervisorError, match="bind a profile first"):
        instance.attach("vm")
    with pytest.raises(HypervisorError, match="cannot take MDEV"):
        instance.attach("vm", profile=site.api.profile(vgpu("simgpu-small")))
    with pytest.raises(HypervisorError, match="by a UUID"):
        Instance(site.client, "vm", site.machines["one"])
    with pytest.raises(HypervisorError, match="no setting 'x'"):
        load("slotted", x="y")
    assert site.client.vans() == []

    site.client.bind(instance.uuid, "one", hostname="two")
    before = ledger(site, instance)
    for call in (lambda: instance.attach("vm"), lambda: instance.attach("vm", profile="one")):
        with pytest.raises(HypervisorError, match=r"is on two, .* on one; .*move"):
            call()
    assert (site.plugged("vm"), ledger(site, instance)) == ({}, before)


def test_a_bind_that_fails_or_takes_too_long_leaves_nothing(site):
    instance, profile = site.define("vm"), site.api.profile(vgpu("simgpu-small"))
    with site.rig.hardware["one"].fault("*/create", "fail"), pytest.raises(BindError):
        instance.bind(profile)
    site.rig.lose = lambda message: True
    with pytest.raises(HypervisorError, match="not bound within 0 s"):
        instance.bind("one", wait=0)
    assert site.client.bindings() == []


def test_an_instance_whose_only_bind_failed_is_told_why_it_has_nothing(site):
    instance, profile = site.define("vm"), site.api.profile(vgpu("simgpu-small"))
    with site.rig.hardware["one"].fault("*/create", "fail"), pytest.raises(BindError):
        site.client.bind(instance.uuid, profile, hostname="one")
    with pytest.raises(HypervisorError, match=r"failed: .*Input/output error"):
        instance.attach("vm")

    site.client.bind(instance.uuid, "one", hostname="one")
    instance.attach("vm")
    assert len(site.plugged("vm")) == 1


def test_the_caller_goes_on_while_a_bind_is_in_progress(site):
    instance, go = site.define("vm"), threading.Event()
    site.intercept = lambda request: go.wait(120) and None
    binding = instance.bind_later("one")
    assert not binding.done()
    go.set()
    assert binding.result().state == "Bound"
    assert isinstance(instance.bind_later("unknown").exception(), ApiError)


@pytest.mark.parametrize("ending", ["confirm", "revert"])
def test_a_cold_move(site, ending):
    source = site.define("vm", slots=["C5", "C3", "C4"])
    source.bind("one")
    source.attach("vm", profile="two")
    old = site.plugged("vm")
    target = site.define("vm", source.uuid, host="two")

    assert [b.uuid for b in source.move("two")] == [b.uuid for b in target.move()]
    with pytest.raises(ApiError, match="detach it first"):
        target.confirm_move()
    source.detach()
    target.attach("vm")
    new = {van.attachment.address: van.uuid for van in target.vans()}
    assert site.plugged("vm", "two") == new
    assert list(new) == list(old) == ["C5", "C3", "C4"]

    for _ in range(2):
        getattr(target, f"{ending}_move")()
    if ending == "revert":
        source.attach("vm")
        assert (site.plugged("vm"), site.plugged("vm", "two")) == (old, {})
    else:
        assert target.move() == []
    kept = new if ending == "confirm" else old
    assert {van.uuid for van in site.client.vans()} == set(kept.values())


def test_a_resize_on_one_host_keeps_the_addresses(site):
    instance = site.define("vm")
    instance.attach("vm", profile="one")
    (bigger,) = instance.move(profiles={"one": "two"})
    with pytest.raises(HypervisorError, match="being replaced"):
        instance.attach("vm")

    instance.detach()
    instance.attach("vm")
    instance.confirm_move()
    assert site.plugged("vm") == {"C3": bigger.vans[0].uuid, "C4": bigger.vans[1].uuid}
    assert len(site.client.vans()) == 2


def test_a_move_that_does_not_wholly_fit_is_undone(site):
    for _ in range(2):
        site.client.bind(new_uuid(), "two", hostname="two")
    instance = site.define("vm")
    before = [instance.bind("one"), instance.bind("two")]
    with pytest.raises(BindError, match="fits nowhere"):
        instance.move("two")
    assert site.client.bindings(instance.uuid) == before


def test_a_binding_that_has_lost_a_unit_is_not_attached_but_a_move_makes_it_whole(site):
    source = site.define("vm")
    site.client.force_release(van=source.bind("two").vans[0].uuid)
    with pytest.raises(HypervisorError, match="only 1 of its 2 units"):
        source.attach("vm")

    target = site.define("vm", source.uuid, host="two")
    target.move()
    target.attach("vm")
    target.confirm_move()

    assert len(site.plugged("vm", "two")) == len(site.client.vans()) == 2


def test_the_commands(site):
    instance = site.define("vm")
    assert "no partition 'typo'" in site.accel("attach typo --profile two", 1)
    first, second = site.accel("attach vm --profile two --format json")
    assert "C4" in site.accel("attach vm")
    assert site.accel(f"render --instance {instance.uuid}") == "C3/0x21010000,C4/0x21010001\n"

    site.accel(f"detach vm --van {first['uuid']}")
    assert site.plugged("vm") == {"C4": second["uuid"]}
    site.undefine("vm")
    assert "no partition" in site.accel("detach vm", 1)
    assert "not KEY=VALUE" in site.accel("detach vm --set x", 2)
    site.accel(f"detach --instance {instance.uuid} --release")
    assert site.client.vans() == []


def test_the_manuals_example(site, monkeypatch, capsys):
    (example,) = re.findall(
        r"```python\n(.*?)```", (ROOT / "docs/reference/hypervisors.md").read_text(), re.S
    )
    site.define("web")
    monkeypatch.setenv("ACCEL_URL", site.url)
    monkeypatch.setattr(sys, "argv", ["", "slotted", site.machines["one"].connection, "web", "two"])

    exec(example, {})

    assert re.findall(r"is at (\w+)", capsys.readouterr().out) == ["C3", "C4"]
    assert (site.plugged("web"), site.client.vans()) == ({}, [])


def test_the_common_code_loads_no_framework_and_knows_no_platform():
    show = "import sys, accel.hypervisor; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", show], text=True).split()
    heavy = r"(sqlalchemy|alembic|oslo_|pecan|webob|cheroot|tornado|kombu|libvirt|qemu)"
    assert [name for name in loaded if re.match(heavy, name)] == []
    common = [name for name in loaded if name.startswith(("accel.hypervisor.", "accel.model."))]
    assert len(common) >= 4
    for name in common:
        text = (ROOT / f"{name.replace('.', '/')}.py").read_text()
        assert not re.search(r"(?i)linux|\bpci|libvirt|mdev|vfio|sysfs", text), name


@pytest.mark.parametrize("uuid", [None, new_uuid()], ids=["derived", "given"])
def test_a_bind_that_gives_up_spares_the_binding_that_another_caller_began(site, uuid):
    instance = site.define("vm")
    with site.rig.losing(Apply):
        begun = site.client.bind(instance.uuid, "one", uuid=uuid, hostname="one", wait=0)
        with pytest.raises(HypervisorError, match="not bound within 0 s"):
            instance.bind("one", uuid=uuid, wait=0)
    site.rig.advance(20)
    assert [(each.uuid, each.state) for each in site.client.bindings()] == [(begun.uuid, "Bound")]


def test_an_attach_reads_the_bindings_only_before_and_after_its_bind(site):
    instance, asked = site.define("vm"), []
    site.intercept = lambda request: asked.append((request.method, request.path))
    instance.attach("vm", profile="two")
    assert asked.count(("GET", "/v2/bindings")) == 2
    asked.clear()
    instance.attach("vm")
    assert asked.count(("GET", "/v2/bindings")) == 1


def test_a_uuid_is_the_same_in_capitals_and_a_guest_may_have_none(site):
    instance = site.define("vm")
    binding = instance.bind_later("one", uuid=new_uuid().upper(), wait=60).result()
    instance.attach("vm")
    instance.detach(vans=[binding.vans[0].uuid.upper()])
    instance.release(binding.uuid.upper())
    assert (site.plugged("vm"), site.client.bindings()) == ({}, [])
    with pytest.raises(HypervisorError, match="by a UUID, not by None"):
        Instance(site.client, None, site.machines["one"])


def test_a_bind_costs_the_same_however_many_were_released_before(site):
    instance, asked, uuids, costs = site.define("vm"), [], set(), []
    site.intercept = lambda request: asked.append(request.method)
    for _ in range(5):
        asked.clear()
        uuids.add(instance.bind("two").uuid)
        costs.append(asked.count("POST"))
        instance.release()
    assert (len(uuids), costs) == (5, [1, 2, 2, 2, 2])
