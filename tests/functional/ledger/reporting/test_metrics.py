"""What /metrics says."""

import re
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from dataclasses import replace
from unittest.mock import patch

import pytest

from accel.cmd.api import application
from accel.db import database
from accel.errors import Unavailable, Unconfirmed
from accel.ledger import outbox
from accel.ledger.reporting import metrics
from accel.model.messages import Apply, Heartbeat, Report
from accel.model.reporting.counters import Counters, FailureReason
from accel.sim import bitstreams
from accel.sim.cards.mdev_gpu import Gpu, GpuType
from accel.sim.machine import Machine
from tests.functional.ledger.api.test_nova import Others, boot
from tests.functional.ledger.reporting.test_notifications import CONFIG as NOTIFYING
from tests.support.api import ARQS, Api, bind_patch, function, new_uuid, vgpu
from tests.support.hardware import GPU, OFS, PAC
from tests.support.metrics import EXAMPLES, above_zero, scrape
from tests.support.nvidia import mig_card
from tests.support.processes import ROOT
from tests.support.quotas import set_quota
from tests.support.stand_in import StandIn

SMALL, LARGE = vgpu("simgpu-small"), vgpu("simgpu-large")
LATEST = {"OpenStack-API-Version": "accelerator latest"}
FAILURES, REFUSALS = "accel_bind_failures_total", "accel_bind_refusals_total"


def stored(rig):
    metrics.flush_counters(rig.ledger)
    return scrape(rig.api)


def offered(api, field):
    sums = {}
    for offer in (offer for each in api.all("deployables") for offer in each["offers"]):
        key = f"{offer['resource_class']} {offer['name']}"
        sums[key] = sums.get(key, 0) + offer[field]
    return sums


@pytest.mark.short
def test_capacity_is_the_sum_of_what_the_deployables_offer(open_rig):
    drivers = "enabled_drivers = nvidia_gpu_driver, mdev_driver, intel_fpga_driver, fake_driver\n"
    with open_rig(drivers) as rig:
        rig.start_agent("two", Machine(nvidia=[mig_card()]))
        rig.bind(SMALL)
        rig.bind({"resources:CUSTOM_MIG": "1", "trait:CUSTOM_MIG_1G_5GB": "required"})
        rig.release(rig.bind(function("gzip")))
        seen = scrape(rig.api)

        assert seen["accel_capacity_units"] == offered(rig.api, "total")
        assert seen["accel_free_units"] == offered(rig.api, "free")
        assert [seen["accel_free_units"][f"VGPU simgpu-{n}"] for n in ("small", "large")] == [3, 0]


@pytest.mark.short
def test_a_region_in_use_has_its_other_functions_free_while_it_takes_binds(rig, api):
    def free():
        seen = scrape(api)["accel_free_units"]
        assert seen == offered(api, "free")
        return seen["FPGA function"]

    before = free()
    assert api.free(OFS)["function"] > 1
    rig.bind(function("gzip"), on=OFS)
    assert free() == before - 1
    rig.seconds += 70
    assert free() == 0
    rig.advance(1)
    api.expect(204, "POST", "/v2/hosts/one/drain", {})
    assert free() == 0


@pytest.mark.short
def test_a_silent_host_is_named_and_offers_nothing_even_without_a_conductor(rig):
    rig.start_agent("two")
    rig.stop_agent("two")
    rig.advance(70, 10)
    for _ in ("before the conductor notices", "after"):
        seen = scrape(rig.api)
        assert seen["accel_hosts"] == {"up": 1, "silent": 1, "drained": 0}
        assert seen["accel_host_silent_seconds"] == {"two": 70}
        assert seen["accel_free_units"] == offered(rig.api, "free")
        assert seen["accel_capacity_units"]["VGPU simgpu-small"] == 8
        rig.run("hosts")


def test_a_drained_host_offers_nothing_and_may_be_silent(rig, api):
    api.expect(204, "POST", "/v2/hosts/one/drain", {})
    assert above_zero(scrape(api)["accel_free_units"]) == {}
    rig.seconds += 70
    seen = scrape(api)
    assert above_zero(seen["accel_hosts"]) == {"drained": 1}
    assert "accel_host_silent_seconds" not in seen


def test_devices_and_units_that_need_attention(rig, api, hardware):
    binding = rig.bind(SMALL)
    with hardware.fault("*/remove", "fail"):
        rig.release(binding)
        api.send("POST", f"/v2/devices/{api.all('devices')[0]['uuid']}/disable", headers=LATEST)
        seen = scrape(api)
    assert above_zero(seen["accel_vans"]) == {"Quarantined": 1}
    assert seen["accel_devices"] == {"ok": 3, "disabled": 1, "missing": 0, "faulty": 0}


@pytest.mark.short
def test_a_bind_is_timed_by_stage_and_only_once(rig, api, hardware):
    made = type(hardware.host).write

    def slowly(host, path, text):
        rig.seconds += 4 * path.endswith("/create")
        made(host, path, text)

    with rig.losing(Apply):
        api.try_bind(SMALL)
        rig.advance(1)
    waiting = scrape(api)
    with patch.object(type(hardware.host), "write", slowly):
        rig.advance(1)
    for report in [each for each in rig.sent if isinstance(each, Report)]:
        rig.conductor.receive(replace(report, serial=report.serial + 100))
    seen = stored(rig)

    assert above_zero(waiting["accel_backlog"]) == {"binds": 1}
    assert above_zero(waiting["accel_backlog_oldest_seconds"]) == {"binds": 1}
    assert above_zero(seen["accel_backlog"]) == {}
    counts = {"claim": 1, "wait": 1, "driver": 1, "nova": 0}
    assert seen["accel_bind_stage_seconds_count"] == counts
    sums, buckets = seen["accel_bind_stage_seconds_sum"], seen["accel_bind_seconds_bucket"]
    assert (sums["wait"], sums["driver"], seen["accel_bind_seconds_sum"][""]) == (2, 4, 6)
    assert (buckets["5.0"], buckets["10.0"], buckets["+Inf"]) == (0, 1, 1)


@pytest.mark.short
def test_the_wait_for_nova_is_a_backlog_and_then_a_stage(open_rig):
    others = Others()
    with closing(StandIn(others)) as server, open_rig(server.section("nova")) as rig:
        boot(rig)
        rig.advance(3)
        waiting, events = scrape(rig.api), rig.ledger.read(outbox.due_nova_events)
        rig.run("events")
        # A second conductor had read the event too.
        rig.ledger.write(
            outbox.record_nova_delivery, events, rig.ledger.host_timeout, delivered=True
        )
        seen = stored(rig)

    assert above_zero(waiting["accel_backlog_oldest_seconds"]) == {"nova": 3}
    assert above_zero(seen["accel_backlog"]) == {}
    assert seen["accel_bind_stage_seconds_sum"]["nova"] == 3
    assert set(seen["accel_bind_stage_seconds_count"].values()) == {1}


def test_each_refusal_is_counted_once_under_its_reason(rig, api):
    assert set(scrape(api)[REFUSALS].values()) == {0}
    held = rig.bind(vgpu("simgpu-small", 4))
    (arq,) = api.arqs(SMALL)
    api.expect(404, "PATCH", ARQS, {arq: bind_patch(api.deployable(GPU), new_uuid())})
    for group in (SMALL, LARGE, vgpu("absent"), {"resources:PGPU": "1"}):
        assert api.try_bind(group, numa_policy="preferred").status == 409
    rig.start_agent("two")
    assert api.try_bind(SMALL, instance_uuid=held["instance_uuid"], hostname="two").status == 409
    rig.seconds += 70
    assert api.try_bind(SMALL, hostname="two").status == 409

    once = dict.fromkeys(["mode", "traits", "class", "other", "closed"], 1)
    assert above_zero(stored(rig)[REFUSALS]) == {"full": 2, **once}


def test_a_wrong_bitstream_and_an_outage_are_refusals_too(rig, api):
    (rig.bitstreams / "alien.gbs").write_bytes(bitstreams.build("alien", interface=new_uuid()))
    assert api.try_bind(function("alien")).status == 409
    (arq,), target = api.arqs(SMALL), bind_patch(api.deployable(GPU), new_uuid())
    with patch.object(database, "_commit", side_effect=Unavailable("The database is gone.")):
        api.expect(503, "PATCH", ARQS, {arq: target})

    assert above_zero(stored(rig)[REFUSALS]) == {"bitstream": 1, "unavailable": 1}


def test_a_unit_that_vanishes_before_the_ledger_hears_of_it_is_a_lost_bind(rig, api, hardware):
    with rig.losing(Report):
        api.try_bind(SMALL)
        rig.settle()
        (van,) = api.all("vans")
        hardware.host.write(f"/sys/bus/mdev/devices/{van['uuid']}/remove", "1")
        with hardware.fault("*/create", "fail"):
            rig.advance(70, 10)
    with hardware.fault("*/create", "fail"):
        rig.advance(40, 10)

    assert above_zero(stored(rig)[FAILURES]) == {"lost": 1}


@pytest.mark.short
def test_what_placement_and_listeners_have_yet_to_be_told_is_a_backlog(open_rig):
    with (
        closing(StandIn(lambda request: (503, {}))) as server,
        open_rig(server.section("placement") + NOTIFYING) as rig,
    ):
        rig.advance(3)
        waiting = scrape(rig.api)
        counts = {"placement": len(rig.api.all("deployables"))}
        counts["notifications"] = len(rig.api.all("history"))
        rig.run("notifications")
        seen = scrape(rig.api)

    assert above_zero(waiting["accel_backlog"]) == counts
    assert above_zero(waiting["accel_backlog_oldest_seconds"]) == {"notifications": 3}
    assert above_zero(seen["accel_backlog"]).keys() == {"placement"}


def test_each_failure_is_counted_once_under_its_reason(rig, api, hardware):
    assert set(scrape(api)[FAILURES].values()) == {0}
    with hardware.fault("*/create", "fail"):
        rig.bind(vgpu("simgpu-small", 2), expect="BindFailed")
    with rig.losing(Apply):
        api.try_bind(SMALL)
        rig.advance(250, 10)
    rig.advance(20, 10)
    api.try_bind(SMALL)
    hardware.create_mdev("simgpu-large", new_uuid())
    rig.settle()
    api.try_bind(function("gzip"), deployable_uuid=api.deployable(PAC)["uuid"])
    for file in rig.bitstreams.glob("*.gbs"):
        file.unlink()
    rig.settle()

    once = dict.fromkeys(["driver", "timeout", "place_taken", "rejected"], 1)
    assert above_zero(stored(rig)[FAILURES]) == once


def test_a_transaction_that_starts_again_counts_once(rig):
    races = [database.Raced()]

    def work(tx):
        tx.counters.count(FailureReason.LOST)
        if races:
            raise races.pop()

    rig.ledger.write(work)
    rig.ledger.dry_run(work)
    assert above_zero(stored(rig)[FAILURES]) == {"lost": 1}


@pytest.mark.parametrize("error", [Unavailable, Unconfirmed])
def test_an_outage_neither_loses_a_count_nor_doubles_it(rig, error):
    def commit(connection):
        if error is Unconfirmed:
            connection.commit()
        raise error("The database is gone.")

    rig.api.try_bind(vgpu("absent"))
    with patch.object(database, "_commit", commit), suppress(error):
        metrics.flush_counters(rig.ledger)
    assert above_zero(stored(rig)[REFUSALS]) == {"traits": 1}


@pytest.mark.short
def test_processes_that_store_at_once_lose_nothing(rig):
    def process(number):
        ledger = replace(rig.ledger, counters=Counters())
        for _ in range(10):
            for reason in sorted(FailureReason, reverse=number % 2):
                ledger.counters.count(reason)
            metrics.flush_counters(ledger)

    with ThreadPoolExecutor(6) as pool:
        list(pool.map(process, range(6)))
    assert set(scrape(rig.api)[FAILURES].values()) == {60}


def test_names_stay_text_and_no_other_tenant_shows(open_rig):
    host, kind = 'é"} 1\nfake 2\r\x1b[2J\\<b>', 'a"\\\x1b'
    with open_rig() as rig:
        binding = rig.bind(function("gzip"))
        rig.start_agent("two", Machine([Gpu(address=GPU, types={kind: GpuType("A", 2, 1, 512)})]))
        rig.conductor.receive(Report(host=host, node="n", boot_id="b", serial=1, addresses=()))
        rig.seconds += 70
        rig.conductor.receive(Heartbeat("one", ""))
        manager = rig.api.with_headers({"X-Roles": "manager", "X-Project-Id": "other"})
        seen, text = stored(rig), manager.expect(200, "GET", "/metrics").body.decode()

    assert seen["accel_host_silent_seconds"].keys() == {"two", r'é"} 1\nfake 2\r\x1b[2J\\<b>'}
    assert r'VGPU a"\\\x1b' in seen["accel_capacity_units"]
    assert all(line.isprintable() for line in text.split("\n"))
    secrets = ("instance_uuid", "project_id", "device_profile_name")
    assert not [word for word in ("gzip", *map(binding.get, secrets)) if word in text]


def test_the_manual_and_the_alerts_name_what_is_served(rig):
    set_quota(rig.api, {"cards": 1})
    rig.bind(SMALL)
    rig.start_agent("two")
    first = next(each for each in rig.sent if isinstance(each, Report))
    for _ in range(20):  # A clone, so that its metric has a sample.
        rig.conductor.receive(replace(first, boot_id="another", checks_boot_id=False))
        rig.advance(2, step=2)
    rig.seconds += 70
    served = {*scrape(rig.api), *scrape(rig.api, "/metrics/vans")}
    families = {re.sub("_(bucket|sum|count)$", "", name) for name in served}
    assert set(re.findall(r"accel_\w+", (EXAMPLES / "alerts.yml").read_text())) <= served
    manual = (ROOT / "docs/guides/monitoring.md").read_text()
    assert set(re.findall(r"`(accel_\w+)`", manual)) == families


def test_only_these_routes_take_a_bearer_token(rig, tmp_path):
    (tmp_path / "token").write_text("secret")
    conf = rig.conf("controller")
    conf.set_override("auth_strategy", "token", "api")
    conf.set_override("token_file", str(tmp_path / "token"), "api")
    api = Api(application(conf, rig.ledger), {})
    for path, given, status in [
        ("/metrics", "Bearer secret", 200),
        ("/metrics/vans", "Bearer secret", 200),
        ("/metrics", "Bearer wrong", 401),
        ("/metrics", "Basic secret", 401),
        ("/metrics", "", 401),
        ("/v2/hosts", "Bearer secret", 401),
    ]:
        api.expect(status, "GET", path, headers={"Authorization": given})
