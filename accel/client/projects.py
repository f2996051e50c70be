"""The client's methods for the tokens, quotas and usage of projects."""

from collections.abc import Mapping, Sequence
from datetime import datetime
from uuid import UUID

from accel.client.errors import ClientError
from accel.client.transport import Transport, without_none
from accel.client.types import CreatedToken, Quota, Token, UsageLine, UsageReport


class ProjectMethods:
    """A base class of `Client`. Durations are in seconds, and a time without a zone is in UTC."""

    _api: Transport

    def create_token(
        self,
        project_id: str,
        role: str,
        *,
        expires_at: datetime | None = None,
        duration: int | None = None,
    ) -> CreatedToken:
        """Create a token. Only this result has its secret."""
        body = without_none(
            project_id=project_id, role=role, expires_at=_iso(expires_at), duration=duration
        )
        return self._api.parse(CreatedToken, self._api.send("POST", ["tokens"], body))

    def tokens(self, project_id: str | None = None) -> list[Token]:
        return self._api.list_all(Token, "tokens", project_id=project_id)

    def revoke_token(self, uuid: str | UUID) -> None:
        try:
            canonical = str(UUID(str(uuid)))
        except ValueError:
            # It may be the secret, which must reach neither a message nor a proxy's log of URLs.
            raise ClientError("A token is revoked by its UUID, which the list shows.") from None
        self._api.send("DELETE", ["tokens", canonical])

    def set_quota(self, project_id: str, limits: Mapping[str, float | None]) -> Quota:
        """Set these keys of a project's quota, and keep its others. None removes a key."""
        reply = self._api.send("PATCH", ["quotas", project_id], {"limits": dict(limits)})
        return self._api.parse(Quota, reply)

    def quota(self, project_id: str) -> Quota:
        """Read a project's quota, with what it holds against each limit."""
        return self._api.parse(Quota, self._api.send("GET", ["quotas", project_id]))

    def quotas(self) -> list[Quota]:
        return self._api.list_all(Quota, "quotas")

    def delete_quota(self, project_id: str) -> None:
        self._api.send("DELETE", ["quotas", project_id])

    def usage(
        self,
        start: datetime | None = None,
        end: datetime | None = None,
        *,
        by: Sequence[str] = ("project",),
        project_id: str | None = None,
    ) -> UsageReport:
        """Report the hours held from `start` until before `end`, by default this month so far.

        `by` has any of "project", "model" and "instance".
        """
        pages = list(self._api.iter_pages("usage", **_usage_query(start, end, by, project_id)))
        rows = (self._api.parse(list[UsageLine], page.get("usage")) for page in pages)
        return UsageReport(
            start=self._api.parse(str, pages[0].get("from")),
            end=self._api.parse(str, pages[0].get("to")),
            usage=[row for each in rows for row in each],
        )

    def usage_csv(
        self,
        start: datetime | None = None,
        end: datetime | None = None,
        *,
        by: Sequence[str] = ("project",),
        project_id: str | None = None,
    ) -> str:
        """Return the report of `usage` as CSV."""
        return self._api.get_csv("usage", **_usage_query(start, end, by, project_id))


def _usage_query(
    start: datetime | None, end: datetime | None, by: Sequence[str], project_id: str | None
) -> dict[str, str | None]:
    return {"from": _iso(start), "to": _iso(end), "by": ",".join(by), "project_id": project_id}


def _iso(time: datetime | None) -> str | None:
    return time.isoformat() if time else None
