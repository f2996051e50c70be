"""Offers each region of a DFL card, programs it on demand and hands out its VFs."""

import re
import uuid
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import ClassVar

from oslo_config import cfg

from accel.drivers.contract.driver import Driver, DriverError, InUse, Unsuitable, trait
from accel.drivers.contract.full_host import FullHost
from accel.drivers.host_access import pci
from accel.drivers.intel_fpga.card import (
    HOST_DRIVER,
    OPEN_FPGA_STACK,
    OUT_OF_TREE_REASON,
    DflCard,
    feature_paths,
    is_handed_out,
    sibling_pfs,
)
from accel.drivers.intel_fpga.gbs_checks import require_region_image, sets_user_clocks
from accel.drivers.intel_fpga.profile_rules import WHOLE_REGION
from accel.model.handles import PCI, Handle, PciAddress, pci_handle
from accel.model.hardware import Deployable, Device, Holding, Image, Offer, Place, Position, Unit

MODELS = {
    ("8086", "09c4"): "PAC_ARRIA10",
    ("8086", "0b2b"): "PAC_D5005",
    ("8086", "0b30"): "PAC_N3000",
    ("8086", "bcbd"): "INTEGRATED",
    ("8086", "bcc0"): "INTEGRATED",
    ("8086", OPEN_FPGA_STACK): "OFS",
    ("1c2c", "1000"): "N5010",
    ("1c2c", "1001"): "N5011",
}


class IntelFpgaDriver(Driver):
    """`intel_fpga_driver`: each region is a deployable, and a unit is one or all of its VFs."""

    host: FullHost
    options: ClassVar = {
        "intel_fpga": [
            cfg.ListOpt(
                "preprogrammed",
                item_type=pci.AddressType(),
                default=[],
                help="The PCI addresses of cards that take no bitstreams. Each of their regions "
                "offers the function that it shows.",
            )
        ]
    }

    def scan(self) -> Sequence[str]:
        functions = (pci.Function(self.host, name) for name in self.host.names(pci.DEVICES))
        return [each.address for each in functions if _may_be_card(each)]

    def parts(self, address: str) -> Sequence[str]:
        pf = pci.Function(self.host, address)
        return [each.address for each in (*pf.vfs().values(), *sibling_pfs(pf))]

    def inspect(self, address: str, ours: Sequence[Unit], last: Device | None) -> Device:
        card = DflCard(self.host, address)
        ports = card.port_count()
        if not ports:
            raise Unsuitable("it has no region to program")
        if card.total_vfs < ports and not card.out_of_tree:
            # The PF would give a guest the management engine, and with it the flash.
            raise Unsuitable("it has no VF for each region; enable SR-IOV in the firmware")
        vendor, product = card.pf.read_id("vendor"), card.pf.read_id("device")
        model = MODELS.get((vendor, product), product)
        base = f"{self.conf.host}_{address}"
        names = [base] if ports == 1 else [f"{base}_port{port}" for port in range(ports)]
        regions = [
            _describe_region(card, name, model, [unit for unit in ours if unit.deployable == name])
            for name in names
        ]
        if address in self.conf.intel_fpga.preprogrammed:
            regions = [_as_preprogrammed(region) for region in regions]
        return Device(
            address=address,
            type="FPGA",
            vendor=f"0x{vendor}",
            model=model,
            numa_node=pci.numa_node(self.host, card.pf.path),
            board_info={"product_id": product, "interface": card.interface()},
            deployables=tuple(regions),
        )

    def runs(self, address: str, deployable: str, image: Image) -> bool:
        card, port = self._bound_card(address), _port_number(deployable)
        return card.read_back_function_id(port) == image.function_id

    def load(self, address: str, deployable: str, image: Image, file: Path) -> None:
        card, port = self._card_for_image(address, image, file), _port_number(deployable)
        before = card.function_id(port)
        if sets_user_clocks(image, file):
            card.program_with_clocks(port, file)
        else:
            card.program(port, file, image.payload_offset)
        _require_function(card.read_back_function_id(port), image, before)

    def reload(self, address: str, unit: Unit, image: Image, file: Path) -> None:
        """Program the region for its only owner, even while that owner's guest has it open.

        With the port on a guest's VF, the host can read back only the engine's state.
        """
        card, port = self._card_for_image(address, image, file), _port_number(unit.deployable)
        before = card.function_id(port)
        try:
            super().reload(address, unit, image, file)
        except InUse:
            if sets_user_clocks(image, file) or not self.verify(address, unit):
                raise
            card.program(port, file, image.payload_offset, owner_vfs=_vf_numbers(unit))
            card.require_operating()
            if card.shared:
                _require_function(card.read_back_function_id(port), image, before)

    def prepare(self, address: str, unit: Unit) -> Handle:
        card, port = self._bound_card(address), _port_number(unit.deployable)
        function = card.read_back_function_id(port)
        wanted = unit.place.image.function_id if unit.place.image else unit.place.function_id
        if wanted not in (None, function):
            raise DriverError(f"the region no longer shows function {wanted}")
        card.enable_vfs()
        vf = card.pf.vf(_vf_numbers(unit)[0])
        if vf is None:
            raise DriverError(f"{address} accepted the request for VFs but made none")
        # It may have lost power since the first look. A loss from here on takes the VF with it.
        if card.function_id(port) not in (None, function):
            raise DriverError(f"the region no longer shows function {function}")
        card.require_closed([vf])
        vf.bind_vfio_alone()
        # With its VF on VFIO, the host may no longer see the function.
        return pci_handle(vf.address, function_id=function)

    def locate(self, address: str, deployable: Deployable, handle: Handle) -> Place:
        card, function = DflCard(self.host, address), str(PciAddress.of(handle.info))
        if not deployable.offers:
            raise DriverError(f"{address} has no region {deployable.name}")
        # On a card without VFs, Cyborg hands out the PF. Its owner gets a VF instead.
        if function == address:
            whole = deployable.offers[-1]
            return whole.at(whole.positions[0])
        offer = deployable.offers[0]
        for position in offer.positions:
            vf = card.pf.vf(int(position.name.removeprefix("vf")))
            if vf and vf.address == function:
                return offer.at(position)
        raise DriverError(f"{function} is not a VF of this region")

    def verify(self, address: str, unit: Unit) -> bool:
        assert unit.handle is not None
        card, port = DflCard(self.host, address), _port_number(unit.deployable)
        vf = card.pf.vf(_vf_numbers(unit)[0])
        recorded = _recorded_function(unit)  # An imported handle has none.
        return (
            vf is not None
            and vf.address == str(PciAddress.of(unit.handle.info))
            and vf.on_vfio()
            and (recorded is None or card.function_id(port) in (None, recorded))
        )

    def require_unused(self, address: str, unit: Unit) -> None:
        card = DflCard(self.host, address)
        card.require_closed(card.vfs(_vf_numbers(unit)))

    def release(self, address: str, unit: Unit) -> None:
        card, port = DflCard(self.host, address), _port_number(unit.deployable)
        if not card.out_of_tree:
            card.require_host_driver()
        vfs = card.vfs(_vf_numbers(unit))
        card.require_closed(vfs)
        for vf in vfs:
            if card.shared or vf.can_reset():
                vf.reset()
            vf.unbind()
        if card.out_of_tree:
            return  # An imported unit. The card takes no new one until its driver is changed.
        card.read_back_function_id(port)
        if not any(map(is_handed_out, card.vfs(card.vf_numbers(port)))):
            card.reset_port(port)

    def _card_for_image(self, address: str, image: Image, file: Path) -> DflCard:
        """Return the card, or raise Unsuitable if the bitstream is not one for its regions."""
        require_region_image(image, file)
        card = self._bound_card(address)
        # The kernel leaves this check to its caller.
        if image.interface != card.interface():
            raise Unsuitable(
                f"bitstream {image.id} is built for interface {image.interface}, "
                f"but the region has {card.interface()}"
            )
        return card

    def _bound_card(self, address: str) -> DflCard:
        """Return the card, after making sure that it is bound to dfl-pci."""
        card = DflCard(self.host, address)
        card.require_host_driver()
        return card


def _require_function(shown: str, image: Image, before: str | None) -> None:
    """Raise DriverError unless `shown`, the function id read back, is the image's.

    `before` is the id from before the programming. It may be another tenant's, so the message does
    not reveal it.
    """
    if shown != image.function_id:
        secret = before in (None, shown) and uuid.UUID(shown).int
        found = "another function" if secret else f"function {shown}"
        raise DriverError(
            f"the region shows {found}, "
            f"not the {image.function_id} that bitstream {image.id} claims"
        )


def _may_be_card(function: pci.Function) -> bool:
    """Return whether a PCI function has a management engine, or the ids of a known card."""
    try:
        known = (function.read_id("vendor"), function.read_id("device")) in MODELS
        has_engine = feature_paths(function, "fme")
    except OSError:
        return function.driver() == HOST_DRIVER  # Inspecting it will give the reason.
    # A card's further PFs have the same ids, and no engine.
    return bool(has_engine) or (known and function.address.endswith(".0"))


def _describe_region(card: DflCard, name: str, model: str, ours: Sequence[Unit]) -> Deployable:
    """Return the deployable for one region, with its offers and its foreign VFs."""
    port, interface = _port_number(name), card.interface()
    traits = [
        trait("fpga_intel"),
        trait("fpga_intel", model),
        trait("fpga_region_intel", uuid.UUID(interface).hex),
    ]
    shown = card.function_id(port) or next(filter(None, map(_recorded_function, ours)), None)
    function = uuid.UUID(shown) if shown else None
    loaded = [trait("fpga_function_id_intel", function.hex)] if function and function.int else []
    traits += loaded

    cells = tuple(f"vf{number}" for number in card.vf_numbers(port))
    whole = Offer(
        name="region",
        resource_class="FPGA",
        handle_type=PCI,
        traits=(*traits, WHOLE_REGION),
        draws={"functions": len(cells)},
        positions=(Position(cells[0], cells),),
        interface=interface,
    )
    part = Offer(
        name="function",
        resource_class="FPGA",
        handle_type=PCI,
        traits=tuple(traits),
        draws={"functions": 1},
        positions=tuple(Position(cell) for cell in cells),
        interface=interface,
        per_context=True,
    )
    others = sorted(set(card.vf_numbers(port)) - {n for unit in ours for n in _vf_numbers(unit)})
    # Programming would harm whoever has a VF, so one foreign VF takes the whole region.
    foreign = [vf.address for vf in card.vfs(others) if is_handed_out(vf)]
    if card.pf.read_int("sriov_numvfs") not in (0, card.vf_count()):
        foreign.append("VFs that accel did not enable")
    return Deployable(
        name=name,
        offers=(part, whole) if card.shared else (whole,),
        counters={"functions": len(cells)},
        foreign=tuple(Holding(vf, whole.at(whole.positions[0])) for vf in foreign[:1]),
        content_traits=tuple(loaded),
        closed=OUT_OF_TREE_REASON if card.out_of_tree else card.why_held(port),
    )


def _as_preprogrammed(region: Deployable) -> Deployable:
    """Return the region changed to offer only its loaded function, and to take no bitstream.

    It is offered whole, because only a bitstream says how many VFs a function serves.
    """
    # A region's only content trait ends in the 32 hex digits of its function's id.
    shown = [str(uuid.UUID(each[-32:])) for each in region.content_traits]
    whole = replace(region.offers[-1], interface=None, function_id=next(iter(shown), None))
    empty = None if shown else "it is in [intel_fpga] preprogrammed, but shows no function"
    return replace(region, offers=(whole,), closed=region.closed or empty)


def _port_number(deployable: str) -> int:
    """Return the port number in a deployable's name. A card with one port has no suffix."""
    found = re.search(r"_port([0-9]+)$", deployable)
    return int(found[1]) if found else 0


def _vf_numbers(unit: Unit) -> list[int]:
    """Return the numbers of the VFs that the unit's position covers."""
    position = unit.place.position
    assert position is not None
    return [int(cell.removeprefix("vf")) for cell in position.cells or [position.name]]


def _recorded_function(unit: Unit) -> str | None:
    """Return the FPGA function id in the unit's attach handle, if it has one yet."""
    return unit.handle.details.get("function_id") if unit.handle else None
