"""/v2/hosts"""

from accel.api import views
from accel.api.call import Call, Json
from accel.api.fields import PageQuery, Text
from accel.api.routing import route
from accel.ledger import inventory


class HostQuery(PageQuery):
    alive: bool | None = None


class HostsController:
    @route("GET", "/v2/hosts", "accel:host:get_all")
    def get_all(self, call: Call, query: HostQuery) -> Json:
        page = call.ledger.read(inventory.list_hosts, query.paging(), query.alive)
        return call.listing("hosts", page, views.host)

    @route("GET", "/v2/hosts/{name}", "accel:host:get_one")
    def get_one(self, call: Call, name: Text) -> Json:
        return views.host(call, call.ledger.read(inventory.get_host, name))
