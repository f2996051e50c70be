"""Decides in which forms a card can be offered now, and why not in the others."""

from collections.abc import Sequence

from accel.drivers.contract.host import describe_holders
from accel.drivers.host_access import device_nodes
from accel.drivers.nvidia import mig_mode, offers, passthrough
from accel.drivers.nvidia.card import DRIVER, NvidiaCard
from accel.drivers.nvidia.discovery import GpuSnapshot
from accel.drivers.nvidia.fabric.partitions import Membership
from accel.model.handles import DEVICE_NODE
from accel.model.hardware import Device, NotOffered, Offer, Unit


class OfferAvailability:
    """Decides which of a card's offers can be made now.

    `reserved` is the reason against the whole card, if the options keep it for certain vGPU types
    or MIG profiles. `last` is the card's previous description. `membership` has its partitions.
    """

    def __init__(
        self,
        card: NvidiaCard,
        snapshot: GpuSnapshot,
        ours: Sequence[Unit],
        last: Device | None,
        reserved: str | None,
        membership: Membership,
    ) -> None:
        self._membership = membership
        self._card = card
        self._snapshot = snapshot
        self._status = snapshot.status
        self._last = last
        self._reserved = reserved
        self.held_by = describe_holders(snapshot.holders)
        """The processes that would block an unbind or a reset."""
        if ours and last:
            # The holders now are our units' owners, so keep what was seen on the idle card.
            self.held_by = last.board_info.get("held_by", "")
        if snapshot.why_holders_unknown:
            self._why_held: str | None = snapshot.why_holders_unknown
        elif self.held_by:
            self._why_held = f"it is held by {self.held_by}; stop that, or keep it off this card"
        else:
            self._why_held = device_nodes.why_kernel_holds(card.host, card.pf.path)

    def split_offers(
        self, whole: Offer, parts: Sequence[Offer]
    ) -> tuple[list[Offer], list[NotOffered]]:
        """Return the offers that can be made now, and the others with their reasons.

        `whole` is the whole card's offer, and `parts` are its vGPU types and MIG profiles.
        """
        partitioned, why_unusable = self._membership.apply, self._membership.why_unusable
        reasons = [
            (partitioned(whole), self._why_not_whole() or why_unusable),
            (partitioned(offers.container_card(whole)), self._why_not_container() or why_unusable),
            *((part, self._why_not_partition(part)) for part in parts),
        ]
        if self._snapshot.hides_mig():
            hint = f"run `nvidia-smi -i {self._card.address} -mig 1` once, as root"
            why = f"it shows no MIG profiles until MIG mode has been on; {hint}"
            reasons.append((offers.ANY_MIG, self._why_not_in_mode(mig=True) or why))
        offered = [offer for offer, why in reasons if not why]
        return offered, [NotOffered(offer, why) for offer, why in reasons if why]

    def _why_not_whole(self) -> str | None:
        """Return why the card cannot be passed through to a VM, or None."""
        others = any(each.place.offer != offers.WHOLE for each in self._snapshot.foreign)
        return (
            self._reserved
            or self._why_held
            or ("other software is using it" if others else None)
            or passthrough.why_not_possible(self._card, self._status)
            or mig_mode.why_cannot_clear(self._card)
            or self._why_not_in_mode(mig=False)
        )

    def _why_not_container(self) -> str | None:
        """Return why the whole card cannot be given to a container, or None."""
        status, driver = self._status, self._card.pf.driver()
        if self._reserved:
            return self._reserved
        if driver != DRIVER:
            was_offered = self._last and self._last.deployables[0].offer(offers.CONTAINER)
            if was_offered and self._snapshot.is_away:
                return None
            return f"it is on {driver or 'no driver'}; CUDA needs it on the {DRIVER} driver"
        if status is None or not status.uuid:
            rest = ", which a copy of sysfs lacks" if status else "; install accel[nvidia]"
            return f"its device nodes are known only to NVML{rest}"
        if status.types:
            return "NVIDIA's vGPU host driver runs no CUDA; use the data center driver"
        if users := describe_holders(self._snapshot.users):
            return (
                f"it is held by {users}; stop that, or, if it only monitors the card from "
                "the host or a privileged container, add its name to [gpu_devices] monitors"
            )
        return self._why_not_as_nodes(mig=False)

    def _why_not_partition(self, offer: Offer) -> str | None:
        """Return why a vGPU type or a MIG profile cannot be offered, or None."""
        is_mig = offer.mode == offers.MIG
        if offer.handle_type == DEVICE_NODE:
            return self._why_not_as_nodes(mig=is_mig)
        return self._why_not_in_mode(mig=is_mig)

    def _why_not_as_nodes(self, *, mig: bool) -> str | None:
        """Return why no device nodes can be handed out in this MIG mode, or None.

        If holders cannot be found, such a unit could never be shown to be free again.
        """
        return self._snapshot.why_holders_unknown or self._why_not_in_mode(mig=mig)

    def _why_not_in_mode(self, *, mig: bool) -> str | None:
        """Return why MIG mode cannot be set to `mig`, or None.

        Only an Ampere card can be stuck in a mode, as it needs a reset to change it.
        """
        status = self._status
        if status is None or status.mig in (None, mig) or not self._card.is_ampere():
            return None
        change = f"turning its MIG mode {'on' if mig else 'off'} takes a reset"
        if status.in_guest:
            command = f"nvidia-smi -i {self._card.address} -mig {mig:d}"
            return f"{change}, which a virtual machine cannot do; run `{command}` and reboot"
        return f"{change}, but {self._why_held}" if self._why_held else None
