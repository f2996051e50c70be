"""The commands of the README's "Try it" and of the manual, run by a shell as they are written."""

import csv
import json
import os
import re
import subprocess
from datetime import datetime, timedelta

from tests.support.processes import BIN, ROOT, Process


def commands(page, after):
    """The first block of commands after these words. The environment is active already."""
    block = re.search(r"\n\n((?:    .*\n)+)", (ROOT / page).read_text().split(after)[1])[1]
    return block.replace("    . .venv/bin/activate\n", "")


def run_on_the_hgx_machine(script, tmp_path):
    env = {k: v for k, v in os.environ.items() if not k.startswith(("ACCEL_", "OS_", "XDG_"))}
    env |= {"HOME": str(tmp_path), "PATH": f"{BIN}:{env['PATH']}"}
    start = commands("README.md", "Start the whole service").split()
    serve = Process(tmp_path / "serve.log", *start, "--port", 0, env=env)
    try:
        serve.wait_for("accel is serving")
        return subprocess.run(["sh", "-ec", script], env=env, capture_output=True, text=True)
    finally:
        serve.kill()


def test_the_readme_and_the_manual_use_the_hgx_machine(tmp_path):
    script = commands("README.md", "In a second terminal") + "echo ---\n"
    script += commands("docs/simulation.md", "## Things to try")
    done = run_on_the_hgx_machine(script, tmp_path)

    assert (done.returncode, done.stderr) == (0, "")
    shown, cdi = done.stdout.split("\n---\n")
    assert re.findall(r"Ready +(\w+)", shown) == ["PCI", "DEVICE_NODE", "DEVICE_NODE"]
    assert shown.count("<hostdev") == 1
    assert "NVIDIA H100 80GB HBM3" in shown
    assert "3g.40gb" in shown
    assert "NVIDIA_VISIBLE_DEVICES=void" in json.loads(cdi)["containerEdits"]["env"]


def test_the_page_on_sharing(tmp_path):
    script = "".join(re.findall(r"^    .*\n", (ROOT / "docs/sharing.md").read_text(), re.MULTILINE))
    done = run_on_the_hgx_machine(script, tmp_path)

    assert done.returncode == 0, done.stderr
    assert "accel_" not in done.stdout + done.stderr  # The secret.
    states = re.findall(r"^Binding \S+ is (\w+)", done.stdout, re.MULTILINE)
    assert states == ["Bound", "Bound", "Bound", "Queued", "Bound"]
    bound, extended, _ = map(datetime.fromisoformat, re.findall("ends at (.*) UTC", done.stdout))
    assert extended - bound == timedelta(minutes=90)
    table = done.stdout[done.stdout.index("project_id,model") :]
    hours = {row["project_id"]: row["card_hours"] for row in csv.DictReader(table.splitlines())}
    assert hours.keys() == {"speech", "vision"}
    assert all(float(each) > 0 for each in hours.values())
