"""A store's own contents, as caches to fit a profile on."""

import logging
from collections.abc import Iterable, Iterator, Sequence

from kvdelta.cache import KVCache, Producer
from kvdelta.codec import Codec
from kvdelta.errors import FrameError, ProfileError, VersionError
from kvdelta.format.frame import Frame
from kvdelta.store import snapshots
from kvdelta.store.chunks import ChunkStorage
from kvdelta.store.entry import Attachment, Entry, root_id, with_provenance
from kvdelta.store.frames import decode_alone, fetch_attachment, fetch_current, fetch_frame
from kvdelta.store.index.survey import Survey

_log = logging.getLogger(__name__)

UNREADABLE = (FrameError, ProfileError, VersionError)  # The errors for which a chunk is passed over.


def by_last_use(survey: Survey, root: str) -> list[Entry]:
    """Return a root's entries, the most recently used first. Each is dated by the last use of any path through it."""
    used: dict[str, float] = {}  # Only a path's last entry records each use.
    below = list(survey.below([top for top in survey.tops if top.parent_id == root]))
    for entry in reversed(below):
        used[entry.id] = max([entry.used, *(used[child.id] for child in survey.children[entry.id])])
    return sorted((each._replace(used=used[each.id]) for each in below), key=lambda each: (-each.used, -each.start))


def entries_under(survey: Survey, root: str) -> list[Entry]:
    """Return a root's exact chunks that decode by themselves, the most recently used first."""
    usable = [x for x in by_last_use(survey, root) if x.method and not x.method.needs_tokens and not x.reference]
    return [entry for entry in usable if entry.layout == usable[0].layout]


def latest_root(survey: Survey, storage: ChunkStorage, namespace: str) -> str | None:
    """Return the root of the exact caches that were last used in a namespace, or None if it has none."""
    roots = {
        top.parent_id: entries_under(survey, top.parent_id) for top in {t.parent_id: t for t in survey.tops}.values()
    }
    for root, entries in sorted(roots.items(), key=lambda pair: -max((each.used for each in pair[1]), default=0)):
        made = producer_in(namespace, root, storage, entries[0]) if entries else None
        if made and root == with_provenance(root, "exact"):
            return root
    return None


def producer_in(namespace: str, root: str, storage: ChunkStorage, entry: Entry) -> Producer | None:
    """Return the producer of the caches under `root`, or None if they are another namespace's.

    A root is only a hash, so the producer is read from `entry`, which may be any chunk under it.
    """
    try:
        contents = fetch_current(storage, entry)[1].header.contents
    except UNREADABLE:
        return None
    made = contents.producer or Producer("", "", contents.dtype)
    return made if with_provenance(root, "exact") == root_id(namespace, made, "exact") else None


def caches(codec: Codec, storage: ChunkStorage, entries: Sequence[Entry]) -> Iterator[KVCache]:
    """Yield each chunk as a cache, and before it each piece of windows that its entry holds, just as they are coded."""
    for entry in entries:
        yield from _decoded(codec, storage, [*_windows_in(entry), entry])


def runs(caches: Iterable[KVCache], longest: int) -> Iterator[KVCache]:
    """Join caches, which come from the last to the first, wherever they follow each other with the same layers.

    A run ends once it has `longest` tokens. A chunk that the next one leaves midway is cut there.
    """
    joining: dict[tuple[bool, ...], list[KVCache]] = {}  # By which layers hold rows.
    for kv in caches:
        run = joining.setdefault(tuple(layer.count == len(kv) for layer in kv.attention), [])
        if run and (not kv.start < run[0].start <= kv.stop or sum(map(len, run)) >= longest):
            yield snapshots.joined(run)
            run.clear()
        run.insert(0, kv.slice(kv.start, run[0].start) if run else kv)
    yield from map(snapshots.joined, joining.values())


def windows_of(codec: Codec, storage: ChunkStorage, entries: Sequence[Entry]) -> Iterator[KVCache]:
    """Yield only the pieces of windows that these entries hold."""
    return _decoded(codec, storage, (record for entry in entries for record in _windows_in(entry)))


def training_caches(codec: Codec, storage: ChunkStorage, entries: Sequence[Entry]) -> Iterator[KVCache]:
    """Yield the rows that `caches` does, with half of each piece of windows joined to the other layers' rows.

    A short conversation's chunks hold all the layers. A fit that had never seen them together would predict those
    chunks wildly.
    """
    for entry in entries:
        for chunk in _decoded(codec, storage, [entry]):
            for piece in windows_of(codec, storage, [entry]):  # They come from the last to the first.
                middle = max((piece.start + piece.stop) // 2, chunk.start)
                if middle < piece.stop <= chunk.stop:
                    yield chunk.slice(piece.stop, chunk.stop)
                    yield snapshots.completed(chunk.slice(middle, piece.stop), piece.slice(middle, piece.stop))
                    chunk, piece = chunk.slice(chunk.start, middle), piece.slice(piece.start, middle)
                yield piece
            yield chunk


def _windows_in(entry: Entry) -> list[Attachment]:
    """Return an entry's frames that hold windows, from the last to the first."""
    own = [each for each in entry.checkpoints or () if entry.lacks_windows and each.first is None]
    return [*own[-1:], *reversed(entry.windows)]


def _decoded(codec: Codec, storage: ChunkStorage, records: Iterable[Entry | Attachment]) -> Iterator[KVCache]:
    for record in records:
        try:
            yield decode_alone(codec, storage, fetch_either(storage, record)).without_states()
        except UNREADABLE as error:  # The rows of a window go as their conversation moves on.
            _log.info("A frame was left out of a sample: %s", error)


def fetch_either(storage: ChunkStorage, record: Entry | Attachment) -> Frame:
    return fetch_frame(storage, record) if isinstance(record, Entry) else fetch_attachment(storage, record)


def first_tokens(entries: Sequence[Entry], count: float) -> Sequence[Entry]:
    """Return as few of the first entries as hold `count` tokens, or all of them if they hold fewer."""
    for index, entry in enumerate(entries):
        if (count := count - (entry.stop - entry.start)) <= 0:
            return entries[: index + 1]
    return entries
