"""The six promises. What accel says is compared with the hardware, and with what clients asked.

1 One owner   2 No silent success   3 Nothing stranded (see also convergence.py)
4 Clean between owners   5 Not ours, not touched   6 Every refusal says why
"""

from collections import defaultdict
from contextlib import contextmanager

from accel.model.states import is_unowned
from tests.simulation import cards
from tests.simulation.scheduler import Violation


class Promises:
    def __init__(self, world):
        self._world = world
        self._vans = {}
        self._shown = defaultdict(dict)
        """By card: the last step at which it showed each name with each kind."""
        self._asked_at = {}
        """The step at which each VAN was claimed, or given another bitstream."""
        self._leases = {}
        """The VANs whose units nothing may disturb, whether or not a guest has them open."""
        self._reprogrammed = set()
        self._acknowledged = set()
        """The VANs of requests that have been Bound."""
        self.ended = set()
        """The VANs that the ledger has ever released, though a restore may bring them back."""

    def check(self):
        if errors := self._world.services.unexpected.errors:
            raise Violation(6, f"an unexpected error: {errors[0]!r}") from errors[0]
        before, self._vans = self._vans, self._world.database.vans()
        if before is self._vans:
            return
        changed = [van for van in self._vans.values() if van != before.get(van.uuid)]
        for van in changed:
            self._follow(van, before.get(van.uuid))
        for card, address in dict.fromkeys((self._world.card_of(v), v.address) for v in changed):
            # The units of an address that the card has left are lost, and take no room on it.
            here = (v for v in self._on(card) if v.address == address)
            # A unit found without an owner was not granted. The agent refuses a claim on its place.
            granted = (v for v in here if not is_unowned(v.state, v.instance))
            owners = [v for v in granted if v.wanted and v.uuid not in self.ended]
            # Limit: a restore brings back grants beside those that have replaced them.
            if not card.restored and card.overbooked([van.unit for van in owners]):
                names = [van.uuid[:8] for van in owners]
                raise Violation(1, f"{card} cannot hold all that was granted on it: {names}")

    @contextmanager
    def watching(self, host):
        """Around each call by which an agent may change the hardware."""
        before = [(card, card.openables()) for card in host.cards]
        try:
            yield
        finally:
            for card, old in before:
                card.drop_erased_data()
                if (new := card.openables()) != old:
                    self._note_shown(card, old)
                    for name in {**old, **new}:
                        if old.get(name) != new.get(name):
                            self._judge(card, name, old.get(name), new.get(name))

    def answered(self, question, reply):
        # A waiting request lets other steps run, but no time pass, so its wait may run out.
        if reply.status >= 500 and "has just released" not in reply.fault:
            raise Violation(6, f"{question} gave {reply.status}: {reply.fault}")
        if reply.status >= 400 and len(reply.fault.split()) < 3:
            raise Violation(6, f"{question} was refused with no reason")
        if reply.status >= 400 and "None" in reply.fault:
            raise Violation(6, f"{question} was refused with {reply.fault!r}")

    def open(self, request, uuids):
        """A guest starts on the handles that the API gave, if the hardware lets it."""
        self.check()
        world, found = self._world, []
        for van in map(self._vans.get, uuids):
            card, name = world.card_of(van), cards.name_of(van.unit)
            # Limit: the kernel cannot keep a guest out between the agent's look and its act.
            if card.host.is_in_pass(card) or not self.holds(van) or name in card.foreign:
                return
            if van.uuid in self.ended:
                return
            found.append((card, name, van.uuid))
        for card, name, uuid in found:
            if name in card.host.machine.opened:
                raise Violation(1, f"{request} was given {name}, which another guest has open")
            self._require_clean(self._vans[uuid])
            world.scheduler.note(f"the guest of {request} opens {name}")
            card.write(name, request.instance)
            card.host.machine.opened.append(name)
            card.host.direct.changed()
        request.opened = found

    def expect_losses(self, card, only=None):
        """The hardware is about to lose units through no act of accel's."""
        self._note_shown(card, card.openables())
        card.lost_units_at = self._world.scheduler.steps
        self._leases = {
            uuid: lease
            for uuid, lease in self._leases.items()
            if lease[0] is not card or only not in (None, uuid)
        }
        for request in self._world.clients.requests:
            request.opened = [each for each in request.opened if only or each[0] is not card]

    def restored(self, before):
        """Limit: what the ledger says may be as old as its backup, until the agents have reported.

        What it has forgotten keeps its lease. A bind that was in progress at the backup may fail.
        """
        self._vans = self._world.database.vans()
        for van in before.values():
            old, card = self._vans.get(van.uuid), self._world.card_of(van)
            card.restored |= old != van
        binding = {van.request for van in self._vans.values() if van.state == "Preparing"}
        self._acknowledged -= {v.uuid for v in self._vans.values() if v.request in binding}

    def holds(self, van):
        card = self._world.card_of(van)
        openable = card.openables().get(cards.name_of(van.unit))
        return bool(openable) and card.kind_for(van.unit) in (None, openable.kind)

    def _follow(self, van, old):
        scheduler = self._world.scheduler
        if not old or old.state != van.state:
            scheduler.note(f"    VAN {van.uuid[:8]} is {van.state} {van.fault or ''}")
        self._asked_at.setdefault(van.uuid, scheduler.steps)
        if van.state == "Programming":
            self._reprogrammed.add(van.uuid)
        if van.state in ("Lost", "Withheld", "Quarantined") and not van.fault:
            raise Violation(6, f"VAN {van.uuid} is {van.state} with no reason")
        if van.uuid in self.ended:
            return
        if not van.wanted:
            self._end(van, old)
        elif van.state == "Ready" and not (old and old.state == "Ready"):
            self._begin(van, old)
        elif van.arq_state == "Bound" and not van.unit.handle:
            raise Violation(2, f"the request of VAN {van.uuid} is Bound with no handle")

    def _begin(self, van, old):
        card, name = self._world.card_of(van), cards.name_of(van.unit)
        self._note_shown(card, card.openables())
        # A report takes time, so the hardware may have lost the unit again since.
        if self._shown[card].get((name, card.kind_for(van.unit)), -1) < self._asked_at[van.uuid]:
            raise Violation(2, f"VAN {van.uuid} is Ready, but {card} never showed it as {name}")
        if all(v.unit.handle for v in self._vans.values() if v.request == van.request):
            self._acknowledged |= {v.uuid for v in self._vans.values() if v.request == van.request}
        if not self.holds(van) or name in card.foreign:
            return
        if van.instance:  # Or else it is being recovered, with its owner's data.
            self._require_clean(van)
        for uuid, lease in self._leases.items():
            if lease == (card, name) and uuid != van.uuid:
                raise Violation(1, f"{name} on {card} is both VAN {uuid} and VAN {van.uuid}")
        if card.lost_units_at < self._asked_at[van.uuid]:
            self._leases[van.uuid] = card, name

    def _end(self, van, old):
        self.ended.add(van.uuid)
        self._leases.pop(van.uuid, None)
        request = next(
            (r for r in self._world.clients.requests if old and r.uuid == old.request), None
        )
        if old and not old.instance:
            self._world.unowned_units.require_given_up(van)
        if request and van.attached and not (request.forced or van.fault):
            raise Violation(1, f"VAN {van.uuid} was released without force while it was attached")
        if request and not request.given_up:
            if van.uuid in self._acknowledged:
                raise Violation(1, f"VAN {van.uuid} was taken from {request}: {van.fault}")
            if not self._world.database.rows(
                "select 1 from accel_arqs where state = 'BindFailed' and fault is not null "
                f"and '{request.uuid}' in (binding_uuid, instance_uuid)"
            ):
                raise Violation(6, f"{request} lost VAN {van.uuid} and was not told why")

    def _judge(self, card, name, old, new):
        if name in card.foreign:
            raise Violation(5, f"{name} on {card} is another program's: {old} became {new}")
        requests = self._world.clients.requests
        owners = [
            uuid for r in requests for *openable, uuid in r.opened if openable == [card, name]
        ]
        owners += [uuid for uuid, lease in self._leases.items() if lease == (card, name)]
        for uuid in owners:
            reloaded = old and new and old.wear == new.wear
            in_use = name in card.host.machine.opened
            if not (uuid in self._reprogrammed and (reloaded or not in_use)):
                state = "open" if in_use else "bound"
                raise Violation(1, f"{name} on {card} is {state} as VAN {uuid}: {old} became {new}")
        van = self._vans.get(name)
        if new and not old and van and van.state == "Released" and not card.restored:
            raise Violation(3, f"VAN {name} was released and clean, and has been made again")

    def _require_clean(self, van):
        card, name = self._world.card_of(van), cards.name_of(van.unit)
        if (user := card.user_of(name)) not in (None, van.instance):
            raise Violation(4, f"VAN {van.uuid} got {name} on {card} with the data of {user}")
        if card.shows_secret() and not van.unit.place.image and van.uuid not in self._reprogrammed:
            raise Violation(4, f"VAN {van.uuid} got a region with another's private bitstream")

    def _note_shown(self, card, openables):
        for name, openable in openables.items():
            for kind in (None, openable.kind):
                self._shown[card][name, kind] = self._world.scheduler.steps

    def _on(self, card):
        return [van for van in self._vans.values() if self._world.card_of(van) is card]
