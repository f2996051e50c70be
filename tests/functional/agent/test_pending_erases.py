"""A host that is still to erase a released drive spares it if it has another owner by then."""

import pytest

from accel.model.messages import Apply, Report
from accel.sim.cards.nvme import Drive
from tests.functional.agent import test_drives
from tests.functional.agent.test_drives import (
    DRIVE,
    A,
    B,
    add_host,
    change,
    drive_of,
    reboot,
    refusal,
    take_out,
    try_clean,
)
from tests.support.drives import clean_drive, clean_drives, device_at

start = test_drives.start


def used(start):
    rig = start(Drive(address=A))
    clean_drives(rig)
    binding = rig.bind(DRIVE)
    change(rig, data={1: "first"})
    return rig, binding


def quarantined_as_missing(rig, binding):
    add_host(rig, take_out(rig, "one"))
    rig.release(binding)
    rig.advance(60, step=30)
    assert rig.van(binding)["state"] == "Quarantined"


def forget_host(rig):
    rig.advance(180, step=60)
    rig.api.expect(204, "DELETE", "/v2/hosts/one")
    clean_drive(rig, A, "two")


def host_forgotten_before_it_heard_of_the_release(rig, binding):
    rig.stop_agent()
    add_host(rig, take_out(rig, "one"))
    rig.release(binding)
    forget_host(rig)


def host_forgotten(rig, binding):
    quarantined_as_missing(rig, binding)
    rig.stop_agent()
    forget_host(rig)


def device_forgotten(rig, binding):
    quarantined_as_missing(rig, binding)
    rig.api.expect(204, "DELETE", f"/v2/devices/{device_at(rig, A)['uuid']}")
    clean_drive(rig, A, "two")


def host_died_before_it_heard_of_the_cleaning(rig, binding):
    quarantined_as_missing(rig, binding)
    rig.stop_agent()
    clean_drive(rig, A, "two")


def put_back(rig, address=A, driver="nvme"):
    """Into the running host, if it is running."""
    drive = take_out(rig, "two")
    drive.address, drive.driver = address, driver
    if "one" in rig.agents:
        with rig.hardware["one"].machine() as machine:
            machine.drives = [drive]
    else:
        reboot(rig, drives=[drive])
    rig.advance(240, step=30)


@pytest.mark.parametrize(("address", "driver"), [(A, "nvme"), (A, "vfio-pci"), (B, "nvme")])
@pytest.mark.parametrize(
    "event",
    [
        host_forgotten_before_it_heard_of_the_release,
        host_forgotten,
        device_forgotten,
        host_died_before_it_heard_of_the_cleaning,
    ],
)
def test_a_drive_that_comes_back_with_another_owners_data_is_withheld(
    start, event, address, driver
):
    """Known fault: a forgotten host comes back with a released drive that has since been bound on
    another host. The drive is withheld, and not erased.
    """
    rig, first = used(start)
    event(rig, first)
    second = rig.bind(DRIVE, hostname="two")
    change(rig, "two", data={1: "second"})

    put_back(rig, address, driver)

    assert drive_of(rig).data == {1: "second"}
    assert f"accel device clean one {address}" in refusal(rig, hostname="one")
    refused = try_clean(rig, address)
    rig.settle()
    why = refused.fault if refused.status == 409 else device_at(rig, address)["cleaning_fault"]
    assert rig.van(second)["uuid"] in why

    rig.release(second)
    clean_drive(rig, address)
    rig.bind(DRIVE, hostname="one")
    assert drive_of(rig).data == {1: ""}


@pytest.mark.parametrize("lost", [Apply, Report])
def test_a_drive_that_was_away_is_erased_once_the_conductor_has_answered(start, lost):
    rig, binding = used(start)
    quarantined_as_missing(rig, binding)

    with rig.losing(lost):
        put_back(rig)
    assert (rig.van(binding)["state"], drive_of(rig).data) == ("Quarantined", {1: "first"})
    assert ("the conductor" in rig.van(binding)["fault"]) == (lost is Apply)
    rig.advance(60, step=10)

    assert (rig.van(binding)["state"], drive_of(rig).data) == ("Released", {1: ""})
    rig.bind(DRIVE, hostname="one")


def test_an_answer_from_before_the_drive_left_again_erases_nothing(start):
    rig, first = used(start)
    change(rig, broken=True)
    reboot(rig)
    rig.release(first)
    answers = [each for each in rig.sent if isinstance(each, Apply) and each.released]
    change(rig, broken=False)
    add_host(rig, take_out(rig, "one"))
    rig.advance(60, step=30)
    rig.api.expect(204, "DELETE", f"/v2/devices/{device_at(rig, A)['uuid']}")
    clean_drive(rig, A, "two")
    rig.bind(DRIVE, hostname="two")
    change(rig, "two", data={1: "second"})

    with rig.losing(Report):
        put_back(rig)
        for order in answers:
            rig.to_agent("one", order)
        rig.advance(60, step=30)

    assert drive_of(rig).data == {1: "second"}


def test_mark_clean_does_not_cover_a_later_owners_data(start):
    rig, first = used(start)
    host_died_before_it_heard_of_the_cleaning(rig, first)
    rig.bind(DRIVE, hostname="two")
    drive = take_out(rig, "two")
    drive.data, drive.override = {1: "second"}, "vfio-pci"

    with rig.hardware["one"].fault("*/driver_override", "fail"):
        reboot(rig, drives=[drive])
        rig.advance(60, step=10)

    assert "an admin marked it clean" in rig.van(first)["fault"]
    assert "not known to be clean" in refusal(rig, hostname="one")
    assert drive_of(rig).data == {1: "second"}


def test_a_claim_waits_for_an_erase_that_waits_for_the_conductor(start):
    rig, binding = used(start)
    reboot(rig)
    rig.api.release(binding)

    rig.bind(DRIVE)

    assert drive_of(rig).data == {1: ""}


def test_a_drive_that_never_left_is_erased_by_the_first_order(start):
    rig, binding = used(start)

    with rig.losing(Report):
        rig.release(binding)

    assert drive_of(rig).data == {1: ""}
