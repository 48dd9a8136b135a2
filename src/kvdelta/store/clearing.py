"""Emptying a store."""

from kvdelta.store import profiles, routes
from kvdelta.store.chunks import CHUNKS, written_at
from kvdelta.store.entry import ENTRIES
from kvdelta.store.settings import SETTINGS
from kvdelta.store.writer import Parts


def clear(parts: Parts) -> None:
    """Remove every conversation, pin, count and profile, and the tiers' copies. The settings stay."""
    backend = parts.trie.backend
    # The frames are listed first, so that a write that starts meanwhile keeps its own.
    frames = [name.removeprefix(CHUNKS) for name in backend.blobs(CHUNKS)]
    profiles.remove_unless(backend, needed=set)
    names = [name for name, _ in backend.scan("") if name not in (SETTINGS, routes.EPOCH)]
    for name in sorted(names, key=lambda name: not name.startswith(ENTRIES)):
        backend.update(name, lambda _: None)
    parts.trie.note_break()
    for name in filter(written_at, frames):
        parts.storage.delete(name)
    parts.storage.purge_tiers()
    backend.scrub()
