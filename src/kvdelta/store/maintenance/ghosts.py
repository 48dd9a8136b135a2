"""Ghost entries, as in the ARC and S3-FIFO caches: small records of the conversations that were evicted.

Without them a store would never see a conversation return after its eviction, nor tell a late turn from a first.
"""

from collections.abc import Iterable
from typing import NamedTuple

import xxhash

from kvdelta.store.backends.base import Backend
from kvdelta.store.entry import TOKEN_BYTES, Entry
from kvdelta.store.index.records import Time, parse, seal

_GHOSTS = "ghosts/"
_CHECKED_TOKENS = 32  # A key covers only a chunk's first token, so this many are hashed to tell conversations apart.


class Ghost(NamedTuple):
    key: str  # The key of the conversation's first evicted chunk.
    parent_id: str
    checked: int  # How many bytes of tokens `digest` covers.
    digest: str
    stop: int  # How long the conversation was.
    used: Time
    turn: int
    visits: int

    @classmethod
    def of(cls, entry: Entry, stop: int) -> "Ghost":
        opening = entry.tokens[: _CHECKED_TOKENS * TOKEN_BYTES]
        digest = xxhash.xxh32_hexdigest(opening)
        return cls(entry.key, entry.parent_id, len(opening), digest, stop, entry.used, entry.turn, entry.visits)


def find(backend: Backend, key: str, tokens: bytes) -> Ghost | None:
    """Return the ghost of the chunk with these tokens that was evicted from under `key`, if there is one."""
    ghost = parse(backend.read(_GHOSTS + key), Ghost)
    return ghost if ghost and ghost.digest == xxhash.xxh32_hexdigest(tokens[: ghost.checked]) else None


def every(backend: Backend) -> list[Ghost]:
    return [ghost for _, record in backend.scan(_GHOSTS) if (ghost := parse(record, Ghost))]


def add(backend: Backend, ghost: Ghost) -> None:
    backend.update(_GHOSTS + ghost.key, lambda _: seal(ghost))


def remove(backend: Backend, ghosts: Iterable[Ghost]) -> None:
    for ghost in ghosts:
        backend.swap(_GHOSTS + ghost.key, seal(ghost), None)
