"""The OpenStack lab as tests see it, and accel deployed in it."""

import fcntl
import os
import shlex
import socket
import subprocess
from contextlib import ExitStack
from pathlib import Path
from urllib.parse import urlsplit

from keystoneauth1 import adapter, session
from keystoneauth1.identity import v3

from tests.support.api import Api, eventually
from tests.support.hardware import SimulatedHardware
from tests.support.processes import ROOT
from tests.support.servers import scratch_database
from tests.support.services import Services, delete_queues

LAB = Path(os.environ.get("ACCEL_TEST_OPENSTACK_LAB") or ROOT / ".labs/openstack").absolute()
IN_LAB = Path(__file__).with_name("in_lab")
DEPLOYABLES_PER_HOST = 4

CREDENTIALS = """\
auth_type = password
auth_url = {OS_AUTH_URL}
username = {LAB_SERVICE_USER}
password = {LAB_SERVICE_PASSWORD}
user_domain_id = default
project_name = {LAB_SERVICE_PROJECT}
project_domain_id = default
region_name = {OS_REGION_NAME}"""

CONFIG = """\
[DEFAULT]
host = controller
transport_url = {LAB_TRANSPORT_URL}
state_path = {directory}
periodic_interval = 5
[api]
port = {port}
[agent]
simulate = true
enabled_drivers = fake_driver, mdev_driver, intel_fpga_driver
[database]
connection = {database}
[keystone_authtoken]
{credentials}
www_authenticate_uri = {OS_AUTH_URL}
[placement]
{credentials}
[nova]
{credentials}
[glance]
{credentials}
"""


class User:
    """An adapter for each service. A status of 400 or more raises, unless raise_exc=False."""

    def __init__(self, env, name, project):
        plugin = v3.Password(
            env["OS_AUTH_URL"],
            username=name,
            password=env["OS_PASSWORD"],
            project_name=project,
            user_domain_id="default",
            project_domain_id="default",
        )
        self.session = session.Session(plugin, timeout=120)
        self.env = {key: value for key, value in env.items() if key.startswith("OS_")}
        self.env |= {"OS_USERNAME": name, "OS_PROJECT_NAME": project}
        self.identity = self._adapter("identity")
        self.compute = self._adapter("compute", "2.95")
        self.placement = self._adapter("placement", "1.39")
        self.image = self._adapter("image")
        self.accelerator = self._adapter("accelerator")

    def _adapter(self, kind, microversion=None):
        return adapter.Adapter(
            self.session, service_type=kind, interface="public", default_microversion=microversion
        )

    @property
    def token(self):
        return self.session.get_token()

    @property
    def project_id(self):
        return self.session.get_project_id()


class Cloud:
    """Adapter paths follow the catalog's URL, so only those of `image` start with a version."""

    def __init__(self, directory=LAB):
        self.directory = directory
        printed = subprocess.run(
            [ROOT / "tools/openstack-lab/openstack-lab", "env", directory],
            capture_output=True,
            text=True,
        )
        assert printed.returncode == 0, printed.stderr
        words = shlex.split(printed.stdout)
        self.env = dict(word.split("=", 1) for word in words if word != "export")
        self.bin = Path(self.env["LAB_BIN"])
        self.all_hosts = self.env["LAB_HOSTS"].split()
        self.hosts = self.all_hosts[:2]
        """Those that get an agent, unless a test gives `Accel` machines."""
        self._users = {}
        self.admin = self.as_user("admin")
        assert self.admin.compute.get("/flavors").json()["flavors"], "the lab is not ready"

    def as_user(self, name, project=None):
        project = project or {"admin": "admin", "demo": "demo"}.get(name.split("-")[0], "service")
        if (name, project) not in self._users:
            self._users[name, project] = User(self.env, name, project)
        return self._users[name, project]

    def service_token(self):
        """What Nova sends as X-Service-Token."""
        return self.as_user("nova").token

    def environment(self, env=None):
        """For a program of the lab, which runs as the admin unless `env` says otherwise."""
        merged = {**os.environ, **self.env, **(env or {})}
        # Or each run would compile OpenStack afresh.
        merged.pop("PYTHONDONTWRITEBYTECODE", None)
        return merged

    def run(self, program, *arguments, env=None, timeout=170, **options):
        return subprocess.run(
            [self.bin / program, *map(str, arguments)],
            capture_output=True,
            text=True,
            env=self.environment(env),
            timeout=timeout,
            **options,
        )

    def upload(self, data, user=None, **properties):
        """Store an image in Glance, and return its id."""
        glance = (user or self.admin).image
        fields = {"disk_format": "raw", "container_format": "bare", **properties}
        image = glance.post("/v2/images", json=fields).json()["id"]
        binary = {"Content-Type": "application/octet-stream"}
        glance.put(f"/v2/images/{image}/file", data=data, headers=binary)
        return image

    def child_providers(self):
        found = self.admin.placement.get("/resource_providers").json()["resource_providers"]
        return {each["name"]: each for each in found if each["parent_provider_uuid"]}

    def delete_provider(self, uuid):
        """Placement keeps a provider that has allocations, so those go first."""
        placement, path = self.admin.placement, f"/resource_providers/{uuid}"
        for consumer in placement.get(f"{path}/allocations").json()["allocations"]:
            placement.delete(f"/allocations/{consumer}", raise_exc=False)
        placement.delete(path)


class Accel:
    """accel-api at the catalog's URL, accel-conductor, and an accel-agent for each compute host.

    `machines` has the simulated machine of each host, if they are not the usual ones.
    Entering it calls prepare() and start(). A subclass can act between the two.
    """

    def __init__(self, cloud, directory, config="", machines=None):
        self.machines = machines or dict.fromkeys(cloud.hosts)
        self.cloud, self.directory, self._more_config = cloud, directory, config
        self.url = cloud.env["LAB_ACCELERATOR_URL"].removesuffix("/v2")
        self.api = self.api_as(cloud.admin, service_token=True)
        self.stack = ExitStack()
        self.services = Services(self.stack, directory)
        self.config, self.manage = self.services.config, self.services.manage

    def __enter__(self):
        try:
            self.prepare()
            self.start()
        except BaseException:
            self.stack.close()
            raise
        return self

    def __exit__(self, *_exception):
        self.stack.close()

    def api_as(self, user, service_token=False):
        headers = {"X-Auth-Token": user.token}
        if service_token:
            headers["X-Service-Token"] = self.cloud.service_token()
        return Api(self.url, headers)

    def prepare(self):
        # The catalog has one URL, so deployments take turns.
        lock = self.stack.enter_context((self.cloud.directory / "accelerator.lock").open("w"))
        fcntl.flock(lock, fcntl.LOCK_EX)
        self.stack.callback(self._delete_providers, set(self.cloud.child_providers()))
        self.database = self.stack.enter_context(scratch_database("mariadb"))
        delete_queues(self.cloud.env["LAB_TRANSPORT_URL"], self.machines)

        env = self.cloud.env
        text = CONFIG.format(
            credentials=CREDENTIALS.format(**env),
            directory=self.directory,
            port=urlsplit(self.url).port,
            database=self.database,
            **env,
        )
        self.config.write_text(text + self._more_config)
        self.manage("db", "upgrade")
        self.hardware = {
            host: SimulatedHardware(self.directory, host, machine)
            for host, machine in self.machines.items()
        }

    def start(self):
        with socket.socket() as probe:
            taken = probe.connect_ex(("127.0.0.1", urlsplit(self.url).port)) == 0
        assert not taken, f"another service is listening at {self.url}"
        self.conductor, self.server = self.services.conductor(), self.services.api()
        self.agents = {host: self._start_agent(host) for host in self.machines}
        self.services.wait_until_ready()
        eventually(self._has_every_deployable)

    def wait_for_placement(self):
        """Until every deployable has its provider. A GPU is blank until a profile asks for it."""

        def offered(deployable):
            path = f"/resource_providers/{deployable['rp_uuid']}/inventories"
            reply = self.cloud.admin.placement.get(path, raise_exc=False)
            is_gpu = deployable["offers"][0]["resource_class"] == "VGPU"
            return reply.ok and deployable["placement"] and (is_gpu or reply.json()["inventories"])

        eventually(lambda: all(map(offered, self.api.all("deployables"))))

    def _has_every_deployable(self):
        try:
            return len(self.api.all("deployables")) >= DEPLOYABLES_PER_HOST * len(self.agents)
        except OSError:
            return False

    def _start_agent(self, host):
        return self.services.agent(host)

    def _delete_providers(self, found_at_start):
        for name, provider in self.cloud.child_providers().items():
            if name not in found_at_start:
                self.cloud.delete_provider(provider["uuid"])
