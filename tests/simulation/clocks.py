"""Clocks that are wrong for a while. Nothing may end early, or stay waiting afterwards."""

from datetime import datetime, timedelta

from greenlet import getcurrent

from tests.simulation.scheduler import Violation

DATABASE = "database"
SERVICES = ("api", "conductor-1", "conductor-2")
EVENTS = ("database's clock ahead", "database's clock behind", "one service's clock wrong")
ERRORS = (timedelta(hours=2), timedelta(days=100), timedelta(days=3650))
START = datetime(2030, 1, 1)
WAITS = {
    "accel_hosts": ("seen_at",),
    "accel_deployables": ("due_at", "publish_at"),
    "accel_arqs": ("event_due_at",),
}


class Clocks:
    """Each service reads the database's clock, and may be given an error of its own on top."""

    def __init__(self, world):
        self._world, self._scheduler = world, world.scheduler
        self._ledger = world.services.ledger
        self._ledger.clock = self.now
        self._errors, self._claimed_at, self._request_began = {}, {}, {}
        self._subject, self.was_wrong = None, False
        self.misled = set()
        """The tasks that have read a wrong time."""

    @property
    def services_disagree(self):
        return self._subject == SERVICES

    def change_one(self):
        """Set a clock wrong, or right again. A seed keeps to the database's or to the services'."""
        scheduler = self._scheduler
        self._subject = self._subject or scheduler.pick(([DATABASE], [DATABASE], SERVICES))
        subject = scheduler.pick(self._subject)
        if subject == DATABASE and not self._is_noticed():
            self._tick()
        elif self._errors.pop(subject, None):
            scheduler.note(f"the clock of {subject} is right again")
        else:
            behind = scheduler.chance(0.5)
            self._errors[subject] = scheduler.pick(ERRORS) * (-1 if behind else 1)
            self.was_wrong = True
            event = EVENTS[behind] if subject == DATABASE else EVENTS[2]
            scheduler.count(event, f"{subject} by {self._errors[subject]}")

    def set_right(self):
        if self._errors:
            self._tick()
            self._world.run_until_idle()
            self._errors.clear()

    def check(self):
        """Services take the database's time, so an error of their own tests only the recovery."""
        world, now = self._world, self._scheduler.seconds
        # A claim is dated when its transaction begins, which may be long before its commit.
        requests = [task for task in self._scheduler.tasks if task.service == "api"]
        earliest = min(self._request_began.values(), default=now)
        self._request_began = {task: self._request_began.get(task, now) for task in requests}
        for van in world.database.vans().values():
            age = now - self._claimed_at.setdefault(van.uuid, earliest)
            timed_out = "not ready within" in (van.fault or "")
            if timed_out and age < world.services.conf.bind_timeout and not self.services_disagree:
                raise Violation(3, f"VAN {van.uuid} was timed out early, after {age:g} s")

    def require_nothing_wrong(self):
        if not self.was_wrong:
            return
        world = self._world
        world.pass_time(61)
        world.run_until_idle()
        horizon = self.now() + timedelta(seconds=70)
        for table, columns in WAITS.items():
            for column in columns:
                if world.database.rows(f"select 1 from {table} where {column} > '{horizon}'"):
                    raise Violation(3, f"{table}.{column} is stuck in the future")
        if self.services_disagree:
            return
        events = {event for (event,) in world.database.rows("select event from accel_history")}
        if "profile.created" not in events:
            raise Violation(3, "the history was pruned early")
        if "arq.expired" in events and self._scheduler.seconds < world.services.conf.unbound_expiry:
            raise Violation(3, "a request expired early")

    def now(self):
        errors = [
            self._errors.get(each) for each in (DATABASE, getattr(getcurrent(), "service", ""))
        ]
        if any(errors):
            self.misled.add(getcurrent())
        return sum(filter(None, errors), START + timedelta(seconds=self._scheduler.seconds))

    def _is_noticed(self):
        """A conductor looks twice a second, so a setting lasts until one has seen it."""
        last = self._ledger.timekeeping.last_reading
        return last and self.now() - last.shown == timedelta(
            seconds=self._scheduler.seconds - last.uptime
        )

    def _tick(self):
        self._scheduler.spawn(
            "conductor-1", "a look at the clock", self._world.services.conductor.tick
        )
