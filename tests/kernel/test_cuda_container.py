"""Debian's podman starts a CUDA image from the cdi plugin's file, with stand-ins for NVIDIA's."""

import os
import shlex
import shutil
import stat
import subprocess
from pathlib import Path

import pytest

from accel.hypervisor.cdi import Cdi
from accel.sim import toolkit
from tests.kernel.hardware import require_lab
from tests.support import cdi
from tests.support.manual import Shell, commands

HOME = Path("/run/cuda-test")
VIDEO = 44
# It stands in for nvidia-smi. No driver has these nodes, so a permitted open fails with ENXIO.
REPORT = f"""#!/bin/sh
echo /dev/nvidia* /dev/dri/*
stat -c %t:%T /dev/nvidia1
cat {toolkit.LIBRARIES}/libcuda.so.*
echo $0 $@
echo $NVIDIA_VISIBLE_DEVICES $ACCEL_VAN1_GPU_UUID
cat /dev/dri/renderD129 2>&1 || true
"""
# The guest has no systemd and no network.
PODMAN = ["podman", f"--root={HOME}/storage", "--storage-driver=vfs"]
PODMAN += ["--cgroup-manager=cgroupfs", "--events-backend=none"]


def podman(*arguments):
    return subprocess.run([*PODMAN, *arguments], capture_output=True, text=True)


@pytest.fixture(scope="module")
def host():
    """Three cards, the toolkit's file where its service puts it, and an image that asks for all."""
    require_lab()
    own = [path for paths in cdi.CARDS.values() for path in paths]
    nodes = [*own, *(f"/dev/{name}" for name in toolkit.CONTROL_NODES)]
    Path("/dev/dri").mkdir(exist_ok=True)
    for minor, path in enumerate(nodes):
        os.mknod(path, stat.S_IFCHR, os.makedev(195, minor))
        os.chmod(path, 0o660)
        os.chown(path, 0, VIDEO)
    Path("/var/run/cdi").mkdir(exist_ok=True)
    shutil.copy(toolkit.install(HOME / "driver", cdi.CARDS), "/var/run/cdi")
    (HOME / "driver/nvidia-smi").write_text(REPORT)
    (HOME / "driver/nvidia-smi").chmod(0o755)

    (HOME / "rootfs/bin").mkdir(parents=True)
    shutil.copy("/lab/busybox", HOME / "rootfs/bin")
    for name in ("sh", "cat", "stat"):
        (HOME / "rootfs/bin" / name).symlink_to("busybox")
    archive = shutil.make_archive(str(HOME / "image"), "tar", HOME / "rootfs")
    made = podman("import", "--change=ENV NVIDIA_VISIBLE_DEVICES=all", archive, "ubuntu")
    assert "NVIDIA_VISIBLE_DEVICES=all" in podman("inspect", "ubuntu").stdout, made.stderr
    yield
    shutil.rmtree("/var/run/cdi")
    for path in nodes:
        os.unlink(path)


@pytest.mark.parametrize("runtime", [pytest.param("crun", marks=pytest.mark.short), "runc"])
def test_a_container_has_its_own_card_and_the_libraries_and_no_other_card(host, runtime):
    van, log = cdi.gpu_van(1), HOME / "driver/nvidia-cdi-hook.log"
    log.write_text("")
    Cdi().attach("train", van, None, ())
    run = f"{shlex.join(PODMAN)} --runtime {runtime} $1 --network=none --user=1000:1000"
    in_the_lab = f'podman() {{ command {run} "${{@:2}}"; }}\n'
    script = commands("docs/guides/containers.md", "Start the container")
    done = Shell(HOME).run(in_the_lab + script)

    control = [f"/dev/{name}" for name in toolkit.CONTROL_NODES]
    nodes, *said = done.stdout.splitlines() or [""]
    assert {*nodes.split()} == {"/dev/nvidia1", "/dev/dri/renderD129", *control}, done.stderr
    assert said == [
        "c3:2",
        f"stand-in for libcuda.so.{toolkit.VERSION}",
        "/usr/bin/nvidia-smi -L",
        f"void {van.info['uuid']}",
        "cat: can't open '/dev/dri/renderD129': No such device or address",
    ]
    assert log.read_text().splitlines() == [
        f"create-symlinks --link libcuda.so.1::{toolkit.LIBRARIES}/libcuda.so",
        f"update-ldcache --folder {toolkit.LIBRARIES}",
        "create-symlinks --link=../renderD129::/dev/dri/by-path/stand-in-renderD129",
    ]
