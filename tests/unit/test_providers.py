import pytest

from accel.model.hardware import Deployable, Holding, Offer, Place, Tenure
from accel.model.planning import Site
from accel.model.providers import Inventory, provider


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
    site = Site(Deployable(name="card", offers=(offer,), counters={"units": 2}))

    shown = provider(site, address, [], unmanaged_too=False)

    assert (shown.inventories, shown.traits) == ({}, ())
    assert says in shown.left_out["only"]
    assert bool(provider(site, address, [], unmanaged_too=True).inventories) == offer.unmanaged


def test_a_unit_of_another_class_is_not_counted_as_used():
    part = Offer(name="part", resource_class="VGPU", handle_type="PCI", draws={"parts": 1})
    card = Deployable(name="card", offers=(part,), counters={"parts": 4})
    site = Site(card, (Holding("van", Place("whole", mode="whole"), Tenure.OWNED),))

    shown = provider(site, "0000:06:00.0", ["PGPU"], unmanaged_too=False)

    assert shown.inventories == {"VGPU": Inventory(total=4, reserved=4)}
