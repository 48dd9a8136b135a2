"""Queueing the background work that a read or a write makes due: merges, routes, and saving the traffic counts."""

import functools
import logging
from collections.abc import Sequence

from kvdelta.codec import Codec
from kvdelta.errors import StoreError, VersionError
from kvdelta.format.frame import CHUNK_TOKENS
from kvdelta.store.entry import TOKEN_BYTES, Step
from kvdelta.store.index.trie import bytes_of
from kvdelta.store.maintenance import merging
from kvdelta.store.parts import Parts
from kvdelta.store.write import Write

_log = logging.getLogger(__name__)


def after_read(parts: Parts, path: Sequence[Step]) -> None:
    _share_counts(parts)
    if not path or not parts.trie.backend.is_remote:
        return
    root, tokens = path[0].entry.parent_id, bytes_of(path)
    if parts.trie.lacks_routes(root, tokens):
        parts.upkeep.worker.add(f"routes {root} {hash(tokens)}", functools.partial(_tidy, parts, None, root, tokens))


def after_write(parts: Parts, codec: Codec, write: Write) -> None:
    _share_counts(parts)
    root, tokens, settled = write.root, write.tokens, write.settled
    merges = any(merging.runs(codec, write.path, settled, parts.trie.clock()))
    if merges or parts.trie.lacks_routes(root, tokens):
        # The task is named for the tokens up to a multiple of 256, so that later turns do not queue it again.
        opening = tokens[: len(tokens) - len(tokens) % (CHUNK_TOKENS * TOKEN_BYTES)]
        task = functools.partial(_tidy, parts, codec if merges else None, root, tokens, settled)
        parts.upkeep.worker.add(f"{merges} {root} {hash(opening)}", task)


def _share_counts(parts: Parts) -> None:
    traffic, clock = parts.upkeep.traffic, parts.trie.clock
    if traffic.is_due(clock()):
        parts.upkeep.worker.add("counts", lambda: traffic.share(clock()))


def _tidy(parts: Parts, codec: Codec | None, root: str, tokens: bytes, settled: int = 0) -> None:
    """Merge a path's short chunks, if there is a `codec` for that, and write its routes."""
    trie = parts.trie
    try:
        if codec:
            for run in list(merging.runs(codec, path := trie.match(root, tokens), settled, trie.clock())):
                if run[0].entry.reach:  # It continues earlier chunks, which may just have been merged.
                    path = trie.match(root, tokens, run[0].entry.origin)
                merging.Merge(codec, parts, path, run).run()
                trie.doubt_routes(root, tokens, run[0].entry.start)
        trie.write_routes(root, tokens)
    except (StoreError, VersionError) as error:
        _log.info("Merging and routes are left for the next write: %s", error)
