"""A simulated machine with its agent, and the port that injects faults into its drivers."""

import errno
import json
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache, partial

from accel.agent.agent import Agent, Timing
from accel.agent.journal import Journal
from accel.agent.reporter import Reporter
from accel.bitstreams.cache import Cache
from accel.model.states import HOLDS_PLACE
from accel.sim.host import SimulatedHost, Snapshot
from accel.sim.machine import Machine
from accel.sim.sysfs_tree import WouldBlock, os_error
from tests.simulation.cards import DRIVERS
from tests.simulation.scheduler import Violation

FAILS, FAILS_LATE, HANGS, IGNORED, UNREADABLE, DISK_FULL = HOST_FAULTS = (
    "driver call fails",
    "driver call fails after its effect",
    "driver call hangs",
    "driver call ignored",
    "read fails",
    "journal write fails",
)


@dataclass
class ArmedFault:
    skip: int
    times: int


class DirectAccess(SimulatedHost):
    """The machine in memory, as a person or other software reaches it."""

    def __init__(self, machine):
        self._machine, self._cached = machine, None

    def _snapshot(self):
        if self._cached is None:
            self._cached = Snapshot(self._machine, tree := self._machine.tree())
            tree.resolve = cache(tree.resolve)
        return self._cached

    @contextmanager
    def _editing(self):
        try:
            yield self._snapshot()
        finally:
            self.changed()

    def changed(self):
        self._machine.settle()
        self._cached = None

    def _apply_fault(self, path):
        return None


class Port(SimulatedHost):
    """The machine as the agent's drivers reach it."""

    def __init__(self, host):
        self._host = host
        self._snapshot, self._editing = host.direct._snapshot, host.direct._editing
        self._undetectable = False

    def write(self, path, value):
        # Not the inherited one, which would wait for a guest for ever.
        def store(tree):
            (tree.file(path).write or partial(_refuse, path))(value)

        # Limit: nothing shows whether a reset took place, so resets are never ignored.
        self._run_operation(f"{path} {value.strip()}", store, honest=path.endswith("/reset"))

    def ioctl(self, node, request, argument=None):
        self._undetectable = "port" in node
        super().ioctl(node, request, argument)

    def reconfigure(self, node, port, file, offset):
        # Limit: with the port on a guest's VF, the host cannot read the function back.
        self._undetectable = any(name[-1] != "0" for name in self._host.machine.opened)
        super().reconfigure(node, port, file, offset)

    def run(self, name, arguments, timeout=60):
        self._host.scheduler.note(f"    {self._host.name}: {name} {arguments[0]}")
        self._undetectable = name == "nvme" and arguments[0] not in ("format", "sanitize")
        return super().run(name, arguments, timeout)

    def _apply_fault(self, path):
        if self._host.armed_faults and self._host.fault_fires(UNREADABLE, path):
            raise os_error(errno.EIO, path)

    def _run_operation(self, path, operation, honest=False):
        host, scheduler = self._host, self._host.scheduler
        honest, self._undetectable = honest or self._undetectable, False
        scheduler.pause()
        if host.fault_fires(HANGS, path):
            until = scheduler.seconds + scheduler.pick((1, 5, 30, 130, 300))
            scheduler.wait(lambda: scheduler.seconds >= until or host.world.faults_off)
        if host.fault_fires(FAILS, path):
            raise os_error(errno.EIO, path)
        if not honest and host.fault_fires(IGNORED, path):
            return None
        scheduler.note(f"    {host.name}: {path}")
        try:
            with (
                host.world.promises.watching(host),
                host.world.card_moves.watching(host),
                self._editing() as view,
            ):
                result = operation(view.tree)
        except WouldBlock:
            raise Violation(1, f"{path} on {host.name} pulls at something that is open") from None
        if host.fault_fires(FAILS_LATE, path):
            raise os_error(errno.EIO, path)
        scheduler.pause()
        return result


class CrashableJournal(Journal):
    def __init__(self, host):
        super().__init__(host.journal)
        self._host = host

    def save(self, record):
        self._host.scheduler.pause()
        if self._host.fault_fires(DISK_FULL, record.address):
            raise os_error(errno.ENOSPC)
        super().save(record)
        self._host.scheduler.pause()


class Host:
    def __init__(self, world, name, kinds):
        self.world, self.name, self.scheduler = world, name, world.scheduler
        self.machine = Machine()
        self.direct = DirectAccess(self.machine)
        self.cards = [kind(self) for kind in kinds]
        for card in self.cards:
            getattr(self.machine, card.machine_list).append(card.hardware)
        self.directory = world.services.directory / "agents" / name
        self.journal = self.directory / "journal"
        self.blanks = self.scheduler.pick(world.services.blanks)
        self.armed_faults = {}
        self.agent = None

    def start_agent(self, clock_went_back=False):
        services, scheduler = self.world.services, self.scheduler
        conf, names = services.conf, {card.driver for card in self.cards}
        if "nvidia_gpu_driver" in names:
            names.add("mdev_driver")  # It lists the card's VFs too, and must not get them.

        def clock():
            return scheduler.seconds

        self.agent = Agent(
            services.drivers(self.name, [name for name in DRIVERS if name in names], Port(self)),
            CrashableJournal(self),
            Cache(self.directory / "cache", services.bitstreams, 1 << 20),
            Reporter(
                self.world.network,
                host=self.name,
                node=self.name,
                boot_id=self.machine.boot_id,
                interval=conf.heartbeat_interval,
                clock=clock,
                serial=0 if clock_went_back else 1000 * scheduler.steps,
            ),
            Timing(conf.periodic_interval, conf.agent.operation_timeout),
            clock,
            self._spawn,
            self.blanks,
        )
        self.agent.tick()

    def kill_agent(self):
        self.scheduler.kill(self.name)
        self.agent = None

    def fault_fires(self, fault, where):
        if not (armed := self.armed_faults.get(fault)):
            return False
        armed.skip -= 1
        if armed.skip >= 0:
            return False
        if armed.skip <= -armed.times:
            del self.armed_faults[fault]
        self.scheduler.count(fault, f"{self.name} {where}")
        return True

    def is_in_pass(self, card):
        return any(task and task.card is card for task in self.scheduler.tasks)

    def holds_units(self, card):
        file = self.journal / f"{card.address}.json"
        deployables = json.loads(file.read_bytes())["books"].values() if file.exists() else ()
        return any(e["outcome"] in HOLDS_PLACE for b in deployables for e in b["entries"].values())

    def _spawn(self, job):
        about = getattr(getattr(job, "args", [None])[0], "address", None)
        card = next((card for card in self.cards if card.address == about), None)
        name = getattr(job, "func", job).__name__.strip("_")
        self.scheduler.spawn(self.name, f"{name} {about or ''}", job, card)


def _refuse(path, _value):
    raise os_error(errno.EACCES, path)
