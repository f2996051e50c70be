"""A simulated PCI bus: functions, their drivers, IOMMU groups and SR-IOV, errnos included."""

import errno
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import ClassVar

from accel.sim.sysfs_tree import Tree, WouldBlock, os_error

DRIVERS = "/sys/bus/pci/drivers"
VFIO = "vfio-pci"
PCI_BRIDGE = "0604"


@dataclass(kw_only=True)
class Function:
    """A PCI function: its driver binding and IOMMU group."""

    address: str
    driver: str | None = None
    override: str | None = None
    resets: int = 0
    resettable: bool = True
    group: str | None = None
    """Functions with the same value share an IOMMU group."""

    def on_vfio(self) -> bool:
        return "vfio" in (self.driver or "")


@dataclass(kw_only=True)
class Card(Function):
    """Base class of simulated cards. Fields are stored state; methods act as the kernel does."""

    drivers: ClassVar[tuple[str, ...]] = ()
    """The host drivers that it brings. The first takes a function that has no override."""

    numa_node: int = 0
    pci_path: tuple[str, ...] = ("pci0000:00",)
    """Its root complex, and then each bridge down to it."""
    vfio_variant: str | None = None
    """Its VFIO variant module, such as nvgrace_gpu_vfio_pci. If it has VFs, this is theirs."""
    present: bool = True
    vfs: list[Function] = field(default_factory=list)

    def directory(self, function: Function) -> str:
        """Return the sysfs directory of one of the card's functions."""
        return "/".join(("/sys/devices", *self.pci_path, function.address))

    def populate(self, bus: "Bus") -> None:
        """Add the card's sysfs files, device nodes and tools to the bus's tree."""
        raise NotImplementedError

    def default_driver(self, function: Function) -> str | None:
        """Return the driver that takes the function when it has no driver_override."""
        return self.drivers[0] if self.drivers else None

    def enables_every_vf(self) -> bool:
        """Return whether its driver ignores the count in sriov_numvfs."""
        return False

    def before_unbind(self, bus: "Bus", function: Function) -> None:
        """Do what the driver does before it is unbound from one of the card's functions."""

    def settle(self, opened: Sequence[str]) -> None:
        """Finish the operations that were waiting for a device to be closed."""

    def reboot(self) -> None:
        """Reset the state that does not survive a reboot."""
        self.driver, self.override, self.vfs = self.default_driver(self), None, []


class Bus:
    """Builds the sysfs tree for one state of the machine. After a write, a new one is needed."""

    def __init__(
        self, cards: Iterable[Card], opened: Sequence[str], modules: Sequence[str]
    ) -> None:
        self.tree = Tree()
        self.cards = [card for card in cards if card.present]
        self.opened = opened
        self._functions: dict[str, tuple[Function, Card]] = {}
        self.modules = modules
        self._drivers = {module for module in modules if "vfio" in module}
        for card in self.cards:
            card.populate(self)
            self._drivers.update(card.drivers)
        for card in self.cards:
            self._add_bridges(card)
        self.tree.add("/sys/bus/pci/drivers_probe", write=self._probe)
        for driver in self._drivers:
            self.tree.add(f"{DRIVERS}/{driver}/unbind", write=partial(self._unbind, driver))
            if "vfio" in driver:
                module = f"/sys/module/{driver.replace('-', '_')}"
                self.tree.add_link(f"{module}/drivers/pci:{driver}", f"{DRIVERS}/{driver}")

    def add(self, function: Function, card: Card, vendor: str, device: str, kind: str) -> str:
        """Add a function to sysfs, and return its directory. The ids are hex without 0x."""
        path, tree = card.directory(function), self.tree
        self._functions[function.address] = function, card
        ids = {"vendor": f"0x{vendor}", "device": f"0x{device}", "class": f"0x{kind}"}
        product = f"pci:v0000{vendor.upper()}d0000{device.upper()}"
        modalias = f"{product}sv00000000sd00000000" + "bc{}{}sc{}{}i{}{}".format(*kind.upper())
        tree.add_attributes(path, {**ids, "numa_node": card.numa_node, "modalias": modalias})
        if kind.startswith(PCI_BRIDGE):
            tree.add(f"{path}/secondary_bus_number", "1")
        if card.vfio_variant and (function is not card or not card.vfs):
            tree.vfio_aliases.append((f"vfio_{product}sv*sd*bc*sc*i*", card.vfio_variant))
        tree.add_link(f"/sys/bus/pci/devices/{function.address}", path)
        tree.add_iommu_group(path, function.address, function.group, vfio=function.on_vfio())
        if function.driver:
            self._drivers.add(function.driver)
            tree.add_link(f"{path}/driver", f"{DRIVERS}/{function.driver}")

        def override(value: str) -> None:
            function.override = value.strip() or None

        def reset(_value: str) -> None:
            function.resets += 1

        tree.add(f"{path}/driver_override", function.override or "(null)", override)
        if function.resettable:
            tree.add(f"{path}/reset", write=reset)
        return path

    def add_vfs(
        self, card: Card, total: int, ids: tuple[str, str, str], check: Callable[[int], None]
    ) -> list[str]:
        """Add SR-IOV files and return the VFs' directories. `check` may refuse a new count."""
        path = card.directory(card)

        def change(value: str) -> None:
            count = int(value)
            if count > total:
                raise os_error(errno.ERANGE)
            if count == len(card.vfs):
                return
            if card.driver is None or card.on_vfio():
                raise os_error(errno.ENOENT)
            if count and card.vfs:
                raise os_error(errno.EBUSY)
            check(count)
            self.set_vfs(card, total if count and card.enables_every_vf() else count)

        self.tree.add_attributes(path, {"sriov_totalvfs": total, "sriov_vf_device": ids[1]})
        self.tree.add(f"{path}/sriov_numvfs", str(len(card.vfs)), change)
        paths = [self.add(vf, card, *ids) for vf in card.vfs]
        for number, vf_path in enumerate(paths):
            self.tree.add_link(f"{path}/virtfn{number}", vf_path)
            self.tree.add_link(f"{vf_path}/physfn", path)
        return paths

    def set_vfs(self, card: Card, count: int, first: int = 1) -> None:
        """Replace the card's VFs with `count` new ones, numbered from function `first`."""
        self.block_if_open(vf.address for vf in card.vfs)
        prefix = card.address.rpartition(":")[0]
        numbers = range(first, first + count)
        card.vfs = [Function(address=f"{prefix}:{n // 8:02x}.{n % 8}") for n in numbers]
        for vf in card.vfs:
            vf.driver = card.default_driver(vf)

    def block_if_open(self, names: Iterable[str]) -> None:
        """Raise WouldBlock if any of these addresses, mdevs or device nodes is open."""
        if any(name in self.opened for name in names):
            raise WouldBlock

    def _add_bridges(self, card: Card) -> None:
        for depth, address in enumerate(card.pci_path[1:], 1):
            if address not in self._functions:
                bridge = Card(
                    address=address,
                    driver="pcieport",
                    resettable=False,
                    numa_node=card.numa_node,
                    pci_path=card.pci_path[:depth],
                )
                self.add(bridge, bridge, "1b36", "000c", f"{PCI_BRIDGE}00")

    def _probe(self, address: str) -> None:
        """Handle a write to drivers_probe, which succeeds even if no driver takes the function."""
        if address not in self._functions:
            raise os_error(errno.ENODEV)
        function, card = self._functions[address]
        driver = function.override or card.default_driver(function)
        is_bridge = self.tree.exists(f"{card.directory(function)}/secondary_bus_number")
        has_vfs = function is card and bool(card.vfs)
        refused = "vfio" in (driver or "") and (is_bridge or has_vfs)
        if function.driver is None and driver in self._drivers and not refused:
            function.driver = driver

    def _unbind(self, driver: str, address: str) -> None:
        if address not in self._functions or self._functions[address][0].driver != driver:
            raise os_error(errno.ENODEV)
        function, card = self._functions[address]
        group = self.tree.links[f"{card.directory(function)}/iommu_group"].rpartition("/")[2]
        self.block_if_open([address, f"/dev/vfio/{group}"] if function.on_vfio() else [address])
        card.before_unbind(self, function)
        function.driver = None
