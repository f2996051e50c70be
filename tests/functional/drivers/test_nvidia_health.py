"""A faulty NVIDIA card is withheld until it is reset."""

import pytest
from click.testing import CliRunner

from accel.cli.main import main
from accel.drivers import linux
from accel.sim.cards.nvidia import NvidiaGpu
from tests.support.nvidia import CARD, CONTAINER, WHOLE, card_of, change, mig, running


@pytest.fixture
def rig(tmp_path, monkeypatch):
    with running(tmp_path, NvidiaGpu(address=CARD, model="h100", persistent=True)) as rig:
        monkeypatch.setattr(linux, "LinuxHost", lambda: rig.hardware["one"].host)
        yield rig


def reset_gpu(address="41:00.0"):
    return CliRunner().invoke(main, ["reset-gpu", address])


def refusal(rig, group=WHOLE):
    rig.advance(60, step=60)
    reply = rig.api.try_bind(group)
    assert reply.status == 409
    return str(reply.body)


@pytest.mark.parametrize(
    ("fault", "says"),
    [
        ({"xids": [31, 79, 45]}, "Xid 79"),
        ({"ecc_errors": 2}, "uncorrectable ECC errors (2)"),
        ({"needs_reset": True}, "asks for a reset"),
    ],
)
def test_a_fault_withholds_every_form_with_the_reason_until_a_reset(rig, fault, says):
    """Known fault: a GPU reports a critical Xid or an uncorrectable ECC error. It takes no binds
    until it is reset.
    """
    change(rig, **fault)
    for group in (WHOLE, CONTAINER, mig("1G_10GB")):
        assert f"{says}; run `accel reset-gpu {CARD}`" in refusal(rig, group)

    assert reset_gpu().exit_code == 0
    assert (card_of(rig).resets, card_of(rig).persistent) == (1, True)
    rig.advance(60, step=60)
    rig.bind(WHOLE)


def test_an_applications_own_xids_withhold_nothing(rig):
    change(rig, xids=[13, 31, 43, 45, 68, 109])
    rig.advance(60, step=60)
    rig.bind(CONTAINER)


def test_a_fault_since_the_last_report_stops_the_bind(rig):
    change(rig, xids=[48])
    rig.bind(WHOLE, expect="BindFailed")
    assert card_of(rig).driver == "nvidia"


def test_an_xid_outlasts_the_log_and_the_agent_but_not_a_reboot(rig):
    change(rig, xids=[79])
    refusal(rig)
    change(rig, xids_overwritten=1)
    rig.stop_agent()
    rig.start_agent()
    assert "Xid 79" in refusal(rig)

    rig.stop_agent()
    with rig.hardware["one"].machine() as machine:
        machine.reboot()
    rig.start_agent()
    rig.bind(WHOLE)


def test_an_xid_after_a_reset_counts_again(rig):
    change(rig, xids=[79, None, 154, 119])
    assert "Xid 119" in refusal(rig)


def test_the_owner_keeps_a_faulty_card_and_it_is_not_reset_under_them(rig):
    binding = rig.bind(mig("3G_40GB"))
    change(rig, xids=[94])
    assert "Xid 94" in refusal(rig, mig("3G_40GB"))

    refused = reset_gpu()
    assert (refused.exit_code, card_of(rig).resets) == (1, 0)
    assert "while it has a MIG instance" in refused.output
    assert rig.van(binding)["state"] == "Ready"


@pytest.mark.parametrize(
    ("address", "status", "says"),
    [("42:00.0", 7, "no NVIDIA GPU at 0000:42:00.0"), ("first", 2, "not a PCI address")],
)
def test_a_wrong_address_is_named(rig, address, status, says):
    refused = reset_gpu(address)
    assert (refused.exit_code, says in refused.output) == (status, True)


def test_a_faulty_card_that_was_moved_to_vfio_must_come_back_for_its_reset(rig):
    change(rig, xids=[79])
    refusal(rig)
    change(rig, driver="vfio-pci")
    assert "Xid 79; bind it to the nvidia driver and run `accel reset-gpu" in refusal(rig)
