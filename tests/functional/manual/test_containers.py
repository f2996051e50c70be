"""The guide to containers, on simulated H100s. tests/kernel/test_cuda_container.py runs podman."""

import json

from accel.sim import toolkit
from tests.support.manual import commands, simulated

# The files go to a directory of the test's, and not to /var/run/cdi.
IN_OWN_DIRECTORY = 'accel() { command accel "$@" --connect "$HOME/cdi"; }\n'


def test_a_container_is_given_a_gpu_and_gives_it_back(tmp_path):
    specification = toolkit.install(tmp_path / "cdi")
    with simulated(tmp_path, "hgx-h100") as shell:
        shell.run(commands("docs/guides/containers.md", "Make a profile"))
        shell.run(IN_OWN_DIRECTORY + commands("docs/guides/containers.md", "Attach it"))

        (file,) = specification.parent.glob("*train*")
        written = json.loads(file.read_text())
        assert written["kind"] == "accel.local/train"
        assert [device["name"] for device in written["devices"]] == ["van0", "all"]
        assert "ACCEL_VAN0_GPU_UUID=GPU-" in file.read_text()
        assert "NVIDIA_VISIBLE_DEVICES=void" in written["containerEdits"]["env"]

        shell.run(IN_OWN_DIRECTORY + commands("docs/guides/containers.md", "Detach it"))
        assert not file.exists()
        assert json.loads(shell.run("accel binding list --format json").stdout) == []
