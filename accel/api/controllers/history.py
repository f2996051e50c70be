"""/v2/history: the events that the ledger has recorded."""

from typing import Literal

from accel.api import replies, views
from accel.api.context import RequestContext
from accel.api.http.routing import route
from accel.api.request_fields import PageQuery, Text, Uuid
from accel.errors import Invalid
from accel.ledger.reporting import history
from accel.model.records import Paging


class HistoryQuery(PageQuery):
    instance: Uuid | None = None
    van: Uuid | None = None
    hostname: Text | None = None
    request_id: Text | None = None
    sort_dir: Literal["asc", "desc"] = "asc"


class HistoryController:
    @route("GET", "/v2/history", "accel:history:get_all")
    def get_all(self, ctx: RequestContext, query: HistoryQuery) -> replies.EventList:
        """List events, oldest first unless `sort_dir` is `desc`.

        A marker is an event's `id`. Notifications carry the same events.

        The `subject` of a VAN's event is its deployable. Its `detail` is the VAN's fault, or else
        its offer, unless another is given here in parentheses.

        - `van.claimed`, `van.bound`, `van.failed`: the unit was claimed; it is ready; its bind
          failed.
        - `van.moved`: its place was taken, and it got another.
        - `van.lost`, `van.restored`: it went from the hardware; it is back.
        - `van.programming`, `van.programmed`: its owner asked for another bitstream; it has it.
        - `van.attached`, `van.detached`: a guest is about to get it; has left it (the hypervisor
          and the guest).
        - `van.released`, `van.withheld`: it awaits cleaning; it is released, but still open.
        - `van.quarantined`, `van.retried`: its cleaning failed; an admin asked for another try.
        - `van.marked_clean`: an admin declared it clean (the reason). The next event says whether
          it was freed.
        - `van.cleaned`: its place is clean, or was freed on an admin's word.
        - `van.forgotten`: it awaited cleaning on a device that was forgotten.
        - `van.reappeared`: a released unit was found again.
        - `van.recovered`, `van.adopted`: a restored database heard of a unit that it lacked, which
          has no owner; an admin gave it one.
        - `van.transferred`: it passed to another project, such as its pod's.
        - `van.imported`: it was taken over from Cyborg.

        The events of an accelerator request have no subject.

        - `arq.expired`, `arq.orphaned`: accel deleted it, as it was not bound; as its server had
          gone.
        - `arq.evicted`: it was another project's, on a server that Nova needed.
        - `arq.reassigned`: it was given its server's project.
        - `arq.forced`: an admin released it by force.

        The subject of a binding's event is its UUID.

        - `binding.queued`: it waits in the queue (its profile).
        - `binding.served`, `binding.cancelled`: it left the queue with its units; its caller
          deleted it.
        - `binding.queue_failed`: it expired in the queue, or could no longer be served (its fault).
        - `binding.extended`: its lease was extended (by how much).
        - `binding.overdue`: its lease has ended, and it cannot be released (the first reason). It
          comes once, unless the lease is extended.
        - `binding.expired`: its lease has ended, and `van.released` follows for each unit.
        - `binding.displaced`: a member's binding gave up its UUID, or its instance's, to another
          project's admin or service (the new UUID). The subject is the former UUID.

        The events of a move have its instance, and the host that it is to leave. They have no
        subject.

        - `move.started`: the instance got its first units at the destination (the two hosts).
        - `move.confirmed`, `move.reverted`: it released those at the source; those at the
          destination (the two hosts).

        The subject of a device's event is its address.

        - `device.found`, `device.imported`: an agent reported it (the driver); it was taken over
          from Cyborg.
        - `device.enabled`, `device.disabled`, `device.forgotten`: an admin did that (the reason
          for disabling it).
        - `device.missing`, `device.faulty`, `device.recovered`: it is gone; it is unusable (the
          fault); that is over.
        - `device.clean_requested`, `device.cleaned`, `device.clean_failed`: an admin ordered its
          drives erased; that worked (their serials); it failed (the reason).

        These have a deployable's or a profile's name as their subject.

        - `deployable.open`, `deployable.draining`, `deployable.blank`: its supply state changed
          (the type and the scheduler).
        - `deployable.changed`: its offers changed (their names).
        - `attribute.created`, `attribute.deleted`: an admin changed one (`KEY=VALUE`).
        - `profile.created`, `profile.deleted`: an admin changed one.
        - `profile.updated`: an apply changed one (`groups`, or else `description`).

        The rest are about hosts and projects.

        - `host.found`, `host.rebooted`: it is new; it has a new boot id.
        - `host.silent`, `host.returned`: its heartbeats stopped; they resumed.
        - `host.drained`, `host.resumed`, `host.forgotten`: an admin did that (the drain's reason).
        - `host.cloned`, `host.chosen`: a second machine uses its name; an admin chose one (that
          machine's boot id).
        - `host.held_back`, `host.hold_ended`: cards are held back for the queued binding that is
          the subject (how many, and until when); they are open again (whether the time ran out).
        - `clock.jumped`: the database's clock was set (by how many seconds).
        - `quota.set`, `quota.deleted`: an admin changed one (the limits that were set).
        - `quota.refused`: Nova's request was over the quota (the limit, what is held and what was
          asked). The subject is the profile, if it was refused at its fetch.
        - `token.created`, `token.revoked`: an admin did that (its role, and who). The subject is
          its UUID.
        """
        if query.marker and not query.marker.isdecimal():
            raise Invalid("marker: in the history, a marker is an event's id.")
        paging = Paging(query.limit, query.marker, descending=query.sort_dir == "desc")
        filters = {
            "instance_uuid": query.instance,
            "van_uuid": query.van,
            "hostname": query.hostname,
            "request_id": query.request_id,
        }
        page = ctx.ledger.read(history.list_events, paging, filters)
        return {"history": [views.show_event(each) for each in page.items], **ctx.next_link(page)}
