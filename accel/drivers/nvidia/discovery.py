"""Discovers a card's vGPU types and MIG profiles, and what other software holds of it."""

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
    """The state of a card, read once.

    `partition_offers` has an offer for every vGPU type and MIG profile, whatever the options say.
    `last` is the previous description, for what the card hides while it is busy.
    """

    def __init__(
        self,
        card: NvidiaCard,
        last: Deployable | None,
        ours: Sequence[Unit] = (),
        monitors: Collection[str] = (),
    ) -> None:
        self._card = card
        self._ours = ours
        self._our_passthrough = any(unit.place.offer == WHOLE for unit in ours)
        self.status = card.status()
        self.holders: list[Holder] = []
        """The processes that would block an unbind. Empty if the card has units of ours."""
        self.why_holders_unknown: str | None = None
        try:
            self.holders = [] if ours else clients.lasting_holders(card, self.status)
        except DriverError as error:
            self.why_holders_unknown = str(error)
        # `accel discover` opens no VFIO group, but may see who has it.
        has_guest = bool(self.holders) and card.pf.on_vfio()
        self._foreign_passthrough = not (self._our_passthrough or self.why_holders_unknown) and (
            has_guest or card.is_passed_through()
        )
        if card.pf.on_vfio():  # Its holder is a guest, which counts as a foreign unit.
            self.holders = []
        self.is_away = (
            self._our_passthrough or self._foreign_passthrough or card.pf.driver() is None
        )
        """True if the card is passed through or driverless, and is expected back."""
        self._last = last or Deployable(name="", offers=())
        self.product = card.pf.read_id("device")
        self._status = self.status or GpuStatus()
        self._layout = MigLayout() if self._status.mig is None else card.nvml().layout()
        self._parents = card.vgpu_parents()
        self._live = {vf: parent.live() for vf, parent in self._parents.items()}
        self._unseen: list[Holding] = []
        self.counters = {**self._last.counters, WHOLE: 1}
        self.counters.update(dict(self._mig_counters()))
        self.partition_offers = self._with_hidden_offers(self._visible_offers())
        runs_cuda = self._status.uuid and not self._status.types
        on_gpu = (h for h in self.holders if runs_cuda and not h.node.startswith("/dev/snd/"))
        self.users = [holder for holder in on_gpu if clients.is_user(holder, monitors)]
        """Those of the holders that may run programs on the card."""

    @cached_property
    def foreign(self) -> list[Holding]:
        """What other software holds: vGPUs, MIG instances, VFs or the whole card."""
        card = self._card
        held = [*self._foreign_vgpus(), *self._foreign_instances(), *self._unseen]
        held += [
            Holding(address, Place("VF", "VF", position=offers.vf_position(number)))
            for number, address in card.foreign_vfs().items()
        ]
        # Each running vGPU shows as a process too.
        tenants = any(self._live.values()) or any(u.place.offer == CONTAINER for u in self._ours)
        # The users of a MIG instance have the card's node too, but only their instance's share.
        if (self.users and not self._status.mig) or (self._status.processes and not tenants):
            held.append(Holding(card.address, Place("process of the host", "host")))
        if self._foreign_passthrough:
            mode = offers.Handback.VARIANT if card.is_on_variant() else offers.Handback.PROBE
            held.append(Holding(card.address, offers.whole_card(self.product, mode=mode).at()))
        return held

    def hides_mig(self) -> bool:
        """Return whether the card supports MIG, but no profile is known while the mode is off."""
        return self._status.mig is False and not any(
            each.mode == MIG for each in self.partition_offers
        )

    def _mig_counters(self) -> Counter[str]:
        """Return the card's MIG counters.

        A place stored by an older release does not draw on media engines, so the engines of such
        units of ours are taken off the totals.
        """
        counters = Counter(offers.mig_counters(self._layout.profiles))
        draws = {offers.mig_name(each): offers.mig_draws(each) for each in self._layout.profiles}
        for unit in self._ours:
            needed = Counter(draws.get(offers.mig_name_of(unit.place) or "", {}))
            counters.subtract(needed - Counter(unit.place.draws))
        return counters

    def _visible_offers(self) -> list[Offer]:
        """Return the offers of the vGPU types, or else MIG profiles, that the card shows now."""
        types, profiles = self._vgpu_types(), {each.id: each for each in self._layout.profiles}
        slices = offers.card_slices(profiles.values())
        if not types:  # Plain MIG instances need CUDA, which the vGPU host driver lacks.
            return [offers.mig_instance(self.product, each, slices) for each in profiles.values()]
        handle_type = self._handle_type()
        vfs = [] if None in self._parents else list(self._card.vf_addresses())
        sliced = [kind for kind in types if kind.profile is None and kind.limit]
        self._count_time_sliced(sliced)
        found = [
            offers.time_sliced(self.product, kind, handle_type, vfs)
            for kind in sorted(sliced, key=lambda kind: (kind.framebuffer_mb, kind.id))
        ]
        backed = (
            offers.mig_backed(
                self.product, kind, handle_type, profiles[kind.profile], len(vfs), slices
            )
            for kind in types
            if kind.profile in profiles
        )
        return found + [offer for offer in backed if offer.positions]

    def _vgpu_types(self) -> Sequence[VgpuType]:
        """Return the vGPU types from NVML, or else from the first function that lists any."""
        if self._status.types:
            return self._status.types
        return next(filter(None, (each.types() for each in self._parents.values())), [])

    def _handle_type(self) -> str:
        """Return whether the card's vGPUs have MDEV or PCI handles.

        Until the VFs are enabled, no file tells. PCI is the safe guess, as Nova is not shown it.
        """
        seen = [parent.handle_type for parent in self._parents.values()]
        seen += [offer.handle_type for offer in self._last.offers if offer.name.startswith(PREFIX)]
        if seen:
            return seen[0]
        return PCI if self._card.host.exists(VFIO_VARIANT) else MDEV

    def _count_time_sliced(self, types: Sequence[VgpuType]) -> None:
        """Set the counter of each frame buffer size, and note the vGPUs that sysfs does not list.

        A type's limit is the physical card's, so it is never added up over VFs.
        """
        limits: dict[str, int] = {}
        for kind in types:
            mode = offers.size_mode(kind)
            limits[mode] = min(kind.limit, limits.get(mode, kind.limit))
        modes = {f"{PREFIX}{kind.id}": offers.size_mode(kind) for kind in types}
        live = Counter(modes.get(k) for each in self._live.values() for k in each.values())
        own = self._parents.get(None)
        if isinstance(own, MdevParent):
            shown = sorted(own.available().items(), key=lambda item: item[1])
            free = {modes[kind]: count for kind, count in shown if count and kind in modes}
            if not live and len(free) == 1 and len(limits) > 1:
                # An idle card would show every size, so it has vGPUs that sysfs does not list.
                [(mode, count)] = free.items()
                place = Place("unseen vGPU", mode, {mode: 1})
                self._unseen = [Holding(f"unseen-{n}", place) for n in range(limits[mode] - count)]
            else:
                limits.update({mode: count + live[mode] for mode, count in free.items()})
        elif own:  # A lone VF, which is itself the one vGPU.
            limits = dict.fromkeys(limits, 1)
        elif live and not self._status.types and self._handle_type() == PCI:
            # On a busy card, the list of creatable types shows only that one more fits.
            limits = {m: max(self._last.counters.get(m, 0), live[m] + 1) for m in limits}
        self.counters.update(limits)

    def _with_hidden_offers(self, shown: list[Offer]) -> list[Offer]:
        """Return `shown`, plus the earlier offers that the card's present state is hiding."""
        status = self._status
        busy_or_off = any(self._live.values()) or not self._parents
        hides_all = self.is_away or (self.status is None and busy_or_off)
        hides_mig = status.mig is False and not self._layout.profiles
        names = {WHOLE, CONTAINER, *(offer.name for offer in shown)}
        hidden = [
            offer
            for offer in self._last_offers()
            if offer.name not in names and (hides_all or (hides_mig and offer.mode == MIG))
        ]
        if self._parents:  # A new kernel may have switched the vGPUs between mdev and VFIO.
            kind = self._handle_type()
            hidden = [
                replace(offer, handle_type=kind, unmanaged=kind == PCI)
                for offer in hidden
                if offer.name.startswith(PREFIX)
            ]
        return shown + hidden

    def _last_offers(self) -> list[Offer]:
        """Return the previous offers, with the MIG profiles that were known but not offered."""
        known = (each.offer for each in self._last.not_offered if each.offer.mode == MIG)
        return [*self._last.offers, *known]

    def _foreign_vgpus(self) -> Iterator[Holding]:
        """Yield a holding for each existing vGPU that is not one of our units."""
        known = {offer.name: offer for offer in self.partition_offers}
        uuids = {unit.uuid for unit in self._ours}
        for vf, live in self._live.items():
            here = (unit for unit in self._ours if offers.vf_number(unit.place.position) == vf)
            mine = {(self._parents[vf].name(unit.uuid), unit.place.offer) for unit in here}
            position = None if vf is None else offers.vf_position(vf)
            for name, kind in live.items():
                if (name, kind) in mine or name in uuids:
                    continue
                offer = known.get(kind)
                # The slices of a MIG-backed one are counted with its instance.
                draws = offer.draws if offer and offer.mode != MIG else {}
                yield Holding(name, Place(kind, offer.mode if offer else kind, draws, position))

    def _foreign_instances(self) -> Iterator[Holding]:
        """Yield a holding for each existing MIG instance that is not one of our units."""
        profiles = {each.id: each for each in self._layout.profiles}
        places = (unit.place for unit in self._ours)
        mine = {(offers.mig_name_of(place), offers.first_slice(place)) for place in places}
        for each in self._layout.instances:
            profile = profiles.get(each.profile)
            name = offers.mig_name(profile) if profile else MIG
            if (name, each.start) not in mine:
                draws = offers.mig_draws(profile) if profile else {}
                place = Place(name, MIG, draws, offers.slice_position(each.start, each.size))
                yield Holding(each.uuid or f"GPU instance {each.id}", place)
