"""Rate control for lossy frames: which tokens are quantised, and with what quantisation parameter (qp)."""

import dataclasses
from collections.abc import Iterator, Sequence

from kvdelta.cache import KVCache
from kvdelta.cache.row_digests import row_digest
from kvdelta.codec.loop import Coding
from kvdelta.codec.segments import Past, SegmentCoding, planned
from kvdelta.format import frame
from kvdelta.format.frame import SINKS, Chunk, Frame, Lineage, Prediction
from kvdelta.predictors.lossy.base import ResidualQuantiser

_PROBED_CHUNKS = 4  # How many chunks are encoded to measure the rate that a qp gives.
_USUAL_TOKENS = 1024  # How long a sequence that may still grow is taken to become, at least.
_SHORT_TURN = 128  # In tokens.
_PROBES = 4  # How many values of qp are tried, at most.
_TOLERANCE = 0.025  # How far the rate may be from the one that is wanted, as a share of it.


def encode(
    coding: Coding, prediction: Prediction, plan: Sequence[Chunk], bits: float, *, may_grow: bool
) -> Iterator[Chunk]:
    """Yield the planned chunks, encoded at about `bits` bits per value.

    The attention sinks stay exact, and the other rows pay for them. No row is quantised twice: rows that came from a
    lossy frame reuse its chunks, or else are kept exactly.

    Args:
        may_grow: Whether later writes may add to the sequence. A short turn then keeps a long one's quality.
    """
    if not plan or not coding.quantiser:
        return
    cache, start, stop = coding.cache, plan[0].start, plan[-1].stop
    for chunk in _reusable_chunks(cache, prediction, start, stop):
        yield chunk
        start = chunk.stop
    exact, rest = _exact_and_rest(cache, plan, start)
    sink_bits = 0
    for chunk in coding.encode(exact):
        yield chunk
        if chunk.stop <= SINKS:
            sink_bits += 8 * chunk.size
    if rest:
        share = min(stop / _USUAL_TOKENS, 1) if may_grow else 1
        wanted = max(bits - share * sink_bits / max(cache.slice(rest[0].start, stop).numel(), 1), bits / 2)
        if may_grow and stop - rest[0].start <= _SHORT_TURN and not coding.quantiser.fixed_rate:
            # Much of so short a chunk is fixed costs, so a search for its rate would end on far too coarse a step.
            yield from coding.encode(chunk._replace(qp=coding.quantiser.qp_for(bits)) for chunk in rest)
        else:
            yield from _at_rate(coding, coding.quantiser, rest, bits, wanted)


def encode_in_segments(coding: SegmentCoding, plan: Sequence[Chunk], bits: float, past: Past | None) -> Iterator[Chunk]:
    """Do as `encode` does for `sequential`, whose step follows from `bits` and its profile alone.

    The chunks continue `past` if they can. With None, no chunk continues another.
    """
    if not plan:
        return
    cache, prediction, start, reused = coding.exact.cache, coding.prediction, plan[0].start, Past()
    for chunk in _reusable_chunks(cache, prediction, start, plan[-1].stop):
        if chunk.reach and (past is None or not reused.leads_to(prediction, chunk)):
            break
        yield chunk
        reused = reused.then(prediction, chunk, cache.ids[start - cache.start : chunk.stop - cache.start])
        start, past = chunk.stop, past and reused
    exact, rest = _exact_and_rest(cache, plan, start)
    yield from coding.exact.encode(exact)
    yield from coding.encode(planned(rest, coding.quantiser.qp_for(bits), prediction, past), past or Past())


def _exact_and_rest(cache: KVCache, plan: Sequence[Chunk], start: int) -> tuple[list[Chunk], list[Chunk]]:
    """Cut the plan from `start` on into the chunks that must stay exact, and those that may be quantised."""
    exact_stop = min(max(start, SINKS, cache.quantised), plan[-1].stop)
    bounds = sorted({start, exact_stop, *(chunk.stop for chunk in plan if chunk.stop > start)})
    return frame.cut(x for x in bounds if x <= exact_stop), frame.cut(x for x in bounds if x >= exact_stop)


def lineage_of(cache: KVCache, source: Frame, prefix: KVCache | None) -> Lineage:
    """Return the chunks that a cache was restored from: its prefix's, if coded alike, and then its frame's."""
    prediction, before = source.header.prediction, prefix.lineage if prefix else None
    own = (source.chunk(index).detached() for index in source.holding(cache.start, cache.stop))
    earlier = before.chunks if before and before.prediction == prediction else ()
    return Lineage(prediction, cache.ids.copy(), cache.start, [*earlier, *own])


def _reusable_chunks(cache: KVCache, prediction: Prediction, start: int, stop: int) -> Iterator[Chunk]:
    """Yield the chunks of the cache's lineage that still hold its exact tokens and rows, from `start` on."""
    lineage = cache.lineage
    if (
        not lineage
        or lineage.start != cache.start
        or dataclasses.replace(lineage.prediction, model=prediction.model) != prediction
    ):
        return
    count = min(len(cache), len(lineage.tokens))
    same = cache.start + int((cache.ids[:count] == lineage.tokens[:count]).cumprod().sum())
    for chunk in lineage.chunks:
        if (
            chunk.start == start
            and chunk.stop <= min(stop, same)
            and row_digest(cache, start, chunk.stop) == chunk.digest
        ):
            yield chunk
            start = chunk.stop


def _at_rate(
    coding: Coding, quantiser: ResidualQuantiser, chunks: list[Chunk], bits: float, wanted: float
) -> Iterator[Chunk]:
    """Encode chunks at the one qp that gives about `wanted` bits per value, found by encoding a few of them.

    The search depends on sizes alone, so every machine finds the same qp.
    """
    qp = quantiser.qp_for(bits)
    if quantiser.fitted and not quantiser.fixed_rate:
        probed = chunks[:: -(-len(chunks) // _PROBED_CHUNKS)]
        qp = last_usable = quantiser.qp_for(wanted)
        for _ in range(_PROBES):
            runs = [probed] if probed == chunks else [[chunk] for chunk in probed]
            coded = [done for run in runs for done in coding.encode(c._replace(qp=qp) for c in run)]
            if not (quantised := [chunk for chunk in coded if chunk.qp]):  # At this step, they would all be noise.
                qp = last_usable
                break
            values = max(sum(coding.cache.slice(chunk.start, chunk.stop).numel() for chunk in quantised), 1)
            reached = 8 * sum(chunk.size for chunk in quantised) / values
            better = qp if abs(reached - wanted) <= _TOLERANCE * wanted else quantiser.correct(qp, reached, wanted)
            if better == qp and probed == chunks:
                return iter(coded)
            if better == qp:
                break
            last_usable, qp = qp, better
    return coding.encode(chunk._replace(qp=qp) for chunk in chunks)
