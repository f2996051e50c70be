"""Claims and device plugin pods, through the real scheduler and kubelet."""

import json
from pathlib import Path

import pytest

from tests.kube.lab import CDI, CLAIMS, DESKTOP, DRA, FPGA, GPU, MIG_GPU, NODE, PODS, until
from tests.support import cdi, kube
from tests.support.api import function
from tests.support.kube import LARGE, SMALL
from tests.support.manual import commands

VARIABLE = "MDEV_PCI_RESOURCE_ACCEL_LOCAL_SIM_DESK-2Q"


def mdevs_of(k8s, name, container="main"):
    (line,) = (each for each in k8s.output(name, container) if each.startswith(f"{VARIABLE}="))
    return line.partition("=")[2].split(",")


def owners(lab):
    return {van["uuid"]: (van["attachment"] or {}).get("guest") for van in lab.vans()}


def containers(k8s, *names):
    statuses = (k8s.pod(name)["status"]["containerStatuses"][0] for name in names)
    return [(each["containerID"], "running" in each["state"]) for each in statuses]


def start_both(lab, k8s):
    """A pod of each sort, running. Returns their VANs' owners."""
    uid = lab.run_claim("claiming", SMALL)
    k8s.create(kube.pod("vm", limits={DESKTOP: 1}))
    until(lambda: k8s.is_running("claiming") and k8s.is_running("vm"))
    expected = {lab.vans(uid)[0]["uuid"]: "claiming", mdevs_of(k8s, "vm")[0]: "vm"}
    until(lambda: owners(lab) == expected)
    return expected


def test_the_example_claim_becomes_a_van_and_a_cdi_file_and_is_released(lab, k8s):
    k8s.apply("examples/vgpu.yaml")
    until(lambda: k8s.is_running("vgpu"))

    (claim,) = k8s.items(CLAIMS)
    binding = lab.api.get(f"/v2/bindings/{claim['metadata']['uid']}")
    (van,) = binding["vans"]
    assert (binding["instance_uuid"], van["state"]) == (claim["metadata"]["uid"], "Ready")
    assert van["attachment"]["guest"] == claim["metadata"]["name"]
    assert lab.hardware.mdevs() == {van["uuid"]: SMALL}
    ((cdi_id, edits),) = kube.cdi_devices(CDI).items()
    assert cdi_id in Path("/var/lib/kubelet/dra_manager_state").read_text()
    nodes = [each["path"] for each in edits["deviceNodes"]]
    assert nodes == ["/dev/vfio/vfio", kube.group_node(lab.hardware, van["uuid"])]
    (mount,) = edits["mounts"]
    assert mount["containerPath"].endswith(
        "/resourceclaimtemplates/gpu/gpu/accel.local-metadata.json"
    )
    (device,) = json.loads(Path(mount["hostPath"]).read_text())["requests"][0]["devices"]
    assert device["attributes"] == {"mdevUUID": {"string": van["uuid"]}}

    k8s.delete("vgpu")
    until(lambda: lab.api.get(f"/v2/vans/{van['uuid']}")["state"] == "Released")


def test_a_pod_gets_kubevirts_variable_and_nodes_and_the_next_one_gets_clean_units(lab, k8s):
    look = kube.container("look", {DESKTOP: 1}, "exit")
    k8s.create(kube.pod("first", limits={DESKTOP: 2}, initContainers=[look]))
    first = mdevs_of(k8s, "first")
    assert lab.hardware.mdevs() == dict.fromkeys(first, "desk")
    assert mdevs_of(k8s, "first", "look")[0] in first
    groups = {Path(kube.group_node(lab.hardware, mdev)).name for mdev in first}
    assert {*groups, "vfio"} <= set(k8s.output("first"))
    until(lambda: owners(lab) == dict.fromkeys(first, "first"))

    k8s.create(kube.pod("second", limits={DESKTOP: 2}))
    until(lambda: k8s.is_unschedulable("second"))
    k8s.delete("first")
    second = mdevs_of(k8s, "second")
    assert not set(first) & set(second)
    assert lab.hardware.mdevs() == dict.fromkeys(second, "desk")
    assert not k8s.advertised("0000:af:00.0")


@pytest.mark.short
def test_restarts_of_the_kubelet_and_of_the_plugin_lose_nothing(lab, k8s):
    held = start_both(lab, k8s)
    before, files = containers(k8s, "claiming", "vm"), kube.cdi_devices(CDI)
    assert len(files) == 1

    lab.plugin.kill()
    lab.plugin.launch()
    lab.plugin.wait_for(f"registered {DESKTOP}")
    lab.service("stop", "kubelet")
    lab.service("start", "kubelet")

    lab.run_claim("later", SMALL)
    until(lambda: k8s.is_running("later"))
    k8s.create(kube.pod("later-vm", limits={DESKTOP: 1}))
    assert mdevs_of(k8s, "later-vm")[0] not in held
    assert containers(k8s, "claiming", "vm") == before
    assert held.items() <= owners(lab).items()
    assert held.keys() < lab.hardware.mdevs().keys()
    assert files.items() < kube.cdi_devices(CDI).items()
    assert (k8s.advertised(GPU), k8s.allocatable(DESKTOP)) == ([SMALL] * 4, "2")


def test_types_never_mix_and_a_pod_pending_on_another_is_served(lab, k8s):
    def settled(*running):
        assert len(set(lab.hardware.mdevs().values())) <= 1
        assert len(set(k8s.advertised(GPU))) <= 1
        return [name for name in running if k8s.is_running(name)]

    offers = {"small-0": SMALL, "large-0": LARGE, "small-1": SMALL, "large-1": LARGE}
    for name, offer in offers.items():
        lab.run_claim(name, offer)
    until(lambda: len(settled(*offers)) == 2)
    first = settled(*offers)
    (offer,) = {offers[name] for name in first}
    assert list(lab.hardware.mdevs().values()) == [offer] * 2
    waiting = [name for name in offers if name not in first]
    until(lambda: all(map(k8s.is_unschedulable, waiting)))

    k8s.delete(*first)
    until(lambda: settled(*waiting) == waiting)
    assert list(lab.hardware.mdevs().values()) == [offers[waiting[0]]] * 2


def test_slow_programming_outlasts_the_kubelets_call(lab, k8s):
    lab.api.expect(
        201, "POST", "/v2/device_profiles", [{"name": "gzip", "groups": [function("gzip")]}]
    )
    with lab.hardware.fault("/dev/dfl-fme.*", "hang"):
        k8s.apply("examples/fpga.yaml")
        until(lambda: "Still preparing" in k8s.events("gzip"))
        claimed = {van["uuid"] for van in lab.vans()}
    until(lambda: k8s.is_running("gzip"))

    vans = {van["type"]: van for van in lab.vans()}
    assert {van["uuid"] for van in vans.values()} == claimed
    assert vans["PCI"]["bitstream"]["function_name"] == "gzip"
    assert lab.hardware.fpga(FPGA).loads == 1
    assert vans["PCI"]["numa_node"] == vans["CPUSET"]["numa_node"] == 1
    hooks = [hook for edits in kube.cdi_devices(CDI).values() for hook in edits["hooks"]]
    assert sorted(hook["args"][3] for hook in hooks) == ["accel-cpuset", "accel-nodes"]


@pytest.mark.short
def test_the_cuda_example_gets_a_card_on_its_driver_and_the_libraries(lab, k8s):
    script = commands("docs/guides/kubernetes.md", "Set a quota", "Run CUDA in a pod")
    shown = lab.shell.run(script).stdout

    quota = lab.api.get("/v2/quotas/default")
    lab.api.expect(204, "DELETE", "/v2/quotas/default")
    assert (quota["limits"], quota["held"]["cards"]) == ({"cards": 2}, 1)
    (van,) = lab.vans()
    assert van["uuid"][:8] in shown
    assert (van["offer"], van["type"]) == ("container", "DEVICE_NODE")
    ids, state = kube.cdi_devices(CDI), Path("/var/lib/kubelet/dra_manager_state").read_text()
    assert [each in state for each in ids] == [True, True]
    container = cdi.Container(CDI, *ids)
    is_second = van["deployable_uuid"] == lab.api.deployable(MIG_GPU)["uuid"]
    assert container.card_nodes == {"/dev/nvidia1" if is_second else "/dev/nvidia0"}
    assert "nvidia-smi" in container.mounts


def test_a_claim_deleted_while_the_plugin_is_down_is_freed(lab, k8s):
    lab.run_claim("gone", SMALL)
    until(lambda: k8s.is_running("gone"))
    lab.plugin.kill()
    k8s.call("DELETE", f"{PODS}/gone?gracePeriodSeconds=0")
    k8s.call("DELETE", f"{CLAIMS}/gone")
    until(lambda: not k8s.items(CLAIMS))
    # A kubelet that has lost its record of the claim will never unprepare it.
    lab.service("stop", "kubelet")
    Path("/var/lib/kubelet/dra_manager_state").unlink()
    lab.service("start", "kubelet")
    assert len(lab.vans()) == 1

    lab.plugin.launch()
    until(lambda: not lab.vans())


def test_outages_of_either_api_take_nothing_from_running_pods(lab, k8s):
    held = start_both(lab, k8s)
    before = containers(k8s, "claiming", "vm")

    lab.accel.kill()
    until(lambda: k8s.allocatable(DESKTOP) == "1")
    lab.run_claim("later", SMALL)
    k8s.create(kube.pod("later-vm", limits={DESKTOP: 1}))
    until(lambda: "answered 502" in k8s.events("later") and k8s.is_unschedulable("later-vm"))
    lab.accel.start()
    until(lambda: k8s.is_running("later") and k8s.is_running("later-vm"))
    k8s.delete("later", "later-vm")
    until(lambda: owners(lab) == held)

    lab.service("stop", "kube-apiserver")
    try:
        lab.plugin.stop()
        lab.plugin.launch()
        lab.plugin.wait_for("Cannot look for deleted claims: No answer from the Kubernetes API")
        assert owners(lab) == held
    finally:
        lab.service("start", "kube-apiserver")
    lab.plugin.wait_for("Can look for deleted claims again")
    assert "Traceback" not in lab.new_log()  # A starting API server may answer 403.
    assert owners(lab) == held
    assert containers(k8s, "claiming", "vm") == before


def test_the_account_reaches_only_what_it_needs(lab):
    def dry_run(node, driver="accel.local"):
        pool = {"name": "other", "generation": 1, "resourceSliceCount": 1}
        spec = {"driver": driver, "nodeName": node, "pool": pool}
        body = {"metadata": {"name": "other"}, "spec": spec}
        return lab.account.send("POST", f"{DRA}/resourceslices?dryRun=All", body)

    assert dry_run(NODE).status_code == 201
    for reply in (dry_run("another"), dry_run(NODE, "example.org")):
        assert "only the slices of accel.local on its own node" in reply.json()["message"]
    assert lab.account.send("GET", "/api/v1/namespaces/accel/secrets").status_code == 403
    assert lab.account.send("POST", PODS, kube.pod("no")).status_code == 403
