"""/v2/tokens: create, list and revoke the tokens of a site without Keystone."""

from datetime import datetime, timedelta
from typing import Literal

from accel.api import auth, policy, replies, views
from accel.api.context import RequestContext
from accel.api.http.routing import route
from accel.api.request_fields import MAX_DURATION, Body, Duration, PageQuery, ProjectId, Time, Uuid
from accel.errors import Conflict, Forbidden, Invalid
from accel.ledger.projects import tokens


class NewToken(Body):
    project_id: ProjectId
    role: Literal["reader", "member", "manager", "admin", "service"]
    expires_at: Time | None = None
    duration: Duration | None = None


class TokenQuery(PageQuery):
    project_id: ProjectId | None = None


class Token(replies.Reply):
    uuid: replies.Uuid
    project_id: str
    role: str
    created_at: replies.Time
    expires_at: replies.Time | None


class CreatedToken(Token):
    token: str
    """The secret, for `X-Auth-Token`. It is shown only this once."""


class TokenList(replies.Paged):
    tokens: list[Token]


class TokensController:
    @route("POST", "/v2/tokens", "accel:token:create", 201)
    def create(self, ctx: RequestContext, body: NewToken) -> CreatedToken:
        """Create a token, and show its secret.

        It expires at `expires_at` or after `duration`, if either is given. The reply is 409 unless
        the service's `auth_strategy` is `token`.
        """
        if not isinstance(ctx.backend.strategy, auth.TokenAuth):
            raise Conflict(
                f"This service authenticates with {ctx.backend.strategy.name}, and would not "
                "accept the token. accel's own tokens need [api] auth_strategy = token."
            )
        expires_at = _expiry(body, ctx.ledger.clock())
        _require_no_more_rights(ctx, body, expires_at)
        token, text = ctx.ledger.write(
            tokens.create, body.project_id, body.role, expires_at, ctx.identity.user_id
        )
        return {**_show_token(token), "token": text}

    @route("GET", "/v2/tokens", "accel:token:get_all")
    def get_all(self, ctx: RequestContext, query: TokenQuery) -> TokenList:
        page = ctx.ledger.read(tokens.list_page, query.paging(), query.project_id)
        return {"tokens": [_show_token(each) for each in page.items], **ctx.next_link(page)}

    @route("DELETE", "/v2/tokens/{uuid}", "accel:token:delete", 204)
    def delete(self, ctx: RequestContext, uuid: Uuid) -> None:
        ctx.ledger.write(tokens.revoke, uuid, ctx.identity.user_id)


def _expiry(body: NewToken, now: datetime) -> datetime | None:
    """Return when the token is to expire, if ever."""
    if body.expires_at is None:
        return now + timedelta(seconds=body.duration) if body.duration else None
    if body.duration:
        raise Invalid("expires_at: give either it or duration.")
    if not 0 < (body.expires_at - now).total_seconds() <= MAX_DURATION:
        raise Invalid(
            f"expires_at: it must lie within {MAX_DURATION // 86400} days after now, "
            f"which is {views.format_time(now)}."
        )
    return body.expires_at


def _require_no_more_rights(
    ctx: RequestContext, body: NewToken, expires_at: datetime | None
) -> None:
    """Raise Forbidden if the new token would outlive the caller's, or be allowed more."""
    caller = ctx.identity
    if caller.expires_at and (expires_at is None or expires_at > caller.expires_at):
        raise Forbidden(
            "expires_at: a token cannot create one that outlives it, "
            f"and yours expires at {views.format_time(caller.expires_at)}."
        )
    # A policy file may open this route to others than admins.
    if body.project_id != caller.project_id:
        ctx.authorize(policy.ALL_PROJECTS)
    if not {"admin", body.role} & set(caller.roles):
        raise Forbidden(f"role: only an admin or a {body.role} may create such a token.")


def _show_token(token: tokens.TokenRecord) -> Token:
    return {
        "uuid": token.uuid,
        "project_id": token.project_id,
        "role": token.role,
        "created_at": views.format_time(token.created_at),
        "expires_at": views.format_time(token.expires_at) if token.expires_at else None,
    }
