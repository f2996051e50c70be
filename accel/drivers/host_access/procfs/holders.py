"""Finds the processes that hold device nodes, with a limit on the time that this may take."""

import errno
import os
import re
import stat
import threading
from collections.abc import Sequence
from concurrent.futures import Future

from accel.drivers.contract.host import Holder
from accel.drivers.host_access import tools
from accel.drivers.host_access.procfs.scan import HolderScan
from accel.drivers.host_access.procfs.syscalls import DeviceNumber, cached_stat

NODE = re.compile(r"(?=.{,255}$)/dev(/[^/.\0][^/\0]*)+")
MAX_NODES = 10_000
NVIDIA_MAJOR = 195
TIMEOUT = 30

_stalled_scans: dict[threading.Thread, HolderScan] = {}


def of_every_process(nodes: list[str], agent: int) -> list[Holder]:
    """Return the nodes' holders, or raise if a process cannot be examined. It needs root.

    `agent` is the pid to report as ours.
    """
    if not isinstance(nodes, list | tuple) or len(nodes) > MAX_NODES:
        raise tools.refusal(f"looking for anything but a list of up to {MAX_NODES} nodes")
    return _run_with_timeout(HolderScan(_device_numbers(nodes), agent, strict=True))


def of_visible_processes(nodes: Sequence[str]) -> list[Holder]:
    """Return the nodes' holders among the processes that this user may examine."""
    return _run_with_timeout(HolderScan(_device_numbers(nodes), os.getpid(), strict=False))


def _device_numbers(nodes: Sequence[str]) -> dict[DeviceNumber, str]:
    """Return the nodes by their device numbers. Refuse a path that is no device under /dev."""
    found = {}
    for node in nodes:
        if not (isinstance(node, str) and NODE.fullmatch(node)):
            raise tools.refusal(f"looking for the holders of {node!r:.300}")
        try:
            device = cached_stat(node).device
        except FileNotFoundError:
            # Programs make NVIDIA's nodes as they need them, so a container may have the only one.
            if not (card := re.fullmatch(r"/dev/nvidia([0-9]{1,3})", node)):
                continue
            device = DeviceNumber(stat.S_IFCHR, os.makedev(NVIDIA_MAJOR, int(card[1])))
        if device is None:
            raise tools.refusal(f"looking for the holders of {node}, which is not a device")
        found[device] = node
    return found


def _run_with_timeout(scan: HolderScan) -> list[Holder]:
    """Run a scan in a thread, and raise TimeoutError if it takes more than TIMEOUT seconds.

    A process that is stuck in the kernel with its memory locked stalls whoever reads its maps. Such
    a read cannot be cancelled, so no further scan starts until it has returned.
    """
    for thread, stuck in list(_stalled_scans.items()):
        if thread.is_alive():
            raise _timeout_error(stuck)
        _stalled_scans.pop(thread, None)
    result: Future[list[Holder]] = Future()

    def run() -> None:
        try:
            result.set_result(scan.run())
        except Exception as error:
            result.set_exception(error)

    thread = threading.Thread(target=run, name="holders", daemon=True)
    thread.start()
    thread.join(TIMEOUT)
    if not result.done():
        _stalled_scans[thread] = scan
        raise _timeout_error(scan)
    return result.result()


def _timeout_error(scan: HolderScan) -> TimeoutError:
    return TimeoutError(errno.ETIMEDOUT, f"/proc/{scan.pid} did not answer in {TIMEOUT} s")
