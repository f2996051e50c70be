"""/v2/bitstreams: list the bitstreams that the caller may use."""

from itertools import islice
from typing import Annotated

from pydantic import Field

from accel.api import replies, views
from accel.api.context import RequestContext
from accel.api.http.routing import route
from accel.api.request_fields import PageQuery
from accel.model.records import Page

# Each item costs a read of its file.
MAX_BITSTREAMS = 100


class BitstreamQuery(PageQuery):
    marker: Annotated[str, Field(max_length=300, pattern=r"^[^\x00-\x1f\x7f]*$")] | None = None


class BitstreamsController:
    @route("GET", "/v2/bitstreams", "accel:bitstream:get_all")
    def get_all(self, ctx: RequestContext, query: BitstreamQuery) -> replies.BitstreamList:
        """List the bitstreams that the caller may use.

        Unusable ones are listed too, with their `fault`. A page has at most 100, and a marker comes
        only from `next`.
        """
        limit = min(query.limit, MAX_BITSTREAMS)
        found = ctx.backend.cloud.bitstreams.listing(query.marker, ctx.forwarded_credentials())
        items = list(islice(found, limit + 1))
        page = Page(items[:limit], items[-2].marker if len(items) > limit else None)
        shown = [views.show_bitstream(each) for each in page.items]
        return {"bitstreams": shown, **ctx.next_link(page)}
