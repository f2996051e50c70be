"""Seeds whose hosts are boards of four GPUs on NVSwitches, with or without Fabric Manager.

Besides the six promises: an active partition is always one request's GPUs, changes only while no
guest has them, is never another program's, and none is left active in the end.
"""

from contextlib import contextmanager

from accel.sim.cards.nvidia import NvidiaGpu
from accel.sim.cards.plain_pci import PlainCard
from accel.sim.fabric_manager import FabricManager
from accel.sim.pci_bus import VFIO
from tests.simulation import cards, hosts
from tests.simulation.faults import MESSAGES, Faults
from tests.simulation.promises import Promises
from tests.simulation.scheduler import Violation
from tests.simulation.world import Focus, World

EVERY = 25
"""One seed in this many is such a world."""
MODULES = {"0000:41:00.0": 3, "0000:42:00.0": 2, "0000:43:00.0": 1, "0000:44:00.0": 4}
SWITCHES = ("0000:05:00.0", "0000:06:00.0")
PARTITIONS = ((1, 2, 3, 4), (1, 3), (2, 4), (1,), (2,), (3,), (4,))
RESTARTED, STOPPED, FOREIGN = EVENTS = (
    "Fabric Manager restarted",
    "Fabric Manager stopped",
    "partition activated by other software",
)


class Module(cards.NvidiaMdevs):
    profiles = ("whole", "pair", "pair", "board", "board")
    capacity = {"whole": 1, "container": 1}  # noqa: RUF012

    def __init__(self, host, address):
        self._address = address
        super().__init__(host)

    def build(self):
        module_id = MODULES[self._address]
        return NvidiaGpu(address=self._address, module_id=module_id, nvswitch_links=18)


class Board(hosts.Host):
    def __init__(self, world, name, shared):
        super().__init__(world, name, [lambda host, a=a: Module(host, a) for a in MODULES])
        ids = {"vendor": "10de", "product": "22a3", "kind": "068000"}
        self.machine.plain += [PlainCard(address=address, **ids) for address in SWITCHES]
        for card in () if shared else self.cards:
            card.profiles = ("whole", *["board"] * 5)  # Only that takes the switches.
        self.manager = FabricManager(partitions=PARTITIONS) if shared else None
        self.machine.fabric_manager = self.manager
        self.foreign = set()
        """The members of each partition that other software has activated."""

    def active(self):
        """The members of each active partition. A switch on VFIO stands for the whole board."""
        if self.manager:
            return set(map(members_of, self.manager.active))
        return {members_of(0)} if any(s.driver == VFIO for s in self.machine.plain) else set()


def members_of(number):
    return frozenset(a for a, module in MODULES.items() if module in PARTITIONS[number])


class BoardPromises(Promises):
    def __init__(self, world):
        super().__init__(world)
        self._claims = {}
        """By claim, its host and its members."""
        self._active_at = {}
        """By host and members, the last step at which that partition was active."""

    def check(self):
        for van in self._world.database.vans().values():
            if van.unit.partition:
                members = frozenset(van.unit.partition.members)
                self._claims[van.unit.partition_claim] = van.hostname, members
        self._note_active()
        super().check()

    @contextmanager
    def watching(self, host):
        before = host.active()
        with super().watching(host):
            yield
        self._note_active()
        for members in before ^ host.active():
            what = f"the partition of {sorted(members)} on {host.name}"
            if members in host.foreign:
                raise Violation(5, f"{what} is another program's, and was deactivated")
            if host.manager and members in before and members & {*host.machine.opened}:
                raise Violation(1, f"{what} was deactivated under a guest")
            if (host.name, members) not in self._claims.values():
                raise Violation(1, f"{what} was never claimed")

    def open(self, request, uuids):
        super().open(request, uuids)
        names = {name for _, name, _ in request.opened}
        for host in {card.host for card, *_ in request.opened}:
            for members in host.active() - host.foreign:
                if members & names and members != names:
                    raise Violation(4, f"{request} is linked to {sorted(members - names)}")

    def _begin(self, van, old):
        super()._begin(van, old)
        host, partition = self._world.hosts[van.hostname], van.unit.partition
        if host.manager or partition:
            key = host.name, frozenset(partition.members if partition else ())
            if self._active_at.get(key, -1) < self._asked_at[van.uuid]:
                raise Violation(2, f"VAN {van.uuid} is Ready, but its partition was never active")

    def _note_active(self):
        for host in self._world.hosts.values():
            for members in host.active() - host.foreign:
                self._active_at[host.name, members] = self._world.scheduler.steps


class BoardFaults(Faults):
    def disturb_manager(self):
        host = self._world.hosts["one"]
        manager = host.manager
        if manager.state == "running" and self._scheduler.chance(0.3):
            self._count(STOPPED, host.name)
            manager.state = "stopped"
        else:
            self._count(RESTARTED, host.name)
            self._world.promises.check()
            manager.restart()
            host.foreign.clear()
        host.direct.changed()

    def activate_foreign(self):
        """Limit: a partition bears no owner's name, so none is taken that accel is working on."""
        host, number = self._world.hosts["one"], self._pick(range(len(PARTITIONS)))
        members = members_of(number)
        modules = [card for card in host.cards if card.address in members]
        if any(c.amnesic or host.is_in_pass(c) or host.holds_units(c) for c in modules):
            return
        if not host.direct.run("fmpm", ["-a", str(number)]).status:
            self._count(FOREIGN, f"{host.name} {number}")
            host.foreign.add(members)

    def reboot(self, host=None):
        host = host or self._pick(self._world.hosts.values())
        super().reboot(host)
        host.foreign.clear()

    def end(self):
        """Limit: a partition that was lost is activated again only once its guest has stopped."""
        world, host = self._world, self._world.hosts["one"]
        host.manager.state = "running"
        host.manager.active = [n for n in host.manager.active if members_of(n) not in host.foreign]
        host.foreign.clear()
        host.direct.changed()
        for request in world.clients.requests:
            world.clients.stop_guest(request)
        super().end()


class BoardWorld(World):
    def __init__(self, services, seed, say=None, focus=None):
        super().__init__(services, seed, say, focus)
        self.promises, self.faults = BoardPromises(self), BoardFaults(self)
        kinds = [
            *[("crash",), ("release_under_guest",), ("disturb_manager",)] * 2,
            *[("activate_foreign",), ("reboot",)],
            *(("arm_fault", each) for each in hosts.HOST_FAULTS),
        ]
        chosen = [each for each in kinds if self.scheduler.chance(0.4)]
        chosen += self.scheduler.pick(([], [], [("restore",)], [("damage_journal",)]))
        messages = [each for each in MESSAGES if self.scheduler.chance(0.2)]
        self._focus = focus or Focus([], chosen, messages)

    def make_hosts(self, kinds):
        return {"one": Board(self, "one", shared=True), "two": Board(self, "two", shared=False)}

    def card_of(self, van):
        return next(c for c in self.hosts[van.hostname].cards if c.address == van.address)

    def pass_time(self, seconds):
        if self.faults_off:
            self._release_remainders()
        super().pass_time(seconds)

    def _release_remainders(self):
        """An admin releases the rest of a partition that a restore, or an admin, has split."""
        vans = self.database.vans().values()
        faults = " ".join(van.fault for van in vans if van.state == "Withheld")
        for van in vans:
            if not (van.wanted and (van.uuid in faults or "release the rest" in (van.fault or ""))):
                continue
            request = next((r for r in self.clients.requests if r.uuid == van.request), None)
            if not request:
                self.unowned_units.release(van)
            elif request.forced or any(card.restored for card in self.cards):
                self.clients.release(request, force=True)

    def run(self, steps):
        # A bind takes a pass of each member. Sharing doubles the steps already.
        super().run(steps if self.sharing else 2 * steps)
        for host in self.hosts.values():
            if left := host.active():
                raise Violation(3, f"{host.name} still has active partitions: {left}")
