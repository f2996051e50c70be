"""/v2/hosts: list hosts; drain, resume or forget one, or choose between its clones."""

from accel.api import replies, views
from accel.api.context import RequestContext
from accel.api.http.routing import route
from accel.api.request_fields import Body, PageQuery, Text
from accel.ledger.admin import removal
from accel.ledger.inventory import hosts
from accel.ledger.sync import host_clones


class HostQuery(PageQuery):
    alive: bool | None = None


class DrainOptions(Body):
    reason: Text | None = None


class BootChoice(Body):
    boot_id: Text


class HostsController:
    @route("GET", "/v2/hosts", "accel:host:get_all")
    def get_all(self, ctx: RequestContext, query: HostQuery) -> replies.HostList:
        page = ctx.ledger.read(hosts.list_hosts, query.paging(), query.alive)
        return {"hosts": [views.show_host(ctx, each) for each in page.items], **ctx.next_link(page)}

    @route("GET", "/v2/hosts/{name}", "accel:host:get_one")
    def get_one(self, ctx: RequestContext, name: Text) -> replies.Host:
        """Show a host.

        `name` may also be the hypervisor's name for it, with or without its domain.
        """
        return views.show_host(ctx, ctx.ledger.read(hosts.get_host, name))

    @route("POST", "/v2/hosts/{name}/drain", "accel:host:drain", 204)
    def drain(self, ctx: RequestContext, name: Text, body: DrainOptions) -> None:
        """Keep new binds off a host."""
        ctx.ledger.write(hosts.drain_host, name, body.reason)

    @route("POST", "/v2/hosts/{name}/resume", "accel:host:drain", 204)
    def resume(self, ctx: RequestContext, name: Text) -> None:
        """Let a drained host take binds again."""
        ctx.ledger.write(hosts.resume_host, name)

    @route("POST", "/v2/hosts/{name}/choose", "accel:host:choose", 204)
    def choose(self, ctx: RequestContext, name: Text, body: BootChoice) -> None:
        """Of the machines that use a host's name, make the one with this boot id the host.

        The others are then its clones. The reply is 409 if the boot id is neither the host's nor a
        running clone's.
        """
        ctx.ledger.write(host_clones.choose_boot, name, body.boot_id)

    @route("DELETE", "/v2/hosts/{name}", "accel:host:forget", 204)
    def forget(self, ctx: RequestContext, name: Text) -> None:
        """Remove the records of a host that is gone for good.

        The reply is 409 unless it is silent, and no instance holds a unit there.
        """
        ctx.ledger.write(removal.forget_host, name)
