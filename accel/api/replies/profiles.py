"""Replies with device profiles, and with where a profile fits."""

from collections.abc import Mapping, Sequence

from accel.api.replies.base import (
    DisplayName,
    Paged,
    Position,
    ProductName,
    Record,
    Reply,
    Uuid,
)


class Profile(Record):
    name: str
    description: str | None
    groups: Sequence[Mapping[str, str]]
    """Each has keys such as `resources:FPGA`, `trait:CUSTOM_X` and `accel:function_name`."""


class WrappedProfile(Reply):
    device_profile: Profile


class ProfileList(Paged):
    device_profiles: list[Profile]


class CandidateUnit(Reply):
    group: int
    """The index in the stored profile, which the group's copies share."""
    deployable_uuid: Uuid
    deployable_name: str
    numa_node: int | None
    product_name: ProductName
    offer: str
    display_name: DisplayName
    driver_name: str
    handle_type: str | None
    position: Position
    programs: bool
    """Binding it would load a bitstream."""


class Candidate(Reply):
    """A host on which the profile fits, with the units that a bind would take."""

    hostname: str
    score: float
    """1 for the best; under 0.5 with one more bitstream to load; under 0.01 with a later model."""
    units: list[CandidateUnit]


class NoFitReason(Reply):
    cause: str
    """`class`, `model`, `memory`, `traits`, `form` (the consumer can use no offer), `bitstream`,
    `mode`, `full`, `quota`, `disabled`, `drained`, `held_back`, `unusable`, `silent` (which counts
    hosts) or `unexamined`."""
    count: int
    """How many devices or hosts it applies to."""
    message: str
    examples: Sequence[str]


class GroupFit(Reply):
    """Where one group of the profile fits, and why not elsewhere."""

    group: int
    room: int
    """On how many deployables it fits."""
    offered: Mapping[str, int]
    """Those deployables, counted by their scheduler or else by their supply state: `nova`,
    `kubernetes`, `blank`, `other_type` or `draining`. A binding can use them all."""
    reasons: list[NoFitReason]


class Explanation(Reply):
    device_profile_name: str
    summary: str
    """The reasons in one line. If the profile fits nowhere, those that keep it out."""
    candidates: list[Candidate]
    groups: list[GroupFit]
    """For up to eight distinct groups. Devices of other resource classes are not listed."""


class Scores(Reply):
    scores: list[float]
    """One for each allocation. One that cannot be bound scores 0."""
