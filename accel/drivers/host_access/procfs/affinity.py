"""Finds the processes that are pinned to certain CPUs. It needs no privileges."""

import os
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

from accel.drivers.contract.host import Holder
from accel.model.devices import cpuset

PF_KTHREAD = 0x00200000


def find_pinned(cpus: Collection[int], within: Collection[int]) -> list[Holder]:
    """Return the processes with a thread that may run on `cpus`, and only within `within`.

    A thread that may run on every online CPU is not pinned.
    """
    found = []
    online = cpuset.parse(Path("/sys/devices/system/cpu/online").read_text().strip())
    for task in Path("/proc").glob("[0-9]*/task/*"):
        with suppress(ProcessLookupError, FileNotFoundError):  # It has just ended.
            allowed = os.sched_getaffinity(int(task.name))
            if allowed.isdisjoint(cpus) or not allowed.issubset(within) or allowed >= online:
                continue
            # The command's name is in parentheses, and may itself contain parentheses.
            head, _, tail = (task / "stat").read_text("utf-8", "replace").rpartition(")")
            state, *fields = tail.split()
            # The kernel keeps threads of its own on every CPU.
            if state not in "ZX" and not int(fields[5]) & PF_KTHREAD:
                found.append(Holder(int(task.parts[2]), head.partition("(")[2], node=""))
    return found
