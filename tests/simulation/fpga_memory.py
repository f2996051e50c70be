"""Guests that write to an FPGA's memory, which only a wiping bitstream clears."""

from dataclasses import replace
from functools import partial

from accel.sim import bitstreams
from tests.simulation.ownership import PROJECTS
from tests.simulation.scheduler import Violation
from tests.support.api import new_uuid

WIPE = bitstreams.function_id("wipe")
EVENTS = ("FPGA memory wiped", "wiping bitstream named or removed")


class FpgaMemory:
    def __init__(self, world):
        self._world, self._scheduler = world, world.scheduler
        self.cards = [card for card in world.cards if card.machine_list == "fpgas"]
        self._data = {card: set() for card in self.cards}
        """The projects that have written to each card."""
        self._opened = set()
        for host in world.hosts.values():
            self._configure(host, host.blanks)

    def act(self):
        card = self._scheduler.pick(self.cards)
        if self._scheduler.chance(0.9) or card.host.blanks.waived:
            project, profile = self._scheduler.pick(PROJECTS), self._scheduler.pick(card.profiles)
            self._world.clients.bind_for(project, new_uuid(), profile, card.host.name)
        else:
            self._scheduler.count(EVENTS[1], card.host.name)
            chosen = self._scheduler.pick(b for b in self._world.services.blanks if not b.waived)
            self._configure(card.host, chosen)  # For the agent's next start.

    def check(self):
        """A guest reads the memory when it opens its unit, and writes for as long as it has it."""
        vans = self._world.database.vans()
        for request in self._world.clients.requests:
            for card, _, uuid in request.opened:
                if card in self._data and (van := vans.get(uuid)) and van.instance:
                    if uuid not in self._opened:
                        self._require_only_own(card, van)
                    self._opened.add(uuid)
                    self._data[card].add(van.project)

    def end_unknown_reservations(self):
        """The operator's remedy for a region whose last project nothing records."""
        for card in self.cards:
            shown = self._world.services.api.all("deployables", f"hostname={card.host.name}")
            stuck = any("an unknown project's" in (each["unavailable"] or "") for each in shown)
            if stuck and not (card.restored or card.dismissed or len(card.addresses) > 1):
                raise Violation(3, f"{card} has lost no record, and its last project is unknown")
            if stuck:
                self._configure(card.host, self._world.services.blanks[-1])
                card.host.kill_agent()
                card.host.start_agent()

    def _require_only_own(self, card, van):
        others = self._data[card] - {van.project}
        # Limit: once both the ledger and the journal have lost their records, nothing knows.
        if others and not card.host.blanks.waived and not (card.restored and card.amnesic):
            raise Violation(4, f"VAN {van.uuid} got {card} with the memory of {sorted(others)}")

    def _configure(self, host, blanks):
        host.blanks = replace(blanks, sleep=partial(self._run_wiping_bitstream, host))

    def _run_wiping_bitstream(self, host, _seconds):
        self._scheduler.pause()  # A crash here leaves the memory as it was.
        for card in host.cards:
            if card in self._data and card.hardware.function == WIPE:
                self._scheduler.count(EVENTS[0], card)
                self._data[card].clear()
