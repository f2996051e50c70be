from datetime import timedelta
from itertools import islice

import pytest

from accel import backoff
from accel.backoff import Backoff, BatchPacer


def test_a_delay_grows_up_to_its_limit():
    assert list(islice(Backoff(2, 16).delays(), 6)) == [2, 4, 8, 16, 16, 16]


def test_any_number_of_retries_gives_the_longest_delay():
    minute = timedelta(minutes=1)
    assert Backoff(timedelta(seconds=1), minute).delay(10**6) == minute


@pytest.mark.parametrize(("took", "pause"), [(0.25, 1), (5, 3)])
def test_the_pause_after_a_batch_follows_its_duration(monkeypatch, took, pause):
    pacer = BatchPacer(factor=4, longest=3)
    with monkeypatch.context() as patch:
        patch.setattr(backoff.time, "monotonic", iter([100, 100 + took]).__next__)
        with pacer.measure():
            pass
    assert pacer.pause == pause
