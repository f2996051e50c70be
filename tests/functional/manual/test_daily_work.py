"""The README, the tour and the guides to daily work, on the one service that they start."""

import csv
import json
import re
from datetime import datetime, timedelta

import pytest

from tests.support.api import eventually, new_uuid
from tests.support.manual import Shell, commands
from tests.support.processes import Process


@pytest.fixture(scope="module")
def shell(tmp_path_factory):
    start = commands("README.md", "Try it")
    assert start == commands("docs/getting-started.md", "Start the service")
    shell = Shell(tmp_path_factory.mktemp("home"))
    serve = Process(shell.home / "serve.log", *start.split(), "--port", 0, env=shell.env)
    try:
        serve.wait_for("with simulated cards (hgx-h100-shared) on sim-1, sim-2")
        yield shell
    finally:
        serve.kill()


def records(shell, command):
    return json.loads(shell.run(f"accel {command} --format json").stdout)


def test_the_readme(shell):
    done = shell.run(commands("README.md", "Bind a GPU"))

    assert done.stderr == ""
    assert re.findall(r"Ready +(\w+)", done.stdout) == ["PCI"]
    assert done.stdout.count("<hostdev") == 1
    assert "NVIDIA H100 80GB HBM3" in done.stdout


def test_the_tour(shell):
    script = commands(
        "docs/getting-started.md",
        "Make profiles and a quota",
        "Give the project a token",
        "Bind four GPUs",
        "Drain the host",
        "Move the instance",
        "Report the usage",
    )
    done = shell.run(script)

    vm = re.search(r"VM=(\S+)", script)[1]
    assert "Warning" not in done.stderr
    assert f"accel move {vm} --to sim-2  # 4 units" in done.stdout
    assert f"Instance {vm} has moved to sim-2" in done.stdout
    assert re.search(r"^research +NVIDIA H100", done.stdout, re.M)
    events = [each["event"] for each in records(shell, f"history --instance {vm}")]
    assert events.count("van.bound") == 8
    assert "Nothing to change" in shell.run("accel apply -f site.yaml").stdout
    assert "sim-1" in shell.run("accel explain notebook").stdout


def test_profiles_and_labels(shell):
    shell.run(commands("docs/guides/requests.md"))

    for profile in ("linked", "cuda", "slice", "rdma", "fast"):
        assert "fits nowhere" not in shell.run(f"accel explain {profile}").stdout
    assert "CUSTOM_FAST" in shell.run("accel device show sim-1 53:00.0").stdout


def test_sharing(shell):
    done = shell.run(commands("docs/guides/sharing.md"))

    assert "accel_" not in done.stdout + done.stderr  # The secret.
    states = re.findall(r"^Binding \S+ is (Bound|Queued)", done.stdout, re.M)
    assert states == ["Bound", "Bound", "Queued", "Bound"]
    bound, extended, *_ = map(datetime.fromisoformat, re.findall("ends at (.*) UTC", done.stdout))
    assert extended - bound == timedelta(minutes=90)
    table = done.stdout[done.stdout.index("project_id,model") :]
    hours = {row["project_id"]: row["card_hours"] for row in csv.DictReader(table.splitlines())}
    assert float(hours["vision"]) > 0


def test_maintenance(shell):
    done = shell.run(
        commands(
            "docs/guides/maintenance.md",
            "Maintenance",
            "Draining a host",
            "Moving an instance",
            "Returning a host to service",
            "History and logs",
            "Quarantine",
        )
    )
    assert "is drained, and holds no units" in done.stdout
    assert "move.confirmed" in done.stdout

    (van,) = eventually(
        lambda: [v for v in records(shell, "van list") if v["state"] == "Quarantined"]
    )
    assert f"accel van clean {van['uuid']}" in shell.run("accel fleet --problems").stdout
    script = commands("docs/guides/maintenance.md", "Ending a quarantine")
    assert "is Released" in shell.run(f"VAN={van['uuid']}\n{script}").stdout


def test_a_slice_of_a_broken_card_is_quarantined_too(shell):
    job = new_uuid()
    shell.run(f"""
        accel profile create mig --resource CUSTOM_MIG
        accel bind mig --instance {job} --host sim-2 --deployable ca:00.0
        accel simulate break sim-2 ca:00.0
        accel release --instance {job}
    """)
    (van,) = eventually(
        lambda: [v for v in records(shell, "van list --host sim-2") if v["state"] == "Quarantined"]
    )
    mend = f"accel simulate mend sim-2 ca:00.0\naccel van clean {van['uuid']}"
    assert "is Released" in shell.run(mend).stdout


def test_an_empty_token_is_not_silently_the_admins(shell):
    assert "runs as the admin" in shell.run("ACCEL_TOKEN= accel host list").stderr


def test_monitoring(shell):
    shown = shell.run(commands("docs/guides/monitoring.md")).stdout

    assert "sim-2" in shown
    assert 'accel_hosts{state="up"} 2.0' in shown
    assert (shell.home / "accel.token").stat().st_mode & 0o077 == 0


def test_a_cdi_file_is_rendered_from_the_simulated_toolkit(shell):
    job = "88888888-8888-4888-8888-888888888888"
    shown = shell.run(f"""
        DIR=~/.local/state/accel/agents/sim-1/nvidia-toolkit
        accel profile create container --resource PGPU --for-container >&2
        accel bind container --instance {job} --host sim-1 >&2
        accel render --instance {job} --hypervisor cdi \\
            --set nvidia_spec=$DIR/nvidia.yaml --set sysfs=$DIR
        accel release --instance {job} >&2
    """)
    assert "NVIDIA_VISIBLE_DEVICES=void" in json.loads(shown.stdout)["containerEdits"]["env"]
