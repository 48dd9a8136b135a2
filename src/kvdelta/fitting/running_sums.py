"""One group's mean and covariance from running sums, in memory that does not grow with the number of tokens."""

import numpy as np

from kvdelta.arrays import FP32, Array
from kvdelta.fitting import regression
from kvdelta.fitting.excerpts import Excerpt
from kvdelta.fitting.rope_finder import RopeFinder, fitter_for
from kvdelta.fitting.sample import Sample, held_out_rows
from kvdelta.fitting.spread import SpreadFitter
from kvdelta.kernels.interface import Kernels

_BATCH_ROWS = 1024
_HELD_OUT_ROWS = 2048


class RunningSums:
    """Sums the excerpts of one group, all of whose rows must be held. The first batch decides the coding order."""

    def __init__(self, kernels: Kernels, finder: RopeFinder) -> None:
        self._kernels, self._finder = kernels, finder
        self._pending: list[Excerpt] = []
        self._held_out: list[Excerpt] = []
        self._rows = 0
        # Weighted sums of the rows' differences from `_centre`, which keeps large means from swamping the rest.
        self._centre: Array = np.zeros((), FP32)
        self._weight, self._sum, self._products = 0, self._centre, self._centre

    def add(self, excerpt: Excerpt) -> None:
        self._pending.append(excerpt)
        if sum(map(len, self._pending)) >= _BATCH_ROWS:
            self._add_pending()

    def finish(self) -> tuple[Array, Array, SpreadFitter]:
        """Return the mean, the covariance, and a fitter whose sample is the held-out rows."""
        self._add_pending()
        shift, fitter = self._sum / self._weight, self._fitter(Sample(self._held_out))
        fitter.sample.held_out = fitter.sample.typical
        self._products /= self._weight
        self._products -= np.outer(shift, shift)
        return self._centre + shift, self._products, fitter

    def _add_pending(self) -> None:
        if not self._pending:
            return
        sample = Sample(self._pending)
        if not self._rows:
            first = fitter_for(self._kernels, self._finder, sample)
            self._rotary, self._orders, self._ties = first.rotary, first.orders, first.ties
            self._centre = np.median(first.residual(0), 0)
        x = self._fitter(sample).residual(0)
        x -= self._centre
        held_out = held_out_rows(np.arange(self._rows, self._rows + len(x)), self._rows + len(x))
        held_out &= held_out.cumsum(0) + sum(map(len, self._held_out)) <= _HELD_OUT_ROWS
        for excerpt, window in zip(self._pending, sample.windows, strict=True):
            if held_out[window].any():
                self._held_out.append(excerpt.select(held_out[window]))
        self._pending, self._rows, x = [], self._rows + len(x), x[~held_out]
        if len(x):
            weight = regression.robust_weights(x, np.ones(len(x), bool)) * len(x)
            self._weight, self._sum = self._weight + len(x), self._sum + weight @ x
            self._products = regression.moment(x, x, weight) + self._products

    def _fitter(self, sample: Sample) -> SpreadFitter:
        fitter = SpreadFitter(self._kernels, sample, self._rotary, self._orders)
        fitter.ties = self._ties
        return fitter
