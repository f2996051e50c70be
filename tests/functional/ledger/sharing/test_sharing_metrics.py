"""The metrics for projects, the queue and leases, and the one for each VAN."""

import pytest
from prometheus_client.parser import text_string_to_metric_families

from accel.ledger.reporting import metrics
from accel.sim.cards.nvidia import NvidiaGpu
from accel.sim.machine import Machine
from tests.support import queue
from tests.support.api import vgpu
from tests.support.metrics import above_zero, scrape
from tests.support.nvidia import CONTAINER, WHOLE, card_of, mig, mig_card
from tests.support.quotas import over_quota, set_quota

pytestmark = pytest.mark.short
SMALL = vgpu("simgpu-small")


def van_labels(api):
    text = api.expect(200, "GET", "/metrics/vans").body.decode()
    samples = (s for family in text_string_to_metric_families(text) for s in family.samples)
    return {each.labels["van"]: each.labels for each in samples if each.name == "accel_van_info"}


def test_each_held_van_has_the_labels_by_which_dcgm_exporter_names_its_gpu(open_rig):
    cards = [mig_card(), *(NvidiaGpu(address=f"0000:4{n}:00.0", model="t4") for n in (2, 3))]
    with open_rig("enabled_drivers = nvidia_gpu_driver, fake_driver\n", hosts=()) as rig:
        rig.start_agent(machine=Machine(nvidia=cards))
        uuids = [each["std_board_info"] for each in rig.api.all("devices")]
        rig.release(rig.bind(mig("1G_5GB")))
        binding = rig.bind(
            mig("1G_5GB", 2), WHOLE, CONTAINER, {"resources:FPGA": "1"}, project_id="red"
        )
        rig.advance(70, step=35)  # An inspection finds that the card on VFIO hides its UUID.
        seen, instances = van_labels(rig.api), card_of(rig).instances
        assert "accel_van_info" not in scrape(rig.api)

    *slices, whole, container, fpga = (seen.pop(van["uuid"]) for van in binding["vans"])
    assert seen == {}
    assert fpga == {
        "van": binding["vans"][-1]["uuid"],
        "instance_uuid": binding["instance_uuid"],
        "project": "red",
        "host": "one",
        "resource_class": "FPGA",
        "model": "FPGA",
    }
    assert whole.keys() == container.keys() == {*fpga, "UUID"}
    assert (whole["model"], container["UUID"]) == ("Tesla T4", binding["vans"][3]["info"]["uuid"])
    gpus = slices[0], whole, container
    found = [n for each in gpus for n, info in enumerate(uuids) if each["UUID"] in info]
    assert sorted(found) == [0, 1, 2]
    assert {(each["GPU_I_ID"], each["mig_uuid"]) for each in slices} == {
        (str(each.id), each.uuid) for each in instances
    }


def test_holdings_and_limits_are_shown_only_to_those_who_may_see_the_project(rig, api):
    red = 'red"} 1\\ \u202e'
    set_quota(api, {"cards": 0.5, "PGPU": 2, "max_duration": 60}, "blue")
    blue_van, _ = (rig.bind(SMALL, project_id=each)["vans"][0] for each in ("blue", red))
    over_quota(api.try_bind(vgpu("simgpu-small", 2), project_id="blue"))
    metrics.flush_counters(rig.ledger)

    seen = scrape(api.with_headers({"X-Roles": "service", "X-Project-Id": "monitoring"}))
    blue = {"cards blue": 0.25, "PGPU blue": 0, "VGPU blue": 1}
    escaped = r'red"} 1\\ \u202e'
    assert seen["accel_project_held"] == blue | {f"cards {escaped}": 0.25, f"VGPU {escaped}": 1}
    assert seen["accel_project_limit"] == {"cards blue": 0.5, "PGPU blue": 2}
    assert above_zero(seen["accel_bind_refusals_total"]) == {"over_quota": 1}
    assert {each["project"] for each in van_labels(api).values()} == {"blue", escaped}
    manager = api.with_headers({"X-Roles": "manager", "X-Project-Id": "blue"})
    assert scrape(manager)["accel_project_held"] == blue
    assert van_labels(manager).keys() == {blue_van["uuid"]}


def test_the_queue_shows_its_length_its_age_and_the_cards_that_it_holds_back(open_rig):
    def figures():
        names = "queued_bindings", "queue_oldest_seconds", "held_back_cards"
        seen = scrape(rig.api)
        return [seen[f"accel_{name}"][""] for name in names]

    with open_rig(queue.CONFIG, hosts=()) as rig:
        queue.add_host(rig, "one", 2)
        first = rig.bind(queue.HALF)
        assert figures() == [0, 0, 0]
        queue.enqueue(rig, queue.CARD, queue.CARD)
        queue.conduct(rig, 100)
        second = queue.enqueue(rig, queue.CARD, queue.CARD)
        queue.conduct(rig, 20)
        assert figures() == [2, 120, 2]
        queue.release(rig, second, first)
        assert figures() == [0, 0, 0]


def test_overdue_leases_are_counted_until_they_are_released(rig, api):
    def overdue_after(seconds):
        rig.advance(seconds)
        rig.run("leases")
        rig.settle()
        return scrape(api)["accel_overdue_leases"][""]

    path = f"/v2/vans/{rig.bind(SMALL, duration=40)['vans'][0]['uuid']}/attachment"
    api.expect(204, "PUT", path, {"hypervisor": "libvirt", "guest": "g", "address": "0000:01:00.0"})
    assert [overdue_after(30), overdue_after(15)] == [0, 1]
    api.expect(204, "DELETE", path)
    assert overdue_after(2) == 0
