"""Hosts of simulated GPUs, on which projects bind and queue."""

from tests.support import fleet
from tests.support.api import vgpu
from tests.support.supply import LARGE, SMALL

CONFIG = """
[DEFAULT]
host_timeout = 1000000
heartbeat_interval = 100000
periodic_interval = 100000
"""
QUARTER, HALF, CARD = vgpu(SMALL), vgpu(LARGE), vgpu(LARGE, 2)


def add_host(rig, name, cards):
    rig.start_agent(name, fleet.machine(*["simgpu"] * cards))


def conduct(rig, seconds=0):
    """Let time pass, and the conductor serve the queue. A hold's end may serve more."""
    if seconds:
        rig.advance(seconds, seconds)
    rig.run("queue", "holds", "queue")
    rig.settle()


def enqueue(rig, *groups, api=None, **fields):
    """Return a binding that had to queue, once the conductor has seen it."""
    profile = rig.api.profile(*groups)
    reply = (api or rig.api).try_bind(device_profile_name=profile, queue=True, **fields)
    assert (reply.status, reply.json.get("state")) == (202, "Queued"), reply.body
    conduct(rig)
    return reply.json


def release(rig, *bindings):
    for binding in bindings:
        rig.release(binding)
    conduct(rig)


def states(rig, *bindings):
    return [rig.api.binding(each)["state"] for each in bindings]


def held_back(rig):
    """Return the host and the number of cards of each hold, by its binding's UUID."""
    holds = ((each["uuid"], each["held_back"]) for each in rig.api.all("queue"))
    return {uuid: (held["hostname"], len(held["addresses"])) for uuid, held in holds if held}
