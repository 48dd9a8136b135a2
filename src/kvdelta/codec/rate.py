"""Which tokens are quantised, and with what qp."""

import dataclasses
from collections.abc import Iterator, Sequence

import torch

from kvdelta.cache import KVCache
from kvdelta.cache.row_digests import row_digest
from kvdelta.codec.loop import Coding
from kvdelta.format import frame
from kvdelta.format.frame import SINKS, Chunk, Frame, Lineage, Prediction
from kvdelta.predictors.lossy.base import Quantiser

_PROBED_CHUNKS, _PROBES, _TOLERANCE = 4, 4, 0.025


def encode(coding: Coding, prediction: Prediction, plan: Sequence[Chunk], bits: float) -> Iterator[Chunk]:
    """Rows that came from a lossy frame keep its chunks, or else are kept exactly: none is quantised twice."""
    if not plan or not coding.quantiser:
        return
    cache, start, stop = coding.cache, plan[0].start, plan[-1].stop
    for chunk in _inherited(cache, prediction, start, stop):
        yield chunk
        start = chunk.stop
    middle = min(max(start, SINKS, cache.quantised), stop)
    bounds = sorted({start, middle, *(chunk.stop for chunk in plan if chunk.stop > start)})
    spent = 0
    for chunk in coding.encode(frame.cut(bound for bound in bounds if bound <= middle)):
        yield chunk
        spent += 8 * chunk.size * (chunk.stop <= SINKS)
    if rest := frame.cut(bound for bound in bounds if bound >= middle):
        wanted = max(bits - spent / max(cache.slice(middle, stop).numel(), 1), bits / 2)
        yield from _at_rate(coding, coding.quantiser, rest, bits, wanted)


def lineage_of(cache: KVCache, source: Frame, prefix: KVCache | None) -> Lineage:
    """The chunks that a cache was restored from: its prefix's, if they were coded alike, and then its frame's."""
    prediction, before = source.header.prediction, prefix.lineage if prefix else None
    own = (source.chunk(index).detached() for index in source.holding(cache.start, cache.stop))
    earlier = before.chunks if before and before.prediction == prediction else ()
    return Lineage(prediction, cache.tokens.clone(), cache.start, [*earlier, *own])


def _inherited(cache: KVCache, prediction: Prediction, start: int, stop: int) -> Iterator[Chunk]:
    lineage = cache.lineage
    if (
        not lineage
        or lineage.start != cache.start
        or dataclasses.replace(lineage.prediction, model=prediction.model) != prediction
    ):
        return
    count = min(len(cache), len(lineage.tokens))
    same = cache.start + int(torch.eq(cache.tokens[:count], lineage.tokens[:count]).cumprod(0).sum())
    for chunk in lineage.chunks:
        if (
            chunk.start == start
            and chunk.stop <= min(stop, same)
            and row_digest(cache, start, chunk.stop) == chunk.digest
        ):
            yield chunk
            start = chunk.stop


def _at_rate(coding: Coding, quantiser: Quantiser, chunks: list[Chunk], bits: float, wanted: float) -> Iterator[Chunk]:
    """One qp for all, found by coding a few of them. It depends on sizes alone, so every machine agrees."""
    qp = quantiser.qp_for(bits)
    if quantiser.fitted and not quantiser.fixed_rate:
        probed = chunks[:: -(-len(chunks) // _PROBED_CHUNKS)]
        values = max(sum(coding.cache.slice(chunk.start, chunk.stop).numel() for chunk in probed), 1)
        qp = quantiser.qp_for(wanted)
        for _ in range(_PROBES):
            runs = [probed] if probed == chunks else [[chunk] for chunk in probed]
            coded = [done for run in runs for done in coding.encode(c._replace(qp=qp) for c in run)]
            reached = 8 * sum(chunk.size for chunk in coded) / values
            better = qp if abs(reached - wanted) <= _TOLERANCE * wanted else quantiser.correct(qp, reached, wanted)
            if better == qp and probed == chunks:
                return iter(coded)
            if better == qp:
                break
            qp = better
    return coding.encode(chunk._replace(qp=qp) for chunk in chunks)
