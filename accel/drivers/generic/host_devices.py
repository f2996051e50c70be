"""Offers the host's own character devices, such as /dev/kvm, to containers."""

import re
from collections.abc import Sequence
from typing import ClassVar

from oslo_config import cfg, types

from accel.drivers.contract.driver import Driver, Missing, trait
from accel.drivers.contract.full_host import FullHost
from accel.drivers.host_access import device_nodes
from accel.errors import Invalid
from accel.model.handles import DEVICE_NODE, SHARED, Handle, is_shared
from accel.model.hardware import UNLIMITED, Deployable, Device, Offer, Unit

PATH = re.compile(r"(?=.{,200}$)/dev(/[A-Za-z0-9_][A-Za-z0-9_.:+@-]*)+")


class CountedNodeType(types.String):
    """The oslo.config type of `PATH` or `PATH=COUNT`. It normalizes both to the latter."""

    def __call__(self, value: object) -> str:
        path, equals, count = (part.strip() for part in super().__call__(value).partition("="))
        if not PATH.fullmatch(path):
            raise ValueError(f"{path!r} is not one path under /dev, such as /dev/net/tun")
        # Catch PATH:COUNT. A real name may have colons, but not just one before a final number.
        if not equals and re.fullmatch(r"[^:]*:[0-9]+", path):
            raise ValueError(f"a count follows =, so write {path.replace(':', '=')}")
        if not equals or count.lower() == "unlimited":
            return f"{path}={UNLIMITED}"
        if not (count.isdecimal() and 0 < int(count) <= UNLIMITED):
            raise ValueError(f"{path} takes 1 to {UNLIMITED} owners, or unlimited, not {count!r}")
        return f"{path}={int(count)}"


class HostDeviceDriver(Driver):
    """`host_device_driver`. It never opens a node, which could arm a watchdog or rewind a tape."""

    host: FullHost
    options: ClassVar = {
        "host_devices": [
            cfg.MultiOpt(
                "nodes",
                item_type=types.List(CountedNodeType()),
                default=[],
                help="The character devices that host_device_driver offers, each as PATH, or as "
                "PATH=COUNT to limit its owners: /dev/kvm, /dev/hwrng=1. It may be repeated.",
            )
        ]
    }

    def __init__(self, host: FullHost, conf: cfg.ConfigOpts) -> None:
        super().__init__(host, conf)
        self._counts: dict[str, int] = {}
        for entry in (entry for line in conf.host_devices.nodes for entry in line):
            path, count = entry.split("=")
            if twin := next((each for each in self._counts if trait(each) == trait(path)), None):
                raise Invalid(f"[host_devices] nodes: {twin} and {path} are both {trait(path)}")
            self._counts[path] = int(count)

    def scan(self) -> Sequence[str]:
        return list(self._counts)

    def parts(self, address: str) -> Sequence[str]:
        """Return the real node, so that a node and a link to it are not counted separately."""
        return [self._require_node(address)]

    def inspect(self, address: str, ours: Sequence[Unit], last: Device | None) -> Device:
        self._require_node(address)
        name = re.sub(r"[^a-z0-9]+", "-", address.lower()).strip("-")
        offer = Offer(
            name=name, resource_class=trait(address), handle_type=DEVICE_NODE, draws={"owners": 1}
        )
        counters = {"owners": self._counts.get(address, 0)}
        part = Deployable(name=f"{self.conf.host}_{name}", offers=(offer,), counters=counters)
        return Device(
            address=address, type="HOST_DEVICE", vendor="host", model=address, deployables=(part,)
        )

    def prepare(self, address: str, unit: Unit) -> Handle:
        alone = self._counts.get(address) == 1
        return Handle(DEVICE_NODE, {"path": self._require_node(address)}, {} if alone else SHARED)

    def verify(self, address: str, unit: Unit) -> bool:
        assert unit.handle is not None
        return self.host.character_device(address) == unit.handle.info["path"]

    def release(self, address: str, unit: Unit) -> None:
        self.require_unused(address, unit)  # Nothing is removed.

    def require_unused(self, address: str, unit: Unit) -> None:
        """Raise InUse while a container has a single-owner node. A share cannot be held."""
        if unit.handle is None or is_shared(unit.handle.details):
            return
        # The host's own users, such as rngd, had the node before its owner did.
        nodes = [unit.handle.info["path"]]
        device_nodes.require_unused(self.host, nodes, address, lambda holder: holder.in_container)

    def _require_node(self, address: str) -> str:
        """Return the character device that the address is or links to, or raise Missing."""
        if node := self.host.character_device(address):
            return node
        raise Missing(f"this host has no character device {address}")
