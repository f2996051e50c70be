"""A service that freezes, and a broker that fails at an awkward moment."""

import queue
from contextlib import closing, suppress

import pytest
from oslo_config import cfg
from oslo_messaging.rpc.server import RPCServer

from accel.conf import loading
from accel.errors import Unavailable
from accel.model.messages import Resync
from accel.rpc import amqp
from tests.support.api import eventually, vgpu
from tests.support.rig import Rig
from tests.support.servers import TRANSPORT_URL, scratch_database

pytestmark = pytest.mark.short


def test_a_frozen_transaction_loses_its_locks_and_stores_nothing(server, tmp_path):
    """Known fault: a service freezes in a transaction. The database ends it after half of
    `database_timeout`, and others go on.
    """
    config = "[DEFAULT]\ndatabase_timeout = 10\n"
    with scratch_database(server) as url, closing(Rig(tmp_path, url, config)) as rig:
        rig.start_agent()

        def freeze(tx):
            tx.lock_hosts([1])
            tx.record_event("frozen")
            tx.flush()
            rig.bind(vgpu("simgpu-small"))

        with pytest.raises(Unavailable):
            rig.ledger.write(freeze)

        assert [van["state"] for van in rig.api.all("vans")] == ["Ready"]
        assert "frozen" not in {each["event"] for each in rig.api.all("history")}


def test_a_service_listens_although_its_first_connection_broke(monkeypatch):
    """Known fault: the broker dies while a service connects. The service tries again."""
    conf, received = loading.new(cfg.ConfigOpts()), queue.Queue()
    loading.parse(conf, [], search=False)
    conf.set_override("host", "late")
    real, failures = RPCServer._create_listener, [ConnectionResetError()]

    def connect(server):
        if failures:
            raise failures.pop()
        return real(server)

    monkeypatch.setattr(RPCServer, "_create_listener", connect)
    monkeypatch.setenv("OS_DEFAULT__TRANSPORT_URL", TRANSPORT_URL)

    def heard():
        transport.to_agent("late", Resync(7))
        with suppress(queue.Empty):
            return received.get(timeout=0.5)

    with (
        closing(amqp.AmqpTransport(conf)) as transport,
        transport.listening(amqp.AGENT, received.put),
    ):
        assert eventually(heard) == Resync(7)
    assert not failures


def test_a_commit_is_the_last_call_and_a_failure_leaves_no_transaction(
    server, tmp_path, monkeypatch
):
    with scratch_database(server) as url, closing(Rig(tmp_path, url)) as rig:
        rig.api.get("/healthcheck")
        dialect, rollbacks = rig.ledger.database.engine.dialect, []
        real = dialect.do_rollback
        monkeypatch.setattr(dialect, "do_rollback", lambda each: rollbacks.append(real(each)))

        def fail(tx):
            tx.record_event("failed")
            tx.flush()
            raise LookupError

        with pytest.raises(LookupError):
            rig.ledger.write(fail)
        rig.ledger.write(lambda tx: tx.record_event("kept"))

        assert len(rollbacks) == 1
        assert [each["event"] for each in rig.api.all("history")] == ["kept"]
