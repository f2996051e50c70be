"""SIGTERM finishes the work in progress, or hands it over."""

import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from urllib.parse import urlsplit

import pytest
import sqlalchemy as sa

from tests.support.api import eventually, function, new_uuid, vgpu
from tests.support.hardware import GPU, OFS, PAC

SMALL = vgpu("simgpu-small")
pytestmark = pytest.mark.timeout(600)


@pytest.fixture(autouse=True)
def leave_as_found(fleet):
    yield
    ended = [each for each in fleet.processes.values() if each.child.poll() is not None]
    for process in ended:
        process.launch()
    for process in ended:
        process.wait_until_ready()
    for binding in fleet.api.all("bindings"):
        fleet.api.release(binding)
    eventually(lambda: not fleet.api.all("vans"))
    assert fleet.services.logs_with_tracebacks() == []


@contextmanager
def hosts_locked(fleet):
    """Gives the number of transactions that are waiting for the locks."""
    engine = sa.create_engine(fleet.database_url, poolclass=sa.NullPool)
    waiting = "SELECT 1 FROM information_schema.processlist WHERE info LIKE :text"
    with engine.connect() as connection:
        connection.exec_driver_sql("SELECT id FROM accel_hosts ORDER BY id FOR UPDATE")
        like = {"text": "SELECT accel_hosts%FOR UPDATE"}
        yield lambda: len(connection.execute(sa.text(waiting), like).all())


def await_journal(fleet, host, address, word):
    journal = fleet.services.directory / f"agents/{host}/journal/{address}.json"
    eventually(lambda: f'"{word}"' in journal.read_text())


def start_bind(fleet, group, host, address):
    """It returns once the agent is in the driver, where a planted fault keeps it."""
    chosen = fleet.api.deployable(f"{host}_{address}")["uuid"]
    binding = fleet.api.try_bind(group, deployable_uuid=chosen).json
    await_journal(fleet, host, address, "preparing")
    return binding


def await_bound(api, binding):
    assert api.get(f"/v2/bindings/{binding['uuid']}?wait=60")["state"] == "Bound"


def refuses_connections(api):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", urlsplit(api.target).port)) != 0


def test_an_api_answers_the_requests_that_it_has_taken(fleet):
    other, api, process = *fleet.apis, fleet.processes["api-2"]
    fields = {"device_profile_name": api.profile(SMALL), "hostname": "one"}
    instance = new_uuid()

    with fleet.hardware["one"].fault("*/create", "hang"), ThreadPoolExecutor() as pool:
        waiting = pool.submit(api.try_bind, wait=300, instance_uuid=instance, **fields)
        eventually(lambda: other.all("bindings", f"instance={instance}"))
        # Or a conductor's transaction could pass for the API's.
        for name in ("conductor-1", "conductor-2"):
            fleet.processes[name].kill()
        with hosts_locked(fleet) as blocked:
            claiming = pool.submit(api.try_bind, **fields)
            eventually(blocked)
            process.child.terminate()
            eventually(lambda: refuses_connections(api))
        assert process.child.wait(60) == 0
        replies = [each.result() for each in (waiting, claiming)]

    assert [reply.status for reply in replies] == [202, 202]
    fleet.processes["conductor-1"].start()
    for reply in replies:
        await_bound(other, reply.json)


def test_an_agent_lets_its_driver_finish_and_reports_the_result(fleet):
    agent, hardware = fleet.processes["one"], fleet.hardware["one"]

    @contextmanager
    def stopped_in_the_driver():
        with hardware.fault("*/create", "hang"):
            yield
            agent.child.terminate()
            agent.wait_for("Waiting for the drivers")
        assert agent.child.wait(60) == 0

    with stopped_in_the_driver():
        binding = start_bind(fleet, SMALL, "one", GPU)
    await_bound(fleet.api, binding)
    (van,) = hardware.mdevs()

    with stopped_in_the_driver():  # It has not finished starting.
        hardware.remove_mdev(van)
        agent.launch()
        await_journal(fleet, "one", GPU, "lost")
    assert list(hardware.mdevs()) == [van]


@pytest.mark.short
def test_a_conductor_strands_no_report_that_it_has_taken(fleet):
    """The agents are gone by then, so a report that was dropped would never come again."""
    conductor, hosts = fleet.processes["conductor-1"], ("one", "two")
    wanted = {GPU: SMALL, PAC: function("gzip"), OFS: function("gzip")}
    with ExitStack() as stack:
        for host in hosts:
            for pattern in ("*/create", "*/drivers_probe"):
                stack.enter_context(fleet.hardware[host].fault(pattern, "hang"))
        bindings = [start_bind(fleet, wanted[at], host, at) for host in hosts for at in wanted]
        for name in ("conductor-1", "conductor-2"):
            fleet.processes[name].kill()
        for host in hosts:
            fleet.processes[host].child.terminate()
    assert [fleet.processes[host].child.wait(60) for host in hosts] == [0, 0]

    with hosts_locked(fleet) as blocked:
        conductor.start()
        eventually(lambda: blocked() >= len(hosts))  # Their other reports wait in its memory.
        conductor.child.terminate()
        conductor.wait_for("Finishing the messages")
    assert conductor.child.wait(60) == 0

    conductor.start()
    for binding in bindings:
        await_bound(fleet.api, binding)
