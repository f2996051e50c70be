"""Undoes the completed steps of a call that fails."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from accel.client import ClientError
from accel.hypervisor.base import HypervisorError

UndoSteps = list[Callable[[], object]]


@contextmanager
def rollback_on_error(note: str) -> Iterator[UndoSteps]:
    """Yield a list for undo steps, and run them in reverse if the block raises.

    The rollback stops at a step that fails, so that a device that stays attached keeps its record.
    `note` is then added to the original exception.
    """
    steps: UndoSteps = []
    try:
        yield steps
    except BaseException as error:
        try:
            for step in reversed(steps):
                step()
        except (HypervisorError, ClientError) as failure:
            error.add_note(f"{note}: {failure}")
        raise
