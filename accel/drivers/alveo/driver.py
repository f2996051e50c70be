"""Offers each Alveo card whole, loads xclbins on demand and hands out the user function."""

from collections.abc import Sequence
from pathlib import Path
from typing import ClassVar

from oslo_config import cfg

from accel.drivers.alveo.card import MANAGEMENT_DRIVER, USER_DRIVER, AlveoCard, card_functions
from accel.drivers.contract.driver import Driver, DriverError, Unsuitable, trait
from accel.drivers.contract.host import Host
from accel.drivers.host_access import pci, usage
from accel.model.devices import fpga_interfaces
from accel.model.handles import PCI, Handle, PciAddress, pci_handle
from accel.model.hardware import Deployable, Device, Holding, Image, Offer, Place, Position, Unit

VENDOR = "10ee"
# The keys and the two lists below are PCI device ids of management functions.
MODELS = {"5000": "U200", "5004": "U250", "500c": "U280", "5020": "U50", "505c": "U55C"}
FACTORY_IMAGES = ("d000", "d004", "d00c", "d020")
TWO_FPGAS = ("503c", "513c")
WHOLE = Position("card")


class AlveoDriver(Driver):
    """`xilinx_fpga_driver`: a card is one deployable with one unit."""

    options: ClassVar = {
        "xilinx_fpga": [
            cfg.IntOpt(
                "ready_timeout",
                default=30,
                min=0,
                help="How many seconds an Alveo card may take to become ready after a reset.",
            ),
        ]
    }

    def scan(self) -> Sequence[str]:
        names = self.host.names(pci.DEVICES)
        return [name for name in names if name.endswith(".0") and _may_be_card(self.host, name)]

    def parts(self, address: str) -> Sequence[str]:
        second = card_functions(self.host, address)[1]
        return [second.address] if second.exists() else []

    def inspect(self, address: str, ours: Sequence[Unit], last: Device | None) -> Device:
        card = AlveoCard(self.host, address)
        if not ours:
            _require_suitable(card)
        product = card.first.read_id("device")
        shell = _shell_info(card, last)
        traits = [trait("fpga_xilinx"), trait("fpga_product_id", product)]
        if shell.get("shell"):
            traits.append(trait("fpga_shell", shell["shell"]))
        offer = Offer(
            name="card",
            resource_class="FPGA",
            handle_type=PCI,
            traits=tuple(traits),
            positions=(WHOLE,),
            interface=shell.get("interface"),
        )
        other = None if ours else _foreign_user(card)
        model = MODELS.get(card.management.read_id("device"))
        deployable = Deployable(
            name=f"{self.conf.host}_{address}",
            offers=(offer,),
            foreign=(Holding(other, offer.at(WHOLE)),) if other else (),
            closed=None if ours else usage.why_held(self.host, [card.user]),
        )
        return Device(
            address=address,
            type="FPGA",
            vendor=VENDOR,
            model=model or product,
            product_name=f"Xilinx Alveo {model}" if model else "",  # pci.ids lacks most of them.
            numa_node=pci.numa_node(self.host, card.first.path),
            board_info={"product_id": product, **shell},
            deployables=(deployable,),
        )

    def runs(self, address: str, deployable: str, image: Image) -> bool:
        return image.function_id in AlveoCard(self.host, address).loaded_xclbins()

    def load(self, address: str, deployable: str, image: Image, file: Path) -> None:
        card = AlveoCard(self.host, address)
        card.require_idle()
        if image.format != "xclbin":
            raise Unsuitable(f"bitstream {image.id} is a {image.format} file, not an xclbin")
        if not fpga_interfaces.is_compatible(card.interface(), image.interface):
            raise Unsuitable(
                f"bitstream {image.id} is built for interface {image.interface}, "
                f"but the shell has {card.interface()}"
            )
        card.user.require_own_group()
        card.program(file, self.conf.xilinx_fpga.ready_timeout)
        _require_loaded(card, image)

    def prepare(self, address: str, unit: Unit) -> Handle:
        card, image = AlveoCard(self.host, address), unit.place.image
        card.require_idle()
        card.require_tool("xbmgmt")  # Without it the card could not be cleaned afterwards.
        card.user.require_own_group()
        card.management.bind(MANAGEMENT_DRIVER)
        # On VFIO the host cannot see the xclbin, but it was read back on the way there.
        if image and not card.user.on_vfio():
            _require_loaded(card, image)
        card.user.bind_vfio_alone()
        details = {"function_id": image.function_id} if image else {}
        return pci_handle(card.user.address, **details)

    def locate(self, address: str, deployable: Deployable, handle: Handle) -> Place:
        """Return the whole card's place. Cyborg handed out either function; both take the card."""
        function = str(PciAddress.of(handle.info))
        if function not in (address, *self.parts(address)):
            raise DriverError(f"{function} is not a function of this card")
        return deployable.offers[0].at(WHOLE)

    def verify(self, address: str, unit: Unit) -> bool:
        assert unit.handle is not None
        function = str(PciAddress.of(unit.handle.info))
        return pci.Function(self.host, function).on_vfio()

    def require_unused(self, address: str, unit: Unit) -> None:
        AlveoCard(self.host, address).require_idle()

    def release(self, address: str, unit: Unit) -> None:
        AlveoCard(self.host, address).reset(self.conf.xilinx_fpga.ready_timeout)


def _may_be_card(host: Host, address: str) -> bool:
    """Return whether XRT drives the slot, or its PCI ids are those of an Alveo card."""
    first, second = card_functions(host, address)
    if {first.driver(), second.driver()} & {MANAGEMENT_DRIVER, USER_DRIVER}:
        return True
    products = (*MODELS, *FACTORY_IMAGES)
    try:
        return first.read_id("vendor") == VENDOR and first.read_id("device") in products
    except OSError:
        return False


def _require_suitable(card: AlveoCard) -> None:
    """Raise Unsuitable, with the reason, if the card cannot be handed out and cleaned safely."""
    management, product = card.management, card.management.read_id("device")
    if not management.exists():
        raise Unsuitable("it has no management function here, so it could not be cleaned")
    if product in FACTORY_IMAGES or management.read_int("mfg") or not card.user.exists():
        raise Unsuitable("it runs no shell with a user function; flash one with xbmgmt")
    if product in TWO_FPGAS:
        raise Unsuitable("it shares its reset with the board's other FPGA")
    if management.driver() is None:
        raise Unsuitable(f"{management.address} has no driver; load XRT's {MANAGEMENT_DRIVER}")
    if card.user.driver() is None and not card.host.exists(f"/sys/bus/pci/drivers/{USER_DRIVER}"):
        raise Unsuitable(f"{card.user.address} has no driver; load XRT's {USER_DRIVER}")
    if management.driver() == MANAGEMENT_DRIVER and not card.is_ready(management):
        raise Unsuitable("its shell is not ready; `xbmgmt examine` says what is missing")
    if management.address in card.user.group():
        raise Unsuitable(
            "its user function shares an IOMMU group with its management function, "
            "which no guest may have"
        )


def _shell_info(card: AlveoCard, last: Device | None) -> dict[str, str]:
    """Return the shell's name and interface, for `board_info`.

    They cannot be read while a guest has the management function, so those in `last` are used.
    """
    if card.management.driver() == MANAGEMENT_DRIVER:
        return {"shell": card.shell_name(), "interface": card.interface()}
    known = last.board_info if last else {}
    return {key: known[key] for key in ("shell", "interface") if key in known}


def _foreign_user(card: AlveoCard) -> str | None:
    """Return who uses the card outside accel: a function on another driver, or a process."""
    for function, driver in ((card.management, MANAGEMENT_DRIVER), (card.user, USER_DRIVER)):
        if function.driver() not in (None, driver):
            return function.address
    return "a process on the host" if card.count_clients() else None


def _require_loaded(card: AlveoCard, image: Image) -> None:
    """Raise DriverError unless the card shows the image's xclbin UUID."""
    shown = card.loaded_xclbins()
    if image.function_id not in shown:
        raise DriverError(
            f"the card shows {', '.join(shown) or 'no xclbin'}, not the {image.function_id} "
            f"that bitstream {image.id} claims"
        )
