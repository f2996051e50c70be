"""Clears a card of the host's clients, for an unbind or a reset that would wait or fail on them."""

import time
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from itertools import count

from oslo_log import log

from accel.drivers.contract.driver import DriverError, InUse
from accel.drivers.contract.host import Holder, describe_holders
from accel.drivers.contract.nvml import GpuStatus
from accel.drivers.nvidia.card import DRIVER, NvidiaCard

LOG = log.getLogger(__name__)
COMMAND_LENGTH = 15
"""The kernel cuts a process's name to this."""
PAUSE = 0.25
# NVML keeps every card that a process has used open until its last session ends, so accel's
# calls for other cards hold this one for a while. Others' clients are given only a moment.
ATTEMPTS_FOR_OTHERS, ATTEMPTS_FOR_OURS = 5, 120
LOCK_ATTEMPTS = 5


def lasting_holders(card: NvidiaCard, status: GpuStatus | None) -> list[Holder]:
    """The holders that `closed` cannot remove."""
    return without_programs(
        card.holders(), ["nvidia-persistenced"] if has_persistence(status) else []
    )


def without_programs(holders: Iterable[Holder], programs: Collection[str]) -> list[Holder]:
    """Leave out accel itself, and these programs of the host."""
    names = {name[:COMMAND_LENGTH] for name in programs}
    # A tenant can give its processes any name, but cannot take them out of its container.
    return [h for h in holders if not h.ours and (h.confined or h.command not in names)]


def has_persistence(status: GpuStatus | None) -> bool:
    """The vGPU host driver always shows the mode, and does not let it be changed."""
    return bool(status and status.persistent and not status.types)


@contextmanager
def all_closed(card: NvidiaCard) -> Iterator[None]:
    """Turn persistence off and wait until nobody has the card open, or raise InUse.

    Persistence is turned on again afterwards, if the card is still on NVIDIA's driver.
    """
    status = card.status()
    _wait(card, status)  # Nothing is changed for a card that is held anyway.
    try:
        if has_persistence(status):
            card.nvidia_smi("-pm", "0")  # NVML cannot reach the daemon.
        _wait(card, None)
        yield
    finally:
        if has_persistence(status):
            restore_persistence(card)


def restore_persistence(card: NvidiaCard) -> None:
    """A failure is only logged: without the mode a card works, but programs start slower."""
    try:
        if card.pf.driver() == DRIVER and not card.nvml().status().persistent:
            try:
                card.nvidia_smi("-pm", "1")
            except DriverError:
                # The daemon has no hot plug, so it refuses a card that has been off the driver.
                card.nvml().enable_persistence()
    except OSError as error:
        LOG.warning("Persistence mode stays off on %s: %s", card.address, error)


@contextmanager
def unbind_lock(card: NvidiaCard) -> Iterator[None]:
    """Keep new clients out until the card has left NVIDIA's driver. Do not ask NVML within it."""
    nvml = card.nvml() if card.pf.driver() == DRIVER else None
    _wait(card, None)  # Every call to NVML has opened the card again.
    try:
        for attempt in range(1, LOCK_ATTEMPTS + 1):
            if nvml is None or nvml.lock_for_unbind():
                break
            if attempt == LOCK_ATTEMPTS:
                raise InUse(f"NVIDIA's driver has clients on {card.address}, so it stays bound")
            time.sleep(PAUSE)
        yield
    finally:
        unlock(card)


def unlock(card: NvidiaCard) -> None:
    if card.is_locked():
        card.nvml().unlock()
        if card.is_locked():
            raise DriverError(f"{card.address} kept its unbind lock")


def _wait(card: NvidiaCard, status: GpuStatus | None) -> None:
    """With a status, wait for the lasting holders alone. Without, wait for all."""
    for attempt in count(1):
        holders = lasting_holders(card, status) if status else card.holders()
        if not holders:
            return
        only_ours = all(each.ours for each in holders)
        if attempt >= (ATTEMPTS_FOR_OURS if only_ours else ATTEMPTS_FOR_OTHERS):
            raise InUse(f"{card.address} is held by {describe_holders(holders)}")
        time.sleep(PAUSE)
