"""Which profiles a store still needs."""

import contextlib
import functools

from kvdelta.store import lessons
from kvdelta.store.reader import Damage, fetch_checkpoint, fetch_frame
from kvdelta.store.writer import Parts


def needed_profiles(parts: Parts) -> set[str | None]:
    """Those of its chunks and checkpoints, and those that it has learnt for roots that still have any.

    Raises if a frame cannot be read for any reason but damage, since that one's profile is then unknown.
    """
    survey, storage = parts.trie.survey(), parts.storage
    by_coding: dict[str, str | None] = {}
    for entry in survey.entries.values():
        frames = [(entry.coding, functools.partial(fetch_frame, storage, entry))]
        frames += [
            (each.coding, functools.partial(fetch_checkpoint, storage, each)) for each in entry.checkpoints or ()
        ]
        for coding, fetch in frames:
            with contextlib.suppress(Damage):
                by_coding[coding] = by_coding[coding] if coding in by_coding else fetch().header.prediction.profile
    needed, roots = set(by_coding.values()), {top.parent_id for top in survey.tops}
    for root, lesson in lessons.every(parts.trie.backend).items():
        if root in roots:
            needed.add(lesson.profile)
        else:
            lessons.forget(parts.trie.backend, root)
    return needed
