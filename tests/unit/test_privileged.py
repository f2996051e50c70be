"""The privileged calls refuse whatever is not accel's business. Here they run unprivileged."""

import pytest

from accel.drivers import privileged
from accel.drivers.intel_fpga import abi
from accel.drivers.linux import LinuxHost


@pytest.fixture(autouse=True)
def in_this_process():
    privileged.context.set_client_mode(False)
    yield
    privileged.context.set_client_mode(True)


def test_only_accels_own_attributes_nodes_and_modules_are_allowed(tmp_path):
    file = tmp_path / "driver_override"
    file.write_text("untouched")
    for call, *arguments in (
        (privileged.write, str(file), "x"),
        (privileged.write, f"/sys/devices/../..{file}", "x"),
        (privileged.is_open, str(file)),
        (privileged.ioctl, str(file), abi.PORT_RESET, None),
        (privileged.reconfigure, str(file), 0, str(file), 0),
        (privileged.run, "modprobe", ["no-such-module"], 1),
        (privileged.run, "true", [], 1),
    ):
        with pytest.raises(PermissionError, match="does not allow"):
            call(*arguments)
    assert file.read_text() == "untouched"


def test_a_host_that_may_not_probe_does_not_ask_the_helper(tmp_path):
    node = str(tmp_path / "node")
    assert not LinuxHost(probing=False).is_open(node)
    with pytest.raises(PermissionError, match="does not allow"):
        LinuxHost().is_open(node)
