"""What a resource provider shows, and the names and records that outlast an upgrade."""

import pytest

from accel import codec
from accel.model.hardware import Deployable, Holding, Image, Offer, Place, Tenure
from accel.model.profiles import Request
from accel.model.scheduling.assignments import NOVA, SchedulerAssignment
from accel.model.scheduling.state import DeployableState
from accel.model.supply.placement_inventory import (
    Inventory,
    build_provider,
    function_class,
    usable_by_nova,
)


@pytest.mark.parametrize(
    ("address", "terms", "says"),
    [
        ("0000:06:00.0", {"handle_type": "DEVICE_NODE"}, "would skip its DEVICE_NODE handle"),
        ("0000:06:00.0", {"handle_type": "CPUSET"}, "would skip its CPUSET handle"),
        ("0000:06:00.0", {"handle_type": "PCI", "unmanaged": True}, "publish_unmanaged"),
        ("mtty", {"handle_type": "MDEV"}, "only if its parent is a PCI device"),
    ],
)
def test_what_nova_would_mishandle_is_left_out_with_the_reason(address, terms, says):
    offer = Offer(name="only", resource_class="VGPU", draws={"units": 1}, **terms)
    card = Deployable(name="card", offers=(offer,), counters={"units": 2})

    shape, left_out = usable_by_nova(card, address, include_unmanaged=False)

    shown = build_provider(
        DeployableState(shape, assignment=SchedulerAssignment(NOVA, "only")), [], {}
    )
    assert (shown.inventories, shown.traits) == ({}, ())
    assert says in left_out["only"]
    assert bool(usable_by_nova(card, address, include_unmanaged=True)[0].offers) == offer.unmanaged


def test_a_unit_of_another_class_is_not_counted_as_used():
    part = Offer(name="part", resource_class="VGPU", handle_type="PCI", draws={"parts": 1})
    card = Deployable(name="card", offers=(part,), counters={"parts": 4})
    held = (Holding("van", Place("whole", mode="whole"), Tenure.OWNED),)

    shown = build_provider(
        DeployableState(card, held, assignment=SchedulerAssignment(NOVA, "part")),
        [("PGPU", "whole")],
        {},
    )

    assert shown.inventories["VGPU"] == Inventory(total=4, reserved=4)


def test_a_functions_class_keeps_the_name_that_allocations_hold():
    image = Image("id", "sha256:ab", 1, "shell", "f", contexts=4, public=False)
    request = Request("FPGA", ("CUSTOM_A",), ("CUSTOM_B",), images=(image,), function_id="f")
    assert function_class(request) == "CUSTOM_ACCEL_FUNCTION_E11DAFF4EFD0"


def test_an_assignment_keeps_its_stored_keys():
    stored = {"scheduler": NOVA, "offer": "a", "draining": True, "serial": 2, "then": "b"}
    assignment = SchedulerAssignment(NOVA, "a", serial=1).start_retype("b")
    assert codec.load(SchedulerAssignment, stored) == assignment
    unset = {
        "until": None,
        "idle_since": None,
        "free_part_as": None,
        "former_types": [],
        "recall": None,
    }
    assert codec.dump(assignment) == {**stored, **unset}
