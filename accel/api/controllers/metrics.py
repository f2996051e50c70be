"""/metrics"""

import webob

from accel.api.call import RequestContext
from accel.api.routing import route


class MetricsController:
    @route("GET", "/metrics", "accel:metrics:get", media="text/plain")
    def get(self, call: RequestContext) -> webob.Response:
        from accel.api import exposition  # Prometheus's library would slow every start.

        body = call.backend.ledger.read(exposition.render, call.backend.cloud)
        return webob.Response(body, content_type=exposition.CONTENT_TYPE)
