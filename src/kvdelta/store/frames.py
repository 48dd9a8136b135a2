"""Fetching a store's frames, and telling damage from what this host merely cannot read."""

from typing import NamedTuple

from kvdelta.cache import KVCache
from kvdelta.codec import Codec, decoder_of
from kvdelta.errors import FrameError, KVDeltaError, LimitError
from kvdelta.format.frame import Chunk, Frame, damaged
from kvdelta.store import profiles
from kvdelta.store.chunks import ChunkStorage, written_at
from kvdelta.store.entry import Attachment, Entry, WindowRows
from kvdelta.store.index.records import later_release
from kvdelta.store.index.trie import Trie


class Damage(FrameError):
    """Proof that a stored chunk is of no use to anyone. No other error lets a reader or a writer remove a chunk."""

    def __init__(self, cause: str) -> None:
        super().__init__(*damaged(cause).args)


class Fault(NamedTuple):
    """A chunk or a checkpoint that could not be restored, and the error that stopped it."""

    entry: Entry
    error: KVDeltaError
    attachment: Attachment | None = None  # The one that failed, if the entry's own chunk did not.

    @property
    def proven(self) -> bool:
        """Whether the stored data is damaged, as opposed to unreadable by this host, by this release or just now."""
        return isinstance(self.error, Damage)


def _parsed(storage: ChunkStorage, name: str) -> tuple[Frame, list[Chunk]]:
    if written_at(name) is None:
        raise later_release(f"a chunk named {name!r}")
    blob = storage.fetch(name)
    if blob is None:
        raise Damage("it is missing, or no longer matches its checksum")
    try:
        frame = Frame(blob, sound=True)
        return frame, frame.chunks()
    except (FrameError, LimitError) as error:  # It is just as it was written, so its writer knew another format.
        raise later_release(f"a chunk that this kvdelta cannot parse ({error})") from error


def fetch_frame(storage: ChunkStorage, entry: Entry) -> Frame:
    """Fetch an entry's frame, and raise `Damage` unless it is the chunk that the entry describes."""
    frame, chunks = _parsed(storage, entry.blob)
    held = [(chunk.start, chunk.stop, chunk.digest.hex()) for chunk in chunks]
    if held != [(entry.start, entry.stop, entry.digest)] or (frame.header.contents.states and not entry.lacks_state):
        raise Damage("it is not the chunk that the index names")
    return frame


def fetch_current(storage: ChunkStorage, entry: Entry) -> tuple[Entry, Frame]:
    """Fetch an entry's frame, even if the chunk has been coded again since. Returns the current entry too."""
    while True:
        try:
            return entry, fetch_frame(storage, entry)
        except Damage:
            current = Trie(storage.backend).find(entry.key, entry.id)
            if current is None or current.blob == entry.blob or current.links != entry.links:
                raise
            entry = current


def fetch_attachment(storage: ChunkStorage, attachment: Attachment) -> Frame:
    """Fetch the frame of a checkpoint or of windows' rows, and raise `Damage` unless the index describes it."""
    frame, _ = _parsed(storage, attachment.blob)
    bounds = [attachment.start, attachment.position] if isinstance(attachment, WindowRows) else [attachment.position]
    if list(frame.bounds[-len(bounds) :]) != bounds:
        raise Damage("it is not the checkpoint that the index names")
    return frame


def fetch_current_rows(storage: ChunkStorage, entry: Entry, piece: WindowRows) -> Frame:
    """Fetch the frame of some windows' rows, even if they have been coded again since the entry was read."""
    try:
        return fetch_attachment(storage, piece)
    except Damage:
        current = Trie(storage.backend).find(entry.key, entry.id)
        for other in current.windows if current and current.agrees_with(entry, piece.position) else ():
            if (other.start, other.position) == (piece.start, piece.position) and other.blob != piece.blob:
                return fetch_attachment(storage, other)
        raise


def obtain_profile(storage: ChunkStorage, frame: Frame) -> None:
    if digest := frame.header.prediction.profile:
        profiles.obtain(storage.backend, digest)


def restore_alone(codec: Codec, storage: ChunkStorage, entry: Entry | None) -> KVCache:
    """Return the rows of a chunk that a delta refers to."""
    if entry is None:
        raise Damage("the chunk that it is a delta against is gone")
    entry, frame = fetch_current(storage, entry)
    if not entry.stands_alone:
        raise damaged("the chunk that it is a delta against has been coded again")
    return decode_alone(codec, storage, frame)


def decode_alone(codec: Codec, storage: ChunkStorage, frame: Frame) -> KVCache:
    """Decode a frame that needs no other chunk, first fetching its profile if this machine lacks it."""
    obtain_profile(storage, frame)
    return decoder_of(codec).restore(frame)
