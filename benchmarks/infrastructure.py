"""What both services share: MariaDB, RabbitMQ, Placement and an event sink, all on loopback."""

import os
import secrets
import subprocess
import sys
from pathlib import Path

import requests
import sqlalchemy as sa

from tests.chaos import servers
from tests.support.api import eventually
from tests.support.services import Service

HERE = Path(__file__).parent
ACCOUNTS = ("bench_accel", "bench_cyborg", "bench_placement")
"""Each may use the databases whose names start with its own. MariaDB counts by account."""


class Infrastructure:
    def __init__(self, stack, directory, peer_bin):
        """`peer_bin` has the commands of Cyborg and Placement."""
        self.directory, self.peer_bin = directory, peer_bin
        self._password = secrets.token_hex(8)
        grants = "".join(
            f"GRANT ALL ON `{name}%`.* TO {name}@'127.0.0.1' IDENTIFIED BY '{self._password}';\n"
            for name in ACCOUNTS
        )
        self.mariadb, self._url = servers.mariadb(
            stack,
            directory / "mariadb",
            "--userstat=1",
            "--innodb-flush-log-at-trx-commit=1",
            "--innodb-buffer-pool-size=2G",
            "--innodb-log-file-size=512M",
            "--max-connections=500",
            init=f"{grants}GRANT ALL ON *.* TO accel@'127.0.0.1';\n",
        )
        self.rabbitmq, self.transport_url = servers.rabbitmq(stack, directory / "rabbitmq")
        port = servers.lasting_port()
        self.nova_url = f"http://127.0.0.1:{port}/v2.1"
        self.launch(
            stack, "sink", "Listening", sys.executable, "-P", HERE / "nova_event_sink.py", port
        )
        self.mariadb.wait_until_ready()
        self._start_placement(stack)
        self.rabbitmq.wait_until_ready()

    def launch(self, stack, name, ready, *command, **variables):
        # Services run from bytecode, as they do once installed.
        env = {**os.environ, "PYTHONDONTWRITEBYTECODE": "", **variables}
        (log := self.directory / f"{name}.log").unlink(missing_ok=True)
        service = Service(ready, log, *command, env=env)
        stack.callback(service.kill)
        return service

    def serve_wsgi(self, stack, name, module, config, *options):
        """Return the server and its URL. Both applications read their options from sys.argv."""
        (self.directory / f"{name}_wsgi.py").write_text(
            f"import sys\nsys.argv[1:] = ['--config-file', {str(config)!r}]\n"
            f"from {module} import application\n"
        )
        address = f"127.0.0.1:{servers.lasting_port()}"
        command = [self.peer_bin / "gunicorn", "--no-control-socket", "-k", "gthread"]
        command += ["--timeout", 600, "--chdir", self.directory, "-b", address, *options]
        own_directory = {"OS_PLACEMENT_CONFIG_DIR": str(config.parent)}
        server = self.launch(stack, name, "Listening at", *command, f"{name}_wsgi", **own_directory)
        return server, f"http://{address}"

    def database(self, account, suffix=""):
        """The URL of an empty database."""
        name = f"{account}{suffix}"
        self.sql(f"DROP DATABASE IF EXISTS {name}")
        self.sql(f"CREATE DATABASE {name} CHARACTER SET utf8")
        url = sa.make_url(self._url).set(username=account, password=self._password, database=name)
        return url.render_as_string(hide_password=False)

    def sql(self, statement):
        with sa.create_engine(self._url, poolclass=sa.NullPool).begin() as connection:
            result = connection.execute(sa.text(statement))
            return result.all() if result.returns_rows else None

    def statements(self, account):
        """SELECT, INSERT, UPDATE and DELETE so far."""
        counts = self.sql(
            "SELECT select_commands + update_commands FROM information_schema.user_statistics "
            f"WHERE user = '{account}'"
        )
        return sum(int(count) for (count,) in counts)

    def placement_calls(self):
        return len((self.directory / "placement.access").read_bytes().splitlines())

    def events(self):
        return requests.get(self.nova_url, timeout=60).json()["events"]

    def add_compute_node(self, name):
        url, token = f"{self.placement_url}/resource_providers", {"X-Auth-Token": "admin"}
        reply = requests.post(url, json={"name": name}, headers=token, timeout=300)
        assert reply.status_code in (201, 409), reply.text

    def clients_config(self):
        endpoints = {"placement": self.placement_url, "nova": self.nova_url}
        return "[nova]\noldest_compute_release = 34\n" + "".join(
            f"[{name}]\nauth_type = admin_token\ntoken = admin\n"
            f"endpoint = {url}\nendpoint_override = {url}\n"
            for name, url in endpoints.items()
        )

    def _start_placement(self, stack):
        config = self.directory / "placement.conf"
        config.write_text(
            "[api]\nauth_strategy = noauth2\n"
            f"[placement_database]\nconnection = {self.database('bench_placement')}\n"
        )
        must_run(self.peer_bin / "placement-manage", "--config-file", config, "db", "sync")
        options = ["--threads", 4, "--access-logfile", self.directory / "placement.access"]
        server, self.placement_url = self.serve_wsgi(
            stack, "placement", "placement.wsgi.api", config, *options
        )
        server.wait_until_ready()
        eventually(lambda: requests.get(self.placement_url, timeout=300).ok)


def must_run(*command):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout
