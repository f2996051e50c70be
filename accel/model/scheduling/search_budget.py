"""A limit on the work of planning. It counts steps, so that no answer depends on a clock."""

from dataclasses import dataclass

OPERATIONS_PER_STEP = 400
"""A step is about this many passes through an innermost loop."""


class OutOfSteps(Exception):
    """The search has reached its limit, and knows no answer."""


@dataclass
class StepBudget:
    """The steps that are left, shared by all the searches for one plan."""

    steps: float

    def spend(self, operations: int) -> None:
        """Deduct this many operations, and raise OutOfSteps if that overdraws the budget."""
        self.steps -= operations / OPERATIONS_PER_STEP
        if self.steps < 0:
            raise OutOfSteps
