"""What is committed, installed outside the checkout as a user would."""

import os
import shutil
import subprocess
import sys

import pytest

from tests.support.processes import ROOT, run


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
@pytest.mark.parametrize("source", [pytest.param(wheel, marks=pytest.mark.short), git_url])
def test_an_installed_copy_runs_the_demo(source, tmp_path):
    """Known fault: accel is installed with no extras. Every command loads, and the demo runs."""
    call(sys.executable, "-m", "venv", "venv", cwd=tmp_path)
    pins = ROOT / "constraints.txt"
    call("venv/bin/pip", "install", "--no-compile", "-c", pins, source(tmp_path), cwd=tmp_path)

    assert call("venv/bin/accel", "demo", cwd=tmp_path).count("<hostdev") == 2
    for program in ("accel-api", "accel-conductor", "accel-agent", "accel-manage", "accel-status"):
        assert "--config-file" in call(f"venv/bin/{program}", "--help", cwd=tmp_path)
    (static,) = tmp_path.glob("venv/lib/*/site-packages/accel/api/static")
    assert set(os.listdir(static)) == set(os.listdir(ROOT / "accel/api/static"))


@pytest.mark.timeout(900)
@pytest.mark.short
def test_an_out_of_tree_driver_is_found_once_installed(tmp_path):
    source, site = shutil.copytree(ROOT / "examples/driver", tmp_path / "source"), tmp_path / "site"
    call(sys.executable, "-m", "pip", "install", "--target", site, source, cwd=tmp_path)
    card = tmp_path / "sys/bus/pci/devices/0000:01:00.0"
    (card / "iommu_group/devices/0000:01:00.0").mkdir(parents=True)
    (card / "vendor").write_text("0x1234\n")
    (card / "device").write_text("0x11e8\n")
    (tmp_path / "edu.conf").write_text("[edu]\ntier = gold\n")
    options = [f"--sysfs-root={tmp_path}/sys", f"--config-file={tmp_path}/edu.conf"]

    done = run("accel", "discover", "--driver=edu_driver", *options, env={"PYTHONPATH": str(site)})

    assert "CUSTOM_EDU_GOLD" in done.stdout, done.stderr
