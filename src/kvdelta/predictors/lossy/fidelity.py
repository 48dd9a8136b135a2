"""Checking that quantised chunks resemble their rows.

A fitted quantiser drops the directions that were small in its fit, and sets its steps by that fit. So rows that are
very unlike the fit's can come back as noise, many times their own size. The encoder keeps such chunks exactly instead.
"""

import warnings
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from kvdelta import arrays
from kvdelta.arrays import FP32, Array
from kvdelta.cache.layers import Rows
from kvdelta.kernels.elements import as_integers

_SAMPLED = 8  # At most so many of a chunk's rows are compared, so that the check costs little beside the encoding.
_WORST = 0.99  # The squared error as a share of the rows' energy. Restoring zeros would give 1.


class _Compared(NamedTuple):
    """The sampled rows of one layer."""

    chunks: Array  # Those in which the layer has rows.
    counts: list[int]  # How many rows of each were sampled.
    energies: Array  # float64 [4, rows]: of the keys' errors, the keys, the values' errors and the values.


class Fidelity:
    """Compares the chunks between `bounds` with what they restore to, a layer at a time. Threads may share one."""

    def __init__(self, bounds: Sequence[int]) -> None:
        self._bounds, self._layers = np.array(bounds), list[_Compared]()

    def add(self, source: Rows, restored: Rows) -> None:
        """Compare one layer's keys and values. Its rows end at the last bound, and may lack the first tokens.

        On a GPU, the host does not wait. Its sums may differ in a double's last places, and either verdict is sound.
        """
        edges = (self._bounds - self._bounds[-1] + source.count).clip(min=0)
        if not len(held := np.flatnonzero(np.diff(edges))):
            return
        picks = [np.arange(a, b, -((a - b) // _SAMPLED)) for a, b in zip(edges[held], edges[held + 1], strict=True)]
        rows = arrays.to_device(np.concatenate(picks), source.pair[0].device)

        def sampled(layer: Rows) -> Iterator[Array]:
            parts = (np.take(as_integers(part), rows, 1).view(part.dtype) for part in layer.pair)
            return (part.astype(FP32) for part in layer.readable(*parts))

        with arrays.ignoring_float_errors():
            compared = zip(sampled(source), sampled(restored), strict=True)
            energies = [(x * x).sum((0, 2), float) for true, ours in compared for x in (ours - true, true)]
        self._layers.append(_Compared(held, [len(each) for each in picks], np.stack(energies)))

    def failures(self) -> list[bool]:
        """Return for each chunk whether, on average over its layers, it is no nearer to its rows than zeros are."""
        if not self._layers:
            return [False] * (len(self._bounds) - 1)
        fetched = arrays.to_host(np.concatenate([layer.energies for layer in self._layers], 1))
        starts = np.cumsum([0, *(count for layer in self._layers for count in layer.counts)])[:-1]
        chunks = np.concatenate([layer.chunks for layer in self._layers])
        with arrays.ignoring_float_errors():
            energies = np.add.reduceat(fetched, starts, 1)
            excesses = (energies[0::2] / (energies[1::2] + 1e-30) - _WORST).sum(0)
        order = excesses.argsort()  # It makes the threads' order irrelevant.
        failed = ~(np.bincount(chunks[order], excesses[order], len(self._bounds) - 1) <= 0)  # A NaN fails.
        if energies[1::2, failed[chunks]].any():  # Rows of zeros, as in `warm_up`, cost nothing to keep exactly.
            warnings.warn(
                "Some rows are too unlike those that the profile was fitted on to be quantised, so they are kept "
                "exactly, in more bytes. Fit a profile on caches like them.",
                stacklevel=1,
            )
        return [bool(each) for each in failed]
