"""One guest for all these tests, with accel installed as docs/install.md says.

pip, the database and the broker run on the host, since the guest would take many minutes for each.
"""

import shlex
from contextlib import ExitStack
from urllib.parse import urlsplit

import pytest

from tests.chaos import servers
from tests.support.manual import Shell, commands
from tests.support.processes import ROOT
from tests.systemd.guest import Guest

# How long an emulated start takes is no part of the test.
LAB_SETTINGS = """
mkdir -p /etc/systemd/system/service.d /etc/modules-load.d
printf '[Service]\\nTimeoutStartSec=infinity\\n' >/etc/systemd/system/service.d/lab.conf
echo mtty >/etc/modules-load.d/lab.conf
modprobe mtty
"""


class Servers:
    """`clients` is shell code that points `mariadb` and `rabbitmqctl` at these servers."""

    def __init__(self, stack, directory):
        broker, broker_url = servers.rabbitmq(stack, directory / "broker")
        empty = "DROP DATABASE accel;\nDROP USER accel@'127.0.0.1';\n"
        database, database_url = servers.mariadb(stack, directory / "database", init=empty)
        broker.wait_until_ready()
        database.wait_until_ready()
        servers.rabbitmqctl(broker, "delete_user", "accel")
        self.ports = {3306: urlsplit(database_url).port, 5672: urlsplit(broker_url).port}
        variables = shlex.join(f"{key}={value}" for key, value in broker._env.items())
        self.clients = f"""
            mariadb() {{ command mariadb --no-defaults -S {directory}/database/data/socket "$@"; }}
            rabbitmqctl() {{ env -i {variables} {broker.command[0].parent}/rabbitmqctl "$@"; }}
        """


@pytest.fixture(scope="module")
def backends(tmp_path_factory):
    with ExitStack() as stack:
        yield Servers(stack, tmp_path_factory.mktemp("servers"))


def install_package(files):
    """Copy the checkout to /root/accel under `files`, and install it in /opt/accel there."""
    checkout = files / "root/accel"
    checkout.mkdir(parents=True)
    (files / "root").chmod(0o700)
    shell = Shell(files.parent, PIP_CONSTRAINT=str(ROOT / "constraints.txt"), PYTHONPATH="")
    shell.env.pop("PYTHONPYCACHEPREFIX", None)
    shell.env["HOME"] = str(ROOT.home())  # For pip's cache and settings.
    script = commands("docs/install.md", "Install the package")
    shell.run(f"""
        git -C {ROOT} ls-files -co --exclude-standard :^tests |
            tar -C {ROOT} --ignore-failed-read -cT - | tar -C {checkout} -x
        cd {checkout}
        PATH=/usr/bin  # Debian's Python, since the one that runs the tests may be in a home.
        {script.replace("/opt/accel", f"{files}/opt/accel")}
        sed -i 's|{files}||' {files}/opt/accel/bin/accel*
    """)


@pytest.fixture(scope="package")
def guest(tmp_path_factory):
    files = tmp_path_factory.mktemp("guest") / "files"
    install_package(files)
    with ExitStack() as stack:
        guest = Guest(stack, files)
        guest.run(LAB_SETTINGS + commands("docs/install.md", "Install the units"))
        guest.connect()
        yield guest
