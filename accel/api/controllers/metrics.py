"""/metrics: the routes that Prometheus scrapes."""

from dataclasses import replace

import webob

from accel.api.context import RequestContext
from accel.api.http.routing import route
from accel.ledger.transaction import Ledger

ALL_PROJECTS = "accel:metrics:all_projects"


class MetricsController:
    @route("GET", "/metrics", "accel:metrics:get", media="text/plain")
    def get(self, ctx: RequestContext) -> webob.Response:
        """Read the fleet's metrics, in Prometheus's text format.

        Only the routes under `/metrics` also take their token as `Authorization: Bearer`.
        """
        from accel.api import prometheus  # Prometheus's library would slow every start.

        body = _scrapers_ledger(ctx).read(prometheus.render, ctx.backend.cloud)
        return webob.Response(body, content_type=prometheus.CONTENT_TYPE)

    # Apart from the rest, which a large fleet would otherwise lose to the scrape's timeout.
    @route("GET", "/metrics/vans", "accel:metrics:get", media="text/plain")
    def get_vans(self, ctx: RequestContext) -> webob.Response:
        """Read a series for each held VAN, with its GPU, instance and project."""
        from accel.api import prometheus

        body = _scrapers_ledger(ctx).read(prometheus.render_vans)
        return webob.Response(body, content_type=prometheus.CONTENT_TYPE)


def _scrapers_ledger(ctx: RequestContext) -> Ledger:
    # A rule of its own, so that a scraper needs no right to other projects' requests.
    return ctx.ledger.on_behalf_of(replace(ctx.ledger.caller, sees_all=ctx.allows(ALL_PROJECTS)))
