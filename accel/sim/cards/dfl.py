"""An Intel FPGA under the kernel's DFL drivers."""

import errno
import uuid
from dataclasses import dataclass

from accel.drivers.intel_fpga import abi
from accel.sim.bus import Bus, Card, Function
from accel.sim.tree import Node, error

INTERFACE = "11111111-2222-3333-4444-555555555555"
BLANK = str(uuid.UUID(int=0))


@dataclass(kw_only=True)
class Fpga(Card):
    """One region. With one VF it is a PAC; with more, an Open FPGA Stack card."""

    drivers = ("dfl-pci",)

    driver: str | None = "dfl-pci"
    total_vfs: int = 4
    interface: str = INTERFACE
    function: str = BLANK
    released: bool = False
    stuck: bool = False
    status: str = ""
    fail_next: str | None = None
    """The status with which the next programming fails."""
    loads: int = 0
    port_resets: int = 0

    def show(self, bus: Bus) -> None:
        number = [card for card in bus.cards if isinstance(card, Fpga)].index(self)
        shared, tree = self.total_vfs > 1, bus.tree
        pf_id, vf_id = ("bcce", "bccf") if shared else ("09c4", "09c5")

        def check_vfs(count: int) -> None:
            if count and not shared and not self.released:
                raise error(errno.EINVAL)

        path = bus.add(self, self, "8086", pf_id, "120000")
        vf_paths = bus.add_vfs(self, self.total_vfs, ("8086", vf_id, "120000"), check_vfs)
        for vf, vf_path in zip(self.vfs, vf_paths, strict=True):
            if vf.driver == "dfl-pci" and not shared:
                self._show_port(
                    bus, f"{vf_path}/fpga_region/region{3 * number + 2}", 2 * number + 1
                )
        if self.driver != "dfl-pci":
            return

        region = f"{path}/fpga_region/region{3 * number}"
        fme = f"{region}/dfl-fme.{number}"
        inner = f"{fme}/dfl-fme-region.{number}/fpga_region/region{3 * number + 1}"
        tree.add(f"{region}/compat_id", errno.ENOENT)
        tree.add(f"{inner}/compat_id", uuid.UUID(self.interface).hex)
        tree.add(f"{fme}/ports_num", "1")
        tree.add(f"{fme}/dfl-fme-mgr.{number}/fpga_manager/fpga{number}/status", self.status)
        if not self.released:
            self._show_port(bus, region, 2 * number, stuck=self.stuck)

        def release(port: int | None) -> None:
            if port != 0:
                raise error(errno.ENODEV)
            if self.released or f"/dev/dfl-port.{2 * number}" in bus.opened:
                raise error(errno.EBUSY)
            self.released = True

        node = f"/dev/dfl-fme.{number}"
        tree.nodes[node] = Node([node], {abi.PORT_RELEASE: release}, self._reconfigure)

    def unbinding(self, bus: Bus, function: Function) -> None:
        if function is self:
            bus.set_vfs(self, 0)
            self.released = self.stuck = False

    def reboot(self) -> None:
        super().reboot()
        self.function, self.released, self.stuck = BLANK, False, False

    def _show_port(self, bus: Bus, region: str, number: int, *, stuck: bool = False) -> None:
        path, node = f"{region}/dfl-port.{number}", f"/dev/dfl-port.{number}"
        bus.tree.attributes(path, {"id": 0, "dev": f"240:{number}"})
        bus.tree.add(f"{path}/afu_id", errno.EBUSY if stuck else uuid.UUID(self.function).hex)

        def reset(_argument: int | None) -> None:
            self.port_resets += 1

        bus.tree.nodes[node] = Node([node], {abi.PORT_RESET: reset})

    def _reconfigure(self, port: int, head: bytes) -> None:
        """A simulated payload starts with its interface's UUID and its function's."""
        if port != 0:
            raise error(errno.EINVAL)
        status, self.fail_next = self.fail_next, None
        if len(head) < 32:
            status = "reconfig CRC error"
        elif head[:16] != uuid.UUID(self.interface).bytes:
            status = "reconfig incompatible image"
        self.loads += 1
        self.status = status or ""
        if status:
            self.function, self.stuck = BLANK, True
            raise error(errno.EIO)
        self.function = str(uuid.UUID(bytes=head[16:32]))
