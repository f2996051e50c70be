"""Which offers serve which consumers, and what a refusal tells the caller to change."""

from dataclasses import replace

import pytest

from accel.model.hardware import Deployable, NotOffered, Offer
from accel.model.profiles import parse_groups
from accel.model.scheduling import fit
from accel.model.scheduling.fit import Cause
from accel.model.supply import placement_inventory


def offer(name, handle_type, **terms):
    terms = {"resource_class": "PGPU", "traits": ("CUSTOM_H100",), "mode": name, **terms}
    return Offer(name=name, handle_type=handle_type, draws={"card": 1}, **terms)


def card(*offers, **fields):
    return Deployable(name="card", offers=offers, counters={"card": 1}, **fields)


def request(target=None, trait="CUSTOM_H100", **fields):
    written = {"resources:PGPU": "1", f"trait:{trait}": "required"}
    (group,) = parse_groups([written | ({"accel:attach_target": target} if target else {})])
    return replace(group.request("PGPU", {}, "instance"), **fields)


WHOLE, CONTAINER = offer("whole", "PCI"), offer("container", "DEVICE_NODE", for_container=True)
NODE = offer("node", "DEVICE_NODE")
EVERY = card(
    CONTAINER, WHOLE, NODE, offer("mdev", "MDEV"), offer("cpus", "CPUSET"), offer("own", "OTHER")
)


@pytest.mark.parametrize(
    ("asked", "served"),
    [
        (request(), "whole node mdev cpus own"),
        (request("vm"), "whole mdev cpus own"),
        (request("Container"), "container node cpus own"),
        (request(offer="container"), "container"),
        (request(handle_types=("DEVICE_NODE", "OTHER")), "node own"),
        (request("VM", handle_types=("DEVICE_NODE", "PCI")), "whole"),
    ],
)
def test_a_request_matches_only_what_its_consumer_can_use(asked, served):
    assert [each.name for each, _ in fit.matching_offers(EVERY, asked)] == served.split()


@pytest.mark.parametrize(
    ("offers", "asked", "reason"),
    [
        ([CONTAINER], request(), "only to containers; add accel:attach_target=container"),
        (
            [CONTAINER],
            request("VM"),
            "only to containers, and the group has accel:attach_target=VM",
        ),
        ([CONTAINER], request("VM", offer="container"), "the group has accel:attach_target=VM"),
        ([NODE], request("VM"), "DEVICE_NODE handle, which accel:attach_target=VM rules out"),
        ([WHOLE], request("container"), "PCI handle, which accel:attach_target=container rules"),
        (
            [CONTAINER],  # The key would not help here, so it is not suggested.
            request(handle_types=("PCI", "MDEV")),
            "only as a DEVICE_NODE handle, and the consumer takes only PCI, MDEV",
        ),
        (
            [WHOLE, CONTAINER],
            request("container", handle_types=("PCI",)),
            "accel:attach_target=container rules out its PCI handle, and the consumer takes only",
        ),
        (
            [WHOLE, CONTAINER],
            request(handle_types=("DEVICE_NODE",)),
            "as a DEVICE_NODE handle only to containers; add accel:attach_target=container",
        ),
    ],
)
def test_a_refusal_names_what_rules_the_offers_out(offers, asked, reason):
    refusal = fit.matching_offers(card(*offers), asked)
    assert refusal.cause is Cause.FORM
    assert reason in refusal.reason


def test_the_drivers_reason_goes_only_with_requests_that_the_missing_offer_would_serve():
    held = card(not_offered=(NotOffered(WHOLE, "held by pid 7"),))
    assert fit.matching_offers(held, request()).text(for_admin=True) == (
        "its offer whole is unavailable (held by pid 7)"
    )
    assert "pid 7" not in fit.matching_offers(held, request()).text(for_admin=False)
    for other in (request("container"), request(trait="CUSTOM_A100")):
        assert (
            fit.matching_offers(held, other).text(for_admin=True) == "it offers nothing, not PGPU"
        )
    assert not fit.matching_offers(held.pinned(["container"]), request()).detail
    assert fit.matching_offers(
        held.with_traits(["CUSTOM_RACK"]), request(trait="CUSTOM_RACK")
    ).detail

    any_type = card(not_offered=(NotOffered(replace(WHOLE, traits=()), "its types are hidden"),))
    assert (
        fit.matching_offers(any_type, request(trait="CUSTOM_A100")).detail == "its types are hidden"
    )


def test_nova_is_shown_no_offer_for_containers_whatever_its_handle():
    def usable(*offers):
        shape, left_out = placement_inventory.usable_by_nova(
            card(*offers), "0000:41:00.0", include_unmanaged=True
        )
        return [each.name for each in shape.offers], left_out

    assert usable(WHOLE, CONTAINER) == (["whole"], {})
    assert usable(replace(WHOLE, for_container=True)) == ([], {"whole": "it is for containers"})


def test_the_current_offer_is_for_containers_only_if_there_is_no_other():
    assert fit.current_offer(EVERY, ()) == WHOLE
    assert fit.current_offer(card(CONTAINER), ()) == CONTAINER
