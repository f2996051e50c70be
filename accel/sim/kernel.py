"""What Linux shows for a simulated machine, and what it does on each write, errnos included."""

import errno
import re
import uuid
from collections.abc import Callable
from functools import partial

from accel.drivers.intel_fpga import abi
from accel.sim.machine import BLANK, Card, Fpga, Function, Gpu, Machine
from accel.sim.tree import Node, Tree, WouldBlock, error

DEVICES = "/sys/devices/pci0000:00"
DRIVERS = "/sys/bus/pci/drivers"
UUID = re.compile(r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}\n?", re.IGNORECASE)


class Kernel:
    """A view of one state of the machine. After a write, a new one is needed."""

    def __init__(self, machine: Machine) -> None:
        self.machine = machine
        self.tree = Tree()
        self._functions: dict[str, tuple[Function, Card]] = {}
        self._drivers = ["simgpu", "dfl-pci", *["vfio-pci"] * machine.vfio_loaded]
        self.tree.add("/sys/bus/pci/drivers_probe", write=self._probe)
        for driver in self._drivers:
            self.tree.add(f"{DRIVERS}/{driver}/unbind", write=partial(self._unbind, driver))
        for gpu in machine.gpus:
            if gpu.present:
                self._show_gpu(gpu)
        for number, fpga in enumerate(machine.fpgas):
            if fpga.present:
                self._show_fpga(number, fpga)

    def _show_function(self, function: Function, card: Card, *ids: str) -> str:
        path, tree = f"{DEVICES}/{function.address}", self.tree
        self._functions[function.address] = function, card
        named: dict[str, object] = dict(zip(("vendor", "device", "class"), ids, strict=True))
        tree.attributes(path, named | {"numa_node": card.numa_node})
        tree.link(f"/sys/bus/pci/devices/{function.address}", path)
        tree.iommu_group(path, function.address, vfio=function.driver == "vfio-pci")
        if function.driver:
            tree.link(f"{path}/driver", f"{DRIVERS}/{function.driver}")

        def override(value: str) -> None:
            function.override = value.strip() or None

        def reset(_value: str) -> None:
            function.resets += 1

        tree.add(f"{path}/driver_override", function.override or "(null)", override)
        tree.add(f"{path}/reset", write=reset)
        return path

    def _probe(self, address: str) -> None:
        if address not in self._functions:
            raise error(errno.ENODEV)
        function, card = self._functions[address]
        driver = function.override or ("simgpu" if isinstance(card, Gpu) else "dfl-pci")
        if function.driver is None and driver in self._drivers:
            function.driver = driver

    def _unbind(self, driver: str, address: str) -> None:
        if address not in self._functions or self._functions[address][0].driver != driver:
            raise error(errno.ENODEV)
        function, card = self._functions[address]
        self._wait_for([address])
        if function is card and isinstance(card, Gpu):
            self._wait_for(list(card.mdevs))
            card.mdevs = {}
        elif function is card and isinstance(card, Fpga):
            self._wait_for([vf.address for vf in card.vfs])
            card.vfs, card.released, card.stuck = [], False, False
        function.driver = None

    def _wait_for(self, names: list[str]) -> None:
        if any(name in self.machine.opened for name in names):
            raise WouldBlock

    def _show_gpu(self, gpu: Gpu) -> None:
        path, tree = self._show_function(gpu, gpu, "0x1234", "0xacce", "0x030200"), self.tree
        if gpu.driver != "simgpu":
            return
        tree.link(f"/sys/class/mdev_bus/{gpu.address}", path)
        types = f"{path}/mdev_supported_types"
        for name, kind in gpu.types.items():
            description = (
                f"num_heads={kind.heads}, frl_config=60, framebuffer={kind.framebuffer_mb}M, "
                f"max_resolution=5120x2880, max_instance={kind.limit}"
            )
            shown = {"name": kind.name, "description": description, "device_api": "vfio-pci"}
            tree.attributes(
                f"{types}/{name}", {**shown, "available_instances": gpu.available(name)}
            )
            tree.add(f"{types}/{name}/create", write=partial(self._create, gpu, name))
            tree.enter(f"{types}/{name}/devices")
        for mdev, name in gpu.mdevs.items():
            tree.enter(f"{path}/{mdev}")
            if mdev not in gpu.removing:
                tree.link(f"/sys/bus/mdev/devices/{mdev}", f"{path}/{mdev}")
                tree.link(f"{types}/{name}/devices/{mdev}", f"{path}/{mdev}")
                tree.link(f"{path}/{mdev}/mdev_type", f"{types}/{name}")
                tree.add(f"{path}/{mdev}/remove", write=partial(self._remove, gpu, mdev))
                tree.iommu_group(f"{path}/{mdev}", mdev, vfio=True)

    def _create(self, gpu: Gpu, kind: str, value: str) -> None:
        if not UUID.fullmatch(value):
            raise error(errno.EINVAL)
        name = value.strip().lower()
        if any(name in each.mdevs for each in self.machine.gpus):
            raise error(errno.EEXIST)
        if not gpu.available(kind):
            raise error(errno.ENOSPC)
        gpu.mdevs[name] = kind

    def _remove(self, gpu: Gpu, mdev: str, value: str) -> None:
        if value.strip() != "0":
            gpu.removing.append(mdev)

    def _show_fpga(self, number: int, fpga: Fpga) -> None:
        shared, tree = fpga.total_vfs > 1, self.tree
        pf_id, vf_id = ("0xbcce", "0xbccf") if shared else ("0x09c4", "0x09c5")
        path = self._show_function(fpga, fpga, "0x8086", pf_id, "0x120000")
        tree.add(f"{path}/sriov_totalvfs", str(fpga.total_vfs))
        tree.add(f"{path}/sriov_numvfs", str(len(fpga.vfs)), partial(self._set_vfs, fpga))
        for index, vf in enumerate(fpga.vfs):
            vf_path = self._show_function(vf, fpga, "0x8086", vf_id, "0x120000")
            tree.link(f"{path}/virtfn{index}", vf_path)
            tree.link(f"{vf_path}/physfn", path)
            if vf.driver == "dfl-pci" and not shared:
                self._show_port(
                    f"{vf_path}/fpga_region/region{3 * number + 2}", 2 * number + 1, fpga
                )
        if fpga.driver != "dfl-pci":
            return

        region = f"{path}/fpga_region/region{3 * number}"
        fme = f"{region}/dfl-fme.{number}"
        inner = f"{fme}/dfl-fme-region.{number}/fpga_region/region{3 * number + 1}"
        tree.add(f"{region}/compat_id", errno.ENOENT)
        tree.add(f"{inner}/compat_id", uuid.UUID(fpga.interface).hex)
        tree.add(f"{fme}/ports_num", "1")
        tree.add(f"{fme}/dfl-fme-mgr.{number}/fpga_manager/fpga{number}/status", fpga.status)
        if not fpga.released:
            self._show_port(region, 2 * number, fpga, stuck=fpga.stuck)

        def release(port: int | None) -> None:
            if port != 0:
                raise error(errno.ENODEV)
            if fpga.released or f"/dev/dfl-port.{2 * number}" in self.machine.opened:
                raise error(errno.EBUSY)
            fpga.released = True

        node = f"/dev/dfl-fme.{number}"
        tree.nodes[node] = Node(node, {abi.PORT_RELEASE: release}, partial(_reconfigure, fpga))

    def _show_port(self, region: str, number: int, fpga: Fpga, *, stuck: bool = False) -> None:
        path, node = f"{region}/dfl-port.{number}", f"/dev/dfl-port.{number}"
        self.tree.attributes(path, {"id": 0, "dev": f"240:{number}"})
        self.tree.add(f"{path}/afu_id", errno.EBUSY if stuck else uuid.UUID(fpga.function).hex)

        def reset(_argument: int | None) -> None:
            fpga.port_resets += 1

        ioctls: dict[int, Callable[[int | None], None]] = {abi.PORT_RESET: reset}
        self.tree.nodes[node] = Node(node, ioctls)

    def _set_vfs(self, fpga: Fpga, value: str) -> None:
        count = int(value)
        if count > fpga.total_vfs:
            raise error(errno.ERANGE)
        if count == len(fpga.vfs):
            return
        if fpga.driver != "dfl-pci":
            raise error(errno.ENOENT)
        if count and fpga.vfs:
            raise error(errno.EBUSY)
        if count and fpga.total_vfs == 1 and not fpga.released:
            raise error(errno.EINVAL)
        self._wait_for([vf.address for vf in fpga.vfs])
        slot = fpga.address.removesuffix(".0")
        fpga.vfs = [Function(address=f"{slot}.{n + 1}", driver="dfl-pci") for n in range(count)]


def finish_removals(machine: Machine) -> None:
    """An mdev that is being removed goes once nobody holds it."""
    for gpu in machine.gpus:
        for mdev in [name for name in gpu.removing if name not in machine.opened]:
            gpu.removing.remove(mdev)
            del gpu.mdevs[mdev]


def _reconfigure(fpga: Fpga, port: int, head: bytes) -> None:
    """A simulated payload starts with its interface's UUID and its function's."""
    if port != 0:
        raise error(errno.EINVAL)
    status, fpga.fail_next = fpga.fail_next, None
    if len(head) < 32:
        status = "reconfig CRC error"
    elif head[:16] != uuid.UUID(fpga.interface).bytes:
        status = "reconfig incompatible image"
    fpga.loads += 1
    fpga.status = status or ""
    if status:
        fpga.function, fpga.stuck = BLANK, True
        raise error(errno.EIO)
    fpga.function = str(uuid.UUID(bytes=head[16:32]))
