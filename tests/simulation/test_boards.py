"""The seeds with NVSwitch boards, and the proof that their own checks can fail."""

from itertools import count, islice
from unittest.mock import Mock, patch

import pytest

from accel.drivers.nvidia.fabric import fabric_manager, nvswitches
from accel.drivers.nvidia.fabric.partitions import Partitions
from tests.simulation import boards
from tests.simulation.runner import run_seed
from tests.simulation.shared_services import SharedServices
from tests.simulation.world import Focus


@pytest.fixture(scope="module")
def services():
    with SharedServices() as services:
        yield services


def results(services, most, focus=None):
    seeds = islice(count(boards.EVERY - 1, boards.EVERY), most)
    return (run_seed(services, seed, focus=focus) for seed in seeds)


def test_partitions_keep_every_promise(services):
    untried = set(boards.EVENTS)
    for number, result in enumerate(results(services, 100)):
        assert not result.failure, str(result)
        untried -= result.counts.keys()
        if number >= 5 and not untried:
            break
    assert not untried


@pytest.mark.parametrize(
    ("owner", "answers", "says"),
    [
        (fabric_manager, {"deactivate": None}, "free"),
        (nvswitches, {"give_back": None}, "still has active partitions"),
        (Partitions, {"_find_user": None}, "deactivated under a guest"),
        (Partitions, {"activate": None, "is_active": True}, "never active"),
    ],
)
def test_without_a_step_a_promise_is_found_broken(services, owner, answers, says):
    focus = Focus([boards.Module], [("release_under_guest",)])
    with patch.multiple(owner, **{name: Mock(return_value=v) for name, v in answers.items()}):
        assert any(says in (each.failure or "") for each in results(services, 40, focus))
