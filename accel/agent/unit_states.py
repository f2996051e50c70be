"""The transition table of a unit in the agent's journal.

A unit's state is an `Outcome`. A new record is `WANTED`, and only an `Event` changes that.

An event that the table lacks fails the pass: the device gets a fault, and the log a traceback.

A unit starts over with a new record if it is wanted again after `RELEASED`, or if the ledger gives
it another place, or a handle, while the hardware is untouched. A record that holds no place is
dropped once an order omits it.
"""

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


_IN_SERVICE = (Outcome.PREPARING, Outcome.FAILED, Outcome.READY, Outcome.LOST)
_VERIFIABLE = (Outcome.WANTED, Outcome.PREPARING, Outcome.READY, Outcome.LOST)

TRANSITIONS: dict[Event, dict[Outcome, Outcome]] = {
    Event.START: dict.fromkeys([Outcome.WANTED], Outcome.PREPARING),
    Event.BLOCK: dict.fromkeys([Outcome.WANTED], Outcome.BLOCKED),
    # From PREPARING if the driver finds the hardware in use before it has changed anything.
    Event.REJECT: dict.fromkeys([Outcome.WANTED, Outcome.PREPARING], Outcome.REJECTED),
    Event.CONFIRM: dict.fromkeys(_VERIFIABLE, Outcome.READY),
    Event.FAIL: dict.fromkeys([Outcome.PREPARING, Outcome.LOST], Outcome.FAILED),
    # From REJECTED if it is an imported unit that its driver cannot locate.
    Event.LOSE: dict.fromkeys([*_VERIFIABLE, Outcome.REJECTED], Outcome.LOST),
    Event.REPROGRAM: dict.fromkeys([*UNTOUCHED, *_IN_SERVICE], Outcome.PREPARING),
    Event.CANCEL: dict.fromkeys(UNTOUCHED, Outcome.RELEASED),
    Event.RELEASE: dict.fromkeys(_IN_SERVICE, Outcome.RELEASING),
    Event.DISOWN: dict.fromkeys(HOLDS_PLACE, Outcome.RELEASING),
    Event.DEFER: {state: state for state in LEAVING_OUTCOMES},
    Event.WITHHOLD: dict.fromkeys(LEAVING_OUTCOMES, Outcome.WITHHELD),
    Event.QUARANTINE: dict.fromkeys(LEAVING_OUTCOMES, Outcome.QUARANTINED),
    Event.FINISH: dict.fromkeys(LEAVING_OUTCOMES, Outcome.RELEASED),
    Event.REAPPEAR: dict.fromkeys([Outcome.RELEASED], Outcome.RELEASING),
    Event.RESUME: dict.fromkeys(LEAVING_OUTCOMES, Outcome.PREPARING),
    Event.REINSTATE: dict.fromkeys(LEAVING_OUTCOMES, Outcome.LOST),
}
"""For each event, the states in which it may happen, each with the state that it leads to."""


def next_state(state: Outcome, event: Event) -> Outcome:
    """Return the state that the event leads to. Raise IllegalTransition if there is none."""
    if state not in TRANSITIONS[event]:
        raise IllegalTransition(f"a unit that is {state} has no event '{event}'")
    return TRANSITIONS[event][state]
