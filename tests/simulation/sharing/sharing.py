"""A seed in which projects share the cards: its clients' terms, its conductors, and its checks."""

from greenlet import getcurrent

from accel.cmd import conductor
from tests.simulation import convergence
from tests.simulation.ownership import PROJECTS
from tests.simulation.sharing import leases, pods, queue, quotas, usage
from tests.simulation.sharing.commits import Commit, State

PARTS = ("quotas", "leases", "queue", "pods")
DUTIES = ("leases", "queue", "holds")
"""The conductor's tasks that run several times a second, each on a thread of its own."""
EVENTS = (*quotas.EVENTS, *leases.EVENTS, *queue.EVENTS, *pods.EVENTS, *usage.EVENTS)


def is_in(seed):
    return seed % 3 == 1


class Sharing:
    def __init__(self, world, conductors, parts=None):
        self._world, self._scheduler, self.conductors = world, world.scheduler, conductors
        self.parts = parts or [each for each in PARTS if world.scheduler.chance(0.75)]
        self.state = State.read(world.database)
        self._states = [(0, self.state)]
        self.quotas, self._leases = quotas.Quotas(world, self), leases.Leases(world, self)
        self._queue, self._usage = queue.Queue(world, self), usage.Usage(world, self)
        self._pods = pods.Pods(world, self)
        self._duties = {}
        """By conductor and its number of crashes: what it remembers is lost with it."""
        world.database.on_commit = self._check

    def begin(self):
        self._world.pass_time(1)  # No time counts before a conductor has read the clock.
        if "quotas" in self.parts:
            self.quotas.begin()
        self._world.run_until_idle()

    def options(self):
        """As in `World._choose`: each a weight and an action."""
        world, pick = self._world, self._scheduler.pick
        return [
            (2, self._act),
            (0.4, lambda: world.pass_time(pick((0.5, 1, 2)))),
            (0.3, world.run_until_idle),
        ]

    def add_terms(self, request, queued):
        """Give a new request a project, and perhaps a lease and the wish to wait."""
        chance, pick = self._scheduler.chance, self._scheduler.pick
        request.owner = pick((*PROJECTS, PROJECTS[0]))
        if request.by_nova:
            return
        request.by_member = "quotas" in self.parts and chance(0.25)
        request.fields["project_id"] = request.owner
        if "leases" in self.parts and chance(0.7):
            request.fields["duration"] = pick(leases.DURATIONS)
        if "queue" in self.parts and (queued or chance(0.15)):
            request.fields["queue"] = True
            if chance(0.25):
                request.fields["queue_timeout"] = pick(queue.TIMEOUTS)

    def answered(self, request, reply):
        self.quotas.answered(request, reply)
        self._queue.answered(request, reply)

    def tick(self):
        """Start the duties, on either conductor or on both."""
        scheduler, services = self._scheduler, self._world.services
        running = {(task.service, task.name) for task in scheduler.tasks}
        for name in (n for n in DUTIES if n.replace("holds", "queue") in self.parts):
            for service in scheduler.random.sample(self.conductors, scheduler.pick((1, 1, 2))):
                life = service, scheduler.crashes[service]
                if life not in self._duties:
                    self._duties[life] = conductor.list_periodic_tasks(
                        services.conf, services.ledger
                    )
                if (service, name) not in running:
                    scheduler.spawn(service, name, self._duties[life][name][1])

    def watch(self):
        self._leases.watch()

    def restored(self):
        before = self.state
        self._read_state()
        self._leases.restored()
        self._queue.restored()
        self._usage.restored(before, self.state)

    def settle(self):
        """Once the faults have stopped, and before everything is released."""
        self._usage.require_equal_to_cards()
        for part in self._scheduler.random.sample((self._leases, self._queue), 2):
            part.settle()

    def end(self):
        self._usage.require_equal_to_run()

    def wait(self, complaints):
        convergence.wait_for_rest(self._world, complaints)

    def request(self, uuid):
        return next((each for each in self._world.clients.requests if each.uuid == uuid), None)

    def holding(self):
        uuids = {van.request for van in self.state.vans.values() if van.wanted}
        return [each for each in self._world.clients.requests if each.uuid in uuids]

    def bound(self):
        """The requests that have a unit ready, and that their clients still want."""
        ready = {van.request for van in self.state.vans.values() if van.state == "Ready"}
        return [each for each in self.holding() if each.uuid in ready and not each.given_up]

    def states_since(self, step):
        """All that a request which was sent in this step could have seen."""
        first = sum(at < step for at, _ in self._states) - 1
        return [state for _, state in self._states[max(0, first) :]]

    def _act(self):
        parts = dict(zip(PARTS, (self.quotas, self._leases, self._queue, self._pods), strict=True))
        options = [each for name in self.parts for each in parts[name].options()]
        options.append((1.5, self._bind, self._world.clients.roomy() or self._world.cards))
        self._scheduler.choose(options)

    def _bind(self, card):
        self._world.clients.bind(card)
        if self._scheduler.chance(0.5):
            self._world.run_until_idle()

    def _check(self, began):
        before = self.state
        self._read_state()
        commit = Commit(before, self.state, began, getcurrent())
        for part in (self.quotas, self._leases, self._queue, self._pods, self._usage):
            part.check(commit)

    def _read_state(self):
        self.state = State.read(self._world.database)
        if self.state != self._states[-1][1]:
            self._states.append((self._scheduler.steps, self.state))
