"""/v2/hosts"""

from accel.api import views
from accel.api.context import Json, RequestContext
from accel.api.http.routing import route
from accel.api.request_fields import Body, PageQuery, Text
from accel.ledger.admin import removal
from accel.ledger.inventory import maintenance, queries
from accel.ledger.sync import host_clones


class HostQuery(PageQuery):
    alive: bool | None = None


class Drain(Body):
    reason: Text | None = None


class Choice(Body):
    boot_id: Text


class HostsController:
    @route("GET", "/v2/hosts", "accel:host:get_all")
    def get_all(self, call: RequestContext, query: HostQuery) -> Json:
        page = call.ledger.read(queries.list_hosts, query.paging(), query.alive)
        return call.listing("hosts", page, views.show_host)

    @route("GET", "/v2/hosts/{name}", "accel:host:get_one")
    def get_one(self, call: RequestContext, name: Text) -> Json:
        return views.show_host(call, call.ledger.read(queries.get_host, name))

    @route("POST", "/v2/hosts/{name}/drain", "accel:host:drain", 204)
    def drain(self, call: RequestContext, name: Text, body: Drain) -> None:
        """Keep new binds off a host."""
        call.ledger.write(maintenance.drain, name, body.reason)

    @route("POST", "/v2/hosts/{name}/resume", "accel:host:drain", 204)
    def resume(self, call: RequestContext, name: Text) -> None:
        """Let a drained host take binds again."""
        call.ledger.write(maintenance.resume, name)

    @route("POST", "/v2/hosts/{name}/choose", "accel:host:choose", 204)
    def choose(self, call: RequestContext, name: Text, body: Choice) -> None:
        """Of the machines that use a host's name, make the one with this boot id the host."""
        call.ledger.write(host_clones.choose_boot, name, body.boot_id)

    @route("DELETE", "/v2/hosts/{name}", "accel:host:forget", 204)
    def forget(self, call: RequestContext, name: Text) -> None:
        call.ledger.write(removal.forget_host, name)
