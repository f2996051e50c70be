"""What goes wrong. Each seed has only some of these, so that each of them gets far."""

import math
from functools import partial

from accel.model.messages import Heartbeat
from tests.simulation import card_moves, clocks, clones, hosts

MESSAGES = ("message lost", "message repeated", "message delayed", "message reordered")
EVENTS = (
    "agent crashed",
    "agent crashed in mid-pass",
    "api crashed",
    "conductor crashed",
    "clock set back",
    *clocks.EVENTS,
    *clones.EVENTS,
    "host rebooted",
    "device removed",
    "device returned",
    "released under a running guest",
    "unit made by other software",
    "unit removed by other software",
    "released unit made again",
    "database restored",
    "unowned unit adopted",
    "unowned unit released",
    "journal damaged",
    *card_moves.EVENTS,
)
CONTROL_PLANE = ("api", "conductor-1", "conductor-2")


class Faults:
    def __init__(self, world):
        self._world, self._scheduler = world, world.scheduler
        self._pick, self._count = world.scheduler.pick, world.scheduler.count
        self._chosen, self._backups = [], []
        self.weight = 0
        self.made_again = {}
        """By UUID, the card on which other software has made a released mdev again."""

    def begin(self, focus):
        scheduler = self._scheduler
        scheduler.preemption = self._pick((0.1, 0.2, 0.4))
        self._world.network.rates = {each: self._pick((0, 0, 0.1, 0.3)) for each in MESSAGES}
        kinds = [
            *[self.crash] * 3,
            self.reboot,
            self.unplug,
            *[self.release_under_guest] * 3,
            self.intrude,
            self.tamper_with_mdev,
            self.set_clock,
            self.clone,
            self.mishandle_drive,
            self.rearrange,
            self.boot_with_full_journal,
            *(partial(self.arm_fault, each) for each in hosts.HOST_FAULTS),
        ]
        self._chosen = [kind for kind in kinds if scheduler.chance(0.35)]
        self._chosen += [self.operate] * self._pick((0, 2))
        # Limit: either the ledger or the journal must remember. No seed loses both.
        self._chosen += self._pick(([], [], [self.restore] * 2, [self.damage_journal]))
        if focus:
            self._chosen = [partial(getattr(self, name), *rest) for name, *rest in focus.faults]
            self._world.network.rates = dict.fromkeys(focus.messages, 0.5)
        self.weight = self._pick((0.5, 1, 1.5)) * bool(self._chosen)
        self._backups.append(self._world.database.backup())

    def end(self):
        world = self._world
        self._scheduler.note("THE FAULTS STOP")
        self._scheduler.preemption, world.network.rates = 0, {}
        for envelope in world.network.envelopes:
            envelope.due = min(envelope.due, self._scheduler.seconds + 2)
        for card in world.cards:
            if not card.hardware.present:
                self._plug(card)
        for host in world.hosts.values():
            host.armed_faults.clear()
            if not host.agent:
                host.start_agent()

    def inject(self):
        self._pick(self._chosen)()

    def operate(self):
        self._world.operator.act()

    def crash(self):
        """It prefers a service that is in the middle of something."""
        busy = [task.service for task in self._scheduler.tasks if task]
        service = self._pick(busy or self._world.hosts)
        if host := self._world.hosts.get(service):
            if host.agent:
                self._count("agent crashed in mid-pass" if busy else "agent crashed", service)
                host.kill_agent()
        else:
            self._count(f"{service.partition('-')[0]} crashed", service)
            self._scheduler.kill(service)

    def restart(self, host):
        if went_back := self._scheduler.chance(0.1):
            self._count("clock set back", host.name)
        self._scheduler.note(f"the agent of {host.name} starts")
        host.start_agent(went_back)

    def set_clock(self):
        self._world.clocks.change_one()

    def clone(self):
        self._world.clones.start_or_reboot()

    def write_to_drive(self):
        self._world.drives.write_elsewhere()

    def reuse_drive(self):
        self._world.drives.reuse_and_return()

    def mishandle_drive(self):
        drives = self._world.drives
        self._pick((drives.write_elsewhere, drives.exchange, *[drives.order_erase] * 3))()

    def reboot(self, host=None):
        host = host or self._pick(self._world.hosts.values())
        self._count("host rebooted", host.name)
        if host.agent and self._scheduler.chance(0.6):  # It is shut down, and does not crash.
            word = Heartbeat(host.name, "", boot_id=host.machine.boot_id, stopping=True)
            self._world.network.to_conductor(word)
        host.kill_agent()
        for card in host.cards:
            self.power_cycle(card)
        host.machine.reboot()
        host.direct.changed()

    def rearrange(self):
        self._world.card_moves.act()

    def boot_with_full_journal(self):
        self._world.card_moves.boot_with_full_journal()

    def unplug(self):
        if gone := self._pick(c for c in self._world.cards if not c.hardware.present):
            self._plug(gone)
            return
        card = self._pick(self._world.cards)
        self._count("device removed", card)
        self.power_cycle(card)
        card.hardware.present = False
        card.host.direct.changed()

    def power_cycle(self, card):
        self._world.promises.expect_losses(card)
        machine, names = card.host.machine, list(card.openables())
        machine.opened[:] = [name for name in machine.opened if name not in names]
        card.hardware.reboot()
        card.host.direct.changed()
        card.foreign.clear()
        card.data.clear()

    def arm_fault(self, fault):
        skip = self._scheduler.random.randrange(40 if fault == hosts.UNREADABLE else 6)
        host = self._pick(self._world.hosts.values())
        host.armed_faults[fault] = hosts.ArmedFault(skip, self._pick((1, 1, 1, 2, 8)))

    def release_under_guest(self):
        clients = self._world.clients
        if request := self._pick(r for r in clients.requests if r.opened and not r.given_up):
            self._count("released under a running guest", request)
            clients.release(request, force=True)

    def race(self):
        """Two claims on an idle card take turns, statement by statement. Only a focus has it."""
        world, scheduler = self._world, self._scheduler
        others, usual = list(scheduler.tasks), scheduler.preemption
        if card := self._pick(c for c in world.cards if c not in world.clients.taken()):
            scheduler.preemption = math.inf
            world.clients.bind(card)
            world.clients.bind(card)
            while racing := [task for task in scheduler.runnable() if task not in others]:
                for task in racing:
                    scheduler.resume(task)
            scheduler.preemption = usual

    def intrude(self):
        """Other software makes a unit and opens it, or closes one."""
        card = self._pick(self._world.cards)
        if card.foreign and self._scheduler.chance(0.5):
            self.withdraw(card)
        elif self._may_intrude(card) and (made := card.intrude(self._pick)):
            name, undo = made
            card.host.direct.changed()
            if name in card.openables() and name not in card.foreign:
                self._count("unit made by other software", f"{card} {name}")
                card.foreign[name] = undo
                if not card.named or self._scheduler.chance(0.5):
                    card.host.machine.opened.append(name)
                    card.host.direct.changed()

    def withdraw(self, card):
        while card.foreign:
            name, undo = card.foreign.popitem()
            self._scheduler.note(f"other software lets go of {name}")
            if name in card.host.machine.opened:
                card.host.machine.opened.remove(name)
            card.host.direct.changed()
            undo()
            card.host.direct.changed()

    def tamper_with_mdev(self):
        """Somebody removes an idle mdev of ours, or libvirt restarts one that was released."""
        world = self._world
        vans = world.database.vans().values()
        van = self._pick(v for v in vans if v.unit.handle and world.card_of(v).named)
        if not van or van.uuid in world.hosts[van.hostname].machine.opened:
            return
        card = world.card_of(van)
        if van.state == "Ready" and van.uuid in card.openables():
            self._count("unit removed by other software", van.uuid)
            world.promises.expect_losses(card, van.uuid)
            card.remove(van.uuid)
            card.drop_erased_data()
        # On a card that has moved since, the mdev would be other software's, as in `intrude`.
        elif van.state == "Released" and van.address == card.address:
            if card.host.is_in_pass(card):
                return
            self._count("released unit made again", van.uuid)
            card.create(van.unit.place.offer, van.uuid)
            self.made_again[van.uuid] = card

    def restore(self):
        world = self._world
        if (van := self._pick(world.unowned_units.unowned())) and self._scheduler.chance(0.5):
            world.unowned_units.resolve(van)
            return
        if self._scheduler.chance(0.6):
            self._scheduler.note("the database is backed up")
            self._backups = [self._backups[-1], world.database.backup()]
            return
        self._count("database restored")
        self._scheduler.kill(*CONTROL_PLANE)
        before = world.database.vans()
        del self._backups[self._pick((1, 2)) :]
        world.database.restore(self._backups[-1])
        world.promises.restored(before)
        world.unowned_units.note_restore(before)
        if world.sharing:
            world.sharing.restored()

    def damage_journal(self):
        card = self._pick(self._world.cards)
        file = card.host.journal / f"{card.address}.json"
        # Limit: without the journal, a stranger's unit that bears no name looks like ours,
        # and a card that the agent had just taken off its driver looks like a stranger's.
        if not file.exists() or (card.foreign and not card.named) or not card.hardware.driver:
            return
        if card.dismissed:  # Limit: the journal may be all that remembers its units.
            return
        if any(card.address in other.addresses for other in card.host.cards if other is not card):
            return  # The file may be of the other card's units, to which those limits apply too.
        self._count("journal damaged", card)
        card.host.kill_agent()
        file.write_bytes(file.read_bytes()[:100])
        card.amnesic = True

    def _plug(self, card):
        self._count("device returned", card)
        self._world.card_moves.remove_stranger(card)
        card.hardware.present = True
        card.host.direct.changed()

    def _may_intrude(self, card):
        """Limit: a check and the change after it are two calls, and only an mdev names its maker.

        So nothing is taken in mid-pass, nor from a place that the journal has down as ours.
        """
        if not card.hardware.present or card.host.is_in_pass(card):
            return False
        return card.named or not (card.amnesic or card.foreign or card.host.holds_units(card))
