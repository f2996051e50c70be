"""Requests of up to 64 groups that fill 16 cards, with the offers that NVIDIA's driver makes."""

import random
from dataclasses import replace

from accel.drivers.nvidia import offers
from accel.model.hardware import Deployable, Holding, Tenure
from accel.model.profiles import MAX_GROUPS, MAX_UNITS, Request
from accel.model.scheduling import fit
from accel.model.scheduling.state import DeployableState
from accel.sim.cards.nvidia_models import MODELS

CARDS = 16


def card(name):
    model = MODELS[name]
    product, profiles, types = model["product"], model.get("profiles", ()), model.get("types", ())
    found = [offers.mig_instance(product, each) for each in profiles]
    found += [offers.time_sliced(product, each, "MDEV", range(32)) for each in types]
    counters = offers.mig_counters(profiles) | {offers.size_mode(t): t.limit for t in types}
    return Deployable(
        name=name, offers=(offers.whole_card(product), *found), counters={**counters, "whole": 1}
    )


# The models of a host, the offers that it is filled with, and the largest amount of a group.
MIXES = {
    "MIG slices": (["h100"], slice(1, 7), 1),
    "MIG slices in groups": (["h100"], slice(1, 7), 3),
    "MIG on four models": (["h100", "a100", "a30", "rtx-pro-6000"], slice(1, 10), 2),
    "eleven MIG profiles": (["rtx-pro-6000"], slice(1, 10), 2),
    "one vGPU type": (["l40s"], slice(3, 4), 8),
    "one vGPU type, large groups": (["l40s"], slice(3, 4), 12),
    "four vGPU types": (["l40s"], slice(3, 7), 6),
    "ten vGPU types": (["l40s"], slice(1, None), 9),
    "vGPU, MIG and whole cards": (["l40s", "h100", "a100"], slice(0, 7), 4),
}
TRIPLES = "three groups to a card"
LABELLED = "vGPU, MIG and whole cards, with operators' traits"
NAMES = [*MIXES, TRIPLES, LABELLED]


def case(mix, seed):
    """The host, a request that fills it and so fits, and a slightly larger one that may not."""
    if mix == TRIPLES:
        return _triples(seed)
    chance = random.Random(f"{mix} {seed}")
    models, used, largest = MIXES[mix.partition(", with")[0]]
    busy, vague = chance.choice([0, 0.15, 0.3]), chance.choice([0, 0, 0.2])
    states, groups = {}, []
    for number in range(CARDS):
        shape = card(models[number % len(models)])
        labels = chance.sample("ABCD", 3) if mix == LABELLED else []
        shape, held, filled = shape.with_traits(labels), [], []
        while free := [o for o in shape.offers[used] if _free(shape, [*held, *filled], o)]:
            offer, units = chance.choice(free), []
            for _ in range(chance.randint(1, largest)):
                if places := _free(shape, [*held, *filled, *units], offer):
                    units.append(Holding("", chance.choice(places), Tenure.OWNED))
            too_many = len(groups) == MAX_GROUPS or sum(map(len, groups)) + len(units) > MAX_UNITS
            if too_many or chance.random() < busy:
                held += units
            else:
                filled += units
                request = _request(offer, vague=chance.random() < vague)
                if labels and chance.random() < 0.4:
                    request = replace(request, required=(*request.required, chance.choice(labels)))
                groups.append([request] * len(units))
        states[f"card{number:02}"] = DeployableState(shape, tuple(held), numa_node=number % 2)
    chance.shuffle(groups)
    return states, groups, _enlarged(groups, chance)


def _triples(seed):
    """The classic hard case: vGPUs of one type, in groups of which just three fill each card."""
    chance, shape = random.Random(seed), card("l40s")
    offer, states, groups = shape.offers[1], {}, []
    for number in range(CARDS):
        room = chance.randint(12, 19) if seed % 2 else 16
        room = min(room, MAX_UNITS - sum(map(len, groups)) - 12 * (CARDS - 1 - number))
        held = tuple(Holding("", offer.at(each), Tenure.OWNED) for each in offer.positions[room:])
        states[f"card{number:02}"] = DeployableState(shape, held, numa_node=number % 2)
        sizes = [chance.randint(room // 4, room // 2 - 1) for _ in range(2)]
        groups += [[_request(offer, vague=False)] * n for n in (*sizes, room - sum(sizes))]
    chance.shuffle(groups)
    return states, groups, _enlarged(groups, chance)


def _request(offer, *, vague):
    """A vague one takes any offer of the class."""
    named = (t for t in offer.traits if t.startswith(("CUSTOM_MIG_", "CUSTOM_MDEV_NAME_")))
    return Request(offer.resource_class, () if vague else tuple(named)[:1])


def _free(shape, held, offer):
    if fit.find_conflict(shape, held, offer.at()):
        return []
    used = fit.occupied_cells(each.place for each in held)
    return [p for p in fit.all_places(offer, None) if used.isdisjoint(fit.occupied_cells([p]))]


def _enlarged(groups, chance):
    """Two groups joined, one group of another's type, or one more unit."""
    first, second, *rest = groups
    alike = next((each for each in rest if each[0] == first[0]), None)
    way = chance.randrange(3)
    if way == 0 and alike:
        rest.remove(alike)
        return [second, *rest, first + alike]
    if way == 1:
        return [second, *rest, second[:1] * len(first)]
    return [second, *rest, first + first[:1]]
