"""A MariaDB and a RabbitMQ that belong to one test run, and share nothing with the machine's."""

import os
import random
import secrets
import socket
import subprocess

from tests.support.api import eventually
from tests.support.processes import Process
from tests.support.services import Service

RABBITMQ = """\
listeners.tcp.1 = 127.0.0.1:{port}
default_user = accel
default_pass = {password}
log.console = true
log.file = false
"""
_ports = iter(random.SystemRandom().sample(range(20_000, 25_000), 1000))


def lasting_port():
    """Below the ports of outgoing connections, which could take it while its server is down."""
    while True:
        with socket.socket() as probe:
            try:
                probe.bind(("127.0.0.1", port := next(_ports)))
            except OSError:
                continue
            return port


def mariadb(stack, directory, *options, init=""):
    """The server, which is still starting, and the URL of an empty database on it."""
    directory.mkdir()
    password = install_mariadb(directory, init)
    log, init_file = directory / "server.log", f"--init-file={directory}/init.sql"
    return start_mariadb(stack, directory, log, password, init_file, *options)


def install_mariadb(directory, init=""):
    """Make the data, and an init.sql that adds accel's account. Return its password."""
    install = ["mariadb-install-db", *_mariadb_options(directory), "--skip-test-db"]
    done = subprocess.run(install, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    password = secrets.token_hex(8)
    (directory / "init.sql").write_text(
        "CREATE DATABASE IF NOT EXISTS accel;\n"
        f"GRANT ALL ON accel.* TO accel@'127.0.0.1' IDENTIFIED BY '{password}';\n{init}"
    )
    return password


def start_mariadb(stack, directory, log, password, *options):
    port = lasting_port()
    server = Service(
        "mariadbd: ready for connections",
        log,
        "/usr/sbin/mariadbd",
        *_mariadb_options(directory),
        "--bind-address=127.0.0.1",
        f"--port={port}",
        "--socket=socket",
        *options,
    )
    stack.callback(server.kill)
    return server, f"mysql+pymysql://accel:{password}@127.0.0.1:{port}/accel"


def _mariadb_options(directory):
    return [
        "--no-defaults",
        f"--user={directory.owner()}",
        f"--datadir={directory}/data",
        f"--tmpdir={directory}",
        "--innodb-log-file-size=16M",
        "--skip-name-resolve",
    ]


def rabbitmq(stack, directory, config="", prefix=None):
    """The server, which is still starting, and its transport URL.

    It is Debian's, unless `prefix` names a conda environment that has one.
    """
    directory.mkdir()
    port, epmd_port, password = lasting_port(), lasting_port(), secrets.token_hex(8)
    (directory / "rabbitmq.conf").write_text(RABBITMQ.format(port=port, password=password) + config)
    (directory / "plugins").write_text("[].\n")
    env = {
        "PATH": f"{prefix}/bin:{os.environ['PATH']}" if prefix else os.environ["PATH"],
        "LANG": "C.UTF-8",
        "HOME": str(directory),
        "ERL_EPMD_ADDRESS": "127.0.0.1",
        "ERL_EPMD_PORT": str(epmd_port),
        "ERL_CRASH_DUMP": f"{directory}/crash.dump",
        "RABBITMQ_NODENAME": f"chaos{port}@localhost",
        "RABBITMQ_DIST_PORT": str(lasting_port()),
        "RABBITMQ_CONF_ENV_FILE": f"{directory}/absent.conf",
        "RABBITMQ_CONFIG_FILE": f"{directory}/rabbitmq.conf",
        "RABBITMQ_ADVANCED_CONFIG_FILE": f"{directory}/absent.config",
        "RABBITMQ_ENABLED_PLUGINS_FILE": f"{directory}/plugins",
        "RABBITMQ_MNESIA_BASE": f"{directory}/data",
        "RABBITMQ_LOG_BASE": f"{directory}/log",
        "RABBITMQ_SERVER_ADDITIONAL_ERL_ARGS": "-kernel inet_dist_use_interface {127,0,0,1} "
        "+S 1 +SDcpu 1 +SDio 1 +sbwt none +sbwtdcpu none +sbwtdio none",
    }
    # Erlang would otherwise start a name server that outlives the test.
    epmd = Process(directory / "epmd.log", "/usr/bin/epmd", env=env)
    stack.callback(epmd.kill)
    eventually(lambda: _listens(epmd_port))
    # Not the wrapper in /usr/sbin, which changes to the account of the machine's own broker.
    program = f"{prefix}/lib/rabbitmq/sbin" if prefix else "/usr/lib/rabbitmq/bin"
    program += "/rabbitmq-server"
    server = Service("Server startup complete", directory / "server.log", program, env=env)
    stack.callback(server.kill)
    return server, f"rabbit://accel:{password}@127.0.0.1:{port}/"


def rabbitmqctl(server, *arguments):
    command = [server.command[0].with_name("rabbitmqctl"), "--silent", *arguments]
    done = subprocess.run(command, capture_output=True, text=True, env=server._env)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def _listens(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0
