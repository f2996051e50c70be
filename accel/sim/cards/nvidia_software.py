"""What NVML, nvidia-smi and NVIDIA's admin tools do with a simulated card."""

import errno
import uuid
from collections.abc import Sequence
from dataclasses import dataclass

from accel.drivers import Output
from accel.drivers.contract.nvml import (
    CONTROL_NODES,
    GpuStatus,
    MigInstance,
    MigLayout,
    NvLink,
    Nvml,
    XidEntry,
)
from accel.sim.cards.nvidia_state import DRIVER, NvidiaState
from accel.sim.pci_bus import Bus
from accel.sim.sysfs_tree import os_error


@dataclass
class NvidiaSoftware(Nvml):
    card: NvidiaState
    bus: Bus

    def is_held_by_daemon(self) -> bool:
        """Return whether nvidia-persistenced has the card open.

        The vGPU host driver shows persistence mode without any daemon.
        """
        card = self.card
        return card.persistent and card.persistence_daemon and not card.interface

    def has_clients(self) -> bool:
        """Return whether any process has the card open."""
        node = f"/dev/nvidia{self.card.minor_number(self.bus)}"
        return bool(self.card.processes or self.is_held_by_daemon() or node in self.bus.opened)

    def is_installed(self) -> bool:
        return self.card.has_nvml

    def status(self) -> GpuStatus:
        card = self.card
        if not card.has_nvml:
            raise os_error(errno.ENOSYS)
        if card.locked:
            raise os_error(errno.EIO)
        return GpuStatus(
            types=card.types if card.interface else (),
            mig=card.mig if card.profiles else None,
            processes=card.processes,
            persistent=card.persistent,
            name=card.name,
            memory_mb=card.memory_mb,
            uuid=f"GPU-{uuid.uuid5(uuid.NAMESPACE_OID, card.serial or card.address)}",
            minor=card.minor_number(self.bus),
            mig_pending=card.mig_pending,
            in_guest=card.in_guest,
            ecc_errors=card.ecc_errors,
            needs_reset=card.needs_reset,
            module_id=card.module_id,
        )

    def layout(self) -> MigLayout:
        card = self.card
        return MigLayout(
            () if card.ampere and not card.mig else card.profiles, tuple(card.instances)
        )

    def nvlinks(self) -> tuple[NvLink, ...]:
        """Return the active links. One is down while an end is in MIG mode, or off the driver."""
        card = self.card
        if self.status().mig:
            return ()
        links = [NvLink(to_switch=True)] * card.nvswitch_links
        for peer in self.bus.cards:
            if isinstance(peer, NvidiaState) and peer.driver == DRIVER and not peer.mig:
                count = card.nvlinks.get(peer.address) or peer.nvlinks.get(card.address, 0)
                links += [NvLink(False, peer.address)] * count
        return tuple(links)

    def set_mig(self, on: bool) -> None:
        card = self.card
        if not card.profiles:
            raise os_error(errno.EIO)
        if on != card.mig and (card.instances or card.vfs or card.processes):
            raise os_error(errno.EBUSY)
        if not card.ampere:
            card.mig = on
            return
        card.mig_pending = on != card.mig
        if card.mig_pending and card.nvml_resets and self._can_reset():
            card.finish_reset()

    def enable_persistence(self) -> None:
        # A running daemon does not learn of this, so it opens nothing.
        self.card.persistent, self.card.persistence_daemon = True, False

    def make_nodes(self, paths: Sequence[str]) -> None:
        """Do nothing: a simulated machine has no /dev."""

    def kernel_log(self, as_root: bool) -> tuple[XidEntry, ...]:
        return tuple(map(XidEntry._make, enumerate(self.card.xids)))[self.card.xids_overwritten :]

    def log_reset(self) -> None:
        self.card.xids.append(None)

    def create(self, profile: int, start: int) -> None:
        card = self.card
        profiles = {each.id: each for each in card.profiles}
        known = profiles.get(profile)
        if not card.mig or known is None or start not in known.starts:
            raise os_error(errno.EINVAL)
        others = [each for each in card.instances if (each.profile, each.start) != (profile, start)]
        made = [known, *(profiles[each.profile] for each in others)]
        # The profile that fills the card has all of its media engines.
        lacks_engines = any(
            sum(getattr(p, kind) for p in made) > max(getattr(p, kind) for p in card.profiles)
            for kind in ("decoders", "encoders", "jpeg_engines", "ofa_engines")
        )
        overlaps = any(-each.size < each.start - start < known.size for each in others)
        if made.count(known) > known.limit or lacks_engines or overlaps:
            raise os_error(errno.EIO)
        # As on real cards, the ids follow from the place.
        number, gpu = start + 1, card.minor_number(self.bus)
        place = f"{card.serial or card.address}/{profile}/{start}"
        name = f"MIG-{uuid.uuid5(uuid.NAMESPACE_OID, place)}"
        caps = (f"/dev/nvidia-caps/nvidia-cap{gpu * 135 + number * 9 + n}" for n in (4, 3))
        nodes = *caps, f"/dev/nvidia{gpu}", *CONTROL_NODES
        card.instances = [*others, MigInstance(number, profile, start, known.size, name, nodes)]

    def destroy(self, instance: int) -> None:
        card = self.card
        found = next((each for each in card.instances if each.id == instance), None)
        if found is None:
            raise os_error(errno.EIO)
        backs = any(slot.instance == instance for slot in card.slots.values())
        if backs or any(node in self.bus.opened for node in found.nodes[:1]):
            raise os_error(errno.EBUSY)
        card.instances.remove(found)

    def lock_for_unbind(self) -> bool:
        card = self.card
        if not card.interface:  # There is no lock to ask, however many clients there are.
            return True
        refused = card.lock_refusals > 0
        card.lock_refusals -= refused
        card.locked = card.locked or not (refused or self.has_clients())
        return card.locked

    def unlock(self) -> None:
        self.card.locked = False

    def nvidia_smi(self, arguments: Sequence[str]) -> Output | None:
        """Handle nvidia-smi's `--gpu-reset` and `-pm`. Return None for another card."""
        card, (_, address, *command) = self.card, arguments
        if address != card.address or card.driver != "nvidia":
            return None
        if command == ["--gpu-reset"]:
            if not self._can_reset():
                return Output(255, f"GPU {address} could not be reset: In use by another client")
            card.resets += 1
            card.finish_reset()
        elif command == ["-pm", "1"] and not card.persistence_daemon:
            return Output(255, f"Unable to set persistence mode for GPU {address}")
        else:
            card.persistent = command == ["-pm", "1"]
        return Output(0)

    def admin_tools(self, arguments: Sequence[str]) -> Output | None:
        """Handle nvidia_gpu_tools.py, which reads MIG mode or turns it off at next reset."""
        card, (_, address, command) = self.card, arguments
        if address != card.address:
            return None
        if command == "--force-mig-off-after-reset":
            card.mig_pending = card.mig
            return Output(0)
        return Output(0, "", f"INFO GPU {address} MIG mode is {'en' if card.mig else 'dis'}abled")

    def _can_reset(self) -> bool:
        return not (self.card.in_guest or self.card.vfs or self.has_clients())
