"""The device plugin's gRPC server: one socket for each resource name."""

import threading
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import grpc

from accel.kube.checkpoint import Checkpoint
from accel.kube.device_plugin.allocations import PluginAllocations
from accel.kube.device_plugin.preferences import choose_preferred
from accel.kube.errors import EXPECTED_ERRORS, LOG, message_for_tenant
from accel.kube.inventory import NodeInventory, short_hash
from accel.kube.kubelet import rpc
from accel.kube.kubelet.proto import device_plugin_pb2 as pb
from accel.kube.settings import Settings

OPTIONS = pb.Options(pre_start=True, preferred_allocation=True)
HEALTHY, UNHEALTHY = "Healthy", "Unhealthy"


class DevicePlugin:
    """Serves one resource to the kubelet."""

    def __init__(
        self,
        resource: str,
        settings: Settings,
        inventory: NodeInventory,
        checkpoint: Checkpoint,
        allocations: PluginAllocations,
    ) -> None:
        self.resource = resource
        self._inventory = inventory
        self._checkpoint = checkpoint
        self._allocations = allocations
        self._kubelet_socket = settings.kubelet_dir / "device-plugins/kubelet.sock"
        self._socket = self._kubelet_socket.with_name(f"accel-{short_hash(resource)}.sock")
        self._server: grpc.Server | None = None
        self._registered_with: tuple[int, int] | None = None
        """The identity of the kubelet's socket when the plugin last registered."""
        self._changed = threading.Condition()
        self._devices: list[pb.Device] = []
        self._numa: dict[str, int | None] = {}
        self.refresh()

    def refresh(self) -> None:
        """Rebuild the list of devices and their health that ListAndWatch sends.

        Free devices are unhealthy while accel is unreachable, which keeps new pods pending.

        So are those of a device that takes no binds. One in use is unhealthy only if its VAN is
        lost, even on a held-back card: the kubelet would fail its pod after a restart.
        """
        numa, healthy = {}, {}
        in_use = self._checkpoint.resources_by_name()
        for group in self._inventory.groups or ():
            if group.resource == self.resource and group.supplied:
                out_of_service = group.deployable.unavailable or self._inventory.outage
                for name in group.device_names(in_use):
                    numa[name] = group.deployable.numa_node
                    healthy[name] = group.is_open and not out_of_service
        for device in self._checkpoint.plugin_devices():
            if device.resource == self.resource and device.van and self._allocations.in_use(device):
                numa[device.name] = device.van.numa_node
                healthy[device.name] = not self._allocations.fault_of(device)
        devices = [_device_message(name, healthy[name], numa[name]) for name in sorted(numa)]
        with self._changed:
            self._devices, self._numa = devices, numa
            self._changed.notify_all()

    def count_healthy(self) -> int:
        return sum(device.health == HEALTHY for device in self._devices)

    def register(self) -> None:
        """Start the server and register with the kubelet, unless this kubelet already has it.

        A kubelet that starts deletes the plugins' sockets, and makes its own anew.
        """
        kubelet = _file_identity(self._kubelet_socket)
        if kubelet == self._registered_with and self._socket.exists():
            return
        self.stop()
        handlers: rpc.Handlers = {
            rpc.GET_OPTIONS: lambda _request, _context: OPTIONS,
            rpc.LIST_AND_WATCH: self._list_and_watch,
            rpc.PREFER: self._get_preferred_allocation,
            rpc.ALLOCATE: _abort_on_error(self._allocate),
            rpc.PRE_START: _abort_on_error(self._pre_start_container),
        }
        # The server starts first, because the kubelet calls back before it answers.
        self._server = rpc.serve(self._socket, handlers)
        request = pb.RegisterRequest(
            version="v1beta1", endpoint=self._socket.name, resource=self.resource, options=OPTIONS
        )
        self._registered_with = kubelet
        try:
            rpc.call(self._kubelet_socket, rpc.REGISTER, request)
        except BaseException:
            self._registered_with = None
            raise
        LOG.info("The kubelet has registered %s", self.resource)

    def stop(self) -> None:
        if server := self._server:
            self._server = None
            server.stop(None).wait()
        self._registered_with = None

    def _list_and_watch(
        self, _request: pb.Empty, context: grpc.ServicerContext
    ) -> Iterator[pb.DeviceList]:
        """Stream the device list to the kubelet: at once, and then after each change."""
        server, sent = self._server, None
        try:
            while context.is_active():
                with self._changed:
                    if self._devices == sent:
                        self._changed.wait(0.2)
                    devices = self._devices
                if devices != sent:
                    sent = devices
                    yield pb.DeviceList(devices=devices)
        finally:
            # The kubelet never opens a second stream, so the plugin must register again.
            if server and server is self._server:
                self._registered_with = None

    def _get_preferred_allocation(
        self, request: pb.PreferenceRequest, _context: grpc.ServicerContext
    ) -> pb.DeviceIdsByContainer:
        dirty = {device.name for device in self._checkpoint.plugin_devices() if device.started}
        groups = self._inventory.groups or ()
        choices = [choose_preferred(each, groups, self._numa, dirty) for each in request.containers]
        return pb.DeviceIdsByContainer(containers=[pb.DeviceIds(ids=ids) for ids in choices])

    def _allocate(self, request: pb.DeviceIdsByContainer) -> pb.AllocateResponse:
        """Handle Allocate: bind each container's devices."""
        allocated = [self._allocations.allocate(self.resource, c.ids) for c in request.containers]
        return pb.AllocateResponse(containers=allocated)

    def _pre_start_container(self, request: pb.DeviceIds) -> pb.Empty:
        """Handle PreStartContainer: refuse the start unless each device is usable and in quota."""
        self._allocations.before_start(self.resource, request.ids)
        return pb.Empty()


def _abort_on_error(handler: Callable[[Any], Any]) -> rpc.Handler:
    """Wrap a handler so that an expected error is logged, and fails the call with its message."""

    def handle(request: Any, context: grpc.ServicerContext) -> Any:
        try:
            return handler(request)
        except EXPECTED_ERRORS as error:
            LOG.warning("%s", error)
            context.abort(grpc.StatusCode.UNAVAILABLE, message_for_tenant(error))

    return handle


def _device_message(name: str, healthy: bool, numa_node: int | None) -> pb.Device:
    """Return a device's entry in the list that the kubelet is sent."""
    topology = None if numa_node is None else pb.Topology(nodes=[pb.NumaNode(id=numa_node)])
    return pb.Device(id=name, health=HEALTHY if healthy else UNHEALTHY, topology=topology)


def _file_identity(path: Path) -> tuple[int, int]:
    """Return the file's inode and mtime. A new file may well get the old one's inode."""
    status = path.stat()
    return status.st_ino, status.st_mtime_ns
