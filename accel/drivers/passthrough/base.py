"""The base class of the drivers that pass PCI functions through with VFIO."""

from abc import abstractmethod
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import ClassVar

from oslo_config import cfg

from accel.drivers.contract.driver import Declined, Driver, DriverError, Missing, Unsuitable
from accel.drivers.contract.full_host import FullHost
from accel.drivers.contract.storage import StorageDriver
from accel.drivers.host_access import pci, usage
from accel.drivers.passthrough import candidates, options, vfio_groups, xgmi
from accel.drivers.passthrough.candidates import PciCandidate
from accel.drivers.passthrough.places import GroupOrigin, OfferName, address_of, require_same_ids
from accel.model.devices.drives import STORAGE_CLASSES
from accel.model.handles import PCI, Handle, PciAddress, pci_handle
from accel.model.hardware import Deployable, Device, Holding, Offer, Place, Position, Unit


@dataclass(frozen=True)
class OfferSpec:
    """The resource class, traits and tags with which a function is offered."""

    resource_class: str
    traits: tuple[str, ...] = ()
    physical_network: str | None = None
    managed: bool = True
    """False if the operator chooses its driver, so that neither accel nor libvirt may move it."""
    ignored_tags: tuple[str, ...] = ()
    keep_data: bool = False
    """True if each owner of a storage controller may get the data that the last one left."""


class PassthroughDriver(Driver):
    """Offers PCI functions. A subclass says which, and as what, in `offer_spec`.

    A deployable is one IOMMU group. A device is one such group, or a PF with its VFs' groups.
    """

    host: FullHost
    options: ClassVar[Mapping[str, Sequence[cfg.Opt]]] = {"pci": options.SHARED}
    device_type: ClassVar[str]
    vendor_prefix: ClassVar[str] = ""
    allow_list: ClassVar[str] = "this driver's table"
    """The name, for messages, of the option or table that `offer_spec` consults."""

    @abstractmethod
    def offer_spec(self, candidate: PciCandidate) -> OfferSpec | None:
        """Return how to offer a function, or None if it is not this driver's."""

    def offers_vfs(self, card: PciCandidate) -> bool:
        """Return whether the card's VFs, if it has any, are offered as its deployables."""
        return False

    def why_refused(self, candidate: PciCandidate) -> str | None:
        """Return the subclass's own reason not to offer one of its functions, or None."""
        return None

    def check_before_bind(self, function: pci.Function, unit: Unit) -> Mapping[str, str]:
        """Raise if the function must not go to VFIO; else return extra details for its handle."""
        return {}

    def require_same_device(self, function: pci.Function, unit: Unit) -> None:
        """Raise Replaced if the function is not the hardware that the unit was placed on."""
        pci_ids = f"{function.read_id('vendor')}:{function.read_id('device')}"
        require_same_ids(function.address, pci_ids, unit)

    def erase(self, function: pci.Function, handle: Handle) -> None:
        """Erase the data that a reset leaves on the function. It may bind a host driver."""

    def type_of(self, card: PciCandidate) -> str:
        """Return the device type to report for the card."""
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
        if vfs := self._offered_vfs(card):
            return [each.address for each in vfs]
        return [each for each in card.function.group() if each != address]

    def inspect(self, address: str, ours: Sequence[Unit], last: Device | None) -> Device:
        card = PciCandidate.at(self.host, address)
        if not card.function.exists():
            raise Missing(f"{address} is not on the bus")
        held = {unit.deployable: unit for unit in ours}
        vfs = self._offered_vfs(card)
        if card.enables_every_vf() and (count := options.num_vfs(self.conf, address)):
            vfs = vfs[:count] + [vf for vf in vfs[count:] if vf.address in map(address_of, ours)]
        groups = self._iommu_groups(vfs or [card])
        # Either the PF or its VFs are offered. Offer nothing new while the other kind is bound.
        pf_group = card.function.group()
        pf_is_bound = any(address_of(unit) in pf_group for unit in ours)
        vf_is_bound = any(address_of(unit) not in pf_group for unit in ours)
        if (vfs and pf_is_bound) or (not vfs and vf_is_bound):
            groups = []

        found: dict[str, Deployable] = {}
        notes: dict[str, str] = {}
        refusals: list[Unsuitable] = []
        for members in groups:
            first = members[0].address if vfs else address
            name = f"{self.conf.host}_{first}"
            try:
                found[name] = self._describe_group(name, members, notes, is_ours=name in held)
            except Unsuitable as reason:
                notes[f"skipped {first}"] = str(reason)
                refusals.append(reason)
        for name, unit in held.items():
            # On VFIO a function hides facts, such as its interface, so keep its earlier offers.
            before = last and last.deployable(name)
            shape = before if before and before.offers else found.get(name)
            offers = tuple(replace(o, mode=unit.place.mode) for o in shape.offers) if shape else ()
            found[name] = Deployable(name=name, offers=offers)
        if not found:
            # Declined lets another driver have the device, so any other refusal comes first.
            raise min(refusals, key=lambda reason: isinstance(reason, Declined))
        return Device(
            address=address,
            type=self.type_of(card),
            vendor=self.vendor_prefix + card.vendor,
            model=card.product,
            numa_node=pci.numa_node(self.host, card.function.path),
            board_info={"product_id": card.product, "class": card.pci_class, **notes},
            deployables=tuple(found[name] for name in sorted(found)),
            links=xgmi.find_links(card, last),
        )

    def prepare(self, address: str, unit: Unit) -> Handle:
        card, function = pci.Function(self.host, address), pci.Function(self.host, address_of(unit))
        if not function.exists() and function.address != address:
            self._enable_vfs(card, unit)
        if not function.exists():
            raise DriverError(f"{function.address} is not on the bus")
        self.require_same_device(function, unit)
        members = _require_expected_group(function, unit)
        if not unit.handle:
            # The offer may be from before an upgrade or a reload.
            candidate = PciCandidate.at(self.host, function.address)
            if why := self._why_not_erased(candidate):
                raise Unsuitable(why)
        details = {**self.check_before_bind(function, unit), "iommu_group": " ".join(members)}
        origin = GroupOrigin.of(unit)
        vfio_groups.move_to_vfio(function, origin)

        if function.address in origin.unmanaged:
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
        # When Nova stops a guest, libvirt returns its function to the host's driver. The function
        # stays the guest's, uncleaned, and is restored to VFIO unless the host has begun to use it.
        function = pci.Function(self.host, address_of(unit))
        if function.exists():
            self.require_same_device(function, unit)
        return vfio_groups.is_ready_for_guest(function, GroupOrigin.of(unit))

    def require_unused(self, address: str, unit: Unit) -> None:
        function = pci.Function(self.host, address_of(unit))
        if function.exists():
            vfio_groups.require_closed(function)
            vfio_groups.require_unused_by_host(function)

    def release(self, address: str, unit: Unit) -> None:
        function = pci.Function(self.host, address_of(unit))
        if not function.exists():
            if pci.Function(self.host, address).read_int("sriov_totalvfs"):
                return  # It is a VF that is not enabled, and so holds nothing.
            raise Missing(f"{function.address} is not on the bus")
        self.require_same_device(function, unit)
        vfio_groups.require_closed(function)
        # Without a handle it was never handed out, so its data is the operator's and stays.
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

    def _enable_vfs(self, card: pci.Function, unit: Unit) -> None:
        """Enable the card's VFs for a unit: as many as its handle records, or else `num_vfs`."""
        if card.read_int("sriov_totalvfs"):
            (vf,) = candidates.planned_vfs(PciCandidate.at(self.host, card.address), 1)
            require_same_ids(address_of(unit), f"{vf.vendor}:{vf.product}", unit)
        recorded = unit.handle.details.get("num_vfs") if unit.handle else None
        vfio_groups.enable_vfs(card, int(recorded or options.num_vfs(self.conf, card.address)))

    def _first_of_group(self, address: str, listed: Collection[str]) -> str:
        """Return the address that names the device of a listed function: its group's lowest.

        Unlisted functions in the same slot count too, so that the name survives changes to the
        allow-list.
        """
        try:
            members = pci.Function(self.host, address).group()
        except DriverError:
            return address  # Inspecting it will give the reason.
        return min(
            each for each in members if each in listed or candidates.same_slot(each, address)
        )

    def _offered_vfs(self, card: PciCandidate) -> list[PciCandidate]:
        """Return the card's enabled VFs, or else those that `[pci] num_vfs` will enable."""
        if not self.offers_vfs(card):
            return []
        if enabled := card.function.vfs():
            return [PciCandidate.at(self.host, vf.address) for vf in enabled.values()]
        count = min(
            options.num_vfs(self.conf, card.address), card.function.read_int("sriov_totalvfs")
        )
        return candidates.planned_vfs(card, count) if count else []

    def _iommu_groups(self, candidates: Sequence[PciCandidate]) -> list[list[PciCandidate]]:
        """Return the members of each IOMMU group that one of the candidates is in."""
        known = {each.address: each for each in candidates}
        groups = sorted({tuple(each.function.group()) for each in candidates})
        return [[known.get(a) or PciCandidate.at(self.host, a) for a in group] for group in groups]

    def _describe_group(
        self, name: str, members: Sequence[PciCandidate], notes: dict[str, str], *, is_ours: bool
    ) -> Deployable:
        """Return the deployable for an IOMMU group, or raise Unsuitable if none of it is offered.

        It adds entries for `board_info` to `notes`. With `is_ours`, accel has a unit in it.
        """
        if why := members[0].function.why_unassignable():
            raise Unsuitable(why)
        specs = self._specs_of_group(members)
        listed = [each for each in members if each.address in specs]
        refused = {each.address: why for each in listed if (why := self._why_not_offered(each))}
        if not is_ours:  # A unit that has been handed out is still described, and restored.
            refused |= {each.address: why for each in listed if (why := self._why_not_erased(each))}
        if len(refused) == len(listed):
            raise Unsuitable(refused[listed[0].address])
        for each in members:
            # Whoever has the group can open all of its members that are on VFIO.
            if not is_ours and each.function.on_vfio() and (why := self._why_not_erased(each)):
                raise Unsuitable(why)
        use = next(filter(None, (usage.why_host_needs(each.function) for each in members)), None)
        if use and not is_ours:
            raise Unsuitable(use)
        notes.update({f"skipped {address}": why for address, why in refused.items()})
        if ignored := sorted({tag for spec in specs.values() for tag in spec.ignored_tags}):
            notes["ignored_tags"] = ", ".join(ignored)
        if any(spec.keep_data for spec in specs.values()):
            notes["keep_data"] = "yes"

        origin = GroupOrigin(
            prebound=[each.address for each in members if each.function.on_vfio()],
            companions=[each.address for each in members if each.address not in specs],
            unmanaged=[address for address, spec in specs.items() if not spec.managed],
        )
        offered = [(each, specs[each.address]) for each in listed if each.address not in refused]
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
                card_share=self._card_share(function),
            )
            offers[name] = replace(
                offer,
                positions=(*offer.positions, Position(function.address)),
                traits=tuple(trait for trait in offer.traits if trait in spec.traits),
            )
        return tuple(offers.values())

    def _card_share(self, function: PciCandidate) -> float | None:
        """Return the part of a card that a GPU's or accelerator's function is, or else None."""
        if not function.pci_class.startswith(candidates.CARD_CLASSES):
            return None
        if function.pf is None:
            return 1
        enabled = pci.Function(self.host, function.pf).read_int("sriov_numvfs")
        return 1 / (enabled or options.num_vfs(self.conf, function.pf) or 1)

    def _specs_of_group(self, members: Sequence[PciCandidate]) -> dict[str, OfferSpec]:
        """Return the OfferSpec of each listed member, by address, or raise if the group is unfit.

        Companions, the unlisted members that do not block the group, are left out.
        """
        specs = {each.address: spec for each in members if (spec := self.offer_spec(each))}
        if not specs:
            raise Declined(f"{members[0].address} is not in {self.allow_list}")
        unlisted = [
            address
            for address in pci.Function(self.host, next(iter(specs))).group_blockers()
            if address not in specs
            and not any(
                vfio_groups.is_companion(pci.Function(self.host, address), t) for t in specs
            )
        ]
        if unlisted:
            raise Unsuitable(
                f"it shares its IOMMU group with {', '.join(unlisted)}, "
                f"which {self.allow_list} leaves out"
            )
        # sysfs does not show that an unmanaged member is handed out, so releasing a managed one
        # could return their group to the host too early.
        if len({spec.managed for spec in specs.values()}) > 1:
            raise Unsuitable(f"{', '.join(specs)} share an IOMMU group, but differ in `managed`")
        # Another device's lock would not cover them, and a guest never gets a PF with VFs.
        if len({each.pf for each in members}) > 1:
            addresses = ", ".join(each.address for each in members)
            raise Unsuitable(f"{addresses} share an IOMMU group, but are not VFs of one PF")
        return specs

    def _why_not_erased(self, candidate: PciCandidate) -> str | None:
        """Return why a storage controller would pass one owner's data to the next, or None."""
        if not candidate.pci_class.startswith(STORAGE_CLASSES):
            return None
        spec = self.offer_spec(candidate)
        if spec and (spec.keep_data or isinstance(self, StorageDriver)):
            return None
        return (
            f"{candidate.address} is a storage controller, and would not be erased between "
            'owners; list it in [nvme] device_spec, or in [pci] device_spec with "keep_data": "yes"'
        )

    def _why_not_offered(self, candidate: PciCandidate) -> str | None:
        """Return why a listed function cannot be offered, such as a missing IOMMU, or None."""
        address, function = candidate.address, candidate.function
        # A VF that is yet to be enabled will have a reset, as SR-IOV demands.
        planned = not function.exists()
        present = pci.Function(self.host, str(candidate.pf)) if planned else function
        if not present.has_iommu_group():
            return f"{address} has no IOMMU group; enable the IOMMU"
        if planned:
            wanted = options.num_vfs(self.conf, present.address)
            total = present.read_int("sriov_totalvfs")
            if wanted > total:
                return f"[pci] num_vfs asks for {wanted} VFs, but {present.address} has {total}"
            if present.driver() is None or present.on_vfio():
                return f"{present.address} needs its host driver to enable VFs"
        elif options.num_vfs(self.conf, address):
            return f"[pci] num_vfs names {address}, but this driver can enable no VFs on it"
        elif not function.can_reset():
            waived = self.conf.pci.allow_without_reset
            if address not in waived and candidate.pf not in waived:
                return f"{address} cannot be reset between owners; see [pci] allow_without_reset"
        return self.why_refused(candidate)


def _require_expected_group(function: pci.Function, unit: Unit) -> list[str]:
    """Return the members of the function's IOMMU group, or raise if it has unexpected ones.

    Enabling VFs, or a reboot, can add members that were not there when the unit was placed.
    """
    if not function.has_iommu_group():
        raise DriverError(f"{function.address} has no IOMMU group; enable the IOMMU")
    members = function.group()
    if unit.handle:
        recorded = unit.handle.details.get("iommu_group")
        expected = members if recorded is None else recorded.split()
    else:
        # A place has an owner only if its group was known to have several members.
        expected = members if unit.place.owner else [function.address]
    if strangers := sorted({*members} - {*expected}):
        raise DriverError(f"{function.address} shares its IOMMU group with {', '.join(strangers)}")
    return members
