"""A profile that fits is bound whatever the order of its groups, and a refusal is truthful."""

import pytest

from accel.model.scheduling import planner
from accel.sim.cards.mdev_gpu import Gpu, GpuType
from accel.sim.machine import Machine
from tests.support import fleet
from tests.support.api import vgpu

ANY, LARGE = {"resources:VGPU": "1"}, vgpu("simgpu-large")
AMOUNTS = [vgpu("simgpu-small", amount) for amount in (1, 1, 1, 1, 3, 3, 3, 3)]


@pytest.fixture
def rig(open_rig):
    with open_rig(hosts=()) as rig:
        rig.start_agent(machine=fleet.machine(*["simgpu"] * 4))
        yield rig


@pytest.mark.parametrize("step", [1, -1], ids=["forwards", "backwards"])
@pytest.mark.parametrize("groups", [[ANY, *[LARGE] * 7], AMOUNTS], ids=["types", "amounts"])
def test_groups_that_fill_four_cards_are_bound(rig, groups, step):
    rig.bind(*groups[::step])


@pytest.mark.parametrize("groups", [[LARGE] * 9, [*AMOUNTS[4:], vgpu("simgpu-small", 2)]])
def test_a_refusal_tells_the_requests_own_units_from_those_in_use(rig, groups):
    reply = rig.api.try_bind(*groups)

    assert reply.status == 409
    assert "in use" not in reply.fault
    of_cards = [reason for reason in reply.json["reasons"] if not reason.startswith("no host")]
    assert of_cards
    assert all("(planned for this request)" in reason for reason in of_cards[:4])


def test_a_search_that_reaches_its_limit_does_not_say_that_the_profile_cannot_fit(rig, monkeypatch):
    monkeypatch.setattr(planner, "MAX_STEPS", 0)

    fault = rig.api.try_bind(*AMOUNTS).fault

    assert "within the search's limits" in fault
    assert fault.endswith("so bind it in parts.")


def test_a_host_is_found_that_differs_from_the_others_only_in_what_a_ninth_group_needs(open_rig):
    def machine(count):
        types = [{f"t{n}": GpuType(f"T{n}", 1, 1, 512)} for n in range(count)]
        return Machine([Gpu(address=f"0000:1{n}:00.0", types=t) for n, t in enumerate(types)])

    with open_rig(hosts=()) as rig:
        rig.start_agent("eight", machine(8))
        fleet.copy(rig, 20)
        rig.start_agent("nine", machine(9))

        assert rig.bind(*(vgpu(f"t{n}") for n in range(9)))["hostname"] == "nine"
