"""Vendors' own files, and an image too large for `make test`."""

import json

import pytest

from tests.support import heap
from tests.support.images import command
from tests.support.samples import sample


def test_inspect_gives_the_expected_values_of_every_sample():
    expected = json.loads(sample("expected.json").read_text())
    names = [f"{kind}/{path.name}" for kind in ("gbs", "xclbin") for path in sample(kind).iterdir()]

    assert {
        name: command("inspect", sample(name), "--format", "json") for name in names
    } == expected


@pytest.mark.timeout(900)
@pytest.mark.parametrize("store", ["directory", "glance"])
def test_a_gibibyte_takes_under_64_megabytes_of_heap(tmp_path, store):
    peaks = heap.peaks(tmp_path, store, 1 << 30)
    print(store, {step: f"{peak / 1e6:.1f} MB" for step, peak in peaks.items()})
    assert max(peaks.values()) < 64e6, peaks
