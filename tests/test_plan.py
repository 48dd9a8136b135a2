"""The planner's arithmetic."""

import pytest

from kvdelta import UsageError
from kvdelta.bench.plan import Measured, compare, extrapolate
from kvdelta.io import units

RUNGS = [Measured("raw", 1000, 0), Measured("linear", 500, 1), Measured("draft", 250, 10), Measured("prefill", 0, 30)]


@pytest.mark.parametrize(
    ("bandwidth", "budget", "best"),
    [
        (501, None, "raw"),
        (499, None, "linear"),
        (20, None, "draft"),
        (12, None, "prefill"),
        (1e9, 600, "linear"),
        (1e9, 1, "prefill"),
    ],
)
def test_the_quickest_rung_that_fits_is_recommended(bandwidth, budget, best):
    assert compare(RUNGS, bandwidth, budget)[1] == best


def test_break_even_bandwidths():
    draft = compare(RUNGS, 100, None)[0][2]
    assert (draft.total_seconds, draft.beats_raw_below, draft.beats_prefill_above) == (12.5, 75, 12.5)


def test_attention_is_extrapolated_as_a_square():
    times = [2 * n + n * n for n in (10, 20)]
    assert extrapolate([10, 20], times, 100, quadratic=True) == 10200
    assert extrapolate([10, 20], times, 100, quadratic=False) == 2200


def test_units():
    assert [units.parse_size(text) for text in ("12", "1.5 GB", "2KiB", "3m")] == [12, 1.5e9, 2048, 3e6]
    assert [units.parse_bandwidth(text) for text in ("200MB/s", "1Gbit/s", "100 Mbps", "80Mb/s")] == [
        2e8,
        1.25e8,
        1.25e7,
        1e7,
    ]
    for text in ("1,5GB", "-1GB", "0", "GB"):
        with pytest.raises(UsageError, match="not a size"):
            units.parse_size(text)
