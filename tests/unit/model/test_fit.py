"""Capacity, on shapes of hardware that modes, counters and positions must all cover."""

from itertools import combinations

from hypothesis import given, settings
from hypothesis import strategies as st

from accel.model.hardware import Deployable, Holding, Offer, Position, Tenure
from accel.model.profiles import Request
from accel.model.scheduling.fit import Cause, Refusal, fit, free_units, total_units
from accel.model.scheduling.group_planner import NoFit, plan_groups
from accel.model.scheduling.state import DeployableState, GroupRequest


def offer(name, **terms):
    return Offer(name=name, resource_class="VGPU", handle_type="MDEV", traits=(name,), **terms)


def slices(size, *starts):
    return tuple(Position(f"{size}@{s}", tuple(map(str, range(s, s + size)))) for s in starts)


# Whole, or sliced as an A100 is: seven compute slices over eight of memory.
CARD = Deployable(
    name="card",
    counters={"compute": 7, "whole": 1},
    offers=(
        offer("1g", mode="sliced", draws={"compute": 1}, positions=slices(1, *range(7))),
        offer("2g", mode="sliced", draws={"compute": 2}, positions=slices(2, 0, 2, 4)),
        offer("3g", mode="sliced", draws={"compute": 3}, positions=slices(4, 0, 4)),
        offer("4g", mode="sliced", draws={"compute": 4}, positions=slices(4, 0)),
        offer("whole", mode="whole", draws={"whole": 1}),
    ),
)
NAMES = [each.name for each in CARD.offers]


def ask(name):
    return Request("VGPU", (name,))


def holding(*names, tenure=Tenure.OWNED):
    held = []
    for name in names:
        held.append(Holding(name, fit(CARD, held, ask(name)), Tenure.OWNED))
    return [Holding(each.name, each.place, tenure) for each in held]


def test_capacity_of_an_idle_card():
    assert [total_units(CARD, each) for each in CARD.offers] == [7, 3, 2, 1, 1]


def test_a_position_can_be_taken_though_the_counter_has_room():
    assert fit(CARD, holding("1g"), ask("4g")).cause is Cause.FULL
    assert fit(CARD, holding("1g"), ask("3g")).position.name == "4@4"


def test_modes_exclude_each_other():
    assert fit(CARD, holding("1g"), ask("whole")).cause is Cause.MODE
    assert fit(CARD, holding("whole"), ask("1g")).cause is Cause.MODE


def test_only_a_place_that_is_being_cleaned_can_be_taken_over():
    for tenure in Tenure:
        found = fit(CARD, holding("whole", tenure=tenure), ask("1g"))
        assert isinstance(found, Refusal) == (tenure is not Tenure.CLEANING)


@settings(derandomize=True, database=None, deadline=None)
@given(st.lists(st.sampled_from(NAMES) | st.integers(0, 6), max_size=30))
def test_no_order_of_claims_and_releases_overfills_a_card(steps):
    held = []
    for step in steps:
        if isinstance(step, int):
            del held[step : step + 1]
            continue
        place = fit(CARD, held, ask(step))
        assert isinstance(place, Refusal) == (free_units(CARD, held, CARD.offer(step)) == 0)
        if not isinstance(place, Refusal):
            held.append(Holding(step, place, Tenure.OWNED))
        cells = [each.place.position.cells for each in held if each.place.position]
        assert all(set(one).isdisjoint(other) for one, other in combinations(cells, 2))
        assert sum(int(each.name[0]) for each in held if each.name != "whole") <= 7
        assert len(held) == 1 or all(each.name != "whole" for each in held)


def test_a_request_that_cannot_fit_is_not_tried_in_every_order():
    states = {f"card{n}": DeployableState(CARD) for n in range(16)}

    found = plan_groups(states, [GroupRequest([ask("whole")], list(states))] * 17)

    assert isinstance(found, NoFit)
    assert (found.group, len(found.refusals)) == (16, 16)
