"""/v2/history: the events that the ledger has recorded."""

from typing import Literal

from accel.api import replies, views
from accel.api.context import RequestContext
from accel.api.http.routing import route
from accel.api.request_fields import PageQuery, Text, Uuid
from accel.errors import Invalid
from accel.ledger.reporting import history
from accel.model.records import Paging


class HistoryQuery(PageQuery):
    instance: Uuid | None = None
    van: Uuid | None = None
    hostname: Text | None = None
    request_id: Text | None = None
    sort_dir: Literal["asc", "desc"] = "asc"


class HistoryController:
    @route("GET", "/v2/history", "accel:history:get_all")
    def get_all(self, ctx: RequestContext, query: HistoryQuery) -> replies.EventList:
        if query.marker and not query.marker.isdecimal():
            raise Invalid("marker: in the history, a marker is an event's id.")
        paging = Paging(query.limit, query.marker, descending=query.sort_dir == "desc")
        filters = {
            "instance_uuid": query.instance,
            "van_uuid": query.van,
            "hostname": query.hostname,
            "request_id": query.request_id,
        }
        page = ctx.ledger.read(history.list_events, paging, filters)
        return {"history": [views.show_event(each) for each in page.items], **ctx.next_link(page)}
