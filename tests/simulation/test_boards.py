"""The seeds with NVSwitch boards, and the proof that their own checks can fail."""

from itertools import count, islice
from unittest.mock import patch

import pytest

from accel.drivers.nvidia import fabric_manager, nvswitches
from accel.drivers.nvidia.partitions import Partitions
from tests.simulation import boards
from tests.simulation.runner import run_seed
from tests.simulation.shared_services import SharedServices


@pytest.fixture(scope="module")
def services():
    with SharedServices() as services:
        yield services


def results(services, most):
    seeds = islice(count(boards.EVERY - 1, boards.EVERY), most)
    return (run_seed(services, seed) for seed in seeds)


def test_partitions_keep_every_promise(services):
    untried = set(boards.EVENTS)
    for number, result in enumerate(results(services, 100)):
        assert not result.failure, str(result)
        untried -= result.counts.keys()
        if number >= 5 and not untried:
            break
    assert not untried


@pytest.mark.parametrize(
    ("owner", "name", "result", "says"),
    [
        (fabric_manager, "deactivate", None, "free"),
        (nvswitches, "give_back", None, "still has active partitions"),
        (Partitions, "_find_user", None, "deactivated under a guest"),
        (Partitions, "is_active", True, "never active"),
    ],
)
def test_without_a_step_a_promise_is_found_broken(services, owner, name, result, says):
    with patch.object(owner, name, return_value=result):
        assert any(says in (each.failure or "") for each in results(services, 200))
