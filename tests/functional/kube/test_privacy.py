"""Whoever may make a claim gets neither accel-kube's bitstreams nor what its token is told."""

from contextlib import ExitStack, closing

import pytest

from accel.drivers import InUse
from accel.drivers.generic.mdev import MdevDriver
from accel.kube.errors import KubeError
from accel.sim import bitstreams
from tests.support.images import GlanceStandIn
from tests.support.kube import SMALL
from tests.support.kubelets import Plugin, Site
from tests.support.upgrade_check import upgrade_check

CONFIG = "enabled_drivers = mdev_driver, intel_fpga_driver\n"
IMAGE = "0b5e3c1a-7d52-4c0e-9a43-6f1d2b8e9c70"
HOLDER = "'secret-train' (pid 4194301)"


@pytest.fixture
def glance(tmp_path):
    with closing(GlanceStandIn(tmp_path)) as glance:
        yield glance


@pytest.fixture
def site(open_rig, glance):
    with ExitStack() as stack:
        rig = stack.enter_context(open_rig(CONFIG + glance.config))
        images = glance.adapter()
        record = {"id": IMAGE, "name": "secret", "visibility": "private", "owner": "red"}
        images.post("/v2/images", json={**record, "accel:function_name": "gzip"})
        images.put(f"/v2/images/{IMAGE}/file", data=bitstreams.build("gzip"))
        yield Site(rig, stack)


def claim_of(site, plugin, key="bitstream_id", value=IMAGE, source="FromClaim"):
    profile = site.api.profile({"resources:FPGA": "1", f"accel:{key}": value})
    claim = plugin.allocate("job", plugin.advertised("region")[0], parameters={"profile": profile})
    claim["status"]["allocation"]["devices"]["config"][0]["source"] = source
    return claim


@pytest.mark.parametrize(
    "named", [("bitstream_id", IMAGE), ("bitstream_name", "secret"), ("function_name", "gzip")]
)
def test_a_claim_gets_only_a_public_bitstream(site, glance, named):
    plugin = Plugin(site, "one")
    claim = claim_of(site, plugin, *named)

    assert "gets only public bitstreams" in plugin.prepare(claim)["error"]
    assert (site.client.vans(), glance.downloads) == ([], [])

    glance.records[IMAGE]["visibility"] = "public"
    assert not plugin.prepare(claim)["error"]


def test_an_admin_may_give_a_class_a_private_bitstream_which_a_claim_cannot_swap(site):
    plugin = Plugin(site, "one")
    claim = claim_of(site, plugin, source="FromClass")
    assert not plugin.prepare(claim)["error"]
    assert f"the private bitstream {IMAGE}" in upgrade_check(site.rig)
    plugin.unprepare(claim)

    claim = claim_of(site, plugin)
    of_class = {"driver": "accel.local", "parameters": {"profile": "harmless"}}
    config = claim["status"]["allocation"]["devices"]["config"]
    config.insert(0, {"source": "FromClass", "opaque": of_class})

    assert "gets only public bitstreams" in plugin.prepare(claim)["error"]


def test_an_admin_may_give_a_resource_a_private_bitstream(site):
    profile = site.api.profile({"resources:FPGA": "1", "accel:bitstream_id": IMAGE})
    kubelet = Plugin(site, "one", f"example.org/gzip=fpga,region@{profile}").kubelet

    kubelet.allocate("example.org/gzip", min(kubelet.devices("example.org/gzip")))

    assert [van.bitstream["id"] for van in site.client.vans()] == [IMAGE]


def test_a_pods_events_do_not_quote_the_reason_for_a_drain(site):
    plugin = Plugin(site, "one")
    claim = plugin.allocate("job", plugin.want(SMALL)[0])
    site.api.expect(204, "POST", "/v2/hosts/one/drain", {"reason": "secret incident"})

    error = plugin.prepare(claim)["error"]

    assert "host one is drained" in error
    assert "secret" not in error


def lose(site, monkeypatch):
    """Every unit is lost, for a reason that names a process."""

    def held(*_arguments):
        raise InUse(f"it is held by {HOLDER}")

    monkeypatch.setattr(MdevDriver, "prepare", held)
    with site.rig.hardware["one"].machine() as machine:
        machine.gpus[0].mdevs.clear()
    site.rig.advance(120, step=60)
    assert HOLDER in site.client.vans()[0].fault


def test_a_claims_events_do_not_name_a_process_of_the_host(site, monkeypatch):
    plugin = Plugin(site, "one")
    claim = plugin.allocate("job", plugin.want(SMALL)[0])
    plugin.prepare(claim)
    lose(site, monkeypatch)

    error = plugin.prepare(claim)["error"]

    assert "held by a process of the host" in error
    assert "secret" not in error


def test_nor_do_those_of_a_device_plugins_pod(site, monkeypatch, caplog):
    plugin = Plugin(site, "one", f"example.org/small={SMALL}")
    site.pending("wanting", limits={"example.org/small": 1})
    plugin.step()
    name = min(plugin.kubelet.devices("example.org/small"))
    plugin.kubelet.allocate("example.org/small", name)
    lose(site, monkeypatch)
    plugin.step()

    with pytest.raises(KubeError, match="held by a process of the host") as refusal:
        plugin.kubelet.start_container("example.org/small", name)

    assert "secret" not in str(refusal.value)
    assert HOLDER in caplog.messages[-1]
