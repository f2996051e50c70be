"""One seed: its hosts, its steps, and the settling once its faults stop."""

import math
from functools import partial
from typing import NamedTuple

from tests.simulation import cards, convergence
from tests.simulation.card_moves import CardMoves
from tests.simulation.clients import Clients
from tests.simulation.clocks import Clocks
from tests.simulation.clones import Clones
from tests.simulation.drives import Drives
from tests.simulation.faults import Faults
from tests.simulation.fpga_memory import FpgaMemory
from tests.simulation.hosts import Host
from tests.simulation.network import Network, describe
from tests.simulation.operator_commands import Operator
from tests.simulation.promises import Promises
from tests.simulation.scheduler import Scheduler
from tests.simulation.sharing import sharing
from tests.simulation.unowned_units import UnownedUnits

STEPS = 100
"""Before the faults stop. Starting up and settling add to them."""
CONDUCTORS = ("conductor-1", "conductor-2")


class Focus(NamedTuple):
    """The only cards and faults of a run, in place of those that its seed would pick."""

    kinds: list
    faults: tuple = ()
    """Methods of `Faults`, each as its name and its arguments."""
    messages: tuple = ()
    sharing: tuple = ()
    """Some of `sharing.PARTS`."""


class World:
    def __init__(self, services, seed, say=None, focus=None):
        self._focus = focus
        self.services, self.database = services, services.database
        self.scheduler = scheduler = Scheduler(seed, say)
        self.network = Network(scheduler)
        services.reset(seed, scheduler, self.network)
        self.faults_off = True
        self.hosts = self.make_hosts(focus.kinds if focus else cards.KINDS)
        self.cards = [card for host in self.hosts.values() for card in host.cards]
        self.promises = Promises(self)
        self.fpga_memory = FpgaMemory(self)
        self.clients = Clients(self)
        self.operator = Operator(self)
        self.unowned_units = UnownedUnits(self)
        self.drives = Drives(self)
        self.card_moves = CardMoves(self)
        self.clocks, self.clones = Clocks(self), Clones(self)
        self.faults = Faults(self)
        self.sharing = None
        self._duties_at = dict.fromkeys(services.duties, 0)
        if focus.sharing if focus else sharing.is_in(seed):
            self.sharing = sharing.Sharing(self, CONDUCTORS, focus and focus.sharing)
            self._duties_at |= dict.fromkeys(sharing.DUTIES, math.inf)

    def make_hosts(self, kinds):
        """With few cards, so that requests compete for them."""
        scheduler = self.scheduler
        main, other = scheduler.pick(kinds), scheduler.pick(kinds)
        both = (
            [main, other]
            if other.machine_list != main.machine_list and scheduler.chance(0.3)
            else [main]
        )
        second = [main if scheduler.chance(0.7) else other]
        return {"one": Host(self, "one", both), "two": Host(self, "two", second)}

    def run(self, steps=STEPS):
        scheduler = self.scheduler
        scheduler.note(", ".join(f"{card}: {type(card).__name__}" for card in self.cards))
        try:
            for host in self.hosts.values():
                host.start_agent()
            self.run_until_idle()
            self.drives.put_into_service()
            if self.sharing:
                self.sharing.begin()
                steps *= 2  # A lease or a wait takes more than a bind.
            self.faults_off = False
            self.faults.begin(self._focus)
            for _ in range(steps):
                self.step(self._choose())
            self.faults_off = True
            self.faults.end()
            self.clocks.set_right()
            convergence.settle(self)
            if self.sharing:
                self.sharing.end()
            self.clones.require_shown_until_it_stops()
            self.clocks.require_nothing_wrong()
        finally:
            scheduler.close()

    def step(self, action):
        self.scheduler.steps += 1
        action()
        self.promises.check()
        self.clocks.check()
        self.fpga_memory.check()
        self.clients.ownership.check()
        self.drives.check()
        self.card_moves.check()
        if self.sharing:
            self.sharing.watch()

    def run_until_idle(self, or_until=bool):
        """Run until nothing more can happen without time passing."""
        for _ in range(2000):
            if or_until():
                return
            if tasks := self.scheduler.runnable():
                self.step(partial(self.scheduler.resume, tasks[0]))
            elif ready := self._ready():
                self.step(partial(self._deliver, ready))
            else:
                return
        raise convergence.unsettled("the services never run out of work")

    def card_of(self, van):
        """By its offer, since cards change addresses. A host has no two of one kind."""
        offer = van.unit.place.offer
        return next(c for c in self.hosts[van.hostname].cards if offer in c.capacity)

    def pass_time(self, seconds):
        scheduler = self.scheduler
        scheduler.seconds += seconds
        scheduler.note(f"{seconds} s pass")
        for host in self.hosts.values():
            if host.agent:
                host.agent.tick()
        self.clones.tick()
        scheduler.spawn(scheduler.pick(CONDUCTORS), "its periodic work", self._periodic)
        if self.sharing:
            self.sharing.tick()

    def _periodic(self):
        self.services.conductor.tick()
        for name, (interval, duty) in self.services.duties.items():
            if self.scheduler.seconds >= self._duties_at[name] + max(interval, 60):
                self._duties_at[name] = self.scheduler.seconds
                duty()

    def _choose(self):
        scheduler = self.scheduler
        tasks, ready = scheduler.runnable(), self._ready()
        stopped = [host for host in self.hosts.values() if not host.agent]
        options = [
            (8 * bool(tasks), lambda: scheduler.resume(scheduler.pick(tasks))),
            (8 * bool(ready), lambda: self._deliver(ready)),
            (2 * bool(stopped), lambda: self.faults.restart(scheduler.pick(stopped))),
            (1.2, self.clients.act),
            (0.3 * bool(self.fpga_memory.cards), self.fpga_memory.act),
            (0.25, lambda: self.pass_time(scheduler.pick((1, 2, 2, 2, 4, 4, 16, 16, 60, 130)))),
            (self.faults.weight, self.faults.inject),
            *(self.sharing.options() if self.sharing else ()),
        ]
        weights, actions = zip(*options, strict=True)
        return scheduler.random.choices(actions, weights)[0]

    def _ready(self):
        return self.network.ready([None, *(h.name for h in self.hosts.values() if h.agent)])

    def _deliver(self, ready):
        scheduler, envelope = self.scheduler, self.network.take(ready)
        name = describe(envelope.message)
        if envelope.hostname:
            scheduler.note(f"{envelope.hostname} gets {name}")
            self.hosts[envelope.hostname].agent.receive(envelope.message)
            self.clones.receive_copy(envelope)
        else:
            work = partial(self.clones.to_conductor, envelope.message)
            task = scheduler.spawn(scheduler.pick(CONDUCTORS), name, work)
            task.message = envelope.message
            scheduler.resume(task)
