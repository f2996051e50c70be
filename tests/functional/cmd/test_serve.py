"""`accel serve`, as a real process."""

import re
import signal
import stat

import pytest
import requests

from tests import scenarios
from tests.support.api import eventually
from tests.support.hardware import GPU, SimulatedHardware
from tests.support.processes import Process, Serve, arqload, run


@pytest.fixture(scope="module")
def deployment(tmp_path_factory):
    directory = tmp_path_factory.mktemp("serve")
    hardware = SimulatedHardware(directory / "state", "one")
    serve = Serve(directory, "--simulate", config=scenarios.CONFIG.format(interval=1))
    yield scenarios.Deployment(serve.api, hardware, serve.state / "bitstreams", serve)
    serve.kill()


class TestScenarios(scenarios.Scenarios):
    pass


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    serve = Serve(tmp_path_factory.mktemp("plain"))
    yield serve
    serve.kill()


def test_racing_binds_take_each_handle_once(plain):
    result = arqload(plain.api, "race", "--rounds", 1)
    assert result["final_states"] == {"Bound": 16, "Initial": 16}


def test_lifecycles_run_side_by_side(plain):
    assert arqload(plain.api, "lifecycle", "--concurrency", 16, "--count", 48)["completed"] == 48


def test_the_token_is_private_required_and_kept_across_restarts(plain):
    assert stat.S_IMODE((plain.state / "token").stat().st_mode) == 0o600
    for headers in ({}, {"X-Auth-Token": "guess"}, {"X-Roles": "admin"}):
        assert plain.api.with_headers(headers).send("GET", "/v2/devices").status == 401
    devices = plain.api.all("devices")

    assert plain.stop() == 0
    plain.start()

    assert plain.api.all("devices") == devices


def test_it_prints_the_link_to_the_map_and_never_the_token(plain):
    plain.wait_for(f"The map is at {plain.api.target}/ui and asks for the token: cat {plain.state}")
    plain.api.with_headers({}).expect(200, "GET", "/ui")
    plain.api.get("/v2/fleet")
    assert plain.env["ACCEL_TOKEN"] not in plain.log.read_text()


def test_a_second_service_on_the_same_directory_is_refused(plain):
    done = run("accel", "serve", "--state-dir", plain.state, "--port", 0)
    assert done.returncode == 1
    assert "another agent is using" in done.stderr


def test_bodies_are_read_in_chunks_and_within_the_limit(plain):
    def post(chunks):
        url = f"{plain.api.target}/v2/device_profiles"
        return requests.post(url, data=iter(chunks), headers=plain.api.headers, timeout=60)

    assert (
        post([b'[{"name": "chunked", ', b'"groups": [{"resources:FPGA": "1"}]}]']).status_code
        == 201
    )
    assert post([b" " * (1024 * 1024 + 1)]).status_code == 413


def test_sighup_reloads_the_drivers_options(deployment):
    serve, config = deployment.agent, deployment.agent.state.parent / "accel.conf"
    original = config.read_text()
    for more, offered in {"[mdev]\ntypes = simgpu-large": 1, "": 2}.items():
        config.write_text(original + more)
        serve.child.send_signal(signal.SIGHUP)
        eventually(lambda offered=offered: len(serve.api.free(GPU)) == offered)


def test_signals_during_the_start_end_it_cleanly(tmp_path):
    serve = Process(tmp_path / "log", "accel", "serve", "--state-dir", tmp_path, "--port", 0)
    try:
        eventually((tmp_path / "token").exists, 120)
        serve.child.send_signal(signal.SIGHUP)
        assert serve.stop() == 0
    finally:
        serve.kill()


def test_the_demo_shows_the_main_job():
    done = run("accel", "demo")
    assert (done.returncode, done.stderr) == (0, "")
    intro, offers, vm, container, sliced, fleet, refusal, after = done.stdout.split("\n== ")
    assert "simulated" in intro
    assert re.search(r"3g.40gb .* CUSTOM_MIG +2 of 2", offers)
    assert re.search(r"Ready +PCI +NVIDIA H100 80GB HBM3", vm)
    assert vm.count("<hostdev") == 2
    assert re.findall(r"/dev/nvidia[0-9]+", container) == ["/dev/nvidia1"]
    assert "libcuda.so" in container
    assert "NVIDIA_VISIBLE_DEVICES=void" in container
    assert re.search(r"Ready +DEVICE_NODE +3g.40gb", sliced)
    assert "16 cards, 4 units taken" in fleet
    assert "cannot share it with 1 x 3g.40gb" in refusal
    assert re.search(r"Ready +PCI ", after)
