"""The choice of a host: what it reads, and that the short list loses nothing."""

from contextlib import contextmanager

import pytest
import sqlalchemy as sa

from accel.db import tables
from accel.ledger.allocation import bind_profile
from accel.sim import bitstreams
from tests.support import fleet
from tests.support.api import function, new_uuid, vgpu

SMALL, LARGE = vgpu("simgpu-small"), vgpu("simgpu-large")
CONFIG = "[agent]\nenabled_drivers = mdev_driver, intel_fpga_driver\n"


@contextmanager
def counting(rig):
    """Statements, and the database's own count of its work. PostgreSQL has no such count."""
    engine, counts = rig.ledger.database.engine, {"work": 0}

    def step():
        counts["work"] += 1

    def handler_reads():
        with engine.connect() as connection:
            rows = connection.exec_driver_sql("SHOW SESSION STATUS LIKE 'Handler_read%%'")
            return sum(int(value) for _, value in rows)

    def watch(connection, *_rest):
        connection.connection.driver_connection.set_progress_handler(step, 10)

    if engine.dialect.name == "sqlite":
        sa.event.listen(engine, "before_cursor_execute", watch)
    start = handler_reads() if engine.dialect.name == "mysql" else 0
    with rig.statements() as seen:
        yield counts
    if engine.dialect.name == "sqlite":
        sa.event.remove(engine, "before_cursor_execute", watch)
    work = handler_reads() - start if engine.dialect.name == "mysql" else counts["work"]
    counts.update(statements=len(seen), work=work)


@pytest.mark.short
def test_a_bind_reads_no_more_in_a_fleet_ten_times_the_size(open_rig):
    def reads(size):
        with open_rig(CONFIG, hosts=()) as rig:
            fleet.build(rig, size)
            found = {}
            for case, (groups, status) in fleet.PROFILES.items():
                profile = rig.api.profile(*groups)
                with counting(rig) as counts:
                    reply = fleet.try_bind(rig, profile)
                assert reply.status == status, case
                if "rare" in case:
                    assert reply.json["hostname"] == fleet.LAST, case
                found[case] = dict(counts)
                fleet.undo(rig, reply)
            return found

    few, many = reads(121), reads(1201)

    for case, counts in many.items():
        assert counts["statements"] == few[case]["statements"], case
        assert counts["work"] <= 1.2 * few[case]["work"], case


def test_the_one_host_that_suits_is_found_behind_many_that_nearly_do(open_rig):
    with open_rig(CONFIG, hosts=()) as rig:
        rig.start_agent("single", fleet.machine("simgpu", 4))
        fleet.copy(rig, 300)
        rig.start_agent("last", fleet.machine("simgpu", "simgpu", 4))
        rig.release(rig.bind(function("crypto"), hostname="last"))
        crypto = bitstreams.function_id("crypto").upper().replace("-", "")
        loaded = f"trait:CUSTOM_FPGA_FUNCTION_ID_INTEL_{crypto}"
        by_trait = {"resources:FPGA": "1", loaded: "required"}

        for groups, fields in [
            ([SMALL, LARGE], {}),
            ([vgpu("simgpu-small", 3)] * 2, {}),
            ([SMALL, function("crypto")], {}),
            ([by_trait], {}),
            ([SMALL], {"numa_node": 1}),
            ([SMALL, function("gzip")], {"numa_policy": "required"}),
        ]:
            binding = rig.bind(*groups, **fields)
            assert binding["hostname"] == "last", groups
            rig.release(binding)


def test_a_clean_card_on_another_host_is_preferred_to_one_being_cleaned(rig, api):
    rig.start_agent("two")
    api.release(rig.bind(vgpu("simgpu-large", 2)))
    assert api.try_bind(SMALL).json["hostname"] == "two"


def test_spreading_uses_idle_cards_and_hosts_first_but_does_not_program_for_it(open_rig):
    with open_rig(f"{CONFIG}[api]\nfill = Spread\n", hosts=()) as rig:
        for host in "ab":
            rig.start_agent(host, fleet.machine("simgpu", "simgpu", 4))

        vans = [rig.bind(SMALL)["vans"][0] for _ in range(6)]

        assert [van["hostname"] for van in vans] == list("ababab")
        assert len({van["deployable_name"] for van in vans[:4]}) == 4
        assert len({rig.bind(function("gzip"))["hostname"] for _ in range(2)}) == 1


def test_an_instances_next_binding_stays_on_its_numa_node(open_rig):
    with open_rig(CONFIG, hosts=()) as rig:
        rig.start_agent("one", fleet.machine("simgpu", "simgpu", "other", "rare"))
        instance = new_uuid()
        rig.bind(vgpu("rare"), instance_uuid=instance)
        assert rig.bind(SMALL, instance_uuid=instance)["vans"][0]["numa_node"] == 1


def test_a_host_takes_binds_as_soon_as_it_is_heard_from_again(rig, api):
    rig.seconds += 100
    rig.run("hosts")
    assert "is silent" in api.try_bind(SMALL).fault

    rig.agents["one"].tick()
    rig.settle()
    rig.bind(SMALL)


@pytest.mark.short
def test_a_bind_passes_over_a_host_that_another_has_locked(open_rig):
    with open_rig(CONFIG) as rig:
        fleet.copy(rig, bind_profile.MANY_HOSTS)
        profile, database = rig.api.profile(SMALL), rig.ledger.database
        with database.engine.begin() as other:
            first = sa.select(tables.hosts).where(tables.hosts.c.name == "one")
            other.execute(first.with_for_update())
            chosen = fleet.try_bind(rig, profile).json["hostname"]
        # SQLite has no such locks.
        assert chosen == ("one" if database.engine.dialect.name == "sqlite" else "10000001-one")
