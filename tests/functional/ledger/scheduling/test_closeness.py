"""Closeness between hosts, and the refusal of many copies."""

import pytest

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
