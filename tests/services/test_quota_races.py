"""Binds that race for the last of a quota, through two accel-api processes and on many hosts."""

import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing

import pytest

from tests.support import gpu_fleet
from tests.support.api import Api, new_uuid
from tests.support.gpu_fleet import gpus
from tests.support.processes import free_port
from tests.support.quotas import held, over_quota, set_quota
from tests.support.rig import Rig
from tests.support.servers import scratch_database
from tests.support.services import Services

BINDS = 64
HOSTS = {f"{model}-{number}": model for number in range(8) for model in ("h100", "a100")}
CONFIG = """
[DEFAULT]
transport_url = fake://
state_path = {directory}
[database]
connection = {database}
max_pool_size = 10
max_overflow = 10
[api]
auth_strategy = noauth
api_workers = 1
"""


@pytest.fixture(scope="module")
def apis(server, tmp_path_factory):
    """Two APIs on one ledger. No agent runs, as a unit counts from its claim."""
    directory, ports = tmp_path_factory.mktemp(server), (free_port(), free_port())
    with scratch_database(server) as database, ExitStack() as stack:
        with closing(Rig(tmp_path_factory.mktemp("rig"), database)) as rig:
            for host, model in HOSTS.items():
                gpu_fleet.report(rig, host, gpu_fleet.server([model] * 8, with_nics=False))
        services = Services(stack, directory)
        services.config.write_text(CONFIG.format(directory=directory, database=database))
        for port in ports:
            services.api(f"api-{port}", f"[api]\nport = {port}\n")
        services.wait_until_ready()
        yield [Api(f"http://127.0.0.1:{port}") for port in ports]
    assert services.logs_with_tracebacks() == []


def race(apis, limits, group, hosts=(None,)):
    """Send all the binds of a new project at once. Return the models won, and what is held."""
    project, together = new_uuid(), threading.Barrier(BINDS)
    set_quota(apis[0], limits, project)
    fields = {"device_profile_name": apis[0].profile(group), "project_id": project}

    def bind(number):
        together.wait()
        return apis[number % 2].try_bind(hostname=hosts[number // 2 % len(hosts)], **fields)

    with ThreadPoolExecutor(BINDS) as pool:
        replies = list(pool.map(bind, range(BINDS)))
    won = [reply.json for reply in replies if reply.status == 202]
    assert all(over_quota(reply) for reply in replies if reply.status != 202)
    counted = held(apis[1], project)
    for binding in won:
        apis[0].release(binding)
    return Counter(HOSTS[binding["hostname"]] for binding in won), counted


@pytest.mark.short
def test_binds_on_different_hosts_get_exactly_the_quota(apis):
    for limit in (1, 11):
        won, counted = race(apis, {"cards": limit}, gpus(), list(HOSTS))

        assert won.total() == counted["cards"] == limit


def test_binds_that_lose_the_race_for_one_model_take_the_other(apis):
    won, counted = race(apis, {"cards:H100": 3, "cards:A100": 9}, gpus(model="H100,A100"))

    assert won == {"h100": 3, "a100": 9}
    assert (counted["cards:H100"], counted["cards:A100"]) == (3, 9)


def test_slices_and_sets_of_cards_fill_a_quota_as_far_as_they_can(apis):
    won, counted = race(apis, {"cards": 2}, gpus(1, "CUSTOM_MIG", model="H100"), list(HOSTS)[::2])
    assert (won.total(), counted["cards"]) == (14, 2)

    won, counted = race(apis, {"PGPU": 13}, gpus(3))
    assert (won.total(), counted["PGPU"]) == (4, 12)


def test_no_bind_is_refused_while_the_quota_is_enough_for_all(apis):
    won, counted = race(apis, {"cards": BINDS}, gpus())

    assert won.total() == counted["cards"] == BINDS
