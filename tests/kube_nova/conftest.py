"""The OpenStack lab inside the Kubernetes lab, whose network reaches no server of the machine's."""

import os
import subprocess
from contextlib import ExitStack
from pathlib import Path

import pytest
import sqlalchemy as sa

from tests.chaos import servers
from tests.kube.lab import LOGS
from tests.openstack.cloud import Cloud
from tests.support.processes import ROOT
from tests.support.servers import SERVERS


@pytest.fixture(scope="session")
def cloud(no_outside_service, tmp_path_factory):
    """It needs no `down`, as the Kubernetes lab ends every process, and keeps no file."""
    if "KUBE_LAB" not in os.environ:
        pytest.exit("This test writes to /dev and /var, so only `make test-kube-nova` runs it.", 1)
    directory = tmp_path_factory.mktemp("openstack")
    (directory / "venv").symlink_to(Path(os.environ["KUBE_LAB"]).parent / "openstack/venv")
    (directory / "log").symlink_to(LOGS)
    with ExitStack() as stack, pytest.MonkeyPatch.context() as patch:
        broker, amqp_url = servers.rabbitmq(stack, directory / "rabbitmq")
        grant = "GRANT ALL ON *.* TO accel@'127.0.0.1';\n"
        database, url = servers.mariadb(stack, directory / "mariadb", init=grant)
        broker.wait_until_ready()
        database.wait_until_ready()
        url = sa.make_url(url).set(database="").render_as_string(hide_password=False)
        patch.setitem(SERVERS, "mariadb", url)
        settings = {"LAB_DB_URL": url, "LAB_AMQP_URL": amqp_url, "LAB_COMPUTES": "1"}
        settings["PYTHONPYCACHEPREFIX"] = str(directory / "bytecode")  # The venv is read-only.
        up = [ROOT / "tools/openstack-lab/openstack-lab", "up", directory]
        subprocess.run(up, env={**os.environ, **settings}, check=True)
        yield Cloud(directory)
