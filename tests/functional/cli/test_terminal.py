"""`accel` as a process: at a terminal, under bash's completion, and in a pipe."""

import json
import os
import re
import socket
import subprocess
import sys
from contextlib import ExitStack

import pytest
from click.testing import CliRunner

from accel.cli import completion
from accel.cli.main import main
from tests.support.api import ADMIN, new_uuid, vgpu
from tests.support.commands import at_terminal, completed, invoke, leaf_commands
from tests.support.guests import Served
from tests.support.processes import BIN, ROOT, run

ACCEL = BIN / "accel"
ODD = "a\x1b[2J\x9b\r\nforged\u202e[blink]$(b)[/c]"
SHOWN = r"a\x1b[2J\x9b\r\nforged\u202e[blink]$(b)[/c]"


@pytest.fixture
def served(rig):
    with ExitStack() as stack:
        served = Served(rig, stack)
        served.env = {"ACCEL_URL": served.url}
        served.client.create_profile("small", [vgpu("simgpu-small")])
        yield served


def stall(rig):
    """The agent hears nothing, and so no bind ends."""
    rig.lose = lambda message: True


def rename(served, pattern, name):
    """In every reply, whatever the service's own rules for such a name."""

    def answer(request):
        request.headers.update(ADMIN)
        if request.GET.get("hostname") == name:
            request.GET["hostname"] = "one"
        reply = request.get_response(served.api.target)
        text = re.sub(
            rf"(?<![a-z])({pattern})(?![a-z])", lambda _: json.dumps(name)[1:-1], reply.text
        )
        return reply.status_int, json.loads(text or "{}")

    served.intercept = answer


def test_a_bind_shows_what_it_waits_for_and_goes_on_after_ctrl_c(served, rig):
    stall(rig)
    command = [ACCEL, "bind", "small", "--instance", new_uuid()]
    with at_terminal(*command, env=served.env) as terminal:
        terminal.wait_for("waiting for one to prepare SIM-4Q on one_0000:06:00.0")
        (binding,) = served.client.bindings()
        terminal.type("\x03")
        terminal.wait_for(f"end it with `accel release {binding.uuid}`")
        assert terminal.child.wait(60) == 130

    rig.lose = lambda message: False
    rig.advance(5)
    assert "is Bound" in invoke(f"binding show {binding.uuid} --wait 9", env=served.env)


def test_progress_follows_the_cause_and_stays_out_of_the_result(served, rig):
    first = served.client.bind(new_uuid(), "small")
    stall(rig)
    served.client.release(first.uuid)
    command = [ACCEL, "bind", "small", "--instance", new_uuid(), "--format", "json"]
    with at_terminal(*command, env=served.env, stdout=subprocess.PIPE) as terminal:
        terminal.wait_for("waiting for one to clean one_0000:06:00.0")
        with served.turn:
            rig.advance(rig.conf("one").host_timeout + 10, 10)
        terminal.wait_for("waiting for one, whose agent is silent")
        with served.turn:
            rig.lose = lambda message: False
            rig.advance(40)

        assert json.loads(terminal.child.communicate(timeout=60)[0])["state"] == "Bound"


def test_programming_shows_progress_and_goes_on_after_ctrl_c(served, rig):
    whole = {"resources:FPGA": "1", "trait:CUSTOM_FPGA_WHOLE_REGION": "required"}
    (van,) = rig.bind(whole)["vans"]
    stall(rig)
    line = f"van program {van['uuid']} --function gzip"
    with at_terminal(ACCEL, *line.split(), env=served.env) as terminal:
        terminal.wait_for("waiting for one to load gzip into")
        terminal.type("\x03")
        terminal.wait_for(f"the programming goes on. See it with `accel van show {van['uuid']}`")


def test_attach_shows_progress_and_takes_its_bind_back_after_ctrl_c(served, rig, tmp_path):
    stall(rig)
    line = f"attach guest --instance {new_uuid()} --profile small --this-host one"
    plugin = ["--hypervisor", "cdi", "--connect", tmp_path]
    with at_terminal(ACCEL, *line.split(), *plugin, env=served.env) as terminal:
        terminal.wait_for("waiting for one to prepare SIM-4Q")
        terminal.type("\x03")
        terminal.wait_for("`attach` takes back what it began")
    assert served.client.bindings() == []


def test_with_no_terminal_there_is_no_progress(served, rig):
    stall(rig)
    done = run("accel", "bind", "small", "--instance", new_uuid(), "--wait", 1, env=served.env)
    assert done.returncode == 3
    assert done.stderr.startswith("The wait ran out")
    assert done.stderr.count("\n") == 1


def test_bash_completes_commands_and_names(served, rig):
    env = {
        **served.env,
        "PATH": f"{BIN}:{os.environ['PATH']}",
        "HISTFILE": "",
        "INPUTRC": os.devnull,
    }
    with at_terminal("bash", "--norc", env=env) as terminal:
        terminal.type('eval "$(accel completion bash)"; accel() { echo "<$*>"; }\n')
        terminal.type("accel expl\tsm\t--host o\t\n")
        terminal.wait_for("<explain small --host one>")


def test_names_come_from_the_service_unless_the_shell_would_act_on_them(served, rig):
    binding = served.client.bind(new_uuid(), "small")
    assert completed("bind small --host ", served.env) == ["one"]
    assert completed("release ", served.env) == [binding.uuid]
    assert completed("render --instance ", served.env) == [binding.instance_uuid]
    assert completed("van show ", served.env) == [binding.vans[0].uuid]
    assert completed("profile create p --resource V", served.env) == ["VGPU"]
    assert completed("profile create p --function g", served.env) == ["gzip"]
    assert completed("profile create p --trait CUSTOM_MDEV_SIMGPU_S", served.env) == [
        "CUSTOM_MDEV_SIMGPU_SMALL"
    ]
    for name in (ODD, "$(b)", "*", "a b", "-a", "a\n"):
        rename(served, "one", name)
        assert completed("host show ", served.env) == []


def test_completion_is_silent_with_a_service_that_is_absent_or_hangs(monkeypatch):
    assert completed("bind ", {}) == []
    monkeypatch.setattr(completion, "TIMEOUT", 0.1)
    with socket.create_server(("127.0.0.1", 0)) as deaf:
        assert completed("bind ", {"ACCEL_URL": f"http://127.0.0.1:{deaf.getsockname()[1]}"}) == []
        asking, _ = deaf.accept()
        with asking:
            assert asking.recv(4096).startswith(b"GET /v2/device_profiles")
            asking.setblocking(False)
            with pytest.raises(BlockingIOError):  # It had not given up by itself.
                asking.recv(4096)


@pytest.mark.parametrize(
    ("shell", "says"), [("zsh", "#compdef accel"), ("fish", "--command accel")]
)
def test_other_shells_get_their_script(shell, says):
    assert says in invoke(f"completion {shell}", env={})


def test_odd_names_stay_text_in_what_any_command_prints(served, rig, tmp_path):
    def said(*words):
        output = (
            CliRunner()
            .invoke(main, words, env=served.env, color=True, catch_exceptions=False)
            .output
        )
        assert re.sub("[\n\t]", "", output).isprintable(), words
        assert "\nforged" not in output, words
        return output

    instance = new_uuid()
    binding = served.client.bind(instance, "small")
    rename(served, "one|small|gzip", ODD)
    for words in (
        *([noun, "list"] for noun in ("profile", "binding", "van", "host", "device", "bitstream")),
        ["bind", "small", "--instance", new_uuid(), "--wait", "0"],
        ["host", "drain", "one"],
        ["host", "resume", "one"],
        ["history"],
        ["binding", "show", binding.uuid],
        ["van", "show", binding.vans[0].uuid],
        ["host", "show", "one"],
        ["explain", "small"],
        ["fleet"],
    ):
        assert SHOWN in said(*words)
        said(*words, "--format", "json")

    for name, command in leaf_commands():
        if name not in ("demo", "serve"):
            plugin = any("--hypervisor" in each.opts for each in command.params)
            start = [*name.split(), *["--hypervisor=cdi", f"--connect={tmp_path}"] * plugin]
            for words in ([], [ODD], [ODD] * 3, [f"--{ODD}"], [ODD, f"--instance={instance}"]):
                said(*start, *words)
            for option in (o for each in command.params for o in each.opts if o.startswith("--")):
                if option not in ("--watch", "--connect", "--directory", "--capture"):
                    said(*start, option, ODD)
    said(ODD)
    said(f"--{ODD}")


@pytest.mark.parametrize("line", ["profile list", "profile list --format json"])
def test_a_closed_pipe_ends_it_quietly(served, line):
    reader, writer = os.pipe()
    os.close(reader)
    with open(writer, "wb") as pipe:
        env = {**os.environ, **served.env}
        done = subprocess.run([ACCEL, *line.split()], stdout=pipe, stderr=subprocess.PIPE, env=env)
    assert (done.returncode, done.stderr) == (141, b"")


def test_help_names_each_command_and_loads_no_library_but_click():
    code = """if True:
        import sys
        before = set(sys.modules)
        from accel.cli.main import main
        main(["--help"], standalone_mode=False)
        print(*{name.split(".")[0] for name in set(sys.modules) - before} - sys.stdlib_module_names)
    """
    *shown, loaded = subprocess.check_output([sys.executable, "-c", code], text=True).splitlines()

    assert sorted(loaded.split()) == ["accel", "click"]
    assert set(main.commands) <= {line.split()[0] for line in shown if line}


def test_the_manual_names_each_command():
    pages = [ROOT / "README.md", *(ROOT / "docs").rglob("*.md")]
    manual = " ".join(word for page in pages for word in page.read_text().split())
    names = [f"accel {name}" for name, _ in leaf_commands()]
    assert [name for name in names if not re.search(rf"{name}(?![\w-])", manual)] == []


def test_each_command_has_help_which_is_its_reference():
    assert [name for name, command in leaf_commands() if not command.help] == []
