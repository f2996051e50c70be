"""Waits for host processes to close a card, which an unbind or a reset needs."""

import time
from collections.abc import Callable, Collection, Iterator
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
    """Return the card's holders, less accel and a persistence daemon that it can turn off."""
    ignored = ["nvidia-persistenced"] if has_persistence(status) else []
    return [holder for holder in card.holders() if is_user(holder, ignored)]


def is_user(holder: Holder, ignored: Collection[str]) -> bool:
    """Return whether a holder is neither accel itself nor one of the `ignored` host programs."""
    if holder.ours:
        return False
    # A tenant can give its processes any name, but cannot take them out of its container.
    return holder.confined or holder.command not in {name[:COMMAND_LENGTH] for name in ignored}


def has_persistence(status: GpuStatus | None) -> bool:
    """Return whether persistence mode is on, and can be turned off.

    The vGPU host driver always shows the mode as on, and does not let it be changed.
    """
    return bool(status and status.persistent and not status.types)


@contextmanager
def all_closed(card: NvidiaCard) -> Iterator[None]:
    """Turn persistence off and wait until nobody has the card open, or raise InUse.

    Persistence is turned on again after the block, if the card is still on NVIDIA's driver.
    """
    status = card.status()
    # Nothing is changed for a card that is held anyway.
    _wait_until_none(card, lambda: lasting_holders(card, status) if status else card.holders())
    try:
        if has_persistence(status):
            card.nvidia_smi("-pm", "0")  # NVML cannot tell nvidia-persistenced to stop.
        _wait_until_none(card, card.holders)
        yield
    finally:
        if has_persistence(status):
            restore_persistence(card)


def restore_persistence(card: NvidiaCard) -> None:
    """Turn persistence mode on again, if the card is on NVIDIA's driver.

    A failure is only logged: without the mode a card works, but programs start slower.
    """
    try:
        if card.pf.driver() == DRIVER and not card.nvml().status().persistent:
            try:
                card.nvidia_smi("-pm", "1")
            except DriverError:
                # nvidia-persistenced has no hot plug: it refuses a card that left the driver.
                card.nvml().enable_persistence()
    except OSError as error:
        LOG.warning("Persistence mode stays off on %s: %s", card.address, error)


@contextmanager
def unbind_lock(card: NvidiaCard) -> Iterator[None]:
    """Hold NVIDIA's unbind lock, which keeps new clients out. Do not call NVML in the block."""
    nvml = card.nvml() if card.pf.driver() == DRIVER else None
    _wait_until_none(card, card.holders)  # Every call to NVML has opened the card again.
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
    """Release the card's unbind lock, if it is held."""
    if card.is_locked():
        card.nvml().unlock()
        if card.is_locked():
            raise DriverError(f"{card.address} kept its unbind lock")


def _wait_until_none(card: NvidiaCard, find_holders: Callable[[], list[Holder]]) -> None:
    """Poll until `find_holders` returns none, or raise InUse. accel's own get more time."""
    for attempt in count(1):
        holders = find_holders()
        if not holders:
            return
        only_ours = all(each.ours for each in holders)
        if attempt >= (ATTEMPTS_FOR_OURS if only_ours else ATTEMPTS_FOR_OTHERS):
            raise InUse(f"{card.address} is held by {describe_holders(holders)}")
        time.sleep(PAUSE)
