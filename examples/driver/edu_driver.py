"""An out-of-tree driver: passes QEMU's educational PCI device to a guest."""

from collections.abc import Sequence
from typing import ClassVar

from oslo_config import cfg

from accel import drivers

DEVICES = "/sys/bus/pci/devices"
VFIO = "vfio-pci"


class EduDriver(drivers.Driver):
    options: ClassVar = {"edu": [cfg.StrOpt("tier", default="basic", help="Becomes a trait.")]}

    def scan(self) -> Sequence[str]:
        def ids(address: str) -> list[str]:
            return [self.host.read(f"{DEVICES}/{address}/{name}") for name in ("vendor", "device")]

        return [each for each in self.host.names(DEVICES) if ids(each) == ["0x1234", "0x11e8"]]

    def inspect(
        self, address: str, ours: Sequence[drivers.Unit], last: drivers.Device | None
    ) -> drivers.Device:
        members = self.host.names(f"{DEVICES}/{address}/iommu_group/devices")
        if not self.host.exists(f"{DEVICES}/{address}"):
            raise drivers.Missing(f"{address} is not on the PCI bus")
        if members != [address]:
            raise drivers.Unsuitable("it is not alone in an IOMMU group")
        offer = drivers.Offer(
            name="whole",
            resource_class="CUSTOM_EDU",
            handle_type="PCI",
            traits=(drivers.trait("edu", self.conf.edu.tier),),
            positions=(drivers.Position(address),),
        )
        taken = self._driver(address) and not ours
        card = drivers.Deployable(
            name=f"{self.conf.host}_{address}",
            offers=(offer,),
            foreign=(drivers.Holding(address, offer.at(offer.positions[0])),) if taken else (),
        )
        return drivers.Device(
            address=address, type="PCI", vendor="1234", model="edu", deployables=(card,)
        )

    def prepare(self, address: str, unit: drivers.Unit) -> drivers.Handle:
        self.host.run("modprobe", [VFIO])
        self.host.write(f"{DEVICES}/{address}/driver_override", VFIO)
        self.host.write("/sys/bus/pci/drivers_probe", address)
        if not self.verify(address, unit):
            raise drivers.DriverError(f"{VFIO} did not take {address}")
        return drivers.pci_handle(address)

    def verify(self, address: str, unit: drivers.Unit) -> bool:
        return self._driver(address) == VFIO

    def require_unused(self, address: str, unit: drivers.Unit) -> None:
        group = self.host.link(f"{DEVICES}/{address}/iommu_group")
        if self._driver(address) == VFIO and self.host.is_open(f"/dev/vfio/{group}"):
            raise drivers.InUse(f"a guest still has {address} open")

    def release(self, address: str, unit: drivers.Unit) -> None:
        self.require_unused(address, unit)
        path = f"{DEVICES}/{address}"
        if self._driver(address) == VFIO:
            self.host.write(f"{path}/reset", "1")
            self.host.write(f"{path}/driver/unbind", address)
        self.host.write(f"{path}/driver_override", "\n")

    def _driver(self, address: str) -> str | None:
        return self.host.link(f"{DEVICES}/{address}/driver")
