"""Replies with the audit's findings."""

from typing import Annotated

from pydantic import Field

from accel.api.replies.base import Paged, Reply, Uuid


class Command(Reply):
    purpose: str
    """What it is for and, if it destroys anything, when to run it."""
    command: str
    """Quoted for a shell. A word in capitals, such as `PROFILE`, is for the reader to fill in."""


class Remedy(Reply):
    remedy: Annotated[str, Field(description="What to do.")]
    commands: Annotated[
        list[Command], Field(description="Alternatives, and only those that the caller may run.")
    ]


class Finding(Remedy):
    """A disagreement between the ledger and the hardware, Placement, Nova or a guest."""

    kind: str
    source: str
    """Which comparison found it: `hardware`, `placement`, `nova` or `guests`."""
    hostname: str
    detail: str
    repairable: bool
    deployable_name: str | None
    instance_uuid: Uuid | None
    van_uuid: Uuid | None
    guest: str | None


class Compared(Reply):
    """What the audit compared with one source."""

    source: str
    hosts: list[str]
    """Those that it compared in full. Only for these does the lack of a finding mean no drift."""
    count: int
    what: str
    """What `count` counts: `units`, `providers`, `servers` or `guests`."""


class Unchecked(Reply):
    """Something that the audit could not compare."""

    source: str
    cause: str
    """`not_configured`, `failed`, `timed_out`, `silent` or `not_on_host`."""
    reason: str
    remedy: str


class Audit(Paged):
    findings: list[Finding]
    hosts: list[str]
    compared: list[Compared]
    unchecked: list[Unchecked]
