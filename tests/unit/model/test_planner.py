"""A request whose units can fit together is placed, whatever their order."""

import functools
import itertools
import random
from dataclasses import replace

import pytest

from accel.model.hardware import Deployable, Holding, Image, Offer, Position, Tenure
from accel.model.profiles import Request
from accel.model.scheduling import fit, group_planner, planner
from accel.model.scheduling.group_planner import NOT_ALL_TRIED, NoFit, plan_groups
from accel.model.scheduling.ranking import Preference
from accel.model.scheduling.search_budget import StepBudget
from accel.model.scheduling.state import DeployableState, GroupRequest
from tests.support import hard_plans

offer = functools.partial(Offer, resource_class="UNIT", handle_type="PCI")


def span(start, size):
    return Position(f"{start}+{size}", tuple(f"cell{n}" for n in range(start, start + size)))


def mig(name, size, starts, **draws):
    positions = tuple(span(start, size) for start in sorted(starts, reverse=True))
    return offer(name=name, traits=(name,), positions=positions, draws=draws)


A100 = Deployable(
    name="a100",
    offers=(
        mig("1g", 1, range(7)),
        mig("2g", 2, (0, 2, 4)),
        mig("3g", 4, (0, 4)),
        mig("4g", 4, (0,)),
        mig("7g", 8, (0,)),
    ),
)
H100 = Deployable(
    name="h100",
    offers=(*A100.offers, mig("1g+me", 1, range(7), ofa=1), mig("1g.20gb", 2, (0, 2, 4, 6))),
    counters={"ofa": 1},
)
BALANCED = ("1g", "1g", "2g", "3g")


def ask(*traits, **fields):
    return Request("UNIT", traits, **fields)


def anywhere(states, groups):
    return [GroupRequest(group, list(states)) for group in groups]


def cards(count, shape=H100):
    return {f"card{n}": DeployableState(shape) for n in range(count)}


def owned(places):
    return tuple(Holding("", place, Tenure.OWNED) for place in places)


def free_places(state, request):
    matches = fit.matching_offers(state.deployable, request)
    for match, image in [] if state.closed or isinstance(matches, fit.Refusal) else matches:
        for position in match.positions[: image.contexts if match.per_context else None] or [None]:
            place = match.at(position, image, request.owner)
            if not fit.find_conflict(state.deployable, fit.without_cleaning(state.held), place):
                yield place


def taking(state, place):
    return replace(state, held=state.held + owned([place]))


def fits_by_brute_force(states, demands):
    @functools.cache
    def fits_on(name, requests):
        def rest(state, left):
            places = free_places(state, left[0]) if left else ()
            return not left or any(rest(taking(state, each), left[1:]) for each in places)

        return rest(states[name], requests)

    def assign(loads, left):
        for name in left[0].deployables if left else ():
            load = (*loads[name], *left[0].requests)
            if fits_on(name, load) and assign({**loads, name: load}, left[1:]):
                return True
        return not left

    return assign(dict.fromkeys(states, ()), demands)


def check(states, demands, chosen):
    """Every unit has a place that serves it, and that nothing else has."""
    assert isinstance(chosen, list), chosen
    states = dict(states)
    for demand, choice in zip(demands, chosen, strict=True):
        name = choice.deployable
        assert name in demand.deployables
        for request, place in zip(demand.requests, choice.places, strict=True):
            assert place in free_places(states[name], request)
            states[name] = taking(states[name], place)


def random_state(chance):
    def random_offer(name):
        size, loads = chance.choice([1, 1, 2, 3]), chance.random() < 0.15
        starts = chance.sample(range(7 - size), chance.randint(1, 4))
        vfs = [Position(f"vf{n}") for n in chance.sample(range(4), 3)]
        positions = chance.choice([[span(start, size) for start in starts]] * 4 + [vfs, []])
        counters = chance.sample("xy", chance.randint(0 if positions else 1, 2))
        return offer(
            name=name,
            traits=tuple(chance.sample("ABC", 2)),
            mode=chance.choice("mmmmmn"),
            positions=tuple(positions),
            draws={counter: chance.randint(1, 2) for counter in counters},
            one_owner=chance.random() < 0.1,
            interface="shell" if loads else None,
            per_context=loads and bool(positions),
        )

    offers = tuple(map(random_offer, "pqr"))
    counters = {counter: chance.randint(2, 6) for counter in "xy"}
    taken = [
        Holding("", each.at(chance.choice(each.positions or [None])), chance.choice(list(Tenure)))
        for each in chance.sample(offers, chance.choice([0, 0, 1, 2]))
    ]
    foreign = tuple(each for each in taken if each.tenure is Tenure.FOREIGN)
    return DeployableState(
        Deployable(name="card", offers=offers, counters=counters, foreign=foreign),
        tuple(each for each in taken if each not in foreign),
        closed="it is disabled" if chance.random() < 0.05 else None,
    )


def random_demand(chance, names):
    def request():
        image = Image("id", chance.choice("fg"), 1, "shell", "function", contexts=2)
        images = (image,) if chance.random() < 0.05 else ()
        traits = chance.sample("ABC", chance.randint(0, 1))
        return ask(*traits, images=images, owner=chance.choice("iiij"))

    among = names if chance.random() < 0.8 else [chance.choice(names)]
    return GroupRequest([request() for _ in range(chance.choice([1, 1, 2]))], among)


def any_hardware(chance):
    first = random_state(chance)
    others = (chance.choice([first, random_state(chance)]) for _ in range(chance.randint(0, 2)))
    states = {f"card{n}": state for n, state in enumerate([first, *others])}
    return states, [random_demand(chance, list(states)) for _ in range(chance.randint(1, 5))]


def mig_cards(chance):
    states = cards(chance.randint(1, 2))
    for name in states:
        states[name] = taking(states[name], chance.choice(list(free_places(states[name], ask()))))
    names = chance.choices(["1g", "1g+me", "1g.20gb", "2g", "3g", "4g"], k=1 + 2 * len(states))
    return states, anywhere(states, [[ask(name)] for name in names])


def real_mig_cards(chance):
    """With the driver's own offers, whose engines are counters, and groups of several slices."""
    shape = hard_plans.card(chance.choice(["h100", "a100", "a30"]))
    traits = [(), *([each.traits[1]] for each in shape.offers[1:-1])]
    states = cards(chance.randint(1, 2), shape)
    for name in states:
        place = chance.choice(list(free_places(states[name], Request("CUSTOM_MIG"))))
        states[name] = taking(states[name], place)
    requests = (Request("CUSTOM_MIG", tuple(chance.choice(traits))) for _ in range(1 + len(states)))
    return states, anywhere(states, [[each] * chance.choice([1, 1, 2]) for each in requests])


def cards_with_modes(chance):
    """Bin packing, in which each card holds one type at a time."""
    sizes = {"a": 5, "b": 4, "c": 3}
    offers = tuple(offer(name=n, traits=(n,), mode=n, draws={n: 1}) for n in sizes)
    states = cards(chance.randint(2, 4), Deployable(name="card", offers=offers, counters=sizes))
    for name in chance.sample(list(states), chance.randint(0, len(states))):
        unlike = {counter: chance.randint(2, 6) for counter in sizes}
        states[name] = DeployableState(replace(states[name].deployable, counters=unlike))
    if chance.random() < 0.5:
        states["card0"] = taking(states["card0"], chance.choice(offers).at())
    kinds = [ask(*chance.choice(["a", "a", "b", "c", ""])) for _ in range(len(states) + 2)]
    return states, anywhere(states, [[each] * chance.randint(1, 3) for each in kinds])


@pytest.mark.parametrize("case", [any_hardware, mig_cards, real_mig_cards, cards_with_modes])
def test_it_places_exactly_what_brute_force_can_and_blames_the_first_group_too_many(case):
    chance, outcomes = random.Random(1), []
    for _ in range(250):
        states, demands = case(chance)

        found = plan_groups(
            states, demands, chance.choice([None, Preference(), Preference(spread=True)])
        )

        outcomes.append(isinstance(found, list))
        if isinstance(found, NoFit):
            assert fits_by_brute_force(states, demands[: found.group])
            assert not fits_by_brute_force(states, demands[: found.group + 1])
            assert not found.hit_limit
            assert found.refusals.keys() == set(demands[found.group].deployables)
        else:
            check(states, demands, found)
    assert 40 < sum(outcomes) < 210


@pytest.mark.parametrize("order", sorted(set(itertools.permutations(BALANCED))), ids="-".join)
def test_the_order_of_groups_or_of_a_groups_units_does_not_matter(order):
    states, units = cards(1), [ask(name) for name in order]
    for groups in ([units], [[unit] for unit in units]):
        demands = anywhere(states, groups)
        check(states, demands, plan_groups(states, demands, Preference()))


@pytest.mark.parametrize("seed", range(5))
def test_layouts_that_fill_eight_cards_fit_when_their_units_are_shuffled(seed):
    chance, states, groups = random.Random(seed), cards(8), []
    for state in states.values():
        while free := list(free_places(state, ask())):
            name = chance.choice(sorted({place.offer for place in free}))
            state = taking(state, chance.choice([each for each in free if each.offer == name]))
            groups.append([ask(name)])
    chance.shuffle(groups)

    demands = anywhere(states, groups)
    check(states, demands, plan_groups(states, demands, Preference()))


def test_a_rearranged_request_still_gets_the_loaded_region_and_the_near_card():
    region = offer(name="r", resource_class="FPGA", interface="shell", positions=(Position("0"),))
    fpga = DeployableState(Deployable(name="fpga", offers=(region,)))
    states = {
        "blank": fpga,
        "far": DeployableState(A100, numa_node=0),
        "loaded": replace(fpga, loaded_digest="wanted"),
        "near": DeployableState(A100, numa_node=1),
    }
    loading = Request("FPGA", images=(Image("id", "wanted", 1, "shell", "function"),))
    demands = anywhere(states, [[loading], [ask(name) for name in BALANCED]])

    chosen = plan_groups(states, demands, Preference(numa_nodes=frozenset([1])))

    assert [each.deployable for each in chosen] == ["loaded", "near"]


VFS = Deployable(
    name="nic", offers=(offer(name="vf", positions=tuple(Position(f"vf{n}") for n in range(127))),)
)
MIXED = [[ask(each.name)] for each in H100.offers]


@pytest.mark.parametrize(
    ("states", "groups", "blamed"),
    [
        (cards(2, VFS), [[ask()] * 4] * 64, 62),
        (cards(8), [[ask()]] * 64, 56),
        (cards(8), [[ask(name)] for name in (*BALANCED * 8, "1g")], 32),
        (cards(8), MIXED * 9, 20),
    ],
    ids=["VFs", "any slice", "balanced", "mixed"],
)
def test_a_request_that_is_too_large_is_refused_within_the_limit_on_steps(states, groups, blamed):
    found = plan_groups(states, anywhere(states, groups), Preference())

    assert found.group == blamed
    assert not any(NOT_ALL_TRIED in each.reason for each in found.refusals.values())


@pytest.mark.parametrize("mix", hard_plans.NAMES)
def test_requests_that_fill_sixteen_cards_are_decided_well_within_the_limit_on_steps(mix):
    for seed in range(2):
        states, fitting, larger = hard_plans.case(mix, seed)
        demands = anywhere(states, fitting)

        check(
            states,
            demands,
            plan_groups(states, demands, Preference(), StepBudget(group_planner.MAX_STEPS / 2)),
        )
        found = plan_groups(
            states, anywhere(states, larger), Preference(), StepBudget(group_planner.MAX_STEPS / 2)
        )

        assert isinstance(found, list) or not found.hit_limit


@pytest.mark.parametrize("fits", [True, False])
def test_a_large_request_can_be_confined_to_one_numa_node(fits):
    states = {f"card{n}": DeployableState(A100, numa_node=int(n < 7)) for n in range(12)}
    groups = [[ask(name)] for name in BALANCED * 7 + ("1g",) * (not fits)]

    found = planner.plan_host(states, groups, Preference(), one_node=True)

    if fits:
        assert {states[each.deployable].numa_node for each in found} == {1}
    else:
        assert (found.group, found.hit_limit) == (28, False)


def test_a_refusal_says_so_if_the_search_ran_out_of_steps(monkeypatch):
    states = cards(8)
    demands = anywhere(states, [[ask(name)] for name in BALANCED * 8])
    outcomes = set()
    for steps in range(0, 800, 100):
        monkeypatch.setattr(group_planner, "MAX_STEPS", steps)
        found = plan_groups(states, demands, Preference())
        outcomes.add(type(found))
        if isinstance(found, NoFit):
            assert all(NOT_ALL_TRIED in each.reason for each in found.refusals.values())
        else:
            check(states, demands, found)
    assert outcomes == {NoFit, list}


def test_a_single_bind_takes_the_position_that_keeps_most_layouts_possible():
    places = [each.at(position) for each in A100.offers for position in each.positions]

    def state_of(taken):
        return DeployableState(A100, owned(places[n] for n in taken))

    @functools.cache
    def free(taken):
        return [places.index(each) for each in free_places(state_of(taken), ask())]

    @functools.cache
    def layouts(taken):
        more = ((places[n].offer, *each) for n in free(taken) for each in layouts(taken | {n}))
        return {(), *(tuple(sorted(each)) for each in more)}

    states = {frozenset()}
    while states:
        for taken, each in itertools.product(states, A100.offers):
            kept = {n: len(layouts(taken | {n})) for n in free(taken)}
            kept = {n: count for n, count in kept.items() if places[n].offer == each.name}
            if kept:
                (choice,) = plan_groups(
                    {"": state_of(taken)}, [GroupRequest([ask(each.name)], [""])]
                )
                assert kept[places.index(choice.places[0])] == max(kept.values())
        states = {taken | {n} for taken in states for n in free(taken)}
