"""Reads the Xid error reports of NVIDIA's driver from the kernel's log.

NVML's events would need a session that is always open. That would keep every card from being
unbound or reset, and would miss what happened while the agent was down.
"""

import os
import re
from collections.abc import Iterator
from contextlib import suppress

from accel.drivers import privileged
from accel.drivers.host_access import tools

KMSG = "/dev/kmsg"
LONGEST_RECORD = 8192
# A record is "PRIORITY,SEQUENCE,...;TEXT". Only the kernel itself can use priorities below 8.
XID = re.compile(r"[0-7],([0-9]+),[^;]*;NVRM: Xid \((?:PCI:)?([0-9a-f:]+)[^)]*\): ([0-9]+)")
RESET = re.compile(r"[0-9]+,([0-9]+),[^;]*;accel: GPU (\S+) has been reset$", re.MULTILINE)


def read(address: str) -> list[tuple[int, int | None]]:
    """Return (sequence number, Xid) for each of the card's log entries. A reset has no Xid."""
    slot = address.rpartition(".")[0]
    entries: list[tuple[int, int | None]] = []
    for record in _read_records():
        if (found := XID.match(record)) and found[2] == slot:
            entries.append((int(found[1]), int(found[3])))
        elif (found := RESET.match(record)) and found[2] == address:
            entries.append((int(found[1]), None))
    return entries


@privileged.context.entrypoint
def read_as_root(address: str) -> list[tuple[int, int | None]]:
    """Run `read` in the privileged helper, which reveals nothing else of the log."""
    return read(address)


@privileged.context.entrypoint
def record_reset(address: str) -> None:
    """Write to the kernel's log that the card has been reset.

    There the record is in order with the Xids, and like them it is gone after a reboot.
    """
    tools.require_gpu_address(address)
    with open(os.open(KMSG, os.O_WRONLY), "w") as log:
        log.write(f"accel: GPU {address} has been reset\n")


def _read_records() -> Iterator[str]:
    """Yield the records that are in the kernel's log now, without waiting for more."""
    with open(os.open(KMSG, os.O_RDONLY | os.O_NONBLOCK), "rb", buffering=0) as log:
        while True:
            # EPIPE means that unread records were overwritten. The next read goes on after them.
            with suppress(BrokenPipeError):
                if not (records := log.read(LONGEST_RECORD)):
                    return
                yield from records.decode("ascii", "replace").splitlines()
