"""A record of what users rely on, so that a change to it shows in the diff."""

import pytest

from tests.support import public
from tests.support.golden import GOLDEN, REGENERATE

REMOVED = (
    "a program that follows a release's user docs must keep working. If those docs do not show "
    "these, or users gain and a release note has the upgrade step, run with ACCEL_REGENERATE=1"
)


@pytest.mark.parametrize("kind", ["names", "commands", "options", "packaging", "routes"])
def test_the_public_interface_matches_its_record(kind):
    file, now = GOLDEN / f"public-{kind}.txt", set(getattr(public, kind)())
    if REGENERATE:
        file.write_text("".join(f"{line}\n" for line in sorted(now)))
    recorded = set(file.read_text().splitlines())

    assert sorted(recorded - now) == [], REMOVED
    assert sorted(now - recorded) == [], "if these are to be public, run with ACCEL_REGENERATE=1"
