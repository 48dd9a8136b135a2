"""The chunks of a compressed sequence, and three ways to read them: by chunk, by layer, or in place."""

import dataclasses
import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from torch import Tensor

from kvdelta import arrays
from kvdelta.arrays import Array, Device
from kvdelta.arrays.tensors import as_tensor
from kvdelta.cache import KVCache, assemble
from kvdelta.cache.memory import allocate
from kvdelta.cache.row_digests import row_digest
from kvdelta.codec import Codec, decoder_of, encoder_of
from kvdelta.engines.transformers.compressed.in_place import CodedLayer, Reading
from kvdelta.format.contents import Contents
from kvdelta.format.frame import SINKS, Chunk, Prediction
from kvdelta.kernels.elements import FORMATS
from kvdelta.predictors.lossy.fixed import Fixed

Pair = tuple[Tensor, Tensor]  # Keys and values, each [heads, tokens, head_dim].

_reading = functools.lru_cache(2)(Reading)


def pairs_of(kv: KVCache) -> list[Pair]:
    """Return each layer's keys and values as tensors, which share the cache's memory."""
    return [(as_tensor(layer.pair[0]), as_tensor(layer.pair[1])) for layer in kv.attention]


class HeldChunk(NamedTuple):
    """A coded chunk, with the prediction that decodes it."""

    prediction: Prediction
    chunk: Chunk
    with_windows: bool = False  # A short chunk from a store may also have rows for the plain sliding layers.

    @property
    def is_fixed(self) -> bool:
        """Whether the chunk holds fixed-width codes, which attention can read in place."""
        return self.prediction.quantiser == Fixed.name and self.chunk.qp > 0


@dataclasses.dataclass(frozen=True)
class Form:
    """The shapes of a model's layers, with the codec and the device for their chunks.

    Sliding layers that have a window stay plain, so chunks normally have no rows for them.
    """

    codec: Codec
    empty: Contents  # Describes a cache of no tokens.
    device: Device

    @property
    def row_bytes(self) -> int:
        """The size of one token's keys and values in the widest layer."""
        return max(layer.channels for layer in self.empty.layers) * FORMATS[self.empty.dtype].dtype.itemsize

    def contents(self, start: int, stop: int, with_windows: bool = False) -> Contents:
        """Describe a chunk of the positions from `start` to `stop`."""
        firsts = [stop if layer.window and not with_windows else start for layer in self.empty.layers]
        return self.empty.with_firsts(start, stop, firsts)

    def buffer(self, tokens: int) -> Array:
        """Allocate memory for one layer of this many tokens."""
        return arrays.empty(tokens * self.row_bytes, np.uint8, self.device)

    def overlay(self, buffer: Array, tokens: Tensor, start: int, with_windows: bool = False) -> KVCache:
        """Return a cache whose layers all lie in the same `buffer`, so that only one is valid at a time."""
        contents = self.contents(start, start + len(tokens), with_windows)
        parts = (
            buffer[at : at + slot.nbytes].view(slot.dtype).reshape(slot.shape)
            for keys, values in zip(contents.slots[0::2], contents.slots[1::2], strict=True)
            for at, slot in ((0, keys), (keys.nbytes, values))
        )
        return assemble(contents, arrays.of(tokens), parts)

    def expand(self, held: HeldChunk, tokens: Tensor) -> KVCache:
        """Decode all the layers of one chunk. `tokens` is the whole sequence."""
        start, stop = held.chunk[:2]
        rows = allocate(self.contents(start, stop, held.with_windows), arrays.of(tokens[start:stop]), self.device)
        list(decoder_of(self.codec).chunks(rows, held.prediction, [held.chunk]))
        return rows

    def cut(self, held: HeldChunk, tokens: Tensor, start: int, stop: int) -> HeldChunk:
        """Return the positions from `start` to `stop` of a chunk of fixed-width codes, without quantising again."""
        rows, reading = self.expand(held, tokens), self._reading(held)
        streams = [
            reading.cut(index, held.chunk, start, stop) if layer.count else stream
            for index, (layer, stream) in enumerate(zip(rows.attention, held.chunk.streams, strict=True))
        ]
        return held._replace(chunk=Chunk(start, stop, row_digest(rows, start, stop), streams, held.chunk.qp))

    def in_place(self, chunks: Sequence[HeldChunk], tokens: Tensor) -> "InPlace | None":
        """Prepare chunks for reading in place. Return None unless all after the sinks have fixed-width codes."""
        sinks = list(itertools.takewhile(lambda held: held.chunk.stop <= SINKS and not held.is_fixed, chunks))
        if len(sinks) == len(chunks) or not all(held.is_fixed for held in chunks[len(sinks) :]):
            return None
        runs = [list(run) for _, run in itertools.groupby(chunks[len(sinks) :], lambda x: (x.prediction, x.chunk.qp))]
        layers: dict[int, list[CodedLayer]] = {}
        for index in (index for index, layer in enumerate(self.empty.layers) if not layer.window):
            coded = [self._reading(run[0]).layer(index, [held.chunk for held in run]) for run in runs]
            layers[index] = list(filter(None, coded))
            if len(layers[index]) < len(runs):
                return None
        return InPlace([pairs_of(self.expand(held, tokens)) for held in sinks], layers)

    def _reading(self, held: HeldChunk) -> Reading:
        loader = encoder_of(self.codec).loader
        backend = loader.kernels_for(held.prediction, self.device)
        _, info, quantiser = loader.load(held.prediction, backend)
        return _reading(backend, quantiser, info and info.shapes, held.chunk.qp, held.prediction.stretch)


class InPlace(NamedTuple):
    """What attention reads of the sealed tokens: the exact sinks, and by layer the runs of codes after them."""

    sinks: list[list[Pair]]  # By chunk, and then by layer.
    layers: dict[int, list[CodedLayer]]


class Expansion:
    """Decodes all the chunks one layer at a time, into one buffer. It does nothing until a layer is asked for."""

    def __init__(self, form: Form, chunks: Sequence[HeldChunk], tokens: Tensor) -> None:
        self._form, self._chunks, self._tokens = form, chunks, tokens
        self._decoders: list[Iterator[None]] = []
        self._decoded = -1

    @functools.cached_property
    def _views(self) -> dict[bool, KVCache]:
        """The buffer as a cache without rows for the plain sliding layers, and with them if a chunk has such rows."""
        buffer, kinds = self._form.buffer(len(self._tokens)), {False, *(held.with_windows for held in self._chunks)}
        return {with_windows: self._form.overlay(buffer, self._tokens, 0, with_windows) for with_windows in kinds}

    def layer(self, index: int, recent: Pair) -> Pair:
        """Decode a layer, and put the `recent` rows at its end. The result is valid until the next call."""
        if not 0 <= self._decoded <= index:  # Layers decode only in order, so going back means starting again.
            self._begin()
        for _ in range(self._decoded, index):
            for decoder in self._decoders:
                next(decoder)
        keys, values = self._views[False].attention[index].pair
        self._decoded, whole = index, (as_tensor(keys), as_tensor(values))
        for part, rows in zip(whole, recent, strict=True):
            part[:, part.shape[1] - rows.shape[1] :] = rows
        return whole

    def _begin(self) -> None:
        self._decoders, self._decoded = [], -1
        runs = itertools.groupby(self._chunks, lambda held: (held.prediction, held.with_windows))
        for (prediction, with_windows), run in runs:
            coding = encoder_of(self._form.codec).loader.coding(prediction, self._views[with_windows])
            self._decoders += [coding.layers(coding.decoding(x)) for x in coding.batches(held.chunk for held in run)]
