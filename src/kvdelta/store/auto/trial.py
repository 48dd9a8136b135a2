"""Measuring rungs on a store's own chunks, on this host and over its link to the store."""

import contextlib
import time
from collections.abc import Iterable, Sequence

from kvdelta.cache import KVCache
from kvdelta.codec import Codec
from kvdelta.errors import CacheError
from kvdelta.kernels import threads
from kvdelta.store.auto import sampling
from kvdelta.store.auto.choice import Option
from kvdelta.store.chunks import ChunkStorage
from kvdelta.store.entry import Entry
from kvdelta.store.frames import fetch_frame

_REPEATS = 2


def seconds_per_byte(storage: ChunkStorage, entries: Sequence[Entry]) -> float:
    """Time the fetching and checking of chunks, from whichever tier has them."""
    size, began = 0, time.perf_counter()
    for entry in entries:
        with contextlib.suppress(*sampling.UNREADABLE):
            fetch_frame(storage, entry)
            size += entry.size
    return (time.perf_counter() - began) / max(size, 1)


def measure(codec: Codec, caches: Iterable[KVCache], link: float, thread_count: int) -> tuple[Option, float]:
    """Measure a codec on some caches, and return its option and its stored bytes for each raw byte.

    `link` is the seconds that it takes to fetch a byte.
    """
    size, raw, tokens, seconds = 0, 0, 0, 0.0
    for kv in caches:
        blob = codec.compress(kv)
        with threads.using(thread_count):
            seconds += min(_decode_seconds(codec, blob) for _ in range(_REPEATS))
        size, raw, tokens = size + len(blob), raw + kv.nbytes, tokens + len(kv)
    if not raw:
        raise CacheError("There are no rows to measure a rung on.")
    rung = codec.prediction.predictor
    return Option(rung, codec.profile, size / tokens, seconds / tokens, link * size / tokens), size / raw


def _decode_seconds(codec: Codec, blob: bytes) -> float:
    began = time.perf_counter()
    codec.decompress(blob)
    return time.perf_counter() - began
