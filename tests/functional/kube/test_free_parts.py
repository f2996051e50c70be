"""Pods share a MIG card in several sizes, and none loses what it has been given."""

import pytest

from accel.sim import toolkit
from accel.sim.cards.nvidia import NvidiaGpu
from accel.sim.machine import Machine
from tests.support import kube
from tests.support.kubelets import GRACE, Plugin

ONE, TWO, THREE = "mig-1g.10gb", "mig-2g.20gb", "mig-3g.40gb"


@pytest.fixture
def site(site_of):
    return site_of(Machine(nvidia=[NvidiaGpu(model="h100", address="0000:41:00.0")]))


def start(site, *resources):
    plugin = Plugin(site, "one", *resources)
    spec = toolkit.install(plugin.host_root / "etc/cdi")
    spec.write_text(spec.read_text().replace(str(plugin.host_root), ""))
    return plugin


def wait_for(plugin, offer):
    """A pod is pending on the offer until a retype has had time to end."""
    name = f"for-{offer}"
    plugin.site.k8s.add("resourceclaims", kube.claim(name, kube.offer_is(offer)))
    plugin.site.pending(name, claimed=name)
    for seconds in (0, GRACE / 3):
        plugin.step(seconds)
    del plugin.site.k8s.objects["pods", name]
    return plugin.advertised(offer)


def run(plugin, name, *devices):
    claim = plugin.allocate(name, *devices)
    assert plugin.prepare(claim)["error"] == ""
    return claim


def held(site):
    return sorted(van.offer for van in site.client.vans())


def test_the_free_part_becomes_another_size_while_the_claims_device_stays_listed(site):
    plugin = start(site)
    used = wait_for(plugin, ONE)[3]
    run(plugin, "small", used)
    before = site.client.vans()

    (large,) = wait_for(plugin, THREE)

    assert (plugin.advertised(ONE), site.client.vans()) == ([used], before)
    run(plugin, "large", large)
    (middle,) = wait_for(plugin, TWO)
    run(plugin, "middle", middle)
    assert held(site) == [ONE, TWO, THREE]
    assert [plugin.advertised(each) for each in (ONE, THREE)] == [[used], [large]]


def test_a_claim_that_is_allocated_but_not_prepared_keeps_the_free_part(site):
    plugin = start(site)
    names = wait_for(plugin, THREE)
    run(plugin, "first", names[0])
    slow = plugin.allocate("slow", *names[1:])

    assert wait_for(plugin, ONE) == []

    assert (plugin.advertised(THREE), plugin.prepare(slow)["error"]) == (names, "")


@pytest.mark.parametrize("allocated_again", [False, True])
def test_a_device_of_the_former_type_keeps_its_room_until_nobody_can_get_it(site, allocated_again):
    plugin = start(site)
    first, second = wait_for(plugin, THREE)
    claim = run(plugin, "large", first)
    small = wait_for(plugin, ONE)
    assert plugin.unprepare(claim) == {"error": ""}
    del site.k8s.objects["resourceclaims", "large"]
    late = plugin.allocate("late", first) if allocated_again else None

    plugin.step()
    assert (plugin.advertised(THREE), plugin.advertised(ONE)) == ([], small)
    assert not [name for name in kube.cdi_devices(plugin.cdi) if name.endswith(first)]
    plugin.restart()
    for _ in range(2):
        plugin.step(GRACE / 3)

    if late:
        (old,) = site.client.vans()
        assert plugin.prepare(late)["error"] == ""
        assert old.uuid not in {van.uuid for van in site.client.vans()}
        run(plugin, "rest", *small)
    else:
        assert (held(site), len(plugin.advertised(ONE))) == ([], 7)
        assert "not as" in plugin.prepare(plugin.allocate("stale", second))["error"]


def test_the_next_pod_on_a_plugins_device_takes_no_room_from_the_new_type(site):
    resource = "example.org/slice"
    plugin = start(site, f"{resource}={ONE}")
    kubelet = plugin.kubelet
    site.pending("wanting", limits={resource: 1})
    plugin.step()
    del site.k8s.objects["pods", "wanting"]
    first, *others, last = kubelet.devices(resource)
    kubelet.allocate(resource, first, *others, last)
    kubelet.start_container(resource, first, last)
    kubelet.hold("old", resource, [first, last])  # They have the slices at the card's two ends.
    for seconds in (0, GRACE, 0):
        plugin.step(seconds)

    middles = wait_for(plugin, TWO)
    assert len(middles) == 2
    health = {name: each["health"] for name, each in kubelet.devices(resource).items()}
    assert health == {first: "Healthy", last: "Healthy"}

    for _ in range(2):
        kubelet.allocate(resource, last)
        kubelet.start_container(resource, last)
    plugin.step()
    assert plugin.advertised(TWO) == middles
    run(plugin, "middle", middles[0])
    kubelet.allocate(resource, last)
    run(plugin, "another", middles[1])
    assert held(site) == [ONE, ONE, TWO, TWO]
