"""Turns a card's MIG mode on and off."""

from contextlib import nullcontext

from accel.drivers.contract.driver import DriverError
from accel.drivers.nvidia import clients
from accel.drivers.nvidia.card import DRIVER, NvidiaCard, busy_as_in_use

ADMIN_TOOL = "nvidia_gpu_tools.py"
"""From NVIDIA's gpu-admin-tools. It needs no kernel driver."""


def set_mode(card: NvidiaCard, *, on: bool) -> None:
    """Turn MIG mode on or off, resetting an Ampere card. Raise InUse if the card is busy."""
    status = card.status()
    if on == bool(status and status.mig):
        if status and status.mig_pending:  # Cancel it, or the next reset changes the mode.
            card.nvml().set_mig(on)
        return
    card.require_idle("change its MIG mode")
    card.disable_vfs()  # They count as clients, which block the change.
    nvml = card.nvml()
    with (
        clients.all_closed(card) if card.is_ampere() else nullcontext(),
        busy_as_in_use(f"the MIG mode of {card.address} cannot change while it has clients"),
    ):
        try:
            nvml.set_mig(on)
            if nvml.status().mig_pending and card.is_ampere():
                with clients.all_closed(card):  # The calls to NVML have opened it again.
                    card.nvidia_smi("--gpu-reset")
        finally:
            if (after := nvml.status()).mig_pending:
                nvml.set_mig(not on)
    if after.mig != on:
        raise DriverError(f"{card.address} accepted a change of MIG mode but did not make it")


def why_cannot_clear(card: NvidiaCard) -> str | None:
    """Return why this host could not turn MIG mode off after a passthrough, or None.

    A guest can turn MIG on in an Ampere card, and no reset turns it off.
    """
    nvml = card.host.nvml(card.address)
    # A copy of sysfs has no NVML, and does not show what is installed.
    if not card.is_ampere() or nvml is None or card.host.has_tool(ADMIN_TOOL):
        return None
    if card.host.exists(f"/sys/bus/pci/drivers/{DRIVER}") and nvml.is_installed():
        return None
    return (
        f"a guest's MIG mode would reach the next owner; install {ADMIN_TOOL} from NVIDIA's "
        "gpu-admin-tools in /usr/local/sbin, or load NVIDIA's driver and install accel[nvidia]"
    )


def clear_without_driver(card: NvidiaCard) -> bool:
    """Turn MIG mode off with NVIDIA's admin tool and a reset. Return False if it cannot run."""
    if card.pf.driver() == DRIVER or not (card.host.has_tool(ADMIN_TOOL) and card.pf.can_reset()):
        return False
    _run_admin_tool(card, "--force-mig-off-after-reset")
    card.pf.reset()
    if "MIG mode is disabled" not in _run_admin_tool(card, "--query-mig-mode"):
        raise DriverError(f"{card.address} is still in MIG mode after its reset")
    return True


def clear_with_driver(card: NvidiaCard) -> None:
    """Bind the card to NVIDIA's driver, where it stays, and turn MIG mode off through NVML."""
    if why := why_cannot_clear(card):
        raise DriverError(f"{card.address} cannot be cleaned: {why}")
    card.pf.bind(DRIVER)
    # A guest's instances end with the reset. Any that are there now are other software's.
    if not card.nvml().layout().instances:
        set_mode(card, on=False)


def _run_admin_tool(card: NvidiaCard, command: str) -> str:
    """Run NVIDIA's admin tool on the card and return its output, or raise DriverError."""
    done = card.host.run(ADMIN_TOOL, ["--gpu-bdf", card.address, command])
    if done.status:
        raise DriverError(f"{ADMIN_TOOL} {command} failed on {card.address}: {done.complaint()}")
    return done.stdout + done.stderr
