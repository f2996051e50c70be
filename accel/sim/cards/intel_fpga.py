"""An Intel FPGA under the kernel's DFL drivers, and OPAE's fpgaconf."""

import errno
import json
import uuid
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from accel.bitstreams import gbs
from accel.drivers import Output
from accel.drivers.host_access import dfl_abi
from accel.sim.pci_bus import Bus, Card, Function
from accel.sim.sysfs_tree import Node, os_error

INTERFACE = "11111111-2222-3333-4444-555555555555"
BLANK = str(uuid.UUID(int=0))
MAX_PORTS = 4
SILENT = "silent"
"""As `fail_next`: the card never answers."""


@dataclass(kw_only=True)
class Region:
    """A reconfigurable region of the FPGA, and the state of its port."""

    function: str = BLANK
    released: bool = False
    stuck: bool = False
    """A failed programming has left its port disabled on the PF."""
    driverless: bool = False
    """Its port has been released and assigned again."""
    clocks: tuple[int, int] = (0, 0)
    loads: int = 0
    port_resets: int = 0


@dataclass(kw_only=True)
class Fpga(Card, Region):
    """An Intel FPGA card, whose own fields are also those of its first region.

    With a VF for each region it is a PAC; with more, an Open FPGA Stack card.
    """

    drivers = ("dfl-pci",)

    driver: str | None = "dfl-pci"
    total_vfs: int = 4
    interface: str = INTERFACE
    more_regions: list[Region] = field(default_factory=list)
    status: str = ""
    fail_next: str | None = None
    """The status with which the next programming fails."""
    opae: bool = False
    """Whether fpgaconf is installed."""

    def regions(self) -> list[Region]:
        return [self, *self.more_regions]

    def populate(self, bus: Bus) -> None:
        number = [card for card in bus.cards if isinstance(card, Fpga)].index(self)
        regions, tree = self.regions(), bus.tree
        shared, first = self.total_vfs > len(regions), 2 * MAX_PORTS * number
        pf_id, vf_id = ("bcce", "bccf") if shared else ("09c4", "09c5")

        def check_vfs(count: int) -> None:
            if count and not shared and count != sum(each.released for each in regions):
                raise os_error(errno.EINVAL)

        path = bus.add(self, self, "8086", pf_id, "120000")
        vf_paths = bus.add_vfs(self, self.total_vfs, ("8086", vf_id, "120000"), check_vfs)
        released = [port for port, region in enumerate(regions) if region.released]
        nodes = {}
        for port, vf, vf_path in zip(released, self.vfs, vf_paths, strict=False):
            if vf.driver == "dfl-pci":
                place = f"{vf_path}/fpga_region/region{first + 2 + port}"
                nodes[port] = self._add_port(bus, place, port, first + len(regions) + port)
        if self.driver == "intel-fpga-pci":
            self._add_out_of_tree(bus, f"{path}/fpga/intel-fpga-dev.{number}", number)
        if self.driver != "dfl-pci":
            return

        outer = f"{path}/fpga_region/region{first}"
        fme = f"{outer}/dfl-fme.{number}"
        inner = f"{fme}/dfl-fme-region.{number}/fpga_region/region{first + 1}"
        tree.add(f"{outer}/compat_id", errno.ENOENT)
        tree.add(f"{inner}/compat_id", uuid.UUID(self.interface).hex)
        tree.add(f"{fme}/ports_num", str(len(regions)))
        state = "operating" if self.loads else "unknown"
        if self.status:
            state = "write complete error"
        manager = f"{fme}/dfl-fme-mgr.{number}/fpga_manager/fpga{number}"
        tree.add_attributes(manager, {"status": self.status, "state": state})
        for port, region in enumerate(regions):
            if region.driverless:
                tree.add(f"{outer}/dfl-port.{first + port}/dev", f"240:{first + port}")
            elif not region.released:
                nodes[port] = self._add_port(bus, outer, port, first + port)

        def release(port: int | None) -> None:
            if port is None or not 0 <= port < len(regions):
                raise os_error(errno.ENODEV)
            if regions[port].released or nodes.get(port) in bus.opened:
                raise os_error(errno.EBUSY)
            regions[port].released = True

        node = f"/dev/dfl-fme.{number}"
        tree.add_device(outer)
        tree.add_device(fme, node)
        tree.nodes[node] = Node([node], {dfl_abi.PORT_RELEASE: release}, self._reconfigure)
        if self.opae:
            free = 0 in nodes and nodes[0] not in bus.opened
            tree.tools["fpgaconf"].append(lambda arguments: self._fpgaconf(arguments, free=free))

    def before_unbind(self, bus: Bus, function: Function) -> None:
        if function is self:
            bus.set_vfs(self, 0)
            self._reset_port_state()

    def reboot(self) -> None:
        super().reboot()
        self._reset_port_state()
        for region in self.regions():
            region.function, region.clocks = BLANK, (0, 0)

    def _reset_port_state(self) -> None:
        for region in self.regions():
            region.released = region.stuck = region.driverless = False

    def _add_port(self, bus: Bus, parent: str, port: int, number: int) -> str:
        """Add a region's DFL port under `parent`, and return its device node."""
        path, node = f"{parent}/dfl-port.{number}", f"/dev/dfl-port.{number}"
        region = self.regions()[port]
        disabled = region.stuck and not region.released
        bus.tree.add_attributes(path, {"id": port, "dev": f"240:{number}"})
        bus.tree.add_device(parent)
        bus.tree.add_device(path, node)
        bus.tree.add(f"{path}/afu_id", errno.EBUSY if disabled else uuid.UUID(region.function).hex)

        def reset(_argument: int | None) -> None:
            region.port_resets += 1

        bus.tree.nodes[node] = Node([node], {dfl_abi.PORT_RESET: reset})
        return node

    def _add_out_of_tree(self, bus: Bus, path: str, number: int) -> None:
        """Add the files that Intel's out-of-tree driver, intel-fpga-pci, shows."""
        engine = {"ports_num": 1, "pr/interface_id": uuid.UUID(self.interface).hex}
        port = {"id": 0, "afu_id": uuid.UUID(self.function).hex}
        bus.tree.add_attributes(f"{path}/intel-fpga-fme.{number}", engine)
        bus.tree.add_attributes(f"{path}/intel-fpga-port.{number}", port)

    def _reconfigure(self, port: int, head: bytes) -> None:
        """Program a region. `head` is the payload's start: interface UUID, then function UUID."""
        if not 0 <= port < len(self.regions()):
            raise os_error(errno.EINVAL)
        region, status, self.fail_next = self.regions()[port], self.fail_next, None
        if status == SILENT:
            self.status, region.stuck = "", True
            raise os_error(errno.ETIMEDOUT)
        if len(head) < 32:
            status = "reconfig CRC error"
        elif head[:16] != uuid.UUID(self.interface).bytes:
            status = "reconfig incompatible image"
        region.loads += 1
        self.status = status or ""
        if status:
            region.function, region.stuck = BLANK, True
            raise os_error(errno.EIO)
        region.function = str(uuid.UUID(bytes=head[16:32]))

    def _fpgaconf(self, arguments: Sequence[str], *, free: bool) -> Output | None:
        """Handle `fpgaconf`, which knows only the first port and must be able to open it."""
        if arguments[0] != self.address:
            return None
        with Path(arguments[1]).open("rb") as file:
            length = gbs.PREFIX.unpack(file.read(gbs.PREFIX.size))[1]
            afu, head = json.loads(file.read(length))["afu-image"], file.read(32)
        if uuid.UUID(afu["interface-uuid"]) != uuid.UUID(self.interface):
            return Output(4, "", "No suitable slots found.")
        if not free:
            return Output(5, "", "Error writing bitstream to FPGA: resource busy")
        clocks = afu.get("clock-frequency-high", 0), afu.get("clock-frequency-low", 0)
        if any(clocks):
            self.clocks = clocks
        try:
            self._reconfigure(0, head)
        except OSError:
            return Output(5, "", "Error writing bitstream to FPGA: reconfiguration error")
        return Output(0)
