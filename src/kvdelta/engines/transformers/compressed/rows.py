"""One sequence whose older tokens stay compressed during generation.

A forward pass calls `begin`, and then `layer` for each attention layer in order. The whole uncompressed cache never
exists. The most recent tokens are an uncompressed *tail*. When it is long enough, the pass *seals* its older part.
"""

import copy
import dataclasses
import functools
import threading
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from kvdelta import arrays
from kvdelta.arrays import CPU
from kvdelta.arrays.tensors import as_tensor
from kvdelta.cache import KVCache, Provenance, assemble, worst
from kvdelta.codec import encoder_of
from kvdelta.engines.transformers.compressed.chunks import Expansion, Form, HeldChunk, InPlace, Pair, pairs_of
from kvdelta.engines.transformers.compressed.in_place import Older
from kvdelta.engines.transformers.compressed.sealing import Rate, Sealing
from kvdelta.engines.transformers.compressed.sizes import RECENT, SEALED_AT_ONCE
from kvdelta.errors import CacheError
from kvdelta.format import frame
from kvdelta.format.contents import Contents
from kvdelta.format.frame import SINKS, Frame, Header
from kvdelta.predictors.base import Predictor
from kvdelta.predictors.lossy.fixed import Fixed
from kvdelta.store.snapshots import rows_only

IN_PLACE_TOKENS = 32  # A longer pass, such as a prefill, is quicker if each layer is expanded.


class LayerRows(NamedTuple):
    """A layer's rows in one pass."""

    length: int
    sealed: int  # Where the tail starts after the pass.
    recent: Pair  # The plain rows, which end with the pass's own.
    expand: Callable[[], Pair]  # Returns all the rows, which are valid until another layer is expanded.
    # If attention can read the rows before `recent` in place, these are the exact sinks and the codes after them.
    sinks: list[Pair]
    older: Sequence[Older]


@dataclass
class _Pass:
    """A forward pass in progress. Its changes take effect only when its last layer has run."""

    tokens: Tensor
    expansion: Expansion
    in_place: InPlace | None
    sealing: Sealing | None
    sealed: int
    tails: list[Pair] = field(default_factory=list)
    thread: threading.Thread = field(default_factory=threading.current_thread)


class CompressedRows:
    """The keys and values of a sequence: coded chunks up to `sealed`, and plain tails from there on."""

    def __init__(self, form: Form) -> None:
        self.form, self.tokens = form, torch.zeros(0, dtype=torch.int64)
        self.provenance: Provenance = form.codec.rung.provenance
        self._chunks: tuple[HeldChunk, ...] = ()
        self.tails = self._no_rows()  # For each layer, the plain rows after the last chunk.
        self._quantised = 0  # The rows before this position have already been through a lossy chunk.
        self._rate = Rate()
        self._in_place: InPlace | None = None
        self._in_place_chunks: tuple[HeldChunk, ...] = ()  # The chunks that `_in_place` was prepared from.
        self._pass: _Pass | None = None

    def __len__(self) -> int:
        return len(self.tokens)

    @property
    def sealed(self) -> int:
        return self._chunks[-1].chunk.stop if self._chunks else 0

    @property
    def in_place(self) -> InPlace | None:
        if self._in_place_chunks is not self._chunks:
            self._in_place, self._in_place_chunks = self.form.in_place(self._chunks, self.tokens), self._chunks
        return self._in_place

    @property
    def is_entropy_coded(self) -> bool:
        """Whether any chunk after the sinks is entropy-coded, so that every pass must decode it."""
        return any(held.chunk.stop > SINKS and not held.is_fixed for held in self._chunks)

    @property
    def nbytes(self) -> int:
        held = sum(part.nbytes for rows in self.tails for part in rows) + self.tokens.nbytes
        held += sum(each.chunk.size for each in self._chunks)
        if self.in_place:
            return held + sum(part.nbytes for chunk in self.in_place.sinks for pair in chunk for part in pair)
        predictor = encoder_of(self.form.codec).loader.load(self.form.codec.prediction).method
        between_layers = predictor.bytes_between_layers if isinstance(predictor, Predictor) else 0
        return held + len(self) * self.form.row_bytes + self.sealed * between_layers

    @property
    def profiles(self) -> list[str | None]:
        return list({self.form.codec.profile, *(held.prediction.profile for held in self._chunks)})

    def contents(self, start: int, stop: int, with_windows: bool = False) -> Contents:
        described = self.form.contents(start, stop, with_windows)
        return dataclasses.replace(described, provenance=self.provenance, quantised=min(self._quantised, stop))

    def length_at(self, layer: int) -> int:
        """Return a layer's number of tokens. During a pass, the layers that have already run include the new tokens."""
        current = self._own_pass()
        return len(current.tokens) if current and layer < len(current.tails) else len(self)

    def abandon(self) -> bool:
        """Forget a pass that this thread left unfinished, and return whether there was one."""
        if interrupted := self._own_pass() is not None:
            self._pass = None
        return interrupted

    def begin(self, new_tokens: Tensor) -> None:
        """Start a pass, which also seals the older part of the tail if that has grown long enough."""
        tokens, self._pass = torch.cat([self.tokens, new_tokens]), None
        sealed, sealing = max((len(tokens) - RECENT) // SEALED_AT_ONCE * SEALED_AT_ONCE, self.sealed), None
        if sealed > self.sealed:
            sealing = Sealing(self.form, tokens, self.sealed, sealed, self._quantised, self._rate)
        in_place = self.in_place if len(new_tokens) <= IN_PLACE_TOKENS else None
        self._pass = _Pass(tokens, Expansion(self.form, self._chunks, tokens), in_place, sealing, sealed)

    def layer(self, index: int, new: Pair | None) -> LayerRows | None:
        """Append a layer's new rows, and return what its attention reads. For a plain sliding layer both are None."""
        current = self._own_pass()
        if current is None or index != len(current.tails):
            raise CacheError(
                "The layers did not run once each and in order. If two threads use this cache at once, give each a "
                "copy. If the model runs so, use a DynamicCache."
            )
        recent = self._appended(index, new, len(current.tokens) - len(self)) if new else None
        tail = recent or self.tails[index]
        if current.sealing:
            current.sealing.layer(index, recent)
            tail = _map_pair(tail, lambda part: part[:, current.sealed - self.sealed :].clone())
        current.tails.append(tail)
        if len(current.tails) == len(self.tails):
            self._commit(current)
        if not recent:
            return None
        sinks, coded = current.in_place or ([], {})
        pairs = [each[index] for each in sinks]
        expand = functools.partial(current.expansion.layer, index, recent)
        return LayerRows(len(current.tokens), current.sealed, recent, expand, pairs, coded.get(index, []))

    def crop(self, length: int) -> None:
        """Keep the first `length` tokens. If that cuts an entropy-coded chunk, its remaining rows become the tail."""
        self._pass = None
        if self.sealed > length:
            self._chunks, self.tails = tuple(x for x in self._chunks if x.chunk.start < length), self._no_rows()
        if self.sealed > length:  # The last chunk that is left straddles the cut.
            self._chunks, last = self._chunks[:-1], self._chunks[-1]
            if last.is_fixed:
                self._chunks += (self.form.cut(last, self.tokens, last.chunk.start, length),)
            else:
                self.tails = pairs_of(self._expand(last))
        self.tails = [_map_pair(tail, lambda part: part[:, : length - self.sealed]) for tail in self.tails]
        self.tokens, self._quantised = self.tokens[:length], min(self._quantised, length)

    def take(self, stored: Frame, stop: int, with_windows: bool) -> None:
        """Append a stored frame of one chunk, up to `stop`.

        It is decoded only to turn exact rows into this cache's fixed-width codes, or to cut it at `stop`.
        """
        contents, held = stored.header.contents, HeldChunk(stored.header.prediction, stored.chunk(0), with_windows)
        if contents.row_layout() != self.form.empty.row_layout() or contents.scales:
            raise CacheError("The store holds these tokens with other layers than this model's. Use another namespace.")
        self._append_frames(self._encode(self._tail(), self.sealed))
        if encoder_of(self.form.codec).loader.device_for(held.prediction, self.form.device) == CPU:
            self.form = dataclasses.replace(self.form, device=CPU)  # All chunks decode in one buffer.
        self.tails, self.tokens = self._no_rows(), torch.cat([self.tokens, as_tensor(stored.tokens)])
        self.provenance = worst(self.provenance, contents.provenance)
        self._quantised = max(self._quantised, contents.quantised)
        is_unquantised = contents.quantised <= contents.start and contents.stop > SINKS
        if is_unquantised and self.form.codec.prediction.quantiser == Fixed.name:
            rows = self._expand(held).slice(contents.start, stop)
            self._append_frames(self._encode(rows, contents.start))
        else:
            self._chunks += (held,)
        self.crop(stop)

    def frames(self, start: int, whole: Contents) -> Iterator[bytes]:
        """Yield a frame for each chunk from `start` on, and for the tail. `whole` gives the producer that they name."""
        for held in self._chunks:
            first, stop = held.chunk[:2]
            if first < start < stop and not held.is_fixed:
                yield from self._encode(self._expand(held), start, whole)
            elif start < stop:
                chunk = (self.form.cut(held, self.tokens, start, stop) if first < start else held).chunk
                contents = dataclasses.replace(self.contents(*chunk[:2], held.with_windows), producer=whole.producer)
                ids = arrays.of(self.tokens[chunk.start : stop])
                yield b"".join(frame.write(Header(contents, held.prediction), ids, [chunk]))
        yield from self._encode(self._tail(), max(start, self.sealed), whole)

    def copy(self) -> "CompressedRows":
        """Return a copy that shares the chunks and the plain rows, which are never changed in place."""
        other = copy.copy(self)
        other._pass = None
        return other

    def _own_pass(self) -> _Pass | None:
        current = self._pass
        return current if current and current.thread is threading.current_thread() else None

    def _appended(self, index: int, new: Pair, count: int) -> Pair:
        """Return a layer's tail with `count` new rows after it, once their shape and dtype have been checked."""
        parts = []
        for tail, rows in zip(self.tails[index], new, strict=True):
            if rows.shape != (len(tail), count, tail.shape[2]) or rows.dtype != tail.dtype:
                raise CacheError(
                    f"Layer {index} gave {rows.dtype} rows of shape {list(rows.shape)}, which are not the codec's "
                    "model's. Make the codec and the cache for the model that runs, without autocast."
                )
            parts.append(torch.cat([tail, rows.detach().to(tail.device)], 1))
        return parts[0], parts[1]

    def _commit(self, done: _Pass) -> None:
        if done.sealing:
            chunks, self._rate = done.sealing.finish()
            self._extend(chunks)
        self.tokens, self.tails, self._pass = done.tokens, done.tails, None

    def _extend(self, chunks: list[HeldChunk]) -> None:
        self._chunks += tuple(chunks)
        self._quantised = max([self._quantised, *(held.chunk.stop for held in chunks if held.chunk.qp)])

    def _append_frames(self, frames: Iterator[bytes]) -> None:
        self._extend([HeldChunk(each.header.prediction, each.chunk(0)) for each in map(Frame, frames)])

    def _encode(self, rows: KVCache, start: int, whole: Contents | None = None) -> Iterator[bytes]:
        """Code the positions of `rows` from `start` on, as a frame for each chunk."""
        rows.producer = whole.producer if whole else None
        return encoder_of(self.form.codec).chunk_frames(rows, frame.cut(frame.chunk_bounds(start, rows.stop)))

    def _expand(self, held: HeldChunk) -> KVCache:
        rows = rows_only(self.form.expand(held, self.tokens))
        rows.provenance, rows.quantised = self.provenance, min(self._quantised, rows.stop)
        return rows

    def _tail(self) -> KVCache:
        parts = [arrays.of(part) for rows in self.tails for part in rows]
        return assemble(self.contents(self.sealed, len(self)), arrays.of(self.tokens[self.sealed :]), parts)

    def _no_rows(self) -> list[Pair]:
        return pairs_of(self.form.overlay(self.form.buffer(0), self.tokens[:0], 0))


def _map_pair(pair: Pair, change: Callable[[Tensor], Tensor]) -> Pair:
    return change(pair[0]), change(pair[1])
