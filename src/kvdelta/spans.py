"""The loop that encoding and decoding share.

A predictor is given a `Span`, a run of chunks. Layer by layer it says what it expects, and gets the residual back.
Whether the true words were written or read in between is hidden from it, so the two directions cannot drift apart.
"""

import dataclasses
import itertools
import struct
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from kvdelta.cache import KVCache
from kvdelta.frame import Chunk, damaged
from kvdelta.kernels.interface import BLOCK, MAX_LANES, Batch, Coder, Observation, Stream
from kvdelta.kernels.words import as_integers

_CHANNELS_PER_LANE = 6  # A lane costs 3 bytes, and more of them decode faster.
_OPENING = struct.Struct("<Bb")  # A stream's lanes in blocks, or 0 for raw words, and its gain.
_MAX_GAIN = 16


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
        self.streams = [list(chunk.streams) or [b""] * len(cache.keys) for chunk in chunks]  # By chunk and layer.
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
    if cache.key_scales is None or cache.value_scales is None:
        return torch.ones_like(channels, dtype=torch.float32)
    pairs = ((cache.key_scales[layer], cache.keys[layer]), (cache.value_scales[layer], cache.values[layer]))
    each = torch.cat([scale.expand(len(part)).repeat_interleave(part.shape[2]) for scale, part in pairs])
    return each.to(channels.device)[channels].clamp(2.0**-20, 2.0**20)


def surprisal_level(surprisal: Tensor) -> Tensor:
    """int32 [1, tokens]: the logarithm of 4 bits more than the surprisal, in 256ths of an octave from 8."""
    return ((surprisal + 4.0).view(torch.int32)[None] >> 15) - (130 << 8)


def lanes_for(channels: int) -> int:
    """A wide layer has more lanes, so that a GPU has enough to do."""
    return min(max(1 << (channels // _CHANNELS_PER_LANE).bit_length() >> 1, BLOCK), MAX_LANES)


def _amplified(batch: Batch, gains: Sequence[int]) -> Batch:
    if not any(gains):
        return batch
    factors = torch.tensor([[2.0**gain] for gain in gains], dtype=torch.float32, device=batch.spread.device)
    return dataclasses.replace(batch, spread=batch.spread * factors)


class EncodingSpan(Span):
    def __init__(self, cache: KVCache, chunks: Sequence[Chunk]) -> None:
        super().__init__(cache, chunks)
        self._notes: dict[tuple[int, int], bytes] = {}

    def note(self, layer: int, size: int, describe: Callable[[Tensor, Tensor], Tensor]) -> Tensor:
        notes = torch.zeros(len(self.streams), size, dtype=torch.uint8, device=self.device)
        for chunk in self._chunks(layer):
            notes[chunk] = describe(*self._rows(layer, chunk))
        self._notes = {(layer, chunk): note.tobytes() for chunk, note in enumerate(notes.cpu().numpy())}
        return notes

    def _transfer(self, layer: int, chunks: range, batch: Batch, expectation: Expectation) -> Observation:
        coder, gains = expectation.coder, [expectation.gains[0]] * len(chunks)
        lanes = lanes_for(len(coder.model.channels))
        if len(expectation.gains) > 1:
            trials = [
                coder.encode(_amplified(dataclasses.replace(batch, absorb=False), [gain]), lanes)[0]
                for gain in expectation.gains
            ]
            gains = [
                min(zip(map(len, sizes), expectation.gains, strict=True))[1] for sizes in zip(*trials, strict=True)
            ]
        streams, seen = coder.encode(_amplified(batch, gains), lanes)
        channels = batch.keys[:, 0].nbytes + batch.values[:, 0].nbytes
        for chunk, gain, stream, (first, last) in zip(
            chunks, gains, streams, itertools.pairwise(batch.bounds), strict=True
        ):
            note = self._notes.get((layer, chunk), b"")
            if len(note) + len(stream) < (last - first) * channels:
                parts = [_OPENING.pack(lanes // BLOCK, gain), note, stream]
            else:
                parts = [
                    _OPENING.pack(0, gain),
                    *(as_integers(part).cpu().numpy().tobytes() for part in self._rows(layer, chunk)),
                ]
            self.streams[chunk][layer] = b"".join(parts)
        return seen


class DecodingSpan(Span):
    def __init__(self, cache: KVCache, chunks: Sequence[Chunk]) -> None:
        super().__init__(cache, chunks)
        self._note_sizes: dict[int, int] = {}

    def note(self, layer: int, size: int, describe: Callable[[Tensor, Tensor], Tensor]) -> Tensor:
        self._note_sizes[layer] = size
        notes = torch.zeros(len(self.streams), size, dtype=torch.uint8)
        for chunk in self._chunks(layer):
            lanes, _, data = self._open(layer, chunk)
            if lanes:
                notes[chunk] = torch.frombuffer(bytearray(data[:size]), dtype=torch.uint8)
        return notes.to(self.device)

    def copy_if_raw(self, layer: int) -> bool:
        opened = [(chunk, *self._open(layer, chunk)) for chunk in self._chunks(layer)]
        if any(lanes for _, lanes, _, _ in opened):
            return False
        for chunk, _, _, data in opened:
            self._copy_raw(layer, chunk, data)
        return True

    def _open(self, layer: int, chunk: int) -> tuple[int, int, bytes | memoryview]:
        stream = self.streams[chunk][layer]
        if len(stream) > _OPENING.size:
            blocks, gain = _OPENING.unpack_from(stream)
            data = stream[_OPENING.size :]
            if (
                blocks * BLOCK <= MAX_LANES
                and abs(gain) <= _MAX_GAIN
                and (not blocks or len(data) > self._note_sizes.get(layer, 0))
            ):
                return blocks * BLOCK, gain, data
        raise damaged(f"a stream of layer {layer} is malformed")

    def _transfer(self, layer: int, chunks: range, batch: Batch, expectation: Expectation) -> Observation:
        streams: list[Stream | None] = []
        gains = []
        for chunk in chunks:
            lanes, gain, data = self._open(layer, chunk)
            gains.append(gain)
            streams.append(Stream(lanes, data[self._note_sizes.get(layer, 0) :]) if lanes else None)
            if not lanes:
                self._copy_raw(layer, chunk, data)
        intact, seen = expectation.coder.decode(_amplified(batch, gains), streams)
        if not intact:
            raise damaged(f"layer {layer} does not decode between tokens {self.start} and {self.stop}")
        return seen

    def _copy_raw(self, layer: int, chunk: int, data: bytes | memoryview) -> None:
        keys, values = map(as_integers, self._rows(layer, chunk))
        if len(data) != keys.nbytes + values.nbytes:
            raise damaged(f"a raw stream of layer {layer} has the wrong length")
        words = torch.frombuffer(bytearray(data), dtype=keys.dtype)
        keys.copy_(words[: keys.numel()].view_as(keys))
        values.copy_(words[keys.numel() :].view_as(values))
