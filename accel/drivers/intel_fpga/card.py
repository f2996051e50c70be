"""A DFL card's regions, ports and VFs, as the kernel shows and changes them."""

import errno
import uuid
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path, PurePosixPath

from accel.drivers.contract.driver import DriverError, InUse, Missing, Unsuitable
from accel.drivers.contract.full_host import FullHost
from accel.drivers.host_access import device_nodes, dfl_abi, pci

HOST_DRIVER = "dfl-pci"
OPEN_FPGA_STACK = "bcce"
FPGACONF_TIMEOUT = 100
MANAGER = "dfl-fme-mgr.*/fpga_manager/fpga*"
OUT_OF_TREE_REASON = (
    "it is on the out-of-tree intel-fpga driver, so it cannot be bound; use the kernel's DFL"
)


class DflCard:
    """There are two layouts.

    Mostly each port is a region, and moves to a VF of its own when it is released.
    On Open FPGA Stack cards the one port stays with the host, and all VFs lead into its region.
    The out-of-tree driver names the same things differently, and is only read.
    """

    def __init__(self, host: FullHost, address: str) -> None:
        self.host = host
        self.pf = pci.Function(host, address)
        if not self.pf.exists():
            raise Missing(f"{address} is not on the PCI bus")
        self.total_vfs = self.pf.read_int("sriov_totalvfs")
        self.shared = self.pf.read_id("device") == OPEN_FPGA_STACK and self.total_vfs > 1
        self.out_of_tree = bool(host.glob(self.pf.path, "fpga/intel-fpga-dev.*"))

    def require_host_driver(self) -> None:
        if self.out_of_tree:
            raise Unsuitable(OUT_OF_TREE_REASON)
        if self.pf.driver() is None:
            self.pf.bind(HOST_DRIVER)  # A recovery was cut short.

    def fme_path(self) -> str:
        """The management engine's directory. Its numbers change when the driver is rebound."""
        for path in feature_paths(self.pf, "fme"):
            return path
        raise Unsuitable(
            f"it shows no management engine; bind it to {HOST_DRIVER}, and load dfl-fme"
        )

    def port_count(self) -> int:
        return int(self.host.read(f"{self.fme_path()}/ports_num"))

    def interface(self) -> str:
        """The card's own region has a compat_id too, but only the engine's can be read."""
        if self.out_of_tree:
            return str(uuid.UUID(self.host.read(f"{self.fme_path()}/pr/interface_id")))
        for path in self.host.glob(
            self.fme_path(), "dfl-fme-region.*/fpga_region/region*/compat_id"
        ):
            return str(uuid.UUID(self.host.read(path)))
        raise Unsuitable("it shows no region; load dfl-fme-mgr, dfl-fme-br and dfl-fme-region")

    def vf_count(self) -> int:
        return self.total_vfs if self.shared else self.port_count()

    def vf_numbers(self, port: int) -> Sequence[int]:
        return range(self.total_vfs) if self.shared else [port]

    def vfs(self, numbers: Sequence[int]) -> list[pci.Function]:
        """Those of them that exist."""
        return [vf for vf in map(self.pf.vf, numbers) if vf]

    def function_id(self, port: int) -> str | None:
        """The id of the loaded function, or None while the host cannot see it."""
        path = self._port_path(port)
        try:
            return str(uuid.UUID(self.host.read(f"{path}/afu_id"))) if path else None
        except OSError as error:
            # EBUSY: a failed programming left the port disabled. ENOENT: it has no driver.
            if error.errno not in (errno.EBUSY, errno.ENOENT):
                raise
            return None

    def read_back_function_id(self, port: int) -> str:
        """The id of the loaded function, doing whatever it takes to see it."""
        if not self.shared and self.function_id(port) is None:
            for vf in self.vfs([port]):
                vf.bind(HOST_DRIVER)
        if self.function_id(port) is None:
            self.recover(port)
        function = self.function_id(port)
        if function is None:
            raise DriverError(f"port {port} of {self.pf.address} shows no function id")
        return function

    def program(self, port: int, file: Path, offset: int, owners: Sequence[int] = ()) -> None:
        """`owners` are the VFs of whoever asked for it, which may be open."""
        self._require_unused(port, owners)
        try:
            self.host.reconfigure(_node(self.fme_path()), port, file, offset)
        except OSError as error:
            raise self._failed(port, str(error.strerror)) from error

    def program_with_clocks(self, port: int, file: Path) -> None:
        """The kernel's call leaves the user clocks as they are, and only OPAE can set them."""
        if self.port_count() > 1:
            raise Unsuitable(
                "the bitstream names user clocks, which fpgaconf cannot set on a card "
                "with several regions"
            )
        if not self.host.has_tool("fpgaconf"):
            raise Unsuitable(
                "the bitstream names user clocks; install OPAE's fpgaconf on the host to set them"
            )
        self._require_unused(port)
        self.read_back_function_id(port)  # fpgaconf opens the port, so the host must have it.
        done = self.host.run("fpgaconf", [self.pf.address, str(file)], timeout=FPGACONF_TIMEOUT)
        if done.status:
            raise self._failed(port, done.complaint())

    def require_operating(self) -> None:
        paths = self.host.glob(self.fme_path(), f"{MANAGER}/state")
        if (states := [self.host.read(path) for path in paths]) != ["operating"]:
            raise DriverError(f"after programming, the engine's state is {', '.join(states)}")

    def _require_unused(self, port: int, owners: Sequence[int] = ()) -> None:
        """The kernel would program or reset a region that a guest is using."""
        self.require_closed([self.pf], port)
        others = [number for number in self.vf_numbers(port) if number not in owners]
        self.require_closed([*self.vfs(others), *sibling_pfs(self.pf)])

    def _failed(self, port: int, otherwise: str) -> DriverError:
        statuses = self.host.glob(self.fme_path(), f"{MANAGER}/status")
        said = ", ".join(line for path in statuses for line in self.host.read(path).splitlines())
        # The kernel now counts the port as disabled, though on a VF that does not show.
        # Beside a region in use, the reset in the unit's release has to do.
        with suppress(InUse):
            self.recover(port)
        return DriverError(f"programming failed: {said or otherwise}")

    def enable_vfs(self) -> None:
        """The kernel takes all the VFs at once, so they stay on from their first use."""
        count = self.vf_count()
        enabled = self.pf.read_int("sriov_numvfs")
        if enabled == count:
            return
        if enabled:
            raise DriverError(
                f"{self.pf.address} has {enabled} VFs that accel did not enable; "
                f"set its sriov_numvfs to 0 or {count}"
            )
        if not self.shared:
            self.require_closed([self.pf])
            for port in range(count):
                if self.function_id(port) is None:
                    self.recover(port)  # A stuck port would take its trouble along to its VF.
            for path in self._port_paths(self.pf):
                port = int(self.host.read(f"{path}/id"))
                self.host.ioctl(_node(self.fme_path()), dfl_abi.PORT_RELEASE, port)
        self.host.write(f"{self.pf.path}/sriov_numvfs", str(count))

    def reset_port(self, port: int) -> None:
        path = self._port_path(port)
        if path is None:
            raise DriverError(f"port {port} of {self.pf.address} cannot be reached to reset it")
        self._require_unused(port)
        self.host.ioctl(_node(path), dfl_abi.PORT_RESET)

    def recover(self, port: int) -> None:
        """Only rebinding the card frees a disabled or driverless port. It removes the VFs."""
        everything = self.vfs(range(self.total_vfs))
        self.require_closed([self.pf, *everything, *sibling_pfs(self.pf)])
        ours = {vf.address for vf in self.vfs(self.vf_numbers(port))}
        if any(is_handed_out(vf) and vf.address not in ours for vf in everything):
            raise InUse(f"{self.pf.address} must be rebound, but another of its regions is in use")
        self.pf.unbind()
        self.pf.bind(HOST_DRIVER)

    def require_closed(self, functions: Sequence[pci.Function], port: int | None = None) -> None:
        for function in functions:
            function.require_closed()
            for node in self._port_nodes(function, port):
                if self.host.is_open(node):
                    raise InUse(f"{node} is open in a process on the host")

    def why_held(self, port: int) -> str | None:
        """Who has the region's port on the host. The engine's users are in nobody's way."""
        functions = [self.pf, *self.vfs(self.vf_numbers(port))]
        nodes = {node: each.address for each in functions for node in self._port_nodes(each, port)}
        return device_nodes.why_held(self.host, nodes)

    def _port_nodes(self, function: pci.Function, port: int | None) -> list[str]:
        paths = self._port_paths(function, port)
        return [_node(path) for path in paths if self.host.exists(f"{path}/dev")]

    def _port_path(self, port: int) -> str | None:
        holders = [self.pf] if self.shared else [self.pf, *self.vfs([port])]
        return next((path for each in holders for path in self._port_paths(each, port)), None)

    def _port_paths(self, function: pci.Function, port: int | None = None) -> list[str]:
        """A port with no driver has no id, and its node cannot be opened."""
        ids = {
            path: self.host.read_optional(f"{path}/id") for path in feature_paths(function, "port")
        }
        return [path for path, shown in ids.items() if shown and port in (None, int(shown))]


def feature_paths(function: pci.Function, kind: str) -> list[str]:
    """The directories of a function's engine ("fme") or ports ("port")."""
    patterns = (f"fpga_region/region*/dfl-{kind}.*", f"fpga/intel-fpga-dev.*/intel-fpga-{kind}.*")
    return [path for each in patterns for path in function.host.glob(function.path, each)]


def sibling_pfs(pf: pci.Function) -> list[pci.Function]:
    """The card's further PFs, which its region may serve."""
    found = (pci.Function(pf.host, f"{pf.address[:-1]}{number}") for number in range(8))
    return [f for f in found if f.address != pf.address and f.exists() and not f.is_vf()]


def is_handed_out(vf: pci.Function) -> bool:
    return vf.driver() not in (None, HOST_DRIVER, "intel-fpga-pci")


def _node(path: str) -> str:
    return f"/dev/{PurePosixPath(path).name}"
