"""accel-kube's bad input, outages and races, over real gRPC and against the real API."""

import shutil
from contextlib import ExitStack

import pytest
from click.testing import CliRunner

from accel.cmd.kube import main
from accel.kube.device_plugin import allocations
from accel.kube.errors import KubeError
from accel.kube.kubelet import rpc
from tests.support import kube
from tests.support.api import ARQS, bind_patch, function, new_uuid, vgpu
from tests.support.hardware import GPU
from tests.support.kube import LARGE, SMALL
from tests.support.kubelets import GRACE, Plugin, Site

CONFIG = """enabled_drivers = mdev_driver, intel_fpga_driver, host_device_driver, cpu_pool_driver
[host_devices]
nodes = /dev/kvm, /dev/net/tun=100
[cpu_pools]
exclusive = fast:2-3,10-11,6-7,14-15
"""
VGPU = "accel.local/sim-4q"
SMALL_VGPU = f"{VGPU}={SMALL}"


@pytest.fixture
def site(open_rig, caplog):
    with ExitStack() as stack:
        yield Site(stack.enter_context(open_rig(CONFIG)), stack)
    assert not [record for record in caplog.get_records("call") if record.exc_info]


def held(site):
    return {van.uuid: van.attachment and van.attachment.guest for van in site.client.vans()}


def mdevs(site):
    return site.rig.hardware["one"].mdevs()


def take_down(site, status=502):
    site.intercept = lambda request: (status, {}) if status else None


def with_vgpus(site):
    plugin = Plugin(site, "one", SMALL_VGPU)
    site.pending("wanting", limits={VGPU: 1})
    plugin.step()
    del site.k8s.objects["pods", "wanting"]
    return plugin, plugin.kubelet, list(plugin.kubelet.devices(VGPU))


def health(kubelet, resource=VGPU):
    return [each["health"] for each in kubelet.devices(resource).values()]


def test_a_claim_is_prepared_and_unprepared_any_number_of_times(site):
    plugin = Plugin(site, "one")
    assert (len(plugin.advertised("dev-kvm")), plugin.advertised(SMALL)) == (128, [])
    names = plugin.want(SMALL)
    claim = plugin.allocate("job", *names[2:])
    uid = claim["metadata"]["uid"]
    for life in range(2):
        answer = plugin.prepare(claim)
        shutil.rmtree(plugin.cdi)  # As a reboot does.
        assert plugin.prepare(claim) == answer
        assert [each["device"] for each in answer["devices"]] == names[2:]
        assert {i for each in answer["devices"] for i in each["cdi_ids"]} == {
            *kube.cdi_devices(plugin.cdi)
        }
        assert held(site) == dict.fromkeys(mdevs(site), "job")
        bindings = [each.uuid for each in site.client.bindings(uid)]
        assert (len(bindings), uid in bindings) == (2, life == 0)
        plugin.restart()
        assert plugin.advertised(SMALL) == names
        assert plugin.unprepare(claim) == plugin.unprepare(claim) == {"error": ""}
        assert (held(site), mdevs(site), kube.cdi_devices(plugin.cdi)) == ({}, {}, {})


def test_bad_claims_are_refused_by_name(site):
    plugin = Plugin(site, "one")
    name, region = plugin.want(SMALL)[0], plugin.advertised("region")[0]
    good, other = plugin.allocate("job", name), new_uuid()
    site.client.create_profile("pair", [vgpu(SMALL, 2)])
    unallocated = site.k8s.add("resourceclaims", kube.claim("idle", "true"))
    for claim, changed, why in [
        (good, {"name": "absent"}, "Claim default/absent: Kubernetes has no such claim."),
        (good, {"uid": other}, f"Claim default/job: It has the UID {good['metadata']['uid']}, not"),
        (good, {"uid": "../x"}, "not a claim's name and UID"),
        (good, {"name": "../../secrets/x"}, "not a claim's name and UID"),
        (unallocated, {}, "no allocation from accel.local"),
        (plugin.allocate("far", name, pool="two"), {}, "allocated on two, not on one"),
        (plugin.allocate("odd", "gpu-0"), {}, "has no device 'gpu-0'"),
        (
            plugin.allocate("typo", region, parameters={"profil": "x"}),
            {},
            "'profil' is no parameter",
        ),
        (plugin.allocate("list", region, parameters={"profile": [1]}), {}, "must be a name"),
        (plugin.allocate("none", region, parameters={"profile": "nosuch"}), {}, "nosuch"),
        (plugin.allocate("two", name, parameters={"profile": "pair"}), {}, "pair"),
    ]:
        assert why in plugin.prepare(claim, **changed)["error"]
        plugin.unprepare(claim, **changed)
        assert held(site) == {}

    assert not plugin.prepare(good)["error"]
    before = held(site)
    assert "given up by its last owner" in plugin.prepare(plugin.allocate("rival", name))["error"]
    watcher = plugin.allocate("monitor", name, adminAccess=True)
    assert plugin.prepare(watcher)["devices"][0]["cdi_ids"] == []
    plugin.unprepare(watcher)
    plugin.unprepare(good, uid=other)
    assert held(site) == before


def test_a_claims_text_stays_on_one_line_of_the_log(site, caplog):
    plugin = Plugin(site, "one")
    claim = plugin.allocate("job", plugin.want(SMALL)[0])
    assert plugin.prepare(claim, name="a\nERROR \x1b[2J%s")["error"]
    assert r"Claim default/a\nERROR \x1b[2J%s: That is not" in caplog.messages[-1]


def test_a_slow_bind_is_resumed_and_a_failed_one_begun_afresh(site, monkeypatch):
    plugin = Plugin(site, "one")
    site.client.create_profile("gzip", [function("gzip")])
    claim = plugin.allocate("job", plugin.advertised("region")[0], parameters={"profile": " gzip"})
    site.rig.hardware["one"].fail_next_load()
    assert "reconfig CRC error" in plugin.prepare(claim)["error"]

    with monkeypatch.context() as patch:
        patch.setattr(site.rig, "settle", lambda: None)
        patch.setattr("accel.kube.dra.driver.PREPARE_TIMEOUT", 0.1)
        assert "Still preparing" in plugin.prepare(claim)["error"]
    (started,) = site.client.bindings()
    site.rig.settle()
    assert not plugin.prepare(claim)["error"]
    (bound,) = site.client.bindings()
    assert (bound.uuid, bound.vans[0].bitstream["function_name"]) == (started.uuid, "gzip")


def test_a_claim_is_released_only_when_both_the_api_and_the_kubelet_have_dropped_it(site):
    plugin = Plugin(site, "one")
    names = plugin.want(SMALL)
    running, new = plugin.allocate("running", names[0]), plugin.allocate("new", names[1])
    plugin.prepare(running)
    before = held(site), kube.cdi_devices(plugin.cdi)

    take_down(site)
    assert "502" in plugin.prepare(new)["error"]
    plugin.restart()
    assert "502" in plugin.unprepare(running)["error"]
    assert plugin.advertised(SMALL) == names
    take_down(site, None)

    del site.k8s.objects["resourceclaims", "running"]
    for site.k8s.outage in (503, 403, 404):
        plugin.step(GRACE)
        assert f"answered {site.k8s.outage}" in plugin.prepare(new)["error"]
    site.k8s.outage = None
    plugin.kubelet.stop()
    plugin.step(GRACE)
    plugin.kubelet.start()
    plugin.kubelet.pods = [
        {"containers": [{"claims": [{"namespace": "default", "name": "running"}]}]}
    ]
    plugin.step(GRACE)
    assert (held(site), kube.cdi_devices(plugin.cdi)) == before

    plugin.kubelet.pods = []
    plugin.step(GRACE)
    assert held(site) == {}
    assert not plugin.prepare(new)["error"]


def test_a_claims_cdi_file_follows_its_unit(site):
    plugin = Plugin(site, "one")
    plugin.prepare(plugin.allocate("job", plugin.want(SMALL)[0]))
    ((cdi_id, edits),), (unit,) = kube.cdi_devices(plugin.cdi).items(), held(site)
    link = plugin.sysfs / "bus/mdev/devices" / unit / "iommu_group"
    link.unlink()
    plugin.step()
    link.symlink_to("7")
    take_down(site)
    plugin.step()
    assert kube.cdi_devices(plugin.cdi) == {}

    take_down(site, None)
    plugin.step()
    nodes = [{"path": "/dev/vfio/vfio"}, {"path": "/dev/vfio/7"}]
    check = f"/dev/vfio/7 /sys/kernel/iommu_groups/7/devices/{unit} "
    (hook,) = kube.cdi_devices(plugin.cdi)[cdi_id]["hooks"]
    assert " ".join(hook["args"]).endswith(check)
    assert kube.cdi_devices(plugin.cdi) == {
        cdi_id: {**edits, "deviceNodes": nodes, "hooks": [hook]}
    }

    def retire():
        return CliRunner().invoke(main, ["--retire", "--host", "one"], env={"ACCEL_URL": site.url})

    assert f"Still in use: one_{GPU}." in retire().output
    site.client.force_release(van=unit)
    plugin.step()
    assert kube.cdi_devices(plugin.cdi) == {}
    assert retire().exit_code == 0
    (arq,) = site.api.arqs(vgpu(LARGE))
    site.api.expect(202, "PATCH", ARQS, {arq: bind_patch(site.api.deployable(GPU), new_uuid())})


def test_a_wiped_node_finds_its_units_in_the_ledger(site):
    plugin, kubelet, ids = with_vgpus(site)
    claim = plugin.allocate("job", plugin.advertised("dev-kvm")[5])
    plugin.prepare(claim)
    kubelet.allocate(VGPU, ids[3])
    kubelet.hold("vm", VGPU, ids[3:])
    plugin.step()
    plugin.step()
    before = held(site)
    assert sorted(before.values()) == ["job", "vm"]
    card = site.api.deployable(GPU)["uuid"]
    site.client.bind(new_uuid(), deployable_uuid=card, offer=SMALL, scheduler="kubernetes")
    plain = site.rig.bind(vgpu(SMALL))["vans"][0]["uuid"]

    damaged, lost = plugin.checkpoint_dir.iterdir()
    damaged.write_text("{")
    lost.unlink()
    plugin.restart(SMALL_VGPU)
    plugin.step(GRACE)
    assert held(site) == {**before, plain: None}
    assert list(kubelet.devices(VGPU)) == [ids[0], ids[1], ids[3]]
    kubelet.start_container(VGPU, ids[3])
    plugin.unprepare(claim)
    assert "job" not in held(site).values()


def test_each_allocate_gives_a_clean_unit_and_never_one_that_is_still_open(site, monkeypatch):
    plugin, kubelet, ids = with_vgpus(site)
    hardware = site.rig.hardware["one"]
    first = kubelet.allocate(VGPU, *ids)
    units = first["envs"]["MDEV_PCI_RESOURCE_ACCEL_LOCAL_SIM-4Q"].split(",")
    nodes = ["/dev/vfio/vfio", *(kube.group_node(hardware, unit) for unit in units)]
    assert first["devices"] == [
        {"host_path": n, "container_path": n, "permissions": "mrw"} for n in nodes
    ]
    assert kubelet.allocate(VGPU, *ids) == first  # As after an init container's.

    kubelet.start_container(VGPU, *ids)
    (second,) = kubelet.allocate(VGPU, ids[0])["envs"].values()
    assert set(mdevs(site)) == {second, *units[1:]} != set(units)
    monkeypatch.setattr(allocations, "ALLOCATE_TIMEOUT", 0.1)
    with hardware.held(units[1]):
        with pytest.raises(KubeError, match="still open"):
            kubelet.allocate(VGPU, ids[1])
        plugin.step()
        assert ids[1] not in kubelet.devices(VGPU)
    with pytest.raises(KubeError, match="has no device 'made-up-0' in accel"):
        kubelet.allocate(VGPU, "made-up-0")
    with pytest.raises(KubeError, match="is not allocated"):
        kubelet.start_container(VGPU, ids[1])

    kubelet.hold("vm", VGPU, ids[2:])
    site.client.force_release(van=units[3])
    plugin.step()
    assert [kubelet.devices(VGPU)[each]["health"] for each in ids[2:]] == ["Healthy", "Unhealthy"]
    with pytest.raises(KubeError, match="has been released"):
        kubelet.start_container(VGPU, ids[3])

    # After a reboot, the groups have other numbers, and the kubelet still has the old answer.
    link = plugin.sysfs / "bus/mdev/devices" / units[2] / "iommu_group"
    link.unlink()
    link.symlink_to("7")
    with pytest.raises(KubeError, match="may be another's"):
        kubelet.start_container(VGPU, ids[2])


def test_a_unit_is_released_after_the_grace_period_and_never_on_a_guess(site, monkeypatch):
    plugin, kubelet, ids = with_vgpus(site)
    (unit,) = kubelet.allocate(VGPU, ids[0])["envs"].values()
    kubelet.start_container(VGPU, ids[0])
    kubelet.hold("vm", VGPU, ids[:1])
    site.k8s.add("pods", kube.pod("vm", limits={VGPU: 1}, nodeName="one"))
    plugin.step()

    take_down(site)
    plugin.step(GRACE)
    assert health(kubelet) == ["Healthy", *["Unhealthy"] * 3]
    plugin.restart(SMALL_VGPU)
    kubelet.start_container(VGPU, ids[0])
    monkeypatch.setattr(allocations, "boot_id", lambda: "another")
    with pytest.raises(KubeError, match="502"):
        kubelet.start_container(VGPU, ids[0])
    take_down(site, None)

    def two_periods():
        plugin.step(GRACE)
        plugin.step(GRACE)
        return held(site)

    kubelet.stop()
    assert two_periods() == {unit: "vm"}
    kubelet.pods, site.k8s.outage = [], 503
    kubelet.start()
    assert two_periods() == {unit: "vm"}
    site.k8s.outage = None
    assert two_periods() == {unit: "vm"}
    assert health(kubelet) == ["Healthy"] * 4

    del site.k8s.objects["pods", "vm"]
    plugin.step()
    plugin.step(GRACE - 1)
    assert held(site) == {unit: "vm"}
    plugin.step(1)
    assert held(site) == {}


def test_the_device_plugin_serves_each_kind_of_handle_and_dra_the_rest(site):
    site.client.create_profile("gzip", [function("gzip")])
    fpga, core, tun = "example.org/gzip", "example.org/core", "example.org/tun"
    resources = f" {fpga} = fpga, Region @gzip", f"{core}=CUSTOM_CPU_CORE", f"{tun}=dev-net-tun"
    plugin = Plugin(site, "one", *resources)
    kubelet = plugin.kubelet
    offers = ("region", "fast", "dev-net-tun", "dev-kvm")
    assert [len(plugin.advertised(offer)) for offer in offers] == [0, 0, 0, 128]

    answer = kubelet.allocate(fpga, min(kubelet.devices(fpga)))
    (van,) = site.client.vans()
    address = "{domain}:{bus}:{device}.{function}".format(**van.info)
    assert answer["envs"] == {"PCI_RESOURCE_EXAMPLE_ORG_GZIP": address}
    assert van.bitstream["function_name"] == "gzip"
    name = min(kubelet.devices(tun))
    assert [each["host_path"] for each in kubelet.allocate(tun, name)["devices"]] == [
        "/dev/net/tun"
    ]

    numa = {i: each["topology"]["nodes"][0]["id"] for i, each in kubelet.devices(core).items()}
    assert sorted(numa.values()) == ["0", "0", "1", "1"]
    last, *_ = ids = sorted(numa, reverse=True)
    choices = [{"available": ids, "required": [last], "size": 2}, {"available": ids[:3], "size": 2}]
    for choice in kubelet.call(core, rpc.PREFER, {"containers": choices})["containers"]:
        assert [numa[each] for each in choice["ids"]] == [numa[last]] * 2
    (device,) = kubelet.allocate(core, last)["cdi_devices"]
    assert kube.cdi_devices(plugin.cdi)[device["name"]]["hooks"]

    site.api.expect(204, "POST", f"/v2/devices/{site.api.deployable('kvm')['device_uuid']}/disable")
    kubelet.hold("vpn", tun, [name])
    plugin.restart()  # Its units now go through DRA, but for the one that a pod has.
    assert (len(plugin.advertised("dev-net-tun")), plugin.advertised("dev-kvm")) == (99, [])
    assert name not in plugin.advertised("dev-net-tun")
    assert list(kubelet.devices(tun)) == [name]


def test_a_retype_is_acknowledged_only_when_no_claim_has_the_card(site):
    plugin = Plugin(site, "one")
    names = plugin.want(SMALL)
    assert (plugin.want(LARGE), plugin.advertised(SMALL)) == ([], [])
    site.pending("wanting", claimed="wanting")
    early = plugin.allocate("early", names[0])
    site.k8s.outage = 503
    plugin.step(GRACE)
    site.k8s.outage = None
    plugin.step()
    assert plugin.advertised(SMALL) == names

    del early["status"]
    site.rig.advance(70, step=35)
    plugin.step()
    plugin.step(GRACE / 3 - 1)
    assert plugin.advertised(SMALL) == plugin.advertised(LARGE) == []
    plugin.step(1)
    assert len(plugin.advertised(LARGE)) == 2

    # A scheduler that was later still: the card comes back for its claim.
    del site.k8s.objects["pods", "wanting"]
    late = plugin.allocate("late", names[0])
    assert f"not as {SMALL}" in plugin.prepare(late)["error"]
    plugin.step()
    plugin.step(GRACE)
    assert not plugin.prepare(late)["error"]


def test_a_device_plugins_retype_waits_for_the_nodes_status(site):
    plugin, kubelet, _ = with_vgpus(site)
    plugin.record["status"] = {"allocatable": {VGPU: "4"}}
    assert (plugin.want(LARGE), kubelet.devices(VGPU)) == ([], {})
    site.pending("wanting", claimed="wanting")
    plugin.step(GRACE)
    plugin.record["status"] = {"allocatable": {VGPU: "0"}}
    plugin.step(GRACE)
    assert plugin.advertised(LARGE) == []
    plugin.step(GRACE)
    assert len(plugin.advertised(LARGE)) == 2


def test_one_node_serves_a_pending_pod_and_a_claim_can_follow_it_to_another(site):
    site.rig.start_agent("two")
    one, two = Plugin(site, "one"), Plugin(site, "two")

    def offering(after=0):
        one.step(after)
        two.step()
        return [each.name for each in (one, two) if each.advertised(SMALL)]

    site.k8s.add("resourceclaims", kube.claim("job", kube.offer_is(SMALL)))
    site.k8s.add("resourceclaims", kube.claim("odd", 'device.attributes["accel.local"].no == 1'))
    site.pending("elsewhere", claimed="job", nodeSelector={"zone": "b"})
    site.pending("odd", claimed="odd")
    site.pending("huge", claimed="job", limits={"cpu": "500m"})
    one.record["status"] = {"allocatable": {"cpu": "400m"}}
    assert offering() == []
    site.pending("job", claimed="job")
    site.pending("sharer", claimed="job")
    assert offering() == offering(GRACE) == ["one"]
    offering(GRACE + 1)
    assert offering() == ["one", "two"]  # The pod did not go to the first.

    claim = one.allocate("job", one.advertised(SMALL)[0])
    one.prepare(claim)
    claim["status"] = two.allocate("other", two.advertised(SMALL)[0])["status"]
    assert not two.prepare(claim)["error"]
    one.unprepare(claim)
    assert [van.hostname for van in site.client.vans()] == ["two"]


def test_the_command_says_what_is_wrong(site, tmp_path):
    plugin = Plugin(site, "one")
    (tmp_path / "bad").write_text("clusters: [")
    good = ["--kubeconfig", str(plugin.kubeconfig), "--kubelet-dir", str(plugin.directory)]
    for words, why in [
        (["--resource", "accel.local/x"], "names no offer"),
        (["--resource", "Accel.local/x=y"], "'Accel.local/x' is not a resource name"),
        (["--project", "team"], "names no project"),
        (["--project", "Team=red"], "'Team' is not a namespace's name"),
        (["--project", "*=k8s-{name}"], "'k8s-{name}' is not a project"),
        (["--project", f"*={'x' * 200}{{namespace}}"], "at most 255"),
        (["--no-dra"], "name at least one --resource"),
        (["--kubeconfig", str(tmp_path / "bad")], "No usable Kubernetes credentials in"),
        (["--kubelet-dir", str(tmp_path / "none")], "is not a directory"),
        ([], "Another accel-kube is using"),
    ]:
        done = CliRunner().invoke(main, [*good, *words], env={"ACCEL_URL": site.url})
        assert done.exit_code
        assert why in done.output
