"""A lookup in the bitstream directory reads the files that match, and still sees every change."""

import os
import time
from pathlib import Path

import pytest

from accel.bitstreams.directory import Directory
from accel.errors import Conflict, NotFound
from accel.model.profiles import ImageQuery
from accel.sim import bitstreams

FILES = 300


@pytest.fixture
def clock(monkeypatch):
    """The files are an hour old, and time passes only when the test says so."""
    now, later = [0], time.time_ns() + 3600 * 10**9
    monkeypatch.setattr(time, "time_ns", lambda: later)
    monkeypatch.setattr(time, "monotonic", lambda: now[0])
    return now


@pytest.fixture
def directory(tmp_path, clock):
    for number in range(FILES):
        write(tmp_path / f"f{number}.gbs", bitstreams.build(f"f{number}"))
    directory = Directory(tmp_path)
    find(directory, "f0")
    return directory


def write(path, data):
    """Write until the change shows, as the kernel's timestamps may be coarse."""
    watched = path if path.exists() else path.parent
    before = watched.stat().st_ctime_ns
    path.write_bytes(data)
    while watched.stat().st_ctime_ns == before:
        watched.touch()


def find(directory, name, key="function_name"):
    return [image.id for image in directory.find(ImageQuery(key, name))]


@pytest.mark.parametrize("key", ["function_name", "function_id", "bitstream_name"])
def test_sixteen_lookups_touch_fewer_files_than_the_directory_has(directory, monkeypatch, key):
    calls = []

    def counted(real):
        return lambda *given, **more: calls.append(given) or real(*given, **more)

    for owner, name in ((os, "stat"), (os, "scandir"), (os, "listdir"), (Path, "open")):
        monkeypatch.setattr(owner, name, counted(getattr(owner, name)))

    for name in (f"f{number}" for number in range(16)):
        value = bitstreams.function_id(name) if key == "function_id" else name
        assert find(directory, value, key) == [name]

    assert len(calls) <= 16 * 10 < FILES


def test_files_that_are_added_removed_or_written_over_are_seen_at_once(directory, tmp_path):
    write(tmp_path / "rival.gbs", bitstreams.build("f1", body=b"other"))
    with pytest.raises(Conflict):
        find(directory, "f1")
    (tmp_path / "f1.gbs").unlink()
    assert find(directory, "f1") == ["rival"]

    write(tmp_path / "f2.gbs", bitstreams.build("new"))
    with pytest.raises(NotFound):
        find(directory, "f2")
    write(tmp_path / "f3.gbs", bitstreams.build("newer"))
    assert find(directory, "newer") == ["f3"]


def test_a_file_that_was_being_copied_is_seen_once_it_is_whole(directory, tmp_path):
    write(tmp_path / "rival.gbs", b"")
    assert find(directory, "f1") == ["f1"]

    write(tmp_path / "rival.gbs", bitstreams.build("f1", body=b"other"))

    with pytest.raises(Conflict):
        find(directory, "f1")


def test_a_second_match_that_is_written_over_another_file_is_seen_within_a_minute(
    directory, tmp_path, clock
):
    write(tmp_path / "f2.gbs", bitstreams.build("f1", body=b"other"))
    clock[0] += 60

    with pytest.raises(Conflict):
        find(directory, "f1")
