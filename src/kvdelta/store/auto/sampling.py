"""A store's own contents, as caches to fit a profile on."""

import logging
from collections.abc import Iterator, Sequence

from kvdelta.cache import KVCache, Producer
from kvdelta.codec import Codec
from kvdelta.errors import FrameError, ProfileError, VersionError
from kvdelta.store.chunks import ChunkStorage
from kvdelta.store.entry import Entry, root_id, with_provenance
from kvdelta.store.frames import decode_alone, fetch_checkpoint, fetch_current, fetch_frame
from kvdelta.store.index.survey import Survey

_log = logging.getLogger(__name__)

UNREADABLE = (FrameError, ProfileError, VersionError)  # The errors for which a chunk is passed over.


def entries_under(survey: Survey, root: str) -> list[Entry]:
    """Return a root's exact chunks that decode by themselves, the most recently used first."""
    used: dict[str, float] = {}  # Only a path's last entry records each use.
    below = list(survey.below([top for top in survey.tops if top.parent_id == root]))
    for entry in reversed(below):
        used[entry.id] = max([entry.used, *(used[child.id] for child in survey.children[entry.id])])
    usable = [each for each in below if each.method and not each.method.needs_tokens and not each.reference]
    usable.sort(key=lambda entry: (-used[entry.id], -entry.start))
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
    """Yield each chunk as a cache.

    A chunk that leaves its windows to checkpoints is preceded by its last checkpoint.
    """
    for entry in entries:
        try:
            if entry.lacks_windows and entry.checkpoints:
                yield decode_alone(codec, storage, fetch_checkpoint(storage, entry.checkpoints[-1])).without_states()
            yield decode_alone(codec, storage, fetch_frame(storage, entry))
        except UNREADABLE as error:
            _log.info("A chunk was left out of a sample: %s", error)


def first_tokens(entries: Sequence[Entry], count: float) -> Sequence[Entry]:
    """Return as few of the first entries as hold `count` tokens, or all of them if they hold fewer."""
    for index, entry in enumerate(entries):
        if (count := count - (entry.stop - entry.start)) <= 0:
            return entries[: index + 1]
    return entries
