"""Which stored rows make up a checkpoint's sliding windows, and which rows no checkpoint needs. It reads no frame.

A checkpoint names a range of positions. The rows of that range are in the chunks that hold their own windows, and in
pieces (`WindowRows`) that all checkpoints on a path share. A piece lies in the entry that holds its last token, so it
serves only the checkpoints at or after that token.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from kvdelta.store.entry import Entry, Step, WindowRows


class Source(NamedTuple):
    """The stored rows of the sliding layers from position `start` to `stop`."""

    start: int
    stop: int
    entry: Entry
    piece: WindowRows | None  # None if the rows are in the entry's own chunk.


def sources(path: Sequence[Step], first: int, position: int) -> list[Source]:
    """Return what a path has of the rows from `first` to `position`, in order. Neighbours may overlap or leave gaps."""
    found = []
    for entry, stop in (step for step in path if step.stop > first and step.entry.start < position):
        stop = min(stop, position)
        if not (entry.gaps or entry.recomputed):
            found.append(Source(entry.start, stop, entry, None))
        found += [Source(x.start, x.position, entry, x) for x in entry.windows if first < x.position <= stop]
    useful: list[Source] = []
    for source in sorted(found, key=lambda each: (max(each.start, first), -each.stop)):
        if not useful or source.stop > useful[-1].stop:
            useful.append(source)
    return useful


def missing(path: Sequence[Step], first: int, position: int) -> list[range]:
    """Return the stretches from `first` to `position` whose rows the path lacks, in order."""
    found = sources(path, first, position)
    gaps = map(range, [first, *(each.stop for each in found)], [*(each.start for each in found), position])
    return list(filter(None, gaps))


def unneeded(entries: Sequence[Entry], find: Callable[[str], Entry | None]) -> Iterator[WindowRows]:
    """Yield the pieces in these entries that lie in no checkpoint's range, on any branch.

    Args:
        find: Reads the entry that has a given key, for the branches that `entries` do not cover.
    """
    known: dict[str, Entry | None] = {entry.key: entry for entry in entries}

    def is_needed(holder: Entry, piece: WindowRows) -> bool:
        waiting = [(holder, holder.key)]  # Each key to visit, after the entry that lists it.
        while waiting:
            parent, key = waiting.pop()
            if key not in known:
                known[key] = find(key)
            if not (entry := known[key]):
                if not (current := find(parent.key)) or current.links != parent.links:
                    return True  # A merge has just moved its checkpoints, so it is left to the next write or sweep.
                continue
            # Ranges only move forward, so on each branch the first checkpoint after the piece decides.
            after = [x for x in entry.checkpoints or () if x.position >= piece.position and x.first is not None]
            if after and (after[0].first or 0) < piece.position:
                return True
            span = range(piece.position, after[0].position if after else entry.stop + 1)
            keys = [entry.key_of_child(fork) for fork in entry.children or () if fork[0] in span]
            waiting += [(entry, each) for each in sorted(keys, key=known.__contains__)]  # The known ones go first.
        return False

    return (piece for entry in entries for piece in entry.windows if not is_needed(entry, piece))
