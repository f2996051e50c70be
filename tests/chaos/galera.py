"""A MariaDB Galera cluster of two writers that belongs to one test run."""

import os
import shutil
import tempfile
from contextlib import contextmanager, suppress
from pathlib import Path

import sqlalchemy as sa

from tests.chaos import servers
from tests.support.api import eventually


def start(stack, directory):
    """Return two running nodes by name, and the URL of an empty database on each.

    The first has two votes of three, as if an arbitrator stood beside it. So it keeps the quorum
    when the second is lost, and the second does not when the first is.
    """
    first, second = _home(stack), _home(stack)
    password = servers.install_mariadb(first, "GRANT RELOAD ON *.* TO accel@'127.0.0.1';")
    seed = servers.lasting_port()
    options = f"--init-file={first}/init.sql", *_options(seed, votes=2, peer="")
    node, url = servers.start_mariadb(stack, first, directory / "first.log", password, *options)
    node.wait_until_ready()

    options = _options(servers.lasting_port(), votes=1, peer=f"127.0.0.1:{seed}")
    joiner, its_url = servers.start_mariadb(
        stack, second, directory / "second.log", password, *options
    )
    joiner.wait_until_ready()
    wait_until_synced(its_url)
    return {"database-1": node, "database-2": joiner}, [url, its_url]


def wait_until_synced(url):
    def is_synced():
        with suppress(sa.exc.OperationalError):  # It refuses statements while it catches up.
            return status(url, "wsrep_local_state_comment") == "Synced"

    eventually(is_synced, 120)


def status(url, name):
    """Return the value of one of a node's status variables."""
    with sa.create_engine(url, poolclass=sa.NullPool).connect() as connection:
        return connection.exec_driver_sql("SHOW STATUS LIKE %s", (name,)).one()[1]


@contextmanager
def lagging(url):
    """During the block, the node does not apply what the other commits."""
    with sa.create_engine(url, poolclass=sa.NullPool).connect() as connection:
        connection.exec_driver_sql("FLUSH TABLES WITH READ LOCK")
        yield
        connection.exec_driver_sql("UNLOCK TABLES")
    wait_until_synced(url)


def _home(stack):
    # A root's rsync, which copies the data, writes as nobody. No other user can enter pytest's.
    home = Path(stack.enter_context(tempfile.TemporaryDirectory()))
    (home / "data").mkdir()
    for each in (home, home / "data") if os.geteuid() == 0 else ():
        shutil.chown(each, "mysql")
    return home


def _options(port, votes, peer):
    provider = {
        "gcache.size": "16M",
        "gmcast.listen_addr": f"tcp://127.0.0.1:{port}",
        "ist.recv_addr": f"127.0.0.1:{servers.lasting_port()}",
        "pc.weight": votes,
    }
    return [
        "--wsrep-on",
        "--wsrep-provider=/usr/lib/galera/libgalera_smm.so",
        f"--wsrep-provider-options={';'.join(f'{k}={v}' for k, v in provider.items())}",
        f"--wsrep-cluster-address=gcomm://{peer}",
        f"--wsrep-node-address=127.0.0.1:{port}",
        f"--wsrep-sst-receive-address=127.0.0.1:{servers.lasting_port()}",
        "--binlog-format=ROW",
        "--innodb-autoinc-lock-mode=2",
    ]
