"""An option whose library is missing stops the service at start, and the message names both."""

import os
from contextlib import closing

import pytest

from tests.support.api import eventually
from tests.support.keystone import CONFIG
from tests.support.processes import Process, free_port
from tests.support.rig import Rig

CACHE = "[keystone_authtoken]\nmemcached_servers = 127.0.0.1:1\n"
NOTIFICATIONS = "[oslo_messaging_notifications]\n"
RABBIT = "[DEFAULT]\ntransport_url = rabbit://127.0.0.1:1/\n[oslo_messaging_rabbit]\n"
CASES = {
    "memcache": (CACHE, "memcached_servers", "python-memcached"),
    "memcache simple": (
        f"{CACHE}memcache_use_advanced_pool = false",
        "memcached_servers",
        "python-memcached",
    ),
    "bmemcached": (
        f"{CACHE}memcache_sasl_enabled = true",
        "memcached_servers",
        "python-binary-memcached",
    ),
    "none key": (
        f"{CACHE}memcache_security_strategy = ENCRYPT",
        "memcache_security_strategy",
        "secret_key must be defined",
    ),
    "systemd": ("[DEFAULT]\nuse_journal = true", "use_journal", "systemd-python"),
    "none logging": ("[DEFAULT]\nlog_config_append = /absent", "log_config_append", "/absent"),
    "pymysql": ("[database]\nconnection = mysql+pymysql://127.0.0.1:1/", "connection", "PyMySQL"),
    "psycopg2": (
        "[database]\nconnection = postgresql+psycopg2://127.0.0.1:1/",
        "connection",
        "package psycopg2",
    ),
    "confluent_kafka": (
        f"{NOTIFICATIONS}driver = messagingv2\ntransport_url = kafka://127.0.0.1:1/",
        "transport_url",
        "confluent-kafka",
    ),
    "none driver": (f"{NOTIFICATIONS}driver = messagingv3", "driver", "messagingv3 is not"),
    "zstandard": (f"{RABBIT}kombu_compression = zstd", "kombu_compression", "zstandard"),
    "requests_kerberos": (
        "[keystone_authtoken]\nauth_type = v3kerberos",
        "auth_type",
        "kerberos",
    ),
}
"""The first word of each key is the module that is missing."""


@pytest.fixture(scope="module")
def database(tmp_path_factory):
    with closing(Rig(tmp_path_factory.mktemp("ledger"))) as rig:
        return rig.ledger.database.engine.url


@pytest.mark.parametrize("case", CASES)
def test_the_service_stops_and_says_what_to_install(case, database, tmp_path):
    module, (options, option, says) = case.split()[0], CASES[case]
    (tmp_path / f"{module}.py").write_text(f"raise ImportError({module!r}, name={module!r})")
    base, own = tmp_path / "base.conf", tmp_path / "own.conf"
    text = CONFIG.format(directory=tmp_path, port=free_port(), url="http://127.0.0.1:1")
    base.write_text(text.replace(f"sqlite:///{tmp_path}/accel.db", str(database)))
    own.write_text(options)
    path = os.pathsep.join(filter(None, [str(tmp_path), os.environ.get("PYTHONPATH")]))
    files = f"--config-file={base}", f"--config-file={own}"
    api = Process(tmp_path / "log", "accel-api", *files, env={**os.environ, "PYTHONPATH": path})
    try:
        eventually(lambda: api.child.poll() is not None or "Listening" in api.log.read_text())
    finally:
        api.kill()

    log = api.log.read_text()
    assert (api.child.returncode, "Traceback" in log) == (1, False), log
    assert f"] {option} ({own}:" in log.splitlines()[-1]
    assert says in log.splitlines()[-1]
