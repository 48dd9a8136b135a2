"""Marks, by which a store records where its conversations and pins end.

A mark lies in the entry that holds its last token. A token belongs to every mark that lies at or after it in the trie,
and may be erased only when there is none.
"""

import hashlib
from typing import NamedTuple

# A conversation that is known only by its tokens. Any write that extends it moves its mark.
UNNAMED = "unnamed"
# A conversation that its writer has named, such as a chat or a warmed document. Only a write of that name moves it.
NAMED = "named"
PIN = "pin"
# The place where a write in flight is about to add a chunk. Its id is the deadline of that write's lease, and
# its digest is the chunk's first token.
WRITE = "write"
# An entry that is being merged. Its id is the deadline of the merge's lease.
MERGE = "merge"

SHORTEST_ID = 8  # How many characters of an id are enough to find it.


class Mark(NamedTuple):
    """The place in an entry where a conversation or a pin ends, or where a write or a merge is at work."""

    position: int  # It is less than the conversation's length if the rest was evicted or lost.
    id: str
    kind: str
    # A hash of all the conversation's tokens, whether or not the store still has them. If a token was sampled after
    # them and never run, a plus sign and that token follow. After an upgrade, which cannot know it, only the sign does.
    digest: str

    def at(self, position: int) -> "Mark":
        """Return the same mark at another position."""
        return self._replace(position=position)

    def with_sampled(self, token: int | None) -> "Mark":
        """Return the mark of the same conversation, whose reply ended with a token that the model never ran."""
        return self if token is None else self._replace(digest=f"{self.digest}+{token}")

    @property
    def is_conversation(self) -> bool:
        return self.kind in (UNNAMED, NAMED)

    @property
    def is_transient(self) -> bool:
        """Whether the mark lasts only as long as a lease."""
        return self.kind in (WRITE, MERGE)


def digest_of(tokens: bytes) -> str:
    return hashlib.sha256(tokens).hexdigest()[:16]


def _id(*parts: str) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:32]


def unnamed(root: str, tokens: bytes) -> Mark:
    """Return the mark of a conversation that has no name. The caller gives it its position."""
    digest = digest_of(tokens)
    return Mark(0, _id(UNNAMED, root.partition("-")[0], digest), UNNAMED, digest)


def named(namespace: str, name: str, tokens: bytes) -> Mark:
    """Return the mark of a named conversation. The caller gives it its position."""
    return Mark(0, id_of_name(namespace, name), NAMED, digest_of(tokens))


def id_of_name(namespace: str, name: str) -> str:
    return _id(NAMED, namespace, name)


def of_write(fork: tuple[int, int], deadline: float) -> Mark:
    """Return the mark of a write that is about to add a chunk at a position, with a first token."""
    return Mark(fork[0], repr(deadline), WRITE, str(fork[1]))


def announces(mark: Mark, fork: tuple[int, int] | None) -> bool:
    """Whether a mark is that of a write of the chunk with this position and first token."""
    return fork is not None and mark.kind == WRITE and (mark.position, mark.digest) == (fork[0], str(fork[1]))
