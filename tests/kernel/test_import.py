"""An mdev that Cyborg made, taken over under the kernel lab's Linux."""

from contextlib import ExitStack

from tests.kernel.hardware import MDEVS, KernelHardware
from tests.support.api import ARQS, eventually
from tests.support.cyborg import Cyborg
from tests.support.hardware import GPU
from tests.support.processes import Serve, run

CONFIG = """\
[DEFAULT]
host = one
periodic_interval = 5
host_timeout = 600
[agent]
enabled_drivers = mdev_driver
"""


def test_a_live_mdev_is_adopted_and_removed_on_release(tmp_path):
    hardware, cyborg = KernelHardware(), Cyborg(tmp_path / "cyborg.db")
    handle = cyborg.mdev(cyborg.gpu(GPU), hardware.small)
    arq, mdev = cyborg.arq(handle), MDEVS / handle.uuid
    (tmp_path / "state").mkdir()
    config = tmp_path / "manage.conf"
    config.write_text(f"[database]\nconnection = sqlite:///{tmp_path}/state/accel.db\n")

    with ExitStack() as undo:
        hardware.create_mdev(hardware.small, handle.uuid)
        undo.callback(lambda: mdev.exists() and hardware.remove_mdev(handle.uuid))
        inode = mdev.stat().st_ino
        with hardware.held(handle.uuid):
            done = run(
                "accel-manage", "--config-file", config, "import-cyborg", "--from", cyborg.url
            )
            assert done.returncode == 0, done.stdout + done.stderr
            serve = Serve(tmp_path, config=CONFIG)
            undo.callback(serve.kill)
            api = serve.api
            eventually(lambda: api.all("vans")[0]["offer"] == hardware.small, 200)

            (van,) = api.all("vans")
            assert (van["uuid"], van["state"], van["fault"]) == (handle.uuid, "Ready", None)
            assert api.get(f"{ARQS}/{arq.uuid}")["attach_handle_info"] == handle.info
            assert api.deployable(GPU)["foreign"] == []
        assert hardware.mdevs() == {handle.uuid: hardware.small}
        assert mdev.stat().st_ino == inode

        api.expect(204, "DELETE", f"{ARQS}?instance={arq.instance_uuid}")

        eventually(lambda: not api.all("vans"), 200)
        assert hardware.mdevs() == {}
