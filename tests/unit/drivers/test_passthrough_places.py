"""Journals and databases hold these strings, so their format must not change."""

import pytest

from accel.drivers import Place, Unit
from accel.drivers.passthrough.places import GroupOrigin, OfferName

A, B, C = "0000:3b:00.0", "0000:3b:00.1", "0000:3b:00.2"


def unit_on(offer, mode=""):
    return Unit(uuid="unit", deployable="card", place=Place(offer, mode))


@pytest.mark.parametrize(
    ("mode", "origin"),
    [
        ("", GroupOrigin([], [], [])),
        (f"prebound {A} {B}", GroupOrigin([A, B], [], [])),
        (f" beside {B}", GroupOrigin([], [B], [])),
        (f"prebound {A} beside {B} unmanaged {C}", GroupOrigin([A], [B], [C])),
    ],
)
def test_a_mode_records_how_the_group_was_found(mode, origin):
    assert origin.encode() == mode
    assert GroupOrigin.of(unit_on("8086:154c", mode)) == origin


@pytest.mark.parametrize(
    ("text", "name"),
    [
        ("8086:154c", OfferName("8086:154c")),
        ("8086:154c on net on top", OfferName("8086:154c", "net on top")),
    ],
)
def test_an_offers_name_records_the_ids_and_the_network(text, name):
    assert name.encode() == text
    assert OfferName.of(unit_on(text)) == name
