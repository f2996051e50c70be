"""A host whose three cards are shared among projects, for the map."""

from types import SimpleNamespace
from urllib.parse import quote

from tests.support.api import vgpu
from tests.support.fleet import machine
from tests.support.quotas import set_quota
from tests.support.sample_fleet import FIRST, SECOND, SMALL, THIRD

MARKUP = "[red]<b id=planted>&amp;\u202e"
"""A project that is over its quota."""
ESCAPED = r"[red]<b id=planted>&amp;\u202e"


def build(rig):
    """`vision` has a quota and `payments` none. Each has an overdue lease and a queued request."""

    def bind(project, card, **fields):
        return rig.bind(SMALL, on=card, project_id=project, **fields)

    def enqueue(project):
        card = vgpu("simgpu-large", 2)
        return rig.bind(card, project_id=project, queue=True, expect="Queued")

    rig.start_agent("gpu-01", machine(*["simgpu"] * 3))
    limits = {"cards": 2, "VGPU": 4, "max_duration": 8 * 3600, "self_service": True}
    set_quota(rig.api, limits, "vision")
    made = SimpleNamespace(
        our_lease=bind("vision", FIRST, duration=3600),
        our_overdue=bind("vision", FIRST, duration=1),
        their_overdue=bind("payments", SECOND, duration=2),
        over_quota=bind(MARKUP, THIRD),
        our_request=enqueue("vision"),
        their_request=enqueue("payments"),
    )
    set_quota(rig.api, {"cards": 0.1}, quote(MARKUP))
    for binding in (made.our_overdue, made.their_overdue):
        path = f"/v2/vans/{binding['vans'][0]['uuid']}/attachment"
        guest = {"hypervisor": "libvirt", "guest": f"vm-of-{binding['project_id']}"}
        rig.api.expect(204, "PUT", path, guest)
    rig.advance(3)
    rig.run("leases", "queue", "holds")
    rig.settle()
    return made


def secrets_of_others(made):
    """Return what a member of `vision` must not be shown."""
    theirs = (made.their_overdue, made.their_request, made.over_quota)
    uuids = (binding[key] for binding in theirs for key in ("uuid", "instance_uuid"))
    return ["payments", "planted", *uuids]
