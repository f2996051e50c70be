"""/v2/usage: for how long projects have held accelerators."""

import csv
import io
import unicodedata
from collections.abc import Sequence
from datetime import UTC, datetime, timedelta
from typing import Annotated, Literal, NotRequired, cast

import webob
from pydantic import Field
from typing_extensions import TypedDict

from accel.api import replies
from accel.api.context import RequestContext
from accel.api.http.routing import route
from accel.api.request_fields import CommaSeparated, PageQuery, ProjectId, Time, Uuid
from accel.errors import Invalid, escape_unprintable
from accel.ledger.reporting import usage

COLUMNS = {"project": "project_id", "model": "model", "instance": "instance_uuid"}
DECIMALS = 6
EARLIEST = datetime.min + timedelta.resolution
FORMULA_STARTS = ("=", "+", "-", "@")


Groupings = Annotated[
    list[Literal["project", "model", "instance"]], Field(min_length=1), CommaSeparated
]


class UsageQuery(PageQuery):
    since: Time | None = Field(
        None, alias="from", description="A date or a time. By default, the start of the month."
    )
    until: Time | None = Field(
        None, alias="to", description="The first moment that does not count. By default, now."
    )
    by: Groupings = Field(["project"], description="Only usage by instance comes in pages.")
    project_id: ProjectId | None = None
    format: Literal["json", "csv"] = Field("json", description="CSV is never in pages.")
    marker: Uuid | None = Field(None, description="The last instance of the page before.")

    def period(self, now: datetime) -> tuple[datetime, datetime]:
        """Return the period's start and end, or raise Invalid if they are in the wrong order."""
        until = self.until or now
        # The month of a period that ends at midnight on the first is the one before.
        last = min(now, max(self.until or datetime.max, EARLIEST) - timedelta.resolution)
        since = self.since or datetime(last.year, last.month, 1)
        if since > until:
            end = "to" if self.until else "the present"
            raise Invalid(f"from: {_format_time(since)} is after {end}, {_format_time(until)}.")
        return since, until


class UsageLine(replies.Reply):
    """Of `project_id`, `model` and `instance_uuid`, it has those that `by` names."""

    project_id: NotRequired[str | None]
    model: NotRequired[str]
    """The product's name, or else the resource class."""
    instance_uuid: NotRequired[replies.Uuid]
    card_hours: float
    """A slice counts as its share of a card. NICs, drives and CPUs do not count."""
    unit_hours: float


Period = TypedDict("Period", {"from": replies.Time, "to": replies.Time})


class UsageReport(Period, replies.Paged):
    usage: list[UsageLine]


class UsageController:
    @route("GET", "/v2/usage", "accel:usage:get", other_media="text/csv")
    def get(self, ctx: RequestContext, query: UsageQuery) -> UsageReport | webob.Response:
        """Report the hours for which cards and units were held.

        By default it covers this month so far. JSON by instance comes in pages, and `limit` then
        counts instances. Any other report may have 100,000 rows.
        """
        since, until = query.period(ctx.ledger.clock())
        by = [COLUMNS[name] for name in dict.fromkeys(query.by)]
        wanted = usage.UsageQuery(since, until, by, query.project_id)
        period: Period = {"from": _format_time(since), "to": _format_time(until)}
        next_link: replies.Paged = {}
        if query.format == "json" and "instance" in query.by:
            page = ctx.ledger.read(usage.page_by_instance, wanted, query.limit, query.marker)
            ctx.query.update(period)  # So that every page is of the same period.
            lines, next_link = page.items, ctx.next_link(page)
        elif paged := sorted(query.model_fields_set & {"limit", "marker"}):
            raise Invalid(f"{paged[0]}: only usage by instance, as JSON, comes in pages.")
        else:
            lines = ctx.ledger.read(usage.report, wanted)
        if query.format == "csv":
            return _csv_response(by, lines)
        return {**period, "usage": [_show_line(by, line) for line in lines], **next_link}


def _format_time(time: datetime) -> str:
    """Format a period's end with any fraction of a second, so that it can be asked for again."""
    return time.replace(tzinfo=UTC).isoformat()


def _show_line(by: Sequence[str], line: usage.UsageLine) -> UsageLine:
    shown = cast(UsageLine, dict(zip(by, line.group, strict=True)))
    shown["card_hours"] = round(line.card_hours, DECIMALS)
    shown["unit_hours"] = round(line.unit_hours, DECIMALS)
    return shown


def _csv_response(by: Sequence[str], lines: Sequence[usage.UsageLine]) -> webob.Response:
    text = io.StringIO()
    writer = csv.writer(text)
    writer.writerow([*by, "card_hours", "unit_hours"])
    for line in lines:
        hours = (f"{each:.{DECIMALS}f}" for each in (line.card_hours, line.unit_hours))
        writer.writerow([*map(_as_text_cell, line.group), *hours])
    return webob.Response(text.getvalue().encode(), content_type="text/csv; charset=utf-8")


def _as_text_cell(name: str | None) -> str:
    """Return a name with an apostrophe before what a spreadsheet would take for a formula."""
    text = escape_unprintable(name or "")
    first = unicodedata.normalize("NFKC", text).lstrip()  # Some read full-width signs too.
    return f"'{text}" if first.startswith(FORMULA_STARTS) else text
