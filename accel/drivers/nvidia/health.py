"""Finds the faults for which a card is withheld, and resets the card to end them."""

from collections.abc import Mapping

from accel.drivers.contract.driver import DriverError, InUse
from accel.drivers.contract.nvml import GpuStatus, XidEntry
from accel.drivers.nvidia import clients
from accel.drivers.nvidia.card import DRIVER, NvidiaCard

APPLICATION_XIDS = (13, 31, 43, 45, 68, 109)
"""A program's own errors, which leave the card healthy. NVIDIA's DRA driver ignores the same."""
RECOVERY_ACTION_XID = 154
"""It announces each change of the recovery action, also to none. NVML gives the action itself."""


def last_critical_xid(card: NvidiaCard, known: Mapping[str, str]) -> dict[str, str]:
    """Return the card's latest critical Xid since its last reset, as entries for `board_info`.

    `known` is the previous `board_info`, which remembers an Xid that the log has overwritten.
    """
    boot, _, sequence = known.get("xid_logged", "").partition("/")
    same_boot = boot and boot == card.host.boot_id()
    entries = [XidEntry(int(sequence), int(known["xid"]))] if same_boot else []
    info = {}
    if card.pf.driver() == DRIVER and (nvml := card.host.nvml(card.address)):
        try:
            entries += nvml.kernel_log(card.host.can_probe())
        except OSError as error:
            info["xids_unknown"] = f"the kernel's log cannot be read: {error.strerror}"
    ignored = (*APPLICATION_XIDS, RECOVERY_ACTION_XID)
    last = max((e for e in entries if e.xid not in ignored), key=lambda e: e.sequence, default=None)
    if last and last.xid is not None:
        info.update(xid=str(last.xid), xid_logged=f"{card.host.boot_id()}/{last.sequence}")
    return info


def why_unhealthy(card: NvidiaCard, status: GpuStatus, xid: Mapping[str, str]) -> str | None:
    """Return why the card must take no new units, with the remedy, or None.

    `xid` is the result of `last_critical_xid`.
    """
    faults = _describe_faults(status, xid)
    if not faults:
        return None
    remedy = f"run `accel reset-gpu {card.address}` on its host"
    if status.remapping_failed:
        remedy = "replace the card"
    elif status.needs_reboot or status.in_guest:
        remedy = "reboot its host"
    elif card.pf.driver() != DRIVER:
        remedy = f"bind it to the {DRIVER} driver and {remedy}"
    return f"{faults}; {remedy}"


def _describe_faults(status: GpuStatus, xid: Mapping[str, str]) -> str:
    """Return the card's faults in words, or "" if it has none."""
    if status.remapping_failed:
        return "it has faulty memory that it could not remap"
    faults = {
        f"NVIDIA's driver reported Xid {xid.get('xid')}": "xid" in xid,
        f"it has had uncorrectable ECC errors ({status.ecc_errors})": status.ecc_errors,
        "NVIDIA's driver asks for a reset": status.needs_reset,
        "NVIDIA's driver asks for a reboot": status.needs_reboot,
    }
    return " and ".join(text for text, present in faults.items() if present)


def require_healthy(card: NvidiaCard) -> None:
    """Raise InUse if the card has a fault for which it is withheld."""
    if why := why_unhealthy(card, card.status() or GpuStatus(), last_critical_xid(card, {})):
        raise InUse(f"{card.address} is withheld: {why}")


def reset(card: NvidiaCard) -> None:
    """Reset an idle card, and check that this has ended its faults."""
    nvml = card.nvml()
    card.require_idle("be reset")
    with clients.all_closed(card):
        card.disable_vfs()
        card.nvidia_smi("--gpu-reset")
    nvml.log_reset()
    if faults := _describe_faults(nvml.status(), last_critical_xid(card, {})):
        raise DriverError(f"{card.address} was reset, but {faults}")
