"""A host is forgotten, or comes back, inside another transaction. SQLite allows no such thing."""

from contextlib import closing

import pytest
import sqlalchemy as sa

from accel.db import tables
from accel.ledger import deployable_store
from accel.ledger.admin import removal
from accel.ledger.allocation import claims
from accel.ledger.inventory.hosts import lock_host
from accel.model.messages import Report
from tests.functional.ledger.admin.test_removal import SMALL, silence
from tests.support.api import ARQS, bind_patch, new_uuid
from tests.support.hardware import GPU
from tests.support.interleaving import before_statement
from tests.support.rig import Rig
from tests.support.servers import scratch_database


@pytest.fixture
def rig(server, tmp_path):
    with scratch_database(server) as url, closing(Rig(tmp_path, url)) as rig:
        rig.start_agent()
        silence(rig)
        yield rig


def forget(rig):
    rig.ledger.write(removal.forget_host, "one")


def locked(rig):
    """Whether every host is, as another connection finds them."""
    free = sa.select(tables.hosts.c.id).with_for_update(skip_locked=True)
    with rig.ledger.database.reading() as connection:
        return not connection.execute(free).all()


def test_a_claim_locks_the_host_that_came_back_after_it_found_none(rig, monkeypatch):
    (arq,), gpu = rig.api.arqs(SMALL), rig.api.deployable(GPU)
    forget(rig)
    seen, claim = [], claims.write

    def watched(*arguments, **options):
        seen.append(locked(rig))
        return claim(*arguments, **options)

    monkeypatch.setattr(claims, "write", watched)
    with before_statement(rig, 1, rig.start_agent, locks=()):
        rig.api.expect(202, "PATCH", ARQS, {arq: bind_patch(gpu, new_uuid())})

    assert seen == [True]


def test_deployables_are_locked_though_their_host_came_back_meanwhile(rig):
    forget(rig)
    with before_statement(rig, 1, rig.start_agent, locks=()):
        assert rig.ledger.write(lambda tx: deployable_store.lock(tx, sa.true()) and locked(rig))


def test_the_host_that_is_locked_is_the_one_that_is_given(rig):
    with before_statement(rig, 1, lambda: (forget(rig), rig.start_agent())):
        assert rig.ledger.write(lambda tx: lock_host(tx, "one") and locked(rig))


def test_a_first_report_is_recorded_though_its_imported_host_is_forgotten_meanwhile(rig):
    report = next(each for each in rig.sent if isinstance(each, Report))
    with rig.ledger.database.engine.begin() as connection:
        connection.execute(tables.hosts.update().values(name="one.example.org", serial=0))

    with before_statement(rig, 2, lambda: forget(rig), locks=()):
        rig.conductor.receive(report)

    assert [each["name"] for each in rig.api.all("hosts")] == ["one"]
