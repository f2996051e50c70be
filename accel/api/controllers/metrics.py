"""/metrics: the route that Prometheus scrapes."""

from dataclasses import replace

import webob
from pydantic import Field

from accel.api.context import RequestContext
from accel.api.http.routing import route
from accel.api.request_fields import Query

ALL_PROJECTS = "accel:metrics:all_projects"


class MetricsQuery(Query):
    vans: bool | None = Field(
        None, description="Whether each VAN has a series. By default, if up to 10,000 are held."
    )


class MetricsController:
    @route("GET", "/metrics", "accel:metrics:get", media="text/plain")
    def get(self, ctx: RequestContext, query: MetricsQuery) -> webob.Response:
        """Read the fleet's metrics, in Prometheus's text format."""
        from accel.api import prometheus  # Prometheus's library would slow every start.

        # A rule of its own, so that a scraper needs no right to other projects' requests.
        ledger = ctx.ledger
        ledger = ledger.on_behalf_of(replace(ledger.caller, sees_all=ctx.allows(ALL_PROJECTS)))
        body = ledger.read(prometheus.render, ctx.backend.cloud, with_vans=query.vans)
        return webob.Response(body, content_type=prometheus.CONTENT_TYPE)
