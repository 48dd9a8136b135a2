"""A sample's rows are the same wherever they wait."""

import numpy as np
import pytest

from kvdelta.arrays import BF16
from kvdelta.fitting import sample


@pytest.mark.parametrize(("budget", "spills"), [(0, True), (500, True), (10_000, False)])
def test_rows_go_to_disk_only_beyond_the_budget(tmp_path, monkeypatch, budget, spills):
    monkeypatch.setattr(sample, "_MOST_IN_MEMORY", budget)
    spill, rows = sample.Spill(tmp_path), np.random.default_rng(0).normal(size=(2, 60, 4)).astype(BF16).swapaxes(0, 1)
    for piece in np.split(rows, [7, 7, 30, 31]):
        spill.append("keys", piece)
        spill.append("values", piece[:, :1])
    assert (spill.read("keys") == rows).all() and (spill.read("values") == rows[:, :1]).all()
    assert any(tmp_path.iterdir()) == spills
