"""Measuring rungs on a store's own chunks, on this host and over its link to the store."""

import functools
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
_RUN_TOKENS = 1024  # A restore decodes several chunks in one call, which lets all its threads work.


def seconds_per_byte(storage: ChunkStorage, entries: Sequence[Entry]) -> float:
    """Time the fetching and checking of chunks, from whichever tier has them, as many at once as a restore does."""

    def fetch(entry: Entry) -> int:
        try:
            fetch_frame(storage, entry)
        except sampling.UNREADABLE:
            return 0
        return entry.size

    began = time.perf_counter()
    size = sum(storage.backend.together([functools.partial(fetch, entry) for entry in entries]))
    return (time.perf_counter() - began) / max(size, 1)


def measure(
    codec: Codec, caches: Iterable[KVCache], token_bytes: float, link: float, thread_count: int
) -> tuple[Option, float]:
    """Measure a codec on some caches, and return its option and its stored bytes for each raw byte.

    `token_bytes` is the raw size of one token, and `link` the seconds that it takes to fetch a byte.
    """
    size, raw, seconds = 0, 0, 0.0
    for kv in sampling.runs(caches, _RUN_TOKENS):
        blob = codec.compress(kv)
        with threads.using(thread_count):
            seconds += min(_decode_seconds(codec, blob) for _ in range(_REPEATS))
        size, raw = size + len(blob), raw + kv.nbytes
    if not raw:
        raise CacheError("There are no rows to measure a rung on.")
    rung, tokens = codec.prediction.predictor, raw / token_bytes
    return Option(rung, codec.profile, size / tokens, seconds / tokens, link * size / tokens), size / raw


def _decode_seconds(codec: Codec, blob: bytes) -> float:
    began = time.perf_counter()
    codec.decompress(blob)
    return time.perf_counter() - began
