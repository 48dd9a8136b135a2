"""The two directions of a lossless span: writing each layer's streams, and reading them."""

import dataclasses
import itertools
import struct
from collections.abc import Callable, Sequence

import numpy as np

from kvdelta import arrays
from kvdelta.arrays import FP32, Array
from kvdelta.cache import KVCache
from kvdelta.codec.estimate import least_static_bytes
from kvdelta.format.frame import CUT_CHANNELS, Chunk, damaged
from kvdelta.kernels.elements import as_integers
from kvdelta.kernels.interface import BLOCK, MAX_LANES, Bytes, Kernels, LayerSlice, Observation, Stream
from kvdelta.kernels.tasks import Task, call, together
from kvdelta.predictors.span import IN_PLACE, Expectation, LayerCoder, Span, lanes_for, only_layer

# A stream opens with its lane count over `BLOCK`, or 0 if it is raw, and with the gain on its spread.
_OPENING = struct.Struct("<Bb")
_CUT = 33  # This first byte marks a stream that is cut into runs, each with `BLOCK` lanes.
_MAX_GAIN = 16
_FALLBACK = 0x80  # Added to the first byte if `static` wrote the stream instead of the frame's predictor.


def _amplified(layer_slice: LayerSlice, gains: Sequence[int]) -> LayerSlice:
    """Return the slice with each chunk's spread multiplied by 2 to the power of its gain."""
    if not any(gains):
        return layer_slice
    factors = arrays.to_device(np.array([[2.0**gain] for gain in gains], FP32), layer_slice.spread.device)
    return dataclasses.replace(layer_slice, spread=layer_slice.spread * factors)


def _code_alone(span: Span, layer: int, chunk: int, code: LayerCoder, stream: bytes) -> Task[Bytes]:
    """Write or read one layer of one chunk, as if the cache had no other."""
    inner = span.over(lambda cache: only_layer(cache, layer), [[stream]], [span.chunks[chunk]])
    yield from code(inner, 0)
    return inner.streams[0][0]


class EncodingSpan(Span):
    """A span that reads the cache's rows and writes their streams."""

    def __init__(self, kernels: Kernels, cache: KVCache, chunks: Sequence[Chunk], cuts: bool) -> None:
        super().__init__(kernels, cache, chunks)
        self._cuts = cuts
        self._notes: dict[tuple[int, int], bytes] = {}

    def note(self, layer: int, size: int, describe: Callable[[Array, Array], Array]) -> Array:
        notes = arrays.full((len(self.streams), size), 0, np.uint8, self.device)
        for chunk in self._chunks(layer):
            notes[chunk] = describe(*self.cache.attention[layer].readable(*self._rows(layer, chunk)))
        notes = arrays.to_host(notes)
        self._notes = {(layer, chunk): note.tobytes() for chunk, note in enumerate(notes)}
        return notes

    def with_fallback(self, layer: int, static: LayerCoder, coding: Task[object]) -> Task[None]:
        yield from coding
        yield from self.all_of(self._try_static(layer, chunk, static) for chunk in self._chunks(layer))

    def _try_static(self, layer: int, chunk: int, static: LayerCoder) -> Task[None]:
        """Replace a chunk's stream with `static`'s if that is smaller, or if the predictor wrote none."""
        ours = self.streams[chunk][layer]
        if not ours or len(ours) >= (yield from least_static_bytes(self.kernels, *self._rows(layer, chunk))):
            theirs = yield from _code_alone(self, layer, chunk, static, b"")
            if not ours or len(theirs) < len(ours):
                self.streams[chunk][layer] = bytes([theirs[0] + _FALLBACK]) + theirs[1:]

    def _transfer(
        self, layer: int, chunks: range, layer_slice: LayerSlice, expectation: Expectation
    ) -> Task[Observation]:
        coder, gains = expectation.coder, [expectation.gains[0]] * len(chunks)
        cut = self._cuts and not layer_slice.ggml and self.cache.attention[layer].shape.channels >= CUT_CHANNELS
        lanes = BLOCK if cut or layer_slice.ggml else lanes_for(len(coder.model.channels))
        if len(expectation.gains) > 1:
            trials = [
                coder.encode(_amplified(dataclasses.replace(layer_slice, absorb=False), [gain]), lanes, cut)[0]
                for gain in expectation.gains
            ]
            gains = [
                min(zip(map(len, sizes), expectation.gains, strict=True))[1] for sizes in zip(*trials, strict=True)
            ]
        streams, seen = yield from call(coder.encode, _amplified(layer_slice, gains), lanes, cut)
        row_bytes = layer_slice.keys[:, 0].nbytes + layer_slice.values[:, 0].nbytes
        for chunk, gain, stream, (first, last) in zip(
            chunks, gains, streams, itertools.pairwise(layer_slice.bounds), strict=True
        ):
            note = self._notes.get((layer, chunk), b"")
            if len(note) + len(stream) < (last - first) * row_bytes:
                parts = [_OPENING.pack(_CUT if cut else lanes // BLOCK, gain), note, stream]
            else:
                parts = [
                    _OPENING.pack(0, gain),
                    *(arrays.to_host(as_integers(part)).tobytes() for part in self._rows(layer, chunk)),
                ]
            self.streams[chunk][layer] = b"".join(parts)
        return seen


class DecodingSpan(Span):
    """A span that reads streams and writes their rows into the cache."""

    def __init__(self, kernels: Kernels, cache: KVCache, chunks: Sequence[Chunk]) -> None:
        super().__init__(kernels, cache, chunks)
        self._note_sizes: dict[int, int] = {}

    def note(self, layer: int, size: int, describe: Callable[[Array, Array], Array]) -> Array:
        self._note_sizes = {layer: size}
        notes = np.zeros((len(self.streams), size), np.uint8)
        for chunk in self._chunks(layer):
            blocks, _, data = self._open(layer, chunk)
            if blocks:
                notes[chunk] = np.frombuffer(data[:size], np.uint8)
        return notes

    def with_fallback(self, layer: int, static: LayerCoder, coding: Task[object]) -> Task[None]:
        fallbacks = []
        for chunk in self._chunks(layer):
            stream = self.streams[chunk][layer]
            if stream and stream[0] >= _FALLBACK:
                fallbacks.append(_code_alone(self, layer, chunk, static, bytes([stream[0] - _FALLBACK]) + stream[1:]))
                self.streams[chunk][layer] = IN_PLACE
        yield from self.all_of(fallbacks)
        yield from coding

    def copy_if_raw(self, layer: int) -> Task[bool]:
        opened = [(chunk, *self._open(layer, chunk)) for chunk in self._chunks(layer)]
        if any(blocks for _, blocks, _, _ in opened):
            return False
        yield from self.all_of(self._copy_raw(layer, chunk, data) for chunk, _, _, data in opened)
        return True

    def _open(self, layer: int, chunk: int) -> tuple[int, int, Bytes]:
        """Return a stream's first byte, its gain and the rest of its bytes. Raises `FrameError` if malformed."""
        stream = self.streams[chunk][layer]
        if stream is IN_PLACE:
            return 0, 0, stream
        if len(stream) > _OPENING.size:
            blocks, gain = _OPENING.unpack_from(stream)
            data = stream[_OPENING.size :]
            has_valid_lanes = blocks * BLOCK <= MAX_LANES or blocks == _CUT
            is_long_enough = not blocks or len(data) > self._note_sizes.get(layer, 0)
            if has_valid_lanes and is_long_enough and abs(gain) <= _MAX_GAIN:
                return blocks, gain, data
        raise damaged(f"a stream of layer {layer} is malformed")

    def _transfer(
        self, layer: int, chunks: range, layer_slice: LayerSlice, expectation: Expectation
    ) -> Task[Observation]:
        streams: list[Stream | None] = []
        gains, raw = [], []
        for chunk in chunks:
            blocks, gain, data = self._open(layer, chunk)
            gains.append(gain)
            lanes, note = BLOCK if blocks == _CUT else blocks * BLOCK, self._note_sizes.get(layer, 0)
            streams.append(Stream(lanes, data[note:], blocks == _CUT) if blocks else None)
            if not blocks:
                raw.append(self._copy_raw(layer, chunk, data))
        yield from self.all_of(raw)
        intact, seen = yield from call(expectation.coder.decode, _amplified(layer_slice, gains), streams)
        self.require(intact, f"layer {layer} does not decode between tokens {self.start} and {self.stop}")
        return seen

    def _copy_raw(self, layer: int, chunk: int, data: Bytes) -> Task[None]:
        if data is IN_PLACE:
            return
        keys, values = self._rows(layer, chunk)
        if len(data) != keys.nbytes + values.nbytes:
            raise damaged(f"a raw stream of layer {layer} has the wrong length")
        halves = (data[: keys.nbytes], keys), (data[keys.nbytes :], values)
        yield from together(call(self.kernels.place_bytes, *half) for half in halves)
