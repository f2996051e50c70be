"""The states of ARQs, bindings and VANs, and how an agent's report changes a VAN's."""

from collections.abc import Collection
from enum import StrEnum

from accel.model.hardware import Tenure


class ArqState(StrEnum):
    INITIAL = "Initial"
    BIND_STARTED = "BindStarted"
    BOUND = "Bound"
    BIND_FAILED = "BindFailed"
    UNBOUND = "Unbound"


class BindingState(StrEnum):
    """How far a binding has got. It fails as soon as one of its units does."""

    QUEUED = "Queued"
    BIND_STARTED = "BindStarted"
    BOUND = "Bound"
    BIND_FAILED = "BindFailed"
    RELEASED = "Released"


class VanState(StrEnum):
    PREPARING = "Preparing"
    READY = "Ready"
    PROGRAMMING = "Programming"
    LOST = "Lost"
    RELEASING = "Releasing"
    WITHHELD = "Withheld"
    QUARANTINED = "Quarantined"
    RELEASED = "Released"


class Outcome(StrEnum):
    """How far an agent has got with a unit."""

    WANTED = "wanted"
    """Accepted, and the hardware is untouched."""
    BLOCKED = "blocked"
    """Its place turned out to be taken, and the hardware is untouched."""
    REJECTED = "rejected"
    """It cannot be made, and the hardware is untouched."""
    PREPARING = "preparing"
    """Being made, or half made."""
    FAILED = "failed"
    """Making it failed, and it was never handed out."""
    READY = "ready"
    LOST = "lost"
    """It was ready, and cannot be restored yet."""
    RELEASING = "releasing"
    WITHHELD = "withheld"
    """Released, and still open."""
    QUARANTINED = "quarantined"
    """Its cleaning failed."""
    RELEASED = "released"


class Step(StrEnum):
    """What the ledger does about a reported outcome. The value names the history's event."""

    COMPLETE = "bound"
    MOVE = "moved"
    FAIL = "failed"
    LOSE = "lost"
    RESTORE = "restored"
    PROGRAM = "programmed"
    WITHHOLD = "withheld"
    QUARANTINE = "quarantined"
    FINISH = "cleaned"


WANTED = (VanState.PREPARING, VanState.READY, VanState.PROGRAMMING, VanState.LOST)
"""The unit should exist on the hardware."""
LEAVING = (VanState.RELEASING, VanState.WITHHELD, VanState.QUARANTINED)
"""The unit has been released, and is not yet clean."""
LIVE = WANTED + LEAVING
IN_PROGRESS = (VanState.PREPARING, VanState.PROGRAMMING, VanState.RELEASING)
"""The agent has yet to report the result."""

UNTOUCHED = (Outcome.WANTED, Outcome.BLOCKED, Outcome.REJECTED)
LEAVING_OUTCOMES = (Outcome.RELEASING, Outcome.WITHHELD, Outcome.QUARANTINED)
HOLDS_PLACE = frozenset(Outcome) - {*UNTOUCHED, Outcome.RELEASED}

# How the planner counts the place of a VAN in each state.
TENURE = {
    **dict.fromkeys(WANTED, Tenure.OWNED),
    VanState.RELEASING: Tenure.CLEANING,
    VanState.WITHHELD: Tenure.WITHHELD,
    VanState.QUARANTINED: Tenure.QUARANTINED,
}


def is_unowned(state: str, instance_uuid: str | None) -> bool:
    """Return whether a VAN's unit is kept for nobody, until an admin adopts or releases it.

    A restored database leaves such VANs, and so does an import. One that is being prepared with
    no instance only loads a bitstream.
    """
    return instance_uuid is None and state in WANTED and state != VanState.PREPARING


# The step and the next state, by a VAN's state and the outcome that its agent reports.
# A pair that is absent changes nothing: the agent is behind, or has nothing new.
TRANSITIONS: dict[tuple[VanState, Outcome], tuple[Step, VanState]] = {
    (VanState.PREPARING, Outcome.READY): (Step.COMPLETE, VanState.READY),
    (VanState.PREPARING, Outcome.BLOCKED): (Step.MOVE, VanState.PREPARING),
    (VanState.PREPARING, Outcome.LOST): (Step.FAIL, VanState.RELEASING),
    (VanState.READY, Outcome.LOST): (Step.LOSE, VanState.LOST),
    (VanState.PROGRAMMING, Outcome.READY): (Step.PROGRAM, VanState.READY),
    (VanState.PROGRAMMING, Outcome.LOST): (Step.LOSE, VanState.LOST),
    (VanState.LOST, Outcome.READY): (Step.RESTORE, VanState.READY),
    **{
        (state, outcome): (Step.FAIL, VanState.RELEASING)
        for state in WANTED
        for outcome in (Outcome.REJECTED, Outcome.FAILED)
    },
    **{
        (state, outcome): (step, after)
        for state in LEAVING
        for outcome, step, after in (
            (Outcome.WITHHELD, Step.WITHHOLD, VanState.WITHHELD),
            (Outcome.QUARANTINED, Step.QUARANTINE, VanState.QUARANTINED),
            (Outcome.RELEASED, Step.FINISH, VanState.RELEASED),
        )
        if after is not state
    },
}


def worst_binding_state(states: Collection[str]) -> BindingState:
    """Return the state of bindings that belong together: `Bound` only if they all are."""
    worst_first = (BindingState.BIND_FAILED, BindingState.BIND_STARTED)
    return next((each for each in worst_first if each in states), BindingState.BOUND)
