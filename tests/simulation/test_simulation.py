"""The fixed set of seeds, and the proof that the checks can fail."""

import os
import subprocess
import sys

import pytest

from tests.simulation import cards, drives, faults, hosts, sabotage
from tests.simulation.runner import run_seed
from tests.simulation.shared_services import SharedServices
from tests.simulation.sharing import sharing
from tests.simulation.world import Focus

FEWEST_SEEDS = 30
SHARING_EVENTS = {
    "binding refused over quota",
    "server refused over quota",
    "member bound for itself",
    "pod bound",
    "lease expired",
    "lease extended",
    "queued request served within a second",
    "queued request cancelled",
    "queued request expired",
    "held-back card given to its request",
    "usage compared with the cards",
}
OPERATING = Focus(
    [cards.MdevGpu, cards.MdevGpu, cards.Nvme, cards.Ofs],
    [*[("operate",)] * 4, ("unplug",), ("crash",), *[("release_under_guest",)] * 2],
    ("message repeated",),
)
MOVING_DRIVES = Focus(
    [cards.Nvme, cards.SanitizingNvme],
    [*[("mishandle_drive",)] * 4, ("reuse_drive",), ("crash",), ("unplug",)],
    ("message repeated",),
)


@pytest.fixture(scope="module")
def services():
    with SharedServices() as services:
        yield services


def test_the_first_seeds_keep_every_promise_under_every_fault(services):
    untried = {*faults.MESSAGES, *faults.EVENTS, *hosts.HOST_FAULTS, *SHARING_EVENTS}
    for seed in range(1000):  # The rarest fault comes in about one seed of 80.
        if seed > FEWEST_SEEDS and sharing.is_in(seed) and not untried & SHARING_EVENTS:
            continue  # It would take twice as long.
        result = run_seed(services, seed)
        assert not result.failure, str(result)
        assert result.steps >= 100
        untried -= result.counts.keys()
        if seed >= FEWEST_SEEDS and not untried:
            break
    assert not untried


def test_no_command_of_an_operator_breaks_a_promise(services):
    untried = {
        "host drained",
        "cleaning retried",
        "unit marked clean",
        "host forgotten",
        "device forgotten",
    }
    for seed in range(300):
        result = run_seed(services, seed, focus=OPERATING)
        assert not result.failure, str(result)
        if not (untried := untried - result.counts.keys()):
            break
    assert not untried


def test_drives_that_are_moved_or_written_to_neither_leak_nor_lose_data(services):
    untried = {*drives.EVENTS, "erase ordered"}
    for seed in range(300):
        result = run_seed(services, seed, focus=MOVING_DRIVES)
        assert not result.failure, str(result)
        untried -= result.counts.keys()
        if seed >= 10 and not untried:
            break
    assert not untried


@pytest.mark.parametrize(
    ("safeguard", "promise", "says"),
    [
        ("fence", 3, "made again"),
        ("in-use-check", 1, "open"),
        ("read-back", 2, "never showed"),
        ("cleaning", 4, "the data of"),
        ("reservation", 4, "the memory of"),
        ("withholding", 4, "the data of a machine without accel"),
        ("erase-ticket", 5, "with no order"),
        ("erase-confirmation", 1, "erased while it was bound"),
        ("identity", 5, "taken for the card it replaced"),
        ("losses", 2, "never showed it in this boot"),
        ("boot-id", 1, "has obeyed an order"),
        ("elapsed-time", 3, "early"),
        ("clock-repair", 3, "stuck in the future"),
        ("serialised-claim", 1, "cannot hold all that was granted"),
    ],
)
def test_without_a_safeguard_a_promise_is_found_broken(services, safeguard, promise, says):
    focus = sabotage.FOCUS[safeguard]
    with sabotage.without(safeguard):
        results = (run_seed(services, seed, focus=focus) for seed in range(200))
        found = next(each for each in results if each.promise == promise and says in each.failure)

    assert f"make simulate FIRST={found.seed} SEEDS=1 TRACE=1" in str(found)
    assert run_seed(services, found.seed, focus=focus).failure is None


def test_a_seed_replays_in_another_process_whatever_ran_before_it(services):
    trace = []
    for seed in (7, 8):
        run_seed(services, seed, say=trace.append)

    replayed = subprocess.run(
        [sys.executable, "-m", "tests.simulation", "--first=7", "--seeds=2", "--trace"],
        env=os.environ | {"PYTHONHASHSEED": "1"},
        capture_output=True,
        text=True,
        check=True,
    )

    assert len(trace) > 200
    assert replayed.stdout.splitlines()[: len(trace)] == trace
