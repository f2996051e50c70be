"""Version discovery, the health check and /openapi.json, which need no token."""

import threading
from collections.abc import Callable, Sequence
from functools import cache

from accel.api import microversions, replies
from accel.api.context import RequestContext
from accel.api.http import openapi
from accel.api.http.routing import Route, route
from accel.ledger.transaction import ping


class RootController:
    def __init__(self, list_routes: Callable[[], Sequence[Route]]) -> None:
        """`list_routes` is called at the first request, since the table includes these routes."""
        self._document = cache(lambda strategy: openapi.build_document(list_routes(), strategy))
        # The document takes a second to build, and `cache` lets concurrent callers each build it.
        self._document_lock = threading.Lock()

    @route("GET", "/", rule=None)
    def root(self, ctx: RequestContext) -> replies.VersionList:
        """List the API's versions."""
        version = _show_version(ctx, "v2")
        return {
            "name": "OpenStack Accelerator API",
            "description": "accel manages accelerators from discovery to release.",
            "versions": [version],
            "default_version": version,
        }

    @route("GET", "/v2", rule=None)
    def v2(self, ctx: RequestContext) -> replies.Version:
        """Show the range of microversions."""
        return _show_version(ctx, "v2.0")

    @route("GET", "/healthcheck", rule=None)
    def healthcheck(self, ctx: RequestContext) -> replies.Health:
        """Check that the database answers."""
        ctx.backend.ledger.read(ping)
        return {"status": "ok"}

    @route("GET", "/openapi.json", rule=None)
    def openapi_document(self, ctx: RequestContext) -> replies.OpenApiDocument:
        """Describe the API."""
        with self._document_lock:
            document = self._document(ctx.backend.strategy.name)
        return {**document, "servers": [{"url": ctx.base_url}]}


def _show_version(ctx: RequestContext, name: str) -> replies.Version:
    return {
        "id": name,
        "status": "CURRENT",
        "min_version": str(microversions.MINIMUM),
        "max_version": str(microversions.MAXIMUM),
        "links": [{"rel": "self", "href": f"{ctx.base_url}/v2/"}],
    }
