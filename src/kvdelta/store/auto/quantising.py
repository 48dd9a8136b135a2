"""Moving the chunks that a lossy store has kept exactly to `sequential`, in order, so that they continue each other."""

import logging
from collections.abc import Iterator, Sequence

from kvdelta.codec import Codec, encoder_of
from kvdelta.format.frame import SINKS, Chunk
from kvdelta.store.auto import sampling
from kvdelta.store.entry import Entry, Step
from kvdelta.store.frames import decode_alone, fetch_frame
from kvdelta.store.index.survey import Survey
from kvdelta.store.index.trie import bytes_of, cut
from kvdelta.store.parts import Parts
from kvdelta.store.segments import past_after, rows_at_once
from kvdelta.store.snapshots import joined

_log = logging.getLogger(__name__)


def exact_runs(survey: Survey, entries: Sequence[Entry]) -> Iterator[list[Entry]]:
    """Yield the exact ones of these chunks in runs that are coded in one call, each after those that lead to it."""

    def goes_on(run: Sequence[Entry], child: Entry) -> bool:
        last = run[-1]
        is_alike = (last.lacks_windows and child.lacks_windows) or not (last.gaps or child.gaps)
        return child.start == last.stop and is_alike and child.stop - run[0].start <= rows_at_once(child)

    exact = (x for x in entries if x.method and not (x.method.needs_tokens or x.reference or x.dependants))
    waiting = {entry.id: entry for entry in sorted(exact, key=lambda entry: entry.start) if entry.start >= SINKS}
    while waiting:
        run = [waiting.pop(next(iter(waiting)))]
        while child := next((x for x in survey.children[run[-1].id] if x.id in waiting and goes_on(run, x)), None):
            run.append(waiting.pop(child.id))
        yield run


def quantise(parts: Parts, codec: Codec, root: str, path: Sequence[Step], run: Sequence[Entry]) -> None:
    """Quantise a run of exact chunks, at which `path` ends. Rows that have been quantised before stay as they are."""
    encoder, storage = encoder_of(codec), parts.storage
    try:
        decoded = [(entry, decode_alone(codec, storage, fetch_frame(storage, entry))) for entry in run]
        first = max((at for at, (_, rows) in enumerate(decoded, 1) if rows.quantised > rows.start), default=0)
        if first == len(run) or decoded[0][1].shapes != encoder.shapes:
            return
        run, rows = run[first:], joined([rows for _, rows in decoded[first:]])
        rows.quantised = min(rows.quantised, rows.start)  # A later turn may count exact chunks among those it restored.
        # The chunks before the run may have been quantised since `path` was read.
        past = past_after(storage, cut(parts.trie.match(root, bytes_of(path), fresh_from=0), rows.start))
        blobs = encoder.chunk_frames(rows, [Chunk(entry.start, entry.stop) for entry in run], past=past)
        for entry, blob in zip(run, blobs, strict=True):
            if not parts.upkeep.replace(entry, blob):  # It has changed, so the rest cannot continue it.
                return
    except sampling.UNREADABLE as error:
        _log.info("Some chunks were not quantised: %s", error)
