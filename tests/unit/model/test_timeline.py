"""Gaps in the conductors' watch delay what ends with age, but not for ever."""

from datetime import datetime, timedelta

from accel.model.timeline import Timeline

START = datetime(2026, 1, 1)
DAY = timedelta(days=1)
RETENTION = 90 * DAY


def run_daily(timeline, days):
    """A service that is stopped for a minute each day."""
    for _ in range(days):
        timeline = timeline.advanced(timeline.read_at + timedelta(minutes=1), 5)
        timeline = timeline.advanced(timeline.read_at + DAY, DAY.total_seconds())
    return timeline


def test_an_old_jump_stops_counting_however_many_restarts_follow():
    timeline = Timeline(datetime(1970, 1, 1)).advanced(START, 5)

    timeline = run_daily(timeline, 89)
    assert timeline.cutoff(RETENTION) < datetime(1970, 1, 1)

    for _ in range(10):
        timeline = run_daily(timeline, 100)
        assert RETENTION <= timeline.read_at - timeline.cutoff(RETENTION) < RETENTION + DAY
