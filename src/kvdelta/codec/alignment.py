"""Planning chunks for the `sibling` predictor: finding the runs of tokens that a cache shares with reference caches.

Each such run becomes a chunk, which is coded as a delta if that is smaller.
"""

from collections.abc import Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

from kvdelta.arrays import Array
from kvdelta.cache import KVCache
from kvdelta.codec.loop import Coding
from kvdelta.errors import CacheError
from kvdelta.format import frame
from kvdelta.format.frame import CHUNK_TOKENS, Chunk

GRAM = 12  # The shortest run that is worth a chunk of its own.


def grams(tokens: Array) -> NDArray[np.uint64]:
    """Return a hash of the `GRAM` tokens that start at each position."""
    ids = tokens.astype(np.uint64)
    hashes = np.zeros(max(len(ids) - GRAM + 1, 0), np.uint64)
    for offset in range(GRAM):
        hashes = (hashes + ids[offset : offset + len(hashes)]) * np.uint64(0x9E3779B97F4A7C15)
        hashes ^= hashes >> np.uint64(29)
    return hashes


def fits(cache: KVCache, reference: KVCache) -> bool:
    """Whether `reference` has the cache's layers and dtype, and has dropped none of its rows."""
    whole = all(first == reference.start for first in reference.firsts)
    return whole and (cache.shapes, cache.array_dtype) == (reference.shapes, reference.array_dtype)


def plan(part: KVCache, references: Sequence[KVCache]) -> list[Chunk]:
    """Cut `part` into chunks. A chunk with a `reference` has the same tokens as that cache from `reference_at` on."""
    if not all(fits(part, reference) for reference in references):
        raise CacheError("A reference must have the cache's layers and dtype, and all its rows. Choose another.")
    known: dict[int, tuple[KVCache, int]] = {}
    for other in references:
        for offset, gram in enumerate(grams(other.ids).tolist()):
            known.setdefault(gram, (other, offset))
    chunks: list[Chunk] = []
    done = part.start
    # The reference and offset just after the last match. Repeated text matches in several places, so this is tried too.
    following: tuple[KVCache, int] | None = None
    for at, gram in enumerate(grams(part.ids).tolist(), part.start):
        if at < done or gram not in known:
            continue
        ours = part.ids[at - part.start :][:CHUNK_TOKENS]
        options = [
            (_common_length(ours, other.ids[offset:]), other, offset)
            for other, offset in filter(None, (following, known[gram]))
        ]
        length, other, offset = max(options, key=lambda option: option[0])
        if length >= GRAM:
            chunks += frame.cut(frame.chunk_bounds(done, at))
            chunks.append(Chunk(at, at + length, reference_at=other.start + offset, reference=other))
            done, following = at + length, (other, offset + length)
    return chunks + frame.cut(frame.chunk_bounds(done, part.stop))


def _common_length(ours: Array, theirs: Array) -> int:
    count = min(len(ours), len(theirs))
    return int((ours[:count] == theirs[:count]).cumprod().sum())


def encode_smaller(coding: Coding, chunks: Sequence[Chunk]) -> Iterator[Chunk]:
    """Encode each chunk both with its reference and without, and yield the smaller."""
    for batch in coding.batches(chunks):
        alone = coding.encode(Chunk(chunk.start, chunk.stop) for chunk in batch)
        if batch[0].reference is not None:
            yield from (min(pair, key=lambda c: c.size) for pair in zip(alone, coding.encode(batch), strict=True))
        else:
            yield from alone
