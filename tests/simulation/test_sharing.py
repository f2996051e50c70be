"""The proof that the checks of quotas, leases, the queue and usage can fail."""

import pytest

from tests.simulation import sabotage
from tests.simulation.runner import run_seed
from tests.simulation.shared_services import SharedServices
from tests.simulation.world import STEPS

AT_REST = 20
"""Steps that are enough for what is found only once the faults have stopped."""


@pytest.fixture(scope="module")
def services():
    with SharedServices() as services:
        yield services


@pytest.mark.parametrize(
    ("safeguard", "steps", "says"),
    [
        ("quota", STEPS, "past its quota"),
        ("quota-move", STEPS, "is within the quota, and was refused"),
        ("quota-move-overlap", STEPS, "is within the quota, and was refused"),
        ("quota-evacuation", STEPS, "the evacuation of"),
        ("usage-start", AT_REST, "is 0.00 s of unit_hours"),
        ("usage-end", AT_REST, "s were counted"),
        ("lease-attached", STEPS, "expired while it was attached"),
        ("lease-drive", STEPS, "expired with a drive"),
        ("lease-move", STEPS, "expired in a move"),
        ("lease-open", STEPS, "expired while it was open"),
        ("lease-answer-age", STEPS, "after it was opened"),
        ("lease-extension", STEPS, "s early"),
        ("lease-expiry", AT_REST, "and it is not released"),
        ("queue-serving", AT_REST, "fits, and is still queued"),
        ("queue-wakeup", AT_REST, "a second after room appeared"),
        ("hold", AT_REST, "nothing is held back"),
        ("hold-closing", STEPS, "was given a card that is held back"),
        ("hold-grants", STEPS, "was granted a unit, and refused"),
    ],
)
def test_without_a_safeguard_a_promise_is_found_broken(services, safeguard, steps, says):
    with sabotage.without(safeguard):
        focus = sabotage.FOCUS[safeguard]
        results = (run_seed(services, seed, steps, focus=focus) for seed in range(100))

        assert says in next(each.failure for each in results if each.failure)
