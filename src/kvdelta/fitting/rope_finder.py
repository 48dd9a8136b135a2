"""Finding each layer's RoPE from its rows, where there is no model to probe.

Two rows for the same token are alike, and any two rows share a mean, but only once RoPE is undone. So each candidate
RoPE is scored by the bits that one row would take given another. The score has no parameters, and cannot overfit.
"""

import dataclasses
import warnings
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from kvdelta.arrays import FP32, Array, ignoring_float_errors
from kvdelta.fitting import rotary
from kvdelta.fitting.rotary import Order, Pairing
from kvdelta.fitting.sample import Sample
from kvdelta.fitting.spread import SpreadFitter
from kvdelta.kernels.interface import Kernels
from kvdelta.kernels.reference.rows import clean
from kvdelta.models.configs import default_frequencies
from kvdelta.profiles.parts import Rotary

_USUAL_BASES = (1e4, 5e4, 1e5, 1.5e5, 5e5, 1e6, 2e6, 5e6, 1e7)
_ROWS, _HEADS = 512, 2  # How many pairs of rows, and how many heads, are compared.
_MARGIN = 0.03  # In bits per value: how much a RoPE must save over none, and a guess over the config's.


class _Candidate(NamedTuple):
    saving: float  # In bits per value, against no rotation.
    frequencies: Array
    pairing: Pairing


class _Comparison:
    """Scores candidate RoPEs on pairs of rows from a layer's keys, or from its values."""

    def __init__(self, part: Array, rows: Array, partners: Array, distances: Array) -> None:
        self._ours, self._theirs = (clean(part[:_HEADS, at].astype(FP32)) for at in (rows, partners))
        self._distances, self._dim = distances, part.shape[2]
        # For each way to pair the channels: the pairs' summed squares, and their dot and cross products by row.
        self._paired: dict[tuple[int, int, int], tuple[Array, Array, Array]] = {}

    def best(self, sets: Sequence[Array], rope_factors: tuple[float, ...]) -> _Candidate | None:
        """Return the pairing and the set of frequencies that save the most, or None if no set fits in a head."""
        scored = []
        for frequencies in sets:
            angles = self._distances[:, None] * Rotary(frequencies, frequencies[:0]).scaled(rope_factors).frequencies
            rope = np.cos(angles), np.sin(angles)
            for pairing in rotary.candidates([frequencies], self._dim):
                scored.append(_Candidate(self._saving(pairing, *rope), frequencies, pairing))
        return max(scored, key=lambda each: each.saving, default=None)

    def _saving(self, pairing: Pairing, cos: Array, sin: Array) -> float:
        first, second = pairing.first, pairing.second
        if (key := (len(first), int(first[0]), int(second[0]))) not in self._paired:
            (a, b), (c, d) = ((rows.take(first, 2), rows.take(second, 2)) for rows in (self._ours, self._theirs))
            energy = (a * a + b * b + c * c + d * d).sum((0, 1))
            self._paired[key] = energy, (a * c + b * d).sum(0), (b * c - a * d).sum(0)
        energy, along, across = self._paired[key]
        errors = energy - 2 * np.stack([along.sum(0), (along * cos + across * sin).sum(0)])
        unrotated, rotated = np.log2(np.maximum(errors, 1e-5 * energy + 1e-30)).sum(1)
        return float((unrotated - rotated) / self._dim)


class RopeFinder:
    """Tries the config's frequencies, and those of the usual bases on a whole head, half of one and a quarter."""

    def __init__(self, known: Sequence[Array]) -> None:
        self._known = [each for each in known if len(each) and (np.abs(each) <= 1024).all()]
        self._used = list(self._known)
        self._columns: dict[tuple[int, ...], int] = {}

    @property
    def rotary(self) -> Rotary:
        """The `Rotary` that serves every order that `order` has returned so far."""
        return rotary.arrange(rotary.joined(self._used), [], (), self._columns)[0]

    def order(self, sample: Sample, layer: int) -> Order:
        pairings, shapes = [self.pairing(sample, layer)], (sample.shapes[layer],)
        return rotary.arrange(rotary.joined(self._used), pairings, shapes, self._columns)[1][0]

    @ignoring_float_errors()
    def pairing(self, sample: Sample, layer: int) -> Pairing | None:
        """Return how RoPE pairs a layer's channels, or None if the layer shows no RoPE."""
        rope_factors, rows, partners = _pairs_of_rows(sample, layer)
        distances = (sample.positions[rows] - sample.positions[partners]).astype(FP32)
        for in_values, part in enumerate(sample.elements(layer)):
            comparison, dim = _Comparison(part, rows, partners, distances), part.shape[2]
            sizes = [size for size in (dim, dim // 2, dim // 4) if size >= 4 and size % 2 == 0]
            guesses = [default_frequencies(base, size) for size in sizes for base in _USUAL_BASES]
            found, needed = None, _MARGIN
            for best in (comparison.best(self._known, rope_factors), comparison.best(guesses, ())):
                if best and best.saving > needed:
                    found, needed = best, best.saving + _MARGIN
            if found:
                offset = self._offset(found.frequencies)
                return dataclasses.replace(found.pairing, offset=offset, in_values=bool(in_values))
        return None

    def _offset(self, frequencies: Array) -> int:
        """Return where a set of frequencies starts among those in use, adding it if it is new."""
        offset = 0
        for each in self._used:
            if np.array_equal(frequencies, each):
                return offset
            offset += len(each)
        if self._known and len(self._used) == len(self._known):
            warnings.warn(
                "The config's RoPE does not fit some layers of these caches, so theirs was found from their rows. "
                "Check that the config is the model's own.",
                stacklevel=2,
            )
        self._used.append(frequencies)
        return offset


def fitter_for(kernels: Kernels, finder: RopeFinder, sample: Sample) -> SpreadFitter:
    """Return a `SpreadFitter` for the sample, with each layer's coding order found from its rows."""
    orders = [finder.order(sample, layer) for layer in range(len(sample.shapes))]
    fitter = SpreadFitter(kernels, sample, finder.rotary, orders)
    fitter.find_ties()
    return fitter


def _pairs_of_rows(sample: Sample, layer: int) -> tuple[tuple[float, ...], Array, Array]:
    """Return the commonest RoPE regime, some of its rows, and a partner for each: of the same token, if possible."""
    held = sample.held[layer] & (sample.positions > 0)
    counts = Counter[tuple[float, ...]]()
    for window, rope_factors in zip(sample.windows, sample.regimes, strict=True):
        counts[rope_factors] += int(held[window].sum())
    regime = max(counts, key=counts.__getitem__)
    for window, rope_factors in zip(sample.windows, sample.regimes, strict=True):
        held[window] &= rope_factors == regime
    rows = np.flatnonzero(held)
    rows = rows[sample.tokens[rows].argsort(kind="stable")]
    rows, partners = rows[1:], rows[:-1]
    if int((same := sample.tokens[rows] == sample.tokens[partners]).sum()) >= _ROWS // 4:
        rows, partners = rows[same], partners[same]
    step = len(rows) // _ROWS + 1
    return regime, rows[::step], partners[::step]
