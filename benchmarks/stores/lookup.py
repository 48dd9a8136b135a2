"""Look-up time against the size of the index."""

import os
import random
import statistics
import time
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path

from kvdelta.errors import KVDeltaError
from kvdelta.format.frame import CHUNK_TOKENS
from kvdelta.io import scratch
from kvdelta.io.progress import Progress
from kvdelta.store.backends import connect
from kvdelta.store.entry import TOKEN_BYTES, Entry, Step, child_key, chunk_id
from kvdelta.store.index.trie import Trie, length_of

ROOT = "bench"

_DEPTH, _FEW, _PROBES, _COLD_PROBES = 16, 1000, 300, 51


def extend(
    trie: Trie, path: Sequence[Step], tokens: bytes, chunk_tokens: int, size: int, turn: int = 1, aged: int = 0
) -> int:
    """Index the tokens after `path` as a write would, with no frames. Returns how many chunks that added."""
    parent = path[-1].entry if path else None
    starts = range(length_of(path), len(tokens) // TOKEN_BYTES, chunk_tokens)
    for start in starts:
        own = tokens[start * TOKEN_BYTES : (start + chunk_tokens) * TOKEN_BYTES]
        parent_key, parent_id = (parent.key, parent.id) if parent else ("", ROOT)
        key = child_key(parent_id, start, own)
        parent = Entry(
            own, key, chunk_id(key, own, ""), parent_key, parent_id, start, "", size, size, turn=turn, used=trie.clock()
        )
        trie.add(parent._replace(aged=aged))
    return len(starts)


def _conversation(number: int) -> bytes:
    """Return a conversation's tokens. All share their first chunk, which so has very many children."""
    size = CHUNK_TOKENS * TOKEN_BYTES
    return bytes(size) + random.Random(number).randbytes(_DEPTH * size)


class _Index:
    """A folder's index, in which each look-up matches a whole prompt of 17 chunks, drawn at random."""

    def __init__(self, folder: Path, chunks: int, track: Progress) -> None:
        self._folder, self._conversations = folder, max(chunks // _DEPTH, 1)
        with closing(connect(str(folder))) as backend:
            for number in track(range(self._conversations), "Building an index"):
                trie, tokens = Trie(backend), _conversation(number)
                extend(trie, trie.match(ROOT, tokens), tokens, CHUNK_TOKENS, 1)

    def cache(self) -> None:
        """Bring the index into the page cache, which may have dropped pages written minutes ago."""
        for path in self._folder.iterdir():
            with path.open("rb") as file:
                while file.read(1 << 22):
                    pass

    def from_disk(self) -> float:
        for path in self._folder.iterdir():
            with path.open("rb") as file:
                os.fsync(file)
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        return self.milliseconds(1)

    def milliseconds(self, probes: int) -> float:
        prompts = [_conversation(random.randrange(self._conversations)) for _ in range(probes)]
        with closing(connect(str(self._folder))) as backend:
            backend.read("")  # Opening the index is not a look-up.
            trie, began = Trie(backend), time.perf_counter()
            matched = sum(length_of(trie.match(ROOT, prompt)) for prompt in prompts)
            seconds = time.perf_counter() - began
        if matched * TOKEN_BYTES != sum(map(len, prompts)):
            raise KVDeltaError("A look-up missed tokens that the index holds. Report a fault.")
        return 1e3 * seconds / probes


def _compare(state: str, times: Sequence[Sequence[float]]) -> dict[str, float]:
    few, many = map(statistics.median, zip(*times, strict=True))
    return {f"{state}_ms_among_1000": few, f"{state}_ms_among_all": many, f"{state}_ratio": many / few}


def run(chunks: int, track: Progress) -> dict[str, float]:
    """Time look-ups with both indexes in the page cache, and then, where the system allows it, with neither."""
    with scratch.folder() as folder:
        indexes = _Index(folder / "few", _FEW, track), _Index(folder / "many", chunks, track)
        for index in indexes:
            index.cache()
        result = _compare("cached", [[index.milliseconds(_PROBES) for index in indexes] for _ in range(5)])
        if hasattr(os, "posix_fadvise"):
            result |= _compare("uncached", [[index.from_disk() for index in indexes] for _ in range(_COLD_PROBES)])
    return {"chunks": chunks, "prompt_tokens": (_DEPTH + 1) * CHUNK_TOKENS, **result}
