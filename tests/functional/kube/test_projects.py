"""Pods count against their namespace's project, through DRA and through the device plugin."""

import json
from contextlib import ExitStack

import pytest

from accel.kube.errors import KubeError
from tests.support import kube
from tests.support.api import new_uuid, vgpu
from tests.support.hardware import GPU
from tests.support.kube import LARGE, SMALL
from tests.support.kubelets import GRACE, Plugin, Site
from tests.support.queue import conduct, enqueue, states
from tests.support.quotas import set_quota

VGPU = "accel.local/sim-4q"
SERVED = f"{VGPU}={SMALL}"
KEYSTONE_ID = "0123456789abcdef0123456789abcdef"


@pytest.fixture
def site(open_rig, caplog):
    with ExitStack() as stack:
        rig = stack.enter_context(open_rig("enabled_drivers = mdev_driver, intel_fpga_driver\n"))
        yield Site(rig, stack)
    assert not [record for record in caplog.get_records("call") if record.exc_info]


def allow(site, project, units):
    set_quota(site.api, {"VGPU": units}, project)


def projects(site):
    return sorted(van.project_id for van in site.client.vans())


def own_project(site):
    binding = site.rig.bind({"resources:FPGA": "1"})
    site.rig.release(binding)
    return binding["project_id"]


def with_vgpus(site):
    plugin = Plugin(site, "one", SERVED)
    site.pending("wanting", limits={VGPU: 1})
    plugin.step()
    del site.k8s.objects["pods", "wanting"]
    return plugin, plugin.kubelet, list(plugin.kubelet.devices(VGPU))


def test_a_claim_is_booked_to_its_namespace_or_as_mapped(site):
    plugin = Plugin(site, "one")
    plugin.restart(projects=[f"ml-prod={KEYSTONE_ID}", "ml-*=ml", "ci-?=lab/{namespace}"])
    name = plugin.want(SMALL)[0]
    for namespace, project in [
        ("red", "red"),
        ("ml-prod", KEYSTONE_ID),
        ("ml-test", "ml"),
        ("ci-1", "lab/ci-1"),
        (KEYSTONE_ID, f"namespace:{KEYSTONE_ID}"),
    ]:
        claim = plugin.allocate("job", name, namespace=namespace)
        assert not plugin.prepare(claim)["error"]
        assert projects(site) == [project]
        plugin.unprepare(claim)


def test_a_claim_over_quota_gets_none_of_its_devices_until_all_fit(site):
    plugin = Plugin(site, "one")
    names = plugin.want(SMALL)
    allow(site, "red", 2)
    vm = site.rig.bind(vgpu(SMALL), project_id="red")
    claim = plugin.allocate("job", *names[:2], namespace="red")

    error = plugin.prepare(claim)["error"]

    for words in ("over_quota", "red", "VGPU", "all its 2 devices", "raised the quota"):
        assert words in error
    assert list(site.rig.hardware["one"].mdevs()) == [vm["vans"][0]["uuid"]]
    assert (list(plugin.checkpoint_dir.iterdir()), kube.cdi_devices(plugin.cdi)) == ([], {})

    site.rig.release(vm)
    assert not plugin.prepare(claim)["error"]
    allow(site, "red", 0)
    plugin.restart(projects=["red=blue"])
    assert not plugin.prepare(claim)["error"]
    assert projects(site) == ["red", "red"]


def test_a_claim_that_waits_for_quota_keeps_no_card_from_others(site):
    plugin = Plugin(site, "one")
    allow(site, "red", 0)
    waiting = plugin.allocate("waiting", plugin.want(SMALL)[0], namespace="red")
    assert "over_quota" in plugin.prepare(waiting)["error"]

    plugin.want(LARGE)
    site.pending("wanting", claimed="wanting")
    plugin.step(GRACE)
    assert plugin.advertised(LARGE)
    del site.k8s.objects["pods", "wanting"]
    assert "over_quota" in plugin.prepare(waiting)["error"]

    allow(site, "red", 1)
    plugin.prepare(waiting)
    plugin.step()
    plugin.step(GRACE)
    assert not plugin.prepare(waiting)["error"]


def test_a_pods_units_are_booked_together_before_any_container_starts(site):
    own = own_project(site)
    plugin, kubelet, ids = with_vgpus(site)
    allow(site, "red", 1)
    for name in ids[:2]:  # One for each of two containers.
        kubelet.allocate(VGPU, name)
    kubelet.hold("vm", VGPU, ids[:2], "red")
    units = site.rig.hardware["one"].mdevs()
    plugin.step()
    plugin.step()
    for lost in plugin.checkpoint_dir.iterdir():  # A waiting unit must not come back as booked.
        lost.unlink()
    plugin.restart(SERVED)

    with pytest.raises(KubeError, match=r"over_quota.*red"):
        kubelet.start_container(VGPU, ids[0])
    assert projects(site) == [own, own]

    allow(site, "red", 2)
    kubelet.start_container(VGPU, ids[0])
    assert (projects(site), site.rig.hardware["one"].mdevs()) == (["red", "red"], units)
    assert {(each.state, each.project_id) for each in site.client.bindings()} == {("Bound", "red")}
    assert site.api.get("/v2/quotas/red")["held"]["VGPU"] == 2

    allow(site, "red", 0)
    kubelet.start_container(VGPU, ids[1])
    kubelet.pods = []
    plugin.step()
    plugin.step(GRACE)
    assert projects(site) == []


def test_a_unit_counts_while_its_pod_pulls_an_image_and_not_for_the_next_pod(site):
    own = own_project(site)
    plugin, kubelet, ids = with_vgpus(site)
    kubelet.allocate(VGPU, ids[0])
    kubelet.hold("pulling", VGPU, ids[:1], "red")
    plugin.step()
    assert projects(site) == ["red"]

    kubelet.pods = []
    kubelet.allocate(VGPU, ids[0])
    assert projects(site) == [own]


@pytest.mark.parametrize("static", [False, True])
def test_an_init_container_is_found_in_the_kubelets_checkpoint(site, static):
    _, kubelet, ids = with_vgpus(site)
    allow(site, "red", 0)
    other, pod = (site.k8s.add("pods", kube.pod(n, nodeName="one")) for n in ("other", "job"))
    pod["metadata"]["namespace"] = "red"
    uid = new_uuid() if static else pod["metadata"]["uid"]
    (pod if static else other)["metadata"]["annotations"] = {"kubernetes.io/config.mirror": uid}
    kubelet.allocate(VGPU, ids[0])

    for named, device, why in [
        (uid, ids[1], "to no pod"),
        (new_uuid(), ids[0], "Kubernetes has no pod"),
        (uid, ids[0], "over_quota"),
    ]:
        kubelet.checkpoint(named, VGPU, [device])
        with pytest.raises(KubeError, match=why):
            kubelet.start_container(VGPU, ids[0])

    allow(site, "red", 1)
    kubelet.start_container(VGPU, ids[0])
    assert projects(site) == ["red"]


def test_a_pod_is_not_told_of_accel_kubes_own_quota(site):
    own = own_project(site)
    plugin, kubelet, ids = with_vgpus(site)
    allow(site, own, 0)

    with pytest.raises(KubeError, match="own project is over its quota") as refusal:
        kubelet.allocate(VGPU, ids[0])

    assert "VGPU" not in str(refusal.value)
    assert list(plugin.checkpoint_dir.iterdir()) == []


def test_units_from_before_namespaces_were_projects_stay_where_they_are(site):
    own = own_project(site)
    plugin, kubelet, ids = with_vgpus(site)
    kubelet.allocate(VGPU, ids[0])
    (path,) = plugin.checkpoint_dir.iterdir()
    record = json.loads(path.read_text())
    del record["project"], record["unbooked"]
    path.write_text(json.dumps(record))
    allow(site, "red", 0)
    kubelet.hold("vm", VGPU, ids[:1], "red")

    plugin.restart(SERVED)
    kubelet.start_container(VGPU, ids[0])

    assert projects(site) == [own]


def test_only_a_bound_binding_of_kubernetes_is_transferred(site):
    _, kubelet, ids = with_vgpus(site)
    kubelet.allocate(VGPU, ids[0])
    (pods,) = site.client.bindings()
    plain = site.rig.bind(vgpu(SMALL))
    card = site.api.deployable(GPU)["uuid"]
    site.client.bind(pods.instance_uuid, deployable_uuid=card, offer=SMALL, scheduler="kubernetes")
    before = projects(site)
    for status, uuids, why in [
        (400, [], "bindings"),
        (404, [pods.uuid, new_uuid()], "Binding not found"),
        (409, [pods.uuid, plain["uuid"]], "not a Bound binding of Kubernetes"),
        (409, [pods.uuid], "belongs to another project"),
    ]:
        body = {"bindings": uuids, "project_id": "red"}
        assert why in site.api.expect(status, "POST", "/v2/transfers", body).fault
    assert projects(site) == before


def test_a_held_back_card_leaves_the_slices_but_serves_what_is_allocated(site):
    plugin = Plugin(site, "one")
    names = plugin.want(SMALL)
    running, late = plugin.allocate("running", names[0]), plugin.allocate("late", names[1])
    plugin.prepare(running)
    queued = enqueue(site.rig, vgpu(SMALL, 4))

    assert plugin.want(SMALL) == []
    assert not plugin.prepare(late)["error"]
    assert len(kube.cdi_devices(plugin.cdi)) == 2

    plugin.step(GRACE)
    site.api.release(queued)
    conduct(site.rig, 2)
    plugin.step()
    assert plugin.advertised(SMALL) == names


def test_a_held_back_card_has_only_its_units_in_use_in_the_device_plugins_list(site):
    plugin, kubelet, ids = with_vgpus(site)
    kubelet.allocate(VGPU, ids[0])
    kubelet.hold("vm", VGPU, ids[:1])
    queued = enqueue(site.rig, vgpu(SMALL, 4))

    def healthy():
        plugin.step()
        return [i for i, each in kubelet.devices(VGPU).items() if each["health"] == "Healthy"]

    assert healthy() == ids[:1]
    kubelet.pods = []
    assert healthy() == []
    plugin.step(GRACE)
    conduct(site.rig)
    assert site.api.binding(queued)["state"] == "Bound"


def test_the_queue_leaves_a_unit_that_a_claim_has_been_allocated(site):
    plugin = Plugin(site, "one")
    (name, _) = plugin.want(LARGE)
    site.rig.bind(vgpu(LARGE))
    ended = plugin.allocate("ended", name)
    plugin.prepare(ended)
    queued = enqueue(site.rig, vgpu(LARGE))
    plugin.unprepare(ended)
    following = plugin.allocate("ended", name)  # The slices have yet to show the hold.

    def state_after_polls():
        for _ in range(5):
            conduct(site.rig, GRACE)
            plugin.step(GRACE)
            conduct(site.rig)
        return site.api.binding(queued)["state"]

    assert state_after_polls() == "Queued"
    assert not plugin.prepare(following)["error"]
    plugin.unprepare(following)
    del site.k8s.objects["resourceclaims", "ended"]
    assert state_after_polls() == "Bound"


@pytest.mark.parametrize("answers", [True, False])
def test_the_queue_takes_cards_once_the_node_has_withdrawn_them_or_stays_silent(site, answers):
    plugin, kubelet, ids = with_vgpus(site)
    queued = [enqueue(site.rig, vgpu(SMALL)) for _ in range(2)]
    assert "yet to withdraw" in site.api.binding(queued[0])["reason"]

    if answers:
        plugin.step()
        assert (kubelet.devices(VGPU), states(site.rig, *queued)) == ({}, ["Queued"] * 2)
        plugin.step(GRACE)
    conduct(site.rig, 0 if answers else 60)
    assert states(site.rig, *queued) == ["Bound"] * 2

    for _ in range(2):
        plugin.step(GRACE)
        conduct(site.rig, 2)
    plugin.step()
    assert list(kubelet.devices(VGPU)) == ids[:2]
