"""Promise 3. Once the faults stop, each request ends bound or clean, and nothing leaks."""

from itertools import chain, repeat

from accel.sim.pci_bus import VFIO
from tests.simulation.scheduler import Violation

PATIENCE = 600
"""Seconds. A card that has failed bind after bind gets its cooldown on top."""


def unsettled(what):
    return Violation(3, what)


def settle(world):
    world.run_until_idle()
    world.operator.resume_all()
    wait_for_rest(world)
    _require_foreign_counted(world)
    world.unowned_units.resolve_all()
    wait_for_rest(world)
    if world.sharing:
        world.sharing.settle()

    world.scheduler.note("EVERYTHING IS RELEASED")
    for card in world.cards:
        world.faults.withdraw(card)
    # Limit: once a restore has forgotten its VAN, a released mdev that is made again is foreign.
    for uuid, card in world.faults.made_again.items():
        is_foreign = uuid not in world.database.vans() and uuid in _reported_foreign(world, card)
        if is_foreign and uuid in card.openables():
            card.remove(uuid)
    holding = {van.request for van in world.database.vans().values() if van.wanted}
    for request in world.clients.requests:
        world.clients.stop_guest(request)
        if request.uuid in holding:
            world.clients.release(request, force=True)
    _wait(world, _leftovers, lambda world: world.fpga_memory.end_unknown_reservations())


def wait_for_rest(world, more_complaints=tuple):
    _wait(world, lambda _: chain(_open_work(world), more_complaints()), _stop_guests_in_the_way)


def _wait(world, complaints, help_out):
    waited = 0
    for pause in chain((2, 4, 16), repeat(30)):
        world.run_until_idle()
        world.card_moves.end_displaced_vans()
        world.drives.clean_withheld()
        help_out(world)
        if not (complaint := next(complaints(world), None)):
            return
        if waited > PATIENCE + 3600 * ("it rests" in str(world.database.rows(FAULTS))):
            raise unsettled(f"after {waited} s without a fault, {complaint}")
        world.scheduler.note(f"waiting, as {complaint}")
        world.pass_time(pause)
        waited += pause


def _stop_guests_in_the_way(world):
    """Limit: nothing is cleaned under a guest, nor a region loaded again after a failure."""
    lost = [world.card_of(van) for van in world.database.vans().values() if van.state == "Lost"]
    regions = [card for card in lost if card.machine_list == "fpgas"]
    for request in world.clients.requests:
        if any(c in regions or van in world.promises.ended for c, _, van in request.opened):
            world.clients.stop_guest(request)


FAULTS = "select fault from accel_devices where fault is not null"
# An address of which its agent knows nothing has no card. Its order waits for one, or for
# `accel device forget`.
ORDERS = (
    "select name from accel_deployables join accel_devices d on d.id = device_id "
    "where due_at and not (d.missing and d.digest = '')"
)


def _open_work(world):
    if world.network.envelopes:
        yield "messages are in flight"
    for name, boot_id in world.database.rows("select name, boot_id from accel_hosts"):
        if boot_id != world.hosts[name].machine.boot_id:
            yield f"{name} has rebooted, and is not yet the host again"
    yield from world.unowned_units.unrecorded()
    for van in world.database.vans().values():
        card = world.card_of(van)
        # Limit: a place that other software took meanwhile stays lost until that frees it.
        if van.state == "Ready":
            if not world.promises.holds(van):
                yield f"VAN {van.uuid} is Ready, but {card} does not have it"
        elif van.live and not (card.foreign and van.state in ("Lost", "Withheld")):
            yield f"VAN {van.uuid} is {van.state}: {van.fault}"
    for (uuid,) in world.database.rows("select uuid from accel_arqs where state = 'BindStarted'"):
        yield f"request {uuid} is still binding"
    for (name,) in world.database.rows(ORDERS):
        yield f"{name} still has an order to carry out"
    known = {name for (name,) in world.database.rows("select name from accel_deployables")}
    for card in world.cards:
        # A drive that the host is using is skipped, until other software closes it.
        if card.deployable not in known and not (card.foreign and card.machine_list == "drives"):
            yield f"{card} was forgotten, and has not been found again"
        if card.named and not set(card.foreign) <= _reported_foreign(world, card):
            yield f"what other software made on {card} is not counted"
        # A released unit that was made again shows, like a foreign one, at the next inspection.
        if card.named and card.foreign:
            live = {van.uuid for van in world.database.vans().values() if van.live}
            if unseen := card.hardware.mdevs.keys() - live - _reported_foreign(world, card):
                yield f"{card} has {sorted(unseen)}, which is not counted"


def _require_foreign_counted(world):
    for card in world.cards:
        if card.named and card.foreign:
            for offer in _deployable(_deployables(world), card)["offers"]:
                if offer["free"] > card.room_for(offer["name"]):
                    raise Violation(5, f"{card} is said to have room for {offer['free']} more")


def _leftovers(world):
    for van in world.database.vans().values():
        if van.live:
            yield f"VAN {van.uuid} is {van.state}: {van.fault}"
    for card in world.cards:
        hardware = card.hardware
        left = [name for name in card.openables() if not name.startswith(("/dev/dfl", "/dev/nvme"))]
        left += [each.address for each in (hardware, *hardware.vfs) if each.driver == VFIO]
        # Limit: with no journal, a function found on VFIO is taken for one that belongs there.
        if card.amnesic and card.machine_list in ("plain", "drives"):
            left = []
        # Limit: a card that is only passed through may be left with no driver. A GPU that is
        # left so lacks offers, which the check of capacity finds.
        if left or (card.machine_list == "fpgas" and not hardware.driver):
            yield f"{card} still has {left or 'no driver'}"
        users = [user for name in (*card.data, None) if (user := card.user_of(name))]
        if users:
            yield f"{card} still has the data of {users}"
    listed = _deployables(world)
    for card in world.cards:
        if not any(each["name"] == card.deployable for each in listed):
            yield f"{card} has not been found"
        shown = _deployable(listed, card)
        free = {offer["name"]: offer["free"] for offer in shown["offers"]}
        if shown["unavailable"] or shown["foreign"] or free != card.capacity:
            yield f"{card} has {free} free: {shown['unavailable'] or shown['foreign']}"


def _reported_foreign(world, card):
    query = (
        "select json_extract(f.value, '$.name') from accel_deployables, "
        f"json_each(shape, '$.foreign') f where name = '{card.deployable}'"
    )
    return {name for (name,) in world.database.rows(query)}


def _deployables(world):
    return world.services.api.all("deployables")


def _deployable(listed, card):
    return next(each for each in listed if each["name"] == card.deployable)
