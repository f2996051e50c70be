"""Replies with the audit's findings."""

from accel.api.replies.base import Paged, Reply, Uuid


class Finding(Reply):
    """A disagreement between the ledger and the hardware, Placement, Nova or a guest."""

    kind: str
    hostname: str
    detail: str
    remedy: str
    repairable: bool
    deployable_name: str | None
    instance_uuid: Uuid | None
    van_uuid: Uuid | None
    guest: str | None


class Unchecked(Reply):
    """Something that the audit could not compare."""

    source: str
    reason: str


class Audit(Paged):
    findings: list[Finding]
    hosts: list[str]
    unchecked: list[Unchecked]
