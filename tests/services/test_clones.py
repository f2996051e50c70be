"""Two agents with one host name, as processes, on a real broker and a real database's clock."""

from contextlib import ExitStack

import pytest

from tests.chaos.servers import rabbitmq
from tests.support.api import Api, eventually, vgpu
from tests.support.hardware import SimulatedHardware
from tests.support.processes import free_port
from tests.support.servers import scratch_database
from tests.support.services import Services

CONFIG = """
[DEFAULT]
host = controller
transport_url = {transport}
state_path = {directory}
heartbeat_interval = 1
[database]
connection = {database}
[api]
port = {port}
api_workers = 1
auth_strategy = noauth
[agent]
simulate = true
enabled_drivers = mdev_driver
"""


class Site:
    def __init__(self, stack, directory, database):
        self._directory, self.services, port = directory, Services(stack, directory), free_port()
        broker, transport = rabbitmq(stack, directory / "broker")
        self.services.config.write_text(
            CONFIG.format(transport=transport, directory=directory, database=database, port=port)
        )
        self.services.manage("db", "upgrade")
        broker.wait_until_ready()
        self.services.conductor()
        self.services.api()
        self.services.wait_until_ready()
        self.api, self.machines = Api(f"http://127.0.0.1:{port}"), {}

    def boot(self, label):
        """Start another machine that is called `one`, and return its boot id."""
        disk = self._directory / label
        self.machines[label] = SimulatedHardware(disk, "one")
        self.services.agent(
            label, f"[DEFAULT]\nhost = one\nstate_path = {disk}\n"
        ).wait_until_ready()
        return self.machines[label].host.boot_id()

    def await_roles(self, host, *clones):
        def roles():
            hosts = self.api.all("hosts")
            return [[each["boot_id"], *(c["boot_id"] for c in each["clones"])] for each in hosts]

        eventually(lambda: roles() == [[host, *clones]] and self.api.all("deployables"))

    def bind(self):
        """Returns the labels of the machines that have made the unit."""
        binding = self.api.try_bind(vgpu("simgpu-small"), wait=60).json
        assert binding["state"] == "Bound", binding
        van = binding["vans"][0]["uuid"]
        return [label for label, machine in self.machines.items() if van in machine.mdevs()]


@pytest.fixture
def site(server, tmp_path):
    with scratch_database(server) as database, ExitStack() as stack:
        yield (site := Site(stack, tmp_path, database))
    assert site.services.logs_with_tracebacks() == []


@pytest.mark.timeout(600)
def test_only_the_host_obeys_through_a_crash_and_until_an_admin_chooses_its_clone(site):
    """Known fault: two machines use one host name. Only the first obeys orders; the
    other is shown.
    """
    site.await_roles(first := site.boot("first"))
    site.await_roles(first, clone := site.boot("clone"))
    assert site.bind() == ["first"]
    site.services.all["clone"].wait_for("another one has its host name")

    site.services.all["first"].kill()
    with site.machines["first"].machine() as machine:
        machine.reboot()
    site.services.all["first"].start()
    site.await_roles(first := machine.boot_id, clone)
    assert site.bind() == ["first"]

    site.api.expect(204, "POST", "/v2/hosts/one/choose", {"boot_id": clone})
    site.await_roles(clone, first)
    assert site.bind() == ["clone"]
    assert "clock.jumped" not in {each["event"] for each in site.api.all("history")}
