"""The device plugin: one socket for each resource name."""

import threading
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from pathlib import Path

import grpc

from accel.kube.checkpoint import Checkpoint
from accel.kube.device_plugin.allocations import PluginAllocations
from accel.kube.errors import EXPECTED_ERRORS, LOG, message_for_tenant
from accel.kube.inventory import NodeInventory, group_name_of, short_hash
from accel.kube.kubelet import rpc
from accel.kube.kubelet.rpc import Message
from accel.kube.settings import Settings

OPTIONS = {"pre_start": True, "preferred_allocation": True}


def prefer(choice: Message, numa: Mapping[str, int | None], used: Collection[str]) -> list[str]:
    """One NUMA node, then one card, then units that need no cleaning, then the fullest card."""
    chosen: list[str] = list(choice["required"])
    left = set(choice["available"]) - set(chosen)
    while left and (needed := choice["size"] - len(chosen)) > 0:
        nodes, cards = {numa.get(name) for name in chosen}, set(map(group_name_of, chosen))
        on_node, on_card = Counter(map(numa.get, left)), Counter(map(group_name_of, left))
        costs = [
            (
                numa.get(name) not in nodes,
                on_node[numa.get(name)] < needed,
                group_name_of(name) not in cards,
                on_card[group_name_of(name)] < needed,
                name in used,
                on_card[group_name_of(name)],
                name,
            )
            for name in left
        ]
        chosen.append(min(costs)[-1])
        left.remove(chosen[-1])
    return chosen


class DevicePlugin:
    def __init__(
        self,
        resource: str,
        settings: Settings,
        stock: NodeInventory,
        leases: Checkpoint,
        tenancy: PluginAllocations,
    ) -> None:
        self.resource = resource
        self._stock = stock
        self._leases = leases
        self._tenancy = tenancy
        self._kubelet = settings.kubelet_dir / "device-plugins/kubelet.sock"
        self._socket = self._kubelet.with_name(f"accel-{short_hash(resource)}.sock")
        self._server: grpc.Server | None = None
        self._registered_with: tuple[int, int] | None = None
        self._changed = threading.Condition()
        self._devices: list[Message] = []
        self._numa: dict[str, int | None] = {}
        self.refresh()

    def refresh(self) -> None:
        """Free units are unhealthy while accel is away, which keeps new pods pending."""
        numa, healthy, leased = {}, {}, self._leases.routes()
        for kind in self._stock.kinds or ():
            if kind.route == self.resource and kind.supplied:
                usable = kind.open and not (kind.deployable.unavailable or self._stock.fault)
                for name in kind.names(leased):
                    numa[name], healthy[name] = kind.deployable.numa_node, usable
        for lease in self._tenancy.leases():
            if lease.route == self.resource and lease.van and self._tenancy.in_use(lease):
                numa[lease.name] = lease.van.numa_node
                healthy[lease.name] = not self._tenancy.fault(lease)
        devices = [_device(name, healthy[name], numa[name]) for name in sorted(numa)]
        with self._changed:
            self._devices, self._numa = devices, numa
            self._changed.notify_all()

    def healthy(self) -> int:
        return sum(each["health"] == "Healthy" for each in self._devices)

    def register(self) -> None:
        """Unless it is registered. A kubelet that starts deletes the socket, and makes its own."""
        kubelet = _identity(self._kubelet)
        if kubelet == self._registered_with and self._socket.exists():
            return
        self.stop()
        handlers: dict[rpc.Method, rpc.Handler] = {
            rpc.GET_OPTIONS: lambda _request, _context: OPTIONS,
            rpc.LIST_AND_WATCH: self._watch,
            rpc.PREFER: self._prefer,
            rpc.ALLOCATE: _reporting(self._allocate),
            rpc.PRE_START: _reporting(self._start),
        }
        # First, as the kubelet calls back before it answers.
        self._server = rpc.serve(self._socket, handlers)
        named = {"version": "v1beta1", "endpoint": self._socket.name, "resource": self.resource}
        self._registered_with = kubelet
        try:
            rpc.call(self._kubelet, rpc.REGISTER, {**named, "options": OPTIONS})
        except BaseException:
            self._registered_with = None
            raise
        LOG.info("The kubelet has registered %s", self.resource)

    def stop(self) -> None:
        if server := self._server:
            self._server = None
            server.stop(None).wait()
        self._registered_with = None

    def _watch(self, _request: Message, context: grpc.ServicerContext) -> Iterator[Message]:
        server, sent = self._server, None
        try:
            while context.is_active():
                with self._changed:
                    if self._devices == sent:
                        self._changed.wait(0.2)
                    devices = self._devices
                if devices != sent:
                    yield {"devices": (sent := devices)}
        finally:
            if server and server is self._server:  # The kubelet never asks a second time.
                self._registered_with = None

    def _prefer(self, request: Message, _context: grpc.ServicerContext) -> Message:
        used = {lease.name for lease in self._tenancy.leases() if lease.started}
        return {"containers": [{"ids": prefer(c, self._numa, used)} for c in request["containers"]]}

    def _allocate(self, request: Message) -> Message:
        wanted: Sequence[Message] = request["containers"]
        return {"containers": [self._tenancy.allocate(self.resource, c["ids"]) for c in wanted]}

    def _start(self, request: Message) -> Message:
        for name in request["ids"]:
            self._tenancy.start(self.resource, name)
        return {}


def _reporting(work: Callable[[Message], Message]) -> rpc.Handler:
    def handle(request: Message, context: grpc.ServicerContext) -> Message:
        try:
            return work(request)
        except EXPECTED_ERRORS as error:
            LOG.warning("%s", error)
            context.abort(grpc.StatusCode.UNAVAILABLE, message_for_tenant(error))

    return handle


def _device(name: str, healthy: bool, numa_node: int | None) -> Message:
    topology = {} if numa_node is None else {"topology": {"nodes": [{"id": numa_node}]}}
    return {"id": name, "health": "Healthy" if healthy else "Unhealthy", **topology}


def _identity(path: Path) -> tuple[int, int]:
    """A new file may well get the inode of the one that it replaces."""
    found = path.stat()
    return found.st_ino, found.st_mtime_ns
