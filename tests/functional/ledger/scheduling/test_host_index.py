"""Packing, and the index of whole hosts: against brute force, and that it follows every change."""

import random
from concurrent.futures import ThreadPoolExecutor

import pytest

from accel.db import tables
from accel.ledger import host_index
from accel.ledger.admin import index_rebuild
from accel.ledger.scheduling import host_filter, host_search
from accel.model.profiles import parse_groups
from accel.model.scheduling.planner import BindRequest
from tests.functional.ledger.scheduling.test_host_search import counting
from tests.support import fleet, gpu_fleet
from tests.support.gpu_fleet import gpus, nics, report, server

SERVERS = [
    server(["h100"] * 4, "partitioned"),
    server(["h100"] * 4, "switched", with_nics=False),
    server(["a100"] * 4, "pairs", per_switch=2),
    server(["l40s"] * 4, per_switch=0),
    server(["h100", "a100", "t4", "l40s"], "pairs", per_switch=4),
    server(["a30", "a100"]),
]


def stored_rows(rig):
    rows = rig.dump()[tables.host_rows]
    return sorted(str([value for name, value in row.items() if name != "id"]) for row in rows)


def assert_as_if_rebuilt(rig):
    kept = stored_rows(rig)
    rig.ledger.write(lambda tx: tx.execute(tables.host_rows.delete()))
    index_rebuild.rebuild_indexes(rig.ledger)
    assert stored_rows(rig) == kept


def random_groups(chance):
    keys = {
        "model": chance.choice([None, None, "H100", "A100,H100", "T4,L40S,A30"]),
        "min_memory": chance.choice([None, None, "10G", "20G", "40G"]),
        "affinity": chance.choice([None, None, "nvlink", "switch", "numa"]),
    }
    keys = {key: value for key, value in keys.items() if value}
    groups = [gpus(chance.randint(1, 4), chance.choice(["PGPU", "PGPU", "GPU"]), **keys)]
    if chance.random() < 0.3:
        shared = keys.get("affinity") in ("switch", "numa")
        groups.append(
            nics(chance.randint(1, 2), **{"affinity": keys["affinity"]} if shared else {})
        )
    return groups


def listed_and_fitting(tx, groups, **options):
    """Return the hosts that the index lists, and those on which the planner finds a place."""
    units = [
        [each.request(name, {}, "owner") for name in each.classes()]
        for each in parse_groups(groups)
    ]
    request = BindRequest("test", units, project="", **options)
    queries = host_filter.build_queries(tx, units, "")
    listed = host_filter.hosts_with_room(tx, request, queries, host_search.LONG_LIST).costs
    short = host_filter.hosts_with_room(tx, request, queries, host_search.SHORT_LIST).costs
    assert bool(short) == bool(listed)
    every = range(1, len(SERVERS) + 1)
    return set(listed), {n for n in every if host_search.HostSearch(tx, request).run(n)}


@pytest.mark.short
def test_the_index_lists_every_host_that_fits_and_for_whole_cards_few_others(open_rig):
    chance, held, fitted, in_vain = random.Random(1), [], 0, 0
    with open_rig(hosts=()) as rig:
        for number, devices in enumerate(SERVERS):
            report(rig, f"host{number}", devices)
        for _ in range(30):
            groups = random_groups(chance)
            options = chance.choice(
                [{}, {}, {}, {"spread": True}, {"same_numa_node": True}, {"numa_node": 1}]
            )
            listed, fitting = rig.ledger.read(listed_and_fitting, groups, **options)
            assert listed >= fitting, (groups, options)
            if "resources:PGPU" in groups[0] and not options:
                fitted, in_vain = fitted + len(fitting), in_vain + len(listed - fitting)
            if fitting:
                held.append(fleet.try_bind(rig, rig.api.profile(*groups)))
                assert held[-1].status == 202, groups
            if len(held) > 7:
                fleet.undo(rig, held.pop(chance.randrange(len(held))))
        assert_as_if_rebuilt(rig)
    assert in_vain < fitted / 5


@pytest.mark.short
def test_cards_are_opened_on_the_host_with_the_fewest_idle_ones_that_has_enough(open_rig):
    chance, held, refused = random.Random(2), [], 0
    idle = {f"host{n}": chance.choice([2, 4, 8]) for n in range(9)}
    with open_rig(hosts=()) as rig:
        for number, (host, count) in enumerate(idle.items()):
            # All are equally close, and only some have NICs, which must not count.
            report(rig, host, server(["t4"] * count, "switched", 0, with_nics=number % 2))
        profiles = {count: rig.api.profile(gpus(count)) for count in (1, 2, 4, 8)}
        for _ in range(40):
            count = chance.choice([1, 1, 2, 4, 8])
            enough = [each for each in idle.values() if each >= count]
            reply = fleet.try_bind(rig, profiles[count])
            assert reply.status == (202 if enough else 409)
            refused += not enough
            if enough:
                assert idle[reply.json["hostname"]] == min(enough)
                idle[reply.json["hostname"]] -= count
                held.append(reply)
            if len(held) > 10:
                reply = held.pop(chance.randrange(len(held)))
                idle[reply.json["hostname"]] += len(reply.json["vans"])
                fleet.undo(rig, reply)
    assert refused


def test_a_slice_takes_a_card_in_use_and_else_the_host_with_the_fewest_idle_cards(open_rig):
    with open_rig(hosts=()) as rig:
        for host, count in (("eight", 8), ("two", 2), ("four", 4)):
            report(rig, host, server(["a100"] * count))
        half = rig.api.profile(gpus(1, "GPU", min_memory="20G"))

        vans = [fleet.try_bind(rig, half).json["vans"][0] for _ in range(5)]

    assert [van["hostname"] for van in vans] == ["two"] * 4 + ["four"]
    assert len({van["deployable_name"] for van in vans}) == 3


def test_the_first_model_and_then_the_smallest_size_outrank_packing(open_rig):
    with open_rig(hosts=()) as rig:
        report(rig, "a100", server(["a100"] * 2))
        fleet.copy(rig, 40)
        report(rig, "h100", server(["h100"] * 8))
        report(rig, "t4", server(["t4"] * 8))

        def chosen(*groups):
            reply = fleet.try_bind(rig, rig.api.profile(*groups))
            fleet.undo(rig, reply)
            return reply.json["hostname"], reply.json["vans"][-1]["offer"]

        assert chosen(gpus(model="H100,A100")) == ("h100", "whole")
        assert chosen(nics(2), gpus(2, model="H100,A100")) == ("h100", "whole")
        assert chosen(gpus(2, model="B200,A100,H100")) == ("a100", "whole")
        assert chosen(gpus(1, "GPU", min_memory="12G")) == ("t4", "whole")
        assert chosen(gpus(1, "GPU", min_memory="12G", model="H100,T4")) == ("h100", "mig-1g.20gb")


def test_spreading_opens_cards_on_the_host_with_the_most_idle_ones(open_rig):
    with open_rig("[api]\nfill = spread\n", hosts=()) as rig:
        report(rig, "busy", server(["t4"] * 8, "switched"))
        assert rig.api.try_bind(gpus(4)).status == 202
        fleet.copy(rig, 40)
        report(rig, "idle", server(["t4"] * 8, "switched"))

        assert rig.api.try_bind(gpus(2)).json["hostname"] == "idle"


@pytest.mark.short
def test_the_rows_follow_devices_hosts_and_reports(open_rig):
    with open_rig(hosts=()) as rig:
        api, seen = rig.api, []

        def check(idle_gpus):
            assert rig.ledger.read(host_index.idle_cards, [1])[1]["GPU"] == idle_gpus
            assert stored_rows(rig) not in seen[-1:]
            seen.append(stored_rows(rig))
            assert_as_if_rebuilt(rig)

        devices = server(["h100"] * 4, "pairs")
        report(rig, "one", devices)
        check(4)
        report(rig, "one", devices := server(["h100"] * 4, "switched"))
        check(4)
        first, *_, last = (each["uuid"] for each in api.all("devices"))
        api.expect(204, "POST", f"/v2/devices/{first}/disable")
        check(3)
        api.expect(204, "POST", "/v2/hosts/one/drain", {})
        check(0)
        api.expect(204, "POST", "/v2/hosts/one/resume")
        check(3)
        report(rig, "one", devices[:-2])
        check(2)
        api.expect(204, "DELETE", f"/v2/devices/{last}")
        assert_as_if_rebuilt(rig)
        rig.seconds += 100
        rig.run("hosts")
        check(0)
        api.expect(204, "DELETE", "/v2/hosts/one")
        assert stored_rows(rig) == []


@pytest.mark.short
def test_binds_and_releases_that_race_leave_the_rows_right(open_rig):
    with open_rig(hosts=()) as rig:
        for host in "ab":
            report(rig, host, server(["a30"] * 4, "pairs"))
        kinds = gpus(2), gpus(1, "GPU"), nics(), gpus()
        profiles = [rig.api.profile(each) for each in kinds]

        def work(profile):
            for _ in range(4):
                rig.api.release(fleet.try_bind(rig, profile).json)
            return fleet.try_bind(rig, profile).status

        with ThreadPoolExecutor(4) as pool:
            assert list(pool.map(work, profiles)) == [202] * 4
        assert_as_if_rebuilt(rig)


@pytest.mark.short
def test_writing_a_hosts_rows_does_not_wait_for_another_hosts_transaction(open_rig):
    def write_rows(tx, host, meanwhile):
        tx.lock_hosts([host])
        host_index.mark_stale(tx, [host])
        tx.flush()
        meanwhile()

    with open_rig(hosts=()) as rig, ThreadPoolExecutor(1) as pool:
        if rig.ledger.database.engine.dialect.name == "sqlite":
            pytest.skip("SQLite has one writer at a time.")
        for host in "ab":
            report(rig, host, server(["t4"] * 2))
        before = stored_rows(rig)

        def write_the_other():
            pool.submit(rig.ledger.write, write_rows, 2, lambda: None).result(timeout=30)

        rig.ledger.write(write_rows, 1, write_the_other)
        assert stored_rows(rig) == before


def test_a_hosts_rows_cost_three_statements_however_many_cards_change(open_rig):
    with open_rig(hosts=()) as rig:
        report(rig, "one", server(["h100"] * 8, "partitioned"))
        for count in (1, 4):
            profile = rig.api.profile(gpus(count), nics(count))
            with rig.statements() as seen:
                assert fleet.try_bind(rig, profile).status == 202
            writes = [each for each in seen if "accel_host_rows" in each.partition("\n")[0]]
            verbs = [each.split()[0] for each in writes if not each.startswith("SELECT")]
            assert verbs == ["DELETE", "INSERT"]
            assert sum(each.startswith("SELECT") and "card_room" in each for each in seen) == 1


@pytest.mark.short
def test_hosts_whose_free_cards_are_too_few_or_apart_are_not_read(open_rig):
    cases = "8 cards", "4 cards, by model", "a card, a NIC, switch", "refused: no island"

    def reads(rig, size):
        gpu_fleet.grow(rig, size)
        found = {}
        for case in cases:
            groups, status = gpu_fleet.PROFILES[case]
            profile = rig.api.profile(*groups)
            with counting(rig) as counts:
                reply = fleet.try_bind(rig, profile)
            assert reply.status == status, case
            found[case] = dict(counts)
            fleet.undo(rig, reply)
        return found

    with open_rig(hosts=()) as rig:
        gpu_fleet.add_templates(rig, "scattered")
        templates = rig.dump()
        few = reads(rig, 141)
        rig.restore(templates)
        many = reads(rig, 281)

    for case, counts in many.items():
        assert counts["statements"] == few[case]["statements"], case
        assert counts["work"] <= 1.2 * few[case]["work"], case
