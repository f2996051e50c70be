"""Drives that were exchanged or reused where the agent or the ledger could not see it."""

import pytest

from accel.sim.cards.nvme import Drive
from tests.functional.agent import test_drives
from tests.functional.agent.test_drives import (
    ANY,
    DRIVE,
    A,
    add_host,
    change,
    drive_of,
    listing,
    reboot,
    refusal,
    take_out,
)
from tests.support.drives import clean_drive, clean_drives

start = test_drives.start


def test_pci_driver_gives_a_tenant_no_other_drive_of_the_same_model(start):
    rig = start(Drive(address=A, data={1: "dataset"}), config=listing("pci", keep_data="yes"))
    binding = rig.bind(ANY)
    own = take_out(rig, "one")

    reboot(rig, drives=[Drive(address=A, serial="OTHER", data={1: "payroll"})])

    assert (rig.van(binding)["state"], drive_of(rig).driver) == ("Lost", "nvme")
    reboot(rig, drives=[own])
    assert rig.van(binding)["state"] == "Ready"


@pytest.mark.parametrize("predecessor", ["withheld", "clean", "clean, and claimed"])
def test_a_drive_on_vfio_can_be_cleaned_while_its_predecessor_is_bound_elsewhere(
    start, predecessor
):
    rig = start(Drive(address=A))
    if predecessor != "withheld":
        clean_drives(rig)
    moved = take_out(rig, "one")
    reboot(rig, drives=[Drive(address=A, serial="NEW", driver="vfio-pci", data={1: "old"})])
    add_host(rig, moved)
    clean_drive(rig, A, "two")
    rig.bind(DRIVE, hostname="two")
    if predecessor == "clean, and claimed":
        rig.bind(DRIVE, hostname="one", expect="BindFailed")
    else:
        reboot(rig)
    assert "not known to be clean" in refusal(rig, hostname="one")

    device = clean_drive(rig, A)

    assert device["drives"] == [{"address": A, "serial": "NEW", "clean": True}]
    assert drive_of(rig).data == {1: ""}


def test_a_restored_database_does_not_repeat_an_erase_that_has_ended_since(start):
    rig = start(Drive(address=A))
    clean_drives(rig)
    binding = rig.bind(DRIVE)
    change(rig, data={1: "secret"}, broken=True)
    rig.release(binding)
    assert rig.van(binding)["state"] == "Quarantined"
    backup = rig.dump()
    change(rig, broken=False)
    rig.advance(60, step=10)
    rig.release(rig.bind(DRIVE))
    change(rig, data={1: "payroll"})

    rig.restore(backup)
    rig.advance(120, step=10)

    assert (rig.van(binding)["state"], drive_of(rig).data) == ("Released", {1: "payroll"})


@pytest.mark.parametrize("journal", ["lost", "damaged", "unaware of the release"])
def test_a_restored_database_still_has_a_drive_erased_that_was_not(start, journal):
    rig = start(Drive(address=A))
    clean_drives(rig)
    binding = rig.bind(DRIVE)
    change(rig, data={1: "secret"})
    rig.stop_agent()
    rig.release(binding)
    backup = rig.dump()
    file = rig.directory / f"agents/one/journal/{A}.json"
    if journal == "lost":
        file.unlink()
    elif journal == "damaged":
        file.write_text("{")

    rig.restore(backup)
    rig.start_agent()
    rig.advance(120, step=10)

    assert (rig.van(binding)["state"], drive_of(rig).data) == ("Released", {1: ""})
