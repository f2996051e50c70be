"""The journal's transition table, walked pair by pair."""

import itertools
import re
from pathlib import Path

import pytest

from accel.agent.journal import UnitRecord
from accel.agent.unit_states import TRANSITIONS, Event, IllegalTransition
from accel.model.hardware import Place, Unit
from accel.model.states import HOLDS_PLACE, LEAVING_OUTCOMES, Outcome

ROOT = Path(__file__).parents[3]
UNIT = Unit(uuid="van", deployable="one", place=Place("offer"))


def documented():
    """The manual's table, as the state that follows each legal pair of event and state."""
    text = (ROOT / "docs/journal.md").read_text()
    table = {}
    for event, sources, after in re.findall(
        r"^\| `(\w+)` \|[^|]+\|([^|]+)\|([^|]+)\|$", text, re.M
    ):
        for state in re.findall(r"`(\w+)`", sources):
            following = state if after.strip() == "The same" else after.strip(" `")
            table[Event(event), Outcome(state)] = Outcome(following)
    return table


def reachable(start):
    found = {start}
    for _ in Outcome:
        found |= {rows[state] for rows in TRANSITIONS.values() for state in found & rows.keys()}
    return found


def test_a_record_makes_the_documented_transitions_and_refuses_all_others():
    table = documented()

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
