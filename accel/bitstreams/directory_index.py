"""What a bitstream directory holds, kept in memory so that a lookup need not scan it."""

import os
import threading
import time
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path

from accel.bitstreams import formats
from accel.bitstreams.source import normalize_id
from accel.errors import Invalid, Unavailable
from accel.model.hardware import Image

MAX_AGE = 60
"""Seconds. Writing over a file in place leaves the directory's own timestamps as they were."""
TICK_NS = 20_000_000
"""Two changes within this time may leave the same timestamp."""

FileVersion = tuple[int, int, int]


def file_version(stat: os.stat_result) -> FileVersion:
    """Return a value that changes whenever the file is replaced or written to."""
    return stat.st_ino, stat.st_size, stat.st_ctime_ns


def read_header(path: Path) -> Image:
    """Return the image that a file's header describes. Raise Invalid if it is unusable."""
    try:
        with path.open("rb") as file:
            return formats.read_header(file, path.stem, os.fstat(file.fileno()).st_size)
    except OSError as error:
        raise unreadable_error(path, error) from error


def unreadable_error(path: Path, error: OSError) -> Invalid:
    return Invalid(f"Bitstream {path.stem!r} cannot be read: {error.strerror}.")


class Index:
    """Finds a directory's files by name, or by the function id or name in their headers."""

    def __init__(self, directory: Path) -> None:
        self._directory = directory
        self._lock = threading.Lock()
        self._listed: FileVersion | None = None
        self._expires = 0.0
        self._files: list[Path] = []
        self._headers: dict[Path, tuple[FileVersion | None, Image | None]] = {}
        self._tables: dict[str, Mapping[str, list[Path]]] = {}
        self._unusable: list[Path] = []

    def files(self) -> Sequence[Path]:
        """Scan the directory, and return the paths of its bitstream files, sorted by name."""
        with self._lock:
            self._rescan()
            return self._files

    def unusable(self) -> Sequence[Path]:
        """Return the files whose headers the last search by function could not read."""
        return self._unusable

    def find(self, field: str, value: str) -> Sequence[Path]:
        """Return the files whose `field` ("id", "function_id" or "function_name") has the value."""
        with self._lock:
            if self._is_current():
                found = self._lookup_table(field).get(normalize_id(value), [])
                # An unusable file may be one that is still being copied.
                suspects = () if field == "id" else (*found, *self._unusable)
                if found and all(self._headers[p][0] == _version_or_none(p) for p in suspects):
                    return found
            # Only a new scan shows that no file has it.
            self._rescan()
            return self._lookup_table(field).get(normalize_id(value), [])

    def _is_current(self) -> bool:
        """Return whether the last scan is recent, and the directory has not changed since."""
        unchanged = self._listed is not None and self._listed == _version_or_none(self._directory)
        return unchanged and time.monotonic() < self._expires

    def _rescan(self) -> None:
        """List the directory again, and drop the lookup tables."""
        listed = _version_or_none(self._directory)
        settled = listed is not None and abs(time.time_ns() - listed[2]) > TICK_NS
        try:
            with os.scandir(self._directory) as entries:
                names = sorted(entry.name for entry in entries if _is_bitstream(entry))
        except FileNotFoundError:
            names = []
        except OSError as error:
            why = f"The bitstream directory cannot be read: {error.strerror}."
            raise Unavailable(why) from error
        known = {path.name: path for path in self._files}
        self._files = [known.get(name) or self._directory / name for name in names]
        self._listed = listed if settled else None
        self._expires = time.monotonic() + MAX_AGE
        self._tables = {}

    def _lookup_table(self, field: str) -> Mapping[str, list[Path]]:
        """Return the files by their value of `field`, building the table if a scan dropped it."""
        if field not in self._tables:
            if field != "id" and self._tables.keys() <= {"id"}:
                self._headers = {path: self._versioned_header(path) for path in self._files}
                self._unusable = [path for path, (_, image) in self._headers.items() if not image]
            table = defaultdict(list)
            for path in self._files:
                if field == "id":
                    table[normalize_id(path.stem)].append(path)
                elif image := self._headers[path][1]:
                    table[normalize_id(getattr(image, field))].append(path)
            self._tables[field] = dict(table)
        return self._tables[field]

    def _versioned_header(self, path: Path) -> tuple[FileVersion | None, Image | None]:
        """Return a file's version, and its image or None. It is read only if it has changed."""
        current, known = _version_or_none(path), self._headers.get(path)
        if known and known[0] == current and known[1]:
            return known
        try:
            return current, read_header(path)
        except Invalid:
            return current, None


def _version_or_none(path: Path) -> FileVersion | None:
    try:
        return file_version(path.stat())
    except OSError:
        return None


def _is_bitstream(entry: os.DirEntry[str]) -> bool:
    """Return whether a directory entry is a file with a printable name and a known suffix."""
    name = entry.name
    try:
        return formats.without_suffix(name) != name and name.isprintable() and entry.is_file()
    except OSError:
        return False
