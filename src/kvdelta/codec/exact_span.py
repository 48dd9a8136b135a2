"""The two directions of a lossless span: writing each layer's streams, and reading them."""

import contextlib
import dataclasses
import itertools
import struct
from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor

from kvdelta.cache import KVCache
from kvdelta.codec.estimate import least_static_bytes
from kvdelta.format.frame import Chunk, damaged
from kvdelta.kernels.elements import as_integers
from kvdelta.kernels.interface import BLOCK, MAX_LANES, LayerSlice, Observation, Stream
from kvdelta.predictors.base import SpanCoder
from kvdelta.predictors.span import IN_PLACE, Expectation, Span, lanes_for, only_layer

_OPENING = struct.Struct("<Bb")  # A stream's lanes in blocks, or 0 for raw elements, and its gain.
_MAX_GAIN = 16
_FALLBACK = 0x80  # Added to the first byte of a stream that `static` wrote in a predictor's stead.


def _amplified(layer_slice: LayerSlice, gains: Sequence[int]) -> LayerSlice:
    if not any(gains):
        return layer_slice
    factors = torch.tensor([[2.0**gain] for gain in gains], dtype=torch.float32, device=layer_slice.spread.device)
    return dataclasses.replace(layer_slice, spread=layer_slice.spread * factors)


def _code_alone(span: Span, layer: int, chunk: int, code: SpanCoder, stream: bytes) -> bytes | memoryview:
    """Write or read one layer of one chunk, as if the cache had no other."""
    inner = span.over(lambda cache: only_layer(cache, layer), [[stream]], [span.chunks[chunk]])
    for _ in code(inner):
        pass
    return inner.streams[0][0]


class EncodingSpan(Span):
    def __init__(self, cache: KVCache, chunks: Sequence[Chunk]) -> None:
        super().__init__(cache, chunks)
        self._notes: dict[tuple[int, int], bytes] = {}

    def note(self, layer: int, size: int, describe: Callable[[Tensor, Tensor], Tensor]) -> Tensor:
        notes = torch.zeros(len(self.streams), size, dtype=torch.uint8, device=self.device)
        for chunk in self._chunks(layer):
            notes[chunk] = describe(*self.cache.attention[layer].readable(*self._rows(layer, chunk)))
        self._notes = {(layer, chunk): note.tobytes() for chunk, note in enumerate(notes.cpu().numpy())}
        return notes

    @contextlib.contextmanager
    def fallback(self, layer: int, static: SpanCoder) -> Iterator[None]:
        yield
        for chunk in self._chunks(layer):
            ours = self.streams[chunk][layer]
            if not ours or len(ours) >= least_static_bytes(*self._rows(layer, chunk)):
                theirs = _code_alone(self, layer, chunk, static, b"")
                if not ours or len(theirs) < len(ours):
                    self.streams[chunk][layer] = bytes([theirs[0] + _FALLBACK]) + theirs[1:]

    def _transfer(self, layer: int, chunks: range, layer_slice: LayerSlice, expectation: Expectation) -> Observation:
        coder, gains = expectation.coder, [expectation.gains[0]] * len(chunks)
        lanes = BLOCK if layer_slice.ggml else lanes_for(len(coder.model.channels))
        if len(expectation.gains) > 1:
            trials = [
                coder.encode(_amplified(dataclasses.replace(layer_slice, absorb=False), [gain]), lanes)[0]
                for gain in expectation.gains
            ]
            gains = [
                min(zip(map(len, sizes), expectation.gains, strict=True))[1] for sizes in zip(*trials, strict=True)
            ]
        streams, seen = coder.encode(_amplified(layer_slice, gains), lanes)
        channels = layer_slice.keys[:, 0].nbytes + layer_slice.values[:, 0].nbytes
        for chunk, gain, stream, (first, last) in zip(
            chunks, gains, streams, itertools.pairwise(layer_slice.bounds), strict=True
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
        self._note_sizes = {layer: size}
        notes = torch.zeros(len(self.streams), size, dtype=torch.uint8)
        for chunk in self._chunks(layer):
            lanes, _, data = self._open(layer, chunk)
            if lanes:
                notes[chunk] = torch.frombuffer(bytearray(data[:size]), dtype=torch.uint8)
        return notes.to(self.device)

    @contextlib.contextmanager
    def fallback(self, layer: int, static: SpanCoder) -> Iterator[None]:
        for chunk in self._chunks(layer):
            stream = self.streams[chunk][layer]
            if stream and stream[0] >= _FALLBACK:
                _code_alone(self, layer, chunk, static, bytes([stream[0] - _FALLBACK]) + stream[1:])
                self.streams[chunk][layer] = IN_PLACE
        yield

    def copy_if_raw(self, layer: int) -> bool:
        opened = [(chunk, *self._open(layer, chunk)) for chunk in self._chunks(layer)]
        if any(lanes for _, lanes, _, _ in opened):
            return False
        for chunk, _, _, data in opened:
            self._copy_raw(layer, chunk, data)
        return True

    def _open(self, layer: int, chunk: int) -> tuple[int, int, bytes | memoryview]:
        stream = self.streams[chunk][layer]
        if stream is IN_PLACE:
            return 0, 0, stream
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

    def _transfer(self, layer: int, chunks: range, layer_slice: LayerSlice, expectation: Expectation) -> Observation:
        streams: list[Stream | None] = []
        gains = []
        for chunk in chunks:
            lanes, gain, data = self._open(layer, chunk)
            gains.append(gain)
            streams.append(Stream(lanes, data[self._note_sizes.get(layer, 0) :]) if lanes else None)
            if not lanes:
                self._copy_raw(layer, chunk, data)
        intact, seen = expectation.coder.decode(_amplified(layer_slice, gains), streams)
        if not intact:
            raise damaged(f"layer {layer} does not decode between tokens {self.start} and {self.stop}")
        return seen

    def _copy_raw(self, layer: int, chunk: int, data: bytes | memoryview) -> None:
        if data is IN_PLACE:
            return
        keys, values = map(as_integers, self._rows(layer, chunk))
        if len(data) != keys.nbytes + values.nbytes:
            raise damaged(f"a raw stream of layer {layer} has the wrong length")
        elements = torch.frombuffer(bytearray(data), dtype=keys.dtype)
        keys.copy_(elements[: keys.numel()].view_as(keys))
        values.copy_(elements[keys.numel() :].view_as(values))
