"""The scan of /proc, on the test's own processes. tests/kernel has other users and containers."""

import os
import subprocess
import sys
import threading
from contextlib import contextmanager

import pytest

from accel.drivers import privileged
from accel.drivers.host_access.procfs import holders, scan
from accel.drivers.linux import LinuxHost

NODE = "/dev/zero"
CLONE_FILES = 0x400
PREAMBLE = f"""
import ctypes, os, sys, threading
libc = ctypes.CDLL(None)
libc.prctl(15, b"two) words", 0, 0, 0)
def hold(flags=os.O_RDONLY): return os.open("{NODE}", flags)
def wait(): print(flush=True); sys.stdin.read()
def apart(): libc.unshare({CLONE_FILES}); hold(); wait()
"""


@contextmanager
def process(code):
    command = [sys.executable, "-S", "-c", PREAMBLE + code]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as child:
        assert child.stdout.readline()
        yield child.pid


@pytest.fixture
def helper(monkeypatch):
    monkeypatch.setattr(privileged.context, "client_mode", False)
    return LinuxHost()


@pytest.mark.parametrize(
    ("code", "holds"),
    [
        ("hold(); wait()", True),
        ("fd = hold(); libc.mmap(0, 4096, 1, 2, fd, 0); os.close(fd); wait()", True),
        ("threading.Thread(target=apart).start()", True),
        ("hold(os.O_PATH); wait()", False),
        ("os.close(hold()); wait()", False),
    ],
    ids=["descriptor", "mapping", "thread's own table", "O_PATH", "closed"],
)
def test_a_process_is_found_however_it_holds_the_node(code, holds):
    if "mmap" in code and not os.access(next(os.scandir("/proc/self/map_files")), os.R_OK):
        pytest.skip("following a mapping needs CAP_SYS_ADMIN")
    with process(code) as pid:
        found = [each for each in LinuxHost(probing=False).holders([NODE]) if each.pid == pid]
    assert [(h.command, h.node, h.opened) for h in found] == [("two) words", NODE, True)] * holds


def test_a_copy_of_sysfs_has_no_holders_and_none_of_this_machines_proc(tmp_path):
    host = LinuxHost(tmp_path)
    with process("hold(); wait()"):
        assert host.holders([NODE]) == []
    with pytest.raises(FileNotFoundError, match=str(tmp_path)):
        host.read("/proc/driver/rtc")


@pytest.mark.parametrize(
    "nodes", [["/etc/passwd"], ["/dev/../etc/passwd"], ["/dev/shm"], [7], [NODE] * 10_001]
)
def test_the_helper_looks_only_for_devices(helper, nodes):
    with pytest.raises(PermissionError, match="does not allow"):
        helper.holders(nodes)


def test_a_scan_that_stalls_is_reported_and_not_started_again_until_it_ends(monkeypatch):
    host, resume, scans = LinuxHost(probing=False), threading.Event(), []

    def stalling(self):
        scans.append(threading.current_thread())
        resume.wait()
        return []

    with monkeypatch.context() as patch:
        patch.setattr(holders, "TIMEOUT", 0)
        patch.setattr(scan.HolderScan, "run", stalling)
        for _ in range(2):
            with pytest.raises(TimeoutError, match="did not answer"):
                host.holders([NODE])
        resume.set()
        for thread in threading.enumerate():
            if thread.name == "holders":
                thread.join()
    assert len(scans) == 1
    with open(NODE, "rb"):
        assert [each.ours for each in host.holders([NODE]) if each.pid == os.getpid()] == [True]
