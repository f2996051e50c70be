"""What is committed, installed outside the checkout as a user would."""

import os
import subprocess
import sys

import pytest

from tests.support.processes import ROOT


def call(*command, cwd):
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    done = subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def wheel(directory):
    """Built through the sdist, from a tree without .git."""
    call("git", "archive", "--prefix=source/", "-o", directory / "source.tar", "HEAD", cwd=ROOT)
    call("tar", "-xf", "source.tar", cwd=directory)
    call(sys.executable, "-m", "build", "--outdir", "dist", "source", cwd=directory)
    return next(directory.glob("dist/*.whl"))


def git_url(_directory):
    return f"git+{ROOT.as_uri()}"


@pytest.mark.timeout(900)
@pytest.mark.parametrize("source", [wheel, git_url])
def test_an_installed_copy_runs_the_demo(source, tmp_path):
    call(sys.executable, "-m", "venv", "venv", cwd=tmp_path)
    pins = ROOT / "constraints.txt"
    call("venv/bin/pip", "install", "--no-compile", "-c", pins, source(tmp_path), cwd=tmp_path)

    assert call("venv/bin/accel", "demo", cwd=tmp_path).count("<hostdev") == 2
    for program in ("accel-api", "accel-conductor", "accel-agent", "accel-manage", "accel-status"):
        assert "--config-file" in call(f"venv/bin/{program}", "--help", cwd=tmp_path)
