"""The privileged calls refuse whatever is not accel's business. Here they run unprivileged."""

import errno
import os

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


@pytest.mark.parametrize(
    "command",
    ["sanitize {} --sanact=2", "format {} --namespace-id=1 --ses=1 --force --timeout=1"],
)
def test_a_drive_is_erased_only_if_every_namespace_opens_exclusively(
    tmp_path, monkeypatch, command
):
    for name in ("nvme90n1", "nvme97c90n2", "ng90n1", "serial"):
        (tmp_path / "nvme90" / name).mkdir(parents=True)
    arguments, real_open = command.format("/dev/nvme90").split(), os.open
    held = {"/dev/nvme90n1": False, "/dev/nvme97n2": False}

    def opening(path, flags, *rest, **named):
        if held.get(path) and flags & os.O_EXCL:
            raise OSError(errno.EBUSY, "Device or resource busy")
        return real_open(tmp_path if path in held else path, flags, *rest, **named)

    monkeypatch.setattr(os, "open", opening)
    monkeypatch.setattr(privileged, "NVME_CLASS", tmp_path)
    monkeypatch.setattr("accel.drivers.tools.find", lambda name: "/bin/echo")

    assert privileged.run("nvme", arguments, 10)[1].split() == arguments
    for disk in held:
        held[disk] = True
        with pytest.raises(PermissionError, match=f"{disk} is in use"):
            privileged.run("nvme", arguments, 10)
        held[disk] = False
