"""Drives that others write to or move between hosts, and the operator who has them erased."""

from functools import partial

from accel.model.messages import Apply
from tests.simulation.scheduler import Violation

STRANGER = "a machine without accel"
CARRIED = ("serial", "data", "writes", "counted", "sanitize_status", "polls_left")
"""What goes with a drive when it is moved."""
EVENTS = (
    "drive written to elsewhere",
    "drives exchanged between hosts",
    "drive returned with a new owner",
)


class Drives:
    def __init__(self, world):
        self._world, self._scheduler = world, world.scheduler
        self._cards = [card for card in world.cards if card.machine_list == "drives"]
        for card in self._cards:
            card.hardware.serial, card.hardware.data[1] = f"SIM-{card.host.name}", STRANGER
        self._serials = {card: card.hardware.serial for card in self._cards}
        self._data = {card.hardware.serial: STRANGER for card in self._cards}
        self._ordered = set()
        """The serials whose erase the operator has ordered since a stranger last wrote to them."""
        self._disturbed = set(self._cards)
        """The cards that have had a reason to need that order."""
        self._last_orders = {}
        """By host, the last order to erase that was sent to it."""

    def put_into_service(self):
        self.clean_withheld()
        self._disturbed.clear()

    def check(self):
        """No data goes but by a release, or by an order that came after it was written."""
        for envelope in self._world.network.envelopes:
            order = envelope.message
            if isinstance(order, Apply) and order.storage and order.storage.ticket:
                self._last_orders[envelope.hostname] = order
        for card in self._cards:
            drive = card.hardware
            if not drive.present or drive.serial != self._serials[card] or card.foreign:
                self._disturbed.add(card)
            if len(card.addresses) > 1:
                self._disturbed.add(card)
            before, self._data[drive.serial] = self._data.get(drive.serial), drive.data[1]
            if before and not drive.data[1]:
                self._require_erasable(card, before)

    def write_elsewhere(self):
        """An idle drive is taken out and used, and then old orders to erase it arrive."""
        card = self._scheduler.pick(self._cards)
        if card and card.hardware.driver == "nvme" and self._is_idle(card):
            self._scheduler.count("drive written to elsewhere", card)
            self._disturbed.add(card)
            self._ordered.discard(card.hardware.serial)
            card.hardware.data[1], card.hardware.writes = STRANGER, card.hardware.writes + 1
            card.host.direct.changed()
            # Limit: without its journal, an agent takes the rest of an old order for new.
            if (order := self._last_orders.get(card.host.name)) and not self._has_lost_records():
                for _ in range(2):
                    self._world.network.to_agent(card.host.name, order)

    def exchange(self):
        """Both hosts are switched off, and each gets the other's drive, bound or not."""
        if self._can_exchange():
            self._scheduler.count("drives exchanged between hosts")
            self._exchange()

    def reuse_and_return(self):
        """A bound drive's host is forgotten, and gets the drive back with a new owner's data."""
        world, clients = self._world, self._world.clients
        held = [(card, each) for card in self._cards for each in self._requests_ready_on(card)]
        if not (held and self._can_exchange()) or any(card.amnesic for card in self._cards):
            return
        old, request = self._scheduler.pick(held)
        new = next(card for card in self._cards if card is not old)
        self._exchange()
        new.host.start_agent()
        for each in (request, *self._requests_ready_on(new)):
            clients.release(each, force=True)
        for action in (
            partial(world.pass_time, 130),
            partial(world.operator.forget_host, old.host.name),
            partial(world.pass_time, 30),
            self._end_vans_of_moved_drives,
            partial(self._order, new),
            partial(clients.bind, new),
        ):
            world.run_until_idle()
            action()
        world.run_until_idle()
        for each in self._requests_ready_on(new):
            clients.boot(each)
            world.run_until_idle()
            self._scheduler.count("drive returned with a new owner", old)
        self._exchange()
        old.host.start_agent()
        world.run_until_idle()

    def order_erase(self):
        """At any moment, and whatever the drive holds."""
        if card := self._scheduler.pick(self._cards):
            self._order(card)

    def clean_withheld(self):
        self._end_vans_of_moved_drives()
        for card in self._cards:
            if self._world.database.rows(
                "select 1 from accel_deployables where json_extract(shape, '$.closed') "
                f"like '%accel device clean%' and name = '{card.deployable}'"
            ):
                if card not in self._disturbed and not self._has_lost_records():
                    raise Violation(3, f"{card} was never out of accel's care, and is withheld")
                self._order(card)
                self._world.run_until_idle()

    def _end_vans_of_moved_drives(self):
        """The drives stay where they are, so their owners give them up."""
        world = self._world
        for van in world.database.vans().values():
            if world.card_of(van) not in self._cards or "serial 'SIM-" not in (van.fault or ""):
                continue
            request = next((r for r in world.clients.requests if r.uuid == van.request), None)
            if van.state == "Quarantined":
                path, body = f"/v2/vans/{van.uuid}/mark_clean", {"reason": "it has moved"}
                world.clients.start(f"POST {path}", world.clients.send, "POST", path, body)
            elif van.state == "Lost" and request:
                world.clients.release(request, force=True)
            elif van.state == "Lost":
                world.unowned_units.release(van)
            world.run_until_idle()

    def _order(self, card):
        found = self._world.database.rows(
            "select d.uuid from accel_devices d join accel_hosts h on h.id = d.host_id "
            f"where h.name = '{card.host.name}' and d.address = '{card.address}'"
        )

        def send():
            self._ordered.add(card.hardware.serial)
            if self._world.clients.send("POST", f"/v2/devices/{found[0][0]}/clean").status == 202:
                self._ordered.add(card.hardware.serial)
                self._scheduler.count("erase ordered", card)

        if found:
            self._world.clients.start(f"erasing {card}", send)

    def _requests_ready_on(self, card):
        world = self._world
        ready = (van for van in world.database.vans().values() if van.state == "Ready")
        uuids = {van.request for van in ready if world.card_of(van) is card}
        return [each for each in world.clients.requests if each.uuid in uuids]

    def _can_exchange(self):
        alike = len(self._cards) == 2 and len({type(card) for card in self._cards}) == 1
        return alike and all(card.hardware.present for card in self._cards)

    def _exchange(self):
        for card in self._cards:
            self._world.faults.reboot(card.host)
        one, other = (vars(card.hardware) for card in self._cards)
        for name in CARRIED:
            one[name], other[name] = other[name], one[name]
        for card in self._cards:
            self._disturbed.add(card)
            card.host.direct.changed()

    def _require_erasable(self, card, user):
        unordered = user == STRANGER and card.hardware.serial not in self._ordered
        if unordered and not self._has_lost_records():
            raise Violation(5, f"{card} was erased with a stranger's data, and with no order")
        if any(each.restored for each in self._cards):
            return  # The ledger may want a VAN again that was released since the backup.
        for van in self._world.database.vans().values():
            if van.wanted and van.instance == user and _serial(van) == card.hardware.serial:
                raise Violation(1, f"{card} was erased while it was bound as VAN {van.uuid}")

    def _is_idle(self, card):
        vans = self._world.database.vans().values()
        held = any(van.live and self._world.card_of(van) in self._cards for van in vans)
        busy = card.host.is_in_pass(card) or card.host.holds_units(card)
        return card.hardware.present and not (held or busy or card.hardware.polls_left > 0)

    def _has_lost_records(self):
        """Limit: a ledger or a journal that has lost its records repeats old releases."""
        return any(card.restored or card.amnesic or card.dismissed for card in self._cards)


def _serial(van):
    return van.unit.handle and van.unit.handle.details.get("serial")
