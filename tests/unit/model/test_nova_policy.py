"""The policy that gives idle deployables their types."""

from dataclasses import replace

from hypothesis import given, settings
from hypothesis import strategies as st

from accel.model.supply.nova_policy import NovaDeployable, SupplyOptions, TypeDemand, plan_types

OFFER_SETS = {"big": {"a": 2, "b": 4, "c": 8}, "old": {"a": 1, "d": 2}, "mig": {"b": 3, "e": 7}}
often = settings(max_examples=60, derandomize=True, deadline=None)


def need(*types, **more):
    return TypeDemand(
        {
            (offer_set, name)
            for offer_set in OFFER_SETS
            for name in types
            if name in OFFER_SETS[offer_set]
        },
        **more,
    )


def blank(number, host=None, offer_set="big"):
    return NovaDeployable(
        number,
        number if host is None else host,
        offer_set,
        OFFER_SETS[offer_set],
        one_mode=offer_set == "mig",
    )


def opened(card, offer, used=0):
    return replace(card, offer=offer, free=card.types[offer] - used, idle=not used)


@st.composite
def fleets(draw):
    cards = []
    for number in range(draw(st.integers(1, 14))):
        card = blank(number, draw(st.integers(0, 3)), draw(st.sampled_from(sorted(OFFER_SETS))))
        if offer := draw(st.sampled_from([None, *card.types])):
            card = opened(card, offer, draw(st.just(0) | st.integers(0, card.types[offer])))
        cards.append(card if offer else replace(card, retyping=draw(st.booleans())))
    return cards


needs = st.lists(
    st.builds(
        lambda types, amount, waiting, recent: need(
            *types, amount=amount, waiting=waiting, recent=recent
        ),
        st.text("abcde", min_size=1, max_size=2),
        st.integers(1, 2),
        st.integers(0, 3),
        st.integers(0, 3),
    ),
    max_size=4,
)
options = st.builds(SupplyOptions, st.integers(1, 4), st.integers(0, 4))


def settle(cards, asked, given_options):
    """Carry out plans, with each retype ending before the next plan, until one is empty."""
    for _ in range(8):
        moves = plan_types(cards, asked, given_options).changes
        if not moves and not any(card.retyping for card in cards):
            return cards

        def after(card, moves=moves):
            if card.id not in moves:
                return replace(card, retyping=False)
            if moves[card.id]:
                return opened(card, moves[card.id])
            return replace(card, offer=None, free=0, retyping=True)

        cards = list(map(after, cards))
    raise AssertionError(f"it never comes to rest: {moves}")


@often
@given(fleets(), needs, options)
def test_only_idle_cards_change_and_an_open_one_is_withdrawn_first(cards, asked, given_options):
    moves = plan_types(cards, asked, given_options).changes

    assert moves == plan_types(cards[::-1], asked, given_options).changes
    for card in (card for card in cards if card.id in moves):
        assert card.idle
        assert not card.retyping
        assert moves[card.id] in ([None] if card.offer else card.types)


@often
@given(fleets(), needs, options)
def test_it_comes_to_rest_with_nobody_short_while_a_card_is_blank(cards, asked, given_options):
    cards = settle(cards, asked, given_options)

    for card in (card for card in cards if not card.offer):
        assert not card.one_mode
        for each in (each for each in asked if each.best_type_on(card)):
            assert (
                sum(map(each.requests_served_by, cards)) >= each.waiting + given_options.spare_units
            )
            hosts = {other.host for other in cards if each.requests_served_by(other)}
            assert len(hosts) > 1 or hosts == {card.host}


@often
@given(fleets(), needs, options)
def test_no_card_is_taken_from_a_request_that_is_on_its_way(cards, asked, given_options):
    withdrawn = {
        n for n, offer in plan_types(cards, asked, given_options).changes.items() if offer is None
    }
    expected = plan_types(cards, asked, given_options).expected

    for each in asked:
        had = min(each.waiting, sum(map(each.requests_served_by, cards)))
        assert sum(map(each.requests_served_by, expected)) >= had, withdrawn


@often
@given(fleets(), needs, options, st.sampled_from("abcde"))
def test_a_lone_request_gets_any_idle_card_that_has_its_type(cards, asked, given_options, name):
    wanted = need(name, waiting=1)
    cards = settle(cards, [*(replace(each, waiting=0) for each in asked), wanted], given_options)

    assert any(map(wanted.requests_served_by, cards)) or not any(
        c.idle and name in c.types for c in cards
    )


def test_a_large_idle_fleet_is_shared_out_but_for_a_few_blank_cards():
    fleet = [opened(blank(number, number // 4), "a") for number in range(40)]

    def counts(*types):
        cards = settle(fleet, list(map(need, types)), SupplyOptions())
        return {name: sum(card.offer == name for card in cards) for name in (None, *"abc")}

    assert counts("b") == {None: 0, "a": 0, "b": 40, "c": 0}
    shared = counts("a", "b", "c")
    assert shared.pop(None) == 4
    assert min(shared.values()) >= 8


def test_a_type_is_put_on_a_second_host_before_a_second_card_of_the_first():
    cards = [opened(blank(0, 0), "c", used=1), blank(1, 0), blank(2, 1)]
    assert (
        plan_types(
            cards, [need("c"), need("a", amount=3), need("b", amount=9)], SupplyOptions()
        ).changes[2]
        == "c"
    )
