"""The journal's transition table, walked pair by pair."""

import itertools

import pytest

from accel.agent.journal import UnitRecord
from accel.agent.unit_states import TRANSITIONS, Event, IllegalTransition
from accel.model.hardware import Place, Unit
from accel.model.states import HOLDS_PLACE, LEAVING_OUTCOMES, Outcome

UNIT = Unit(uuid="van", deployable="one", place=Place("offer"))
# Written apart from the agent's table. For each event: the states in which it may happen, and the
# one that follows, or None if the state stays.
EXPECTED = {
    "start": ("wanted", "preparing"),
    "block": ("wanted", "blocked"),
    "reject": ("wanted preparing", "rejected"),
    "confirm": ("wanted preparing ready lost", "ready"),
    "fail": ("preparing lost", "failed"),
    "lose": ("wanted rejected preparing ready lost", "lost"),
    "reprogram": ("wanted blocked rejected preparing failed ready lost", "preparing"),
    "cancel": ("wanted blocked rejected", "released"),
    "release": ("preparing failed ready lost", "releasing"),
    "disown": ("preparing failed ready lost releasing withheld quarantined", "releasing"),
    "defer": ("releasing withheld quarantined", None),
    "withhold": ("releasing withheld quarantined", "withheld"),
    "quarantine": ("releasing withheld quarantined", "quarantined"),
    "finish": ("releasing withheld quarantined", "released"),
    "reappear": ("released", "releasing"),
    "resume": ("releasing withheld quarantined", "preparing"),
    "reinstate": ("releasing withheld quarantined", "lost"),
}


def reachable(start):
    found = {start}
    for _ in Outcome:
        found |= {rows[state] for rows in TRANSITIONS.values() for state in found & rows.keys()}
    return found


def test_a_record_makes_the_expected_transitions_and_refuses_all_others():
    table = {
        (Event(event), Outcome(state)): Outcome(following or state)
        for event, (states, following) in EXPECTED.items()
        for state in states.split()
    }

    for event, state in itertools.product(Event, Outcome):
        record = UnitRecord(UNIT, state, "earlier")
        if (event, state) in table:
            record.transition(event, "later")
            assert (record.outcome, record.fault) == (table[event, state], "later")
        else:
            with pytest.raises(IllegalTransition, match=f"{state} has no event '{event}'"):
                record.transition(event, "later")
            assert record == UnitRecord(UNIT, state, "earlier")


def test_every_state_can_be_reached_and_can_end_as_released():
    assert reachable(Outcome.WANTED) == set(Outcome)
    assert all(Outcome.RELEASED in reachable(state) for state in Outcome)


def test_a_place_is_given_up_only_after_cleaning_or_if_nothing_was_changed():
    giving_up = {
        (event, state)
        for event, rows in TRANSITIONS.items()
        for state, after in rows.items()
        if state in HOLDS_PLACE and after not in HOLDS_PLACE
    }

    cleaned = {(Event.FINISH, state) for state in LEAVING_OUTCOMES}
    assert giving_up == {*cleaned, (Event.REJECT, Outcome.PREPARING)}
