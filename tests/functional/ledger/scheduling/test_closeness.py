"""Closeness and affinity through the API: between hosts, for parts of cards, and in refusals."""

from dataclasses import replace
from unittest.mock import Mock

import pytest

from accel.model.hardware import Deployable, Offer
from accel.model.scheduling import planner
from tests.support import gpu_fleet
from tests.support.gpu_fleet import gpu_address, gpus, nic_address, nics, server
from tests.support.rig import Rig


@pytest.fixture
def rig(tmp_path):
    made = Rig(tmp_path)
    yield made
    made.close()


def take(rig, host, group, *addresses):
    for address in addresses:
        uuid = rig.api.deployable(f"{host}_{address}")["uuid"]
        assert rig.api.try_bind(group, deployable_uuid=uuid).status == 202


def test_a_host_with_a_near_nic_beats_a_fuller_one_without(rig):
    for host in ("full", "idle"):
        gpu_fleet.report(rig, host, server(["l40s"] * 4))
    take(rig, "full", gpus(), *map(gpu_address, (0, 2, 3)))
    take(rig, "full", nics(), *map(nic_address, (1, 2, 3)))

    assert rig.api.try_bind(gpus(), nics()).json["hostname"] == "idle"


def test_packing_decides_between_hosts_whose_gpus_are_all_linked(rig):
    for host in ("idle", "scattered"):
        gpu_fleet.report(rig, host, server(["h100"] * 4, "switched"))
    take(rig, "scattered", gpus(), gpu_address(0), gpu_address(3))

    assert rig.api.try_bind(gpus(2)).json["hostname"] == "scattered"


def test_a_refusal_of_many_copies_is_short_and_names_the_stored_group(rig):
    gpu_fleet.report(rig, "one", server(["l40s"] * 7))

    alone, after_nics = rig.api.try_bind(gpus(8)), rig.api.try_bind(nics(2), gpus(8))

    assert alone.json["reasons"][0] == "no host has 8 free cards"
    assert len(alone.json["reasons"]) == 2
    (reason,) = after_nics.json["reasons"]
    assert " and 6 more, group 1: " in reason


def offers(reply):
    assert reply.status == 202, reply.body
    return [van["offer"] for van in reply.json["vans"]]


def test_gpus_in_any_form_are_whole_cards_if_they_must_be_linked(rig):
    gpu_fleet.report(rig, "one", server(["h100"] * 2, "switched"))

    assert offers(rig.api.try_bind(gpus(2, "GPU", affinity="nvlink"))) == ["whole"] * 2


def test_the_largest_mig_slices_do_not_pass_for_linked_cards(rig):
    gpu_fleet.report(rig, "one", server(["h100"] * 2, "partitioned"))

    assert offers(rig.api.try_bind(gpus(2, "GPU", min_memory="80G"))) == ["whole"] * 2


def test_vgpus_that_must_be_linked_have_a_card_each(rig):
    offer = Offer(name="half", resource_class="VGPU", handle_type="MDEV", draws={"memory": 1})
    full = replace(offer, name="full", draws={"memory": 2})
    for host, types in (("halves", (offer,)), ("one", (offer, full))):
        card = Deployable(name="", offers=types, counters={"memory": 2})
        devices = server(["a100"] * 2, "pairs", with_nics=False)
        gpu_fleet.report(rig, host, [replace(each, deployables=(card,)) for each in devices])
    linked = gpus(2, "VGPU", affinity="nvlink")

    assert "with the card's links" in rig.api.try_bind(linked, hostname="halves").fault
    assert offers(rig.api.try_bind(linked)) == ["full"] * 2


def test_a_refusal_claims_no_more_than_the_request_allowed(rig):
    gpu_fleet.report(rig, "linked", server(["h100"] * 4, "switched"))
    gpu_fleet.report(rig, "plain", server(["l40s"] * 2))

    def reason(group, **fields):
        return rig.api.try_bind(group, **fields).json["reasons"][0]

    assert reason(gpus(4), numa_node=0) == "on NUMA node 0, no host has 4 free cards"
    on_one = rig.api.try_bind(gpus(4), numa_policy="required")
    assert "within one NUMA node, no host has 4 free cards" in on_one.fault
    by_model = reason(gpus(2, model="L40S", affinity="nvlink"))
    assert by_model == "no host has 2 free matching GPUs on one NVLink island"
    uuid = rig.api.deployable(f"plain_{gpu_address(0)}")["uuid"]
    assert "no host" not in reason(gpus(2), deployable_uuid=uuid)


def test_a_bind_that_meets_no_other_does_not_plan_again_under_the_lock(rig, monkeypatch):
    gpu_fleet.report(rig, "one", server(["h100"] * 2, "switched"))
    plan_host = Mock(wraps=planner.plan_host)
    monkeypatch.setattr(planner, "plan_host", plan_host)

    assert rig.api.try_bind(gpus(2), nics(2)).status == 202
    assert plan_host.call_count == 1
