"""Each process in turn is killed, paused or restarted, under load."""

import itertools
import os
import random
import time
from collections import Counter

import pytest

from tests.chaos import audit
from tests.chaos.fleet import HOSTS
from tests.chaos.load import Load, Told
from tests.support.api import ARQS, eventually

SECONDS = int(os.environ.get("CHAOS_SECONDS") or 0)
SEED = int(os.environ.get("CHAOS_SEED") or 1)
SETTLING = 30
FAULTS = ("killed", "paused", "stopped")
ROLES = (("api-1", "api-2"), ("conductor-1", "conductor-2"), HOSTS, ("broker",), ("database",))
# A pause outlasts the clients' timeout.
BRIEF = {"killed": 0.5, "paused": 4, "stopped": 0}


def short_form():
    """Each fault for each role, and each process at least once."""
    for turn, fault in enumerate(FAULTS):
        for names in ROLES:
            yield fault, names[turn % len(names)], BRIEF[fault]


def long_form():
    """Each fault for each process, some for longer than the services' timeouts."""
    chance, end = random.Random(SEED), time.monotonic() + SECONDS
    pairs = list(itertools.product(FAULTS, itertools.chain(*ROLES)))
    while True:
        for fault, name in chance.sample(pairs, len(pairs)):
            if time.monotonic() > end:
                return
            yield fault, name, BRIEF[fault] + chance.choice([0, 0, 1, 3, 8, 22])


@pytest.mark.timeout(SECONDS + 1200)
@pytest.mark.short
def test_every_answer_holds_while_each_process_is_killed_paused_and_restarted(fleet):
    load, began, faults = Load(fleet, SEED), time.monotonic(), 0
    try:
        load.await_binds()
        for fault, name, seconds in long_form() if SECONDS else short_form():
            print(f"{time.strftime('%X')} {name} is {fault} for {seconds} s", flush=True)
            with getattr(fleet, fault)(name):
                time.sleep(seconds)
                if name.startswith(("api", "conductor")):  # Its twin carries on.
                    load.await_binds()
            load.await_binds(name)
            faults += 1
        # The last fault is the worst: it strands work, and no client stays to repeat anything.
        # In the long form it outlasts host_timeout, and lets every back-off reach its limit.
        with fleet.killed("broker"):
            time.sleep(2)
            with fleet.killed("database"):
                time.sleep(1)
                load.halt()
            time.sleep(70 if SECONDS else 0)
    finally:
        load.halt()
    healed = time.monotonic()
    while left := audit.unresolved(fleet.api):
        assert time.monotonic() - healed < SETTLING, f"unresolved: {left}"
        time.sleep(0.25)
    settled = time.monotonic() - healed

    assert not load.violations, "\n".join(load.violations)
    bound = audit.check(fleet, load.orders)
    print(
        f"\n{faults + 2} faults in {healed - began:.0f} s; settled {settled:.1f} s after the last"
        f"\n{len(load.answers)} requests, by status: {dict(Counter(load.answers))}"
        f"\n{load.binds().total()} binds seen Bound; at the end {len(bound)} instances hold units"
        f"\nLast told: {dict(Counter(order.told.name for order in load.orders))}"
    )

    for order in load.orders:
        if order.running:
            load.guests.stop(order)
        if order.instance in bound:
            fleet.api.expect(204, "DELETE", f"{ARQS}?instance={order.instance}")
            order.told = Told.RELEASED
    eventually(lambda: not fleet.api.all("vans"))
    assert audit.check(fleet, load.orders) == {}
    assert fleet.services.logs_with_tracebacks() == []
