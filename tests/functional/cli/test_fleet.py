"""`accel fleet`"""

import json
import os
import pty
import re
import select
import signal
import subprocess
import termios
import time
from contextlib import ExitStack, contextmanager

import pytest
import webob
from click.testing import CliRunner

from accel.cli.main import main
from accel.client import ApiError
from tests.support import sample_fleet, shared_fleet
from tests.support.api import vgpu
from tests.support.guests import Served
from tests.support.hardware import GPU
from tests.support.processes import BIN
from tests.support.sample_fleet import FIFTH, FIRST, FOURTH, SECOND, THIRD

ESCAPES = re.compile(r"\x1b\[[0-9;?]*[a-zA-Z]")


@pytest.fixture(scope="module")
def shown(open_rig):
    with open_rig(sample_fleet.CONFIG, hosts=()) as rig, ExitStack() as stack:
        sample_fleet.build(rig)
        # Work that is in progress stays so.
        rig.settle = lambda: None
        yield Served(rig, stack)


@pytest.fixture(scope="module")
def shared(open_rig):
    with open_rig(hosts=()) as rig, ExitStack() as stack:
        made = shared_fleet.build(rig)
        yield Served(rig, stack), made


@pytest.fixture
def served(rig):
    with ExitStack() as stack:
        yield Served(rig, stack)


def fleet(served, *words, status=0):
    env = {"ACCEL_URL": served.url}
    done = CliRunner().invoke(main, ["fleet", *words], env=env, catch_exceptions=False)
    assert done.exit_code == status, done.output
    return done.output


def cards(served, *words):
    hosts = json.loads(fleet(served, *words, "--format", "json"))
    return {host["name"]: [card["address"] for card in host["cards"]] for host in hosts}


@contextmanager
def on_a_terminal(served, *words, lines=24, piped=False):
    """Gives the process, and a function that reads on to a text and returns what came."""
    ours, theirs = os.pipe() if piped else pty.openpty()
    if not piped:
        termios.tcsetwinsize(theirs, (lines, 80))
    env = {**os.environ, "ACCEL_URL": served.url, "TERM": "xterm"}
    env |= {"COLUMNS": "80", "LINES": str(lines)}
    command = [BIN / "accel", "fleet", *words]
    child = subprocess.Popen(command, stdout=theirs, stderr=theirs, env=env)
    came = b""

    def until(text):
        nonlocal came
        deadline = time.monotonic() + 60
        while text not in (plain := ESCAPES.sub("", came.decode(errors="replace"))):
            assert select.select([ours], [], [], 60)[0], plain
            assert time.monotonic() < deadline, plain
            came += os.read(ours, 65536)
        before, _, after = plain.partition(text)
        came = after.encode()
        return before + text

    try:
        yield child, until
    finally:
        child.kill()
        child.wait()
        os.close(ours)
        os.close(theirs)


def test_the_marks_say_it_all_without_colour(shown):
    output = fleet(shown)
    lines = output.splitlines()
    assert lines[0] == "6 hosts, 26 cards, 37 units taken, 3 in progress"
    assert lines[3].startswith("silent       gpu-03")
    assert "\x1b" not in output
    assert "do not add up" in output
    assert re.search(r"^SIM-4Q +VGPU +24 +14 +68$", output, re.MULTILINE)
    for line in (
        f"  FPGA  {SECOND}  QQQQQ ##### ##### .....  1 function (gzip only)  quarantined",
        f"  FPGA  {THIRD}  +++++ +++++ ..... .....  2 function (gzip only)",
        f"  GPU   {FOURTH}  ########### ###########  full: SIM-8Q",
        f"  GPU   {FOURTH}  !!!!!!!!!!! ///////////  no binds  missing  lost",
        f"  GPU   {FIFTH}  ..... ..... ..... .....  4 SIM-4Q or 2 SIM-8Q",
        f"  GPU   {FIRST}  ########### ## ## .. ..  2 1g.5gb",
        "mixed-01  drained",
    ):
        assert line in lines


def test_a_deployable_with_many_units_keeps_its_width(served):
    served.rig.bind({"resources:FPGA": "12", "trait:CUSTOM_FAKE_DEVICE": "required"})
    assert "  ################# .....  4 fake" in fleet(served, "--type", "fake")


def test_filters_narrow_the_hosts_and_their_cards(shown):
    assert list(cards(shown, "GPU-0[13]", "mig-01")) == ["gpu-01", "gpu-03", "mig-01"]
    assert list(cards(shown, "--type", "fpga")) == ["fpga-01", "mixed-01"]
    assert cards(shown, "--type", "region", "--free") == {"fpga-01": [FIFTH]}
    assert cards(shown, "gpu-0[23]", "mig-01", "--problems") == {
        "gpu-02": [SECOND, THIRD, FOURTH],
        "gpu-03": [FIRST, SECOND, THIRD],
    }
    assert "none passes the filters" in fleet(shown, "gpu-03", "--free")
    assert fleet(shown, "mig-01", "--problems") == "No problems to show.\n"
    assert "Taken" in fleet(shown, "gpu-02")
    assert "Taken" not in fleet(shown, "gpu-02", "--problems")


def test_find_searches_what_the_page_does(shown):
    (failed,) = (each for each in shown.client.bindings() if each.state == "BindFailed")
    for text, found in {
        " RENDER ": {"gpu-01": [FIRST]},
        f"mig-01_{SECOND}": {"mig-01": [SECOND]},
        "mig-?1": {"mig-01": [FIRST, SECOND, THIRD]},
        "3g.20": {"mig-01": [FIRST, SECOND, THIRD]},
        "*rypt*": {"fpga-01": [FIRST]},
        failed.instance_uuid: {"gpu-01": [FIFTH]},
        "rypt*": {},
        "gpu-0[12]": {},
    }.items():
        assert cards(shown, "--find", text) == found


def test_the_counts_follow_the_filters(shown):
    output = fleet(shown, "--find", "render", "--type", "SIM-8Q")
    assert re.findall(r"^(\S+) +VGPU +(\d+) +(\d+) +(\d+)$", output, re.M) == [
        ("SIM-8Q", "1", "1", "2")
    ]
    assert cards(shown, "--in-progress") == {"fpga-01": [THIRD], "gpu-01": [THIRD]}


def test_problems_come_with_commands_that_a_narrow_terminal_leaves_whole(shown):
    (host,) = (each for each in shown.client.fleet() if each.name == "fpga-01")
    (problem,) = host.problems
    with on_a_terminal(shown, "fpga-01", "--problems") as (_, until):
        output = until("Free")
    assert problem["remedy"] in " ".join(output.split())
    assert len(problem["commands"][1]["command"]) > 80
    assert all(f"    {each['command']}\r\n" in output for each in problem["commands"])


def test_a_name_that_matches_nothing_is_an_error(shown):
    assert "No host is called 'gpu-1'" in fleet(shown, "gpu-01", "gpu-1", status=7)
    assert "No card offers 'tiny'" in fleet(shown, "--type", "tiny", status=7)


def test_markup_and_control_characters_stay_text(served):
    name = "[red]a[b]:smile:\x1b[2J\u202e\nb"
    sample_fleet.rename_silent(served.rig, name)

    output = fleet(served, name)

    assert output.count(r"[red]a[b]:smile:\x1b[2J\u202e\nb") == 2
    assert fleet(served, name, "--problems").replace("\n", "").isprintable()
    assert output.replace("\n", "").isprintable()


def test_the_map_has_the_projects_the_queue_and_the_leases(shared):
    served, made = shared
    output = fleet(served)

    for pattern in (
        "Projects: 3; queued: 2; leases: 3, 2 overdue",
        rf"{re.escape(shared_fleet.ESCAPED)} +cards 0.25 of 0.1 \(over\), VGPU 1",
        "vision +cards 0.5 of 2, VGPU 2 of 4 +self-service, leases up to 8h",
        "payments +cards 0.25, VGPU 1 +no quota",
        f"[12] +vision +{made.our_request['uuid']} .*\n.*\n +held back: gpu-01 0000:.*",
        f"2030-01-01 00:00:02 +payments +{made.their_overdue['uuid']} .* on gpu-01\n +overdue: .*",
        "gpu-01  overdue",
    ):
        assert re.search(f"^{pattern}$", output, re.MULTILINE), output
    assert "Projects" not in fleet(served, "--free")
    assert "3 cards" not in fleet(served, "--sharing")
    sharing = json.loads(fleet(served, "--sharing", "--format", "json"))
    assert sharing == served.api.get("/v2/fleet")["sharing"]
    assert "takes no HOST" in fleet(served, "--sharing", "gpu-01", status=2)


def test_a_member_gets_its_own_project_and_no_hosts(shared, monkeypatch):
    served, made = shared

    def as_member(request):
        request.headers.update({"X-Roles": "member", "X-Project-Id": "vision"})
        return request.get_response(served.api.target)

    monkeypatch.setattr(served, "intercept", as_member)
    output = fleet(served)

    assert output.startswith("Projects: 1; queued: 1; leases: 2, 1 overdue")
    assert [each for each in shared_fleet.secrets_of_others(made) if each in output] == []
    for words in (["--free"], ["--format", "json"]):
        assert "accel fleet --sharing" in fleet(served, *words, status=8)
    with pytest.raises(ApiError, match="accel:fleet:get"):
        served.client.fleet()
    with on_a_terminal(served, "--watch") as (_, until):
        until("cards 0.5 of 2")


def test_long_lines_hang_within_80_columns(shown):
    with on_a_terminal(shown) as (_, until):
        lines = until("disabled\r\n").splitlines()
    assert max(map(len, lines)) <= 80
    assert any(re.fullmatch(r" {47}\S.*", line) for line in lines)


def test_watch_redraws_and_outlives_an_outage(served):
    with on_a_terminal(served, "--watch", "--interval", "1") as (child, until):
        until(f"{GPU}  ..... ..... ..... .....")
        served.intercept = lambda request: webob.Response(status=502)
        until(f"Out of date. {served.url}")
        until(f"{GPU}  ..... ..... ..... .....")
        served.rig.bind(vgpu("simgpu-small"))
        served.intercept = lambda request: None
        until(f"{GPU}  ##### ..... ..... .....")
        child.send_signal(signal.SIGINT)
        assert child.wait(60) == 130


def test_watch_fits_a_small_screen_and_says_what_it_cut(shown):
    with on_a_terminal(shown, "--watch") as (_, until):
        until("Updated")
        screen = until("There is more.")
    assert len(screen.splitlines()) == 24
    assert "QQQQQ #####" in screen


def test_watch_in_a_pipe_prints_changes_and_ends_when_access_does(served):
    words = "--watch", "--interval", "1", "--format", "json"
    with on_a_terminal(served, *words, piped=True) as (child, until):
        assert json.loads(until("\n"))[0]["name"] == "one"
        served.intercept = lambda request: webob.Response(status=502)
        assert "502" in until("\n")
        instance = served.rig.bind(vgpu("simgpu-small"))["instance_uuid"]
        served.intercept = lambda request: None
        assert instance in until("\n")
        served.intercept = lambda request: webob.Response(status=401)
        assert child.wait(60) == 8
