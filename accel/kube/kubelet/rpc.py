"""Serves and calls the methods of the .proto files over Unix sockets.

gRPC's generated service stubs are not used: they refuse a grpcio older than their generator.
"""

from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import grpc
from google.protobuf.descriptor import MethodDescriptor as Method
from google.protobuf.message import Message
from google.protobuf.message_factory import GetMessageClass

from accel.kube.errors import KubeError
from accel.kube.kubelet.proto import device_plugin_pb2, dra_pb2, pod_resources_pb2, registration_pb2

Handler = Callable[[Any, grpc.ServicerContext], Message | Iterator[Message]]
Handlers = Mapping[Method, Handler]


def _method(stubs: Any, service: str, name: str) -> Method:
    method: Method = stubs.DESCRIPTOR.services_by_name[service].methods_by_name[name]
    return method


GET_INFO = _method(registration_pb2, "Registration", "GetInfo")
NOTIFY = _method(registration_pb2, "Registration", "NotifyRegistrationStatus")
PREPARE = _method(dra_pb2, "DRAPlugin", "NodePrepareResources")
UNPREPARE = _method(dra_pb2, "DRAPlugin", "NodeUnprepareResources")
REGISTER = _method(device_plugin_pb2, "Registration", "Register")
GET_OPTIONS = _method(device_plugin_pb2, "DevicePlugin", "GetDevicePluginOptions")
LIST_AND_WATCH = _method(device_plugin_pb2, "DevicePlugin", "ListAndWatch")
PREFER = _method(device_plugin_pb2, "DevicePlugin", "GetPreferredAllocation")
ALLOCATE = _method(device_plugin_pb2, "DevicePlugin", "Allocate")
PRE_START = _method(device_plugin_pb2, "DevicePlugin", "PreStartContainer")
LIST_PODS = _method(pod_resources_pb2, "PodResourcesLister", "List")


def serve(socket: Path, handlers: Handlers) -> grpc.Server:
    """Start a server on the socket, replacing any file that is there."""
    server = grpc.server(ThreadPoolExecutor(16, "accel-kube"))
    for method, handler in handlers.items():
        wrap: Any = grpc.unary_unary_rpc_method_handler
        if method.server_streaming:
            wrap = grpc.unary_stream_rpc_method_handler
        request, response = GetMessageClass(method.input_type), GetMessageClass(method.output_type)
        by_name = {method.name: wrap(handler, request.FromString, response.SerializeToString)}
        service = method.containing_service.full_name
        server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler(service, by_name)])
    socket.parent.mkdir(parents=True, exist_ok=True)
    socket.unlink(missing_ok=True)
    server.add_insecure_port(f"unix:{socket}")
    server.start()
    return server


@contextmanager
def connect(socket: Path) -> Iterator[grpc.Channel]:
    """Open a gRPC channel to the socket, for the length of the block."""
    options = [
        # Go's servers may refuse a socket's path as the authority.
        ("grpc.default_authority", "localhost"),
        # A shared subchannel would keep its back-off from when the kubelet was down.
        ("grpc.use_local_subchannel_pool", 1),
        ("grpc.max_receive_message_length", 64 << 20),
    ]
    with grpc.insecure_channel(f"unix:{socket}", options) as channel:
        yield channel


def stub(channel: grpc.Channel, method: Method) -> Any:
    """Return a function that calls the method over the channel."""
    make: Any = channel.unary_stream if method.server_streaming else channel.unary_unary
    request, response = GetMessageClass(method.input_type), GetMessageClass(method.output_type)
    path = f"/{method.containing_service.full_name}/{method.name}"
    return make(path, request.SerializeToString, response.FromString)


def call(socket: Path, method: Method, request: Message, timeout: float = 10) -> Any:
    """Make one call and return its response. Raise KubeError if it fails."""
    try:
        with connect(socket) as channel:
            return stub(channel, method)(request, timeout=timeout)
    except grpc.RpcError as error:
        raise KubeError(f"{method.name} on {socket} failed: {error.details()}") from error
