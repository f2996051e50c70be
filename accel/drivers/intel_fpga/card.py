"""Reads, programs and resets an Intel FPGA card through the kernel's DFL drivers."""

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
    """An Intel FPGA card: its management engine (FME), its ports and its VFs.

    On most cards each port is a region, and moves to a VF of its own when the PF releases it. On
    Open FPGA Stack cards (`shared`) the one port stays with the host, and all VFs lead into its
    region. The out-of-tree driver names the same things differently, and is only read.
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
        """Bind the card to dfl-pci if it has no driver; raise Unsuitable on the out-of-tree one."""
        if self.out_of_tree:
            raise Unsuitable(OUT_OF_TREE_REASON)
        if self.pf.driver() is None:
            self.pf.bind(HOST_DRIVER)  # `recover` was interrupted after its unbind.

    def fme_path(self) -> str:
        """Return the management engine's sysfs directory, which changes at each rebind."""
        for path in feature_paths(self.pf, "fme"):
            return path
        raise Unsuitable(
            f"it shows no management engine; bind it to {HOST_DRIVER}, and load dfl-fme"
        )

    def port_count(self) -> int:
        return int(self.host.read(f"{self.fme_path()}/ports_num"))

    def interface(self) -> str:
        """Return the interface UUID that a bitstream must have been built for.

        The card's own region has a compat_id too, but only the engine's can be read.
        """
        if self.out_of_tree:
            return str(uuid.UUID(self.host.read(f"{self.fme_path()}/pr/interface_id")))
        for path in self.host.glob(
            self.fme_path(), "dfl-fme-region.*/fpga_region/region*/compat_id"
        ):
            return str(uuid.UUID(self.host.read(path)))
        raise Unsuitable("it shows no region; load dfl-fme-mgr, dfl-fme-br and dfl-fme-region")

    def vf_count(self) -> int:
        """Return how many VFs accel enables on the card."""
        return self.total_vfs if self.shared else self.port_count()

    def vf_numbers(self, port: int) -> Sequence[int]:
        """Return the numbers of the VFs that lead into a port's region."""
        return range(self.total_vfs) if self.shared else [port]

    def vfs(self, numbers: Sequence[int]) -> list[pci.Function]:
        """Return the VFs with these numbers, leaving out those that are not enabled."""
        return [vf for vf in map(self.pf.vf, numbers) if vf]

    def function_id(self, port: int) -> str | None:
        """Return the id of the function loaded in a port, or None while the host cannot see it."""
        path = self._port_path(port)
        try:
            return str(uuid.UUID(self.host.read(f"{path}/afu_id"))) if path else None
        except OSError as error:
            # EBUSY: a failed programming left the port disabled. ENOENT: it has no driver.
            if error.errno not in (errno.EBUSY, errno.ENOENT):
                raise
            return None

    def read_back_function_id(self, port: int) -> str:
        """Return the id of the function loaded in a port, rebinding a VF or the card to see it."""
        if not self.shared and self.function_id(port) is None:
            for vf in self.vfs([port]):
                vf.bind(HOST_DRIVER)
        if self.function_id(port) is None:
            self.recover(port)
        function = self.function_id(port)
        if function is None:
            raise DriverError(f"port {port} of {self.pf.address} shows no function id")
        return function

    def program(self, port: int, file: Path, offset: int, owner_vfs: Sequence[int] = ()) -> None:
        """Program a port through the kernel, with the file's bytes from `offset` on.

        Raise InUse if the region is open, except on `owner_vfs`: the VFs of whoever asked for it.
        """
        self._require_unused(port, owner_vfs)
        try:
            self.host.reconfigure(_device_node(self.fme_path()), port, file, offset)
        except OSError as error:
            raise self._recover_from_failure(port, str(error.strerror)) from error

    def program_with_clocks(self, port: int, file: Path) -> None:
        """Program a port with OPAE's fpgaconf, which sets the user clocks as the kernel cannot."""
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
            raise self._recover_from_failure(port, done.complaint())

    def require_operating(self) -> None:
        """Raise DriverError unless the FPGA manager reports that programming succeeded."""
        paths = self.host.glob(self.fme_path(), f"{MANAGER}/state")
        if (states := [self.host.read(path) for path in paths]) != ["operating"]:
            raise DriverError(f"after programming, the engine's state is {', '.join(states)}")

    def _require_unused(self, port: int, owner_vfs: Sequence[int] = ()) -> None:
        """Raise InUse if the region is open, except on `owner_vfs`. The kernel does not check."""
        self.require_closed([self.pf], port)
        others = [number for number in self.vf_numbers(port) if number not in owner_vfs]
        self.require_closed([*self.vfs(others), *sibling_pfs(self.pf)])

    def _recover_from_failure(self, port: int, fallback: str) -> DriverError:
        """Recover a port after a failed programming, if possible, and return the error to raise."""
        statuses = self.host.glob(self.fme_path(), f"{MANAGER}/status")
        said = ", ".join(line for path in statuses for line in self.host.read(path).splitlines())
        # The kernel now counts the port as disabled, though on a VF that does not show.
        # If another region is in use there can be no rebind, and the release resets the port.
        with suppress(InUse):
            self.recover(port)
        return DriverError(f"programming failed: {said or fallback}")

    def enable_vfs(self) -> None:
        """Enable all the card's VFs. The kernel takes them all at once, so they then stay on."""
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
                    self.recover(port)  # A disabled port would stay so on its VF.
            for path in self._port_paths(self.pf):
                port = int(self.host.read(f"{path}/id"))
                self.host.ioctl(_device_node(self.fme_path()), dfl_abi.PORT_RELEASE, port)
        self.host.write(f"{self.pf.path}/sriov_numvfs", str(count))

    def reset_port(self, port: int) -> None:
        """Reset a port's region, or raise InUse if anybody has it open."""
        path = self._port_path(port)
        if path is None:
            raise DriverError(f"port {port} of {self.pf.address} cannot be reached to reset it")
        self._require_unused(port)
        self.host.ioctl(_device_node(path), dfl_abi.PORT_RESET)

    def recover(self, port: int) -> None:
        """Rebind the card to revive a disabled or driverless port. This removes the VFs.

        Raise InUse if any part of the card is open, or another region is handed out.
        """
        everything = self.vfs(range(self.total_vfs))
        self.require_closed([self.pf, *everything, *sibling_pfs(self.pf)])
        ours = {vf.address for vf in self.vfs(self.vf_numbers(port))}
        if any(is_handed_out(vf) and vf.address not in ours for vf in everything):
            raise InUse(f"{self.pf.address} must be rebound, but another of its regions is in use")
        self.pf.unbind()
        self.pf.bind(HOST_DRIVER)

    def require_closed(self, functions: Sequence[pci.Function], port: int | None = None) -> None:
        """Raise InUse if a guest has one of the functions open, or a process has their port."""
        for function in functions:
            function.require_closed()
            for node in self._port_nodes(function, port):
                if self.host.is_open(node):
                    raise InUse(f"{node} is open in a process on the host")

    def why_held(self, port: int) -> str | None:
        """Return a message that names the host processes with the port open, or None.

        Users of the management engine do not count.
        """
        functions = [self.pf, *self.vfs(self.vf_numbers(port))]
        nodes = {node: each.address for each in functions for node in self._port_nodes(each, port)}
        return device_nodes.why_held(self.host, nodes)

    def _port_nodes(self, function: pci.Function, port: int | None) -> list[str]:
        """Return the /dev nodes of one or all of a function's ports."""
        paths = self._port_paths(function, port)
        return [_device_node(path) for path in paths if self.host.exists(f"{path}/dev")]

    def _port_path(self, port: int) -> str | None:
        """Return a port's sysfs directory, on the PF or its VF, or None if the host lacks it."""
        functions = [self.pf] if self.shared else [self.pf, *self.vfs([port])]
        return next((path for each in functions for path in self._port_paths(each, port)), None)

    def _port_paths(self, function: pci.Function, port: int | None = None) -> list[str]:
        """Return the sysfs directories of one or all of a function's ports.

        A port with no driver is left out: it has no id, and its node cannot be opened.
        """
        ids = {
            path: self.host.read_optional(f"{path}/id") for path in feature_paths(function, "port")
        }
        return [path for path, shown in ids.items() if shown and port in (None, int(shown))]


def feature_paths(function: pci.Function, kind: str) -> list[str]:
    """Return the sysfs directories of a function's engine ("fme") or ports ("port")."""
    patterns = (f"fpga_region/region*/dfl-{kind}.*", f"fpga/intel-fpga-dev.*/intel-fpga-{kind}.*")
    return [path for each in patterns for path in function.host.glob(function.path, each)]


def sibling_pfs(pf: pci.Function) -> list[pci.Function]:
    """Return the other PFs in the card's slot, which its region may serve."""
    found = (pci.Function(pf.host, f"{pf.address[:-1]}{number}") for number in range(8))
    return [f for f in found if f.address != pf.address and f.exists() and not f.is_vf()]


def is_handed_out(vf: pci.Function) -> bool:
    """Return whether a VF is bound to something other than an FPGA host driver, such as VFIO."""
    return vf.driver() not in (None, HOST_DRIVER, "intel-fpga-pci")


def _device_node(path: str) -> str:
    """Return the /dev node of an engine or a port, given its sysfs directory."""
    return f"/dev/{PurePosixPath(path).name}"
