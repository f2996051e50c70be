"""What earlier releases wrote, kept in tests/golden."""

import os
from pathlib import Path

GOLDEN = Path(__file__).parents[1] / "golden"
REGENERATE = os.environ.get("ACCEL_REGENERATE") == "1"
HINT = "run this test on SQLite with ACCEL_REGENERATE=1, and commit what it adds to tests/golden"


def is_superset(now, then):
    """Return whether `now` has all that `then` had, unchanged. It may have gained fields."""
    if isinstance(then, dict):
        return all(name in now and is_superset(now[name], value) for name, value in then.items())
    if isinstance(then, list):
        return len(now) == len(then) and all(map(is_superset, now, then))
    return now == then
