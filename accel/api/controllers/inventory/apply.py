"""/v2/apply: make profiles, labels and quotas match a description."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict
from typing import Annotated, cast

from pydantic import Field

from accel.api import replies
from accel.api.context import RequestContext
from accel.api.controllers.inventory.labels import Traits
from accel.api.controllers.inventory.profiles import ProfileFields
from accel.api.controllers.sharing.quotas import NewQuota
from accel.api.http.routing import route
from accel.api.request_fields import Body, Name, ProjectId
from accel.ledger.admin import apply
from accel.ledger.admin.apply_labels import LabelEntry
from accel.model.sharing.quota import Value

MAX_PROFILES = 200
MAX_ENTRIES = 2000
RULES = {
    # To change a profile is to replace it.
    "profiles": ["cyborg:device_profile:create", "cyborg:device_profile:delete"],
    "labels": ["cyborg:attribute:create"],
    "quotas": ["accel:quota:update"],
}
PRUNE_RULES = {"labels": ["cyborg:attribute:delete"], "quotas": ["accel:quota:delete"]}

Names = Annotated[list[Name], Field(min_length=1, max_length=10_000)]


class WantedLabels(Body):
    """Traits for each device that matches all of `hosts`, `addresses` and `models` that are given.

    Each name in those must match a device.
    """

    hosts: Names | None = Field(None, description="Names, or patterns such as `gpu-*`.")
    addresses: Names | None = None
    models: Names | None = Field(None, description="As in a profile's `accel:model`.")
    traits: Traits


class WantedQuota(NewQuota):
    project_id: ProjectId


class Wanted(Body):
    profiles: Annotated[list[ProfileFields], Field(max_length=MAX_PROFILES)] | None = None
    labels: Annotated[list[WantedLabels], Field(max_length=MAX_ENTRIES)] | None = None
    quotas: Annotated[list[WantedQuota], Field(max_length=MAX_ENTRIES)] | None = None
    prune: bool = Field(False, description="Delete the rest of each section that is given.")
    force: bool = Field(False, description="Change or delete profiles that Nova may read again.")
    dry_run: bool = Field(False, description="Answer as for the change, but store nothing.")


class ProfileContent(replies.Reply):
    groups: Sequence[Mapping[str, str]]
    description: str | None


class ProfileChange(replies.Reply):
    name: str
    before: ProfileContent | None
    """Null if it is created."""
    after: ProfileContent | None
    """Null if it is deleted."""


class LabelChange(replies.Reply):
    hostname: str
    address: str
    added: list[str]
    removed: list[str]


class QuotaChange(replies.Reply):
    project_id: str
    before: Mapping[str, Value] | None
    """Null if it is created."""
    after: Mapping[str, Value] | None
    """Null if it is deleted."""


class Difference(replies.Reply):
    profiles: list[ProfileChange]
    labels: list[LabelChange]
    quotas: list[QuotaChange]
    unlisted: Mapping[str, int]
    """For each section that was given, how many things stay that `prune` would delete."""


class ApplyController:
    @route("POST", "/v2/apply", "accel:apply")
    def apply(self, ctx: RequestContext, body: Wanted) -> Difference:
        """Make profiles, labels and quotas match the body, all or nothing, and show the difference.

        A profile or a quota that is listed is created or replaced, and a label is added. Only
        `prune` deletes, and only within the sections that are given. It never deletes a driver's
        traits, pins, or the profiles `accel-offer-*`, and is refused if a profile is in use.
        Each section needs the policy rules of its own routes.

        A changed profile keeps its UUID. Its existing ARQs and bindings, even queued or moving
        ones, keep the earlier groups. With Placement, other groups or a deletion are refused
        with 409 `needs_force` unless `force` is set.

        Applies take turns. One may change the labels of 2,000 devices. An error's message begins
        with the field that caused it.
        """
        for section, rules in RULES.items():
            if getattr(body, section) is not None:
                for rule in (*rules, *(PRUNE_RULES.get(section, ()) if body.prune else ())):
                    ctx.authorize(rule)
        run = ctx.ledger.dry_run if body.dry_run else ctx.ledger.write
        protect_nova = bool(ctx.backend.cloud.placement) and not body.force
        done = run(apply.apply, _to_wanted(body), prune=body.prune, protect_nova=protect_nova)
        return cast(Difference, asdict(done))


def _to_wanted(body: Wanted) -> apply.Wanted:
    profiles = [
        (each.name, apply.ProfileContent(list(each.groups), each.description or None))
        for each in body.profiles or ()
    ]
    labels = [LabelEntry(**each.model_dump(exclude_none=True)) for each in body.labels or ()]
    quotas = [(each.project_id, each.limits) for each in body.quotas or ()]
    return apply.Wanted(
        None if body.profiles is None else profiles,
        None if body.labels is None else labels,
        None if body.quotas is None else quotas,
    )
