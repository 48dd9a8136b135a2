"""Look-up time against the size of the index."""

import functools
import random
import tempfile
from collections.abc import Sequence
from contextlib import closing

from kvdelta.bench.meters import measure
from kvdelta.frame import CHUNK_TOKENS
from kvdelta.progress import Progress
from kvdelta.store.backends import connect
from kvdelta.store.entry import TOKEN_BYTES, Entry, child_key, chunk_id
from kvdelta.store.trie import Trie, length_of

ROOT = "bench"

_DEPTH, _FEW, _PROBES = 16, 1000, 300


def extend(trie: Trie, tokens: bytes, chunk_tokens: int, size: int) -> int:
    """Index a conversation as a write would, with no frames. Returns how many chunks that added."""
    path = trie.match(ROOT, tokens)
    parent, turn = (path[-1].entry, path[-1].entry.turn + 1) if path else (None, 1)
    if parent:
        trie.touch(parent)
    starts = range(length_of(path), len(tokens) // TOKEN_BYTES, chunk_tokens)
    for start in starts:
        own = tokens[start * TOKEN_BYTES : (start + chunk_tokens) * TOKEN_BYTES]
        parent_key, parent_id = (parent.key, parent.id) if parent else ("", ROOT)
        key = child_key(parent_id, start, own)
        parent = Entry(
            own, key, chunk_id(key, own, ""), parent_key, parent_id, start, "", size, size, turn=turn, used=trie.clock()
        )
        trie.add(parent)
    return len(starts)


def _conversation(number: int) -> bytes:
    """All share their first chunk, so it has as many children as there are conversations."""
    size = CHUNK_TOKENS * TOKEN_BYTES
    return bytes(size) + random.Random(number).randbytes(_DEPTH * size)


def _look_up(trie: Trie, prompts: Sequence[bytes]) -> int:
    return sum(length_of(trie.match(ROOT, prompt)) for prompt in prompts)


def run(chunks: int, track: Progress) -> dict[str, float]:
    """Each look-up matches a whole prompt of 17 chunks, drawn at random, in a folder's index."""
    with (
        tempfile.TemporaryDirectory() as folder,
        closing(connect(f"{folder}/few")) as a,
        closing(connect(f"{folder}/many")) as b,
    ):
        sizes = [(Trie(a), _FEW // _DEPTH), (Trie(b), max(chunks // _DEPTH, 1))]
        for trie, count in sizes:
            for number in track(range(count), "Building an index"):
                extend(trie, _conversation(number), CHUNK_TOKENS, 1)
        seconds: list[list[float]] = [[], []]
        for _ in range(5):
            for times, (trie, count) in zip(seconds, sizes, strict=True):
                prompts = [_conversation(random.randrange(count)) for _ in range(_PROBES)]
                timed = measure(functools.partial(_look_up, trie, prompts))
                times.append(timed.seconds / _PROBES)
    few, many = map(min, seconds)
    matched = timed.result / _PROBES
    return {
        "chunks": chunks,
        "matched_tokens": matched,
        "ms_among_1000": few * 1e3,
        "ms_among_all": many * 1e3,
        "ratio": many / few,
    }
