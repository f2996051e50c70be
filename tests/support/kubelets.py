"""accel-kube's node, a step at a time, between a rig and stand-ins for Kubernetes.

tests/kube has the real kubelet and API server. tests/released/write_state.py runs against both
this module and the release's, so the names that it uses must stay.
"""

import json
import re
import tempfile
from contextlib import ExitStack, closing
from pathlib import Path

from google.protobuf import json_format
from google.protobuf.message_factory import GetMessageClass

from accel.client.kube_supply import SupplyClient
from accel.kube.k8s_client import K8sClient
from accel.kube.kubelet import rpc
from accel.kube.node import Node
from accel.kube.projects import ProjectRule
from accel.kube.settings import PluginResource, Settings
from tests.support import kube
from tests.support.api import new_uuid
from tests.support.guests import Served
from tests.support.stand_in import StandIn

GRACE = 30


def to_message(descriptor, fields):
    return json_format.ParseDict(fields, GetMessageClass(descriptor)())


def to_dict(message):
    return json_format.MessageToDict(
        message, always_print_fields_with_no_presence=True, preserving_proto_field_name=True
    )


def call(socket, method, fields):
    """Make a gRPC call, with dictionaries for its messages."""
    return to_dict(rpc.call(socket, method, to_message(method.input_type, fields), 100))


class ApiServer:
    """A stand-in for the Kubernetes API. While `outage` is set, it answers with that status."""

    def __init__(self, stack):
        self.objects, self.outage = {}, None
        self.url = stack.enter_context(closing(StandIn(self._answer))).url

    def add(self, plural, body):
        body["metadata"] |= {"uid": new_uuid(), "creationTimestamp": "2030-01-01T00:00:00Z"}
        self.objects[plural, body["metadata"]["name"]] = body
        return body

    def all(self, plural):
        return [body for (kind, _), body in self.objects.items() if kind == plural]

    def _answer(self, request):
        if self.outage:
            return self.outage, {"message": "not now"}
        path = re.sub("^namespaces/[^/]+/", "", request.path.partition("/v1/")[2])
        plural, _, name = path.partition("/")
        if request.method in ("POST", "PUT"):
            body = request.json
            body["metadata"]["resourceVersion"] = "1"
            return 200, self.add(plural, body)
        if not name:
            terms = request.GET.get("fieldSelector", "").split(",")
            node = dict(term.split("=") for term in terms if term).get("spec.nodeName")
            found = [e for e in self.all(plural) if node in (None, e["spec"].get("nodeName", ""))]
            return 200, {"metadata": {}, "items": found}
        if (plural, name) not in self.objects:
            return 404, {"kind": "Status", "code": 404, "details": {"name": name}}
        take = self.objects.pop if request.method == "DELETE" else self.objects.get
        return 200, take((plural, name))


class Kubelet:
    """A stand-in kubelet, which lists `pods` and keeps the device plugin's registrations."""

    def __init__(self, directory):
        self.directory, self.pods, self.sockets, self._servers = directory, [], {}, []

    def start(self):
        for socket in self.directory.glob("device-plugins/*"):
            socket.unlink()
        self._servers = [
            rpc.serve(self.directory / folder / "kubelet.sock", {method: handler})
            for folder, method, handler in (
                ("device-plugins", rpc.REGISTER, self._register),
                ("pod-resources", rpc.LIST_PODS, self._list_pods),
            )
        ]

    def stop(self):
        self.sockets = {}
        for server in self._servers:
            server.stop(None).wait()

    def hold(self, name, resource, ids, namespace="default"):
        devices = [{"resource": resource, "ids": ids}]
        self.pods.append(
            {"namespace": namespace, "name": name, "containers": [{"devices": devices}]}
        )

    def checkpoint(self, pod_uid, resource, ids):
        """Write the file that alone tells whose a plain init container's devices are."""
        entry = {"PodUID": pod_uid, "ResourceName": resource, "DeviceIDs": {"-1": ids}}
        path = self.directory / "device-plugins/kubelet_internal_checkpoint"
        path.write_text(json.dumps({"Data": {"PodDeviceEntries": [entry]}}))

    def call(self, resource, method, request):
        return call(self.sockets[resource], method, request)

    def devices(self, resource):
        with rpc.connect(self.sockets[resource]) as channel:
            request = to_message(rpc.LIST_AND_WATCH.input_type, {})
            listed = to_dict(next(rpc.stub(channel, rpc.LIST_AND_WATCH)(request, timeout=100)))
        return {each.pop("id"): each for each in listed["devices"]}

    def allocate(self, resource, *ids):
        return self.call(resource, rpc.ALLOCATE, {"containers": [{"ids": ids}]})["containers"][0]

    def start_container(self, resource, *ids):
        self.call(resource, rpc.PRE_START, {"ids": ids})

    def claims(self, method, claim, **changed):
        named = {key: claim["metadata"][key] for key in ("namespace", "name", "uid")} | changed
        socket = self.directory / "plugins_registry/accel.local.sock"
        return call(socket, method, {"claims": [named]})["claims"][named["uid"]]

    def _register(self, request, _context):
        socket = self.directory / "device-plugins" / request.endpoint
        assert call(socket, rpc.GET_OPTIONS, {}) == to_dict(request.options)
        self.sockets[request.resource] = socket
        return to_message(rpc.REGISTER.output_type, {})

    def _list_pods(self, _request, _context):
        return to_message(rpc.LIST_PODS.output_type, {"pods": self.pods})


class Site(Served):
    """A served rig and a stand-in Kubernetes API. `seconds` is accel-kube's clock."""

    def __init__(self, rig, stack):
        super().__init__(rig, stack)
        self.stack, self.k8s, self.seconds = stack, ApiServer(stack), 0
        selectors = [{"cel": {"expression": 'device.driver == "accel.local"'}}]
        self.k8s.add(
            "deviceclasses", {"metadata": {"name": "accel.local"}, "spec": {"selectors": selectors}}
        )

    def _answer(self, request):
        answer = super()._answer(request)
        if request.method == "POST":
            for host, hardware in self.rig.hardware.items():
                kube.show_groups(hardware, self.rig.directory / host)
        return answer

    def pending(self, name, **options):
        """Add an unschedulable pod."""
        pod = kube.pod(name, **options)
        pod["status"] = {"phase": "Pending", "conditions": [{"reason": "Unschedulable"}]}
        return self.k8s.add("pods", pod)


class Plugin:
    """One node: its kubelet, and its accel-kube."""

    def __init__(self, site, name, *resources):
        self.site, self.name, self._stack = site, name, ExitStack()
        # pytest's own folders are too deep for a socket's name.
        self.directory = Path(site.stack.enter_context(tempfile.TemporaryDirectory()))
        self.cdi, self.sysfs = self.directory / "cdi", site.rig.directory / name
        self.host_root = self.directory / "host"
        self.checkpoint_dir = self.directory / "plugins/accel.local/leases"
        self.kubeconfig = self.directory / "kubeconfig"
        config = {
            "current-context": "it",
            "contexts": [{"name": "it", "context": {"cluster": "it", "user": "it"}}],
            "clusters": [{"name": "it", "cluster": {"server": site.k8s.url}}],
            "users": [{"name": "it", "user": {"token": "secret"}}],
        }
        self.kubeconfig.write_text(json.dumps(config))
        self.record = site.k8s.add("nodes", {"metadata": {"name": name}, "spec": {}})
        self.kubelet = Kubelet(self.directory)
        self.kubelet.start()
        site.stack.callback(self.kubelet.stop)
        site.stack.callback(self._stack.close)
        self.restart(*resources)

    def restart(self, *resources, projects=()):
        self._stack.close()
        settings = Settings(
            node=self.name,
            host=self.name,
            resources=tuple(map(PluginResource.parse, resources)),
            project_rules=tuple(map(ProjectRule.parse, projects)),
            kubelet_dir=self.directory,
            cdi_dir=self.cdi,
            sysfs=self.sysfs,
            host_root=self.host_root,
            grace=GRACE,
            clock=lambda: self.site.seconds,
        )
        client = self._stack.enter_context(SupplyClient(self.site.url))
        k8s = self._stack.enter_context(closing(K8sClient(self.name, self.kubeconfig)))
        self.node = Node(settings, client, k8s, self._stack)
        self.step()

    def step(self, after=0):
        self.site.seconds += after
        self.node.register()
        self.node.step()

    def advertised(self, offer):
        slices = (each["spec"] for each in self.site.k8s.all("resourceslices"))
        devices = (d for each in slices if each["nodeName"] == self.name for d in each["devices"])
        return [
            d["name"] for d in devices if d["attributes"]["accel.local/offer"]["string"] == offer
        ]

    def want(self, offer):
        """Keep a pod pending on the offer for one step, and return the devices advertised."""
        self.site.k8s.add("resourceclaims", kube.claim("wanting", kube.offer_is(offer)))
        self.site.pending("wanting", claimed="wanting")
        self.step()
        del self.site.k8s.objects["pods", "wanting"]
        return self.advertised(offer)

    def allocate(self, name, *devices, parameters=None, namespace="default", **fields):
        """Add a claim that has been allocated these devices, as by the scheduler."""
        claim = self.site.k8s.add("resourceclaims", kube.claim(name, "true"))
        claim["metadata"]["namespace"] = namespace
        common = {"driver": "accel.local", "pool": self.name, "request": "gpu", **fields}
        config = [{"opaque": {"driver": "accel.local", "parameters": parameters or {}}}]
        results = [{**common, "device": device} for device in devices]
        claim["status"] = {"allocation": {"devices": {"results": results, "config": config}}}
        return claim

    def prepare(self, claim, **options):
        return self.kubelet.claims(rpc.PREPARE, claim, **options)

    def unprepare(self, claim, **options):
        return self.kubelet.claims(rpc.UNPREPARE, claim, **options)
