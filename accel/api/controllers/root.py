"""Version discovery and the health check, which need no token."""

from accel.api import microversions
from accel.api.context import Json, RequestContext
from accel.api.http.routing import route
from accel.ledger.transaction import ping


class RootController:
    @route("GET", "/", rule=None)
    def root(self, ctx: RequestContext) -> Json:
        """List the API's versions."""
        version = _version(ctx, "v2")
        return {
            "name": "OpenStack Accelerator API",
            "description": "accel manages accelerators from discovery to release.",
            "versions": [version],
            "default_version": version,
        }

    @route("GET", "/v2", rule=None)
    def v2(self, ctx: RequestContext) -> Json:
        """Show the range of microversions."""
        return _version(ctx, "v2.0")

    @route("GET", "/healthcheck", rule=None)
    def healthcheck(self, ctx: RequestContext) -> Json:
        """Check that the database answers."""
        ctx.backend.ledger.read(ping)
        return {"status": "ok"}


def _version(ctx: RequestContext, name: str) -> Json:
    return {
        "id": name,
        "status": "CURRENT",
        "min_version": str(microversions.MINIMUM),
        "max_version": str(microversions.MAXIMUM),
        "links": [{"rel": "self", "href": f"{ctx.base_url}/v2/"}],
    }
