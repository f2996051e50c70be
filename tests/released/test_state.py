"""All that the released version has stored opens whole, on each database."""

import json
import shutil
import tempfile
from collections import Counter
from contextlib import ExitStack, closing
from pathlib import Path

import pytest

from accel.sim import bitstreams
from tests.released import installing, write_state
from tests.released.comparing import changes
from tests.released.write_state import CONFIG, RESOURCE
from tests.support import kube, kubelets
from tests.support.api import Api, new_uuid, vgpu
from tests.support.hardware import OFS, PAC
from tests.support.processes import Process, free_port
from tests.support.rig import Rig
from tests.support.servers import SERVERS, scratch_database
from tests.support.usage import usage_of_next_hour

HOSTS = ("one", "two")


@pytest.fixture(params=["sqlite", *SERVERS])
def upgraded(request):
    """The present API and conductor on the released version's state, and what that one knew."""
    with ExitStack() as stack:
        # pytest's own folders are too deep for the kubelet's sockets.
        directory = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        on_server = request.param != "sqlite"
        url = [stack.enter_context(scratch_database(request.param))] if on_server else []
        script = installing.BIN / "python", "-P", write_state.__file__
        installing.call(*script, directory, *url, PYTHONPATH=str(installing.HOME))
        rig = stack.enter_context(closing(Rig(directory, *url, config=CONFIG)))
        yield rig, json.loads((directory / "known.json").read_text()), stack


def contents(directory, pattern):
    return {path: path.read_bytes() for path in directory.glob(pattern) if path.is_file()}


def cards(rig):
    """The simulated cards, with their units, their data and how often each was reset or loaded."""
    files = (rig.directory / "agents" / host / "machine.json" for host in HOSTS)
    return [json.loads(file.read_text()) for file in files]


def states(api):
    return {van["uuid"]: (van["state"], van["info"]) for van in api.all("vans")}


def test_everything_is_as_it_was_and_can_be_carried_on(upgraded):
    rig, known, stack = upgraded
    api, made = rig.api, known["bindings"]

    # The database and the bitstream directory.
    assert changes(write_state.answers(api), known["answers"]) == []

    held = Counter(van["instance_uuid"] for van in api.all("vans"))
    used = usage_of_next_hour(rig, "instance")
    assert {instance: units for instance, (_, units) in used.items()} == held

    # The journals: agents that start touch no card, and lose no unit.
    hardware_before, vans_before = cards(rig), states(api)
    images = contents(rig.directory, "bitstreams/*") | contents(rig.directory, "agents/*/cache/*")
    rig.lose = lambda message: True
    for host in HOSTS:
        rig.start_agent(host)
    assert changes(cards(rig), hardware_before) == []
    assert {path: path.read_bytes() for path in images} == images
    assert not list(rig.directory.glob("agents/*/journal/*.damaged"))
    rig.lose = lambda message: False
    rig.advance(10)
    started = made["started"]["vans"][0]["uuid"]
    assert api.binding(made["started"])["state"] == "Bound"
    assert states(api) | {started: None} == vans_before | {started: None}
    assert [each["foreign"] for each in api.all("deployables") if each["foreign"]] == []

    # The upgraded agent names the model, and states the share, of what was bound before.
    (van,) = api.binding(made["slice"])["vans"]
    line = f"{van['instance_uuid']} {van['product_name']}"
    assert usage_of_next_hour(rig, "instance,model")[line] == (round(1 / 7, 6), 1)

    # After a reboot, the journal and the cache alone bring the units back.
    one, moved = rig.hardware["one"], rig.directory / "moved"
    mdevs = one.mdevs().keys() - {made["withheld"]["vans"][0]["uuid"]}
    rig.stop_agent("one")
    with one.machine() as machine:
        machine.reboot()
    shutil.move(rig.bitstreams, moved)
    rig.start_agent("one")
    shutil.copytree(moved, rig.bitstreams, dirs_exist_ok=True)
    rig.advance(10)
    assert one.mdevs().keys() == mdevs
    functions = [one.fpga(PAC).function, one.fpga(OFS).function]
    assert functions == [bitstreams.function_id("sort"), bitstreams.function_id("gzip")]
    assert {state for state, _ in states(api).values()} == {"Ready"}
    with one.machine() as machine:
        assert machine.drives[0].data == {1: "a tenant's"}

    carry_on_with_kubernetes(rig, known["kubernetes"], stack)

    for instance in {van["instance_uuid"] for van in api.all("vans")}:
        api.expect(204, "DELETE", f"/v2/accelerator_requests?instance={instance}&force=true")
    rig.advance(10)
    assert (api.all("vans"), one.mdevs(), usage_of_next_hour(rig)) == ([], {}, {})
    with one.machine() as machine:
        assert machine.drives[0].data == {1: ""}
    rig.bind(vgpu("simgpu-large", 2), write_state.DRIVE, hostname="one")


def carry_on_with_kubernetes(rig, known, stack):
    """accel-kube reads its records, rather than making new ones from the ledger."""
    directory, claim = rig.directory / "k", known["claim"]
    leases = contents(directory, "plugins/accel.local/leases/*.json")
    devices, vans = kube.cdi_devices(directory / "cdi"), states(rig.api)
    assert (len(leases), bool(devices)) == (2, True)
    site = kubelets.Site(rig, stack)
    site.k8s.objects["resourceclaims", "job"] = claim

    plugin = write_state.start_plugin(site, directory)
    plugin.kubelet.pods += known["pods"]
    plugin.step(after=2 * kubelets.GRACE)

    for path, text in leases.items():
        assert changes(json.loads(path.read_bytes()), json.loads(text)) == []
    assert plugin.prepare(claim) == known["prepared"]
    rewritten = kube.cdi_devices(plugin.cdi)
    for edits in rewritten.values():  # All that they gain is the check of their nodes.
        assert [hook["args"][3] for hook in edits.pop("hooks")] == ["accel-nodes"]
    assert (rewritten, states(rig.api)) == (devices, vans)
    (held,) = known["pods"][0]["containers"][0]["devices"][0]["ids"]
    assert plugin.kubelet.devices(RESOURCE)[held]["health"] == "Healthy"

    assert plugin.unprepare(claim) == {"error": ""}
    plugin.kubelet.pods.clear()
    for _ in range(3):
        plugin.step(after=kubelets.GRACE)
    assert rig.api.all("vans", "hostname=two") == []


def test_accel_serve_carries_on_in_the_released_state_directory(tmp_path):
    port, state = free_port(), tmp_path / "state"
    options = ("serve", "--simulate", "--port", port, "--state-dir", state)
    with ExitStack() as stack:

        def serve(program):
            process = Process(tmp_path / "serve.log", program, *options)
            stack.callback(process.kill)
            process.wait_for("accel is serving")
            return process

        old = serve(installing.BIN / "accel")
        token = {"X-Auth-Token": (state / "token").read_text().strip()}
        api = Api(f"http://127.0.0.1:{port}", token)
        crypto = {"resources:FPGA": "1", "accel:function_name": "crypto"}
        binding = api.try_bind(vgpu("simgpu-small"), crypto, wait=60).json
        assert binding["state"] == "Bound"
        before = states(api)
        old.stop()

        serve("accel")

        assert (api.binding(binding)["state"], states(api)) == ("Bound", before)
        api.release(binding)
        again = {"device_profile_name": binding["device_profile_name"], "instance_uuid": new_uuid()}
        assert api.try_bind(wait=60, **again).json["state"] == "Bound"

        # Another user's queued request does not break the released client.
        queued = api.try_bind(*[vgpu("simgpu-small")] * 16, queue=True).json
        service = {"ACCEL_URL": f"http://127.0.0.1:{port}", "ACCEL_TOKEN": token["X-Auth-Token"]}
        listed = installing.call(installing.BIN / "accel", "binding", "list", **service)
        assert f"{queued['uuid']}  Queued" in listed
