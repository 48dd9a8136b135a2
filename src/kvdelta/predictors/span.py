"""`Span`, through which a predictor codes a few chunks without knowing whether it is encoding or decoding.

For each layer, the predictor says what it expects, and gets the residual back. The span hides whether the true elements
were written or read in between, so the two directions cannot drift apart.

A *level* is the logarithm of the size of one token's residual in one block. The coder scales each block's distribution
by the levels of the blocks before it, which include the previous layer's (its *history*).
"""

import contextlib
import copy
import dataclasses
import functools
import itertools
import struct
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import TypeVar

import numpy as np

from kvdelta import arrays
from kvdelta.arrays import FP32, Array, Device
from kvdelta.cache import KVCache
from kvdelta.cache.layers import Rows, rows_of
from kvdelta.errors import CacheError
from kvdelta.format.frame import Chunk, cut, damaged
from kvdelta.kernels import tasks, threads
from kvdelta.kernels.elements import as_integers
from kvdelta.kernels.interface import BLOCK, MAX_LANES, Coder, Intact, Kernels, LayerSlice, Observation, Sums
from kvdelta.kernels.tasks import Task
from kvdelta.profiles.groups import groups_of

T = TypeVar("T")
Streams = list[list[bytes | memoryview]]  # By chunk, and then by layer or by piece.

# Stands for a stream whose elements are already in the cache, so that they need only be observed.
IN_PLACE = memoryview(b"")

_IN_PIECES = b"\x40"  # The first byte of a stream that holds several.
_CHANNELS_PER_LANE = 6  # A lane costs 3 bytes, and more of them decode faster.


@dataclass(frozen=True)
class Expectation:
    """What a predictor expects of one layer, for every token of a span."""

    coder: Coder
    mean: Array  # [tokens, width], in the coder's order of channels, and before RoPE.
    spread: Array  # The squared scale of the errors: [width], or [chunks, width].
    cos: Array  # [tokens, columns]: RoPE's rotation of the mean.
    sin: Array
    gains: Sequence[int] = (0,)  # The encoder multiplies each chunk's spread by whichever 2 ** gain codes it smallest.
    surprisal: Array | None = None  # [tokens], in bits. Its logarithm is then the first level of the history.
    mean_by_chunk: bool = False  # If set, `mean` is [chunks, width].


class Span(ABC):
    """A run of consecutive chunks that are coded together. `kvdelta.codec` has a subclass for each direction.

    `cache` holds the true rows before `start`, and the span's own rows in each layer that has been coded.
    """

    stepwise = True  # Whether the caller reads each layer as it is coded. If not, all may be coded at once.
    sums: Sums | None = None  # The checksum of the coded rows, if the predictor took it on the way.

    def __init__(self, kernels: Kernels, cache: KVCache, chunks: Sequence[Chunk]) -> None:
        self.kernels, self._decoding = kernels, bool(chunks[0].streams)
        self.unchecked: list[Array] = []  # The GPU's answers that `require` has left for the caller to check.
        self._bind(cache, chunks, [list(chunk.streams) or [b""] * len(cache.attention) for chunk in chunks])

    def _bind(self, cache: KVCache, chunks: Sequence[Chunk], streams: Streams) -> None:
        self.cache, self.chunks, self.start, self.stop = cache, chunks, chunks[0].start, chunks[-1].stop
        self.bounds, self.device = [self.start, *(chunk.stop for chunk in chunks)], cache.array_device
        self.tokens = cache.ids[self.start - cache.start : self.stop - cache.start]
        self.streams = streams
        self._levels = arrays.empty((0, len(self.tokens)), np.int32, self.device)

    @property
    def positions(self) -> Array:
        return arrays.to_device(np.arange(self.start, self.stop, dtype=np.int64), self.device)

    @abstractmethod
    def note(self, layer: int, size: int, describe: Callable[[Array, Array], Array]) -> Array:
        """Write or read `size` bytes of side information for each chunk, and return them as uint8 on the host.

        The encoder gets a chunk's bytes by calling `describe` on its keys and values. A chunk that ends up stored raw
        keeps no side information, and decodes with zeros, so only that chunk's own elements may depend on them.
        """

    @abstractmethod
    def _transfer(
        self, layer: int, chunks: range, layer_slice: LayerSlice, expectation: Expectation
    ) -> Task[Observation]:
        """Encode or decode one layer of these chunks, and return its residual and its levels."""

    def copy_if_raw(self, layer: int) -> Task[bool]:
        """Fill in a layer whose streams are all raw, and return whether they were. It gives no residual."""
        return tasks.done(False)

    def with_fallback(self, layer: int, static: "LayerCoder", coding: Task[object]) -> Task[None]:
        """Code a layer by `coding`, or by `static` in each lossless chunk for which that is smaller.

        `static` also codes a layer that `coding` leaves out.
        """
        yield from coding

    def require(self, intact: Intact, fault: str) -> None:
        """Raise an error about `fault` unless the kernels found their streams intact.

        On a GPU, reading the answer would stall the host, so a span that is not `stepwise` leaves it in `unchecked`.
        """
        if not isinstance(intact, bool) and not self.stepwise:
            self.unchecked.append(intact)
        elif not intact:
            raise damaged(fault)

    def finish(self, task: Task[T]) -> T:
        """Run a task to its end on this span's kernels, and return its result."""
        return tasks.finish(task, self.kernels.run)

    def all_of(self, work: Iterable[Task[T]]) -> Task[list[T]]:
        """Run independent tasks: together on a GPU, and one after another on a CPU, which saves memory."""
        return tasks.together(work) if self.kernels.name == "triton" else tasks.sequentially(work)

    def missing(self, layer: int) -> int:
        """Return for how many of the span's first tokens a layer holds no row, since its window has dropped them."""
        return min(max(self.cache.first(layer) - self.start, 0), self.stop - self.start)

    def each_layer(self, code: "LayerCoder") -> Iterator[None]:
        """Code layers that need nothing of each other: all at once, unless the span is `stepwise`."""
        layers = range(len(self.cache.attention))
        if self.stepwise:
            for layer in layers:
                self.finish(code(self, layer))
                yield
        elif self.kernels.name == "triton":
            self.finish(tasks.together(code(copy.copy(self), layer) for layer in layers))
        else:
            threads.share(lambda layer: self.finish(code(copy.copy(self), layer)), layers)

    def code(self, layer: int, expectation: Expectation, *, absorb: bool = False) -> Array:
        """Write or read a layer now, and return what `coding` does."""
        return self.finish(self.coding(layer, expectation, absorb=absorb))

    def coding(
        self, layer: int, expectation: Expectation, *, absorb: bool = False, residual: bool = True
    ) -> Task[Array]:
        """Return the task that writes or reads a layer. Its result is the residual, [tokens, width].

        The residual is zero where the layer holds no row.

        Args:
            absorb: Add the residual to the expectation's mean in place, and return that mean instead.
            residual: Whether the caller needs the residual. If not, and without `absorb`, the result means nothing and
                the next layer gets no levels.
        """
        model, chunks = expectation.coder.model, self._chunks(layer)
        missing, history = self.missing(layer), self._levels
        if expectation.surprisal is not None:
            history = arrays.contiguous(np.concatenate([surprisal_level(expectation.surprisal), history]))
        if chunks:
            keys, values = self.cache.rows(layer, self.start, self.stop)
            layer_slice = LayerSlice(
                keys,
                values,
                units(self.cache.attention[layer], model.channels),
                expectation.mean[chunks.start if expectation.mean_by_chunk else missing :],
                np.broadcast_to(expectation.spread, (len(self.bounds) - 1, len(model.channels)))[chunks.start :],
                expectation.cos[missing:],
                expectation.sin[missing:],
                history[: model.history, missing:],
                [0, *(bound - self.start - missing for bound in self.bounds[chunks.start + 1 :])],
                absorb,
                residual,
                expectation.mean_by_chunk,
                self.cache.attention[layer].ggml,
            )
            errors, levels = yield from self._transfer(layer, chunks, layer_slice, expectation)
        else:
            errors, levels = expectation.mean[:0], arrays.empty((model.blocks, 0), np.int32, self.device)
        if not (absorb or residual):
            return errors
        self._levels = arrays.padded_with_zeros(levels, 1, before=missing)
        if absorb:
            return expectation.mean
        return arrays.padded_with_zeros(errors, 0, before=missing)

    def over(self, view: Callable[[KVCache], KVCache], streams: Streams, chunks: Sequence[Chunk] = ()) -> "Span":
        """Return a span in the same direction, over `view` of each cache that this span holds, with other streams."""
        inner = copy.copy(self)
        vars(inner).update({name: view(held) for name, held in vars(self).items() if isinstance(held, KVCache)})
        inner._bind(inner.cache, chunks or self.chunks, streams)
        return inner

    @contextlib.contextmanager
    def pieces(self, layer: int, count: int) -> Iterator[Streams]:
        """Yield each chunk's stream for a layer as `count` pieces, which an encoder fills in and a decoder reads."""
        pieces: Streams = [[b""] * count for _ in self.chunks]
        if self._decoding:
            for chunk in self._chunks(layer):
                pieces[chunk] = split_pieces(self.streams[chunk][layer], count)
        yield pieces
        if not self._decoding:
            for chunk in self._chunks(layer):
                self.streams[chunk][layer] = join_pieces(pieces[chunk])

    def code_rows(self, layer: int, picked: Array, expectation: Expectation, pieces: Streams, piece: int) -> Task[None]:
        """Write or read only some tokens' rows, losslessly, and leave their values in the expectation's mean.

        Args:
            picked: The tokens' indices within the span, rising, on the CPU.
            piece: Which of each chunk's `pieces` holds these rows.
        """
        if not len(picked):
            return
        ends = np.searchsorted(picked, np.array(self.bounds) - self.start)
        chunks = np.flatnonzero(np.diff(ends)).tolist()
        at = arrays.to_device(picked, self.device)
        rows = at + (self.start - self.cache.first(layer))

        def gathered(cache: KVCache) -> KVCache:
            part = only_layer(cache, layer).map_arrays(lambda x: np.take(as_integers(x), rows, 1).view(x.dtype))
            part.ids, part.start = self.tokens[picked], 0
            return part

        inner = self.over(gathered, [[pieces[chunk][piece]] for chunk in chunks], cut(sorted(set(ends.tolist()))))
        narrowed = dataclasses.replace(
            expectation, mean=expectation.mean[at], cos=expectation.cos[at], sin=expectation.sin[at]
        )
        expectation.mean[at] = yield from inner.coding(0, narrowed, absorb=True)
        for chunk, (stream,) in zip(chunks, inner.streams, strict=True):
            pieces[chunk][piece] = stream
        if self._decoding:
            for ours, theirs in zip(self.cache.attention[layer].pair, inner.cache.attention[0].pair, strict=True):
                as_integers(ours)[:, rows] = as_integers(theirs)

    def _chunks(self, layer: int) -> range:
        """Return the indices of the chunks in which a layer holds any row."""
        return range(sum(stop <= self.cache.first(layer) for stop in self.bounds[1:]), len(self.bounds) - 1)

    def _rows(self, layer: int, chunk: int) -> tuple[Array, Array]:
        return self.cache.rows(layer, self.bounds[chunk], self.bounds[chunk + 1])


LayerCoder = Callable[[Span, int], Task[None]]


def join_pieces(pieces: Sequence[bytes | memoryview]) -> bytes | memoryview:
    """Join several streams into one: a marker, the sizes of all but the last, and then the streams."""
    sizes = [len(piece) for piece in pieces[:-1]]
    return b"".join([_IN_PIECES, struct.pack(f"<{len(sizes)}I", *sizes), *pieces]) if sizes else pieces[0]


def split_pieces(stream: bytes | memoryview, count: int) -> list[bytes | memoryview]:
    if count == 1 or stream is IN_PLACE:
        return [stream] * count
    start = 1 + 4 * (count - 1)
    if len(stream) >= start and stream[:1] == _IN_PIECES:
        ends = [*itertools.accumulate(struct.unpack_from(f"<{count - 1}I", stream, 1), initial=start), len(stream)]
        if ends[-2] <= ends[-1]:
            return [stream[first:last] for first, last in itertools.pairwise(ends)]
    raise damaged("a stream's pieces are malformed")


def predicted_rows(rows: Rows) -> Rows:
    """Return just the two parts of a layer that predictors model, renamed "keys" and "values"."""
    names = dict(zip(("keys", "values"), rows.pair_names, strict=True))
    scales = {name: rows.scales[own] for name, own in names.items() if own in rows.scales}
    return rows_of(dict(zip(names, rows.pair, strict=True)), scales, rows.window, rows.ggml)


def grouped_rows(layer: Rows) -> Iterator[Rows]:
    """Yield a view of each of a layer's groups, as if it were a narrower layer."""
    rows = predicted_rows(layer)
    if len(groups := groups_of(rows.shape)) == 1:
        yield rows
        return
    for group in groups:
        cuts = group._asdict()
        if rows.ggml and (group.shape.key_dim, group.shape.value_dim) != (rows.shape.key_dim, rows.shape.value_dim):
            raise CacheError("This rung would cut this cache's heads, which ggml's types do not allow. Use linear.")
        parts = {
            name: part[cuts[name].heads] if rows.ggml else cuts[name].of(part) for name, part in rows.parts.items()
        }
        scales = {name: scale[cuts[name].heads] if len(scale) > 1 else scale for name, scale in rows.scales.items()}
        yield rows_of(parts, scales, rows.window, rows.ggml)


def only_layer(cache: KVCache, layer: int) -> KVCache:
    """Return a view of a cache that has just this layer's keys and values."""
    view = copy.copy(cache)
    view.array_layers = [predicted_rows(cache.attention[layer])]
    return view


def units(rows: Rows, channels: Array) -> Array:
    """Return the FP8 scale that each of these channels' elements are multiplied by, or ones."""
    if not rows.scales:
        return constant(1.0, channels.shape, channels.device)
    scales = (tuple(rows.scales[name].tolist()) if name in rows.scales else (1.0,) for name in rows.pair_names)
    parts = ((own, len(part), part.shape[2]) for own, part in zip(scales, rows.pair, strict=True))
    return _units(_Same(channels), *parts)


@dataclass(frozen=True, eq=False)
class _Same:
    """An array as a cache's key. It equals only a key of that very array."""

    array: Array

    def __hash__(self) -> int:
        return id(self.array)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Same) and other.array is self.array


@functools.lru_cache(512)
def _units(channels: _Same, *parts: tuple[tuple[float, ...], int, int]) -> Array:
    """Spread the scales of each part, given as (scales, heads, head width), over `channels`."""
    each = [np.broadcast_to(np.array(scales, FP32), heads).repeat(dim) for scales, heads, dim in parts]
    in_order = np.concatenate(each).clip(2.0**-20, 2.0**20)[arrays.to_host(channels.array)]
    return arrays.to_device(in_order, channels.array.device, wait=True)


@functools.lru_cache(128)
def constant(value: float, shape: tuple[int, ...], device: Device) -> Array:
    """Return a shared float32 array full of `value`, which must not be written to. Filling one costs a GPU launch."""
    return arrays.shareable(arrays.full(shape, value, FP32, device), device)


def surprisal_level(surprisal: Array) -> Array:
    """Return each token's surprisal as a level, int32 [1, tokens]: about `256 * log2((surprisal + 4) / 8)`."""
    return ((surprisal + 4.0).view(np.int32)[None] >> 15) - (130 << 8)


def lanes_for(channels: int) -> int:
    """Return the number of rANS lanes for a layer. A wide layer gets more, so that a GPU has enough to do."""
    power_of_two = 1 << (channels // _CHANNELS_PER_LANE).bit_length() >> 1  # Rounded down.
    return min(max(power_of_two, BLOCK), MAX_LANES)


def pack(kernels: Kernels, parts: Sequence[Array]) -> list[bytes]:
    """Return a stream for each part, with no prediction. A part with no rows gets an empty stream."""
    filled = [part for part in parts if part.size]
    streams = iter(kernels.pack(filled) if filled else ())
    return [next(streams) if part.size else b"" for part in parts]


def unpack(kernels: Kernels, streams: Sequence[bytes | memoryview], parts: Sequence[Array]) -> Intact:
    """Fill in `parts` from the streams that `pack` gave, and return whether those were intact."""
    filled = [index for index, part in enumerate(parts) if part.size]
    if len(streams) != len(parts):
        return False
    return not filled or kernels.unpack([streams[index] for index in filled], [parts[index] for index in filled])
