"""The interface that every kernel back end (reference, C++ and Triton) implements, and the data that it is given.

Predictors compute with `Kernels`, and a `Coder` entropy-codes one layer around their prediction. A *level* is the
logarithm of how large a token's residuals were in one block, relative to the expected spread. A *lane* is one of a
stream's interleaved rANS states. Arrays are float32 unless a comment says otherwise.
"""

import itertools
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from kvdelta import arrays
from kvdelta.arrays import FP16, Array, Device
from kvdelta.kernels.codes import CodeModel, CodeReader
from kvdelta.kernels.elements import FORMAT_OF, ElementFormat
from kvdelta.kernels.ggml import Ggml
from kvdelta.kernels.scan import Scan
from kvdelta.kernels.tasks import Call

BLOCK = 32  # Channels coded together, and inputs summed together in a product.
PANEL = 16  # A matrix's outputs are padded to a multiple of this.
MAX_LANES = 1024

Sums = NDArray[np.uint32]
Bytes = bytes | memoryview
# Whether streams decoded without error. A GPU gives a scalar on the device, so that the host need not wait for it yet.
Intact = bool | Array


def padded(size: int, step: int = BLOCK) -> int:
    """Round `size` up to a multiple of `step`."""
    return -(-size // step) * step


def rows_between(part: Array, part_stop: int, start: int, stop: int) -> Array:
    """Return the rows for positions `start` to `stop` of a [heads, rows, dim] array that ends at `part_stop`."""
    first = part_stop - part.shape[1]
    return part[:, max(start - first, 0) : max(stop - first, 0)]


def by_chunk(x: Array, bounds: Sequence[int]) -> list[Array]:
    """Split `x` into [chunks, rows, ...] views of consecutive chunks of equal length, for batched operations."""
    lengths = (last - first for first, last in itertools.pairwise(bounds))
    runs = [(len(list(run)), length) for length, run in itertools.groupby(lengths)]
    ends = itertools.pairwise(itertools.accumulate((chunks * length for chunks, length in runs), initial=0))
    return [x[first:last].reshape(*run, *x.shape[1:]) for (first, last), run in zip(ends, runs, strict=True)]


def chunk_of_rows(bounds: Sequence[int]) -> Array:
    """Return the index of the chunk that each row between `bounds` is in, on the host."""
    return np.arange(len(bounds) - 1).repeat(np.diff(bounds))


def add_to_chunks(x: Array, bounds: Sequence[int], rows: Array) -> None:
    """Add `rows[i]` to every row of chunk `i` in `x`."""
    for run in by_chunk(x, bounds):
        run += rows[: len(run), None]
        rows = rows[len(run) :]


def hadamard_size(width: int) -> int:
    """Return the size of the longest Hadamard transform, up to 512 points, that tiles a padded row."""
    return min(padded(width) & -padded(width), 512)


@dataclass(frozen=True)
class Matrix:
    """The map `y = hadamard((x - centre) * gain) @ (weights * scale).T + bias`, with its activations in int8."""

    weights: Array  # int8 [padded outputs, padded inputs], within the limits of `Kernels.quantize`.
    scale: Array  # [padded outputs]
    bias: Array  # [padded outputs]
    centre: Array  # [padded inputs]
    gain: Array  # [padded inputs]
    hadamard: int  # The size of the Hadamard transform, or 1 for none.
    outputs: int
    gated: bool = False  # Rows alternate, eight at a time, between g and u, and the output is silu(g) * u.


@dataclass(frozen=True)
class HeadGains:
    """Balances queries against keys before both are quantised. Each is [kv_heads, padded head_dim]."""

    key_centre: Array
    key_gain: Array
    query_gain: Array  # Includes the softmax's temperature, in base 2.


@dataclass(frozen=True)
class LayerModel:
    """The calibrated distribution of a layer's elements around a prediction.

    Channels are in coding order, `BLOCK` to a block, and `width` is their number with padding.
    """

    channels: Array  # int32 [width]: an index into a token's keys and then values, or -1 for padding.
    # int32 [blocks]: the first of the 16 columns of cos and sin that rotate the block, or -1 if it has no RoPE.
    rotation: Array
    level_weights: Array  # int32 [blocks, history + blocks], in 4096ths.
    level_bias: Array  # int32 [blocks], in 256ths of an octave.
    residual_gain: Array  # [width]
    regression: tuple[Array, Array] | None  # int8 [32 * pairs, 32] and its row scales: (block, earlier block) pairs.
    tail: int  # Elements follow Student's t with 2 * tail - 1 degrees of freedom.

    @property
    def blocks(self) -> int:
        return len(self.rotation)

    @property
    def history(self) -> int:
        """The number of the previous layer's levels that this layer's variances depend on."""
        return int(self.level_weights.shape[1]) - self.blocks


@dataclass(frozen=True)
class LayerSlice:
    """The arguments for coding one layer over consecutive chunks. Decoding writes into `keys` and `values`.

    `unit`, `spread`, `history`, and a `mean` that is by chunk, may be on the host whatever the back end.
    """

    keys: Array  # [heads, tokens, head_dim] in the cache's dtype, with its last dimension contiguous.
    values: Array
    unit: Array  # [width]: each channel's FP8 scale, which a stored element is multiplied by.
    mean: Array  # [tokens, width], before rotation.
    spread: Array  # [chunks, width]: the square of the distribution's scale at level 0.
    cos: Array  # [tokens, columns]
    sin: Array
    history: Array  # int32 [history, tokens]
    bounds: Sequence[int]  # Where the chunks start, and the last one ends.
    absorb: bool = False  # If set, the residual is added to `mean` in place, and that sum is returned as the residual.
    keeps_residual: bool = True  # If not, a back end may return a residual with no rows.
    mean_by_chunk: bool = False  # If set, `mean` is [chunks, width]. It cannot absorb a residual.
    # If set, keys and values are uint8 [heads, tokens, bytes] of these types, and a stream has 32 lanes. CPUs only.
    ggml: tuple[Ggml, Ggml] | None = None

    @property
    def pair(self) -> tuple[Array, Array]:
        return self.keys, self.values

    @property
    def element(self) -> ElementFormat:
        """The format in which the streams code its elements."""
        return FORMAT_OF[FP16 if self.ggml else self.keys.dtype]

    @property
    def head_dims(self) -> tuple[int, int]:
        keys, values = self.keys.shape[2], self.values.shape[2]
        return (self.ggml[0].channels(keys), self.ggml[1].channels(values)) if self.ggml else (keys, values)

    def with_token_means(self) -> "LayerSlice":
        """Return the slice with a row of `mean` for each token, if it has one for each chunk."""
        if not self.mean_by_chunk:
            return self
        mean = self.mean[arrays.to_device(chunk_of_rows(self.bounds), self.mean.device)]
        return replace(self, mean=mean, mean_by_chunk=False)


class Observation(NamedTuple):
    """What coding a layer tells the predictor. The encoder and the decoder get the same."""

    residual: Array  # [tokens, width]: the de-rotated elements minus `mean`.
    levels: Array  # int32 [blocks, tokens]: how large the surprise was, in 256ths of an octave.


class Stream(NamedTuple):
    """One chunk's coded bytes for one layer, and the number of rANS states that they interleave."""

    lanes: int
    data: Bytes
    cut: bool = False  # Whether it is cut into runs of tokens, as `kvdelta.kernels.runs` describes.


class Pages(NamedTuple):
    """Where rows lie in an engine's paged cache. Each is int64 [rows]."""

    page: Array
    slot: Array

    def within(self, part: Array) -> tuple[Array | slice, ...]:
        """Return the index that selects these rows of a paged array, as [rows, heads, ...]."""
        slot = (self.slot,) if part.ndim == 4 else (self.slot // part.shape[3], self.slot % part.shape[3])
        return self.page, slice(None), *slot


class Activations(NamedTuple):
    """The input rows of a product, quantised to int8 with one scale for each row."""

    whole: Array  # int8 [rows, padded inputs]
    scale: Array  # [rows]


class Product(ABC):
    """A `Matrix` that a back end has prepared. Calling it quantises the input and multiplies."""

    def __call__(self, x: Array, *, epsilon: float | None = None, into: Array | None = None) -> Array:
        return self.multiply(self.prepare(x, epsilon), into)

    @abstractmethod
    def prepare(self, x: Array, epsilon: float | None = None, remainder: bool = False) -> Activations:
        """Centre, scale, transform and quantise the rows of `x`. With `epsilon`, they are RMS-normalised first.

        With `remainder`, the result has twice the rows. The second half is the first's rounding error, in 64ths of a
        step.
        """

    @abstractmethod
    def multiply(self, x: Activations, into: Array | None = None) -> Array:
        """Multiply by the weights and add the bias. The result is a new array, or is added to `into` in place."""

    def add_scaled(self, x: Array, steps: Array, into: Array, bounds: Sequence[int], with_means: bool) -> None:
        """Add to `into` the products of the rows of `x`, each times its step. `steps` is on the host.

        With `with_means`, each chunk of `into` has one more row before its own. That one is added first, to them all.
        The matrix has no Hadamard transform and no gate.
        """
        whole, scale = self.prepare(x)
        scale = scale * steps
        if with_means:
            is_mean = np.zeros(len(x), bool)
            is_mean[np.add(bounds[:-1], range(len(bounds) - 1))] = True
            means, tokens = np.flatnonzero(is_mean), np.flatnonzero(~is_mean)
            add_to_chunks(into, bounds, self.multiply(Activations(whole[means], scale[means])))
            whole, scale = whole[tokens], scale[tokens]
        self.multiply(Activations(whole, scale), into)


class Coder(Protocol):
    """A `LayerModel` that a back end has prepared, which entropy-codes a layer's elements around a prediction."""

    @property
    def model(self) -> LayerModel: ...

    def encode(self, layer_slice: LayerSlice, lanes: int, cut: bool = False) -> tuple[list[bytes], Observation]:
        """Encode the layer as one stream for each chunk. A stream, or each run of a cut one, has `lanes` states."""

    def decode(self, layer_slice: LayerSlice, streams: Sequence[Stream | None]) -> tuple[Intact, Observation]:
        """Decode a stream for each chunk. The flag is True if every stream ended where it should.

        A chunk whose stream is None already has its elements in `layer_slice`, and is only observed.
        """

    def emit(self, layer_slice: LayerSlice) -> None:
        """Rotate `mean`, round it to the nearest finite values, and write those to `keys` and `values`."""


class Kernels(Hashable, Protocol):
    """A back end: one build of the kernels, for one kind of CPU or for a GPU."""

    name: str
    device: Device  # Where its arguments and results are.

    def run(self, calls: Sequence[Call]) -> list[Any]:
        """Run independent calls and return their results. A GPU makes one launch for all calls of one kernel."""

    def uploader(self) -> Callable[[Sequence[Bytes]], Sequence[Bytes]]:
        """Return a function that moves each span's streams to where this back end decodes them fastest."""

    def place(self, source: Array, target: Array, pages: Pages | None) -> None:
        """Copy [heads, rows, dim] into `target`. With `pages`, `target` is [pages, heads, slots, dim].

        The CPU's back ends also accept a tiled target, in which slots and dim are two dimensions each.
        """

    def place_bytes(self, data: Bytes, target: Array) -> None:
        """Fill a [heads, rows, dim] array with the raw elements in `data`, which must have the same size."""

    def spacing(self, part: Array, offset: int) -> int:
        """Sum the logarithmic distance from each element of [heads, rows, dim] to the one half the rows away.

        A term is `offset` plus 16 for each octave above the element's last place, and at most 16 for each of its bits.
        """

    def quantize(self, weights: Array, gain: Array, hadamard: int) -> tuple[Array, Array]:
        """Return the rows of `hadamard(weights * gain)` as padded int8, and their scales."""

    def rms(self, x: Array, epsilon: float) -> Array:
        """Return each row's root mean square."""

    def product(self, matrix: Matrix) -> Product: ...

    def attend(
        self,
        queries: Array,
        cos: Array,
        sin: Array,
        keys: Array,
        values: Array,
        gains: HeadGains,
        sinks: int,
        window: int,
    ) -> Array:
        """Compute attention for the last tokens of `keys` and `values`, which are [kv_heads, length, head_dim].

        `queries` is [tokens, heads * head_dim], before rotation by `cos` and `sin`. A token sees the first `sinks`
        keys and the `window` keys that end with its own.
        """

    def code_reader(self, model: CodeModel) -> CodeReader: ...

    def coder(self, model: LayerModel) -> Coder: ...

    def scan(self, job: Scan) -> tuple[Intact, list[bytes]]:
        """Run a scan. Returns whether the parts that it read were intact, and those that it wrote."""

    def checksum(self, parts: Sequence[Array], stop: int, bounds: Sequence[int]) -> Sums:
        """Return the two sums behind a digest of rows, as [runs between `bounds`, parts, 2].

        Each part is [heads, rows, head_dim], and ends at position `stop`.
        """

    def pack(self, parts: Sequence[Array]) -> list[bytes]:
        """Return a `fast` stream for each part, at most one byte larger than the raw part.

        A part is [heads, rows, dim] in any cache dtype, with its last dimension contiguous. It is not empty, and is
        within `fast.MAX_ELEMENTS` and `fast.MAX_SIDE`.
        """

    def unpack(self, streams: Sequence[Bytes], parts: Sequence[Array]) -> Intact:
        """Fill each part from its stream. Returns False if any is malformed, and then the parts may hold anything.

        A stream has no checksum, so damage can also show as wrong values.
        """

    def pack_layers(self, parts: Sequence[Array], stop: int, bounds: Sequence[int]) -> tuple[list[bytes], Sums | None]:
        """Return a stream for each layer of each run between `bounds`. `packed_layers` gives the layout.

        `parts` are each layer's keys and values, which end at position `stop`. A back end that can compute their
        `checksum` in the same pass returns that too.
        """

    def unpack_layers(
        self, streams: Sequence[Bytes], parts: Sequence[Array], stop: int, bounds: Sequence[int]
    ) -> tuple[Intact, Sums | None]:
        """Fill `parts` from the streams of `pack_layers`. The flag is False if any is malformed."""

    def chunks_at_once(self, channels: int) -> int:
        """Return how many chunks in a span keep this back end busy, if it codes `channels` of a token at once."""
