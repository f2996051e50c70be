"""Writes really fail here, through limits that need no root. tests/kernel fills a file system."""

import resource
import sqlite3
import subprocess
from contextlib import closing, contextmanager

import pytest
import sqlalchemy as sa

from accel import files
from accel.agent.reconcile import release
from accel.sim import bitstreams
from tests.support.api import eventually, function, vgpu
from tests.support.hardware import GPU, PAC
from tests.support.processes import BIN, Serve

SMALL = vgpu("simgpu-small")


@contextmanager
def no_room(pid=0, beyond=0):
    """Python ignores SIGXFSZ, so a write past the limit fails with EFBIG."""
    before = resource.prlimit(pid, resource.RLIMIT_FSIZE)
    resource.prlimit(pid, resource.RLIMIT_FSIZE, (beyond, before[1]))
    try:
        yield
    finally:
        resource.prlimit(pid, resource.RLIMIT_FSIZE, before)


@contextmanager
def full(directory, monkeypatch):
    """Only there, because the simulated cards and the database are files too."""
    replacing = files.atomic_write

    @contextmanager
    def limited(path):
        with no_room(beyond=100 if path.parent == directory else -1), replacing(path) as file:
            yield file

    with monkeypatch.context() as patch:
        patch.setattr(files, "atomic_write", limited)
        yield


def test_a_full_database_refuses_whole_requests_and_still_answers(rig, api):
    def cap(connection, *_rest):
        connection.execute(f"PRAGMA max_page_count = {pages}")

    binding, pages = rig.bind(SMALL), 1  # SQLite raises it to the present size.
    sa.event.listen(rig.ledger.database.engine, "checkout", cap)
    for number in range(200):
        before = rig.dump()
        body = [{"name": f"p{number}", "description": "x" * 255, "groups": [SMALL]}]
        if (reply := api.send("POST", "/v2/device_profiles", body)).status != 201:
            break

    assert (reply.status, rig.dump()) == (503, before)
    assert "its disk is full" in reply.fault
    assert api.binding(binding)["state"] == "Bound"
    pages = 10**6
    api.expect(201, "POST", "/v2/device_profiles", body)


def test_an_agent_that_cannot_keep_its_journal_touches_nothing_and_catches_up(
    rig, api, hardware, monkeypatch
):
    old, journal = rig.bind(SMALL), rig.directory / "agents/one/journal"
    before = {path: path.read_bytes() for path in journal.iterdir()}, hardware.mdevs()

    with full(journal, monkeypatch):
        new = api.try_bind(SMALL).json
        rig.release(old)
        rig.advance(30)
        assert ({p: p.read_bytes() for p in journal.iterdir()}, hardware.mdevs()) == before
        fault = api.try_bind(SMALL).fault
        assert f"cannot keep its journal: File too large ({journal})" in fault
    rig.advance(60)

    assert api.binding(new)["state"] == "Bound"
    assert list(hardware.mdevs()) == [new["vans"][0]["uuid"]]
    rig.bind(SMALL, on=GPU)


@pytest.mark.parametrize(("group", "on"), [(SMALL, GPU), (function("gzip"), PAC)])
def test_units_that_a_reboot_took_are_lost_while_the_journal_is_full(
    rig, hardware, monkeypatch, group, on
):
    """Known fault: after a reboot the journal's disk is full. The units are `Lost` until there is
    room.
    """
    binding = rig.bind(group, on=on)
    rig.stop_agent()
    with hardware.machine() as machine:
        machine.reboot()

    with full(rig.directory / "agents/one/journal", monkeypatch):
        rig.start_agent()
        van = rig.van(binding)
        assert van["state"] == "Lost"
        assert "the host rebooted, and the agent cannot keep its journal" in van["fault"]
        rig.advance(60, step=10)
        assert rig.van(binding)["state"] == "Lost"
    rig.advance(120, step=30)

    assert rig.van(binding)["state"] == "Ready"


def test_a_unit_that_vanishes_is_lost_although_a_release_waits_for_the_journal(
    rig, hardware, monkeypatch
):
    released, vanishing, staying = (rig.bind(SMALL) for _ in range(3))

    with full(rig.directory / "agents/one/journal", monkeypatch):
        rig.release(released)
        hardware.remove_mdev(vanishing["vans"][0]["uuid"])
        rig.advance(60, step=30)
        assert [rig.van(each)["state"] for each in (vanishing, staying)] == ["Lost", "Ready"]
    rig.advance(120, step=30)

    assert [rig.van(each)["state"] for each in (released, vanishing)] == ["Released", "Ready"]


def test_an_error_of_the_agents_own_is_not_blamed_on_the_journal(rig, api, monkeypatch):
    def broken(*_arguments):
        raise KeyError("a mistake")

    monkeypatch.setattr(release, "erase_moved_drives", broken)
    rig.advance(60, step=60)

    fault = api.try_bind(SMALL).fault
    assert "journal" not in fault
    assert "unexpected error (KeyError: 'a mistake')" in fault


def test_a_bitstream_that_does_not_fit_in_the_cache_fails_its_bind_alone(
    rig, hardware, monkeypatch
):
    cache = rig.directory / "agents/one/cache"

    with full(cache, monkeypatch):
        for _ in range(6):  # More than would put a failing card to rest.
            fault = rig.bind(function("gzip"), on=PAC, expect="BindFailed")["fault"]

    assert f"fetching bitstream simulated-gzip failed: File too large ({cache})" in fault
    assert (list(cache.iterdir()), hardware.loads()) == ([], 0)
    rig.bind(function("gzip"), on=PAC)


def limited(beyond, *arguments):
    with no_room(beyond=beyond):  # The child inherits it.
        child = subprocess.Popen([BIN / "accel", *arguments], stderr=subprocess.PIPE, text=True)
    try:
        _, said = child.communicate(timeout=170)
    finally:
        child.kill()
    assert child.returncode
    assert "Traceback" not in said
    return said


def test_a_bitstream_that_does_not_fit_in_the_directory_leaves_nothing(tmp_path):
    file, directory = tmp_path / "big.gbs", tmp_path / "bitstreams"
    file.write_bytes(bitstreams.build("big", body=bytes(100_000)))

    said = limited(50_000, "bitstream", "add", "--directory", directory, file)

    assert "File too large" in said
    assert list(directory.iterdir()) == []


def test_a_service_outlives_a_full_disk_under_its_token_database_and_log(tmp_path):
    said = limited(0, "serve", "--state-dir", tmp_path / "state", "--port", "0")
    assert "The state directory cannot be used" in said
    assert list((tmp_path / "state").iterdir()) == []

    log = tmp_path / "accel.log"
    serve = Serve(tmp_path, "--simulate", config=f"[DEFAULT]\nlog_file = {log}\n")
    try:
        api = serve.api
        profile = api.profile(SMALL)
        first = api.try_bind(device_profile_name=profile, wait=100).json
        with no_room(serve.child.pid):
            refused = api.try_bind(device_profile_name=profile)
            assert refused.status == 503
            assert "its disk is full" in refused.fault
            assert api.binding(first)["state"] == "Bound"
        logged = log.stat().st_size

        assert api.try_bind(device_profile_name=profile, wait=100).status == 201
        assert len(api.all("vans")) == 2
        eventually(lambda: api.all("hosts") and log.stat().st_size > logged)
    finally:
        serve.kill()
    with closing(sqlite3.connect(serve.state / "accel.db")) as database:
        assert database.execute("PRAGMA integrity_check").fetchall() == [("ok",)]
