import pytest

from accel.drivers.host_access.pci import normalize_address


@pytest.mark.parametrize(
    "typed",
    [
        "0000:3b:00.1",
        "3B:00.1",
        " 3b:0.1 ",
        "0x0000:0x3B:0x00.0x1",
        "00000000:3B:00.1",
        "pci_0000_3b_00_1",
    ],
)
def test_an_address_is_taken_as_people_type_it(typed):
    assert normalize_address(typed) == "0000:3b:00.1"


@pytest.mark.parametrize("typed", ["", "3b", "3b:00", "3b:20.0", "3b:00.8", "100:00.0", "3g:00.0"])
def test_what_is_no_address_is_named(typed):
    with pytest.raises(ValueError, match="not a PCI address"):
        normalize_address(typed)
