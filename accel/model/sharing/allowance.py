"""Decides whether a project's quota lets it have more units, and words the refusal."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from accel.errors import OverQuota
from accel.model.sharing.holdings import SHOWN_DIGITS, Holdings, total
from accel.model.sharing.quota import SELF_SERVICE, Quota, Units, plain_number

TOLERANCE = 1e-9
"""Of a card. Seven sevenths do not add up to exactly one."""


@dataclass(frozen=True)
class Allowance:
    """What one claim may add to a project's holdings."""

    project: str
    quota: Quota
    held: Holdings
    self_service: bool = False
    """A member claims for itself, and so gets only units that one of the limits counts."""
    replaced: Sequence[Units] = ()
    """In a move, the source's units. The claim may take as much again, even over the quota."""

    @cached_property
    def headroom(self) -> dict[str, float]:
        """By key, the most that the claim may take."""
        return {
            key: max(0, limit - self.held.amount(key)) + total(self.replaced, key) + TOLERANCE
            for key, limit in self.quota.limits.items()
        }

    def when_idle(self) -> "Allowance":
        """Return the allowance that the project would have if it held nothing."""
        return replace(self, held=Holdings())

    def covers(self, units: Units) -> bool:
        """Return whether the claim may have units of this kind at all."""
        return not self.self_service or any(map(units.amount, self.quota.limits))

    def require(self, asked: Sequence[Units]) -> None:
        """Raise OverQuota unless the claim may have these units."""
        if unlisted := [each for each in asked if not self.covers(each)]:
            raise self.unlisted_error(unlisted)
        amounts = {key: total(asked, key) for key in self.headroom}
        if excess := {key: each for key, each in amounts.items() if each > self.headroom[key]}:
            raise self.excess_error(excess)

    def excess_error(self, asked: Mapping[str, float]) -> OverQuota:
        """Return the refusal of a claim for these amounts, which exceed their limits."""

        def shown(amount: float) -> float:
            return plain_number(amount, SHOWN_DIGITS)

        return self._error(
            f"{key}: limit {plain_number(self.quota.limits[key])}, "
            f"held {shown(self.held.amount(key))}, asked {shown(asked[key])}"
            for key in sorted(asked)
        )

    def unlisted_error(self, asked: Iterable[Units]) -> OverQuota:
        """Return the refusal of a member's claim for units that no limit counts."""
        return self._error(
            f"{each.resource_class}{each.model and f' of {each.model}'}: no limit covers it, "
            f"and {SELF_SERVICE} gives only what the quota lists"
            for each in asked
        )

    def _error(self, reasons: Iterable[str]) -> OverQuota:
        distinct = list(dict.fromkeys(reasons))
        message = f"The request is over the quota of project {self.project}: {'; '.join(distinct)}."
        return OverQuota(message, distinct, self.project)
