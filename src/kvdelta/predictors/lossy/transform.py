"""Transform coding, on which the `adaptive` quantiser is built.

The residual is weighted by its effect on the model, rotated to its principal components, rounded to whole numbers of
steps, and entropy-coded. A whole number `q` travels as the bf16 element `192 + q`, so that the lossless coder serves
here too. Scales and steps are stored as *indices*: logarithms with 16 to an octave.
"""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any, ClassVar, NamedTuple

import numpy as np

from kvdelta import arrays
from kvdelta.arrays import BF16, FP32, Array
from kvdelta.format.frame import damaged
from kvdelta.kernels.interface import (
    BLOCK,
    MAX_LANES,
    Coder,
    Intact,
    Kernels,
    LayerSlice,
    Matrix,
    Product,
    Stream,
)
from kvdelta.kernels.reference.rows import clean
from kvdelta.kernels.tasks import Task, call
from kvdelta.predictors.lossy.base import ResidualQuantiser, Target
from kvdelta.predictors.span import constant, lanes_for
from kvdelta.profiles.parts import independent_model, read_matrix
from kvdelta.profiles.profile import Profile, Tensors, malformed

QPS = 256  # How many values a qp, or any other index, can take.
MIDDLE = 128  # The index that stands for 1.
_OFFSET = 192.0  # Around this value, neighbouring bf16 numbers differ by 1.
GAINS = 64  # A chunk has a gain for each block, which raises its scales by `2 * (gain - 32)` indices.
_REACH = 24  # How far the rate control may move from its first guess.


def from_index(index: Array) -> Array:
    """Return the scales that these indices stand for, exactly. A float's bits are a piecewise linear logarithm."""
    return (((index.astype(np.int32) - MIDDLE) << 19) + (127 << 23)).view(FP32)


def to_index(scale: Array) -> Array:
    return ((scale.astype(FP32).view(np.int32) - (127 << 23) + (1 << 18)) >> 19) + MIDDLE


def whole_numbers(elements: Array) -> Array:
    """Return the numbers of steps that these bf16 elements stand for."""
    return elements.astype(FP32) - _OFFSET


class _Layer(NamedTuple):
    analysis: Matrix  # From the residual to its components.
    synthesis: Matrix  # From the components back to the residual.
    scales: Array  # int32 [width]: the index of each component's scale, falling.


class Components(NamedTuple):
    """The leading components of a layer that are worth coding at one qp. The arrays are on the host."""

    analysis: Product
    synthesis: Product
    coder: Coder
    scales: Array  # int32 [blocks, BLOCK]
    expected: Array  # int64 [gains, blocks]: the expected sum of a token's magnitudes in a block, in 4096ths.
    inverse: float  # Of the step.
    step: float


def read_layer(tensors: Tensors, width: int) -> _Layer:
    analysis, synthesis = (read_matrix(tensors.under(name), width, width) for name in ("analysis", "synthesis"))
    scales = arrays.to_host(tensors.get("scales", width, dtype=np.int32)).clip(-1024, 1024)
    return _Layer(analysis, synthesis, scales)


class Transform(ResidualQuantiser):
    """One step for all tokens. Users cannot ask for it: only a profile of format version 1 still writes with it."""

    name = "transform"
    fitted = on_gpu = True
    replaced_by: ClassVar[str | None] = "adaptive"
    rates_name: ClassVar[str] = "rates"  # The profile's table of the rate that each qp should reach.
    scaled_rows: ClassVar[bool] = False  # Whether each row has a byte that sets its own step and scale.
    dropped: ClassVar[int] = MIDDLE - 42  # A block whose scales, in steps, are all below this is not coded.
    dead_zone: ClassVar[float] = 0.125  # How far towards zero a component is moved before it is rounded.

    @classmethod
    def quantize(cls, components: Array) -> Array:
        """Round components, which are measured in steps, and return them as bf16 elements."""
        x = clean(components).clip(-(2.0**14), 2.0**14)
        elements: Array = (np.copysign(np.rint(abs(x) - cls.dead_zone), x) + _OFFSET).astype(BF16)
        return elements

    def __init__(self, kernels: Kernels, profile: Profile | None) -> None:
        if profile is None:
            raise damaged("its quantiser has no profile")
        tensors, self._kernels, self._tail = profile.tensors(kernels.device), kernels, profile.info.tail
        self._tensors = tensors
        self._rates: list[float] = tensors.get(self.rates_name, QPS).tolist()
        self._sizes = arrays.to_host(tensors.get("sizes", QPS, dtype=np.int32)).astype(np.int64)
        if not all(math.isfinite(rate) and rate > 0 for rate in self._rates):
            raise malformed("its rates are impossible")
        self._layers = [
            read_layer(tensors.under(index), len(tensors.under(index).get("channels", None, dtype=np.int32)))
            for index in range(len(profile.info.shapes))
        ]
        self._components = functools.lru_cache(64 * len(self._layers))(self._prepare)
        self._products = functools.cache(self._narrow)

    def qp_for(self, bits: float) -> int:
        return min(range(1, QPS), key=lambda qp: abs(self._rates[qp] - bits))

    def correct(self, qp: int, reached: float, wanted: float) -> int:
        """Return a better qp, near the first guess: a short cache is mostly overhead, which no step would remove."""
        first = self.qp_for(wanted)
        return min(max(self.qp_for(self._rates[qp] * wanted / reached), first - _REACH), first + _REACH)

    def encode(self, target: Target, residual: Array) -> Task[list[bytes]]:
        kept = self._components(target.layer, target.qp)
        elements = self.quantize(kept.analysis(residual) * kept.inverse)
        whole = whole_numbers(elements)
        sums = np.add.reduceat((yield from block_sizes(whole)), target.bounds[:-1])
        seen = sums * 4096 // np.diff(target.bounds)[:, None]
        gains = (kept.expected < seen[:, None]).sum(1).clip(max=GAINS - 1)
        streams = yield from write(kept, elements, gains, target.bounds, [b""] * len(gains))
        yield from _restore(kept, whole, target)
        return streams

    def decode(self, target: Target, streams: Sequence[bytes | memoryview]) -> Task[Intact]:
        kept = self._checked_components(target)
        gains, _, coded = split(kept, target, streams, [0] * len(streams))
        intact, whole = yield from read(kept, target, coded, gains, target.bounds)
        yield from _restore(kept, whole, target)
        return intact

    def _checked_components(self, target: Target) -> Components:
        if not 0 < target.qp < QPS:
            raise damaged("a chunk's step is impossible")
        return self._components(target.layer, target.qp)

    def _prepare(self, index: int, qp: int) -> Components:
        scales = (self._layers[index].scales - qp + MIDDLE).reshape(-1, BLOCK)
        blocks = max(int((scales[:, 0] > self.dropped).sum()), 1)
        raised = _raised(scales[:blocks], np.arange(GAINS)[:, None])
        step = from_index(np.array([qp]))[0]
        return Components(
            *self._products(index, blocks),
            scales[:blocks],
            self._sizes[raised].sum(2),
            float(1.0 / step),
            float(step),
        )

    def _narrow(self, index: int, blocks: int) -> tuple[Product, Product, Coder]:
        """Return the analysis, the synthesis and the coder for only the first `blocks` of a layer's components."""
        (analysis, synthesis, _), count = self._layers[index], blocks * BLOCK
        rows = {name: getattr(analysis, name)[:count] for name in ("weights", "scale", "bias")}
        columns: dict[str, Any] = {
            name: arrays.contiguous(getattr(synthesis, name)[..., :count]) for name in ("weights", "centre", "gain")
        }
        history = int(self.scaled_rows)  # A row's scale reaches the coder as one level of history, with weight 1.
        level_weights = np.zeros((blocks, history + blocks), np.int32)
        level_weights[:, :history] = 4096
        tables = np.arange(count, dtype=np.int32), np.full(blocks, -1, np.int32), level_weights
        order, rotation, level_weights = (arrays.to_device(table, self._kernels.device) for table in tables)
        model = independent_model(order, rotation, self._tail, level_weights)
        narrowed = (
            self._kernels.product(dataclasses.replace(analysis, outputs=count, **rows)),
            self._kernels.product(dataclasses.replace(synthesis, **columns)),
            self._kernels.coder(model),
        )
        return arrays.shareable(narrowed, self._kernels.device)


def block_sizes(whole: Array) -> Task[Array]:
    """Return the sum of the magnitudes in each block of each row: int64 [rows, blocks], on the host."""
    return call(arrays.to_host, abs(whole).reshape(len(whole), -1, BLOCK).sum(2).astype(np.int64))


def write(
    kept: Components,
    elements: Array,
    gains: Array,
    bounds: Sequence[int],
    sides: list[bytes],
    levels: Array | None = None,
) -> Task[list[bytes]]:
    """Return each chunk's stream: its lanes, its gains, its side information and its coded elements."""
    lanes = lanes_for(elements.shape[1] // 2)
    streams, _ = yield from call(kept.coder.encode, _layer_slice(kept, elements, gains, bounds, levels), lanes, False)
    parts = zip(gains.tolist(), sides, streams, strict=True)
    return [bytes([lanes // BLOCK, *its_gains]) + side + stream for its_gains, side, stream in parts]


def split(
    kept: Components, target: Target, streams: Sequence[bytes | memoryview], side_sizes: Sequence[int]
) -> tuple[Array, Array, list[Stream]]:
    """Take apart what `write` gave. Return the gains, the side information end to end, and the coded elements."""
    side = 1 + kept.coder.model.blocks  # Where a stream's side information starts.
    pairs = list(zip(streams, side_sizes, strict=True))
    if any(len(s) < side + size or not 0 < s[0] * BLOCK <= MAX_LANES or max(s[1:side]) >= GAINS for s, size in pairs):
        raise damaged(f"a stream of layer {target.layer} is malformed")
    gains, sides = (
        np.frombuffer(b"".join(pieces), np.uint8).astype(np.int64)
        for pieces in ([s[1:side] for s in streams], [s[side : side + size] for s, size in pairs])
    )
    return gains.reshape(len(streams), -1), sides, [Stream(s[0] * BLOCK, s[side + size :]) for s, size in pairs]


def read(
    kept: Components,
    target: Target,
    coded: list[Stream],
    gains: Array,
    bounds: Sequence[int],
    levels: Array | None = None,
) -> Task[tuple[Intact, Array]]:
    """Decode the elements. Return whether the streams were intact, and the whole numbers."""
    elements = arrays.empty((bounds[-1], kept.scales.size), BF16, target.mean.device)
    intact, seen = yield from call(kept.coder.decode, _layer_slice(kept, elements, gains, bounds, levels), coded)
    return intact, seen.residual


def _raised(scales: Array, gains: Array) -> Array:
    """Return each block's scales as raised by its gain."""
    raised: Array = (scales + (2 * gains[:, :, None] - GAINS)).clip(0, QPS - 1)
    return raised


def _layer_slice(
    kept: Components, elements: Array, gains: Array, bounds: Sequence[int], levels: Array | None
) -> LayerSlice:
    """Present the elements to the lossless coder as a layer, whose halves stand for keys and values."""
    tokens, count = elements.shape
    spread = np.square(from_index(_raised(kept.scales, gains))).reshape(len(gains), -1)
    mean = np.broadcast_to(constant(_OFFSET, (count,), elements.device), (tokens, count))
    none = mean[:, :0]
    keys, values = elements[None, :, : count // 2], elements[None, :, count // 2 :]
    levels = np.empty((0, tokens), np.int32) if levels is None else levels
    return LayerSlice(keys, values, mean[0], mean, spread, none, none, levels, bounds)


def _restore(kept: Components, whole: Array, target: Target) -> Task[None]:
    steps = np.full(len(whole), kept.step, FP32)
    return call(kept.synthesis.add_scaled, whole, steps, target.mean, target.bounds, False)
