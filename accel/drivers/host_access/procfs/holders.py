"""The privileged helper's call for the holders of device nodes."""

import errno
import os
import re
import stat
import threading
from collections.abc import Sequence
from concurrent.futures import Future
from dataclasses import astuple
from typing import Any

from accel.drivers import privileged
from accel.drivers.contract.host import Holder
from accel.drivers.host_access.procfs.scan import HolderScan
from accel.drivers.host_access.procfs.syscalls import DeviceNumber, cached_stat

NODE = re.compile(r"(?=.{,255}$)/dev(/[^/.\0][^/\0]*)+")
MOST_NODES = 10_000
NVIDIA_MAJOR = 195
TIMEOUT = 30

_overdue: dict[threading.Thread, HolderScan] = {}


@privileged.context.entrypoint
def of_every_process(nodes: list[str], agent: int) -> list[tuple[Any, ...]]:
    """Each holder's fields. `agent` is the pid to report as ours."""
    if not isinstance(nodes, list | tuple) or len(nodes) > MOST_NODES:
        raise privileged.refusal(f"looking for anything but a list of up to {MOST_NODES} nodes")
    return [astuple(each) for each in _in_time(HolderScan(_numbers(nodes), agent, strict=True))]


def of_visible_processes(nodes: Sequence[str]) -> list[Holder]:
    """Without the helper, and so only among the processes that this user may examine."""
    return _in_time(HolderScan(_numbers(nodes), os.getpid(), strict=False))


def _numbers(nodes: Sequence[str]) -> dict[DeviceNumber, str]:
    found = {}
    for node in nodes:
        if not (isinstance(node, str) and NODE.fullmatch(node)):
            raise privileged.refusal(f"looking for the holders of {node!r:.300}")
        try:
            device = cached_stat(node).device
        except FileNotFoundError:
            # Programs make NVIDIA's nodes as they need them, so a container may have the only one.
            if not (card := re.fullmatch(r"/dev/nvidia([0-9]{1,3})", node)):
                continue
            device = DeviceNumber(stat.S_IFCHR, os.makedev(NVIDIA_MAJOR, int(card[1])))
        if device is None:
            raise privileged.refusal(f"looking for the holders of {node}, which is not a device")
        found[device] = node
    return found


def _in_time(scan: HolderScan) -> list[Holder]:
    """A process that is stuck in the kernel with its memory locked stalls whoever reads its maps.

    Such a read cannot be cancelled, so no further scan starts until it has returned.
    """
    for thread, stuck in list(_overdue.items()):
        if thread.is_alive():
            raise _stalled(stuck)
        _overdue.pop(thread, None)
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
        _overdue[thread] = scan
        raise _stalled(scan)
    return result.result()


def _stalled(scan: HolderScan) -> TimeoutError:
    return TimeoutError(errno.ETIMEDOUT, f"/proc/{scan.pid} did not answer in {TIMEOUT} s")
