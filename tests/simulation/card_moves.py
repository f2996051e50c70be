"""Cards that are replaced, swapped or renumbered, and journals that are full when a host boots."""

from collections import defaultdict
from contextlib import contextmanager
from copy import deepcopy
from itertools import pairwise

from accel.model.messages import Report
from accel.model.states import Outcome
from accel.sim.cards.nvme import Drive
from accel.sim.cards.plain_pci import PlainCard
from accel.sim.pci_bus import VFIO
from tests.simulation import cards, hosts
from tests.simulation.scheduler import Violation

SUBSTITUTED, REPLACED, SWAPPED, RENUMBERED, FULL_AT_BOOT = EVENTS = (
    "other hardware at a card's address",
    "card replaced by one of its model",
    "cards swapped",
    "card renumbered",
    "journal full at boot",
)


class CardMoves:
    def __init__(self, world):
        self._world, self._scheduler, self._pick = world, world.scheduler, world.scheduler.pick
        self._strangers = {}
        """By card: the hardware that has its address, which no driver offers."""
        self._made_on = {}
        """By VAN, the card that had its address when its agent first reported it ready."""
        self._shown = defaultdict(set)
        """By boot id, all that a guest could have opened at some time."""
        for card in world.cards:
            if card.machine_list == "nvidia":
                card.hardware.serial = "first"

    def act(self):
        card = self._pick(self._world.cards)
        others = [each for each in card.host.cards if each is not card]
        actions = [self._substitute, self._renumber, *[self._swap] * 3 * len(others)]
        self._pick(actions + [self._replace] * 3 * (card.machine_list == "nvidia"))(card)

    def boot_with_full_journal(self):
        host = self._pick(self._world.hosts.values())
        self._scheduler.count(FULL_AT_BOOT, host.name)
        self._world.faults.reboot(host)
        host.armed_faults[hosts.DISK_FULL] = hosts.ArmedFault(0, self._pick((2, 8, 1000)))

    def remove_stranger(self, card):
        if stranger := self._strangers.pop(card, None):
            _machine_list(card.host, stranger).remove(stranger)

    def check(self):
        """No report calls a unit ready that its host has not had since it booted."""
        for host in self._world.hosts.values():
            self._shown[host.machine.boot_id].update(*(card.openables() for card in host.cards))
            if any(one.addresses & other.addresses for one, other in pairwise(host.cards)):
                # Units whose records were lost at either address may have been either card's.
                for flag in ("amnesic", "dismissed", "restored"):
                    if any(getattr(card, flag) for card in host.cards):
                        for card in host.cards:
                            setattr(card, flag, True)
        for envelope in self._world.network.envelopes:
            if isinstance(report := envelope.message, Report) and report.boot_id in self._shown:
                for device in report.devices:
                    self._check_report(report, device)

    @contextmanager
    def watching(self, host):
        """Around each call by which an agent may change the hardware."""
        guarded = [each for card, each in self._strangers.items() if card.host is host]
        guarded += [card.hardware for card in host.cards if self._is_in_anothers_place(card)]
        before = deepcopy(guarded)
        yield
        for old, new in zip(before, guarded, strict=True):
            if old != new:
                raise Violation(5, f"{host.name} {new.address} was taken for the card it replaced")

    def end_displaced_vans(self):
        """The cards stay where they are, so the operator ends the VANs that have lost theirs."""
        world = self._world
        for van in world.database.vans().values():
            if not van.live or not self._is_displaced(van):
                continue
            request = next((r for r in world.clients.requests if r.uuid == van.request), None)
            if van.state == "Quarantined":
                path, body = f"/v2/vans/{van.uuid}/mark_clean", {"reason": "its card has gone"}
                world.clients.start(f"POST {path}", world.clients.send, "POST", path, body)
            elif van.state in ("Releasing", "Withheld"):
                self._forget_if_unreported(van)
            elif van.state != "Lost":
                continue
            elif request:
                world.clients.release(request, force=True)
            else:
                world.unowned_units.release(van)
            world.run_until_idle()

    def _forget_if_unreported(self, van):
        """With its journal damaged and its card gone, the agent knows nothing of the address."""
        world = self._world
        for (uuid,) in world.database.rows(
            "select d.uuid from accel_devices d join accel_hosts h on h.id = d.host_id where "
            f"h.name = '{van.hostname}' and d.address = '{van.address}' and d.digest = ''"
        ):
            path = f"/v2/devices/{uuid}"
            world.card_of(van).dismissed = True
            world.clients.start(f"DELETE {path}", world.clients.send, "DELETE", path)

    def _check_report(self, report, device):
        host = self._world.hosts[report.host]
        for each in (unit for deployable in device.deployables for unit in deployable.units):
            if each.outcome is not Outcome.READY:
                continue
            if cards.name_of(each.unit) not in self._shown[report.boot_id]:
                why = "is reported ready, but its card never showed it in this boot"
                raise Violation(2, f"VAN {each.unit.uuid} {why}")
            for card in host.cards if report.boot_id == host.machine.boot_id else ():
                if card.address == device.device.address:
                    self._made_on.setdefault(each.unit.uuid, _key(card))

    def _substitute(self, card):
        """With or without a reboot. `Faults.unplug` and the end of the faults undo it."""
        if not card.hardware.present:
            return
        self._scheduler.count(SUBSTITUTED, card)
        # Limit: a check and the change after it are two calls.
        if card.host.is_in_pass(card) or self._scheduler.chance(0.6):
            self._world.faults.reboot(card.host)
        self._world.faults.power_cycle(card)
        disk = {"address": card.address, "vendor": "144d", "controller": 5, "subsystem": 9}
        self._strangers[card] = stranger = self._pick(
            (
                Drive(**disk, mounted=["nvme9n1"]),
                Drive(**disk, driver=None),
                PlainCard(address=card.address, vendor="abcd", driver=VFIO),
            )
        )
        card.hardware.present = False
        _machine_list(card.host, stranger).append(stranger)
        card.host.direct.changed()

    def _replace(self, card):
        """A second replacement puts the first card back."""
        self._reboot(REPLACED, card)
        card.hardware.serial = "second" if card.hardware.serial == "first" else "first"
        card.host.direct.changed()

    def _renumber(self, card):
        """A second renumbering undoes the first."""
        domain, bus, rest = card.address.split(":")
        self._move(RENUMBERED, {card: f"{domain}:{int(bus, 16) ^ 0x80:02x}:{rest}"})

    def _swap(self, card):
        one, other = card.host.cards
        self._move(SWAPPED, {one: other.address, other: one.address})

    def _move(self, event, addresses):
        if not any(card in self._strangers for card in addresses):
            self._reboot(event, next(iter(addresses)))
            for card, address in addresses.items():
                card.hardware.address = address
                card.addresses.add(address)
                card.host.direct.changed()

    def _reboot(self, event, card):
        self._scheduler.count(event, card)
        self._world.faults.reboot(card.host)

    def _is_displaced(self, van):
        card = self._world.card_of(van)
        return van.address != card.address or "with serial 'GPU-" in (van.fault or "")

    def _is_in_anothers_place(self, card):
        """Whether a VAN that was handed out at its address, on another card, is still owned."""
        # Limit: with a lost journal, or a restored ledger, new units may be made beside it.
        if (
            card.amnesic or card.restored or card.machine_list == "drives"
        ):  # A moved drive is erased.
            return False
        return any(
            (van.hostname, van.address) == (card.host.name, card.address)
            and van.wanted
            and self._made_on.get(van.uuid, _key(card)) != _key(card)
            for van in self._world.database.vans().values()
        )


def _key(card):
    return card, getattr(card.hardware, "serial", None)


def _machine_list(host, hardware):
    return host.machine.drives if isinstance(hardware, Drive) else host.machine.plain
