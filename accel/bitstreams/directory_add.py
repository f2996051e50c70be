"""Puts a bitstream into the directory: whole or not at all, and never over another."""

import hashlib
import os
import tempfile
from pathlib import Path

from accel import files
from accel.bitstreams import signatures
from accel.bitstreams.directory import Directory
from accel.bitstreams.local_file import CheckedFile
from accel.bitstreams.source import normalize_id
from accel.errors import Conflict, Unavailable


def add(directory: Path, new: CheckedFile) -> tuple[Path, bool]:
    """Store a bitstream and its signature. Return its path, and whether the file is new.

    If the same file is there already, only the signature is written. Raise Conflict if another file
    has the name.
    """
    try:
        directory.mkdir(parents=True, exist_ok=True)
        present = _find_identical(directory, new)
        path = present or directory / f"{new.image.id}.{new.image.format}"
        if not present:
            if new.signature is None and signatures.read_signature_file(path) is not None:
                raise Conflict(f"{signatures.path_for(path)} is left from another file; remove it.")
            _copy_exclusively(new, path)
        # Only now, so that the loser of a race for the name cannot replace the winner's.
        if new.signature is not None:
            try:
                write_signature(path, new.signature)
            except BaseException:
                if not present:
                    path.unlink()
                raise
    except OSError as error:
        raise Unavailable(f"Nothing was added to {directory}: {error.strerror}.") from error
    return path, not present


def write_signature(bitstream: Path, text: str) -> None:
    """Write the signature file beside a bitstream, atomically."""
    with files.atomic_write(signatures.path_for(bitstream), mode=files.READABLE) as file:
        file.write(text.encode())


def _find_identical(directory: Path, new: CheckedFile) -> Path | None:
    """Return the stored file with this id, if any. Raise Conflict if its content differs."""
    for path in Directory(directory).files():
        if normalize_id(path.stem) == normalize_id(new.image.id):
            with path.open("rb") as file:
                if hashlib.file_digest(file, "sha256").hexdigest() != new.image.digest:
                    raise _name_taken_error(path)
            return path
    return None


def _copy_exclusively(new: CheckedFile, path: Path) -> None:
    """Copy the file to `path` atomically. Raise Conflict if that exists."""
    with tempfile.NamedTemporaryFile(dir=path.parent, prefix=".", suffix=".partial") as copy:
        copy.writelines(new.read_chunks("Copying"))
        copy.flush()
        os.fchmod(copy.fileno(), files.READABLE)  # The API and the agents may be other users.
        os.fsync(copy.fileno())
        try:
            os.link(copy.name, path)  # Unlike a rename, it fails if the name is taken.
        except FileExistsError:
            raise _name_taken_error(path) from None


def _name_taken_error(path: Path) -> Conflict:
    return Conflict(f"{path} is a different file. Give another --name, or remove that file first.")
