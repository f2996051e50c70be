"""accel, Placement and accel-kube in the Kubernetes lab, on simulated cards."""

import base64
import json
import os
import stat
import subprocess
import threading
import time
from contextlib import closing, suppress
from pathlib import Path

import requests
import webob
import yaml

from accel.sim import toolkit
from accel.sim.cards.intel_fpga import Fpga
from accel.sim.cards.mdev_gpu import Gpu, GpuType
from accel.sim.cards.nvidia import NvidiaGpu
from accel.sim.machine import Machine
from tests.support import kube
from tests.support.api import Api, eventually, new_uuid
from tests.support.hardware import SimulatedHardware
from tests.support.manual import Shell, commands
from tests.support.processes import ROOT, Process, Serve, free_port
from tests.support.stand_in import StandIn

LOGS, CDI, STATE = Path("/var/log"), Path("/var/run/cdi"), Path("/run/kube-lab")
NODE, GPU, DESKTOP_GPU, FPGA = "lab", "0000:3b:00.0", "0000:af:00.0", "0000:5e:00.0"
MIG_GPU, MIG_PATH = "0000:42:00.0", ("pci0000:40", "0000:40:01.0")
DESKTOP = "accel.local/sim.desk-2q"
PLURALS = {
    "DeviceClass": "deviceclasses",
    "ValidatingAdmissionPolicy": "validatingadmissionpolicies",
}
NAMESPACED = ("Pod", "ResourceClaim", "ResourceClaimTemplate", "ServiceAccount", "DaemonSet")
PODS, DRA = "/api/v1/namespaces/default/pods", "/apis/resource.k8s.io/v1"
CLAIMS = f"{DRA}/namespaces/default/resourceclaims"

CONFIG = """
[DEFAULT]
periodic_interval = 5
[agent]
enabled_drivers = nvidia_gpu_driver, mdev_driver, intel_fpga_driver, cpu_pool_driver
[cpu_pools]
exclusive = fast:2-3,10-11,6-7,14-15
[nova]
oldest_compute_release = 34
[placement]
auth_type = admin_token
token = admin
endpoint = {placement}
drain_time = 2
hold_time = 6
"""


def until(look):
    """As `eventually`, at a pace that leaves the cluster its CPU."""
    return eventually(lambda: look() or time.sleep(0.4), 240)


def fit_to_lab(body):
    """Adapt an object if it is a pod, as the lab has one image and no pod network."""
    if body["kind"] == "Pod":
        body["spec"] |= {"hostNetwork": True, "terminationGracePeriodSeconds": 1}
        for each in (*body["spec"]["containers"], *body["spec"].get("initContainers", ())):
            each["image"] = "localhost/busybox:lab"
    return body


def copy_manifests(home):
    for source in kube.MANIFESTS.rglob("*.yaml"):
        copy = home / source.relative_to(ROOT)
        copy.parent.mkdir(parents=True, exist_ok=True)
        copy.write_text(yaml.safe_dump_all(map(fit_to_lab, yaml.safe_load_all(source.read_text()))))


class Kubernetes:
    def __init__(self, token=None):
        self.token = token or (STATE / "token").read_text().strip()

    def send(self, method, path, body=None):
        return requests.request(
            method,
            f"https://127.0.0.1:6443{path}",
            json=body,
            headers={"Authorization": f"Bearer {self.token}"},
            verify=STATE / "server.crt",
            timeout=60,
        )

    def call(self, method, path, body=None):
        reply = self.send(method, path, body)
        assert reply.ok, reply.text
        return reply.json()

    def create(self, body):
        kind, version = body["kind"], body["apiVersion"]
        path = f"/api/{version}" if version == "v1" else f"/apis/{version}"
        if kind in NAMESPACED:
            path += f"/namespaces/{body['metadata'].get('namespace', 'default')}"
        plural = PLURALS.get(kind, f"{kind.lower()}s")
        return self.call("POST", f"{path}/{plural}?fieldValidation=Strict", fit_to_lab(body))

    def apply(self, name):
        return [
            self.create(each) for each in yaml.safe_load_all((kube.MANIFESTS / name).read_text())
        ]

    def items(self, path):
        return self.call("GET", path)["items"]

    def pod(self, name):
        return self.call("GET", f"{PODS}/{name}")

    def is_running(self, name):
        status = self.pod(name)["status"]
        assert status["phase"] != "Failed", status
        return status["phase"] == "Running"

    def is_unschedulable(self, name):
        conditions = self.pod(name)["status"].get("conditions", ())
        return any(each.get("reason") == "Unschedulable" for each in conditions)

    def output(self, name, container="main"):
        """The lines that the container printed when it last started."""
        folder = LOGS / f"pods/default_{name}_{self.pod(name)['metadata']['uid']}/{container}"

        def lines():
            logs = sorted(folder.glob("*.log"))
            said = logs[-1].read_text().splitlines() if logs else []
            return [line.split(" ", 3)[-1] for line in said]

        until(lambda: "ready" in lines())
        return lines()

    def events(self, name):
        path = f"/api/v1/namespaces/default/events?fieldSelector=involvedObject.name={name}"
        return "\n".join(each["message"] for each in self.items(path))

    def delete(self, *names):
        for name in names:
            self.call("DELETE", f"{PODS}/{name}")
        until(lambda: all(self.send("GET", f"{PODS}/{n}").status_code == 404 for n in names))

    def advertised(self, address):
        """The offer of each of the card's devices in the slices."""
        slices = self.items(f"{DRA}/resourceslices")
        found = [device["attributes"] for each in slices for device in each["spec"]["devices"]]
        here = (each for each in found if each["accel.local/address"]["string"] == address)
        return [each["accel.local/offer"]["string"] for each in here]

    def allocatable(self, resource):
        return self.call("GET", f"/api/v1/nodes/{NODE}")["status"]["allocatable"].get(resource)


class Placement:
    """The real service, from the OpenStack lab's environment, without Keystone."""

    def __init__(self, stack, directory):
        port = free_port()
        self.url = f"http://127.0.0.1:{port}"
        (directory / "placement.conf").write_text(
            "[api]\nauth_strategy = noauth2\n[placement_database]\nsync_on_startup = true\n"
            f"connection = sqlite:///{directory}/placement.db\n"
        )
        python = Path(os.environ["KUBE_LAB"]).parent / "openstack/venv/bin/python"
        serve = [ROOT / "tools/openstack-lab/serve.py", "placement.wsgi.api", port]
        environment = {**os.environ, "OS_PLACEMENT_CONFIG_DIR": str(directory)}
        self.process = Process(LOGS / "placement.log", python, *serve, env=environment)
        stack.callback(self.process.kill)

    def add_compute_node(self):
        def answers():
            assert self.process.child.poll() is None, self.process.log.read_text()
            with suppress(requests.ConnectionError):
                return self.call("GET", "/")

        until(answers)
        self.call("POST", "/resource_providers", {"name": NODE})

    def call(self, method, path, body=None):
        headers = {"X-Auth-Token": "admin", "OpenStack-API-Version": "placement 1.36"}
        reply = requests.request(method, self.url + path, json=body, headers=headers, timeout=60)
        assert reply.ok, reply.text
        return reply.json() if reply.content else None

    def offered(self, provider):
        """The provider's generation if Nova can be granted a unit there, or else None."""
        found = self.call("GET", f"/resource_providers/{provider}/inventories")
        unreserved = any(each["total"] > each["reserved"] for each in found["inventories"].values())
        return found["resource_provider_generation"] if unreserved else None

    def allocate(self, provider, instance):
        allocations = {provider: {"resources": {"VGPU": 1}}}
        owner = {"project_id": new_uuid(), "user_id": new_uuid(), "consumer_generation": None}
        self.call("PUT", f"/allocations/{instance}", {"allocations": allocations, **owner})


class AccelKube(Process):
    """accel-kube, once the manifests are applied. `credentials` has its variables for `url`."""

    def __init__(self, stack, directory, url, credentials, hardware, *options):
        self._url, self._hardware = url, hardware
        self._sysfs, self._showing = directory / "sys", threading.Lock()
        relay = stack.enter_context(closing(StandIn(self._relay)))
        self.account = self._account(directory / "kubeconfig")
        options += ("--kubeconfig", directory / "kubeconfig", "--sysfs-root", self._sysfs)
        options += ("--interval", 1, "--grace", 6)
        environment = {**os.environ, **credentials, "ACCEL_URL": relay.url}
        super().__init__(LOGS / "accel-kube.log", "accel-kube", *options, env=environment)
        stack.callback(self.kill)
        self.wait_for("registered accel.local\n")

    def _account(self, kubeconfig):
        """The shipped service account, with a token that names the node, as a pod's does."""
        node = {"apiVersion": "v1", "kind": "Node", "name": NODE}
        path = "/api/v1/namespaces/accel/serviceaccounts/accel-kube/token"
        spec = {"boundObjectRef": node, "expirationSeconds": 86400}
        token = Kubernetes().call("POST", path, {"spec": spec})["status"]["token"]
        config = yaml.safe_load(Path(os.environ["KUBECONFIG"]).read_text())
        config["users"][0]["user"]["token"] = token
        kubeconfig.write_text(json.dumps(config))
        return Kubernetes(token)

    def _relay(self, request):
        """A unit that accel has made is in /sys and /dev before accel-kube hears of it."""
        api = Api(self._url, {"X-Auth-Token": request.headers["X-Auth-Token"]})
        try:
            reply = api.send(request.method, request.path_qs, request.body or None)
        except requests.ConnectionError:
            return 502, {}
        if request.path.startswith("/v2/bindings"):
            with self._showing:
                for node in map(
                    Path, ["/dev/vfio/vfio", *kube.show_groups(self._hardware, self._sysfs)]
                ):
                    if not node.exists():
                        node.parent.mkdir(exist_ok=True)
                        os.mknod(node, stat.S_IFCHR | 0o666, os.stat("/dev/null").st_rdev)
        return webob.Response(reply.body, reply.status, content_type="application/json")


class Lab:
    def __init__(self, stack, directory):
        self.placement = Placement(stack, directory)
        self.k8s, self._log = Kubernetes(), ""
        desktop = Gpu(address=DESKTOP_GPU, numa_node=1, types={"desk": GpuType("2Q", 2, 4, 2048)})
        machine = Machine([Gpu(address=GPU), desktop], [Fpga(address=FPGA, numa_node=1)])
        machine.nvidia.append(NvidiaGpu(address="0000:41:00.0", model="t4", persistent=True))
        machine.nvidia.append(NvidiaGpu(address=MIG_GPU, model="h100", pci_path=MIG_PATH))
        self.hardware = SimulatedHardware(directory / "state", NODE, machine)
        (directory / "serve.log").symlink_to(LOGS / "accel.log")
        self.placement.add_compute_node()
        self.accel = Serve(
            directory, "--simulate", config=CONFIG.format(placement=self.placement.url)
        )
        stack.callback(self.accel.kill)
        self.api = self.accel.api
        copy_manifests(directory)
        self.shell = Shell(directory, NODE=NODE, **self.accel.env)
        secret = self._deploy()
        options = ["--resource", f"{DESKTOP}=desk"]
        options += ["--nvidia-spec", toolkit.install(directory / "nvidia")]
        url = secret["ACCEL_URL"]
        self.plugin = AccelKube(stack, directory, url, secret, self.hardware, *options)
        self.account = self.plugin.account

    def _deploy(self):
        """Follow the guide, and return the variables that the DaemonSet's pod would get here."""
        self.shell.run(commands("docs/guides/kubernetes.md", "Deploy"))
        (daemons,) = self.k8s.items("/apis/apps/v1/namespaces/accel/daemonsets")
        pod = daemons["spec"]["template"]["spec"]
        labels = self.k8s.call("GET", f"/api/v1/nodes/{NODE}")["metadata"]["labels"]
        assert pod["nodeSelector"].items() <= labels.items()
        name = pod["containers"][0]["envFrom"][0]["secretRef"]["name"]
        secret = self.k8s.call("GET", f"/api/v1/namespaces/accel/secrets/{name}")
        return {key: base64.b64decode(value).decode() for key, value in secret["data"].items()}

    def service(self, action, name):
        subprocess.run([ROOT / "tools/kube-lab/kube-lab", action, name], check=True)

    def vans(self, instance=None):
        return self.api.all("vans", f"instance={instance}" if instance else "")

    def run_claim(self, name, offer):
        """Start a pod with a claim of its name, and return the claim's UID."""
        made = self.k8s.create(kube.claim(name, kube.offer_is(offer)))
        self.k8s.create(kube.pod(name, claimed=name))
        return made["metadata"]["uid"]

    def clear(self):
        """Once the pods have gone, everything must be free with no further step."""
        self.k8s.call("DELETE", PODS)
        until(lambda: not self.k8s.items(PODS))
        self.k8s.call("DELETE", CLAIMS)
        until(lambda: not self.k8s.items(CLAIMS) and not self.vans())
        assert self.hardware.mdevs() == {}
        assert kube.cdi_devices(CDI) == {}
        said = self.new_log()
        assert "Traceback" not in said
        assert "answered 403" not in said

    def new_log(self):
        before, self._log = self._log, self.plugin.log.read_text()
        return self._log.removeprefix(before)
