"""Alveo cards through the API, judged by the simulated hardware."""

import hashlib
from dataclasses import replace

import pytest

from accel.bitstreams.directory import Directory
from accel.sim.cards.alveo import NULL, Alveo
from accel.sim.machine import Machine
from accel.sim.xclbins import build, function_id
from tests.support.api import function

NEW, USER, OLD = "0000:3b:00.0", "0000:3b:00.1", "0000:5e:00.0"
OLD_SHELL = {"interfaces": (), "timestamp": 1561465320}
FILES = {
    "vadd": build("vadd"),
    "legacy": build("legacy", **OLD_SHELL),
    "stranger": build("stranger", interfaces=["1" * 32]),
}


@pytest.fixture
def rig(open_rig):
    with open_rig("[agent]\nenabled_drivers = xilinx_fpga_driver\n", hosts=()) as rig:
        rig.start_agent(
            "one", Machine(alveos=[Alveo(address=NEW), Alveo(address=OLD, **OLD_SHELL)])
        )
        for name, data in FILES.items():
            (rig.bitstreams / f"{name}.xclbin").write_bytes(data)
        yield rig


def cards(hardware):
    with hardware.machine() as machine:
        return machine.alveos


def test_each_xclbin_finds_its_shell_and_only_the_user_function_is_given(rig, api, hardware):
    before = cards(hardware)
    refusal = api.try_bind(function("stranger"))
    assert (refusal.status, cards(hardware)) == (409, before)
    assert "built for interface 11111111-" in refusal.fault

    rig.bind(function("legacy"))
    binding = rig.bind(function("vadd"))

    new, old = cards(hardware)
    assert (new.xclbin, old.xclbin) == (function_id("vadd"), function_id("legacy"))
    assert (new.driver, new.user.driver) == ("xclmgmt", "vfio-pci")
    assert rig.van(binding)["info"]["function"] == "1"


def test_a_card_is_reset_once_its_guest_closes_it(rig, hardware):
    binding = rig.bind(function("vadd"))
    before = cards(hardware)[0]
    with hardware.held(USER):
        rig.release(binding)
        assert (rig.van(binding)["state"], cards(hardware)[0]) == ("Withheld", before)

    rig.advance(60, step=10)

    card = cards(hardware)[0]
    assert (rig.van(binding)["state"], card.xclbin, card.user.driver) == ("Released", NULL, "xocl")


def test_a_reset_that_only_claims_success_quarantines_the_card(rig, api, hardware):
    binding = rig.bind(function("vadd"))
    with hardware.fault("xbmgmt", "ignore"):
        rig.release(binding)
        assert rig.van(binding)["state"] == "Quarantined"
        assert api.try_bind(function("vadd")).status == 409

    rig.advance(60, step=10)

    rig.bind(function("vadd"))


def test_a_failed_load_fails_the_bind_and_leaves_the_card_usable(rig, hardware):
    with hardware.machine() as machine:
        machine.alveos[0].fail_next = "Input/output error"
    assert "Input/output error" in rig.bind(function("vadd"), expect="BindFailed")["fault"]
    rig.bind(function("vadd"))


def test_a_reboot_is_made_good(rig, api, hardware):
    rig.bind(function("vadd"))
    vans = api.all("vans")
    rig.stop_agent()
    with hardware.machine() as machine:
        machine.reboot()

    rig.start_agent()

    card = cards(hardware)[0]
    assert (card.logic, card.user.driver) == (hashlib.sha256(FILES["vadd"]).hexdigest(), "vfio-pci")
    assert [(van["uuid"], van["state"]) for van in api.all("vans")] == [(vans[0]["uuid"], "Ready")]


def test_a_private_xclbin_is_blanked_or_else_not_handed_on(rig, api, hardware, monkeypatch):
    find, blank = Directory.find, build("blank")
    monkeypatch.setattr(
        Directory, "find", lambda *given: tuple(replace(i, public=False) for i in find(*given))
    )
    rig.release(rig.bind(function("vadd")))
    card = api.deployable(NEW)["uuid"]
    assert "private bitstream" in api.try_bind({"resources:FPGA": "1"}, deployable_uuid=card).fault

    rig.stop_agent()
    (rig.directory / "blank.xclbin").write_bytes(blank)
    with rig.config.open("a") as config:
        config.write(f"blank_bitstreams = {rig.directory}/blank.xclbin\n")
    rig.start_agent()
    rig.release(rig.bind(function("vadd")))

    assert cards(hardware)[0].logic == hashlib.sha256(blank).hexdigest()
    rig.bind({"resources:FPGA": "1"}, on=NEW)
