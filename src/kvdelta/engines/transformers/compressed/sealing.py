"""Coding a sequence's older plain rows into chunks during a forward pass, as each layer goes by."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from torch import Tensor

from kvdelta.arrays.tensors import as_tensor
from kvdelta.cache.row_digests import digest_of
from kvdelta.codec import encoder_of
from kvdelta.engines.transformers.compressed.chunks import Form, HeldChunk, Pair
from kvdelta.format import frame
from kvdelta.format.frame import CHUNK_TOKENS, SINKS, Chunk
from kvdelta.kernels.interface import Sums
from kvdelta.predictors.span import Span

_RATE_TOLERANCE = 0.03


class Rate(NamedTuple):
    """The state of rate control: the quantisation parameter, and the bits and values in the lossy chunks so far."""

    qp: int = 0
    spent: int = 0
    values: int = 0


class Sealing:
    """Codes the positions from `start` to `stop`.

    Rows before `quantised` came from lossy chunks, so they are coded exactly and lose no more.
    """

    def __init__(self, form: Form, tokens: Tensor, start: int, stop: int, quantised: int, rate: Rate) -> None:
        self._form, self._rate, codec = form, rate, form.codec
        self._view = form.overlay(form.buffer(stop - start), tokens[start:stop], start)
        self._coding = coding = encoder_of(codec).loader.coding(codec.prediction, self._view)
        batches = list(coding.batches(self._plan(start, stop, quantised)))
        scratch = form.buffer(max((each[-1].stop - each[0].start for each in batches if each[0].qp), default=0))
        self._encoders: list[tuple[Span, Iterator[None], list[Sums]]] = []
        for batch in batches:
            first, last = batch[0].start, batch[-1].stop
            span = coding.encoding(batch, form.overlay(scratch, tokens[first:last], first) if batch[0].qp else None)
            self._encoders.append((span, coding.layers(span), []))

    def layer(self, index: int, rows: Pair | None) -> None:
        """Code the next layer. `rows` begin at `start`, and are None for a plain sliding layer."""
        if rows:
            for part, new in zip(self._view.attention[index].pair, rows, strict=True):
                as_tensor(part).copy_(new[:, : part.shape[1]])
        for span, encoder, sums in self._encoders:
            next(encoder)
            sums.append(self._coding.kernels.checksum(span.cache.attention[index].pair, span.cache.stop, span.bounds))

    def finish(self) -> tuple[list[HeldChunk], Rate]:
        """Return the chunks once every layer has been coded, and the rate control's state for the next ones."""
        chunks = [
            planned._replace(digest=digest_of(its_sums), streams=streams)
            for span, _, sums in self._encoders
            for planned, streams, its_sums in zip(span.chunks, span.streams, np.concatenate(sums, 1), strict=True)
        ]
        return [HeldChunk(self._form.codec.prediction, chunk) for chunk in chunks], self._next_rate(chunks)

    def _plan(self, start: int, stop: int, quantised: int) -> list[Chunk]:
        """Cut the positions into chunks: exact ones for the sinks and the rows already quantised, then lossy ones."""
        bounds = [*range(start, stop, CHUNK_TOKENS), stop]
        quantiser, bits = self._coding.quantiser, self._form.codec.bits
        if not quantiser or not bits:
            return frame.cut(bounds)
        self._rate = self._rate._replace(qp=self._rate.qp or quantiser.qp_for(bits))
        middle = min(max(start, SINKS, quantised), stop)
        exact, lossy = [b for b in bounds if b < middle], [b for b in bounds if b > middle]
        return frame.cut([*exact, middle]) + frame.cut([middle, *lossy], self._rate.qp)

    def _next_rate(self, chunks: list[Chunk]) -> Rate:
        spent = sum(8 * chunk.size for chunk in chunks if chunk.qp)
        values = sum(self._form.contents(chunk.start, chunk.stop).numel for chunk in chunks if chunk.qp)
        rate = Rate(self._rate.qp, self._rate.spent + spent, self._rate.values + values)
        if not (values and (bits := self._form.codec.bits) and (quantiser := self._coding.quantiser)):
            return rate
        drift, latest = rate.spent / rate.values / bits - 1, spent / values / bits - 1
        # Change the step only when the rate has drifted, because chunks with the same step decode in one batch.
        if abs(drift) > _RATE_TOLERANCE and drift * latest > 0:
            return rate._replace(qp=quantiser.correct(rate.qp, spent / values, bits * (1 - drift / 4)))
        return rate
