"""Reads an Alveo card through XRT's sysfs files, and programs and resets it with XRT's tools."""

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
POLL_INTERVAL = 0.2


class AlveoCard:
    """An Alveo card's management function and user function.

    The management function can write the flash, so it always stays with the host.
    """

    def __init__(self, host: Host, address: str) -> None:
        self.host = host
        self.first, second = card_functions(host, address)
        if not self.first.exists():
            raise Missing(f"{address} is not on the PCI bus")
        # Some early shells have the user function first.
        swapped = second.driver() == MANAGEMENT_DRIVER or self.first.driver() == USER_DRIVER
        self.management, self.user = (second, self.first) if swapped else (self.first, second)

    def shell_name(self) -> str:
        return self._read_rom("VBNV")

    def interface(self) -> str:
        """Return the shell's interface id, which a bitstream must have been built for.

        Like XRT, it ignores the shell's timestamp if the shell has interface UUIDs.
        """
        ids = [uuid.UUID(line) for line in self._interface_uuids()]
        timestamp = int(self._read_rom("timestamp") or 0)
        if timestamp and not ids:
            return fpga_interfaces.from_timestamp(timestamp)
        name = self.shell_name()
        if not (ids or name):
            raise Unsuitable("its shell shows no interface UUID, timestamp or name")
        by_name = fpga_interfaces.from_platform_name(name) if name else ""
        return f"{fpga_interfaces.from_uuids(ids)} {by_name}".strip()

    def loaded_xclbins(self) -> list[str]:
        """Return the UUIDs of the xclbins loaded since xocl bound the user function."""
        lines = (self.host.read_optional(f"{self.user.path}/xclbinuuid") or "").split()
        return [str(each) for each in map(uuid.UUID, lines) if each.int]

    def count_clients(self) -> int:
        """Return how many host processes have a context open. XRT's node is not exclusive."""
        status = self.host.read_optional(f"{self.user.path}/kdsstat") or ""
        found = re.search(r"^contexts:\s*([0-9]+)", status, re.MULTILINE)
        return int(found[1]) if found else 0

    def is_ready(self, function: pci.Function) -> bool:
        """Return whether XRT's driver reports the function as ready."""
        # One driver writes the flag in decimal, and the other in hex.
        return bool(int(self.host.read_optional(f"{function.path}/ready") or "0", 0))

    def require_idle(self) -> None:
        """Raise InUse if a guest or a host process has the card, as a reset would break it."""
        self.management.require_closed()
        self.user.require_unused()
        if self.count_clients():
            raise InUse(f"{self.user.address} is open in a process on the host")

    def require_tool(self, *names: str) -> str:
        """Return the first of these XRT programs that is installed, or raise DriverError."""
        for name in names:
            if self.host.has_tool(name):
                return name
        raise DriverError(f"XRT's {' or '.join(names)} is not installed")

    def program(self, file: Path, timeout: float) -> None:
        """Reset the card, waiting up to `timeout` seconds for it, and load an xclbin file."""
        tool = self.require_tool("xrt-smi", "xbutil")  # Older XRT releases call it xbutil.
        # Reset first: XRT skips an xclbin whose UUID is loaded, and any file can claim any UUID.
        self.reset(timeout)
        self._run_tool(tool, ["program", "--device", self.user.address, "--user", str(file)])

    def reset(self, timeout: float) -> None:
        """Reset the whole card, rebind both functions to XRT, and check that no xclbin is left."""
        self.require_tool("xbmgmt")
        self.require_idle()
        self.management.bind(MANAGEMENT_DRIVER)
        self.user.unbind()  # The reset takes the link down, whichever driver has the function.
        try:
            self._run_tool("xbmgmt", ["reset", "--device", self.management.address, "--force"])
        finally:
            self.user.bind(USER_DRIVER)
        self._wait_until_ready(timeout)
        # A freshly bound xocl never shows an xclbin, so ask the management function.
        layouts = self.host.glob(self.management.path, "icap.*/ip_layout")
        memories = self.host.glob(self.management.path, "icap.*/mem_topology")
        if any(map(self.host.read, layouts + memories)):
            raise DriverError(f"{self.first.address} still shows an xclbin after its reset")

    def _wait_until_ready(self, timeout: float) -> None:
        """Wait until both functions are ready, or raise DriverError after `timeout` seconds.

        The two drivers finish their mailbox handshake only after the probe has returned.
        """
        deadline = time.monotonic() + timeout
        while not (self.is_ready(self.management) and self.is_ready(self.user)):
            if time.monotonic() >= deadline:
                raise DriverError(f"{self.first.address} is not ready {timeout:g} s after a reset")
            time.sleep(POLL_INTERVAL)

    def _run_tool(self, tool: str, arguments: Sequence[str]) -> None:
        output = self.host.run(tool, arguments, timeout=TOOL_TIMEOUT)
        if output.status:
            raise DriverError(f"{tool} {arguments[0]} failed: {output.complaint()}")

    def _read_rom(self, name: str) -> str:
        """Return an attribute of the shell's feature ROM, or "" if it is absent."""
        return next(map(self.host.read, self.host.glob(self.management.path, f"rom.*/{name}")), "")

    def _interface_uuids(self) -> list[str]:
        try:
            text = self.host.read_optional(f"{self.management.path}/interface_uuids")
        except OSError as error:
            if error.errno != errno.EINVAL:  # The shell has no device tree.
                raise
            return []
        return (text or "").split()


def card_functions(host: Host, address: str) -> tuple[pci.Function, pci.Function]:
    """Return functions 0 and 1 of the PCI slot that `address` is in."""
    slot = address.rpartition(".")[0]
    return pci.Function(host, f"{slot}.0"), pci.Function(host, f"{slot}.1")
