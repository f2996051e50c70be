"""Takes back the steps of a call that fails."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from accel.client import ClientError
from accel.hypervisor.base import HypervisorError

UndoSteps = list[Callable[[], object]]


@contextmanager
def rollback_on_error(otherwise: str) -> Iterator[UndoSteps]:
    """It stops at a step that fails, so a device that stays in keeps its record.

    The exception then gets `otherwise` as a note.
    """
    steps: UndoSteps = []
    try:
        yield steps
    except BaseException as error:
        try:
            for step in reversed(steps):
                step()
        except (HypervisorError, ClientError) as failure:
            error.add_note(f"{otherwise}: {failure}")
        raise
