"""What a store does in the background after a path has been read or written: merges, routes and sharing its counts."""

import contextlib
import functools
from collections.abc import Sequence

from kvdelta.codec import Codec
from kvdelta.errors import StoreError, VersionError
from kvdelta.store.entry import Step, token_bytes
from kvdelta.store.index.trie import tokens_of
from kvdelta.store.maintenance import merging
from kvdelta.store.parts import Parts
from kvdelta.store.write import Write


def after_read(parts: Parts, path: Sequence[Step]) -> None:
    _share_counts(parts)
    if not path or not parts.trie.backend.is_remote:
        return
    root, tokens = path[0].entry.parent_id, token_bytes(tokens_of(path))
    if parts.trie.lacks_routes(root, tokens):
        parts.upkeep.chores.add(f"routes {root} {hash(tokens)}", functools.partial(_tidy, parts, None, root, tokens))


def after_write(parts: Parts, codec: Codec, write: Write) -> None:
    _share_counts(parts)
    root, tokens, settled = write.root, write.tokens, write.settled
    merges = merging.can_code(codec) and any(merging.runs(write.path, settled, parts.trie.clock()))
    if merges or parts.trie.lacks_routes(root, tokens):
        # While a conversation's chore waits, its later turns add no other.
        chore = functools.partial(_tidy, parts, codec if merges else None, root, tokens, settled)
        parts.upkeep.chores.add(f"{merges} {root} {hash(tokens[: len(tokens) >> 10 << 10])}", chore)


def _share_counts(parts: Parts) -> None:
    def share() -> None:
        with contextlib.suppress(StoreError, VersionError), parts.trie.backend.impatient():
            parts.upkeep.traffic.share(parts.trie.clock())

    if parts.upkeep.traffic.is_due(parts.trie.clock()):
        parts.upkeep.chores.add("counts", share)


def _tidy(parts: Parts, codec: Codec | None, root: str, tokens: bytes, settled: int = 0) -> None:
    """Nothing depends on it, so where the store fails it is left for the next write."""
    trie = parts.trie
    with contextlib.suppress(StoreError, VersionError):
        if codec:
            for run in list(merging.runs(trie.match(root, tokens), settled, trie.clock())):
                merging.Merge(codec, parts, run).run()
                trie.doubt_routes(root, tokens, run[0].entry.start)
        trie.write_routes(root, tokens)
