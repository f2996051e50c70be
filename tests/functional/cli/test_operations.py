"""The commands for maintenance, against `accel serve --simulate`."""

import json
import shlex
import threading

import pytest
from click.testing import CliRunner

from accel.cli.main import main
from tests.support.api import eventually, new_uuid, vgpu
from tests.support.hardware import GPU, SimulatedHardware
from tests.support.processes import Serve

CONFIG = "[DEFAULT]\nhost = one\nperiodic_interval = 1\n"


@pytest.fixture(scope="module")
def serve(tmp_path_factory):
    directory = tmp_path_factory.mktemp("daily")
    SimulatedHardware(directory / "state", "one")
    serve = Serve(directory, "--simulate", config=CONFIG)
    serve.profile = serve.api.profile(vgpu("simgpu-small"))
    yield serve
    serve.kill()


@pytest.fixture
def accel(serve):
    def run(line, status=0):
        words = shlex.split(line) + ["--state-dir", str(serve.state)] * line.startswith("simulate")
        done = CliRunner().invoke(main, words, env=serve.env, catch_exceptions=False)
        assert done.exit_code == status, done.output
        return json.loads(done.stdout) if "--format json" in line else done.output

    return run


@pytest.fixture
def binding(serve, accel):
    return accel(f"bind {serve.profile} --instance {new_uuid()} --format json")


def test_a_drain_shows_what_is_left_and_waits_for_it(serve, accel, binding):
    assert binding["instance_uuid"] in accel("host drain one --reason 'new\u2028fans' --wait 1", 3)
    assert r"alive, drained (new\u2028fans)" in accel("host list")
    assert "host one is drained" in accel(f"bind {serve.profile} --instance {new_uuid()}", 6)
    assert "on a drained host" in accel(f"explain {serve.profile}")

    threading.Timer(0.3, serve.api.release, [binding]).start()
    assert "holds no units" in accel("host drain one --wait")

    assert accel("host show one").count("resume it") == 1

    assert "no longer drained" in accel("host resume one")
    assert "was not drained" in accel("host resume one")
    assert "is alive" in accel("host forget one", 1)
    assert r"new\u2028fans" in serve.log.read_text()
    assert "\u2028" not in serve.log.read_text()


def test_a_quarantine_is_seen_and_ended_and_the_history_tells_it(serve, accel, binding):
    van = binding["vans"][0]["uuid"]
    accel(f"simulate break one {GPU.removeprefix('0000:')}")
    accel(f"release {binding['uuid']}")
    eventually(lambda: "Quarantined" in accel("van list"))
    assert "Input/output error" in accel(f"van clean {van}", 1)
    assert "is still there" in accel(f"van mark-clean {van} --reason 'I hope so'", 1)

    accel(f"simulate mend one {GPU}")

    assert "is Released" in accel(f"van clean {van}")
    events = accel(f"history --instance {binding['instance_uuid']} --format json")
    assert [events[0]["event"], events[-1]["event"]] == ["van.claimed", "van.cleaned"]
    assert accel(f"history --request {events[0]['request_id']} --format json") == events[:2]
    assert accel(f"history --van {van} --last 1 --format json") == events[-1:]
    assert "I hope so" in accel("history --host one")


def test_a_release_says_what_it_did(serve, accel, binding):
    release = f"release --instance {binding['instance_uuid']}"
    accel(f"bind {serve.profile} --instance {binding['instance_uuid']}")
    assert "is released" in accel(f"release {binding['uuid']}")
    assert "Released 1 unit of" in accel(release)
    assert "held no units" in accel(release)


def test_a_refusal_has_a_line_for_each_device(accel):
    accel("profile create huge --resource VGPU --trait CUSTOM_HUGE")
    first, reason, advice = accel(f"bind huge --instance {new_uuid()}", 6).splitlines()
    assert first == "Error: Device profile huge fits nowhere:"
    assert reason.startswith(f"  one_{GPU}: ")
    assert "`accel explain huge`" in advice


def test_a_misspelt_host_is_no_empty_one_and_gets_a_suggestion(serve, accel):
    for line in (
        *(f"host {verb} onee" for verb in ("show", "drain", "resume", "forget")),
        *(f"{noun} list --host onee" for noun in ("van", "binding", "device")),
        f"device disable onee {GPU}",
        f"explain {serve.profile} --host onee",
        f"bind {serve.profile} --instance {new_uuid()} --host onee",
    ):
        assert "Did you mean one?" in accel(line, 7), line


def test_a_misspelt_function_gets_a_warning(accel):
    assert "Did you mean gzip?" in accel("profile create misspelt --function gzpi")
    assert "Warning" not in accel("profile create right --function gzip")
    assert "Warning" not in accel("profile create later --function transcode")


def test_an_argument_that_is_not_utf8_is_named(accel):
    for line in (
        "host show caf\udce9",
        "history --host caf\udce9",
        "host drain one --reason caf\udce9",
        "profile create p --function caf\udce9",
    ):
        assert r"'caf\udce9' is not valid UTF-8" in accel(line, 1), line


def test_devices_are_listed_in_order(accel):
    addresses = [each["address"] for each in accel("device list --format json")]
    assert len(addresses) > 1
    assert addresses == sorted(addresses)


def test_a_card_is_disabled_and_forgotten_by_its_address(accel, binding):
    accel(f"device disable one {GPU.removeprefix('0000:')}")
    assert "ok, disabled" in accel("device list --host one")
    accel(f"device enable one {GPU}")
    assert GPU in accel("device disable one 0000:99:00.0", 7)
    assert "was present" in accel(f"device forget one {GPU}", 1)

    accel(f"simulate unplug one {GPU}")
    eventually(lambda: "missing" in accel("device list"))
    assert binding["instance_uuid"] in accel(f"device forget one {GPU}", 1)
    accel(f"release {binding['uuid']}")
    assert "was never cleaned" in accel(f"device forget one {GPU}")
    assert GPU not in accel("device list")

    accel(f"simulate mend one {GPU}")
    eventually(lambda: GPU in accel("device list"))
    assert "it has one" in accel(f"simulate mend two {GPU}", 7)
