"""An Alveo card's two PCI functions, as XRT's drivers show them and its tools change them."""

import errno
import re
import time
import uuid
from collections.abc import Sequence
from pathlib import Path

from accel.drivers.contract.driver import DriverError, InUse, Missing, Unsuitable
from accel.drivers.contract.host import Host
from accel.drivers.host_access import pci
from accel.model.devices import fpga_interfaces

MANAGEMENT_DRIVER = "xclmgmt"
USER_DRIVER = "xocl"
TOOL_TIMEOUT = 120  # A card with a processor may take 50 s to come back from a reset.
POLL = 0.2


class AlveoCard:
    """The management function reaches the flash, so it stays with the host."""

    def __init__(self, host: Host, address: str) -> None:
        self.host = host
        self.first, second = card_functions(host, address)
        if not self.first.exists():
            raise Missing(f"{address} is not on the PCI bus")
        # Some early shells have the user function first.
        swapped = second.driver() == MANAGEMENT_DRIVER or self.first.driver() == USER_DRIVER
        self.management, self.user = (second, self.first) if swapped else (self.first, second)

    def shell_name(self) -> str:
        return self._rom("VBNV")

    def interface(self) -> str:
        """What a bitstream is checked against: XRT ignores the timestamp if there are UUIDs."""
        ids = [uuid.UUID(line) for line in self._interface_uuids()]
        timestamp = int(self._rom("timestamp") or 0)
        if timestamp and not ids:
            return fpga_interfaces.from_timestamp(timestamp)
        name = self.shell_name()
        if not (ids or name):
            raise Unsuitable("its shell shows no interface UUID, timestamp or name")
        return f"{fpga_interfaces.from_uuids(ids)} {fpga_interfaces.from_platform_name(name) if name else ''}".strip()

    def loaded_xclbins(self) -> list[str]:
        """The UUIDs of the xclbins that were loaded since xocl took the user function."""
        lines = (self.host.read_optional(f"{self.user.path}/xclbinuuid") or "").split()
        return [str(each) for each in map(uuid.UUID, lines) if each.int]

    def count_clients(self) -> int:
        """How many processes on the host have a context open. XRT's node is not exclusive."""
        status = self.host.read_optional(f"{self.user.path}/kdsstat") or ""
        found = re.search(r"^contexts:\s*([0-9]+)", status, re.MULTILINE)
        return int(found[1]) if found else 0

    def is_ready(self, function: pci.Function) -> bool:
        """One driver writes it in decimal, and the other in hex."""
        return bool(int(self.host.read_optional(f"{function.path}/ready") or "0", 0))

    def require_idle(self) -> None:
        """A reset would kill the card's users without a word."""
        self.management.require_closed()
        self.user.require_unused()
        if self.count_clients():
            raise InUse(f"{self.user.address} is open in a process on the host")

    def require_tool(self, *names: str) -> str:
        for name in names:
            if self.host.has_tool(name):
                return name
        raise DriverError(f"XRT's {' or '.join(names)} is not installed")

    def program(self, file: Path, patience: float) -> None:
        tool = self.require_tool("xrt-smi", "xbutil")  # The second is its name in older releases.
        # XRT skips an xclbin whose UUID it takes to be loaded, and any file can claim any UUID.
        self.reset(patience)
        self._run(tool, ["program", "--device", self.user.address, "--user", str(file)])

    def reset(self, patience: float) -> None:
        """Reset the whole card, and leave both functions with XRT."""
        self.require_tool("xbmgmt")
        self.require_idle()
        self.management.bind(MANAGEMENT_DRIVER)
        self.user.unbind()  # The link goes down under whichever driver has it.
        try:
            self._run("xbmgmt", ["reset", "--device", self.management.address, "--force"])
        finally:
            self.user.bind(USER_DRIVER)
        self._await_ready(patience)
        # A freshly bound xocl shows no xclbin in any case; the management side remembers one.
        layouts = self.host.glob(self.management.path, "icap.*/ip_layout")
        memories = self.host.glob(self.management.path, "icap.*/mem_topology")
        if any(map(self.host.read, layouts + memories)):
            raise DriverError(f"{self.first.address} still shows an xclbin after its reset")

    def _await_ready(self, patience: float) -> None:
        """The two drivers greet each other through a mailbox, after the probe has returned."""
        deadline = time.monotonic() + patience
        while not (self.is_ready(self.management) and self.is_ready(self.user)):
            if time.monotonic() >= deadline:
                raise DriverError(f"{self.first.address} is not ready {patience:g} s after a reset")
            time.sleep(POLL)

    def _run(self, tool: str, arguments: Sequence[str]) -> None:
        output = self.host.run(tool, arguments, timeout=TOOL_TIMEOUT)
        if output.status:
            raise DriverError(f"{tool} {arguments[0]} failed: {output.complaint()}")

    def _rom(self, name: str) -> str:
        return next(map(self.host.read, self.host.glob(self.management.path, f"rom.*/{name}")), "")

    def _interface_uuids(self) -> list[str]:
        try:
            return (
                self.host.read_optional(f"{self.management.path}/interface_uuids") or ""
            ).split()
        except OSError as error:
            if error.errno != errno.EINVAL:  # The shell has no device tree.
                raise
            return []


def card_functions(host: Host, address: str) -> tuple[pci.Function, pci.Function]:
    slot = address.rpartition(".")[0]
    return pci.Function(host, f"{slot}.0"), pci.Function(host, f"{slot}.1")
