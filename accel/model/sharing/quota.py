"""A project's quota."""

from collections.abc import Mapping
from dataclasses import dataclass, field


@dataclass(frozen=True)
class Quota:
    """What a project may hold, for how long, and whether its members may bind."""

    limits: Mapping[str, float] = field(default_factory=dict)
    """By key: a resource class, `cards` or `cards:MODEL`."""
    max_duration: int | None = None
    """The longest lease, in seconds."""
    self_service: bool = False
