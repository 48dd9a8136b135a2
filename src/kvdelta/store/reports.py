"""What a store holds, in figures."""

from collections.abc import Iterator
from dataclasses import dataclass

from kvdelta.store.entry import Entry
from kvdelta.store.ledger import Settings
from kvdelta.store.trie import Survey


@dataclass(frozen=True)
class Stats:
    """Of the whole store, in every namespace. `raw_bytes - deduplication_saving - coding_saving == stored_bytes`."""

    conversations: int
    chunks: int
    tokens: int  # Of all conversations, with shared ones counted for each.
    stored_tokens: int
    raw_bytes: int  # What each conversation's own raw cache would take.
    deduplication_saving: int
    coding_saving: int
    stored_bytes: int  # Chunks and index.
    profile_bytes: int
    max_bytes: float
    ttl: float
    policy: str


@dataclass(frozen=True)
class Branch:
    """A run of chunks, of which only the last has others leaving it."""

    id: str  # Of its last chunk.
    depth: int
    start: int
    stop: int
    bytes: int
    last_used: float
    visits: int
    ends: bool  # Whether a conversation ends with it.


def stats(survey: Survey, settings: Settings, profile_bytes: int) -> Stats:
    before: dict[str, float] = {}  # The raw bytes of the path up to an entry's start.
    for entry in survey.reachable:
        parent = survey.entries[entry.parent_id] if entry.parent_key else None
        share = (entry.start - parent.start) / (parent.stop - parent.start) if parent else 0
        before[entry.id] = before[parent.id] + parent.raw_size * share if parent else 0
    ends = [entry for entry in survey.reachable if survey.is_end(entry)]
    raw, distinct = round(sum(before[e.id] + e.raw_size for e in ends)), sum(e.raw_size for e in survey.reachable)
    stored = survey.index_bytes + sum(entry.size for entry in survey.entries.values())
    return Stats(
        len(ends),
        len(survey.entries),
        sum(entry.stop for entry in ends),
        sum(entry.stop - entry.start for entry in survey.reachable),
        raw,
        raw - distinct,
        distinct - stored,
        stored,
        profile_bytes,
        settings.max_bytes,
        settings.ttl,
        settings.policy,
    )


def branches(survey: Survey) -> Iterator[Branch]:
    """Each before those that leave it, and the most recently used first."""
    latest: dict[str, float] = {}
    for entry in reversed(survey.reachable):
        latest[entry.id] = max([entry.used, *(latest[child.id] for child in survey.children[entry.id])])

    def in_order(entries: list[Entry], depth: int) -> list[tuple[Entry, int]]:
        return [(entry, depth) for entry in sorted(entries, key=lambda entry: latest[entry.id])]

    stack = in_order(survey.tops, 0)
    while stack:
        first, depth = stack.pop()
        run = [first]
        while len(children := survey.children[run[-1].id]) == 1 and children[0].start == run[-1].stop:
            run.append(children[0])
        size, visits = sum(entry.size for entry in run), sum(entry.visits for entry in run)
        yield Branch(
            run[-1].id, depth, first.start, run[-1].stop, size, latest[first.id], visits, survey.is_end(run[-1])
        )
        stack += in_order(children, depth + 1)
