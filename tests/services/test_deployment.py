"""accel-api, accel-conductor and two accel-agents, as processes, over RabbitMQ."""

import signal
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest

from tests import scenarios
from tests.support.api import Api, eventually, new_uuid, vgpu
from tests.support.hardware import GPU, SimulatedHardware
from tests.support.processes import arqload, free_port
from tests.support.servers import TRANSPORT_URL, scratch_database
from tests.support.services import Services, delete_queues

HOSTS = ("one", "two")
CONFIG = """
[DEFAULT]
host = controller
transport_url = {transport}
state_path = {directory}
periodic_interval = 1
[database]
connection = {database}
[api]
port = {port}
api_workers = 2
auth_strategy = noauth
[agent]
simulate = true
enabled_drivers = mdev_driver, intel_fpga_driver, fake_driver
"""


class Cluster:
    def __init__(self, stack, directory, database):
        self.directory, self.services = directory, Services(stack, directory)
        port = free_port()
        self.api = Api(f"http://127.0.0.1:{port}")
        self.services.config.write_text(
            CONFIG.format(
                transport=TRANSPORT_URL, directory=directory, database=database, port=port
            )
        )
        self.services.manage("db", "upgrade")
        self.hardware = {host: SimulatedHardware(directory, host) for host in HOSTS}

        # The conductor comes last, and has no queue yet, so the agents' first reports are lost.
        self.agents = {host: self.services.agent(host) for host in HOSTS}
        self.server = self.services.api()
        self.services.wait_until_ready()
        self.conductor = self.services.conductor()
        self.conductor.wait_until_ready()
        eventually(self.healthy)
        eventually(lambda: len(self.api.all("deployables")) == 8)

    def healthy(self):
        try:
            return self.api.get("/healthcheck")
        except OSError:
            return None


@pytest.fixture(scope="module")
def cluster(server, tmp_path_factory):
    delete_queues(TRANSPORT_URL, HOSTS)
    directory = tmp_path_factory.mktemp(server)
    with scratch_database(server) as database, ExitStack() as stack:
        yield (cluster := Cluster(stack, directory, database))
    assert cluster.services.logs_with_tracebacks() == []


@pytest.fixture(params=HOSTS)
def deployment(cluster, request):
    host, images = request.param, cluster.directory / "bitstreams"
    return scenarios.Deployment(
        cluster.api, cluster.hardware[host], images, cluster.agents[host], host
    )


class TestScenarios(scenarios.Scenarios):
    pass


def fake_providers(api):
    return [f"--provider={api.deployable(f'{host}_FakeDevice')['rp_uuid']}" for host in HOSTS]


@pytest.mark.timeout(900)
@pytest.mark.short
def test_racing_binds_take_each_handle_once(cluster):
    """Known fault: 32 binds race for 16 handles. 16 win, each with its own handle."""
    result = arqload(cluster.api, "race", "--rounds", 5, *fake_providers(cluster.api))
    assert result["final_states"] == {"Bound": 80, "Initial": 80}


@pytest.mark.timeout(900)
@pytest.mark.short
def test_lifecycles_run_side_by_side(cluster):
    options = ["--concurrency", 16, "--count", 200, *fake_providers(cluster.api)]
    assert arqload(cluster.api, "lifecycle", *options)["completed"] == 200


def simultaneously(api, requests):
    together = threading.Barrier(len(requests))

    def bind(fields):
        together.wait()
        return api.try_bind(wait=60, **fields)

    with ThreadPoolExecutor(len(requests)) as pool:
        replies = list(pool.map(bind, requests))
    assert {reply.status for reply in replies} <= {201, 409}
    return [reply.json for reply in replies if reply.status == 201]


def release(api, bindings):
    for binding in {each["uuid"]: each for each in bindings}.values():
        api.release(binding)
    eventually(lambda: not api.all("vans"))


@pytest.mark.short
def test_binds_that_race_across_hosts_fill_each_card_with_one_type(cluster):
    profiles = [cluster.api.profile(vgpu(kind)) for kind in ("simgpu-small", "simgpu-large")]

    won = simultaneously(cluster.api, [{"device_profile_name": p} for p in profiles * 16])

    for host, hardware in cluster.hardware.items():
        assert Counter(hardware.mdevs().values()) in ({"simgpu-small": 4}, {"simgpu-large": 2})
        assert set(hardware.mdevs()) == {b["vans"][0]["uuid"] for b in won if b["hostname"] == host}
    release(cluster.api, won)


@pytest.mark.short
def test_an_instance_that_races_with_itself_ends_on_one_host(cluster):
    profile = cluster.api.profile({"resources:FPGA": "1", "trait:CUSTOM_FAKE_DEVICE": "required"})
    for _ in range(5):
        same = {"device_profile_name": profile, "instance_uuid": new_uuid()}
        won = simultaneously(cluster.api, [{**same, "hostname": host} for host in HOSTS * 4])
        assert len({binding["hostname"] for binding in won}) == 1
        assert sorted(binding["vans"][0]["slot"] for binding in won) == [0, 1, 2, 3]
        release(cluster.api, won)


@pytest.mark.short
def test_a_binding_that_is_sent_many_times_at_once_is_made_once(cluster):
    profile = cluster.api.profile(vgpu("simgpu-large", 2))
    same = {"uuid": new_uuid(), "device_profile_name": profile, "instance_uuid": new_uuid()}

    won = simultaneously(cluster.api, [same] * 8)

    assert len(won) == 8
    assert len(cluster.api.all("vans")) == 2
    release(cluster.api, won)


@pytest.mark.parametrize("victim", ["conductor", "agent"])
@pytest.mark.short
def test_a_bind_finishes_when_a_killed_service_returns(cluster, victim):
    """Known fault: the conductor dies in a bind. Any conductor finishes it."""
    service = cluster.conductor if victim == "conductor" else cluster.agents["one"]
    chosen = cluster.api.deployable(f"one_{GPU}")["uuid"]
    service.kill()

    started = cluster.api.try_bind(vgpu("simgpu-small"), deployable_uuid=chosen)
    service.start()

    assert (started.status, started.json["state"]) == (202, "BindStarted")
    binding = cluster.api.get(f"/v2/bindings/{started.json['uuid']}?wait=60")
    assert cluster.hardware["one"].mdevs() == {binding["vans"][0]["uuid"]: "simgpu-small"}
    release(cluster.api, [binding])


def test_sighup_reloads_an_agents_options_and_a_bad_file_does_not_stop_it(cluster):
    agent, config = cluster.agents["two"], cluster.directory / "two.conf"
    original = config.read_text()
    config.write_text(f"{original}[broken")
    agent.child.send_signal(signal.SIGHUP)
    agent.wait_for("keep their old options")
    for more, offered in {"[mdev]\ntypes = simgpu-large": 1, "": 2}.items():
        config.write_text(original + more)
        agent.child.send_signal(signal.SIGHUP)
        eventually(lambda offered=offered: len(cluster.api.free(f"two_{GPU}")) == offered)


@pytest.mark.short
def test_sigterm_ends_each_service_cleanly(cluster):
    for service in (cluster.server, cluster.conductor, cluster.agents["two"]):
        assert service.stop() == 0
        service.start()
    eventually(cluster.healthy)
