"""Counts for how long each project has held units, and compares that with accel's report."""

from collections import Counter, defaultdict
from datetime import timedelta

from tests.simulation import clocks
from tests.simulation.scheduler import Violation
from tests.simulation.sharing import units
from tests.simulation.sharing.commits import owner_of

EVENTS = ("usage compared with the cards", "usage compared with the whole run")
WATCHED = 8
"""Seconds for which the cards are watched."""
TOLERANCE = 0.01
"""Seconds. A report has millionths of an hour."""


class Usage:
    """It counts by project and instance, in seconds, under the names of the report's columns."""

    def __init__(self, world, sharing):
        self._world, self._sharing, self._scheduler = world, sharing, world.scheduler
        self._counted = defaultdict(Counter)
        self._since = {}
        """By VAN, when it came to count against its owner."""
        self._misdated, self._forgotten = set(), set()
        """Limit: usage goes by the clock, and a restore loses what came after the backup."""

    def check(self, commit):
        """A unit counts from its claim to its release, even while a fault keeps it off the card."""
        before, after = (
            {
                (uuid, owner_of(van)): van
                for uuid, van in state.vans.items()
                if units.is_charged(van)
            }
            for state in (commit.before, commit.after)
        )
        for key in sorted(before.keys() ^ after.keys()):
            van = before.get(key) or after[key]
            if commit.task in self._world.clocks.misled:
                self._misdated.add(van.instance)
            if key in after:
                self._since[key] = commit.began
            elif key in self._since:
                seconds = max(0, commit.began - self._since.pop(key))
                _add(self._counted[owner_of(van)], van.unit.place.offer, seconds)

    def restored(self, before, after):
        for uuid in before.vans.keys() | after.vans.keys():
            old, new = before.vans.get(uuid), after.vans.get(uuid)
            if old != new:
                self._forgotten |= {van.instance for van in (old, new) if van}
        # The VANs of a forgotten card are in neither state.
        if self._scheduler.counts["device forgotten"] or self._scheduler.counts["host forgotten"]:
            known = {van.instance for van in after.vans.values()}
            self._forgotten |= {instance for _, instance in self._counted} - known

    def require_equal_to_cards(self):
        """With all at rest, guests start. For some seconds, usage must be what they have open."""
        world, sharing = self._world, self._sharing
        for request in sharing.bound():
            world.clients.boot(request)
            world.run_until_idle()
        counted, watched = defaultdict(Counter), set()
        for request in world.clients.requests:
            for card, name, uuid in request.opened:
                if name in card.host.machine.opened and name in card.openables():
                    offers = (group.offer_on(card) for group in units.GROUPS[request.profile])
                    project = request.owner or sharing.state.vans[uuid].project
                    _add(counted[project, request.instance], next(filter(None, offers)), WATCHED)
                    watched.add(uuid)
        # No guest can open a unit that is lost, or whose client has gone.
        vans = sharing.state.vans.values()
        unwatched = {v.instance for v in vans if units.is_charged(v) != (v.uuid in watched)}
        unwatched -= {v.instance for v in vans if v.uuid in watched and v.state == "Released"}
        since = world.clocks.now()
        world.pass_time(WATCHED)
        self._compare(counted, since, unwatched | self._misdated, EVENTS[0])

    def require_equal_to_run(self):
        """Once all is released."""
        self._world.pass_time(1)
        since = clocks.START - timedelta(days=1)
        self._compare(self._counted, since, self._misdated | self._forgotten, EVENTS[1])

    def _compare(self, counted, since, unknown, event):
        lines = self._world.services.api.all("usage", f"from={since:%FT%T.%f}&by=project,instance")
        reported = {(each["project_id"], each["instance_uuid"]): each for each in lines}
        for owner in sorted(key for key in {*counted, *reported} if key[1] not in unknown):
            for name in ("unit_hours", "card_hours"):
                said, seen = reported.get(owner, {}).get(name, 0) * 3600, counted[owner][name]
                if abs(said - seen) > TOLERANCE:
                    what = f"{said:.2f} s of {name}, and {seen:.2f} s were counted"
                    raise Violation(2, f"the usage of {owner} is {what}")
            if counted[owner]["unit_hours"]:
                self._scheduler.count(event, owner)


def _add(count, offer, seconds):
    count.update(unit_hours=seconds, card_hours=seconds * units.count(offer, units.CARDS))
