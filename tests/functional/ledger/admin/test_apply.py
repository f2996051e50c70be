"""POST /v2/apply: what a changed profile does to binds, Nova's protection, policy and races."""

import re
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest

from accel.db import tables
from accel.ledger.inventory import profiles
from tests.support import fleet, queue
from tests.support.api import ARQS, Api, bind_patch, new_uuid, vgpu
from tests.support.commands import invoke
from tests.support.guests import Served
from tests.support.interleaving import before_statement
from tests.support.supply import LARGE, SMALL, WITH_PLACEMENT, Node, Nova, Placement

GPU, DAY = "0000:10:00.0", 24 * 3600
OLD, NEW = [vgpu(SMALL), vgpu(SMALL)], [vgpu(LARGE)]


@pytest.fixture
def rig(open_rig):
    with open_rig(queue.CONFIG, ()) as rig:
        for host in ("one", "two"):
            queue.add_host(rig, host, 1)
        yield rig


def apply(api, status=200, **body):
    return api.expect(status, "POST", "/v2/apply", body)


def set_profile(api, groups, status=200, **flags):
    return apply(api, status, profiles=[{"name": "p", "groups": groups}], **flags)


def set_profile_in_thread(api, groups):
    """Pecan keeps a request's state in its thread, so one cannot be sent from within another."""
    with ThreadPoolExecutor(1) as pool:
        pool.submit(set_profile, api, groups).result()


def offers(binding):
    return [van["offer"] for van in binding["vans"]]


def test_a_binding_keeps_its_groups_when_it_is_repeated_or_moved(rig, api):
    set_profile(api, OLD)
    (before,) = api.all("device_profiles")
    old = rig.bind(device_profile_name="p", hostname="one")
    set_profile(api, [vgpu(SMALL)])
    set_profile(api, NEW)
    (after,) = api.all("device_profiles")
    assert after == {**before, "groups": NEW, "updated_at": after["updated_at"]}
    assert api.binding(old) == old
    on_map = str(api.expect(200, "GET", "/v2/fleet").json)
    assert set(re.findall("device_profile_name': '([^']+)", on_map)) == {"p"}

    same = {"device_profile_name": "p", "instance_uuid": old["instance_uuid"]}
    assert api.try_bind(uuid=old["uuid"], **same).json == old
    moved = rig.bind(replaces=old["uuid"], hostname="two", **same)
    assert offers(moved) == [SMALL, SMALL]
    api.expect(204, "POST", f"/v2/moves/{old['instance_uuid']}/confirm")
    rig.settle()
    later = rig.bind(device_profile_name="p")
    assert offers(later) == [LARGE]

    rig.release(later)
    assert "Device profile p is used" in api.expect(409, "DELETE", "/v2/device_profiles/p").fault
    rig.release(moved)
    api.expect(204, "DELETE", "/v2/device_profiles/p")
    assert [rows for table, rows in rig.dump().items() if table.name == "accel_profiles"] == [[]]


def test_a_queued_binding_keeps_its_groups_and_stops_a_prune(rig, api):
    full = [rig.bind(queue.CARD) for _ in range(2)]
    set_profile(api, OLD)
    waiting = api.try_bind(device_profile_name="p", queue=True).json
    set_profile(api, NEW)
    queue.conduct(rig)
    assert queue.states(rig, waiting) == ["Queued"]
    refusal = apply(api, 409, profiles=[], prune=True).fault
    assert f"p is used by the queued binding {waiting['uuid']}" in refusal
    queue.release(rig, *full)
    assert offers(api.binding(waiting)) == [SMALL, SMALL]


@pytest.mark.short
def test_an_earlier_version_is_pruned_once_it_is_old_and_unused(rig, api):
    def versions_after(days):
        rig.advance(days * DAY, step=days * DAY)
        rig.run("pruning")
        return [row["groups"] for row in rig.dump()[tables.profiles] if row["former_name"]]

    set_profile(api, [vgpu(SMALL)])
    bound = rig.bind(device_profile_name="p")
    full = rig.bind(queue.CARD)
    set_profile(api, [vgpu(LARGE, 2)])
    waiting = api.try_bind(device_profile_name="p", queue=True, queue_timeout=365 * DAY).json
    set_profile(api, OLD)
    in_use = [[vgpu(SMALL)], [vgpu(LARGE, 2)]]
    assert versions_after(89) == in_use
    set_profile(api, NEW)
    assert versions_after(2) == [*in_use, OLD]
    assert versions_after(89) == in_use

    queue.release(rig, full)
    assert offers(api.binding(waiting)) == [LARGE, LARGE]
    queue.release(rig, bound, waiting)
    assert versions_after(1) == []
    assert offers(rig.bind(device_profile_name="p")) == [LARGE]


def test_unbound_arqs_keep_their_groups(rig, api):
    set_profile(api, OLD)
    made = api.expect(201, "POST", ARQS, {"device_profile_name": "p"}).json["arqs"]
    set_profile(api, NEW)
    card, instance = api.deployable(GPU), new_uuid()
    api.expect(202, "PATCH", ARQS, {arq["uuid"]: bind_patch(card, instance) for arq in made})
    rig.settle()
    found = api.all("accelerator_requests", f"instance={instance}&bind_state=resolved")
    assert [(arq["state"], arq["device_profile_name"]) for arq in found] == [("Bound", "p")] * 2
    assert [van["offer"] for van in api.all("vans")] == [SMALL, SMALL]


@pytest.mark.parametrize("statement", range(4))
def test_a_bind_during_a_change_gets_one_version_whole(rig, api, statement):
    set_profile(api, OLD)
    with before_statement(rig, statement, lambda: set_profile_in_thread(api, NEW)):
        reply = api.try_bind(device_profile_name="p")
    rig.settle()
    assert api.all("device_profiles")[0]["groups"] == NEW
    assert offers(api.binding(reply.json)) == ([SMALL, SMALL] if statement else [LARGE])


@pytest.mark.short
def test_concurrent_applies_leave_one_file_whole(rig, api):
    start = threading.Barrier(4)

    def send(name):
        start.wait()
        apply(
            Api(api.target),
            profiles=[{"name": n, "groups": NEW, "description": name} for n in (name, "both")],
            labels=[{"hosts": ["*"], "traits": [f"CUSTOM_{name}"]}],
            quotas=[{"project_id": name, "limits": {"cards": 1}}],
            prune=True,
        )

    for names in ("ABCD", "EFGH"):  # The first applies also race to create their lock.
        with ThreadPoolExecutor(4) as pool:
            list(pool.map(send, names))
        (last,) = (each["project_id"] for each in api.all("quotas"))
        described = {each["name"]: each["description"] for each in api.all("device_profiles")}
        assert described == {last: last, "both": last}
        assert {tuple(each["labels"]) for each in api.all("deployables")} == {(f"CUSTOM_{last}",)}


def test_a_delete_that_races_with_a_change_deletes_every_version(rig, api):
    if rig.ledger.database.engine.dialect.name == "sqlite":
        pytest.skip("SQLite's writers take turns")
    set_profile(api, OLD)
    with before_statement(rig, 1, lambda: set_profile_in_thread(api, NEW)):
        api.expect(204, "DELETE", "/v2/device_profiles/p")
    assert rig.ledger.read(profiles.list_all) == []


def test_each_section_needs_the_rules_of_its_own_routes(open_rig, tmp_path):
    rules = tmp_path / "policy.yaml"
    rules.write_text("accel:quota:update: role:manager\ncyborg:attribute:create: role:manager\n")
    with open_rig(f"[oslo_policy]\npolicy_file = {rules}\n") as rig:
        manager = rig.api.with_headers({"X-Roles": "manager", "X-Project-Id": "a"})
        allowed = {"quotas": [{"project_id": "a", "limits": {"cards": 1}}], "labels": []}
        before = rig.dump()
        assert "cyborg:device_profile:create" in apply(manager, 403, profiles=[], **allowed).fault
        assert "accel:quota:delete" in apply(manager, 403, quotas=[], prune=True).fault
        assert "cyborg:attribute:delete" in apply(manager, 403, labels=[], prune=True).fault
        assert rig.dump() == before
        assert len(apply(manager, **allowed).json["quotas"]) == 1


def test_kubernetes_follows_labels_and_pins(rig, api):
    node, device = Node(rig, "one"), f"/v2/devices/{api.deployable(f'one_{GPU}')['device_uuid']}"
    node.say({"pod": SMALL})
    api.expect(200, "PATCH", f"{device}/labels", {"add": ["CUSTOM_A"]})
    (offer,) = node.part(GPU)["offers"]
    assert "CUSTOM_A" in offer["traits"]
    api.expect(200, "PUT", f"{device}/pins", {"types": [LARGE]})
    assert not any(free for _, free in node.offers(GPU).values())
    node.bind(GPU, SMALL, 404)


@pytest.fixture
def nova(open_rig, monkeypatch):
    placement = Placement(monkeypatch, ["one"])
    with open_rig(queue.CONFIG + WITH_PLACEMENT, ()) as rig:
        rig.start_agent("one", fleet.machine("simgpu"))
        yield Nova(rig, placement)


def test_with_placement_other_groups_and_pruning_take_force(nova):
    one = "profiles:\n- name: p\n  groups: [{resources:VGPU: 1}]\n"
    two = one.replace("1}", "2}")
    with ExitStack() as stack:
        env = {"ACCEL_URL": Served(nova.rig, stack).url}

        def run(content, flags="", status=0):
            return invoke(f"apply -f - {flags}", status, env=env, input=content)

        run(one)
        assert "Changed 1 profile." in run(one + "  description: harmless\n")
        before = nova.rig.dump()
        assert "line 3: groups: changing the groups" in run(two, status=1)
        assert "add --force" in run("profiles: []", "--prune", 1)
        assert "+ groups[0]: resources:VGPU=2" in run(two, "--dry-run", 1)
        assert nova.rig.dump() == before
        assert "Changed 1 profile." in run(two, "--force")
        assert "Changed 1 profile." in run("profiles: []", "--prune --force")


def test_placement_follows_labels_pins_and_changed_profiles(nova):
    api, card = nova.api, nova.api.deployable(GPU)

    def traits():
        nova.conduct()
        return set(nova.placement.providers[card["rp_uuid"]]["traits"])

    set_profile(api, OLD)
    set_profile(api, NEW, force=True)
    assert "CUSTOM_MDEV_SIMGPU_LARGE" in traits()
    apply(api, labels=[{"hosts": ["one"], "traits": ["CUSTOM_A", "CUSTOM_B"]}])
    assert traits() >= {"CUSTOM_A", "CUSTOM_B"}
    assert nova.boot({**vgpu(LARGE), "trait:CUSTOM_A": "required"})
    nova.delete(*nova.placement.claims)

    device = f"/v2/devices/{card['device_uuid']}"
    api.expect(200, "PATCH", f"{device}/labels", {"remove": ["CUSTOM_A"]})
    assert traits() & {"CUSTOM_A", "CUSTOM_B"} == {"CUSTOM_B"}
    assert "CUSTOM_A" not in api.deployable(GPU)["offers"][0]["traits"]
    api.expect(200, "PUT", f"{device}/pins", {"types": [SMALL]})
    nova.conduct(60)
    assert nova.claim(vgpu(LARGE)) is None
    assert nova.boot(vgpu(SMALL))
