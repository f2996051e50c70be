"""A copy of a host, journal and all, that runs beside it under the same name."""

import copy
import json
import shutil
from collections import deque

from accel.agent.agent import Agent, Timing
from accel.agent.journal import Journal
from accel.agent.reporter import Reporter
from accel.bitstreams.cache import Cache
from accel.model.clone_detection import MAX_STEP
from accel.model.messages import UseReport, Wake
from tests.simulation.cards import DRIVERS
from tests.simulation.hosts import DirectAccess
from tests.simulation.scheduler import Violation

EVENTS = ("host cloned", "clone rebooted")


class Clone:
    """Its agent suffers no faults of its own, and works to the end whenever it is called."""

    def __init__(self, world, original):
        self._world, self._original, self.name = world, original, original.name
        self._machine = copy.deepcopy(original.machine)
        self._directory = original.directory.with_name("clone")
        if original.directory.exists():
            shutil.copytree(original.directory, self._directory)
        self._jobs, self.boot_ids = deque(), []
        self.boot()
        self._generations = self._read_generations()

    def boot(self):
        world, services, conf = self._world, self._world.services, self._world.services.conf
        previous = self._machine.boot_id
        self._machine.reboot()
        self.boot_ids.append(self._machine.boot_id)
        names = [name for name in DRIVERS if name in {card.driver for card in self._original.cards}]

        def clock():
            return world.scheduler.seconds

        self._agent = Agent(
            services.drivers(self.name, names, DirectAccess(self._machine)),
            Journal(self._directory / "journal"),
            Cache(self._directory / "cache", services.bitstreams, 1 << 20),
            Reporter(
                world.network,
                host=self.name,
                node=self.name,
                boot_id=self._machine.boot_id,
                interval=conf.heartbeat_interval,
                clock=clock,
                serial=1000 * world.scheduler.steps,
                previous_boot_id=previous,
            ),
            Timing(conf.periodic_interval, conf.agent.operation_timeout),
            clock,
            self._jobs.append,
            self._original.blanks,
        )
        self.tick()

    def tick(self):
        self._agent.tick()
        self._work()

    def receive(self, message):
        self._agent.receive(message)
        if self._work() and self._read_generations() != self._generations:
            raise Violation(1, f"the clone of {self.name} has obeyed an order")

    def _work(self):
        worked = bool(self._jobs)
        while self._jobs:
            self._jobs.popleft()()
        return worked

    def _read_generations(self):
        return {
            (record.address, name): deployable.generation
            for record in Journal(self._directory / "journal").load()
            for name, deployable in record.deployables.items()
            if deployable.generation
        }


class Clones:
    """A seed has at most one."""

    def __init__(self, world):
        self._world, self._scheduler = world, world.scheduler
        self._clone, self._running, self._shown = None, False, set()

    def start_or_reboot(self):
        if self._clone is None:
            original = self._scheduler.pick(self._world.hosts.values())
            self._scheduler.count("host cloned", original.name)
            self._clone, self._running = Clone(self._world, original), True
        elif self._scheduler.chance(0.2):
            self._scheduler.count("clone rebooted", self._clone.name)
            self._clone.boot()

    def tick(self):
        if self._running:
            self._clone.tick()

    def receive_copy(self, envelope):
        if self._running and envelope.hostname == self._clone.name:
            self._clone.receive(envelope.message)

    def to_conductor(self, message):
        """Hand a conductor any message, and check that a clone's has not made it the host."""
        receive, scheduler = self._world.services.conductor.receive, self._scheduler
        if (
            isinstance(message, Wake | UseReport)
            or not self._clone
            or message.boot_id not in self._clone.boot_ids
        ):
            receive(message)
            return
        # Nothing may come between the look at the ledger and the message.
        scheduler.wait(lambda: self._world.database.locker is None)
        usual, scheduler.preemption = scheduler.preemption, 0
        try:
            if not self._would_rightly_be_the_host(message.boot_id):
                receive(message)
        finally:
            scheduler.preemption = usual
        if (row := self._row()) and row[1] in self._clone.boot_ids:
            raise Violation(1, f"the clone of {self._clone.name} has become the host")

    def require_shown_until_it_stops(self):
        if self._running:
            self._await(True, "is not shown")
            self._running = False
            self._await(False, "is still shown after it has stopped")

    def _await(self, shown, complaint):
        for _ in range(12):
            hosts = self._world.services.api.get("/v2/fleet")["hosts"]
            if any(p["kind"] == "cloned" for host in hosts for p in host["problems"]) == shown:
                return
            self._world.pass_time(30)
            self._world.run_until_idle()
        raise Violation(1, f"the clone of {self._clone.name} {complaint}")

    def _would_rightly_be_the_host(self, boot_id):
        """A machine whose predecessor is silent is the host, unless it is known to be a clone.

        The other checks follow the original's cards, so such a message is dropped.
        """
        if not (row := self._row()):
            return True
        boots = json.loads(row[2] or "{}")
        record = next((c for c in boots.get("contenders", ()) if c["boot_id"] == boot_id), {})
        # Only a restore, or forgetting the host, may make the ledger forget a clone.
        known = boot_id, row[0], self._scheduler.counts["database restored"]
        if record.get("clone"):
            self._shown.add(known)
        wait = self._world.services.ledger.takeover_wait.total_seconds()
        is_alone = boots.get("host_stopped") or record.get("alone_for", 0) + MAX_STEP >= wait
        return is_alone and known not in self._shown

    def _row(self):
        query = f"select id, boot_id, boots from accel_hosts where name = '{self._clone.name}'"
        return next(iter(self._world.database.rows(query)), None)
