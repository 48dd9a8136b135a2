"""The loop that encoding and decoding share.

A predictor is given a `Span`, a run of chunks. Layer by layer it says what it expects, and gets the residual back.
Whether the true elements were written or read in between is hidden from it, so the two directions cannot drift apart.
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

import torch
from torch import Tensor

from kvdelta.cache import KVCache
from kvdelta.cache.layers import Rows, rows_of
from kvdelta.format.frame import Chunk, cut, damaged
from kvdelta.kernels import tasks, threads
from kvdelta.kernels.elements import as_integers
from kvdelta.kernels.interface import BLOCK, MAX_LANES, Coder, Intact, Kernels, LayerSlice, Observation, Sums
from kvdelta.kernels.tasks import Task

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
    mean: Tensor  # [tokens, width]
    spread: Tensor  # [width], or [chunks, width]
    cos: Tensor  # [tokens, columns]
    sin: Tensor
    gains: Sequence[int] = (0,)  # The encoder multiplies each chunk's spread by whichever 2 ** gain codes it smallest.
    surprisal: Tensor | None = None  # [tokens], in bits. Its logarithm is then the first level of the history.
    mean_by_chunk: bool = False  # If set, `mean` is [chunks, width].


class Span(ABC):
    """`cache` holds the true rows before `start`, and those of each layer that has been coded."""

    stepwise = True  # Whether its user looks at the layers as they are coded. If not, a predictor may code all at once.
    sums: Sums | None = None  # The checksum of the coded rows, if the predictor took it on the way.

    def __init__(self, kernels: Kernels, cache: KVCache, chunks: Sequence[Chunk]) -> None:
        self.kernels, self._decoding = kernels, bool(chunks[0].streams)
        self.unchecked: list[Tensor] = []  # What `require` has left to the span's user.
        self._bind(cache, chunks, [list(chunk.streams) or [b""] * len(cache.attention) for chunk in chunks])

    def _bind(self, cache: KVCache, chunks: Sequence[Chunk], streams: Streams) -> None:
        self.cache, self.chunks, self.start, self.stop = cache, chunks, chunks[0].start, chunks[-1].stop
        self.bounds, self.device = [self.start, *(chunk.stop for chunk in chunks)], cache.device
        self.tokens = cache.tokens[self.start - cache.start : self.stop - cache.start]
        self.streams = streams
        self._levels = torch.zeros(0, len(self.tokens), dtype=torch.int32, device=self.device)

    @property
    def positions(self) -> Tensor:
        return torch.arange(self.start, self.stop, device=self.device)

    @abstractmethod
    def note(self, layer: int, size: int, describe: Callable[[Tensor, Tensor], Tensor]) -> Tensor:
        """Side information, uint8 [chunks, size] on the host, which the encoder gets from each chunk's rows.

        A chunk that ends up raw keeps none, and decodes with zeros. So only that chunk's elements may depend on it.
        """

    @abstractmethod
    def _transfer(
        self, layer: int, chunks: range, layer_slice: LayerSlice, expectation: Expectation
    ) -> Task[Observation]: ...

    def copy_if_raw(self, layer: int) -> Task[bool]:
        """For a predictor that needs no residual: fill in a layer whose streams are all raw, and say if it was."""
        return tasks.done(False)

    def with_fallback(self, layer: int, static: "LayerCoder", coding: Task[object]) -> Task[None]:
        """Code a layer by `coding`, but keep `static`'s stream for a lossless chunk, if that is smaller.

        It also does if `coding` leaves the layer out.
        """
        yield from coding

    def require(self, intact: Intact, fault: str) -> None:
        """Unless it is `stepwise`, the host does not wait here for a GPU's answer."""
        if isinstance(intact, Tensor) and not self.stepwise:
            self.unchecked.append(intact)
        elif not intact:
            raise damaged(fault)

    def finish(self, task: Task[T]) -> T:
        return tasks.finish(task, self.kernels.run)

    def all_of(self, work: Iterable[Task[T]]) -> Task[list[T]]:
        """Tasks that need nothing of each other. The CPU takes them in turn, and so holds one's memory at a time."""
        return tasks.together(work) if self.kernels.name == "triton" else tasks.in_turn(work)

    def missing(self, layer: int) -> int:
        """For how many of the first tokens a layer holds no row."""
        return min(max(self.cache.first(layer) - self.start, 0), self.stop - self.start)

    def each_layer(self, code: "LayerCoder") -> Iterator[None]:
        """For a predictor whose layers need nothing of each other. Unless it is `stepwise`, they are coded at once."""
        layers = range(len(self.cache.attention))
        if self.stepwise:
            for layer in layers:
                self.finish(code(self, layer))
                yield
        elif self.kernels.name == "triton":
            self.finish(tasks.together(code(copy.copy(self), layer) for layer in layers))
        else:
            threads.share(lambda layer: self.finish(code(copy.copy(self), layer)), layers)

    def code(self, layer: int, expectation: Expectation, *, absorb: bool = False) -> Tensor:
        return self.finish(self.coding(layer, expectation, absorb=absorb))

    def coding(
        self, layer: int, expectation: Expectation, *, absorb: bool = False, residual: bool = True
    ) -> Task[Tensor]:
        """Write or read a layer. Returns its residual, [tokens, width], which is zero where the layer holds no row.

        With `absorb`, the residual is added to the mean in place, and the mean is returned. Without either that or
        `residual`, the result means nothing, and the next layer gets no levels.
        """
        model, chunks = expectation.coder.model, self._chunks(layer)
        missing, history = self.missing(layer), self._levels
        if expectation.surprisal is not None:
            history = torch.cat([surprisal_level(expectation.surprisal), history])
        if chunks:
            keys, values = self.cache.rows(layer, self.start, self.stop)
            layer_slice = LayerSlice(
                keys,
                values,
                units(self.cache, layer, model.channels),
                expectation.mean[chunks.start if expectation.mean_by_chunk else missing :],
                expectation.spread.expand(len(self.bounds) - 1, -1)[chunks.start :],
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
            errors, levels = expectation.mean[:0], history.new_zeros(model.blocks, 0)
        if not (absorb or residual):
            return errors
        self._levels = torch.nn.functional.pad(levels, (missing, 0)) if missing else levels
        if absorb:
            return expectation.mean
        return torch.nn.functional.pad(errors, (0, 0, missing, 0)) if missing else errors

    def over(self, view: Callable[[KVCache], KVCache], streams: Streams, chunks: Sequence[Chunk] = ()) -> "Span":
        """A span that goes the same way, over a view of each cache that this one holds, with streams of its own."""
        inner = copy.copy(self)
        vars(inner).update({name: view(held) for name, held in vars(self).items() if isinstance(held, KVCache)})
        inner._bind(inner.cache, chunks or self.chunks, streams)
        return inner

    @contextlib.contextmanager
    def pieces(self, layer: int, count: int) -> Iterator[Streams]:
        """A layer's streams as `count` pieces each, which the encoder fills in and the decoder reads."""
        pieces: Streams = [[b""] * count for _ in self.chunks]
        for chunk in self._chunks(layer) if self._decoding else ():
            pieces[chunk] = split_pieces(self.streams[chunk][layer], count)
        yield pieces
        for chunk in () if self._decoding else self._chunks(layer):
            self.streams[chunk][layer] = join_pieces(pieces[chunk])

    def code_rows(
        self, layer: int, picked: Tensor, expectation: Expectation, pieces: Streams, piece: int
    ) -> Task[None]:
        """Write or read only some tokens' rows, exactly, and leave their values in the expectation's mean.

        Args:
            picked: Rising indices among the span's tokens, on the CPU.
            piece: Which of each chunk's `pieces` holds them.
        """
        if not len(picked):
            return
        ends = torch.searchsorted(picked, torch.tensor(self.bounds) - self.start)
        chunks = ends.diff().nonzero()[:, 0].tolist()
        at = picked.to(self.device, non_blocking=True)
        rows = at + (self.start - self.cache.first(layer))

        def gathered(cache: KVCache) -> KVCache:
            part = only_layer(cache, layer).map(lambda x: as_integers(x).index_select(1, rows).view(x.dtype))
            part.tokens, part.start = self.tokens[picked], 0
            return part

        inner = self.over(gathered, [[pieces[chunk][piece]] for chunk in chunks], cut(ends.unique().tolist()))
        narrowed = dataclasses.replace(
            expectation, mean=expectation.mean[at], cos=expectation.cos[at], sin=expectation.sin[at]
        )
        expectation.mean[at] = yield from inner.coding(0, narrowed, absorb=True)
        for chunk, (stream,) in zip(chunks, inner.streams, strict=True):
            pieces[chunk][piece] = stream
        if self._decoding:
            for ours, theirs in zip(self.cache.attention[layer].pair, inner.cache.attention[0].pair, strict=True):
                as_integers(ours).index_copy_(1, rows, as_integers(theirs))

    def _chunks(self, layer: int) -> range:
        """Those in which a layer holds any row."""
        return range(sum(stop <= self.cache.first(layer) for stop in self.bounds[1:]), len(self.bounds) - 1)

    def _rows(self, layer: int, chunk: int) -> tuple[Tensor, Tensor]:
        return self.cache.rows(layer, self.bounds[chunk], self.bounds[chunk + 1])


LayerCoder = Callable[[Span, int], Task[None]]


def join_pieces(pieces: Sequence[bytes | memoryview]) -> bytes | memoryview:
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
    """Just the two parts that a predictor models, as "keys" and "values"."""
    names = dict(zip(("keys", "values"), rows.pair_names, strict=True))
    scales = {name: rows.scales[own] for name, own in names.items() if own in rows.scales}
    return rows_of(dict(zip(names, rows.pair, strict=True)), scales, rows.window, rows.ggml)


def only_layer(cache: KVCache, layer: int) -> KVCache:
    view = copy.copy(cache)
    view.layers = [predicted_rows(cache.attention[layer])]
    return view


def units(cache: KVCache, layer: int, channels: Tensor) -> Tensor:
    """What the elements of these channels are multiplied by."""
    rows = cache.attention[layer]
    if not rows.scales:
        return constant(1.0, channels.shape, channels.device)
    scales = (tuple(rows.scales[name].tolist()) if name in rows.scales else (1.0,) for name in rows.pair_names)
    return _units(channels, *((own, len(part), part.shape[2]) for own, part in zip(scales, rows.pair, strict=True)))


@functools.lru_cache(512)
def _units(channels: Tensor, *parts: tuple[tuple[float, ...], int, int]) -> Tensor:
    """Each part is its scales, its heads and their width."""
    each = [
        torch.tensor(scales, dtype=torch.float32).expand(heads).repeat_interleave(dim) for scales, heads, dim in parts
    ]
    return torch.cat(each).to(channels.device)[channels].clamp(2.0**-20, 2.0**20)


@functools.lru_cache(128)
def constant(value: float, shape: tuple[int, ...], device: torch.device) -> Tensor:
    """A float32 tensor that is only read. It is kept, since on a GPU filling one takes a launch."""
    return torch.full(shape, value, dtype=torch.float32, device=device)


def surprisal_level(surprisal: Tensor) -> Tensor:
    """int32 [1, tokens]: the logarithm of 4 bits more than the surprisal, in 256ths of an octave from 8."""
    return ((surprisal + 4.0).view(torch.int32)[None] >> 15) - (130 << 8)


def lanes_for(channels: int) -> int:
    """A wide layer has more lanes, so that a GPU has enough to do."""
    return min(max(1 << (channels // _CHANNELS_PER_LANE).bit_length() >> 1, BLOCK), MAX_LANES)


def pack(kernels: Kernels, parts: Sequence[Tensor]) -> list[bytes]:
    """A stream for each part, with no prediction. A part with no rows has an empty one."""
    filled = [part for part in parts if part.numel()]
    streams = iter(kernels.pack(filled) if filled else ())
    return [next(streams) if part.numel() else b"" for part in parts]


def unpack(kernels: Kernels, streams: Sequence[bytes | memoryview], parts: Sequence[Tensor]) -> Intact:
    filled = [index for index, part in enumerate(parts) if part.numel()]
    if len(streams) != len(parts):
        return False
    return not filled or kernels.unpack([streams[index] for index in filled], [parts[index] for index in filled])
