"""Seeds in which projects compete for instances, and the proof that their checks can fail."""

from unittest.mock import patch

import pytest

from accel.ledger.allocation import ownership as ledger_ownership
from accel.model.records import BindingRecord
from tests.simulation import cards, ownership
from tests.simulation.runner import run_seed
from tests.simulation.shared_services import SharedServices
from tests.simulation.world import Focus

GPUS = Focus([cards.MdevGpu], [("crash",)], ("message repeated",))
SAFEGUARDS = {
    "has units of": (ledger_ownership, "_list_arqs", lambda _tx, _instances: []),
    "has lost a unit": (BindingRecord, "fault", None),
}


@pytest.fixture(scope="module")
def services():
    with SharedServices() as services:
        yield services


def test_an_instance_keeps_one_project_and_a_binding_reports_a_lost_unit(services):
    untried = set(ownership.EVENTS)
    for seed in range(300):
        result = run_seed(services, seed, focus=GPUS)
        assert not result.failure, str(result)
        if not (untried := untried - result.counts.keys()):
            break
    assert not untried


@pytest.mark.parametrize("says", SAFEGUARDS)
def test_without_the_safeguard_a_promise_is_found_broken(services, says):
    with patch.object(*SAFEGUARDS[says]):
        results = (run_seed(services, seed, focus=GPUS) for seed in range(300))

        assert any(says in (each.failure or "") for each in results)
