"""VFIO variant drivers and the holders of device nodes, under the kernel lab's Linux."""

import ctypes
import os
import shlex
import shutil
import subprocess
from contextlib import contextmanager
from pathlib import Path

import pytest
from oslo_config import cfg

from accel.drivers import InUse, privileged
from accel.drivers.host_access import pci
from accel.drivers.linux import LinuxHost
from tests.kernel.hardware import (
    PCI,
    KernelHardware,
    as_user,
    holding,
    require_lab,
    running,
    sandbox,
)
from tests.support.benches import load_driver
from tests.support.passthrough import bound, unit_of
from tests.support.processes import BIN

CARD, NODE, STRANGER = "0000:07:00.0", "/dev/lab-compute", 4243
CONFIG = f'[pci]\ndevice_spec = {{"address": "{CARD}"}}\nallow_without_reset = {CARD}\n'
WAIT = "echo && read line"
CLONE_NEWPID = 0x20000000


class Lab(KernelHardware):
    def __init__(self):
        require_lab()
        subprocess.run(["modprobe", "-a", "lab-compute", "vfio_iommu_type1"], check=True)


@pytest.fixture(scope="module")
def lab():
    """With the real privileged helper, in the agent's sandbox."""
    made, section = Lab(), privileged.context.cfg_section
    command = [*sandbox("accel-agent.service"), "env", "--unset=SUDO_UID", f"{BIN}/accel-privsep"]
    cfg.CONF.set_override("helper_command", shlex.join(command), section)
    yield made
    privileged.context.stop()
    cfg.CONF.clear_override("helper_command", section)


@pytest.fixture
def driver(lab, tmp_path):
    yield load_driver("pci_driver", LinuxHost(), tmp_path, CONFIG)
    assert lab.driver_of(CARD) == "lab-compute"


def deployable(driver):
    return driver.inspect(CARD, (), None).deployables[0]


def seen(driver):
    found = driver.host.holders([NODE])
    return [(each.opened, each.in_container, each.confined) for each in found]


@pytest.mark.short
def test_the_variant_is_chosen_and_a_function_held_on_it_is_foreign_and_untouched(lab, driver):
    unit = bound(driver, CARD)
    assert lab.driver_of(CARD) == "lab-vfio-pci"
    assert not deployable(driver).foreign

    with lab.held(CARD):
        assert driver.verify(CARD, unit)
        assert [each.place.position.name for each in deployable(driver).foreign] == [CARD]
        with pytest.raises(InUse, match=f"pid {os.getpid()}"):
            driver.release(CARD, unit)
        for attribute, value in (("driver/unbind", CARD), ("reset", "1")):
            with pytest.raises(InUse, match=r"helper does not allow .* still open"):
                privileged.write(str(PCI / CARD / attribute), value)
    driver.release(CARD, unit)


@pytest.mark.short
def test_another_users_process_makes_a_bind_refuse_and_not_hang(driver):
    assert pci.Function(driver.host, CARD).nodes() == [NODE]
    unit = unit_of(driver, CARD)
    with holding(NODE, STRANGER) as pid:
        assert seen(driver) == [(True, False, False)]
        assert deployable(driver).closed == f"{CARD} is still open in 'sh' (pid {pid})"
        with pytest.raises(InUse, match=f"pid {pid}"):
            driver.prepare(CARD, unit)
        with pytest.raises(InUse, match=f"helper does not allow .*pid {pid}"):
            privileged.write(str(PCI / CARD / "driver/unbind"), CARD)
    assert deployable(driver).closed is None


def test_a_mapping_holds_a_node_after_its_descriptor_is_closed(driver):
    code = f"""import ctypes, os
with open("{NODE}") as node: ctypes.CDLL(None).mmap(0, 4096, 1, 1, node.fileno(), 0)
print(flush=True); os.read(0, 1)"""
    with running(*as_user(STRANGER), "/usr/bin/python3", "-S", "-c", code):
        assert seen(driver) == [(True, False, False)]


def test_a_file_on_a_mount_whose_server_never_answers_does_not_stall_the_scan(driver, tmp_path):
    subprocess.run(["modprobe", "fuse"], check=True)
    libc = ctypes.CDLL(None)
    with open("/dev/fuse", "r+b", 0) as server:
        options = f"fd={server.fileno()},rootmode=40000,user_id=0,group_id=0".encode()
        assert libc.mount(b"none", bytes(tmp_path), b"fuse", 0, options) == 0
        stuck = os.open(tmp_path, os.O_PATH)
        try:
            assert seen(driver) == []
        finally:
            os.close(stuck)
    assert libc.umount(bytes(tmp_path)) == 0


def become_a_stranger():
    os.setresuid(STRANGER, STRANGER, STRANGER)


def leave_the_hosts_processes():
    assert ctypes.CDLL(None).unshare(CLONE_NEWPID) == 0
    if os.fork():
        os._exit(os.waitstatus_to_exitcode(os.wait()[1]))


@pytest.mark.short
@pytest.mark.parametrize(
    ("hide", "reason"),
    [(become_a_stranger, "CAP_SYS_PTRACE"), (leave_the_hosts_processes, "PID namespace")],
)
def test_a_scan_that_cannot_see_every_process_fails(lab, hide, reason):
    if (child := os.fork()) == 0:
        status = 1
        try:
            hide()
            privileged.context.set_client_mode(False)
            with pytest.raises(PermissionError, match=reason):
                privileged.find_holders([NODE], 1)
            status = 0
        finally:
            os._exit(status)
    assert os.waitpid(child, 0)[1] == 0


OWN_DEV = f"touch /tmp/node && mount --bind {NODE} /tmp/node && mount -t tmpfs none /dev"


@pytest.mark.short
@pytest.mark.parametrize(
    ("setup", "expected"),
    [
        ("mount --rbind /dev /dev", []),
        (OWN_DEV + " && umount /tmp/node", []),
        (
            OWN_DEV + " && touch /dev/card && mount -n --move /tmp/node /dev/card",
            [(False, True, True)],
        ),
    ],
    ids=["the host's /dev", "a /dev without it", "given by a mount"],
)
def test_an_ordinary_users_namespace_counts_only_if_it_was_given_the_node(driver, setup, expected):
    script = f"mount -n -t tmpfs none /tmp && {setup} && {WAIT}"
    with running(*as_user(STRANGER), "unshare", "-Urm", "sh", "-c", script):
        assert seen(driver) == expected


@pytest.fixture(scope="module")
def podman():
    home = Path("/run/podman-holders")
    (home / "rootfs/bin").mkdir(parents=True)
    shutil.copy("/lab/busybox", home / "rootfs/bin/sh")

    @contextmanager
    def container(*options, script=WAIT):
        # The guest has no systemd and no network.
        command = ["podman", f"--root={home}/storage", "--storage-driver=vfs", "--runtime=crun"]
        command += ["--cgroup-manager=cgroupfs", "--events-backend=none", "run", "--network=none"]
        with running(*command, "-i", *options, "--rootfs", home / "rootfs", "sh", "-c", script):
            yield

    return container


@pytest.mark.parametrize(
    ("options", "opens", "expected"),
    [
        ([f"--device={NODE}:/dev/deep/renamed"], False, [(False, True, True)]),
        ([f"--device={NODE}", "--cap-add=SYS_ADMIN"], True, [(True, True, False)]),
        (["--privileged"], False, []),
        (["--privileged"], True, [(True, True, False)]),
        (["--volume=/dev:/dev"], False, []),
    ],
)
def test_podmans_containers_count_by_what_they_were_given(driver, podman, options, opens, expected):
    with podman(*options, script=f"exec 3<{NODE} && {WAIT}" if opens else WAIT):
        assert seen(driver) == expected
    assert seen(driver) == []


def test_a_function_is_not_released_while_a_container_that_was_given_it_runs(driver, podman):
    unit = bound(driver, CARD)
    group = pci.Function(driver.host, CARD).nodes()[0]
    with (
        podman("--device=/dev/vfio/vfio", f"--device={group}"),
        pytest.raises(InUse, match="still given to the container of 'sh'"),
    ):
        driver.release(CARD, unit)
    with podman("--device=/dev/vfio/vfio"):
        driver.release(CARD, unit)
