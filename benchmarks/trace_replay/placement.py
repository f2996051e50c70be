"""accel's own placement: through the whole service, and by its index and planner in memory."""

from dataclasses import replace
from functools import cache, partial

from accel.db.tables import deployables
from accel.drivers.contract.driver import trait
from accel.drivers.nvidia import offers
from accel.ledger import capacity_index, deployable_store, host_index
from accel.ledger.scheduling import host_filter
from accel.ledger.sharing import queue_store
from accel.model.hardware import Holding, Tenure
from accel.model.profiles import Request
from accel.model.scheduling import host_room, planner
from accel.model.scheduling.ranking import Preference
from accel.model.scheduling.state import DeployableState
from accel.model.sharing import holding_back
from accel.model.topology import UNKNOWN_LOCATION
from accel.sim.cards.nvidia import NvidiaGpu
from accel.sim.machine import Machine
from benchmarks.trace_replay.streams import PROFILES, WHOLE

CONFIG = "[agent]\nenabled_drivers = nvidia_gpu_driver\n"
FIRST_BUS = 0x10


class Service:
    """The API, ledger, conductor, agents and NVIDIA's driver, on simulated A100s.

    The trace says nothing of NUMA nodes or links, so each host has one node and no links.
    """

    def __init__(self, rig, stream):
        self.rig, self._bindings = rig, {}
        self._profile = cache(lambda task: rig.api.profile(group_of(task)))
        for number, count in enumerate(stream.cards):
            addresses = (f"0000:{FIRST_BUS + n:02x}:00.0" for n in range(count))
            # An A100 shows its MIG profiles only once the mode has been on.
            cards = [
                NvidiaGpu(model="a100", address=each, mig=True, mig_pending=True)
                for each in addresses
            ]
            rig.start_agent(f"host{number}", Machine(nvidia=cards))

    def place(self, task):
        reply = self.rig.api.try_bind(device_profile_name=self._profile(task))
        if reply.status == 409:
            return None
        self.rig.settle()
        binding = self.rig.api.binding(reply.json)
        assert binding["state"] == "Bound", binding["fault"]
        move = []
        for van in binding["vans"]:
            card = int(van["deployable_name"].split(":")[-2], 16) - FIRST_BUS
            start = van["position"] and int(van["position"].removeprefix("slices")[0])
            move.append((card, (task, start) if task in PROFILES else WHOLE))
        placed = int(binding["hostname"].removeprefix("host")), tuple(sorted(move))
        self._bindings[placed] = binding
        return placed

    def release(self, placed):
        self.rig.release(self._bindings.pop(placed))


def group_of(task):
    if task in PROFILES:
        return {"resources:CUSTOM_MIG": "1", f"trait:{trait('mig', task)}": "required"}
    return {"resources:PGPU": str(task)}


def requests_of(task):
    if task in PROFILES:
        return [[Request("CUSTOM_MIG", (trait("mig", task),))]]
    return [[Request("PGPU")]] * task


class Planner:
    """A policy that orders hosts by their rows for the host index, and plans on the first.

    It takes a card's offers and the index's queries from a service whose cards are idle.
    """

    def __init__(self, ledger, tasks):
        self.spec = ledger.read(deployable_store.load, deployables.c.id == 1)[0].spec
        self._sort_keys, sizes = {}, {}
        self.size = sizes.get
        for task in set(tasks):
            (query,) = ledger.read(host_filter.build_queries, requests_of(task), None)
            assert query.ranges, f"no card offers {task}"
            sizes[task] = queue_store.cards_needed(query)
            keys = query.sort_key_costs(spread=False)
            self._sort_keys[task] = {key: n for n, key in enumerate(keys)}
        for name in ("key", "_state", "_room", "_rows", "_plan", "cards_to_hold"):
            setattr(self, name, cache(getattr(self, name)))

    def key(self, host, task):
        order, units = self._sort_keys[task], len(requests_of(task))
        rows = self._rows(tuple(sorted(card for card in host if self._room(card))))
        found = [(order[key], room) for key, room in rows if key in order and room >= units]
        return min(found, default=None)

    def move(self, host, task):
        # Cards that have no room for the task do not affect the plan.
        usable = [
            n for n, card in enumerate(host) if self.key((card,), task if task in PROFILES else 1)
        ]
        planned = self._plan(tuple(host[n] for n in usable), task)
        return tuple(sorted((usable[n], unit) for n, unit in planned))

    def cards_to_hold(self, cards, held_back, task):
        """Return the numbers of the cards to hold back for a task, or None."""
        states = {
            str(n): replace(self._state(card), held_back=held_back[n] or None)
            for n, card in enumerate(cards)
        }
        plan = partial(planner.plan_host, groups=requests_of(task), preference=Preference())
        names = holding_back.choose_cards(states, plan)
        return names and sorted(map(int, names))

    def _state(self, card):
        def place(unit):
            if unit == WHOLE:
                return self.spec.offer(offers.WHOLE).at()
            position = offers.slice_position(unit[1], PROFILES[unit[0]][0])
            return self.spec.offer(f"{offers.MIG}-{unit[0]}").at(position)

        return DeployableState(self.spec, tuple(Holding("", place(u), Tenure.OWNED) for u in card))

    def _room(self, card):
        return host_room.card_room(self._state(card), capacity_index.class_hashes(self.spec))

    def _rows(self, cards):
        rooms = [host_room.Card(self._room(card), None, UNKNOWN_LOCATION) for card in cards]
        return [(row["sort_key"], row["room"]) for row in host_index.build_rows(rooms)]

    def _plan(self, cards, task):
        states = {str(n): self._state(card) for n, card in enumerate(cards)}
        plans = planner.plan_host(states, requests_of(task), Preference())
        starts = (offers.first_slice(plan.places[0]) for plan in plans)
        units = ((task, start) if task in PROFILES else WHOLE for start in starts)
        return list(zip((int(plan.deployable) for plan in plans), units, strict=True))
