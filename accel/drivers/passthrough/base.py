"""What the passthrough drivers have in common: all but which functions they offer, and as what."""

from abc import abstractmethod
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import ClassVar

from oslo_config import cfg

from accel.drivers.contract.driver import Declined, Driver, DriverError, Missing, Unsuitable
from accel.drivers.contract.full_host import FullHost
from accel.drivers.contract.storage import StorageDriver
from accel.drivers.host_access import pci, usage
from accel.drivers.passthrough import candidates, options, vfio_groups
from accel.drivers.passthrough.candidates import PciCandidate
from accel.drivers.passthrough.places import GroupOrigin, OfferName, address_of, require_same_ids
from accel.model.devices.drives import STORAGE_CLASSES
from accel.model.handles import PCI, Handle, PciAddress, pci_handle
from accel.model.hardware import Deployable, Device, Holding, Offer, Place, Position, Unit


@dataclass(frozen=True)
class OfferSpec:
    """What a function is offered as."""

    resource_class: str
    traits: tuple[str, ...] = ()
    physical_network: str | None = None
    managed: bool = True
    """False if the operator chooses its driver, so that neither accel nor libvirt may move it."""
    ignored_tags: tuple[str, ...] = ()
    keep_data: bool = False
    """The operator wants each owner of a storage controller to get what the last one left."""


class PassthroughDriver(Driver):
    """A deployable is one IOMMU group. A device is one such group, or a PF with its VFs'."""

    host: FullHost
    options: ClassVar[Mapping[str, Sequence[cfg.Opt]]] = {"pci": options.SHARED}
    device_type: ClassVar[str]
    vendor_prefix: ClassVar[str] = ""
    allow_list: ClassVar[str] = "this driver's table"
    """What `terms` goes by, as reasons name it."""

    @abstractmethod
    def offer_spec(self, candidate: PciCandidate) -> OfferSpec | None:
        """None if the function is not this driver's to offer."""

    def offers_vfs(self, card: PciCandidate) -> bool:
        """Whether its VFs, if it has any, are offered as its deployables."""
        return False

    def why_refused(self, candidate: PciCandidate) -> str | None:
        """A reason of the driver's own not to offer a function that it has terms for."""
        return None

    def check_before_bind(self, function: pci.Function, unit: Unit) -> Mapping[str, str]:
        """Refuse a function that is about to be taken, or give details for its handle."""
        return {}

    def require_same_device(self, function: pci.Function, unit: Unit) -> None:
        """Refuse a function that shows itself not to be the unit's. It changes nothing."""
        require_same_ids(
            function.address, f"{function.read_id('vendor')}:{function.read_id('device')}", unit
        )

    def erase(self, function: pci.Function, handle: Handle) -> None:
        """Remove what a reset leaves. It may bind a host driver to do so."""

    def type_of(self, card: PciCandidate) -> str:
        return self.device_type

    def scan(self) -> Sequence[str]:
        found = [PciCandidate.at(self.host, name) for name in self.host.names(pci.DEVICES)]
        cards = {each.address for each in found if self.offers_vfs(each)}
        listed = {each.address for each in found if each.pf not in cards and self.offer_spec(each)}
        firsts = {self._first_of_group(address, listed) for address in listed}
        with_vfs = (
            address
            for address in cards
            if options.num_vfs(self.conf, address) or pci.Function(self.host, address).vfs()
        )
        return sorted({*firsts, *with_vfs})

    def parts(self, address: str) -> Sequence[str]:
        card = PciCandidate.at(self.host, address)
        if vfs := self._vfs(card):
            return [each.address for each in vfs]
        return [each for each in card.function.group() if each != address]

    def inspect(self, address: str, ours: Sequence[Unit], last: Device | None) -> Device:
        card = PciCandidate.at(self.host, address)
        if not card.function.exists():
            raise Missing(f"{address} is not on the bus")
        held = {unit.deployable: unit for unit in ours}
        vfs, whole = self._vfs(card), card.function.group()
        if card.enables_every_vf() and (count := options.num_vfs(self.conf, address)):
            vfs = vfs[:count] + [vf for vf in vfs[count:] if vf.address in map(address_of, ours)]
        # A PF that is handed out has no VFs, and one whose VFs are is not handed out.
        groups = self._groups(vfs or [card])
        if any((address_of(unit) in whole) == bool(vfs) for unit in ours):
            groups = []

        found: dict[str, Deployable] = {}
        notes: dict[str, str] = {}
        refusals: list[Unsuitable] = []
        for members in groups:
            first = members[0].address if vfs else address
            name = f"{self.conf.host}_{first}"
            try:
                found[name] = self._deployable(name, members, notes, is_ours=name in held)
            except Unsuitable as reason:
                notes[f"skipped {first}"] = str(reason)
                refusals.append(reason)
        for name, unit in held.items():
            # Off its host driver, a function no longer shows all that its offer went by.
            before = last and last.deployable(name)
            shape = before if before and before.offers else found.get(name)
            offers = tuple(replace(o, mode=unit.place.mode) for o in shape.offers) if shape else ()
            found[name] = Deployable(name=name, offers=offers)
        if not found:
            raise min(refusals, key=lambda reason: isinstance(reason, Declined))
        return Device(
            address=address,
            type=self.type_of(card),
            vendor=self.vendor_prefix + card.vendor,
            model=card.product,
            numa_node=pci.numa_node(self.host, card.function.path),
            board_info={"product_id": card.product, "class": card.pci_class, **notes},
            deployables=tuple(found[name] for name in sorted(found)),
        )

    def prepare(self, address: str, unit: Unit) -> Handle:
        card, function = pci.Function(self.host, address), pci.Function(self.host, address_of(unit))
        known = unit.handle.details if unit.handle else {}
        if not function.exists() and function.address != address:
            if card.read_int("sriov_totalvfs"):
                (vf,) = candidates.planned_vfs(PciCandidate.at(self.host, address), 1)
                require_same_ids(function.address, f"{vf.vendor}:{vf.product}", unit)
            vfio_groups.enable_vfs(
                card, int(known.get("num_vfs") or options.num_vfs(self.conf, address))
            )
        if not function.exists():
            raise DriverError(f"{function.address} is not on the bus")
        self.require_same_device(function, unit)
        if self.host.link(f"{function.path}/iommu_group") is None:
            raise DriverError(f"{function.address} has no IOMMU group; enable the IOMMU")

        # New VFs, or a reboot, can give a group members that nobody has reckoned with.
        members = function.group()
        if unit.handle:
            expected = known["iommu_group"].split() if "iommu_group" in known else members
        else:
            expected = members if unit.place.owner else [function.address]
        if strangers := sorted({*members} - {*expected}):
            raise DriverError(
                f"{function.address} shares its IOMMU group with {', '.join(strangers)}"
            )
        # Its offer may be from before an upgrade or a reload.
        if not unit.handle and (
            why := self._unerased(PciCandidate.at(self.host, function.address))
        ):
            raise Unsuitable(why)
        details = {**self.check_before_bind(function, unit), "iommu_group": " ".join(members)}
        found = GroupOrigin.of(unit)
        vfio_groups.move_to_vfio(function, found)

        if function.address in found.unmanaged:
            details["managed"] = "no"
        if self.host.link(f"{function.path}/physfn") == address:
            details["num_vfs"] = str(card.read_int("sriov_numvfs"))
        handle = pci_handle(function.address, **details)
        network = OfferName.of(unit).physical_network
        if unit.handle:
            network = unit.handle.info.get("physical_network", network)
        info = {**handle.info, "physical_network": network} if network else handle.info
        return replace(handle, info=info)

    def verify(self, address: str, unit: Unit) -> bool:
        function = pci.Function(self.host, address_of(unit))
        if function.exists():
            self.require_same_device(function, unit)
        return vfio_groups.is_ready_for_guest(function, GroupOrigin.of(unit))

    def release(self, address: str, unit: Unit) -> None:
        function = pci.Function(self.host, address_of(unit))
        if not function.exists():
            if pci.Function(self.host, address).read_int("sriov_totalvfs"):
                return  # It is a VF that is not enabled, and so holds nothing.
            raise Missing(f"{function.address} is not on the bus")
        self.require_same_device(function, unit)
        vfio_groups.require_closed(function)
        # Without a handle nobody has had it, and what it holds is still the operator's.
        if unit.handle:
            vfio_groups.require_unused_by_host(function)
            vfio_groups.reset(function, GroupOrigin.of(unit))
            self.erase(function, unit.handle)
        vfio_groups.return_to_host(function, GroupOrigin.of(unit))

    def locate(self, address: str, deployable: Deployable, handle: Handle) -> Place:
        if handle.type != PCI:
            raise DriverError(f"it is a {handle.type} handle, and {address} is offered whole")
        position = Position(str(PciAddress.of(handle.info)))
        for offer in deployable.offers:
            if position in offer.positions:
                return offer.at(position)
        raise DriverError(f"{deployable.name} does not offer {position.name}")

    def _first_of_group(self, address: str, listed: Collection[str]) -> str:
        """The card's other functions count, so that a device's address outlasts the list."""
        try:
            members = pci.Function(self.host, address).group()
        except DriverError:
            return address  # Inspecting it will give the reason.
        return min(
            each for each in members if each in listed or candidates.same_slot(each, address)
        )

    def _vfs(self, card: PciCandidate) -> list[PciCandidate]:
        if not self.offers_vfs(card):
            return []
        if enabled := card.function.vfs():
            return [PciCandidate.at(self.host, vf.address) for vf in enabled.values()]
        count = min(
            options.num_vfs(self.conf, card.address), card.function.read_int("sriov_totalvfs")
        )
        return candidates.planned_vfs(card, count) if count else []

    def _groups(self, candidates: Sequence[PciCandidate]) -> list[list[PciCandidate]]:
        known = {each.address: each for each in candidates}
        groups = sorted({tuple(each.function.group()) for each in candidates})
        return [[known.get(a) or PciCandidate.at(self.host, a) for a in group] for group in groups]

    def _deployable(
        self, name: str, members: Sequence[PciCandidate], notes: dict[str, str], *, is_ours: bool
    ) -> Deployable:
        """Raises Unsuitable if nothing of the group is offered. `notes` go into `board_info`."""
        if why := members[0].function.why_unassignable():
            raise Unsuitable(why)
        terms = self._terms_of_group(members)
        listed = [each for each in members if each.address in terms]
        refused = {each.address: why for each in listed if (why := self._objection(each))}
        if not is_ours:  # A unit that has been handed out is still described, and restored.
            refused |= {each.address: why for each in listed if (why := self._unerased(each))}
        if len(refused) == len(listed):
            raise Unsuitable(refused[listed[0].address])
        for each in members:
            # Whoever has the group can open all of its members that are on VFIO.
            if not is_ours and each.function.on_vfio() and (why := self._unerased(each)):
                raise Unsuitable(why)
        use = next(filter(None, (usage.why_host_needs(each.function) for each in members)), None)
        if use and not is_ours:
            raise Unsuitable(use)
        notes.update({f"skipped {address}": why for address, why in refused.items()})
        if ignored := sorted({tag for its in terms.values() for tag in its.ignored_tags}):
            notes["ignored_tags"] = ", ".join(ignored)
        if any(its.keep_data for its in terms.values()):
            notes["keep_data"] = "yes"

        origin = GroupOrigin(
            prebound=[each.address for each in members if each.function.on_vfio()],
            companions=[each.address for each in members if each.address not in terms],
            unmanaged=[address for address, its in terms.items() if not its.managed],
        )
        offered = [(each, terms[each.address]) for each in listed if each.address not in refused]
        offers = self._build_offers(offered, origin, one_owner=len(members) > 1)
        if is_ours:
            return Deployable(name=name, offers=offers)
        foreign = []
        if any(usage.is_open_in_guest(each.function) for each in members):
            foreign = [Holding(p.name, offer.at(p)) for offer in offers for p in offer.positions]
        held = usage.why_held(self.host, (each.function for each in members))
        return Deployable(name=name, offers=offers, foreign=tuple(foreign), closed=held)

    def _build_offers(
        self,
        functions: Sequence[tuple[PciCandidate, OfferSpec]],
        origin: GroupOrigin,
        *,
        one_owner: bool,
    ) -> tuple[Offer, ...]:
        """Return one offer for each product and physical network among a group's functions.

        An offer has a position for each of its functions, and the traits that they all share.
        """
        offers: dict[OfferName, Offer] = {}
        for function, spec in functions:
            name = OfferName(f"{function.vendor}:{function.product}", spec.physical_network or "")
            product = self.host.pci_name(function.vendor, function.product)
            offer = offers.get(name) or Offer(
                name=name.encode(),
                resource_class=spec.resource_class,
                handle_type=PCI,
                traits=spec.traits,
                mode=origin.encode(),
                one_owner=one_owner,
                unmanaged=bool(origin.unmanaged),
                display_name=name.with_network(product) if product else "",
            )
            offers[name] = replace(
                offer,
                positions=(*offer.positions, Position(function.address)),
                traits=tuple(trait for trait in offer.traits if trait in spec.traits),
            )
        return tuple(offers.values())

    def _terms_of_group(self, members: Sequence[PciCandidate]) -> dict[str, OfferSpec]:
        """By address. It leaves out companions: unlisted members that are in nobody's way."""
        terms = {each.address: its for each in members if (its := self.offer_spec(each))}
        if not terms:
            raise Declined(f"{members[0].address} is not in {self.allow_list}")
        unlisted = [
            address
            for address in pci.Function(self.host, next(iter(terms))).group_blockers()
            if address not in terms
            and not any(
                vfio_groups.is_companion(pci.Function(self.host, address), t) for t in terms
            )
        ]
        if unlisted:
            raise Unsuitable(
                f"it shares its IOMMU group with {', '.join(unlisted)}, "
                f"which {self.allow_list} leaves out"
            )
        # Nothing shows that an unmanaged member is handed out, so its group could be given back.
        if len({its.managed for its in terms.values()}) > 1:
            raise Unsuitable(f"{', '.join(terms)} share an IOMMU group, but differ in `managed`")
        # Another device's lock would not cover them, and a guest never gets a PF with VFs.
        if len({each.pf for each in members}) > 1:
            addresses = ", ".join(each.address for each in members)
            raise Unsuitable(f"{addresses} share an IOMMU group, but are not VFs of one PF")
        return terms

    def _unerased(self, candidate: PciCandidate) -> str | None:
        """Why a function would hand one owner's data to the next."""
        if not candidate.pci_class.startswith(STORAGE_CLASSES):
            return None
        terms = self.offer_spec(candidate)
        if terms and (terms.keep_data or isinstance(self, StorageDriver)):
            return None
        return (
            f"{candidate.address} is a storage controller, and would not be erased between "
            'owners; list it in [nvme] device_spec, or in [pci] device_spec with "keep_data": "yes"'
        )

    def _objection(self, candidate: PciCandidate) -> str | None:
        address, function = candidate.address, candidate.function
        # A VF that is yet to be enabled will have a reset, as SR-IOV demands.
        planned = not function.exists()
        present = pci.Function(self.host, str(candidate.pf)) if planned else function
        if self.host.link(f"{present.path}/iommu_group") is None:
            return f"{address} has no IOMMU group; enable the IOMMU"
        if planned:
            wanted, total = (
                options.num_vfs(self.conf, present.address),
                present.read_int("sriov_totalvfs"),
            )
            if wanted > total:
                return f"[pci] num_vfs asks for {wanted} VFs, but {present.address} has {total}"
            if present.driver() is None or present.on_vfio():
                return f"{present.address} needs its host driver to enable VFs"
        elif options.num_vfs(self.conf, address):
            return f"[pci] num_vfs names {address}, but this driver can enable no VFs on it"
        elif not function.can_reset() and {address, candidate.pf}.isdisjoint(
            self.conf.pci.allow_without_reset
        ):
            return f"{address} cannot be reset between owners; see [pci] allow_without_reset"
        return self.why_refused(candidate)
