"""The loop that encoding and decoding share.

A predictor is given a `Span`, a run of chunks. Layer by layer it says what it expects, and gets the residual back.
Whether the true words were written or read in between is hidden from it, so the two directions cannot drift apart.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from kvdelta.cache import KVCache
from kvdelta.format.frame import Chunk, damaged
from kvdelta.kernels.interface import BLOCK, MAX_LANES, Batch, Coder, Kernels, Observation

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


class Span(ABC):
    """`cache` holds the true rows before `start`, and those of each layer that has been coded."""

    def __init__(self, cache: KVCache, chunks: Sequence[Chunk]) -> None:
        self.cache, self.chunks, self.start, self.stop = cache, chunks, chunks[0].start, chunks[-1].stop
        self.bounds, self.device = [self.start, *(chunk.stop for chunk in chunks)], cache.device
        self.tokens = cache.tokens[self.start - cache.start : self.stop - cache.start]
        self.streams = [list(chunk.streams) or [b""] * len(cache.attention) for chunk in chunks]  # By chunk and layer.
        self._levels = torch.zeros(0, len(self.tokens), dtype=torch.int32, device=self.device)

    @property
    def positions(self) -> Tensor:
        return torch.arange(self.start, self.stop, device=self.device)

    @abstractmethod
    def note(self, layer: int, size: int, describe: Callable[[Tensor, Tensor], Tensor]) -> Tensor:
        """Side information, uint8 [chunks, size], which the encoder gets from each chunk's keys and values.

        A chunk that ends up raw keeps none, and decodes with zeros. So only that chunk's own words may depend on it.
        """

    @abstractmethod
    def _transfer(self, layer: int, chunks: range, batch: Batch, expectation: Expectation) -> Observation: ...

    def copy_if_raw(self, layer: int) -> bool:
        """For a predictor that needs no residual: fill in a layer whose streams are all raw, and say if it was."""
        return False

    def code(self, layer: int, expectation: Expectation, *, absorb: bool = False) -> Tensor:
        """Write or read a layer. Returns its residual, [tokens, width], which is zero where the layer holds no row.

        With `absorb`, the residual is added to the mean in place, and the mean is returned.
        """
        model, chunks = expectation.coder.model, self._chunks(layer)
        missing = min(max(self.cache.first(layer) - self.start, 0), self.stop - self.start)
        history = self._levels
        if expectation.surprisal is not None:
            history = torch.cat([surprisal_level(expectation.surprisal), history])
        if chunks:
            keys, values = self.cache.rows(layer, self.start, self.stop)
            batch = Batch(
                keys,
                values,
                units(self.cache, layer, model.channels),
                expectation.mean[missing:],
                expectation.spread.expand(len(self.bounds) - 1, -1)[chunks.start :],
                expectation.cos[missing:],
                expectation.sin[missing:],
                history[: model.history, missing:],
                [0, *(bound - self.start - missing for bound in self.bounds[chunks.start + 1 :])],
                absorb,
            )
            residual, levels = self._transfer(layer, chunks, batch, expectation)
        else:
            residual, levels = expectation.mean[:0], history.new_zeros(model.blocks, 0)
        self._levels = torch.nn.functional.pad(levels, (missing, 0)) if missing else levels
        if absorb:
            return expectation.mean
        return torch.nn.functional.pad(residual, (0, 0, missing, 0)) if missing else residual

    def _chunks(self, layer: int) -> range:
        """Those in which a layer holds any row."""
        return range(sum(stop <= self.cache.first(layer) for stop in self.bounds[1:]), len(self.bounds) - 1)

    def _rows(self, layer: int, chunk: int) -> tuple[Tensor, Tensor]:
        return self.cache.rows(layer, self.bounds[chunk], self.bounds[chunk + 1])


def units(cache: KVCache, layer: int, channels: Tensor) -> Tensor:
    """What the words of these channels are multiplied by."""
    rows = cache.attention[layer]
    if not rows.scales:
        return torch.ones_like(channels, dtype=torch.float32)
    pairs = (
        (rows.scales.get(name, torch.ones(1)), part) for name, part in zip(rows.pair_names, rows.pair, strict=True)
    )
    each = torch.cat([scale.expand(len(part)).repeat_interleave(part.shape[2]) for scale, part in pairs])
    return each.to(channels.device)[channels].clamp(2.0**-20, 2.0**20)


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


def unpack(kernels: Kernels, streams: Sequence[bytes | memoryview], parts: Sequence[Tensor]) -> None:
    filled = [index for index, part in enumerate(parts) if part.numel()]
    if len(streams) != len(parts) or (
        filled and not kernels.unpack([streams[index] for index in filled], [parts[index] for index in filled])
    ):
        raise damaged("a packed stream does not decode")
