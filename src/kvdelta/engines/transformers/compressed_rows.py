"""The storage behind `CompressedCache`: one sequence whose older tokens stay compressed during generation.

A forward pass calls `begin`, and then `layer` for each layer in turn. Each call decodes one more layer of every chunk
into a buffer that all layers share, so the whole uncompressed cache never exists. The most recent tokens are an
uncompressed *tail*. When it is long enough, the pass *seals* its older part: it encodes it into chunks, also by layer.
"""

import copy
import itertools
import threading
from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from kvdelta.cache import KVCache, Provenance, Shape, assemble, worst
from kvdelta.cache.memory import allocate
from kvdelta.cache.row_digests import digest_of
from kvdelta.codec import Codec, decoder_of, encoder_of
from kvdelta.codec.loop import Coding
from kvdelta.errors import CacheError
from kvdelta.format import frame
from kvdelta.format.contents import Contents, Layer
from kvdelta.format.frame import CHUNK_TOKENS, SINKS, Chunk, Frame, Header, Prediction
from kvdelta.kernels.elements import FORMAT_OF
from kvdelta.kernels.interface import Sums
from kvdelta.predictors.base import Predictor
from kvdelta.predictors.span import Span

RECENT = 32  # At least this many of the last tokens stay uncompressed.
SEALED_AT_ONCE = 128
_RATE_TOLERANCE = 0.03

Rows = tuple[Tensor, Tensor]


@dataclass
class _Pass:
    tokens: Tensor
    view: KVCache  # All of its layers alias the one buffer, so only the current layer is valid.
    coding: Coding
    decoders: list[Iterator[None]]
    encoders: list[tuple[Span, Iterator[None], list[Sums]]]
    sealed: int
    tails: list[Rows] = field(default_factory=list)
    thread: threading.Thread = field(default_factory=threading.current_thread)


class CompressedRows:
    def __init__(self, codec: Codec, shapes: tuple[Shape, ...], dtype: torch.dtype, device: torch.device) -> None:
        self._codec, self._shapes, self._dtype = codec, shapes, dtype
        self._device = encoder_of(codec).loader.device_for(codec.prediction, device)
        self._buffer = torch.empty(0, dtype=dtype, device=self._device)
        self.tokens = torch.zeros(0, dtype=torch.int64)
        self.provenance: Provenance = codec.rung.provenance
        self._chunks: list[tuple[Prediction, Chunk]] = []
        self._tails = self._no_rows()  # For each layer, the plain rows after the last chunk.
        self._quantised = 0
        # For rate control: the quantisation parameter, and the bits and the elements in the lossy chunks so far.
        self._qp, self._spent, self._values = 0, 0, 0
        self._pass: _Pass | None = None

    def __len__(self) -> int:
        return len(self.tokens)

    @property
    def sealed(self) -> int:
        return self._chunks[-1][1].stop if self._chunks else 0

    @property
    def nbytes(self) -> int:
        predictor = encoder_of(self._codec).loader.load(self._codec.prediction).method
        between_layers = predictor.bytes_between_layers if isinstance(predictor, Predictor) else 0
        plain = sum(part.nbytes for rows in self._tails for part in rows) + self._buffer.nbytes + self.tokens.nbytes
        return plain + sum(chunk.size for _, chunk in self._chunks) + self.sealed * between_layers

    @property
    def profiles(self) -> list[str | None]:
        return list({self._codec.profile, *(prediction.profile for prediction, _ in self._chunks)})

    def contents(self, start: int, stop: int) -> Contents:
        layers = tuple(map(Layer, self._shapes))
        return Contents(
            start, stop, FORMAT_OF[self._dtype].name, layers, self.provenance, quantised=min(self._quantised, stop)
        )

    def length_at(self, layer: int) -> int:
        """The number of tokens in a layer. During a pass, the layers that have already run include the new tokens."""
        current = self._own_pass()
        return len(current.tokens) if current and layer < len(current.tails) else len(self)

    def abandon(self) -> bool:
        """Forget a pass of this thread's that was interrupted, and say whether there was one."""
        if interrupted := self._own_pass() is not None:
            self._pass = None
        return interrupted

    def begin(self, new_tokens: Tensor) -> None:
        tokens, self._pass = torch.cat([self.tokens, new_tokens]), None
        if len(self._buffer) < (needed := len(tokens) * max(shape.channels for shape in self._shapes)):
            self._buffer = self._buffer.new_empty(0)  # Free the old buffer before allocating the new one.
            self._buffer = self._buffer.new_empty(needed + needed // len(tokens) * 64)
        view = self._overlay(self._buffer, tokens, 0)
        decoders = []
        for prediction, group in itertools.groupby(self._chunks, lambda pair: pair[0]):
            coding = encoder_of(self._codec).loader.coding(prediction, view)
            decoders += [coding.layers(coding.decoding(batch)) for batch in coding.batches(c for _, c in group)]
        sealed = max((len(tokens) - RECENT) // SEALED_AT_ONCE * SEALED_AT_ONCE, self.sealed)
        coding = encoder_of(self._codec).loader.coding(self._codec.prediction, view)
        batches = list(coding.batches(self._plan(coding, sealed)))
        longest = max((batch[-1].stop - batch[0].start for batch in batches if batch[0].qp), default=0)
        scratch = self._buffer.new_empty(longest * max(shape.channels for shape in self._shapes))
        encoders = []
        for batch in batches:
            first, last = batch[0].start, batch[-1].stop
            span = coding.encoding(batch, self._overlay(scratch, tokens[first:last], first) if batch[0].qp else None)
            encoders.append((span, coding.layers(span), list[Sums]()))
        self._pass = _Pass(tokens, view, coding, decoders, encoders, sealed)

    def layer(self, index: int, keys: Tensor, values: Tensor) -> Rows:
        """Append a layer's new rows, and return all of its rows as views that are valid only until the next call."""
        current = self._own_pass()
        if current is None or index != len(current.tails):
            raise CacheError(
                "The layers did not run once each and in order. If two threads use this cache at once, give each a "
                "copy. If the model runs so, use a DynamicCache."
            )
        whole = current.view.attention[index].pair
        for part, tail, new in zip(whole, self._tails[index], (keys, values), strict=True):
            if new.shape != part[:, len(self) :].shape or new.dtype != part.dtype:
                raise CacheError(
                    f"Layer {index} gave {new.dtype} rows of shape {list(new.shape)}, which are not the codec's "
                    "model's. Make the codec and the cache for the model that runs, without autocast."
                )
            part[:, self.sealed : len(self)], part[:, len(self) :] = tail, new.detach()
        for decoder in current.decoders:
            next(decoder)
        for span, encoder, sums in current.encoders:
            next(encoder)
            coded = span.cache.attention[index].pair
            sums.append(current.coding.kernels.checksum(coded, span.cache.stop, span.bounds))
        current.tails.append((whole[0][:, current.sealed :].clone(), whole[1][:, current.sealed :].clone()))
        if len(current.tails) == len(self._shapes):
            self._commit(current)
        return whole

    def crop(self, length: int) -> None:
        """Keep the first `length` tokens. If that cuts a chunk, its remaining rows become the uncompressed tail."""
        self._pass = None
        while self._chunks and self._chunks[-1][1].start >= length:
            self._chunks.pop()
            self._tails = self._no_rows()
        if self.sealed > length:
            rows = self._expand(*self._chunks.pop())
            self._tails = list(zip(rows.keys, rows.values, strict=True))
        kept = length - self.sealed
        self._tails = [(keys[:, :kept], values[:, :kept]) for keys, values in self._tails]
        self.tokens, self._quantised = self.tokens[:length], min(self._quantised, length)

    def take(self, stored: Frame, stop: int) -> None:
        """Append a frame of one chunk that stands alone, up to `stop`, without decoding it unless it is cut."""
        contents = stored.header.contents
        if tuple(layer.shape for layer in contents.layers) != self._shapes or contents.scales:
            raise CacheError("The store holds these tokens with other layers than this model's. Use another namespace.")
        if self.sealed < len(self):
            frames = map(Frame, self._coded(self._tail(), self.sealed))
            self._chunks += [(each.header.prediction, each.chunk(0)) for each in frames]
            self._tails = self._no_rows()
        if (device := encoder_of(self._codec).loader.device_for(stored.header.prediction, self._device)).type == "cpu":
            self._device, self._buffer = device, self._buffer.to(device)  # All chunks decode into the one buffer.
            self._tails = self._no_rows()
        self._chunks.append((stored.header.prediction, stored.chunk(0)))
        self.tokens = torch.cat([self.tokens, stored.tokens])
        self.provenance = worst(self.provenance, contents.provenance)
        self._quantised = max(self._quantised, contents.quantised)
        self.crop(stop)

    def frames(self, start: int, whole: Contents) -> Iterator[bytes]:
        """A frame for each chunk from `start` on. `whole` describes the sequence."""
        for prediction, chunk in self._chunks:
            if chunk.start >= start:
                header = Header(whole.narrow(chunk.start, chunk.stop), prediction)
                yield b"".join(frame.write(header, self.tokens[chunk.start : chunk.stop], [chunk]))
            elif chunk.stop > start:
                yield from self._coded(self._expand(prediction, chunk), start, whole)
        yield from self._coded(self._tail(), max(start, self.sealed), whole)

    def _own_pass(self) -> _Pass | None:
        current = self._pass
        return current if current and current.thread is threading.current_thread() else None

    def _coded(self, rows: KVCache, start: int, whole: Contents | None = None) -> Iterator[bytes]:
        rows.producer = whole.producer if whole else None
        return encoder_of(self._codec).chunk_frames(rows, frame.cut(frame.chunk_bounds(start, rows.stop)))

    def _plan(self, coding: Coding, stop: int) -> list[Chunk]:
        bounds = [*range(self.sealed, stop, CHUNK_TOKENS), stop]
        if not coding.quantiser or not self._codec.bits:
            return frame.cut(bounds)
        self._qp = self._qp or coding.quantiser.qp_for(self._codec.bits)
        middle = min(max(self.sealed, SINKS, self._quantised), stop)
        exact, lossy = [b for b in bounds if b < middle], [b for b in bounds if b > middle]
        return frame.cut([*exact, middle]) + frame.cut([middle, *lossy], self._qp)

    def _commit(self, done: _Pass) -> None:
        spent = values = 0
        for span, _, sums in done.encoders:
            for planned, streams, its_sums in zip(span.chunks, span.streams, np.concatenate(sums, 1), strict=True):
                chunk = planned._replace(digest=digest_of(its_sums), streams=streams)
                self._chunks.append((self._codec.prediction, chunk))
                if chunk.qp:
                    self._quantised = chunk.stop
                    spent, values = spent + 8 * chunk.size, values + self.contents(chunk.start, chunk.stop).numel
        self.tokens, self._tails, self._pass = done.tokens, done.tails, None
        self._spent, self._values, bits = self._spent + spent, self._values + values, self._codec.bits
        if values and bits and done.coding.quantiser:
            drift, latest = self._spent / self._values / bits - 1, spent / values / bits - 1
            # Change the step only when the rate has drifted, because chunks with the same step decode in one batch.
            if abs(drift) > _RATE_TOLERANCE and drift * latest > 0:
                self._qp = done.coding.quantiser.correct(self._qp, spent / values, bits * (1 - drift / 4))

    def _expand(self, prediction: Prediction, chunk: Chunk) -> KVCache:
        rows = allocate(self.contents(chunk.start, chunk.stop), self.tokens[chunk.start : chunk.stop], self._device)
        list(decoder_of(self._codec).chunks(rows, prediction, [chunk]))
        return rows

    def _tail(self) -> KVCache:
        parts = [part for rows in self._tails for part in rows]
        return assemble(self.contents(self.sealed, len(self)), self.tokens[self.sealed :], parts)

    def _no_rows(self) -> list[Rows]:
        empty = self._overlay(self._buffer.new_empty(0), self.tokens[:0], 0)
        return list(zip(empty.keys, empty.values, strict=True))

    def _overlay(self, memory: Tensor, tokens: Tensor, start: int) -> KVCache:
        count, keys, values = len(tokens), [], []
        for shape in self._shapes:
            keys.append(memory[: count * shape.key_channels].view(shape.key_heads, count, shape.key_dim))
            values.append(
                memory[count * shape.key_channels : count * shape.channels].view(
                    shape.value_heads, count, shape.value_dim
                )
            )
        return KVCache(tokens, keys, values, start=start)

    def copy(self) -> "CompressedRows":
        """Chunks and plain rows are never changed in place, so a copy shares them."""
        other = copy.copy(self)
        other._chunks, other._buffer, other._pass = list(self._chunks), self._buffer.new_empty(0), None
        return other
