"""Hands a whole card to a VM through VFIO, and takes it back."""

from collections.abc import Sequence

from accel.drivers.contract.driver import DriverError, InUse, Missing
from accel.drivers.contract.nvml import GpuStatus
from accel.drivers.host_access import device_nodes
from accel.drivers.nvidia import clients, mig_mode, offers
from accel.drivers.nvidia.card import DRIVER, VENDOR, NvidiaCard
from accel.model.handles import Handle, pci_handle
from accel.model.hardware import Unit


class PassthroughUnit:
    """The guest gets the GPU alone, but VFIO needs its siblings off their host drivers too."""

    def __init__(self, card: NvidiaCard, unit: Unit) -> None:
        self._card = card
        self._mode = unit.place.mode
        self._was_handed_out = unit.handle is not None
        self._product = unit.handle.details.get("product_id") if unit.handle else None

    def prepare(self) -> Handle:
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
            self._move_to_vfio()  # It may need a variant of the driver that it was found on.
        return pci_handle(card.address, product_id=card.pf.read_id("device"))

    def verify(self) -> bool:
        self._require_same_card()
        return all(function.on_vfio() for function in self._card.functions())

    def release(self) -> None:
        self._require_same_card()
        card = self._card
        for function in card.functions():
            function.require_closed()
        clients.unlock(card)  # The agent may have died holding it.
        # Without a reset of its own, it had a bus reset from VFIO when its guest closed it.
        if card.pf.on_vfio() and card.pf.can_reset():
            card.pf.reset()
        may_have_mig = card.is_ampere() and self._was_handed_out
        may_have_mig = may_have_mig and not mig_mode.clear_without_driver(card)
        self._hand_back()
        if may_have_mig:
            mig_mode.clear_with_driver(card)
            # The override is left by this attempt, or an earlier one, that had to move the card.
            if card.host.read(f"{card.pf.path}/driver_override") == DRIVER:
                with clients.all_closed(card), clients.unbind_lock(card):
                    card.pf.unbind()
                self._hand_back()

    def _move_to_vfio(self) -> None:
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

    def _hand_back(self) -> None:
        card = self._card
        for function in card.functions():
            if self._mode == offers.WHOLE_ON_VARIANT:
                if function.driver() is None:
                    function.bind_vfio()
            elif function.on_vfio() or function.driver() is None:
                function.unbind()
                function.probe()
                if function.driver() is None:  # A probe that fails gives no other sign of it.
                    function.probe()
        if self._mode == offers.WHOLE_PERSISTENT:
            clients.restore_persistence(card)

    def _require_same_card(self) -> None:
        """After a reboot, another card may have the address."""
        pf = self._card.pf
        vendor, product = pf.read_id("vendor"), pf.read_id("device")
        if vendor != VENDOR or self._product not in (None, product):
            found = f"{vendor}:{product}" if vendor else "nothing"
            raise Missing(f"{pf.address} now holds {found}, not the GPU that was bound")


def handback_mode(card: NvidiaCard, status: GpuStatus, ours: Sequence[Unit]) -> str:
    """The mode of the `whole` offer, which records the state that a release restores."""
    for unit in ours:
        if unit.place.offer == offers.WHOLE:
            return unit.place.mode
    if card.is_on_variant():
        return offers.WHOLE_ON_VARIANT
    return offers.WHOLE_PERSISTENT if clients.has_persistence(status) else offers.WHOLE


def why_not_possible(card: NvidiaCard, status: GpuStatus | None) -> str | None:
    """What keeps the card from passthrough even when nobody is using it."""
    if why := _why_group_is_unusable(card) or device_nodes.why_kernel_holds(
        card.host, card.pf.path
    ):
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
    if card.host.link(f"{card.pf.path}/iommu_group") is None:
        return "it has no IOMMU group; enable the IOMMU"
    functions = card.functions()
    own = {*(function.address for function in functions), *card.vf_addresses().values()}
    blockers = {member for function in functions for member in function.group_blockers()}
    if others := sorted(blockers - own):
        return f"it shares its IOMMU group with {', '.join(others)}; use a slot that has ACS"
    return None
