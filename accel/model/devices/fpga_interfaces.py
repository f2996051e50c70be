"""Names for the fixed part of an FPGA, which a bitstream is built against.

An interface is one name, or several with spaces between. An offer lists every name that its
shell answers to, and a bitstream lists those that it needs.
"""

import re
import uuid
from collections.abc import Iterable

PRELOADED = "logic:preloaded"
"""Needed by a bitstream that only describes logic which it expects to find on the card."""


def from_uuids(ids: Iterable[uuid.UUID]) -> str:
    """Return the interface of a shell that is known by its interface UUIDs."""
    return " ".join(sorted(set(map(str, ids))))


def from_timestamp(timestamp: int) -> str:
    """Return the interface of an older shell, which is known by its ROM's timestamp."""
    return f"timestamp:{timestamp}"


def from_platform_name(name: str) -> str:
    """Return the interface of a shell known by name. Tools' separators differ, so all become _."""
    return f"name:{re.sub(r'[^a-z0-9]', '_', name.lower())}"


def is_compatible(offered: str | None, needed: str) -> bool:
    """Return whether a shell's interface has every name that a bitstream needs."""
    return offered is not None and set(needed.split(" ")) <= set(offered.split(" "))
