"""/metrics: the route that Prometheus scrapes."""

import webob

from accel.api.context import RequestContext
from accel.api.http.routing import route


class MetricsController:
    @route("GET", "/metrics", "accel:metrics:get", media="text/plain")
    def get(self, ctx: RequestContext) -> webob.Response:
        """Read the fleet's metrics, in Prometheus's text format."""
        from accel.api import prometheus  # Prometheus's library would slow every start.

        body = ctx.backend.ledger.read(prometheus.render, ctx.backend.cloud)
        return webob.Response(body, content_type=prometheus.CONTENT_TYPE)
