"""Checking that quantised chunks resemble their rows.

A fitted quantiser drops the directions that were small in its fit, and sets its steps by that fit. So rows that are
very unlike the fit's can come back as noise, many times their own size. The encoder keeps such chunks exactly instead.
"""

import warnings
from collections.abc import Sequence

import numpy as np

from kvdelta import arrays
from kvdelta.arrays import FP32, Array
from kvdelta.cache.layers import Rows

_SAMPLED = 8  # At most so many of a chunk's rows are compared, so that the check costs little beside the encoding.
_WORST = 0.99  # The squared error as a share of the rows' energy. Restoring zeros would give 1.


class Fidelity:
    """Compares the chunks between `bounds` with what they restore to, a layer at a time. Threads may share one."""

    def __init__(self, bounds: Sequence[int]) -> None:
        self._bounds, self._excesses = np.array(bounds), [np.zeros(len(bounds) - 1)]

    def add(self, source: Rows, restored: Rows) -> None:
        """Compare one layer's keys and values. Its rows end at the last bound, and may lack the first tokens."""
        edges = (self._bounds - self._bounds[-1] + source.count).clip(min=0)
        if not len(held := np.flatnonzero(np.diff(edges))):
            return
        picks = [np.arange(a, b, -((a - b) // _SAMPLED)) for a, b in zip(edges[held], edges[held + 1], strict=True)]
        rows, starts = np.concatenate(picks), np.cumsum([0, *map(len, picks[:-1])])

        def sampled(layer: Rows) -> tuple[Array, Array]:
            return layer.readable(*(arrays.to_host(part[:, rows]) for part in layer.pair))

        def energies(x: Array) -> Array:
            return np.add.reduceat(np.square(x).sum((0, 2), float), starts)

        with arrays.ignoring_float_errors():
            for true, ours in zip(sampled(source), sampled(restored), strict=True):
                floats, excess = true.astype(FP32), np.zeros(len(edges) - 1)
                excess[held] = energies(ours.astype(FP32) - floats) / (energies(floats) + 1e-30) - _WORST
                self._excesses.append(excess)

    def failures(self) -> list[bool]:
        """Return for each chunk whether, on average over its layers, it is no nearer to its rows than zeros are."""
        failed = ~(np.sort(self._excesses, 0).sum(0) <= 0)  # Sorting makes the threads' order irrelevant. A NaN fails.
        if failed.any():
            warnings.warn(
                "Some rows are too unlike those that the profile was fitted on to be quantised, so they are kept "
                "exactly, in more bytes. Fit a profile on caches like them.",
                stacklevel=1,
            )
        return [bool(each) for each in failed]
