"""The privileged calls refuse whatever is not accel's business. Here they run unprivileged."""

import errno
import os
import re
import socket
import sys
from contextlib import closing

import pytest
from oslo_privsep import comm

from accel.cmd import privsep
from accel.drivers import InUse, privileged
from accel.drivers.host_access import dfl_abi
from accel.drivers.linux import LinuxHost
from tests.support.hardware import GPU
from tests.support.processes import ROOT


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
        (privileged.ioctl, str(file), dfl_abi.PORT_RESET, None),
        (privileged.reconfigure, str(file), 0, str(file), 0),
        (privileged.run, "modprobe", ["no-such-module"], 1),
        (privileged.run, "true", [], 1),
    ):
        with pytest.raises(PermissionError, match="does not allow"):
            call(*arguments)
    assert file.read_text() == "untouched"


def test_of_the_kubelets_state_only_the_cpus_are_told(tmp_path):
    state = tmp_path / "cpu_manager_state"
    state.symlink_to(ROOT / "README.md")
    with pytest.raises(PermissionError, match="does not allow"):
        privileged.kubelet_cpus(str(tmp_path))

    state.unlink()
    state.write_text('{"policyName": "static", "defaultCpuSet": "secret"}')
    with pytest.raises(OSError, match=r"not the state|not a file of root's") as error:
        privileged.kubelet_cpus(str(tmp_path))
    assert "secret" not in str(error.value)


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
    monkeypatch.setattr("accel.drivers.host_access.tools.find", lambda name: "/bin/echo")

    assert privileged.run("nvme", arguments, 10)[1].split() == arguments
    for disk in held:
        held[disk] = True
        with pytest.raises(PermissionError, match=f"{disk} is in use"):
            privileged.run("nvme", arguments, 10)
        with pytest.raises(PermissionError, match=f"reading {disk}: it is in use"):
            privileged.run("nvme", ["read", disk, "--data-size=512"], 10)
        held[disk] = False


@pytest.fixture
def card(tmp_path, monkeypatch):
    """A function's directory, in a sysfs of plain files."""
    monkeypatch.setattr(privileged, "SYSFS", tmp_path)
    card, driver = tmp_path / "devices/pci0000:00" / GPU, tmp_path / "bus/pci/drivers/e1000e"
    for directory in (card / "mdev_supported_types/small", driver, tmp_path / "bus/pci/devices"):
        directory.mkdir(parents=True)
    for name in ("driver_override", "reset", "sriov_numvfs", "remove"):
        (card / name).touch()
    (card / "mdev_supported_types/small/create").touch()
    (card / "driver").symlink_to(driver)
    (driver / "unbind").touch()
    (tmp_path / "bus/pci/devices" / GPU).symlink_to(card)
    return card


@pytest.mark.parametrize(
    ("name", "refused", "allowed"),
    [
        ("driver_override", "e1000e", "mlx5_vfio_pci"),
        ("driver_override", "vfio-pci\nx", "\n"),
        ("sriov_numvfs", "0", "4"),
        ("reset", "", "1"),
        ("driver/unbind", "all", GPU),
        ("mdev_supported_types/small/create", "name", "83b8f4f2-509f-482f-8c1e-e6bfe0fa1001"),
    ],
)
def test_an_attribute_takes_only_the_values_that_drivers_need(card, name, refused, allowed):
    with pytest.raises(PermissionError, match="does not allow"):
        privileged.write(str(card / name), refused)
    with pytest.raises(PermissionError, match="does not allow"):
        privileged.write(str(card / "remove"), allowed)
    assert (card / name).read_text() == ""

    privileged.write(str(card / name), allowed)
    assert (card / name).read_text() == allowed


@pytest.mark.parametrize(("name", "value"), [("reset", "1"), ("driver/unbind", GPU)])
@pytest.mark.parametrize(
    ("file", "text", "reason"),
    [
        ("class", "0x060400", "is a bridge"),
        ("boot_vga", "1", "boot display"),
        ("net/eth0/flags", "0x1003", "eth0 is up"),
        ("mdev_supported_types/small/devices/one", "", "has mediated devices"),
    ],
)
def test_a_function_that_the_host_needs_is_not_reset_or_unbound(
    card, tmp_path, name, value, file, text, reason
):
    (card / file).parent.mkdir(parents=True, exist_ok=True)
    (card / file).write_text(text)
    (tmp_path / "class/net").mkdir(parents=True)
    (tmp_path / "class/net/eth0").symlink_to(card / "net/eth0")

    with pytest.raises(InUse, match=reason):
        privileged.write(str(card / name), value)
    assert (card / name).read_text() == ""


def test_a_tool_gets_a_copy_of_a_plain_file_of_the_agents_user(tmp_path, monkeypatch):
    image, link, pipe = (tmp_path / (digit * 64) for digit in "123")
    image.write_text("bitstream")
    link.symlink_to(image)
    os.mkfifo(pipe)
    tool = tmp_path / "fpgaconf"
    tool.write_text('#!/bin/sh\necho "$2"; cat "$2"')
    tool.chmod(0o755)
    monkeypatch.setattr("accel.drivers.host_access.tools.find", lambda name: str(tool))
    monkeypatch.delenv("SUDO_UID", raising=False)

    copy, content = privileged.run("fpgaconf", [GPU, str(image)], 60)[1].splitlines()

    assert content == "bitstream"
    assert not os.path.exists(copy)
    for file, user in ((link, os.getuid()), (pipe, os.getuid()), (image, os.getuid() + 1)):
        monkeypatch.setenv("SUDO_UID", str(user))
        with pytest.raises(PermissionError, match="not a file of the agent's user"):
            privileged.run("fpgaconf", [GPU, str(file)], 60)


@pytest.mark.parametrize(
    "arguments",
    [
        ["--config-file", "mine.conf", *privsep.USAGE],
        ["--privsep_context", "mine.context", "--privsep_sock_path"],
        [],
    ],
)
def test_the_helper_takes_no_configuration_and_no_other_context(monkeypatch, tmp_path, arguments):
    monkeypatch.setattr(sys, "argv", ["accel-privsep", *arguments, str(tmp_path / "socket")])
    with pytest.raises(SystemExit, match="takes no arguments of yours"):
        privsep.main()


def test_the_helper_connects_only_to_a_socket_of_its_caller(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)  # A socket's path must be short.
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind("socket")
        listener.listen()
        os.symlink("socket", "link")
        privsep.connect("socket", os.getuid()).close()
        for path, user in (("socket", os.getuid() + 1), ("link", os.getuid())):
            with pytest.raises(PermissionError, match="not a socket of user"):
                privsep.connect(path, user)


def test_a_call_that_is_not_accels_never_reaches_the_daemon():
    ours, theirs = socket.socketpair()
    with closing(ours), closing(theirs):
        known = ("2", (comm.Message.CALL, "accel.drivers.nvidia.nvml.destroy", (), {}))
        comm.Serializer(theirs).send(("1", (comm.Message.CALL, "mine.function", (), {})))
        comm.Serializer(theirs).send(known)

        assert next(privsep.Channel(ours)) == known
        number, (kind, _, (code, reason)) = next(comm.Deserializer(theirs))
        assert (number, kind, code) == ("1", comm.Message.ERR, errno.EPERM)
        assert "does not allow calling mine.function" in reason


def test_every_kernel_driver_that_a_driver_binds_is_allowed():
    """The simulated host does not go through the helper."""
    sources = "".join(each.read_text() for each in (ROOT / "accel/drivers").rglob("*.py"))
    constants = set(re.findall(r"\.bind\((?:pci\.)?([A-Z_]+)\)", sources))
    names = {name for c in constants for name in re.findall(rf'(?m)^{c} = "(.+)"', sources)}
    assert names >= {"vfio-pci", "nvme", "dfl-pci", "xocl", "xclmgmt"}
    assert [name for name in names if not re.fullmatch(privileged.DRIVERS, name)] == []


def test_fmpm_only_lists_activates_and_deactivates_on_this_host(monkeypatch):
    monkeypatch.setattr("accel.drivers.host_access.tools.find", lambda name: "/bin/echo")
    for allowed in ("-l", "-a 3", "-d 14"):
        assert privileged.run("fmpm", allowed.split(), 10)[1].strip() == allowed
    for refused in ("-a", "-d all", "-l --hostname localhost", "--set-activated-list 1"):
        with pytest.raises(PermissionError, match="does not allow"):
            privileged.run("fmpm", refused.split(), 10)
