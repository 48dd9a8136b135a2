"""The `adaptive` quantiser: transform coding in which each token has its own step and scale in each layer.

Attention reads a few tokens far more than the rest, and a token's keys and values tell which. The encoder gives those
tokens a finer step. It also codes each chunk's mean first, as one more row, and finely: attention averages over tokens,
which cancels their separate errors but not an error that they share.

A row has a byte of side information. Its high four bits are its step, and its low four bits are its scale.
"""

import functools
import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from kvdelta import arrays
from kvdelta.arrays import BF16, CPU, FP32, Array, Device
from kvdelta.kernels.interface import Intact, Kernels, Product, add_to_chunks, by_chunk, chunk_of_rows
from kvdelta.kernels.reference.rows import clean
from kvdelta.kernels.tasks import Task, call
from kvdelta.predictors.lossy import transform
from kvdelta.predictors.lossy.base import Quantiser, Target
from kvdelta.predictors.lossy.transform import GAINS, MIDDLE, QPS, Components, Transform, from_index
from kvdelta.profiles.parts import read_matrix
from kvdelta.profiles.profile import Profile

USUAL = 8  # Of a row's 16 choices of step or of scale, the one that leaves the chunk's own as it is.
STEP_INDICES = 4  # From one of a row's steps to the next, in indices of 16 to an octave.
_SCALE_INDICES = 6  # From one of a row's scales to the next.
_CHOICES = 16
_LEVELS_PER_INDEX = 16  # The coder's levels are 256 to an octave.
_WIDEST = 160  # In indices. A component whose scale is more steps than this may exceed the largest element.
_RATIOS = from_index(np.arange(QPS))


class _Layout(NamedTuple):
    """Where the rows of a span lie. Each chunk has a row for its mean, and then a row for each token."""

    bounds: list[int]  # Where each chunk's rows start, and the last one's end.
    means: Array  # The row of each chunk's mean.
    tokens: Array  # The row of each token.
    counts: Array  # [chunks, 1]: how many tokens each has.
    lowest: Array  # For each row, the index of its step 0, relative to the chunk's step.


@functools.lru_cache(16)
def _layout(token_bounds: tuple[int, ...], device: Device) -> _Layout:
    counts = [last - first for first, last in itertools.pairwise(token_bounds)]
    bounds = [bound + chunk for chunk, bound in enumerate(token_bounds)]
    chunk_of = chunk_of_rows(token_bounds)
    lowest = np.full(bounds[-1], MIDDLE - USUAL * STEP_INDICES)
    # An error in a mean is repeated in n tokens, so its step is about sqrt(n) times finer.
    lowest[bounds[:-1]] -= STEP_INDICES * np.array([max((n * n).bit_length() - 2, 0) for n in counts])
    means, tokens = np.array(bounds[:-1]), np.arange(len(chunk_of)) + chunk_of + 1
    moved = (arrays.to_device(x, device) for x in (means, tokens, np.array(counts)[:, None], lowest))
    return arrays.shareable(_Layout(bounds, *moved), device)


def _chunk_sums(x: Array, bounds: Sequence[int]) -> Array:
    """Return the sum of each chunk's rows. They are integers, so every machine gets the same sum in any order."""
    return np.concatenate([run.sum(1, dtype=np.int64) for run in by_chunk(x, bounds)])


class Adaptive(Transform):
    name = "adaptive"
    replaced_by = None
    rates_name = "adaptive_rates"
    scaled_rows = True
    dropped = Transform.dropped - 8  # Rows with finer steps have a use for more components.
    dead_zone = 0.0  # A dead zone shrinks every token towards its prediction, and that error does not average out.

    @classmethod
    def for_profile(cls, profile: Profile) -> type[Quantiser]:
        return cls if cls.rates_name in profile.tensors() else Transform

    def __init__(self, kernels: Kernels, profile: Profile | None) -> None:
        super().__init__(kernels, profile)
        self._ratios, self._inverses = (arrays.to_device(x, kernels.device) for x in (_RATIOS, 1.0 / _RATIOS))
        self._step_map = functools.cache(self._read_step_map)
        self._expected_sizes = functools.lru_cache(64 * len(self._layers))(self._tabulate_sizes)
        self._finest = min(max(int(layer.scales.max()) for layer in self._layers) - _WIDEST, QPS - 1)

    def qp_for(self, bits: float) -> int:
        """Return a first guess, no finer than the elements can hold. Rows of low rank may so take fewer bits."""
        return max(super().qp_for(bits), self._finest)

    def encode(self, target: Target, residual: Array) -> Task[list[bytes]]:
        kept, layout = self._components(target.layer, target.qp), _layout(tuple(target.bounds), residual.device)
        steps = np.full_like(layout.lowest, USUAL)
        if step_map := self._step_map(target.layer):
            steps[layout.tokens] = (
                np.rint(clean(step_map(target.mean + residual)[:, 0])).clip(0, _CHOICES - 1).astype(np.int64)
            )
        indices = layout.lowest + STEP_INDICES * steps
        elements = self._quantize(kept.analysis(residual) * kept.inverse, indices, layout, target.bounds)
        whole = transform.whole_numbers(elements)
        scales, gains = self._fit_scales(target, (yield from transform.block_sizes(whole)) * 4096, layout)
        steps = arrays.to_host(steps)
        notes = (steps * _CHOICES + scales).astype(np.uint8)
        sides = [notes[first:last].tobytes() for first, last in itertools.pairwise(layout.bounds)]
        streams = yield from transform.write(kept, elements, gains, layout.bounds, sides, _levels(scales))
        yield from self._restore(kept, whole, steps, target)
        return streams

    def decode(self, target: Target, streams: Sequence[bytes | memoryview]) -> Task[Intact]:
        kept, layout = self._checked_components(target), _layout(tuple(target.bounds), CPU)
        sizes = [last - first for first, last in itertools.pairwise(layout.bounds)]
        gains, notes, coded = transform.split(kept, target, streams, sizes)
        intact, whole = yield from transform.read(kept, target, coded, gains, layout.bounds, _levels(notes % _CHOICES))
        yield from self._restore(kept, whole, notes // _CHOICES, target)
        return intact

    def _quantize(self, components: Array, indices: Array, layout: _Layout, bounds: Sequence[int]) -> Array:
        """Return the elements of every row: each chunk's mean, and what each token differs from it by.

        `components` are the tokens', in units of the chunk's step, and `indices` are the rows' steps.
        """
        components, inverses = clean(components).clip(-(2.0**14), 2.0**14), self._inverses[indices][:, None]
        means = (_chunk_sums(np.rint(components * 256.0).astype(np.int32), bounds) // layout.counts).astype(
            FP32
        ) * 2.0**-8
        elements = arrays.empty((len(indices), components.shape[1]), BF16, components.device)
        elements[layout.means] = self.quantize(means * inverses[layout.means])
        restored = transform.whole_numbers(elements[layout.means]) * self._ratios[indices[layout.means]][:, None]
        add_to_chunks(components, bounds, restored * -1.0)
        elements[layout.tokens] = self.quantize(components * inverses[layout.tokens])
        return elements

    def _fit_scales(self, target: Target, sizes: Array, layout: _Layout) -> tuple[Array, Array]:
        """Return the scale of each row, and each chunk's gain for each block, that best match these block `sizes`."""
        thresholds, expected = self._expected_sizes(target.layer, target.qp)
        scales = (thresholds < sizes.sum(1, keepdims=True)).sum(1)
        counts = _chunk_sums(scales[:, None] == np.arange(_CHOICES), layout.bounds)
        by_gain = (expected * counts[:, None, :, None]).sum(2)
        return scales, (by_gain < _chunk_sums(sizes, layout.bounds)[:, None]).sum(1).clip(max=GAINS - 1)

    def _tabulate_sizes(self, layer: int, qp: int) -> tuple[Array, Array]:
        """Return a row's expected size halfway between its scales, and a block's by [gain, row's scale, block]."""
        scales = self._components(layer, qp).scales

        def raised_by(indices: Array) -> Array:
            sizes: Array = self._sizes[(scales + indices[:, None, None]).clip(0, QPS - 1)].sum(2)
            return sizes

        rows = _SCALE_INDICES * (np.arange(_CHOICES) - USUAL)
        both = 2 * np.arange(GAINS)[:, None] - GAINS + rows
        table = raised_by(np.arange(-MIDDLE, MIDDLE))
        return raised_by(rows[1:] - _SCALE_INDICES // 2).sum(1), table[both + MIDDLE]

    def _read_step_map(self, layer: int) -> Product | None:
        """Return the map from a token's keys and values to its step, or None if the fit had no gradients."""
        tensors = self._tensors.under(layer).under("step")
        width = len(self._layers[layer].scales)
        return self._kernels.product(read_matrix(tensors, width, 1)) if "weights" in tensors else None

    def _restore(self, kept: Components, whole: Array, steps: Array, target: Target) -> Task[None]:
        """Add the restored residual to `target.mean`. `steps` are the rows' choices, on the host."""
        sizes = _RATIOS[_layout(tuple(target.bounds), steps.device).lowest + STEP_INDICES * steps] * kept.step
        return call(kept.synthesis.add_scaled, whole, sizes, target.mean, target.bounds, True)


def _levels(scales: Array) -> Array:
    """Return the rows' scales as levels, which the coder reads as its history."""
    levels: Array = ((scales - USUAL) * (_SCALE_INDICES * _LEVELS_PER_INDEX)).astype(np.int32)[None]
    return levels
