"""A PCI function of any vendor, with the interfaces and VFs that its host driver gives it."""

import re
from dataclasses import dataclass, field

from accel.drivers.host_access.device_nodes import NVSWITCH_DRIVER
from accel.sim.pci_bus import PCI_BRIDGE, Bus, Card, Function

NETWORK_CLASS = "02"
NVSWITCHES = ("10de:1ac2", "10de:1af1", "10de:22a3")
QAT = re.compile(r"8086:(0435|19e2|37c8|494[02468])")


@dataclass(kw_only=True)
class PlainCard(Card):
    drivers = ("simpci",)

    driver: str | None = "simpci"
    vendor: str = "1234"
    product: str = "11e8"
    kind: str = "120000"
    name: str = ""
    """What `pci.ids` calls it."""
    total_vfs: int = 0
    vf_product: str = "11e9"
    vf_group: str | None = None
    """The IOMMU group that new VFs fall into, on a port without ACS."""
    boot_display: bool = False
    interface: str = "eth0"
    """A NIC's interface name. Its VFs' interfaces are eth0v0 and so on."""
    up: list[str] = field(default_factory=list)
    masters: dict[str, str] = field(default_factory=dict)
    in_container: list[str] = field(default_factory=list)
    node: str | None = None
    """A node, such as /dev/accel/accel0, that its driver makes and waits for when it is unbound."""
    xgmi_hive: int | None = None
    """An AMD GPU's hive id. The GPUs that have the same one are joined by xGMI."""

    def __post_init__(self) -> None:
        if f"{self.vendor}:{self.product}" in NVSWITCHES:
            vars(self)["drivers"] = (NVSWITCH_DRIVER,)
        if self.driver == "simpci":
            self.driver = self.default_driver(self)

    def populate(self, bus: Bus) -> None:
        paths = [bus.add(self, self, self.vendor, self.product, self.kind)]
        if self.name:
            bus.tree.pci_names[self.vendor, self.product] = self.name
        if self.kind.startswith("0300"):
            bus.tree.add_attributes(paths[0], {"boot_vga": int(self.boot_display)})
        if self.node and self.driver == "simpci":
            bus.tree.add_device(f"{paths[0]}/simpci/{self.node.rpartition('/')[2]}", self.node)
        if self.xgmi_hive and self.driver == "simpci":  # Only amdgpu shows it.
            bus.tree.add(f"{paths[0]}/xgmi_hive_info/xgmi_hive_id", str(self.xgmi_hive))
        if self.total_vfs:
            bus.tree.add_attributes(paths[0], {"sriov_offset": 1, "sriov_stride": 1})
            ids = (self.vendor, self.vf_product, self.kind)
            paths += bus.add_vfs(self, self.total_vfs, ids, lambda count: None)
        names = [self.interface, *(f"{self.interface}v{n}" for n in range(len(self.vfs)))]
        for function, path, name in zip((self, *self.vfs), paths, names, strict=True):
            hosted = function.driver is not None and not function.on_vfio()
            bus.tree.add_attributes(path, {"enable": int(hosted or function.address in bus.opened)})
            if hosted and self.kind.startswith(NETWORK_CLASS):
                self._add_interface(bus, path, name)

    def default_driver(self, function: Function) -> str | None:
        if function is not self:
            function.group = self.vf_group
        return "pcieport" if self.kind.startswith(PCI_BRIDGE) else super().default_driver(function)

    def enables_every_vf(self) -> bool:
        return bool(QAT.fullmatch(f"{self.vendor}:{self.product}"))

    def before_unbind(self, bus: Bus, function: Function) -> None:
        if self.node and function is self:
            bus.block_if_open([self.node])

    def _add_interface(self, bus: Bus, path: str, name: str) -> None:
        """Add a function's network interface, unless a container has it."""
        bus.tree.add_entry(f"{path}/net")
        if name in self.in_container:
            return
        bus.tree.add(f"{path}/net/{name}/flags", "0x1003" if name in self.up else "0x1002")
        bus.tree.add_link(f"/sys/class/net/{name}", f"{path}/net/{name}")
        if master := self.masters.get(name):
            bus.tree.add_link(f"{path}/net/{name}/master", f"/sys/devices/virtual/net/{master}")
