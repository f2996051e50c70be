"""/v2/quotas: what each project may hold, and what it does."""

from collections.abc import Mapping
from typing import Annotated, Any

from pydantic import BeforeValidator, Field, WithJsonSchema

from accel.api import replies
from accel.api.context import RequestContext
from accel.api.http.routing import route
from accel.api.request_fields import Body, Name, PageQuery, ProjectId
from accel.ledger.projects import quotas
from accel.ledger.projects.quotas import QuotaUse
from accel.model.sharing.quota import MAX_LIMITS, Value

# The built-in server decodes all of a path but its slashes.
Project = Annotated[ProjectId, BeforeValidator(lambda name: name.replace("%2F", "/"))]
# `Quota.with_changes` checks the values, as their types depend on their keys.
NewValue = Annotated[Any, WithJsonSchema({"type": ["number", "boolean", "null"]})]


class NewQuota(Body):
    limits: Annotated[
        dict[Name, NewValue],
        Field(
            max_length=2 * (MAX_LIMITS + 2),
            description="By resource class, `cards`, `cards:MODEL`, `max_duration` (in seconds) "
            "or `self_service`. Null removes a key.",
            examples=[{"cards": 4, "cards:H100": 1.5, "max_duration": 28800, "self_service": True}],
        ),
    ]


class Quota(replies.Reply):
    project_id: str
    limits: Mapping[str, Value]
    """By resource class, `cards`, `cards:MODEL`, `max_duration` (in seconds) or `self_service`."""
    held: Mapping[str, float]
    """What the project holds: in `cards`, of each class, and against each limit."""


class CheckedQuota(Quota):
    unmatched: list[str]
    """The keys with a class or a model that no device has, perhaps because it is misspelt."""


class QuotaList(replies.Paged):
    quotas: list[CheckedQuota]


class QuotasController:
    @route("GET", "/v2/quotas", "accel:quota:get_all")
    def get_all(self, ctx: RequestContext, query: PageQuery) -> QuotaList:
        page = ctx.ledger.read(quotas.list_page, query.paging())
        return {"quotas": _show_checked(ctx, *page.items), **ctx.next_link(page)}

    @route("GET", "/v2/quotas/{project}", "accel:quota:get_one")
    def get_one(self, ctx: RequestContext, project: Project) -> CheckedQuota:
        return _show_checked(ctx, ctx.ledger.read(quotas.get, project))[0]

    @route("PUT", "/v2/quotas/{project}", "accel:quota:update")
    def put(self, ctx: RequestContext, project: Project, body: NewQuota) -> CheckedQuota:
        """Create or replace a project's quota."""
        use = ctx.ledger.write(quotas.update, project, body.limits, merge=False)
        return _show_checked(ctx, use)[0]

    @route("PATCH", "/v2/quotas/{project}", "accel:quota:update")
    def patch(self, ctx: RequestContext, project: Project, body: NewQuota) -> CheckedQuota:
        """Change some keys of a project's quota, which is created if need be."""
        use = ctx.ledger.write(quotas.update, project, body.limits, merge=True)
        return _show_checked(ctx, use)[0]

    @route("DELETE", "/v2/quotas/{project}", "accel:quota:delete", 204)
    def delete(self, ctx: RequestContext, project: Project) -> None:
        ctx.ledger.write(quotas.delete, project)


def _show_checked(ctx: RequestContext, *uses: QuotaUse) -> list[CheckedQuota]:
    offered = ctx.ledger.read(quotas.list_offered)
    return [
        {**show_quota(use), "unmatched": use.quota.unmatched_keys(offered) if use.quota else []}
        for use in uses
    ]


def show_quota(use: QuotaUse) -> Quota:
    return {
        "project_id": use.project_id,
        "limits": use.quota.values() if use.quota else {},
        "held": use.held.summary(use.quota),
    }
