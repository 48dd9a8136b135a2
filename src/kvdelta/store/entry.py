"""The record that the store's index keeps for each chunk (`Entry`), with its serialisation and its hashed keys.

docs/store.md explains how each key is derived from the parent's id.
"""

import hashlib
import itertools
import operator
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any, NamedTuple

import msgspec
import numpy as np
import xxhash

from kvdelta.arrays import Array
from kvdelta.cache import Producer, Provenance
from kvdelta.predictors.base import Method
from kvdelta.predictors.registry import PREDICTORS, QUANTISERS
from kvdelta.store.index.marks import MERGE, Mark, announces
from kvdelta.store.index.records import Time, later_release, seal, unseal

TOKEN_BYTES = 4  # Tokens are little-endian u32.
ENTRIES = "entries/"
PINNED = 1e15  # A lease with a deadline from here on is a pin.
_PIN_HASH_BITS = 24
_LONGEST_MERGED = 128  # In tokens.
_LARGEST_MERGED = 2 << 20  # In raw bytes. Larger chunks restore no sooner when merged, and would be written twice.

# Where a chunk leaves its parent: its position and its first token. Its key follows from those.
Fork = tuple[int, int]

_position = operator.itemgetter(0)


def token_bytes(tokens: Array) -> bytes:
    return tokens.astype("<u4").tobytes()


def _chain(*parts: bytes) -> str:
    """Return the SHA-256 of the parts, each preceded by its length."""
    return hashlib.sha256(b"".join(len(part).to_bytes(8, "little") + part for part in parts)).hexdigest()


def root_id(namespace: str, producer: Producer, provenance: Provenance) -> str:
    """Return the root of the trie that holds one namespace's caches of one producer and provenance."""
    fields = ("kvdelta store", namespace, producer.identity, producer.dtype, producer.rope)
    return with_provenance(_chain(*(field.encode("utf-8", "surrogatepass") for field in fields)), provenance)


def with_provenance(root: str, provenance: Provenance) -> str:
    """Return the root of the same namespace and producer, for another provenance."""
    return f"{root.partition('-')[0]}-{provenance}"


def is_lossy(root: str) -> bool:
    return root == with_provenance(root, "lossy")


def token_array_of(data: bytes) -> Array:
    return np.frombuffer(data, "<u4").astype(np.int64)


def child_key(parent_id: str, position: int, tokens: bytes) -> str:
    """Return the key of the chunk that leaves a parent at `position` with the first of `tokens`."""
    return _chain(parent_id.encode(), position.to_bytes(8, "little"), tokens[:TOKEN_BYTES])


def chunk_id(key: str, tokens: bytes, digest: str) -> str:
    return _chain(key.encode(), tokens, digest.encode())


def fork_of(position: int, tokens: bytes) -> Fork:
    """Return where a chunk that starts at `position` with `tokens` leaves its parent."""
    return position, int.from_bytes(tokens[:TOKEN_BYTES], "little")


def pin_lease(tokens: bytes) -> float:
    """Return the lease that pins these tokens.

    Its deadline never comes, and its digits encode their number and hash.
    """
    hashed = xxhash.xxh32_intdigest(tokens) % (1 << _PIN_HASH_BITS)
    return PINNED + (len(tokens) // TOKEN_BYTES << _PIN_HASH_BITS | hashed)


class Link(NamedTuple):
    """One of the chunks that an entry was merged from. The keys of the children that leave it derive from its id."""

    stop: int
    id: str


class Reply(NamedTuple):
    """A note of the reply that followed a prompt, by which the next turn sees whether it came back."""

    start: int  # Where the prompt's last message ends.
    length: int  # The number of all the conversation's tokens, up to the reply's end.
    digest: str  # A hash of those tokens.
    is_doubted: bool  # Whether an earlier reply of the conversation did not come back.


class Checkpoint(NamedTuple):
    """A position from which a model with recurrent states or sliding windows can resume, and the frame it needs."""

    position: int
    blob: str
    size: int
    raw_size: int  # The size of its states and its whole windows.
    coding: str  # A digest of the frame's predictor settings, like `Entry.coding`.
    written: Time
    # Whether prompts share what comes before it, as at the end of a system prompt. Such a checkpoint serves many
    # conversations, so it does not count towards `max_checkpoints`.
    branch: bool = False
    later: list[Any] | None = None  # Only version 2 of the store used this.
    # Version 3 added the rest.
    first: int | None = None  # Where its windows begin, if their rows are shared. Otherwise its own frame has them.
    ends_reply: bool = False
    reply: Reply | None = None

    @property
    def fields(self) -> tuple[Any, ...]:
        """The fields as its record has them. Those of version 3 are left out while none of them is set."""
        return self if self.first is not None or self.ends_reply or self.reply else self[: self._fields.index("first")]


class WindowRows(NamedTuple):
    """A stored frame of the sliding layers' rows from position `start` to `position`, which checkpoints share."""

    position: int
    blob: str
    size: int
    raw_size: int
    coding: str
    start: int
    rung: str


Attachment = Checkpoint | WindowRows  # A frame that an entry holds beside its chunk's own.


class Entry(NamedTuple):
    """The index's record of one chunk: an edge of the trie. docs/format.md describes each field."""

    tokens: bytes
    key: str
    # A hash that covers all tokens and rows up to the chunk's end. It is kept when the chunk is cut short, so that the
    # chunk's children can still be found.
    id: str
    parent_key: str  # Empty at the root.
    parent_id: str
    start: int
    blob: str
    size: int
    raw_size: int
    digest: str = ""  # The digest of the chunk's rows.
    layout: str = ""  # A digest of its layers' shapes and scales.
    coding: str = ""  # A digest of its predictor's settings. Neighbours that share one are decoded together.
    gaps: list[tuple[int, int]] | None = None  # The first position and window of sliding layers that lack early rows.
    turn: int = 1  # Which turn of its conversation wrote it: see `eviction.begin_turn`.
    used: Time = 0.0
    visits: int = 0  # Look-ups that ended here.
    leases: list[Time] | None = None  # A deadline for each write in flight that builds on it.
    rung: str = ""  # Its predictor, or its quantiser if it is lossy.
    reference: tuple[str, str] | None = None  # The key and id of the entry that it is a delta against.
    aged: int = 0  # How many rungs of the store's ladder it has been through.
    # Version 2 of the store added these three.
    lacks: list[str] | None = None  # "state", "windows" or both: what only checkpoints hold, and not the chunk.
    checkpoints: list[Checkpoint] | None = None  # Those at positions in (start, stop].
    links: list[Link] | None = None  # The chunks that it was merged from, if any.
    # Version 3 added the rest. A child or a delta is listed before it is written, so a listed one may not exist.
    children: tuple[Fork, ...] | None = None  # None in an entry of an earlier version, which can hold no marks.
    marks: tuple[Mark, ...] = ()  # Those at positions in (start, stop].
    dependants: tuple[str, ...] = ()  # The keys of the deltas against it.
    windows: tuple[WindowRows, ...] = ()  # Those that end at positions in (start, stop].
    bits: float = 0.0  # If the chunk is quantised: the bits that it takes for each value.
    reach: int | None = None  # If it is in a segment of `sequential`: how many of the segment's tokens come before it.

    @property
    def origin(self) -> int:
        """The position where the chunk's segment starts, or else where the chunk does."""
        return self.start - (self.reach or 0)

    @property
    def attachments(self) -> list[Attachment]:
        return [*self.windows, *(self.checkpoints or ())]

    def with_attachments(self, attachments: Sequence[Attachment]) -> "Entry":
        """Return a copy with just these attachments, leaving out any that lie outside the chunk.

        Of two that are of one kind and at one position, the later stays.
        """
        inside = sorted((x for x in attachments if self.start < x.position <= self.stop), key=_position)
        checkpoints = {each.position: each for each in inside if isinstance(each, Checkpoint)}
        windows = {each.position: each for each in inside if isinstance(each, WindowRows)}
        return self._replace(checkpoints=list(checkpoints.values()) or None, windows=tuple(windows.values()))

    def keeping(self, is_kept: Callable[[Attachment], bool]) -> "Entry":
        """Return a copy with only some of its attachments."""
        return self.with_attachments(list(filter(is_kept, self.attachments)))

    def with_marks(self, marks: Iterable[Mark]) -> "Entry":
        """Return a copy with the marks added, leaving out any that lie outside the chunk."""
        inside = (mark for mark in marks if self.start < mark.position <= self.stop)
        # A write is over if the chunk that it announced has been merged into this one.
        added = (mark for mark in inside if not announces(mark, self._own_fork(mark.position)))
        return self._replace(marks=tuple(sorted({*self.marks, *added})))

    def agrees_with(self, earlier: "Entry", position: int) -> bool:
        """Whether the entry still has the tokens up to `position` that it had `earlier`.

        A merge keeps its first entry's key and id, but may give it another branch's tokens from some position on.
        """
        size = (position - self.start) * TOKEN_BYTES
        return self.tokens[:size] == earlier.tokens[:size]

    def without_marks(self, is_removed: Callable[[Mark], bool]) -> "Entry":
        return self._replace(marks=tuple(mark for mark in self.marks if not is_removed(mark)))

    def live_marks(self, now: float) -> list[Mark]:
        """Return the marks, leaving out those of writes and merges whose leases have ended."""
        leases = {repr(deadline) for deadline in self.leases or () if deadline > now}
        return [mark for mark in self.marks if not mark.is_transient or mark.id in leases]

    def with_children(self, forks: Iterable[Fork]) -> "Entry":
        """Return a copy with the children listed, leaving out any that cannot leave this chunk."""
        if self.children is None:
            return self
        leaving = (fork for fork in forks if self.start < fork[0] <= self.stop and fork != self._own_fork(fork[0]))
        return self._replace(children=tuple(sorted({*self.children, *leaving})))

    def without_children(self, forks: Collection[Fork]) -> "Entry":
        return self._replace(children=self.children and tuple(each for each in self.children if each not in forks))

    def _own_fork(self, position: int) -> Fork | None:
        """Return the fork that the chunk's own tokens take at a position, or None at its end."""
        rest = self.tokens[(position - self.start) * TOKEN_BYTES :]
        return fork_of(position, rest) if rest else None

    @property
    def fork(self) -> Fork:
        """The position and first token by which the chunk's parent lists it."""
        return fork_of(self.start, self.tokens)

    def key_of_child(self, fork: Fork) -> str:
        position, token = fork
        return child_key(self.link_at(position), position, token.to_bytes(TOKEN_BYTES, "little"))

    def link_at(self, position: int) -> str:
        """Return the `parent_id` of a child that leaves the chunk at this position."""
        return next((id_ for stop, id_ in self.links if position <= stop), self.id) if self.links else self.id

    @property
    def link_ids(self) -> list[str]:
        """Every id that a child of the chunk may have as its `parent_id`."""
        return [id_ for _, id_ in self.links] if self.links else [self.id]

    @property
    def end_id(self) -> str:
        """The id of the chunk that first ended at this one's stop, which a merge may since have absorbed."""
        return self.link_at(self.stop)

    @property
    def is_mergeable(self) -> bool:
        """Whether the chunk is short, is in a segment or else exact and alone, and is needed by no delta."""
        method, short = self.method, len(self.tokens) <= _LONGEST_MERGED * TOKEN_BYTES
        alone = method is not None and not method.needs_tokens and not method.takes_reference
        return (
            short
            and (self.reach is not None or (alone and self.raw_size <= _LARGEST_MERGED))
            and not self.dependants
            and (self.lacks_windows or not self.gaps)
        )

    @property
    def is_pinned(self) -> bool:
        return self.leased(PINNED - 1)

    @property
    def pin_lengths(self) -> dict[float, int]:
        """The number of tokens of each pin that passes through the chunk or ends in it, by the pin's lease."""
        return {pin: int(pin - PINNED) >> _PIN_HASH_BITS for pin in self.leases or () if PINNED <= pin < 2 * PINNED}

    @property
    def blobs(self) -> list[str]:
        """The names of the chunk's frame and of its attachments."""
        return [self.blob, *(each.blob for each in self.attachments)]

    @property
    def total_size(self) -> int:
        return self.size + sum(each.size for each in self.attachments)

    @property
    def lacks_state(self) -> bool:
        return "state" in (self.lacks or ())

    @property
    def lacks_windows(self) -> bool:
        return "windows" in (self.lacks or ())

    @property
    def stands_alone(self) -> bool:
        """Whether the chunk decodes with no other chunk. Only such a chunk may be a delta's reference."""
        method = self.method
        return method is not None and not method.needs_tokens and not self.reference and not self.gaps

    @property
    def method(self) -> type[Method] | None:
        """The chunk's predictor class, or None if the chunk is lossy or its predictor is unknown to this release."""
        return PREDICTORS.get(self.rung)

    @property
    def looks_back(self) -> bool:
        """Whether decoding the chunk may need the chunks before it. A lossy one's record names only its quantiser."""
        if self.method:
            return self.method.needs_tokens
        return self.rung in QUANTISERS and QUANTISERS[self.rung].may_need_tokens

    @property
    def recomputed(self) -> bool:
        """Whether the chunk holds only tokens, so that restoring it runs the model."""
        return self.method is not None and self.method.recomputes

    @property
    def decodes_on_gpu(self) -> bool:
        traits = self.method or QUANTISERS.get(self.rung)
        return traits is not None and traits.on_gpu

    @property
    def stop(self) -> int:
        return self.start + len(self.tokens) // TOKEN_BYTES

    def leased(self, now: float) -> bool:
        """Whether a write, a merge or a pin holds a lease on the chunk."""
        return any(deadline > now for deadline in self.leases or ())

    def is_being_merged(self, now: float) -> bool:
        return any(mark.kind == MERGE for mark in self.live_marks(now))

    def is_being_written(self, now: float) -> bool:
        """Whether a write or a merge holds a lease on the chunk."""
        return any(now < deadline < PINNED for deadline in self.leases or ())

    @property
    def fields(self) -> tuple[Any, ...]:
        """Every field but the tokens, as the entry's record has them.

        An entry of an earlier version keeps its form until the store is upgraded, since reading upgrades nothing.
        """
        checkpoints = None if self.checkpoints is None else [each.fields for each in self.checkpoints]
        fields = (*self[:_CHECKPOINTS], checkpoints, self.links)
        if self.children is None:
            return fields[1 : _CHILDREN if self.links else _LINKS if self.lacks or self.checkpoints else _LACKS]
        # A shared prompt may have thousands of children, at a few positions.
        children = [[at, [token for _, token in forks]] for at, forks in itertools.groupby(self.children, _position)]
        last = self[_WINDOWS : len(self) if self.bits or self.reach is not None else _BITS if self.windows else 0]
        return *fields[1:], children, self.marks, self.dependants, *last

    def to_record(self) -> bytes:
        return seal(self.fields, self.tokens)

    @classmethod
    def from_record(cls, record: bytes | None) -> "Entry | None":
        return cls.from_fields(*opened) if (opened := unseal(record)) else None

    @classmethod
    def from_fields(cls, fields: list[Any], tokens: bytes) -> "Entry":
        """Return the entry that a record's fields describe. Raises `VersionError` if they have an unknown form."""
        values = [tokens, *fields]
        try:
            if len(values) not in _FIELD_COUNTS or len(tokens) % TOKEN_BYTES:
                raise msgspec.ValidationError
            if len(values) >= _WINDOWS and values[_CHILDREN] != []:
                grouped = msgspec.convert(values[_CHILDREN], list[tuple[int, list[int]]])
                values[_CHILDREN] = [(position, token) for position, firsts in grouped for token in firsts]
            entry: Entry = msgspec.convert(values, cls)
        except msgspec.ValidationError as error:
            raise later_release("an entry with unknown fields") from error
        return entry


# A record of version 1 ends before `lacks`, and one of version 2 before `links` or `children`. One of version 3 ends
# before `bits` if it is not quantised, and before `windows` if it has none of those either.
_LACKS, _CHECKPOINTS, _LINKS, _CHILDREN, _WINDOWS, _BITS = map(
    Entry._fields.index, ("lacks", "checkpoints", "links", "children", "windows", "bits")
)
_FIELD_COUNTS = (_LACKS, _LINKS, _CHILDREN, _WINDOWS, _BITS, len(Entry._fields))


def mean_bits(entries: Iterable[Entry]) -> float | None:
    """Return the bits that the quantised ones of these chunks take for each value, or None if there are none."""
    quantised = [entry for entry in entries if entry.bits]
    return sum(x.bits * x.raw_size for x in quantised) / sum(x.raw_size for x in quantised) if quantised else None


class Step(NamedTuple):
    """One chunk on a path through the trie. The path uses its tokens up to position `stop`, which may be mid-chunk."""

    entry: Entry
    stop: int
