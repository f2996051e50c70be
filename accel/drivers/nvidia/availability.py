"""Decides in which forms a card can be offered now, and why not in the others."""

from collections.abc import Sequence

from accel.drivers.contract.host import describe_holders
from accel.drivers.host_access import device_nodes
from accel.drivers.nvidia import mig_mode, offers, passthrough
from accel.drivers.nvidia.card import DRIVER, NvidiaCard
from accel.drivers.nvidia.discovery import GpuSnapshot
from accel.model.handles import DEVICE_NODE
from accel.model.hardware import Device, NotOffered, Offer, Unit


class OfferAvailability:
    """`reserved` is the reason, if the options keep the card for certain of its parts."""

    def __init__(
        self,
        card: NvidiaCard,
        survey: GpuSnapshot,
        ours: Sequence[Unit],
        last: Device | None,
        reserved: str | None,
    ) -> None:
        self._card = card
        self._survey = survey
        self._status = survey.status
        self._last = last
        self._reserved = reserved
        self.held_by = describe_holders(survey.holders)
        """The processes that would block an unbind or a reset."""
        if ours and last:  # The holders would be its owners, so the idle card's answer stands.
            self.held_by = last.board_info.get("held_by", "")
        if survey.why_holders_unknown:
            self._why_held: str | None = survey.why_holders_unknown
        elif self.held_by:
            self._why_held = f"it is held by {self.held_by}; stop that, or keep it off this card"
        else:
            self._why_held = device_nodes.why_kernel_holds(card.host, card.pf.path)

    def split_offers(
        self, whole: Offer, parts: Sequence[Offer]
    ) -> tuple[list[Offer], list[NotOffered]]:
        """Those that can be offered, and those that cannot."""
        reasons = [
            (whole, self._why_not_whole()),
            (offers.container_card(whole), self._why_not_container()),
            *((part, self._why_not_part(part)) for part in parts),
        ]
        if self._survey.hides_mig():
            hint = f"run `nvidia-smi -i {self._card.address} -mig 1` once, as root"
            why = f"it shows no MIG profiles until MIG mode has been on; {hint}"
            reasons.append((offers.ANY_MIG, self._why_not_in_mode(mig=True) or why))
        offered = [offer for offer, why in reasons if not why]
        return offered, [NotOffered(offer, why) for offer, why in reasons if why]

    def _why_not_whole(self) -> str | None:
        others = any(each.place.offer != offers.WHOLE for each in self._survey.foreign)
        return (
            self._reserved
            or self._why_held
            or ("other software is using it" if others else None)
            or passthrough.why_not_possible(self._card, self._status)
            or mig_mode.why_cannot_clear(self._card)
            or self._why_not_in_mode(mig=False)
        )

    def _why_not_container(self) -> str | None:
        status, driver = self._status, self._card.pf.driver()
        if self._reserved:
            return self._reserved
        if driver != DRIVER:
            was_offered = self._last and self._last.deployables[0].offer(offers.CONTAINER)
            if was_offered and self._survey.is_away:
                return None
            return f"it is on {driver or 'no driver'}; CUDA needs it on the {DRIVER} driver"
        if status is None or not status.uuid:
            rest = ", which a copy of sysfs lacks" if status else "; install accel[nvidia]"
            return f"its device nodes are known only to NVML{rest}"
        if status.types:
            return "NVIDIA's vGPU host driver runs no CUDA; use the data center driver"
        if users := describe_holders(self._survey.users):
            return (
                f"it is held by {users}; stop that, or, if it only monitors the card from "
                "the host or a privileged container, add its name to [gpu_devices] monitors"
            )
        return self._why_not_as_nodes(mig=False)

    def _why_not_part(self, offer: Offer) -> str | None:
        is_mig = offer.mode == offers.MIG
        if offer.handle_type == DEVICE_NODE:
            return self._why_not_as_nodes(mig=is_mig)
        return self._why_not_in_mode(mig=is_mig)

    def _why_not_as_nodes(self, *, mig: bool) -> str | None:
        """Return why no device nodes can be handed out in this MIG mode, or None.

        If holders cannot be found, such a unit could never be shown to be free again.
        """
        return self._survey.why_holders_unknown or self._why_not_in_mode(mig=mig)

    def _why_not_in_mode(self, *, mig: bool) -> str | None:
        """Only an Ampere card can be stuck in a mode, as it needs a reset to change it."""
        status = self._status
        if status is None or status.mig in (None, mig) or not self._card.is_ampere():
            return None
        change = f"turning its MIG mode {'on' if mig else 'off'} takes a reset"
        if status.in_guest:
            command = f"nvidia-smi -i {self._card.address} -mig {mig:d}"
            return f"{change}, which a virtual machine cannot do; run `{command}` and reboot"
        return f"{change}, but {self._why_held}" if self._why_held else None
