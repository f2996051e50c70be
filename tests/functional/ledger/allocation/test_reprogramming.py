"""Run-time reprogramming by a region's sole owner."""

import shutil

import pytest

from accel.ledger.allocation import releases
from accel.model.messages import Apply
from accel.sim import bitstreams
from tests.support.api import function, vgpu
from tests.support.hardware import OFS, PAC

VF = {PAC: "0000:05:00.1", OFS: "0000:07:00.1"}


def program(rig, binding, name, status=202):
    path = f"/v2/vans/{binding['vans'][0]['uuid']}/program"
    reply = rig.api.expect(status, "POST", path, {"function_name": name})
    rig.settle()
    return reply


@pytest.mark.parametrize("card", [PAC, OFS])
def test_the_sole_owner_reprograms_under_its_running_guest(rig, api, hardware, card):
    binding = rig.bind(function("gzip"), on=card)

    with hardware.held(VF[card]):
        assert program(rig, binding, "crypto").json["state"] == "Programming"
        program(rig, binding, "crypto", 200)
        rig.advance(60, step=30)

    van, fpga, crypto = rig.van(binding), hardware.fpga(card), bitstreams.function_id("crypto")
    assert (van["state"], van["info"]) == ("Ready", binding["vans"][0]["info"])
    assert van["bitstream"]["function_id"] == van["details"]["function_id"] == crypto
    assert (fpga.function, fpga.loads, fpga.vfs[0].resets) == (crypto, 2, 0)

    rig.stop_agent()
    with hardware.machine() as machine:
        machine.reboot()
    rig.start_agent()
    assert hardware.fpga(card).function == crypto


def test_a_van_is_lost_if_its_card_and_the_journal_go_while_it_is_programmed(rig, hardware):
    binding = rig.bind(function("gzip"), on=PAC)
    with rig.losing(Apply):
        program(rig, binding, "crypto")

    def restart_without_journal(*, present):
        rig.stop_agent()
        shutil.rmtree(rig.directory / "agents/one/journal")
        with hardware.machine() as machine:
            next(each for each in machine.fpgas if each.address == PAC).present = present
        rig.start_agent()
        rig.advance(60, step=30)
        return rig.van(binding)

    van = restart_without_journal(present=False)
    assert (van["state"], van["fault"]) == ("Lost", "its agent no longer reports it")

    assert restart_without_journal(present=True)["state"] == "Ready"
    assert hardware.fpga(PAC).function == bitstreams.function_id("crypto")


def test_a_release_that_overtakes_it_is_given_as_the_reason(rig, monkeypatch):
    binding = rig.bind(function("gzip"), on=OFS)

    def release_meanwhile(_wake):
        monkeypatch.undo()
        rig.ledger.write(releases.delete_binding, binding["uuid"])

    monkeypatch.setattr(rig, "to_conductor", release_meanwhile)
    assert "Releasing: another request released it" in program(rig, binding, "crypto", 409).fault


def test_it_is_refused_to_all_but_a_sole_owner(rig, api, hardware):
    first, second = (rig.bind(function("gzip"), on=OFS) for _ in range(2))

    assert "1 x function (in use)" in program(rig, first, "crypto", 409).fault
    rig.release(first)
    assert "only one that is bound" in program(rig, first, "crypto", 409).fault
    assert "1 contexts" in program(rig, second, "inference", 409).fault
    assert (
        "loads no bitstreams" in program(rig, rig.bind(vgpu("simgpu-small")), "crypto", 400).fault
    )
    stranger = api.with_headers({"X-Roles": "member", "X-Project-Id": "other"})
    path = f"/v2/vans/{second['vans'][0]['uuid']}/program"
    stranger.expect(404, "POST", path, {"function_name": "crypto"})
    assert hardware.fpga(OFS).loads == 1


def test_after_a_failure_the_unit_is_lost_until_its_guest_closes_it(rig, hardware):
    binding = rig.bind(function("gzip"), on=PAC)
    hardware.fail_next_load()

    with hardware.held(VF[PAC]):
        program(rig, binding, "crypto")
        assert "reconfig CRC error" in rig.van(binding)["fault"]
        rig.advance(4)
        assert (rig.van(binding)["state"], hardware.loads()) == ("Lost", 2)
    rig.advance(4)

    assert rig.van(binding)["state"] == "Ready"
    assert hardware.fpga().function == bitstreams.function_id("crypto")


def test_neither_an_old_order_nor_an_old_database_undoes_it(rig, hardware):
    binding = rig.bind(function("gzip"), on=OFS)
    backup = rig.dump()
    program(rig, binding, "crypto")

    for order in [message for message in rig.sent if isinstance(message, Apply)]:
        rig.to_agent("one", order)
    rig.restore(backup)
    rig.advance(10)

    assert hardware.fpga(OFS).loads == 2
    assert rig.van(binding)["bitstream"]["function_name"] == "crypto"


def test_a_lost_journal_does_not_pass_the_old_bitstream_for_the_new(rig, hardware):
    binding = rig.bind(function("gzip"), on=PAC)
    rig.stop_agent()
    program(rig, binding, "crypto")
    shutil.rmtree(rig.directory / "agents/one/journal")

    rig.start_agent()
    rig.advance(4)

    assert rig.van(binding)["state"] == "Ready"
    assert hardware.fpga().function == bitstreams.function_id("crypto")


def test_a_restored_database_can_ask_for_yet_another(rig, hardware):
    binding = rig.bind(function("gzip"), on=PAC)
    backup = rig.dump()
    program(rig, binding, "crypto")
    rig.restore(backup)

    program(rig, binding, "inference")

    assert rig.van(binding)["state"] == "Ready"
    assert hardware.fpga().function == bitstreams.function_id("inference")


def test_a_card_that_has_since_been_declared_preprogrammed_is_left_alone(rig, hardware):
    binding = rig.bind(function("gzip"), on=PAC)
    rig.stop_agent()
    program(rig, binding, "crypto")
    rig.config.write_text(f"{rig.config.read_text()}[intel_fpga]\npreprogrammed = {PAC}\n")

    rig.start_agent()
    rig.advance(4)

    assert "no longer loads bitstreams" in rig.van(binding)["fault"]
    assert hardware.loads() == 1


def test_a_refused_bitstream_harms_neither_the_owner_nor_the_card(rig, hardware):
    (rig.bitstreams / "clocked.gbs").write_bytes(bitstreams.build("clocked", megahertz=300))
    for _ in range(5):
        assert "fpgaconf" in rig.bind(function("clocked"), on=PAC, expect="BindFailed")["fault"]
    binding = rig.bind(function("gzip"), on=PAC)

    with hardware.held(VF[PAC]):
        program(rig, binding, "clocked")
        assert "fpgaconf" in rig.van(binding)["fault"]
        program(rig, binding, "gzip")
        assert rig.van(binding)["state"] == "Ready"
