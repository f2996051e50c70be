"""One look at a card: all that it can become, and all that others hold of it."""

from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from functools import cached_property

from accel.drivers.contract.driver import DriverError
from accel.drivers.contract.host import Holder
from accel.drivers.contract.nvml import GpuStatus, MigLayout, VgpuType
from accel.drivers.nvidia import clients, offers
from accel.drivers.nvidia.card import NvidiaCard
from accel.drivers.nvidia.offers import CONTAINER, MIG, WHOLE
from accel.drivers.nvidia.vgpu import PREFIX, MdevParent
from accel.model.handles import MDEV, PCI
from accel.model.hardware import Deployable, Holding, Offer, Place, Unit

VFIO_VARIANT = "/sys/module/vfio_pci_core/holders/nvidia_vgpu_vfio"


class GpuSnapshot:
    """`parts` holds the offers of every vGPU type and MIG profile, whatever the options say."""

    def __init__(
        self,
        card: NvidiaCard,
        last: Deployable | None,
        ours: Sequence[Unit] = (),
        monitors: Collection[str] = (),
    ) -> None:
        self._card = card
        self._ours = ours
        self._ours_whole = any(unit.place.offer == WHOLE for unit in ours)
        self.status = card.status()
        self.holders: list[Holder] = []
        """Those that would block an unbind. A card that has units of ours is not examined."""
        self.why_holders_unknown: str | None = None
        try:
            self.holders = [] if ours else clients.lasting_holders(card, self.status)
        except DriverError as error:
            self.why_holders_unknown = str(error)
        # `accel discover` opens no VFIO group, but may see who has it.
        has_guest = bool(self.holders) and card.pf.on_vfio()
        self._theirs_whole = not (self._ours_whole or self.why_holders_unknown) and (
            has_guest or card.is_passed_through()
        )
        if card.pf.on_vfio():  # Its holder is a guest, which counts as a foreign unit.
            self.holders = []
        self.is_away = self._ours_whole or self._theirs_whole or card.pf.driver() is None
        """It has left its driver for now, and is expected back."""
        self._last = last or Deployable(name="", offers=())
        self.product = card.pf.read_id("device")
        self._status = self.status or GpuStatus()
        self._layout = MigLayout() if self._status.mig is None else card.nvml().layout()
        self._carriers = card.vgpu_parents()
        self._live = {vf: carrier.live() for vf, carrier in self._carriers.items()}
        self._unseen: list[Holding] = []
        self.counters = {**self._last.counters, WHOLE: 1}
        self.counters.update(dict(self._mig_counters()))
        self.partition_offers = self._with_hidden(self._shown())
        runs_cuda = self._status.uuid and not self._status.types
        on_gpu = (h for h in self.holders if runs_cuda and not h.node.startswith("/dev/snd/"))
        self.users = [holder for holder in on_gpu if clients.is_user(holder, monitors)]
        """Those of the holders that may run programs on the card."""

    @cached_property
    def foreign(self) -> list[Holding]:
        card = self._card
        held = [*self._vgpus(self._ours), *self._instances(self._ours), *self._unseen]
        held += [
            Holding(address, Place("VF", "VF", position=offers.vf_position(number)))
            for number, address in card.foreign_vfs().items()
        ]
        # Each running vGPU shows as a process too.
        tenants = any(self._live.values()) or any(u.place.offer == CONTAINER for u in self._ours)
        # The users of a MIG instance have the card's node too, but only their instance's share.
        if (self.users and not self._status.mig) or (self._status.processes and not tenants):
            held.append(Holding(card.address, Place("process of the host", "host")))
        if self._theirs_whole:
            mode = offers.WHOLE_ON_VARIANT if card.is_on_variant() else WHOLE
            held.append(Holding(card.address, offers.whole_card(self.product, mode=mode).at()))
        return held

    def hides_mig(self) -> bool:
        return self._status.mig is False and not any(
            each.mode == MIG for each in self.partition_offers
        )

    def _mig_counters(self) -> Counter[str]:
        """Less the engines of those of our instances whose stored place does not name them."""
        counters = Counter(offers.mig_counters(self._layout.profiles))
        draws = {offers.mig_name(each): offers.mig_draws(each) for each in self._layout.profiles}
        for unit in self._ours:
            needed = Counter(draws.get(offers.mig_name_of(unit.place) or "", {}))
            counters.subtract(needed - Counter(unit.place.draws))
        return counters

    def _shown(self) -> list[Offer]:
        types, profiles = self._types(), {each.id: each for each in self._layout.profiles}
        if not types:  # The vGPU host driver runs no CUDA, so it is one or the other.
            return [offers.mig_instance(self.product, each) for each in profiles.values()]
        handle_type = self._handle_type()
        vfs = [] if None in self._carriers else list(self._card.vf_addresses())
        sliced = [kind for kind in types if kind.profile is None and kind.limit]
        self._count(sliced)
        found = [
            offers.time_sliced(self.product, kind, handle_type, vfs)
            for kind in sorted(sliced, key=lambda kind: (kind.framebuffer_mb, kind.id))
        ]
        backed = (
            offers.mig_backed(self.product, kind, handle_type, profiles[kind.profile], len(vfs))
            for kind in types
            if kind.profile in profiles
        )
        return found + [offer for offer in backed if offer.positions]

    def _types(self) -> Sequence[VgpuType]:
        if self._status.types:
            return self._status.types
        return next(filter(None, (each.types() for each in self._carriers.values())), [])

    def _handle_type(self) -> str:
        """Until the VFs are on, no file tells. PCI is the safe guess, as Nova is not shown it."""
        seen = [carrier.handle_type for carrier in self._carriers.values()]
        seen += [offer.handle_type for offer in self._last.offers if offer.name.startswith(PREFIX)]
        return seen[0] if seen else PCI if self._card.host.exists(VFIO_VARIANT) else MDEV

    def _count(self, types: Sequence[VgpuType]) -> None:
        """A type's limit is the physical card's, so it is never added up over VFs."""
        limits: dict[str, int] = {}
        for kind in types:
            mode = offers.size_mode(kind)
            limits[mode] = min(kind.limit, limits.get(mode, kind.limit))
        modes = {f"{PREFIX}{kind.id}": offers.size_mode(kind) for kind in types}
        live = Counter(modes.get(k) for each in self._live.values() for k in each.values())
        own = self._carriers.get(None)
        if isinstance(own, MdevParent):
            shown = sorted(own.available().items(), key=lambda item: item[1])
            free = {modes[kind]: count for kind, count in shown if count and kind in modes}
            if not live and len(free) == 1 < len(limits):
                # An idle card would show every size, so vGPUs that are out of sight hold it.
                [(mode, count)] = free.items()
                place = Place("unseen vGPU", mode, {mode: 1})
                self._unseen = [Holding(f"unseen-{n}", place) for n in range(limits[mode] - count)]
            else:
                limits.update({mode: count + live[mode] for mode, count in free.items()})
        elif own:
            limits = dict.fromkeys(limits, 1)
        elif live and not self._status.types and self._handle_type() == PCI:
            # The shrunken list no longer tells the card's memory; only that one more fits.
            limits = {m: max(self._last.counters.get(m, 0), live[m] + 1) for m in limits}
        self.counters.update(limits)

    def _with_hidden(self, shown: list[Offer]) -> list[Offer]:
        """Add what the card showed before, if its present state explains why it does not now."""
        status = self._status
        busy_or_off = any(self._live.values()) or not self._carriers
        hides_all = self.is_away or (self.status is None and busy_or_off)
        hides_mig = status.mig is False and not self._layout.profiles
        names = {WHOLE, CONTAINER, *(offer.name for offer in shown)}
        hidden = [
            offer
            for offer in self._last_offers()
            if offer.name not in names and (hides_all or (hides_mig and offer.mode == MIG))
        ]
        if self._carriers:  # The interface may have changed with the kernel.
            kind = self._handle_type()
            hidden = [
                replace(offer, handle_type=kind, unmanaged=kind == PCI)
                for offer in hidden
                if offer.name.startswith(PREFIX)
            ]
        return shown + hidden

    def _last_offers(self) -> list[Offer]:
        """With the MIG profiles that were known but could not be offered."""
        known = (each.offer for each in self._last.not_offered if each.offer.mode == MIG)
        return [*self._last.offers, *known]

    def _vgpus(self, ours: Sequence[Unit]) -> Iterator[Holding]:
        known = {offer.name: offer for offer in self.partition_offers}
        for vf, live in self._live.items():
            here = (unit for unit in ours if offers.vf_number(unit.place.position) == vf)
            mine = {(self._carriers[vf].name(unit.uuid), unit.place.offer) for unit in here}
            uuids = {unit.uuid for unit in ours}
            position = None if vf is None else offers.vf_position(vf)
            for name, kind in live.items():
                if (name, kind) in mine or name in uuids:
                    continue
                offer = known.get(kind)
                # The slices of a MIG-backed one are counted with its instance.
                draws = offer.draws if offer and offer.mode != MIG else {}
                yield Holding(name, Place(kind, offer.mode if offer else kind, draws, position))

    def _instances(self, ours: Sequence[Unit]) -> Iterator[Holding]:
        profiles = {each.id: each for each in self._layout.profiles}
        mine = {(offers.mig_name_of(unit.place), offers.first_slice(unit.place)) for unit in ours}
        for each in self._layout.instances:
            profile = profiles.get(each.profile)
            name = offers.mig_name(profile) if profile else MIG
            if (name, each.start) not in mine:
                draws = offers.mig_draws(profile) if profile else {}
                place = Place(name, MIG, draws, offers.slice_position(each.start, each.size))
                yield Holding(each.uuid or f"GPU instance {each.id}", place)
