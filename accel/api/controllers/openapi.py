"""/openapi.json"""

from collections.abc import Callable, Sequence
from functools import cache

from accel.api.context import Json, RequestContext
from accel.api.http import openapi
from accel.api.http.routing import Route, route


class OpenApiController:
    def __init__(self, routes: Callable[[], Sequence[Route]]) -> None:
        """The table is asked for late, because this route is in it."""
        self._document = cache(lambda strategy: openapi.build_document(routes(), strategy))

    @route("GET", "/openapi.json", rule=None)
    def get(self, ctx: RequestContext) -> Json:
        """Describe the API."""
        return {**self._document(ctx.backend.strategy.name), "servers": [{"url": ctx.base_url}]}
