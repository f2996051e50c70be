"""The kubelet's gRPC calls that accel uses, with only the fields that it needs.

Names of messages and fields are not sent, so they are ours. The numbers are the kubelet's.
"""

from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import grpc
from google.protobuf import descriptor_pb2, descriptor_pool, json_format, message_factory

from accel.kube.errors import KubeError

Message = dict[str, Any]

# Each field is NUMBER:NAME:TYPE. A type may be [repeated], or {a map from strings}.
MESSAGES = {
    "Empty": "",
    # pluginregistration/v1
    "PluginInfo": "1:type:string 2:name:string 3:endpoint:string 4:versions:[string]",
    "RegistrationStatus": "1:registered:bool 2:error:string",
    # dra/v1
    "Claim": "1:namespace:string 2:uid:string 3:name:string",
    "Claims": "1:claims:[Claim]",
    "ClaimedDevice": "1:requests:[string] 2:pool:string 3:device:string 4:cdi_ids:[string]",
    "Prepared": "1:devices:[ClaimedDevice] 2:error:string",
    "AllPrepared": "1:claims:{Prepared}",
    "Unprepared": "1:error:string",
    "AllUnprepared": "1:claims:{Unprepared}",
    # deviceplugin/v1beta1
    "Options": "1:pre_start:bool 2:preferred_allocation:bool",
    "Registration": "1:version:string 2:endpoint:string 3:resource:string 4:options:Options",
    "NumaNode": "1:id:int64",
    "Topology": "1:nodes:[NumaNode]",
    "Device": "1:id:string 2:health:string 3:topology:Topology",
    "Devices": "1:devices:[Device]",
    "Choice": "1:available:[string] 2:required:[string] 3:size:int32",
    "Choices": "1:containers:[Choice]",
    "Ids": "1:ids:[string]",
    "AllIds": "1:containers:[Ids]",
    "DeviceNode": "1:container_path:string 2:host_path:string 3:permissions:string",
    "CdiDevice": "1:name:string",
    "Allocation": "1:envs:{string} 3:devices:[DeviceNode] 5:cdi_devices:[CdiDevice]",
    "Allocations": "1:containers:[Allocation]",
    # podresources/v1
    "HeldDevices": "1:resource:string 2:ids:[string]",
    "HeldClaim": "2:name:string 3:namespace:string",
    "Container": "2:devices:[HeldDevices] 5:claims:[HeldClaim]",
    "Pod": "1:name:string 2:namespace:string 3:containers:[Container]",
    "Pods": "1:pods:[Pod]",
}


@dataclass(frozen=True)
class Method:
    service: str
    name: str
    request: str
    response: str
    streams: bool = False


_DRA = "k8s.io.kubelet.pkg.apis.dra.v1.DRAPlugin"
_WATCHER = "pluginregistration.Registration"
_PLUGIN = "v1beta1.DevicePlugin"

GET_INFO = Method(_WATCHER, "GetInfo", "Empty", "PluginInfo")
NOTIFY = Method(_WATCHER, "NotifyRegistrationStatus", "RegistrationStatus", "Empty")
PREPARE = Method(_DRA, "NodePrepareResources", "Claims", "AllPrepared")
UNPREPARE = Method(_DRA, "NodeUnprepareResources", "Claims", "AllUnprepared")
REGISTER = Method("v1beta1.Registration", "Register", "Registration", "Empty")
GET_OPTIONS = Method(_PLUGIN, "GetDevicePluginOptions", "Empty", "Options")
LIST_AND_WATCH = Method(_PLUGIN, "ListAndWatch", "Empty", "Devices", streams=True)
PREFER = Method(_PLUGIN, "GetPreferredAllocation", "Choices", "AllIds")
ALLOCATE = Method(_PLUGIN, "Allocate", "AllIds", "Allocations")
PRE_START = Method(_PLUGIN, "PreStartContainer", "Ids", "Empty")
LIST_PODS = Method("v1.PodResourcesLister", "List", "Empty", "Pods")

Handler = Callable[[Message, grpc.ServicerContext], Any]


def _describe(message: descriptor_pb2.DescriptorProto, fields: str) -> None:
    kinds = descriptor_pb2.FieldDescriptorProto
    for number, name, spelt in (each.split(":") for each in fields.split()):
        kind = spelt.strip("[]{}")
        label = kinds.LABEL_OPTIONAL if kind == spelt else kinds.LABEL_REPEATED
        field = message.field.add(name=name, number=int(number), label=label)
        if spelt.startswith("{"):
            entry = message.nested_type.add(name=f"{name.title()}Entry")
            entry.options.map_entry = True
            _describe(entry, f"1:key:string 2:value:{kind}")
            kind = f"{message.name}.{entry.name}"
        if kind.islower():
            field.type = getattr(kinds, f"TYPE_{kind.upper()}")
        else:
            field.type, field.type_name = kinds.TYPE_MESSAGE, f".{kind}"


def _classes() -> dict[str, Any]:
    file = descriptor_pb2.FileDescriptorProto(name="kubelet.proto", syntax="proto3")
    for name, fields in MESSAGES.items():
        _describe(file.message_type.add(name=name), fields)
    return message_factory.GetMessages([file], descriptor_pool.DescriptorPool())


_CLASSES = _classes()


def encoder(name: str) -> Callable[[Message], bytes]:
    return lambda value: json_format.ParseDict(value, _CLASSES[name]()).SerializeToString()


def decoder(name: str) -> Callable[[bytes], Message]:
    return lambda data: json_format.MessageToDict(
        _CLASSES[name].FromString(data),
        always_print_fields_with_no_presence=True,
        preserving_proto_field_name=True,
    )


def serve(socket: Path, handlers: Mapping[Method, Handler]) -> grpc.Server:
    server = grpc.server(ThreadPoolExecutor(16, "accel-kube"))
    for method, handler in handlers.items():
        wrap: Any = (
            grpc.unary_stream_rpc_method_handler
            if method.streams
            else grpc.unary_unary_rpc_method_handler
        )
        wrapped = {method.name: wrap(handler, decoder(method.request), encoder(method.response))}
        server.add_generic_rpc_handlers(
            [grpc.method_handlers_generic_handler(method.service, wrapped)]
        )
    socket.parent.mkdir(parents=True, exist_ok=True)
    socket.unlink(missing_ok=True)
    server.add_insecure_port(f"unix:{socket}")
    server.start()
    return server


@contextmanager
def connection(socket: Path) -> Iterator[grpc.Channel]:
    # Go's servers may refuse a socket's path as the authority. A shared subchannel would bring
    # along its back-off from the time when the kubelet was down.
    options = [
        ("grpc.default_authority", "localhost"),
        ("grpc.use_local_subchannel_pool", 1),
        ("grpc.max_receive_message_length", 64 << 20),
    ]
    with grpc.insecure_channel(f"unix:{socket}", options) as channel:
        yield channel


def stub(channel: grpc.Channel, method: Method) -> Any:
    make: Any = channel.unary_stream if method.streams else channel.unary_unary
    path = f"/{method.service}/{method.name}"
    return make(path, encoder(method.request), decoder(method.response))


def call(socket: Path, method: Method, request: Message, timeout: float = 10) -> Message:
    try:
        with connection(socket) as channel:
            answer: Message = stub(channel, method)(request, timeout=timeout)
    except grpc.RpcError as error:
        raise KubeError(f"{method.name} on {socket} failed: {error.details()}") from error
    return answer
