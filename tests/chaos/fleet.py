"""Two APIs, two conductors and three agents, on a database and a broker of their own."""

import signal
from contextlib import ExitStack, contextmanager

from tests.chaos import servers
from tests.support.api import Api, eventually
from tests.support.hardware import SimulatedHardware
from tests.support.services import Services

HOSTS = ("one", "two", "three")
DEPLOYABLES_PER_HOST = 4
# Every timer keeps its default.
CONFIG = """
[DEFAULT]
host = controller
transport_url = {transport}
state_path = {directory}
[database]
connection = {database}
[api]
auth_strategy = noauth
[agent]
simulate = true
enabled_drivers = mdev_driver, intel_fpga_driver, fake_driver
"""


def one_mariadb(stack, directory):
    server, url = servers.mariadb(stack, directory / "database")
    server.wait_until_ready()
    return {"database": server}, [url, url]


@contextmanager
def open_fleet(directory, start_databases=one_mariadb):
    with ExitStack() as stack:
        # A run that is told to end must take its servers with it.
        usual = signal.signal(signal.SIGTERM, signal.default_int_handler)
        stack.callback(signal.signal, signal.SIGTERM, usual)
        yield Fleet(stack, directory, start_databases)


class Fleet:
    def __init__(self, stack, directory, start_databases):
        """`start_databases` gives the servers by name, and a URL for each API and its conductor."""
        broker, transport = servers.rabbitmq(stack, directory / "broker")
        databases, self.database_urls = start_databases(stack, directory)
        self.database_url = self.database_urls[0]
        self.services = services = Services(stack, directory)
        services.config.write_text(
            CONFIG.format(transport=transport, directory=directory, database=self.database_url)
        )
        self.hardware = {host: SimulatedHardware(directory, host) for host in HOSTS}
        services.manage("db", "upgrade")

        ports = [servers.lasting_port() for _ in range(2)]
        self.apis = [Api(f"http://127.0.0.1:{port}") for port in ports]
        self.api = self.apis[0]
        for n, port, url in zip((1, 2), ports, self.database_urls, strict=True):
            own = f"[database]\nconnection = {url}\n"
            services.api(f"api-{n}", f"{own}[api]\nport = {port}\n")
            services.conductor(f"conductor-{n}", f"{own}[DEFAULT]\nhost = controller-{n}\n")
        for host in HOSTS:
            services.agent(host)
        self.processes = {**services.all, "broker": broker, **databases}
        for process in self.processes.values():
            process.wait_until_ready()
        eventually(
            lambda: len(self.api.all("deployables")) == DEPLOYABLES_PER_HOST * len(HOSTS), 120
        )

    @contextmanager
    def paused(self, name):
        self.processes[name].signal_all(signal.SIGSTOP)
        try:
            yield
        finally:
            self.processes[name].signal_all(signal.SIGCONT)

    @contextmanager
    def killed(self, name):
        self.processes[name].kill()
        try:
            yield
        finally:
            self.processes[name].start()

    @contextmanager
    def stopped(self, name):
        status = self.processes[name].stop()
        try:
            assert status == 0, f"SIGTERM ended {name} with status {status}"
            yield
        finally:
            self.processes[name].start()
