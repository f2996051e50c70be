"""accel and Cyborg, each as two API workers, a conductor and two agents with the fake driver."""

from benchmarks import resource_usage
from benchmarks.infrastructure import HERE, must_run
from tests.chaos.servers import lasting_port
from tests.support.api import Api, eventually
from tests.support.processes import BIN

HEADERS = {
    "X-Roles": "admin,member,reader",
    "X-Service-Roles": "service",
    "X-User-Id": "1" * 32,
    "X-Project-Id": "2" * 32,
}
CYBORG_PIPELINE = """
[pipeline:main]
pipeline = request_id api_v2
[app:api_v2]
paste.app_factory = cyborg.api.app:app_factory
[filter:request_id]
paste.filter_factory = oslo_middleware:RequestId.factory
"""


class Deployment:
    name: str

    def __init__(self, stack, infra, suffix="", config=""):
        self.infra, self.stack, self.services = infra, stack, {}
        self.account = f"bench_{self.name}"
        self.database_url = infra.database(self.account, suffix)
        self.hosts = [f"{self.name}{suffix}{number}" for number in (1, 2)]
        self.config = infra.directory / f"{self.name}{suffix}.conf"
        self.config.write_text(
            f"[DEFAULT]\nhost = {self.name}-controller\n"
            f"state_path = {infra.directory / self.name}\n"
            f"transport_url = {infra.transport_url}\n"
            f"[database]\nconnection = {self.database_url}\n{config}"
        )

    def start(self):
        self.start_controller()
        self.start_agents()
        eventually(lambda: len(self.api.all("deployables")) >= len(self.hosts), 600)
        return self

    def start_agents(self):
        for host in self.hosts:
            self.infra.add_compute_node(host)
            own = self.infra.directory / f"{host}.conf"
            own.write_text(
                f"[DEFAULT]\nhost = {host}\n"
                f"[agent]\nresource_provider_name = {host}\nenabled_drivers = fake_driver\n"
            )
            self._launch(host, "agent", f"--config-file={own}")
        for service in self.services.values():
            service.wait_until_ready()

    def cpu(self, *names):
        """Seconds so far, of these services or of all."""
        return sum(resource_usage.cpu(self.services[name]) for name in names or self.services)

    def megabytes(self, name):
        return resource_usage.peak_megabytes(self.services[name])

    def statements(self):
        return self.infra.statements(self.account)

    def _add_config(self, text):
        self.config.write_text(self.config.read_text() + text)

    def _launch(self, name, kind, *options):
        program = self.bin / f"{self.name}-{kind}"
        self.services[name] = self.infra.launch(
            self.stack,
            f"{self.config.stem}-{name}",
            self.READY[kind],
            program,
            f"--config-file={self.config}",
            *options,
        )


class Accel(Deployment):
    name, bin = "accel", BIN
    READY = {"api": "Listening on", "conductor": "has started", "agent": "is ready"}  # noqa: RUF012

    def upgrade(self):
        must_run(BIN / "accel-manage", "--config-file", self.config, "db", "upgrade")

    def start_controller(self):
        port = lasting_port()
        self._add_config(f"[api]\nauth_strategy = noauth\napi_workers = 2\nport = {port}\n")
        self.upgrade()
        self._launch("api", "api")
        self._launch("conductor", "conductor")
        self.api = Api(f"http://127.0.0.1:{port}", HEADERS)
        # The first line is from the trial start, before the workers start.
        eventually(lambda: self.services["api"].log.read_text().count("Listening on") >= 3, 600)


class Cyborg(Deployment):
    name = "cyborg"
    READY = dict.fromkeys(("conductor", "agent"), "Created RPC server")

    def start_controller(self):
        infra, self.bin = self.infra, self.infra.peer_bin
        (pipeline := infra.directory / "api-paste.ini").write_text(CYBORG_PIPELINE)
        self._add_config(
            f"[api]\napi_paste_config = {pipeline}\n"
            f"[oslo_concurrency]\nlock_path = {infra.directory}\n"
        )
        must_run(self.bin / "cyborg-dbsync", "--config-file", self.config, "upgrade")
        self._launch("conductor", "conductor")
        options = ["--workers", 2, "--threads", 16]
        self.services["api"], url = infra.serve_wsgi(
            self.stack, "cyborg", "cyborg.wsgi.api", self.config, *options
        )
        self.api = Api(url, HEADERS)
        self.services["conductor"].wait_until_ready()

    def report(self, count):
        """Have the first host report its devices, which have not changed."""
        files = self.config, self.infra.directory / f"{self.hosts[0]}.conf"
        options = (f"--config-file={each}" for each in files)
        must_run(self.bin / "python", "-P", HERE / "cyborg_reports.py", count, *options)
