"""Cyborg's fake test device: sixteen handles with no hardware behind them."""

import re
from collections.abc import Sequence

from accel.drivers.contract.driver import Driver, DriverError
from accel.model.handles import TEST_PCI, Handle, PciAddress
from accel.model.hardware import Deployable, Device, Offer, Place, Position, Unit

OFFER = Offer(
    name="fake",
    resource_class="FPGA",
    handle_type=TEST_PCI,
    traits=("CUSTOM_FAKE_DEVICE",),
    # Cyborg's addresses: eight functions to a slot, starting after 0c:0.0, and unpadded.
    positions=tuple(Position(f"{n // 8}.{n % 8}") for n in range(1, 17)),
)


class FakeDriver(Driver):
    def scan(self) -> Sequence[str]:
        return ["fake"]

    def inspect(self, address: str, ours: Sequence[Unit], last: Device | None) -> Device:
        name = re.sub(r"[^A-Za-z0-9_-]", "_", f"{self.conf.host}_FakeDevice")
        return Device(
            address=address,
            type="FPGA",
            vendor="0xABCD",
            model="miss model info",
            board_info={"device_id": "0xabcd", "class": "Fake class"},
            vendor_info="fake_vendor_info",
            deployables=(Deployable(name=name, offers=(OFFER,)),),
        )

    def prepare(self, address: str, unit: Unit) -> Handle:
        assert unit.place.position is not None
        device, function = unit.place.position.name.split(".")
        return Handle(TEST_PCI, PciAddress("0000", "0c", device, function)._asdict())

    def locate(self, address: str, deployable: Deployable, handle: Handle) -> Place:
        position = Position(f"{handle.info['device']}.{handle.info['function']}")
        if position not in OFFER.positions:
            raise DriverError(f"the fake device has no function {position.name}")
        return OFFER.at(position)

    def verify(self, address: str, unit: Unit) -> bool:
        return True

    def require_unused(self, address: str, unit: Unit) -> None:
        """There is nothing to open."""

    def release(self, address: str, unit: Unit) -> None:
        """There is nothing to remove."""
