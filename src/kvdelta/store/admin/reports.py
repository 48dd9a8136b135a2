"""Summaries of a store's index: its totals (`Stats`) and its tree of conversations (`Branch`)."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from kvdelta.arrays import Array
from kvdelta.store.auto import sampling
from kvdelta.store.chunks import ChunkStorage
from kvdelta.store.entry import TOKEN_BYTES, Entry, is_lossy, mean_bits, token_array_of, with_provenance
from kvdelta.store.frames import fetch_frame
from kvdelta.store.index import catalogue
from kvdelta.store.index.marks import PIN, Mark
from kvdelta.store.index.settings import Settings
from kvdelta.store.index.survey import Survey
from kvdelta.store.index.trie import cut, resume_points, tokens_of
from kvdelta.store.maintenance.traffic import Counts

_OPENING_BYTES = 64 * TOKEN_BYTES


@dataclass(frozen=True)
class Stats:
    """Totals over all of a store's namespaces.

    `raw_bytes - deduplication_saving - coding_saving == stored_bytes`, and `total_bytes` is the sum of `by_kind`.
    """

    conversations: int
    chunks: int
    tokens: int  # The sum of all conversations' lengths, so a shared token counts once for each.
    stored_tokens: int
    raw_bytes: int  # What each conversation's own raw cache would take, as far as a model can resume it.
    deduplication_saving: int
    coding_saving: int
    stored_bytes: int  # Chunks, checkpoints and index.
    profile_bytes: int
    max_bytes: float
    ttl: float
    policy: str
    ladder: tuple[str, ...]
    checkpoints: int = 0
    row_bytes: int = 0  # This and the next two make up `stored_bytes`.
    checkpoint_bytes: int = 0  # States, and the rows of sliding windows.
    index_bytes: int = 0
    scratch_bytes: int = 0  # Whatever else a folder takes: unfinished files, the index's log, and partly filled blocks.
    total_bytes: int = 0
    saving: float = 0.0  # `raw_bytes / total_bytes`, or 0 for an empty store.
    written_bytes: int = 0  # All that has ever been written. The index's part is an estimate.
    pinned_bytes: int = 0  # Part of `stored_bytes`.
    disk_bytes: int | None = None  # What a folder really takes, its profiles included.
    hits: int = 0  # Look-ups that restored any token. Other processes report theirs every ten seconds.
    misses: int = 0
    asked_tokens: int = 0
    found_tokens: int = 0
    lossy_conversations: int = 0  # Those that only a reader who accepts loss is given.
    lossy_bits: float | None = None  # What the quantised chunks take for each value, if there are any.

    @property
    def by_kind(self) -> dict[str, int]:
        """All the bytes that the store takes, by what they hold."""
        held = {"rows": self.row_bytes, "checkpoints": self.checkpoint_bytes, "index": self.index_bytes}
        return held | {"profiles": self.profile_bytes, "scratch": self.scratch_bytes}


@dataclass(frozen=True)
class Conversation:
    """One row of `kvdelta store ls`. The model and the namespace are None where the store has no record of them."""

    id: str
    model: str | None
    namespace: str | None
    tokens: int
    bytes: int  # The size of every chunk that it needs.
    own_bytes: int  # The size of the part that no other conversation needs.
    last_used: float
    pinned: bool
    opening: Array  # Its first token ids.
    provenance: str = "exact"
    bits: float | None = None  # What its quantised chunks take for each value, if it has any.


@dataclass(frozen=True)
class Branch:
    """An unbranched run of chunks in the trie: only its last chunk may have other branches leaving it."""

    id: str  # The id of a conversation that ends with the branch, or else that of its last chunk.
    depth: int
    start: int
    stop: int
    bytes: int
    last_used: float
    visits: int
    ends: bool  # Whether a conversation ends with it.
    provenance: str
    rungs: tuple[str, ...]
    group: str | None = None  # The id of its group's representative: the branch that its deltas refer to, or itself.
    d: float | None = None  # -log2 of the model's probability for the tokens before it, which its siblings share.
    bits: float | None = None  # What its quantised chunks take for each value, if it has any.


def _ends_in(survey: Survey, entry: Entry) -> list[Mark]:
    """Return the conversations that end in an entry, and the pins that end where none of those does."""
    marks = survey.marks_in(entry)
    ends = [mark for mark in marks if mark.is_conversation]
    taken = {mark.position for mark in ends}
    return ends + list({x.position: x for x in marks if x.kind == PIN and x.position not in taken}.values())


def _branch_id(survey: Survey, last: Entry) -> str:
    return next((mark.id for mark in _ends_in(survey, last) if mark.position == last.stop), last.end_id)


def _raw_bytes(survey: Survey, ends: Sequence[tuple[Entry, int]]) -> tuple[int, int]:
    """Return the raw size of the caches that can be resumed on the way to these ends, and that with sharing."""
    before: dict[str, float] = {}  # The raw bytes of the path up to an entry's start.
    resumes_anywhere: dict[str, bool] = {}
    for entry in survey.reachable:
        parent = survey.parent(entry)
        before[entry.id] = before[parent.id] + _token_bytes(parent) * (entry.start - parent.start) if parent else 0
        resumes_anywhere[entry.id] = not (entry.lacks or entry.gaps) and (not parent or resumes_anywhere[parent.id])
    raw, used = 0.0, set[tuple[str, int]]()  # The frames and the raw sizes of the checkpoints that are resumed from.
    for entry, stop in ends:
        if not resumes_anywhere[entry.id]:
            path = cut(survey.path_to(entry), stop)
            stop, _, checkpoint = resume_points(path)[0]
            if checkpoint:  # Some chunks may hold windows' rows too, which the raw cache has dropped.
                raw += min(_token_bytes(step.entry) for step in path) * stop + checkpoint.raw_size
                used.add((checkpoint.blob, checkpoint.raw_size))
                continue
            entry = cut(path, max(stop, 1))[-1].entry
        raw += before[entry.id] + _token_bytes(entry) * (stop - entry.start)
    distinct = sum(entry.raw_size for entry in survey.reachable) + sum(size for _, size in used)
    return round(raw), min(distinct, round(raw))


def _token_bytes(entry: Entry) -> float:
    return entry.raw_size / (entry.stop - entry.start)


def stats(survey: Survey, settings: Settings, profile_bytes: int, counts: Counts, disk_bytes: int | None) -> Stats:
    ends = [(entry, mark.position) for entry in survey.reachable for mark in _ends_in(survey, entry)]
    raw, distinct = _raw_bytes(survey, ends)
    row_bytes = sum(entry.size for entry in survey.entries.values())
    checkpoint_bytes = sum(each.size for entry in survey.entries.values() for each in entry.attachments)
    stored = row_bytes + checkpoint_bytes + survey.index_bytes
    total = max(disk_bytes or 0, stored + profile_bytes)
    lossy = list(survey.below([top for top in survey.tops if is_lossy(top.parent_id)]))
    return Stats(
        conversations=len(ends),
        chunks=len(survey.entries),
        tokens=sum(stop for _, stop in ends),
        stored_tokens=sum(entry.stop - entry.start for entry in survey.reachable),
        raw_bytes=raw,
        deduplication_saving=raw - distinct,
        coding_saving=distinct - stored,
        stored_bytes=stored,
        profile_bytes=profile_bytes,
        max_bytes=settings.max_bytes,
        ttl=settings.ttl,
        policy=settings.policy,
        ladder=tuple(settings.ladder),
        checkpoints=sum(len(entry.checkpoints or ()) for entry in survey.entries.values()),
        row_bytes=row_bytes,
        checkpoint_bytes=checkpoint_bytes,
        index_bytes=survey.index_bytes,
        scratch_bytes=total - stored - profile_bytes,
        total_bytes=total,
        saving=raw / total if total else 0.0,
        written_bytes=counts.written_bytes,
        pinned_bytes=sum(entry.total_size for entry in survey.reachable if entry.is_pinned),
        disk_bytes=disk_bytes,
        hits=counts.hits,
        misses=counts.misses,
        asked_tokens=counts.asked_tokens,
        found_tokens=counts.found_tokens,
        lossy_conversations=sum(len(_ends_in(survey, entry)) for entry in lossy),
        lossy_bits=mean_bits(lossy),
    )


def _unlisted_owner(storage: ChunkStorage, top: Entry, namespace: str) -> tuple[str | None, str | None]:
    """Return the model and the namespace of a path whose root is not in the catalogue, as in a store of version 1.

    A chunk names its own model, and its root shows whether it is in `namespace`. What is unknown is None.
    """
    try:
        producer = fetch_frame(storage, top).header.contents.producer
    except sampling.UNREADABLE:
        return None, None
    is_ours = sampling.producer_in(namespace, top.parent_id, storage, top)
    return (producer.name or None) if producer else None, namespace if is_ours else None


def _unshared_bytes(survey: Survey, last: Entry, mark: Mark, since_branch: int) -> int:
    """Return the bytes that are one conversation's alone, given those of its whole chunks since the last branch.

    Where others need a part of its `last` chunk, it is counted the rest of that chunk, by its share of the tokens.
    """
    needs = [child.start for child in survey.children[last.id]]
    needs += [each.position for each in last.marks if each.id != mark.id and not each.is_transient]
    if not needs:
        return since_branch
    return last.total_size * max(mark.position - max(needs), 0) // (last.stop - last.start)


def conversations(survey: Survey, storage: ChunkStorage, own_namespace: str) -> list[Conversation]:
    """Return every conversation, the most recently used first."""
    found = []
    owners: dict[str, tuple[str | None, str | None]] = {
        with_provenance(root, "exact"): (each.producer.name or None, each.namespace)
        for root, each in catalogue.every(storage.backend).items()
    }
    for top in survey.tops:
        if (root := with_provenance(top.parent_id, "exact")) not in owners:
            owners[root] = _unlisted_owner(storage, top, own_namespace)
        (model, namespace), provenance = owners[root], top.parent_id.partition("-")[2]
        sizes, own, openings = {"": 0}, {"": 0}, {"": b""}  # By id, for the path up to each entry's end.
        for entry in survey.below([top]):
            before = parent.id if (parent := survey.parent(entry)) else ""
            sizes[entry.id] = sizes[before] + entry.total_size
            is_only_heir = parent and len(survey.children[before]) == 1 and not parent.marks
            own[entry.id] = entry.total_size + (own[before] if is_only_heir else 0)
            openings[entry.id] = (openings[before][: entry.start * TOKEN_BYTES] + entry.tokens)[:_OPENING_BYTES]
            for mark in _ends_in(survey, entry):
                pinned = any(x.kind == PIN and x.position == mark.position for x in survey.marks_in(entry))
                unshared = _unshared_bytes(survey, entry, mark, own[entry.id])
                figures = mark.position, sizes[entry.id], unshared, entry.used, pinned
                opening = token_array_of(openings[entry.id])[: mark.position]
                bits = mean_bits(x for x, _ in survey.path_to(entry)) if is_lossy(top.parent_id) else None
                found.append(Conversation(mark.id, model, namespace, *figures, opening, provenance, bits))
    return sorted(found, key=lambda each: -each.last_used)


def _runs(survey: Survey, latest: dict[str, float]) -> Iterator[tuple[list[Entry], int, str]]:
    """Yield each branch's entries, its depth and its root.

    `latest` is the last use of each entry or its descendants.
    """

    def in_order(entries: list[Entry]) -> list[Entry]:
        return sorted(entries, key=lambda entry: latest[entry.id])

    stack = [(top, 0, top.parent_id) for top in in_order(survey.tops)]
    while stack:
        first, depth, root = stack.pop()
        run = [first]
        while len(children := survey.children[run[-1].id]) == 1 and children[0].start == run[-1].stop:
            run.append(children[0])
        yield run, depth, root
        stack += [(child, depth + 1, root) for child in in_order(children)]


def branches(survey: Survey, surprisal: Callable[[Array], float] | None) -> Iterator[Branch]:
    """Yield every branch, depth first, with the most recently used of any siblings first."""
    latest: dict[str, float] = {}
    for entry in reversed(survey.reachable):
        latest[entry.id] = max([entry.used, *(latest[child.id] for child in survey.children[entry.id])])
    runs = list(_runs(survey, latest))
    branch_of = {entry.id: id_ for run, _, _ in runs for id_ in [_branch_id(survey, run[-1])] for entry in run}
    measured: dict[tuple[str, int], float] = {}
    for run, depth, root in runs:
        first, last = run[0], run[-1]
        referred = Counter(branch_of.get(entry.reference[1]) for entry in run if entry.reference)
        represents = any(survey.dependants.get(entry.id) for entry in run)
        if surprisal and (fork := (first.parent_id, first.start)) not in measured:
            measured[fork] = surprisal(tokens_of(survey.path_to(first)[:-1])) if first.start else 0.0
        own_group = branch_of[last.id] if represents else None
        yield Branch(
            id=branch_of[last.id],
            depth=depth,
            start=first.start,
            stop=last.stop,
            bytes=sum(entry.total_size for entry in run),
            last_used=max(entry.used for entry in run) if survey.is_end(last) else latest[first.id],
            visits=sum(entry.visits for entry in run),
            ends=any(mark.position == last.stop for mark in _ends_in(survey, last)),
            provenance=root.partition("-")[2],
            rungs=tuple(dict.fromkeys(entry.rung for entry in run)),
            group=referred.most_common(1)[0][0] if referred else own_group,
            d=measured.get((first.parent_id, first.start)),
            bits=mean_bits(run),
        )
