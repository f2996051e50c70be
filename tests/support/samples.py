"""Public captures and bitstreams, which are not part of the project."""

import os
import tarfile
from pathlib import Path


def sample(name):
    assert os.environ.get("ACCEL_SAMPLES"), "set ACCEL_SAMPLES; docs/testing.md says to what"
    return Path(os.environ["ACCEL_SAMPLES"], name)


def unpacked_sysfs(name, directory):
    with tarfile.open(sample(f"sysfs/{name}.tar.gz")) as archive:
        archive.extractall(directory, filter="tar")
    return next(path for path in (directory / "sys", directory / "tmp/sys") if path.is_dir())
