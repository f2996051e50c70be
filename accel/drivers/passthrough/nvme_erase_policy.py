"""Chooses how a drive is erased, from Cyborg's `clear_action` and `clear_strategy`."""

from collections.abc import Mapping
from enum import StrEnum
from typing import Any, NamedTuple

from accel.drivers.passthrough import allowlist

TAGS = ("clear_action", "clear_strategy")
OACS_FORMAT = 1 << 1


class EraseMethod(StrEnum):
    """The ways to erase a drive, strongest first."""

    CRYPTO = "sanitize by crypto erase"
    BLOCK = "sanitize by block erase"
    OVERWRITE = "sanitize by overwrite"
    FORMAT = "format"
    ZERO = "writing zeroes"


SANICAP = {EraseMethod.CRYPTO: 0b001, EraseMethod.BLOCK: 0b010, EraseMethod.OVERWRITE: 0b100}
METHODS = {
    ("auto", "auto"): tuple(EraseMethod),
    ("auto", "crypto"): (EraseMethod.CRYPTO,),
    ("auto", "block"): (EraseMethod.BLOCK, EraseMethod.ZERO),
    ("sanitize", "auto"): (EraseMethod.CRYPTO, EraseMethod.BLOCK),
    ("sanitize", "crypto"): (EraseMethod.CRYPTO,),
    ("sanitize", "block"): (EraseMethod.BLOCK,),
    ("zero", "auto"): (EraseMethod.ZERO,),
    ("zero", "block"): (EraseMethod.ZERO,),
}


class ErasePolicy(NamedTuple):
    """The `clear_action` and `clear_strategy` tags of a `[nvme] device_spec` entry."""

    clear_action: str = "auto"
    clear_strategy: str = "auto"

    @classmethod
    def of(cls, entry: allowlist.AllowlistEntry) -> "ErasePolicy":
        """Return the policy in an entry's tags, or raise ValueError if they are not valid."""
        policy = cls(*((entry.tag(key) or "auto").lower() for key in TAGS))
        actions, strategies = zip(*METHODS, strict=True)
        for key, value, known in zip(TAGS, policy, (actions, strategies), strict=True):
            if value not in known:
                choices = ", ".join(dict.fromkeys(known))
                raise ValueError(f"{key} must be one of {choices}, not {value!r:.200}")
        if policy not in METHODS:
            raise ValueError("clear_action zero cannot go with clear_strategy crypto")
        return policy

    def choose_method(self, identity: Mapping[str, Any]) -> EraseMethod | None:
        """Return the strongest allowed method that the `id-ctrl` data supports, or None."""
        able = {method for method, bit in SANICAP.items() if identity["sanicap"] & bit}
        if identity["oacs"] & OACS_FORMAT:
            able.add(EraseMethod.FORMAT)
        return next((each for each in METHODS[self] if each in (*able, EraseMethod.ZERO)), None)

    def unmet_message(self, address: str) -> str:
        """Return the message for a drive that supports none of the allowed methods."""
        return (
            f"{address} cannot {' or '.join(METHODS[self])}, which clear_action "
            f"{self.clear_action} with clear_strategy {self.clear_strategy} requires"
        )
