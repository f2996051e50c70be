"""A profile whose units fit together is bound, whatever the order of its groups."""

import itertools
import re
from contextlib import closing

import pytest

from accel.drivers.contract.nvml import MigProfile
from accel.sim.machine import Machine
from tests.support.api import ARQS, bind_patch, new_uuid
from tests.support.nvidia import CARD, mig_card
from tests.support.rig import Rig

BALANCED = {"1G_5GB": 2, "2G_10GB": 1, "3G_20GB": 1}
"""NVIDIA's `all-balanced` layout of an A100. It fits only with the 3g instance on slices 4 to 7."""
PROFILES = (
    MigProfile(19, "1g.5gb", 7, 1, tuple(range(7))),
    MigProfile(14, "2g.10gb", 3, 2, (0, 2, 4)),
    MigProfile(9, "3g.20gb", 2, 4, (0, 4)),
    MigProfile(5, "4g.20gb", 1, 4, (0,)),
    MigProfile(0, "7g.40gb", 1, 8, (0,)),
)


def mig(name):
    return {"resources:CUSTOM_MIG": str(BALANCED[name]), f"trait:CUSTOM_MIG_{name}": "required"}


@pytest.fixture
def rig(tmp_path):
    with closing(Rig(tmp_path, config="[agent]\nenabled_drivers = nvidia_gpu_driver\n")) as made:
        made.start_agent(machine=Machine(nvidia=[mig_card(mig=True, profiles=PROFILES)]))
        yield made


def starts(rig):
    with rig.hardware["one"].machine() as machine:
        return sorted(each.start for each in machine.nvidia[0].instances)


@pytest.mark.parametrize("order", list(itertools.permutations(BALANCED)), ids="-".join)
def test_the_balanced_layout_binds_as_one_profile(rig, order):
    profile = rig.api.profile(*map(mig, order))
    assert rig.api.get(f"/v2/candidates?device_profile_name={profile}")["candidates"]

    rig.bind(device_profile_name=profile)

    assert starts(rig) in ([0, 1, 2, 4], [0, 2, 3, 4])


def test_the_balanced_layout_binds_as_requests_of_one_patch(rig):
    arqs = rig.api.arqs(*map(mig, BALANCED))
    patch = bind_patch(rig.api.deployable(CARD), new_uuid())

    rig.api.expect(202, "PATCH", ARQS, dict.fromkeys(arqs, patch))
    rig.settle()

    assert [rig.api.get(f"{ARQS}/{each}")["state"] for each in arqs] == ["Bound"] * 4
    assert starts(rig) in ([0, 1, 2, 4], [0, 2, 3, 4])


def test_the_balanced_layout_binds_one_profile_at_a_time_from_the_largest(rig):
    for name in reversed(BALANCED):
        rig.bind(mig(name))
    assert starts(rig) in ([0, 1, 2, 4], [0, 2, 3, 4])


def test_a_refusal_names_the_group_that_cannot_fit_and_not_one_that_was_in_the_way(rig):
    reply = rig.api.try_bind(*map(mig, BALANCED), mig("2G_10GB"))

    assert reply.status == 409
    assert re.search("group 3: no .*2g.10gb unit is free", reply.fault)


def test_a_unit_whose_position_other_software_took_moves_to_the_one_that_leaves_most_room(rig):
    single = {**mig("1G_5GB"), "resources:CUSTOM_MIG": "1"}
    rig.stop_agent()
    rig.hardware["one"].host.nvml(CARD).create(19, 0)
    rig.start_agent()
    rig.hardware["one"].host.nvml(CARD).create(19, 1)

    rig.bind(single)

    assert starts(rig) in ([0, 1, 2], [0, 1, 3])
