"""An AMD Alveo card under XRT's drivers, with XRT's tools."""

import errno
import hashlib
import io
import uuid
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from accel.bitstreams import xclbin
from accel.drivers import Output
from accel.errors import Invalid
from accel.sim.pci_bus import Bus, Card, Function
from accel.sim.xclbins import INTERFACE, VBNV

NULL = str(uuid.UUID(int=0))
BASE_INTERFACE = "f6f1c3d2a0b94e5c8d7e6f5a4b3c2d1e"


@dataclass(kw_only=True)
class Alveo(Card):
    """An Alveo card. Its own address is the management function's; `user` is the other one."""

    drivers = ("xclmgmt", "xocl")

    driver: str | None = "xclmgmt"
    user: Function = field(default_factory=lambda: Function(address="", driver="xocl"))
    product: str = "5004"
    tools: tuple[str, ...] = ("xbmgmt", "xrt-smi")
    vbnv: str = VBNV
    interfaces: tuple[str, ...] = (BASE_INTERFACE, INTERFACE)
    """A shell that has none is identified by its timestamp."""
    timestamp: int = 0
    ready: bool = True
    mailbox_works: bool = True
    clients: int = 0
    """Processes on the host that have a context open."""
    logic: str = ""
    """The SHA-256 of the file that the fabric was last programmed from. A reset leaves it."""
    xclbin: str = NULL
    """The UUID that the management driver believes is loaded."""
    user_xclbin: str = NULL
    """The UUID that xocl believes is loaded. It forgets when it is unbound."""
    fail_next: str | None = None
    """The error with which the next programming fails."""
    loads: int = 0
    hot_resets: int = 0

    def __post_init__(self) -> None:
        self.user.address = self.user.address or f"{self.address[:-1]}1"

    def populate(self, bus: Bus) -> None:
        tree, factory = bus.tree, self.product.startswith("d")
        path = bus.add(self, self, "10ee", self.product, "120000")
        for name in self.tools:
            tree.tools[name].append(self._reset if name == "xbmgmt" else self._program)
        if self.driver == "xclmgmt":
            tree.add_attributes(
                path, {"mgmt_pf": "", "ready": int(self.ready), "mfg": int(factory)}
            )
            tree.add(f"{path}/interface_uuids", "\n".join(self.interfaces) or errno.EINVAL)
            tree.add_attributes(f"{path}/rom.m.0", {"VBNV": self.vbnv, "timestamp": self.timestamp})
            table = "" if self.xclbin == NULL else "\x01"
            tree.add_attributes(f"{path}/icap.m.0", {"ip_layout": table, "mem_topology": table})
        if factory:
            return
        path = bus.add(self.user, self, "10ee", f"{int(self.product, 16) + 1:x}", "120000")
        if self.user.driver == "xocl":
            status = f"xclbin:\t\t\t{self.user_xclbin}\ncontexts:\t\t{self.clients}\nclient pid:"
            tree.add_attributes(path, {"user_pf": "", "ready": hex(self._connected())})
            tree.add_attributes(path, {"xclbinuuid": self.user_xclbin, "kdsstat": status})
            minor = 128 + bus.cards.index(self)
            tree.add_device(f"{path}/drm/renderD{minor}", f"/dev/dri/renderD{minor}")

    def default_driver(self, function: Function) -> str | None:
        return "xocl" if function is self.user else "xclmgmt"

    def before_unbind(self, bus: Bus, function: Function) -> None:
        if function is self.user:
            self.user_xclbin, self.clients = NULL, 0
        else:
            self.xclbin = NULL

    def reboot(self) -> None:
        super().reboot()
        self.user.driver, self.user.override = "xocl", None
        self.xclbin, self.user_xclbin, self.logic, self.clients = NULL, NULL, "", 0

    def _connected(self) -> bool:
        """Return whether the user function can reach the management function's mailbox."""
        return self.driver == "xclmgmt" and self.ready and self.mailbox_works

    def _reset(self, arguments: Sequence[str]) -> Output | None:
        """Handle `xbmgmt reset`. Like the real one, it does not check who is using the card."""
        if arguments[2] != self.address or self.driver != "xclmgmt":
            return None
        self.xclbin = NULL
        self.hot_resets += 1
        return Output(0, f"Successfully reset Device[{self.address}]")

    def _program(self, arguments: Sequence[str]) -> Output | None:
        """Handle `xrt-smi program`."""
        if arguments[2] != self.user.address or self.user.driver != "xocl" or not self._connected():
            return None
        if why := self._download(Path(arguments[4]).read_bytes()):
            return Output(1, "", f"ERROR: Could not program device {self.user.address}: {why}")
        return Output(0, f"INFO: program succeeded on {self.user.address}")

    def _download(self, data: bytes) -> str | None:
        """Load an xclbin as XRT's drivers do. Return their error text, or None on success."""
        try:
            image = xclbin.read_header(io.BytesIO(data), "", len(data))
        except Invalid:
            return "Invalid argument"
        # Both drivers go by the UUID alone to see whether there is anything to do.
        if image.function_id == self.user_xclbin:
            return None
        if self.clients:
            return "Device or resource busy"
        if not self.interfaces and int.from_bytes(data[320:328], "little") != self.timestamp:
            return "Operation not supported"
        needed = {name.replace("-", "") for name in image.interface.split() if ":" not in name}
        if not needed <= set(self.interfaces):
            return "Invalid argument"
        if image.function_id != self.xclbin:
            why, self.fail_next = self.fail_next, None
            self.loads += 1
            if why:
                self.xclbin, self.user_xclbin, self.logic = NULL, NULL, ""
                return why
            self.logic = hashlib.sha256(data).hexdigest()
        self.xclbin = self.user_xclbin = image.function_id
        return None
