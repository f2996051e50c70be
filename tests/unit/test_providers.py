import pytest

from accel.model.hardware import Deployable, Offer
from accel.model.planning import Site
from accel.model.providers import provider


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

    shown = provider(site, address, 0, unmanaged_too=False)

    assert (shown.inventories, shown.traits) == ({}, ())
    assert says in shown.left_out["only"]
    assert bool(provider(site, address, 0, unmanaged_too=True).inventories) == offer.unmanaged
