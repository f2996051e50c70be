"""Hands a whole card to a VM through VFIO, and takes it back."""

from collections.abc import Sequence

from accel.drivers.contract.driver import DriverError, InUse, Missing
from accel.drivers.contract.nvml import GpuStatus
from accel.drivers.host_access import device_nodes
from accel.drivers.nvidia import clients, mig_mode, offers
from accel.drivers.nvidia.card import DRIVER, VENDOR, NvidiaCard
from accel.drivers.nvidia.offers import Handback
from accel.model.handles import COMPANIONS, Handle, pci_handle
from accel.model.hardware import Unit


class PassthroughUnit:
    """A whole card for a VM.

    The guest gets the GPU alone, but VFIO needs its sibling functions off their host drivers too.
    """

    def __init__(self, card: NvidiaCard, unit: Unit) -> None:
        self._card = card
        self._mode = unit.place.mode
        self._partition = unit.partition
        self._was_handed_out = unit.handle is not None
        self._product = unit.handle.details.get("product_id") if unit.handle else None

    def prepare(self) -> Handle:
        """Take the idle card from NVIDIA's driver, bind it to VFIO, and return its handle."""
        card = self._card
        if not self.verify():
            clients.unlock(card)  # The agent may have died holding it.
            # A restore is for the same owner, whose own MIG mode does no harm.
            unclean = None if self._was_handed_out else mig_mode.why_cannot_clear(card)
            if why := why_not_possible(card, card.status()) or unclean:
                raise InUse(f"{card.address} cannot be passed through: {why}")
            card.require_idle("be passed through")
            with clients.all_closed(card):
                mig_mode.set_mode(card, on=False)  # On Ampere it would last into the guest.
                card.disable_vfs()
                with clients.unbind_lock(card):
                    self._move_to_vfio()
        elif not self._was_handed_out:
            card.pf.require_closed()
            self._move_to_vfio()  # It was found on vfio-pci, but may need a variant driver.
        details, partition = {"product_id": card.pf.read_id("device")}, self._partition
        if partition and partition.companions and partition.members[0] == card.address:
            details[COMPANIONS] = ",".join(partition.companions)
        return pci_handle(card.address, **details)

    def verify(self) -> bool:
        """Return whether all of the card's functions are on VFIO."""
        self._require_same_card()
        return all(function.on_vfio() for function in self._card.functions())

    def require_unused(self) -> None:
        """Raise InUse while a guest has any of the card's functions open."""
        self._require_same_card()
        for function in self._card.functions():
            function.require_closed()

    def release(self) -> None:
        """Reset the card, clear a guest's MIG mode, and return it to the driver that it had."""
        self.require_unused()
        card = self._card
        clients.unlock(card)  # The agent may have died holding it.
        # Without a reset of its own, it had a bus reset from VFIO when its guest closed it.
        if card.pf.on_vfio() and card.pf.can_reset():
            card.pf.reset()
        may_have_mig = card.is_ampere() and self._was_handed_out
        if may_have_mig and mig_mode.clear_without_driver(card):
            may_have_mig = False
        self._restore_drivers()
        if may_have_mig:
            mig_mode.clear_with_driver(card)
            # An override shows that this attempt or an earlier one moved the card to NVIDIA's
            # driver, just to clear the mode.
            if card.host.read(f"{card.pf.path}/driver_override") == DRIVER:
                with clients.all_closed(card), clients.unbind_lock(card):
                    card.pf.unbind()
                self._restore_drivers()

    def _move_to_vfio(self) -> None:
        """Bind all of the card's functions to VFIO, and check its IOMMU group again."""
        card = self._card
        for function in card.functions():
            try:
                function.bind_vfio()
            except InUse as error:
                if function.address == card.address:
                    raise
                # InUse would tell the agent that nothing has changed, and needs no release.
                raise DriverError(str(error)) from error
        # A member of the group that had no driver may have been handed out meanwhile.
        if why := _why_group_is_unusable(card):
            raise DriverError(f"{card.address} cannot be passed through: {why}")

    def _restore_drivers(self) -> None:
        """Put the card's functions back on their drivers, and restore its persistence mode."""
        card = self._card
        for function in card.functions():
            if self._mode == Handback.VARIANT:
                if function.driver() is None:
                    function.bind_vfio()
            elif function.on_vfio() or function.driver() is None:
                function.unbind()
                function.probe()
                if function.driver() is None:  # A probe that fails gives no other sign of it.
                    function.probe()
        was_on_nvidia = self._mode in (Handback.NVIDIA, Handback.PERSISTENT)
        nvidia_is_loaded = card.host.exists(f"/sys/bus/pci/drivers/{DRIVER}")
        if was_on_nvidia and nvidia_is_loaded and card.pf.driver() is None:
            # The release is retried. With no driver, the card would offer no vGPU or container.
            raise DriverError(f"{DRIVER} did not take {card.address} back; see the kernel's log")
        if self._mode == Handback.PERSISTENT:
            clients.restore_persistence(card)

    def _require_same_card(self) -> None:
        """Raise Missing if another product has the address, as it may after a reboot."""
        pf = self._card.pf
        vendor, product = pf.read_id("vendor"), pf.read_id("device")
        if vendor != VENDOR or self._product not in (None, product):
            found = f"{vendor}:{product}" if vendor else "nothing"
            raise Missing(f"{pf.address} now holds {found}, not the GPU that was bound")


def handback_mode(card: NvidiaCard, status: GpuStatus, ours: Sequence[Unit]) -> str:
    """Return the mode for the `whole` offer, which records the state that a release restores."""
    for unit in ours:
        if unit.place.offer == offers.WHOLE:
            return unit.place.mode
    if card.is_on_variant():
        return Handback.VARIANT
    if clients.has_persistence(status):
        return Handback.PERSISTENT
    return Handback.NVIDIA if card.pf.driver() == DRIVER else Handback.PROBE


def why_not_possible(card: NvidiaCard, status: GpuStatus | None) -> str | None:
    """Return what keeps the card from passthrough even when nobody is using it, or None."""
    if why := _why_group_is_unusable(card):
        return why
    if why := device_nodes.why_kernel_holds(card.host, card.pf.path):
        return why
    if card.pf.on_vfio():
        return None
    if status is None:
        return "only NVML can tell whether the host is using it; install accel[nvidia]"
    outputs = card.host.glob(card.pf.path, "drm/card*/card*/enabled")
    if status.display or card.pf.read_int("boot_vga") or "enabled" in map(card.host.read, outputs):
        return "it drives the host's display; move that to another card"
    if clients.has_persistence(status) and not card.host.has_tool("nvidia-smi"):
        return "its persistence mode can be turned off only by nvidia-smi; install that"
    return None


def _why_group_is_unusable(card: NvidiaCard) -> str | None:
    """Return why the card has no IOMMU group to itself, or None."""
    if not card.pf.has_iommu_group():
        return "it has no IOMMU group; enable the IOMMU"
    functions = card.functions()
    own = {*(function.address for function in functions), *card.vf_addresses().values()}
    blockers = {member for function in functions for member in function.group_blockers()}
    if others := sorted(blockers - own):
        return f"it shares its IOMMU group with {', '.join(others)}; use a slot that has ACS"
    return None
