"""A real Prometheus, and services that share the counting."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest
import yaml

from tests.support.api import Api, eventually, vgpu
from tests.support.metrics import EXAMPLES, PROGRAMS, above_zero, prometheus, scrape
from tests.support.processes import Serve, free_port
from tests.support.servers import TRANSPORT_URL, scratch_database
from tests.support.services import Services, delete_queues

pytestmark = pytest.mark.short
FAKE, ABSENT = {"resources:FPGA": "1"}, vgpu("absent")
CONFIG = """
[DEFAULT]
transport_url = {transport}
state_path = {directory}
[database]
connection = {database}
[api]
port = {port}
api_workers = 3
auth_strategy = token
token_file = {directory}/accel.token
[agent]
simulate = true
enabled_drivers = fake_driver
"""
UNDER_ANOTHER_SERVER = """
from accel.wsgi import application
from tests.support.api import Api
assert Api(application, {"X-Auth-Token": "secret"}).try_bind({"resources:PGPU": "1"}).status == 409
"""
# By alert: a series' values, minute by minute, in good times and in the trouble that it is for.
UP, SILENT = 'accel_hosts{state="up"}', 'accel_hosts{state="silent"}'
TYPE, WAIT = '{resource_class="VGPU",type="a"}', 'accel_bind_stage_seconds_bucket{stage="wait",le='
TROUBLES = {
    "AccelDown": {'up{job="accel"}': ("1", "0")},
    "AccelAllHostsSilent": {
        UP: ("2", "0"),
        SILENT: ("1", "3"),
        'accel_host_silent_seconds{host="b"}': ("90", "900"),
    },
    "AccelHostSilent": {'accel_host_silent_seconds{host="a"}': ("90", "900")},
    "AccelHostCloned": {'accel_host_clones{host="a"}': ("0", "1")},
    "AccelDevicesUnusable": {'accel_devices{state="missing"}': ("0", "1")},
    "AccelUnitsLost": {'accel_vans{state="Lost"}': ("0", "1")},
    "AccelUnitsStuck": {'accel_vans{state="Quarantined"}': ("0", "1")},
    "AccelCapacityLow": {
        f"accel_capacity_units{TYPE}": ("20", "20"),
        f"accel_free_units{TYPE}": ("2", "1"),
    },
    "AccelBindsFailing": {'accel_bind_failures_total{reason="driver"}': ("7", "7+1")},
    "AccelBindsRefused": {'accel_bind_refusals_total{reason="full"}': ("0+0.5", "0+1")},
    "AccelBindsSlow": {
        WAIT + '"10.0"}': ("0+19", "0+16"),
        WAIT + '"30.0"}': ("0+20", "0+20"),
        WAIT + '"+Inf"}': ("0+20", "0+20"),
    },
    "AccelBacklogOld": {'accel_backlog_oldest_seconds{queue="nova"}': ("5", "200")},
    "AccelCleaningSlow": {'accel_backlog_oldest_seconds{queue="cleanings"}': ("900", "20000")},
    "AccelPlacementBehind": {'accel_backlog{queue="placement"}': ("3", "30")},
    "AccelQuotaRefusals": {'accel_bind_refusals_total{reason="over_quota"}': ("0+0.5", "0+1")},
    "AccelProjectOverQuota": {
        'accel_project_held{project="a",key="cards"}': ("0.143", "0.286"),
        'accel_project_limit{project="a",key="cards"}': ("0.14286", "0.14286"),
    },
    "AccelLeasesOverdue": {"accel_overdue_leases{}": ("0", "1")},
    "AccelVanScrapeFailing": {'up{job="accel-vans"}': ("1", "0")},
    "AccelQueueSlow": {"accel_queue_oldest_seconds{}": ("900", "20000")},
}
# As the template in dcgm-exporter's internal/pkg/rendermetrics writes them.
DCGM = 'gpu="0",UUID="{}",pci_bus_id="00000000:41:00.0",device="nvidia0",hostname="one"'
ACTIVE, UTIL = "DCGM_FI_PROF_GR_ENGINE_ACTIVE", "DCGM_FI_DEV_GPU_UTIL"


def promtool(*arguments, given=None):
    command = [PROGRAMS / "promtool", *arguments]
    done = subprocess.run(command, input=given, capture_output=True, timeout=170)
    assert done.returncode == 0, (done.stdout + done.stderr).decode()


def test_each_alert_fires_in_its_own_trouble_and_in_no_other(tmp_path):
    (group,) = yaml.safe_load((EXAMPLES / "alerts.yml").read_text())["groups"]
    assert {rule["alert"] for rule in group["rules"]} == {*TROUBLES, "AccelCardHeldIdle"}

    def case(alert):
        # Two APIs are scraped, and the alert must still come once.
        series = [
            {"series": name.replace("{", f'{{instance="{api}",'), "values": f"{values}x40"}
            for each, inputs in TROUBLES.items()
            for name, (good, bad) in inputs.items()
            for values in [bad if each == alert else good]
            for api in "ab"
        ]
        firing = {
            "expr": 'count by (alertname) (ALERTS{alertstate="firing"})',
            "eval_time": "40m",
            "exp_samples": [{"labels": f'{{alertname="{alert}"}}', "value": 1}] if alert else [],
        }
        return {"interval": "1m", "input_series": series, "promql_expr_test": [firing]}

    tests = {"rule_files": [str(EXAMPLES / "alerts.yml")], "tests": [*map(case, [None, *TROUBLES])]}
    (tmp_path / "tests.yml").write_text(yaml.safe_dump(tests))
    promtool("check", "rules", "--lint-fatal", EXAMPLES / "alerts.yml")
    promtool("test", "rules", tmp_path / "tests.yml")


def test_the_idle_alert_names_the_vans_whose_gpu_or_slice_has_done_nothing(tmp_path):
    def van(name, gpu, more="", values="1x150"):
        labels = f'van="{name}",project="red",UUID="{gpu}"{more}'
        return {f'accel_van_info{{instance="{api}",{labels}}}': values for api in "ab"}

    def dcgm(metric, gpu, values, more=""):
        return {f"{metric}{{{DCGM.format(gpu)}{more}}}": values}

    one, two = (f',GPU_I_ID="{number}"' for number in (1, 2))
    profile = ',GPU_I_PROFILE="3g.20gb"'
    inputs = [
        van("idle", "A") | dcgm(ACTIVE, "A", "0.001x150") | dcgm(UTIL, "A", "0x150"),
        van("busy", "B") | dcgm(ACTIVE, "B", "0.5x150") | dcgm(UTIL, "B", "50x150"),
        van("idle, old GPU", "C") | dcgm(UTIL, "C", "0x150"),
        van("busy once", "D") | dcgm(UTIL, "D", "0x90 80 0x58"),
        van("idle slice", "E", one) | dcgm(ACTIVE, "E", "0x150", profile + one),
        van("busy slice", "E", two) | dcgm(ACTIVE, "E", "0.9x150", profile + two),
        van("slice without an id", "E"),
        van("new owner", "F", values="_x90 1x60") | dcgm(ACTIVE, "F", "0x150"),
        van("unmeasured", "G") | dcgm(ACTIVE, "free", "0x150"),
    ]
    series = [{"series": k, "values": v} for each in inputs for k, v in each.items()]
    idle = ("idle", "idle, old GPU", "idle slice")
    firing = {
        "expr": 'count by (van) (ALERTS{alertname="AccelCardHeldIdle",alertstate="firing"})',
        "eval_time": "150m",
        "exp_samples": [{"labels": f'{{van="{name}"}}', "value": 1} for name in idle],
    }
    case = {"interval": "1m", "input_series": series, "promql_expr_test": [firing]}
    tests = {"rule_files": [str(EXAMPLES / "alerts.yml")], "tests": [case]}
    (tmp_path / "tests.yml").write_text(yaml.safe_dump(tests))
    promtool("test", "rules", tmp_path / "tests.yml")


def test_accel_serve_keeps_its_counts(tmp_path, request):
    serve = Serve(tmp_path)
    request.addfinalizer(serve.kill)
    assert serve.api.try_bind(FAKE, wait=60).status == 201
    assert serve.stop() == 0
    serve.start()
    assert scrape(serve.api)["accel_bind_seconds_count"] == {"": 1}


@pytest.fixture
def services(server, tmp_path):
    delete_queues(TRANSPORT_URL, ["one"])
    with scratch_database(server) as database, ExitStack() as stack:
        services, port = Services(stack, tmp_path), free_port()
        (tmp_path / "accel.token").write_text("secret\n")
        services.config.write_text(
            CONFIG.format(transport=TRANSPORT_URL, directory=tmp_path, database=database, port=port)
        )
        services.manage("db", "upgrade")
        services.api(), services.conductor("first"), services.conductor("second")
        services.agent("one")
        services.wait_until_ready()
        yield services, Api(f"http://127.0.0.1:{port}", {"X-Auth-Token": "secret"})
    assert services.logs_with_tracebacks() == []


def test_workers_and_conductors_give_one_answer_that_outlives_them(services, tmp_path, monkeypatch):
    services, api = services
    server = services.all["api"]

    def await_workers(starts):
        eventually(lambda: server.log.read_text().count("Listening on") == 4 * starts)

    def cycle(_):
        api.release(api.try_bind(FAKE, wait=60).json)
        assert api.try_bind(ABSENT).status == 409

    def counts():
        seen = scrape(api)
        stages = above_zero(seen["accel_bind_stage_seconds_count"])
        return stages | above_zero(seen["accel_bind_refusals_total"])

    def each(number):
        return dict.fromkeys(["claim", "wait", "driver", "class"], number)

    await_workers(1)
    eventually(lambda: api.all("deployables"))
    with prometheus(tmp_path, api.target) as query, ThreadPoolExecutor(6) as pool:
        list(pool.map(cycle, range(24)))
        eventually(lambda: counts() == each(24))
        assert list(pool.map(lambda _: counts(), range(24))) == [each(24)] * 24
        eventually(lambda: query("accel_bind_seconds_count") == [24])
        held = api.try_bind(FAKE, wait=60, project_id='a"b').json
        eventually(lambda: query("""accel_van_info{project='a"b'}""") == [1])
        for path in ("/metrics", "/metrics/vans"):
            promtool("check", "metrics", given=api.expect(200, "GET", path).body)
        api.release(held)
        assert api.try_bind(ABSENT).status == 409

        list(pool.map(cycle, range(5)))
        for name in ("api", "first", "second"):
            assert services.all[name].stop() == 0
        monkeypatch.setenv("ACCEL_CONFIG_FILE", str(services.config))
        subprocess.run([sys.executable, "-c", UNDER_ANOTHER_SERVER], check=True, timeout=170)
        server.start()
        await_workers(2)
        assert counts() == each(30) | {"class": 31}
        eventually(lambda: query("accel_bind_seconds_count") == [30])
        assert query("sum(resets(accel_bind_stage_seconds_count[1h]))") == [0]
