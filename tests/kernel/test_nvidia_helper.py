"""What the privileged helper does for NVIDIA's cards, with stand-ins for the driver's files."""

import os
import shlex
import subprocess
from pathlib import Path

import pytest
from oslo_config import cfg

from accel.drivers import privileged
from accel.drivers.linux import LinuxHost
from tests.kernel.hardware import require_lab, sandbox
from tests.support.nvidia import CARD, OTHER
from tests.support.processes import BIN

pytestmark = pytest.mark.short
CAPABILITY = "/dev/nvidia-caps/nvidia-cap31"
FILES = {
    "driver/nvidia/params": "ModifyDeviceFiles: 1\nDeviceFileGID: 44\nDeviceFileMode: 432\n",
    "driver/nvidia/capabilities/gpu0/mig/gi3/ci0/access": "DeviceFileMode: 292\n",
    "driver/nvidia-caps/mig-minors": "config 1\ngpu0/gi3/ci0/access 31\n",
    "devices": "Character devices:\n195 nvidia\n508 nvidia-uvm\n511 nvidia-caps\n",
}


@pytest.fixture(scope="module")
def gpu(tmp_path_factory):
    """With the real helper, in the agent's sandbox."""
    require_lab()
    proc, section = tmp_path_factory.mktemp("proc"), privileged.context.cfg_section
    for name, text in FILES.items():
        (proc / name).parent.mkdir(parents=True, exist_ok=True)
        (proc / name).write_text(text)
    mounts = "".join(f"mount --bind {proc}/{n} /proc/{n} && " for n in ("driver", "devices"))
    command = [*sandbox("accel-agent.service"), "sh", "-c", f'{mounts} exec "$@"', "sh"]
    command += ["env", "--unset=SUDO_UID", f"{BIN}/accel-privsep"]
    cfg.CONF.set_override("helper_command", shlex.join(command), section)
    yield LinuxHost().nvml(CARD)
    privileged.context.stop()
    cfg.CONF.clear_override("helper_command", section)
    subprocess.run("rm -rf /dev/nvidia*", shell=True, check=True)


def test_missing_nodes_are_made_as_the_driver_asks_and_no_others(gpu):
    wanted = {
        "/dev/nvidia7": (195, 7, 0o20660, 44),
        "/dev/nvidiactl": (195, 255, 0o20660, 44),
        "/dev/nvidia-uvm-tools": (508, 1, 0o20666, 0),
        CAPABILITY: (511, 31, 0o20444, 0),
    }
    gpu.make_nodes(list(wanted))
    made = {path: os.stat(path) for path in wanted}
    gpu.make_nodes(list(wanted))

    assert wanted == {
        path: (os.major(each.st_rdev), os.minor(each.st_rdev), each.st_mode, each.st_gid)
        for path, each in made.items()
    }
    assert [os.stat(path).st_ino for path in wanted] == [each.st_ino for each in made.values()]
    for path in ("/dev/nvidia-caps/nvidia-cap1", "/dev/other", "/dev/../tmp/nvidia0"):
        with pytest.raises(PermissionError, match="does not allow"):
            gpu.make_nodes([path])
        assert not os.path.exists(path)


def test_a_reset_is_recorded_in_the_kernels_log_and_a_programs_words_are_no_xid(gpu):
    Path("/dev/kmsg").write_text("<4>NVRM: Xid (PCI:0000:41:00): 79, from a program\n")
    gpu.log_reset()

    assert [each.xid for each in gpu.kernel_log(True)] == [None]
    assert LinuxHost().nvml(OTHER).kernel_log(True) == ()
