"""Two Galera nodes that both take writes. Each has an API and a conductor."""

import threading
from concurrent.futures import ThreadPoolExecutor, wait

import pytest

from tests.chaos import audit, galera
from tests.chaos.fleet import HOSTS, open_fleet
from tests.chaos.load import Load
from tests.support.api import eventually, new_uuid, vgpu
from tests.support.quotas import held, over_quota, set_quota

pytestmark = pytest.mark.short


@pytest.fixture(scope="module")
def fleet(tmp_path_factory):
    with open_fleet(tmp_path_factory.mktemp("galera"), galera.start) as fleet:
        yield fleet


def test_a_node_that_lags_gives_no_old_answer(fleet):
    first, second = fleet.apis
    set_quota(first, {"VGPU": 1}, "lag")
    assert second.get("/v2/quotas/lag")["limits"] == {"VGPU": 1}

    with ThreadPoolExecutor() as pool, galera.lagging(fleet.database_urls[1]):
        set_quota(first, {"VGPU": 2}, "lag")
        asked = pool.submit(second.send, "GET", "/v2/quotas/lag")
        wait([asked], 0.5)

    assert asked.result().status == 503 or asked.result().json["limits"] == {"VGPU": 2}
    assert second.get("/v2/quotas/lag")["limits"] == {"VGPU": 2}


def test_binds_through_both_nodes_get_exactly_the_quota(fleet):
    profile, together = fleet.api.profile(vgpu("simgpu-small")), threading.Barrier(2)

    def bind(api, host, project):
        together.wait()
        return api.try_bind(device_profile_name=profile, hostname=host, project_id=project)

    with ThreadPoolExecutor(2) as pool:
        for project in (new_uuid() for _ in range(15)):
            set_quota(fleet.api, {"VGPU": 1}, project)
            replies = pool.map(bind, fleet.apis, HOSTS, [project] * 2)
            won, lost = sorted(replies, key=lambda reply: reply.status)

            assert over_quota(lost)
            assert held(fleet.api, project)["VGPU"] == 1
            fleet.api.release(won.json)
    eventually(lambda: not fleet.api.all("vans"))


@pytest.mark.timeout(600)
def test_every_answer_holds_when_a_node_is_killed_under_load(fleet):
    load = Load(fleet, seed=1)
    try:
        load.await_binds()
        for url in fleet.database_urls:
            assert int(galera.status(url, "wsrep_local_commits")) > 0
        with fleet.killed("database-2"):
            eventually(lambda: galera.status(fleet.database_url, "wsrep_cluster_size") == "1")
            load.await_binds()
        galera.wait_until_synced(fleet.database_urls[1])
        load.await_binds()
    finally:
        load.halt()
    eventually(lambda: not audit.unresolved(fleet.api), 120)

    assert not load.violations, "\n".join(load.violations)
    assert audit.check(fleet, load.orders)
    assert fleet.services.logs_with_tracebacks() == []
