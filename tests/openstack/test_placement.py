"""Real Placement, with the test deciding when accel writes to it and sweeps it."""

import uuid
from contextlib import closing

import pytest

from accel.errors import Unavailable
from accel.openstack.service import Service
from accel.sim.cards.intel_fpga import Fpga, Region
from accel.sim.cards.mdev_gpu import Gpu
from accel.sim.machine import Machine
from tests.openstack.cloud import CREDENTIALS
from tests.support.api import ARQS, bind_patch, function, new_uuid, vgpu
from tests.support.hardware import GPU, OFS, PAC
from tests.support.rig import Rig

pytestmark = pytest.mark.short
SMALL, LARGE = vgpu("simgpu-small"), vgpu("simgpu-large")


class Site:
    """One host, of a name that Nova's lab does not use."""

    def __init__(self, cloud, rig):
        self.cloud, self.rig, self.api = cloud, rig, rig.api
        self.placement, self.host, self.roots = (
            cloud.admin.placement,
            f"h{uuid.uuid4().hex[:8]}",
            [],
        )

    def add_compute_node(self, name):
        made = self.placement.post("/resource_providers", json={"name": name}).json()
        self.roots.append(made["uuid"])
        return made["uuid"]

    def path(self, suffix=GPU):
        return f"/resource_providers/{self.api.deployable(suffix)['rp_uuid']}"

    def sync(self, *first):
        self.rig.settle()
        self.rig.run("hosts", *first, "publish")

    def units(self, suffix=GPU):
        """The total, and how many are reserved."""
        self.sync()
        shown = self.placement.get(f"{self.path(suffix)}/inventories").json()["inventories"]
        (found,) = (each for name, each in shown.items() if not name.startswith("CUSTOM_ACCEL_"))
        assert found["max_unit"] == found["total"]
        return found["total"], found["reserved"]

    def traits(self):
        return set(self.placement.get(f"{self.path()}/traits").json()["traits"])

    def put(self, part, value):
        body = {
            part: value,
            "resource_provider_generation": self.placement.get(self.path()).json()["generation"],
        }
        self.placement.put(f"{self.path()}/{part}", json=body)

    def bind_as_nova(self, group, status=202):
        instance, (arq,) = new_uuid(), self.api.arqs(group)
        self.api.expect(
            status, "PATCH", ARQS, {arq: bind_patch(self.api.deployable(GPU), instance)}
        )
        self.rig.settle()
        return instance

    def allocate(self, consumer):
        """Placement's status for a claim of one vGPU, as the scheduler makes it."""
        claim = {self.api.deployable(GPU)["rp_uuid"]: {"resources": {"VGPU": 1}}}
        owner = {"project_id": "p", "user_id": "u", "consumer_type": "INSTANCE"}
        body = {"allocations": claim, "consumer_generation": None, **owner}
        path = f"/allocations/{consumer}"
        return self.placement.put(path, json=body, raise_exc=False).status_code

    def children(self):
        found = self.cloud.child_providers()
        return {name for name, each in found.items() if each["root_provider_uuid"] in self.roots}

    def forget(self):
        self.rig.stop_agent(self.host)
        self.rig.advance(300, step=100)
        self.api.expect(204, "DELETE", f"/v2/hosts/{self.host}")

    def close(self):
        for provider in self.cloud.child_providers().values():
            if provider["root_provider_uuid"] in self.roots:
                self.cloud.delete_provider(provider["uuid"])
        for root in self.roots:
            self.cloud.delete_provider(root)


@pytest.fixture
def bare(cloud, tmp_path):
    config = f"[placement]\n{CREDENTIALS.format(**cloud.env)}\n"
    config += "[nova]\noldest_compute_release = 34\n"
    with closing(Rig(tmp_path, config=config)) as rig, closing(Site(cloud, rig)) as site:
        rig.api.profile(SMALL)
        yield site


@pytest.fixture
def site(bare):
    bare.add_compute_node(bare.host)
    bare.rig.start_agent(bare.host)
    bare.hardware = bare.rig.hardware[bare.host]
    bare.sync()
    return bare


@pytest.fixture
def calls(monkeypatch):
    seen, real = [], Service.call

    def call(self, method, path, *arguments, **options):
        seen.append(f"{method} {path}")
        return real(self, method, path, *arguments, **options)

    monkeypatch.setattr(Service, "call", call)
    return seen


@pytest.mark.parametrize(("agent", "nova"), [("{}", "{}.example.org"), ("{}.example.org", "{}")])
def test_a_compute_node_is_found_late_and_under_another_spelling(bare, agent, nova):
    """Known fault: Nova spells the host's name differently, or registers it late. The providers
    find their parent.
    """
    bare.rig.start_agent(agent.format(bare.host))
    bare.sync()
    assert "no such compute node yet" in bare.api.deployable(GPU)["placement"]["fault"]

    root = bare.add_compute_node(nova.format(bare.host))
    bare.sync("sweep")

    name = f"{agent.format(bare.host)}_{GPU}"
    provider = bare.cloud.child_providers()[name]
    assert provider["uuid"] == str(uuid.uuid3(uuid.NAMESPACE_DNS, name))
    assert (provider["parent_provider_uuid"], bare.units()) == (root, (4, 0))
    assert bare.api.deployable(GPU)["placement"]["fault"] is None


def test_an_ambiguous_host_name_is_not_guessed_at(bare):
    for domain in ("one", "two"):
        bare.add_compute_node(f"{bare.host}.{domain}")
    bare.rig.start_agent(bare.host)
    bare.sync()
    assert "several compute nodes match" in bare.api.deployable(GPU)["placement"]["fault"]


def test_a_quiet_fleet_costs_one_call_and_novas_own_binds_no_write(site, calls):
    first = site.bind_as_nova(SMALL)
    site.api.expect(204, "DELETE", f"{ARQS}?instance={first}")
    site.sync()
    second = site.bind_as_nova(SMALL)
    site.rig.advance(120, step=30)

    site.sync("sweep")

    # Without [nova], each bind learns its server's project from the allocation.
    assert calls == [*(f"GET /allocations/{e}" for e in (first, second)), "GET /resource_providers"]


def test_the_type_shown_is_that_in_use_and_a_pinned_one_follows_a_drain(site):
    instance = site.bind_as_nova(LARGE)
    assert site.units() == (2, 0)
    assert {"CUSTOM_MDEV_SIMGPU_LARGE", "CUSTOM_MDEV_SIMGPU_SMALL"} & site.traits() == {
        "CUSTOM_MDEV_SIMGPU_LARGE"
    }
    site.api.expect(204, "DELETE", f"{ARQS}?instance={instance}")

    pin = {"deployable_id": site.api.deployable(GPU)["uuid"], "key": "mode"}
    site.api.expect(201, "POST", "/v2/attributes", {**pin, "value": "simgpu-small"})
    site.sync()
    assert site.units() == (2, 2)
    site.rig.advance(10, step=10)

    assert (site.units(), "CUSTOM_MDEV_SIMGPU_LARGE" in site.traits()) == ((4, 0), False)
    site.bind_as_nova(LARGE, 409)


def test_whatever_nova_cannot_have_is_reserved(site):
    rig, hardware = site.rig, site.hardware
    site.bind_as_nova(SMALL)
    outside = rig.bind(SMALL)
    rig.bind(function("gzip"), on=OFS)
    assert (site.units(), site.units(OFS)) == ((4, 1), (4, 1))

    with hardware.fault("*/remove", "fail"):
        rig.release(outside)
        assert (rig.van(outside)["state"], site.units()) == ("Quarantined", (4, 1))
    rig.advance(2)
    assert site.units() == (4, 0)

    device = f"/v2/devices/{site.api.deployable(GPU)['device_uuid']}"
    for action, reserved in {"disable": 4, "enable": 0}.items():
        site.api.expect(204, "POST", f"{device}/{action}")
        assert site.units() == (4, reserved)
    for present, reserved in {False: 4, True: 0}.items():
        with hardware.machine() as machine:
            machine.gpus[0].present = present
        rig.advance(60, step=30)
        assert site.units() == (4, reserved)

    slow = rig.bind(SMALL)
    rig.stop_agent(site.host)
    rig.release(slow)
    assert site.units() == (4, 0)
    rig.advance(10, step=10)
    assert site.units() == (4, 1)
    rig.advance(60, step=60)
    assert site.units() == (4, 4)
    rig.start_agent(site.host)
    rig.advance(16, step=16)
    assert site.units() == (4, 0)


def test_a_large_fleet_is_swept_in_turns(site, monkeypatch):
    monkeypatch.setattr("accel.conductor.placement_sync.SWEEP", 1)
    root = f"/resource_providers/{site.roots[0]}"
    generation = site.placement.get(root).json()["generation"]
    marked = {"traits": ["COMPUTE_NODE"], "resource_provider_generation": generation}
    site.placement.put(f"{root}/traits", json=marked)
    before, turns = site.units(), len(site.api.all("deployables")) + 1
    for _ in range(turns):
        with site.rig.statements() as seen:
            site.rig.run("sweep")
        assert not any(each.startswith("UPDATE accel_deployables") for each in seen)

    site.placement.delete(site.path())
    for _ in range(turns):
        site.sync("sweep")

    assert site.units() == before


@pytest.mark.parametrize("damage", ["provider", "inventory", "traits", "parent"])
def test_the_sweep_mends_what_changed_behind_accels_back(site, damage):
    """Known fault: a provider is deleted from Placement. The next sweep of its host restores it."""

    def state():
        parent = site.placement.get(site.path()).json()["parent_provider_uuid"]
        return parent, site.units(), site.traits()

    before = state()
    if damage == "provider":
        site.placement.delete(site.path())
    elif damage == "inventory":
        site.put("inventories", {"VGPU": {"total": 99, "allocation_ratio": 2.0}})
    elif damage == "traits":
        site.put("traits", [])
    else:
        elsewhere = site.add_compute_node(f"other-{site.host}")
        site.placement.put(
            site.path(), json={"name": f"{site.host}_{GPU}", "parent_provider_uuid": elsewhere}
        )

    site.sync("sweep")

    assert state() == before


def test_a_trait_that_others_set_survives_and_can_be_asked_for_at_once(site):
    gold = {"resources:VGPU": "1", "trait:CUSTOM_GOLD": "required"}
    site.bind_as_nova(gold, 409)
    site.placement.put("/traits/CUSTOM_GOLD")
    site.put("traits", [*site.traits(), "CUSTOM_GOLD"])

    site.bind_as_nova({**LARGE, **gold})
    site.sync("sweep")
    assert {"CUSTOM_GOLD", "CUSTOM_MDEV_SIMGPU_LARGE"} <= site.traits()

    site.put("traits", sorted(site.traits() - {"CUSTOM_GOLD"}))
    site.sync("sweep")
    assert "CUSTOM_GOLD" not in site.traits()
    site.bind_as_nova(gold, 409)


def test_an_outage_at_any_call_is_caught_up_with(site, monkeypatch):
    """Known fault: Placement is down, at any call. The providers catch up."""
    real = Service.call
    for number in range(8):
        made = []

        def call(*arguments, made=made, number=number, **options):
            made.append(real(*arguments, **options))
            if len(made) > number:
                raise Unavailable("Placement is not available")
            return made[-1]

        binding = site.rig.bind(LARGE)
        with monkeypatch.context() as patch:
            patch.setattr(Service, "call", call)
            try:
                site.sync()
            except Unavailable:
                assert "Placement" in site.api.deployable(GPU)["placement"]["fault"]
        site.rig.release(binding)
        binding = site.rig.bind(SMALL)
        assert site.units() == (4, 1)
        site.rig.release(binding)

        assert site.units() == (4, 0)
        assert "CUSTOM_MDEV_SIMGPU_LARGE" not in site.traits()


def test_an_audit_finds_and_mends_what_was_changed_in_placement(site):
    def drift(repair=False):
        report = site.api.expect(200, "POST", "/v2/audit", {"repair": repair}).json
        assert {each["source"] for each in report["unchecked"]} - {"nova"} == {"guests"}
        return [(each["kind"], each["detail"]) for each in report["findings"]]

    assert drift() == []
    site.put("inventories", {"VGPU": {"total": 9}})
    site.put("traits", [])
    site.cloud.delete_provider(site.api.deployable(OFS)["rp_uuid"])
    said = " ".join(detail for kind, detail in drift(repair=True) if kind == "provider")
    assert "lacks CUSTOM_MDEV_SIMGPU_" in said
    assert "has 9 VGPU with 0 reserved" in said
    assert f"{OFS} is not in Placement" in said
    site.sync()
    assert drift() == []

    instance, stray = site.bind_as_nova(SMALL), new_uuid()
    site.sync()

    def allocate(consumer):
        claim = {
            "allocations": {site.api.deployable(GPU)["rp_uuid"]: {"resources": {"VGPU": 1}}},
            **dict.fromkeys(["project_id", "user_id"], new_uuid()),
            "consumer_generation": None,
        }
        site.placement.put(f"/allocations/{consumer}", json=claim, microversion="1.28")

    name = site.api.deployable(GPU)["name"]
    assert drift() == [("allocation", f"{instance} has 1 bound on {name}, and 0 allocated")]
    allocate(instance)
    allocate(stray)
    assert drift() == [("allocation", f"{stray} has 0 bound on {name}, and 1 allocated")]


@pytest.mark.parametrize("allocated", [True, False])
def test_a_card_that_vanishes_keeps_its_provider(site, allocated):
    """Known fault: a card vanishes while bound, with or without an allocation in Placement. Its
    provider stays, reserved in full until it returns.
    """
    instance, path = site.bind_as_nova(SMALL), site.path()
    if allocated:
        assert site.allocate(instance) == 204

    for present, reserved in {False: 4, True: 0}.items():
        with site.hardware.machine() as machine:
            machine.gpus[0].present = present
        site.rig.advance(60, step=30)
        site.sync("sweep")
        assert (site.path(), site.units()) == (path, (4, reserved))
        assert site.placement.get(f"{path}/usages").json()["usages"]["VGPU"] == allocated


def test_a_disabled_card_alone_stays_reserved_when_it_grows(bare):
    """Known fault: a disabled device reports a new size, beside a device of two deployables. It
    stays closed and reserved, and no other is.
    """
    bare.add_compute_node(bare.host)
    twin = Fpga(address=PAC, total_vfs=2, more_regions=[Region()])
    bare.rig.start_agent(bare.host, Machine(fpgas=[twin]))

    for limit in (4, 8):
        with bare.rig.hardware[bare.host].machine() as machine:
            machine.gpus = [Gpu(address=GPU)]
            machine.gpus[0].types["simgpu-small"].limit = limit
        bare.rig.advance(60, step=30)
        if limit == 4:
            bare.sync()
            device = bare.api.deployable(GPU)["device_uuid"]
            bare.api.expect(204, "POST", f"/v2/devices/{device}/disable")
        units = [bare.units(each["name"]) for each in bare.api.all("deployables")]
        assert sorted(units) == sorted([(1, 0), (1, 0), (16, 0), (limit, limit)])


def test_a_drained_host_is_reserved_in_full_and_keeps_its_allocations_until_it_resumes(site):
    assert site.allocate(site.bind_as_nova(SMALL)) == 204

    site.api.expect(204, "POST", f"/v2/hosts/{site.host}/drain", {})
    site.sync("sweep")
    assert (site.units(), site.units(OFS), site.allocate(new_uuid())) == ((4, 4), (1, 1), 409)
    assert site.placement.get(f"{site.path()}/usages").json()["usages"]["VGPU"] == 1
    site.bind_as_nova(SMALL, 409)

    site.api.expect(204, "POST", f"/v2/hosts/{site.host}/resume")
    assert (site.units(), site.units(OFS), site.allocate(new_uuid())) == ((4, 0), (1, 0), 204)


def test_a_forgotten_hosts_providers_go_and_are_made_again_if_it_returns(site):
    before = site.children()
    assert len(before) == len(site.api.all("deployables"))

    site.forget()
    site.sync("sweep")
    assert site.children() == set()

    site.rig.start_agent(site.host)
    assert (site.units(), site.children()) == ((4, 0), before)


def test_a_forgotten_provider_stays_reserved_until_its_allocations_have_gone(site):
    instance, path = new_uuid(), site.path()
    assert site.allocate(instance) == 204

    site.forget()
    site.sync("sweep")
    assert site.children() == {f"{site.host}_{GPU}"}
    shown = site.placement.get(f"{path}/inventories").json()["inventories"]
    assert {(each["total"], each["reserved"]) for each in shown.values()} == {(4, 4)}

    site.placement.delete(f"/allocations/{instance}")
    site.rig.advance(60, step=60)
    site.sync("sweep")
    assert site.children() == set()


def test_a_host_that_returns_takes_its_allocated_provider_back_without_the_old_traits(site):
    gold = {"deployable_id": site.api.deployable(GPU)["uuid"], "key": "trait", "value": "CUSTOM_AU"}
    site.api.expect(201, "POST", "/v2/attributes", gold)
    site.sync()
    instance = new_uuid()
    assert ("CUSTOM_AU" in site.traits(), site.allocate(instance)) == (True, 204)
    site.forget()
    site.sync("sweep")

    site.rig.start_agent(site.host)
    site.rig.advance(60, step=30)
    site.sync("sweep")

    # It is new to the ledger, which opens no card over an allocation that it cannot explain.
    assert (site.units(), "CUSTOM_AU" in site.traits()) == ((4, 4), False)

    site.placement.delete(f"/allocations/{instance}")
    for _ in range(4):
        site.rig.advance(60, step=60)
        site.sync("sweep")
    assert (site.units(), "CUSTOM_AU" in site.traits()) == ((4, 0), False)
