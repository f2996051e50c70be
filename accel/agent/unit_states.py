"""The transition table of a unit in the agent's journal.

A unit's state is an `Outcome`. A new record is `WANTED`, and only an `Event` changes that.
"""

from collections.abc import Iterable
from enum import StrEnum

from accel.model.states import HOLDS_PLACE, LEAVING_OUTCOMES, UNTOUCHED, Outcome


class Event(StrEnum):
    """Something that happens to a unit."""

    START = "start"
    """The hardware is about to be changed, or may have been before a journal was lost."""
    BLOCK = "block"
    """The place is taken, so the ledger has to choose another."""
    REJECT = "reject"
    """The unit cannot be made, and nothing has been changed for it."""
    CONFIRM = "confirm"
    """The driver has made the unit, or found it present."""
    FAIL = "fail"
    """Making a unit that has no handle yet has failed."""
    LOSE = "lose"
    """A unit that has a handle is absent, or could not be verified or made again."""
    REPROGRAM = "reprogram"
    """An order gives the unit another bitstream."""
    CANCEL = "cancel"
    """An order releases a unit that has nothing to clean."""
    RELEASE = "release"
    """An order releases a unit that may exist on the hardware."""
    DISOWN = "disown"
    """An order omits a half-made unit, which nobody was ever given."""
    DEFER = "defer"
    """Erasing a drive has to wait until the conductor says who owns it now."""
    WITHHOLD = "withhold"
    """A guest or process still has the released unit open."""
    QUARANTINE = "quarantine"
    """Cleaning has failed, or cannot be tried."""
    FINISH = "finish"
    """The place is clean, or an admin has marked it so."""
    REAPPEAR = "reappear"
    """An inspection shows a released unit's UUID again."""
    RESUME = "resume"
    """A restored database wants a released unit that has no handle."""
    REINSTATE = "reinstate"
    """A restored database wants a released unit that has a handle."""


class IllegalTransition(Exception):
    """The table has no such event for the unit's state. This is a bug in the agent."""


def _to(after: Outcome, sources: Iterable[Outcome]) -> dict[Outcome, Outcome]:
    """Return the table's rows that lead from each of `sources` to `after`."""
    return dict.fromkeys(sources, after)


_IN_SERVICE = (Outcome.PREPARING, Outcome.FAILED, Outcome.READY, Outcome.LOST)
_VERIFIABLE = (Outcome.WANTED, Outcome.PREPARING, Outcome.READY, Outcome.LOST)

TRANSITIONS: dict[Event, dict[Outcome, Outcome]] = {
    Event.START: _to(Outcome.PREPARING, [Outcome.WANTED]),
    Event.BLOCK: _to(Outcome.BLOCKED, [Outcome.WANTED]),
    # From PREPARING if the driver finds the hardware in use before it has changed anything.
    Event.REJECT: _to(Outcome.REJECTED, [Outcome.WANTED, Outcome.PREPARING]),
    Event.CONFIRM: _to(Outcome.READY, _VERIFIABLE),
    Event.FAIL: _to(Outcome.FAILED, [Outcome.PREPARING, Outcome.LOST]),
    # From REJECTED if it is an imported unit that its driver cannot locate.
    Event.LOSE: _to(Outcome.LOST, [*_VERIFIABLE, Outcome.REJECTED]),
    Event.REPROGRAM: _to(Outcome.PREPARING, [*UNTOUCHED, *_IN_SERVICE]),
    Event.CANCEL: _to(Outcome.RELEASED, UNTOUCHED),
    Event.RELEASE: _to(Outcome.RELEASING, _IN_SERVICE),
    Event.DISOWN: _to(Outcome.RELEASING, HOLDS_PLACE),
    Event.DEFER: {state: state for state in LEAVING_OUTCOMES},
    Event.WITHHOLD: _to(Outcome.WITHHELD, LEAVING_OUTCOMES),
    Event.QUARANTINE: _to(Outcome.QUARANTINED, LEAVING_OUTCOMES),
    Event.FINISH: _to(Outcome.RELEASED, LEAVING_OUTCOMES),
    Event.REAPPEAR: _to(Outcome.RELEASING, [Outcome.RELEASED]),
    Event.RESUME: _to(Outcome.PREPARING, LEAVING_OUTCOMES),
    Event.REINSTATE: _to(Outcome.LOST, LEAVING_OUTCOMES),
}
"""For each event, the states in which it may happen, each with the state that it leads to."""


def next_state(state: Outcome, event: Event) -> Outcome:
    """Return the state that the event leads to. Raise IllegalTransition if there is none."""
    if state not in TRANSITIONS[event]:
        raise IllegalTransition(f"a unit that is {state} has no event '{event}'")
    return TRANSITIONS[event][state]
