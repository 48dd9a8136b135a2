"""The store's copies of the profiles that its chunks need. They are never evicted.

A profile that is larger than the largest blob that the storage takes is kept in pieces. A folder's copy is a hard link
to this machine's, where both are on one file system, so that the bytes are on the disk once.
"""

import hashlib
import logging
import math
from collections.abc import Callable, Collection, Iterator
from typing import NamedTuple

from kvdelta.errors import ProfileError, StoreError
from kvdelta.io import files
from kvdelta.predictors.auto import Auto
from kvdelta.profiles import profile
from kvdelta.store.backends.base import Backend
from kvdelta.store.backends.dry_run import DryRunBackend
from kvdelta.store.index.records import parse, seal

_log = logging.getLogger(__name__)

_PROFILES = "profiles/"
_PIECE_BYTES = 1 << 26


class _Record(NamedTuple):
    """What the index records of a profile."""

    identity: str
    fit: str
    name: str
    size: int
    piece_bytes: int = 0  # 0 if it is one blob.

    def blobs(self, digest: str) -> list[str]:
        """Return the names of the profile's pieces.

        Each includes the size of a piece, so that two writers that cut differently do not mix their pieces.
        """
        if not self.piece_bytes:
            return [_PROFILES + digest]
        count = math.ceil(self.size / self.piece_bytes)
        return [f"{_PROFILES}{digest}-{self.piece_bytes}-{index}" for index in range(count)]


def publish(backend: Backend, digest: str) -> None:
    """Make sure that the store has a profile. Raises `ProfileError` if this machine has no sound copy to give it.

    Every write checks, since a server may have dropped it. It looks at the record and the first blob: a reader that
    finds any other piece missing takes the record away.
    """
    record = parse(backend.read(_PROFILES + digest), _Record)
    if record and backend.holds(record.blobs(digest)[0]):
        return
    if not profile.is_sound(digest):
        obtain(backend, digest)  # Perhaps only the record is lost.
    found = profile.by_digest(digest)
    with files.reporting("read", found.path), found.path.open("rb") as file:
        size, largest = found.path.stat().st_size, backend.largest_blob
        piece_bytes = int(min(largest, _PIECE_BYTES)) if size > largest else 0
        new = _Record(found.info.model.identity, found.info.predictor, found.info.name, size, piece_bytes)
        for name in new.blobs(digest):
            if piece_bytes or not backend.link(name, found.path):
                backend.upload(name, file.read(piece_bytes or size))
        backend.note_written(size)
    backend.update(_PROFILES + digest, lambda _: seal(new))


def obtain(backend: Backend, digest: str) -> None:
    """Make sure that this machine has a sound copy of a profile. Raises `ProfileError` if the store has none either."""
    if profile.is_sound(digest):
        return
    sealed = backend.read(_PROFILES + digest) if profile.is_digest(digest) else None
    with files.scratch_folder(profile.folder()) as scratch:
        hasher = hashlib.sha256()
        with (scratch / "fetched").open("wb") as file:
            for piece in _pieces(backend, digest, parse(sealed, _Record)):
                hasher.update(piece)
                file.write(piece)
        if hasher.hexdigest() == digest:
            installed = profile.install(scratch / "fetched", oldest=True)
            backend.link(_PROFILES + digest, installed.path)
            return
    if sealed:  # Without its record, the next writer that has the profile puts it back.
        try:
            with backend.impatient():
                backend.swap(_PROFILES + digest, sealed, None)
        except StoreError as error:
            _log.debug("The record of a lost profile was not removed: %s", error)
    raise ProfileError(
        f"A sound copy of profile {digest[:16]!r} is neither in the store nor on this machine. Import it, write from "
        "a host that has it, or remove the conversations that need it with `kvdelta store rm`."
    )


def _pieces(backend: Backend, digest: str, record: _Record | None) -> Iterator[bytes]:
    """Yield a profile's pieces, stopping at the first that is missing."""
    for name in record.blobs(digest) if record else [_PROFILES + digest] if profile.is_digest(digest) else ():
        if (piece := backend.fetch(name)) is None:
            return
        yield piece


def _listed(backend: Backend) -> dict[str, _Record]:
    found = ((name.removeprefix(_PROFILES), parse(record, _Record)) for name, record in backend.scan(_PROFILES))
    return {digest: record for digest, record in found if record}


def obtain_default(backend: Backend, identity: str, fit: str) -> None:
    """Fetch a model's default profile, if the store has one, so that a new host need not calibrate.

    This machine's copies of the others that the store has for the model are mended, since one may be its default.
    """
    obtained = False
    for digest, record in _listed(backend).items():
        if record[:3] == (identity, fit, profile.DEFAULT_NAME) and (not obtained or profile.is_installed(digest)):
            try:
                obtain(backend, digest)
                obtained = True
            except ProfileError as error:
                _log.info("The store's copy of a profile could not be fetched: %s", error)


def is_published(backend: Backend, digest: str) -> bool:
    return backend.read(_PROFILES + digest) is not None


def remove_unless(backend: Backend, needed: Callable[[], Collection[str | None]]) -> int:
    """Remove the profiles that are not `needed`, and return the bytes freed.

    Their records go first, and `needed` is then asked again. So a write that was under way either shows in the answer,
    or its host finds the record gone at its next write, and puts the profile back.
    """
    wanted = needed()
    unwanted = {digest: record for digest, record in _listed(backend).items() if digest not in wanted}
    sealed = {digest: backend.read(_PROFILES + digest) for digest in unwanted}
    for digest in unwanted:
        backend.update(_PROFILES + digest, lambda _: None)
    wanted, freed = needed() if unwanted else wanted, 0
    for digest, record in unwanted.items():
        if digest in wanted or is_published(backend, digest):
            backend.swap(_PROFILES + digest, None, sealed[digest])
            continue
        for name in record.blobs(digest):
            backend.delete(name)
        freed += record.size
        # The store learnt it, so nothing else has a use for this machine's copy.
        if record.name == Auto.name and not isinstance(backend, DryRunBackend):
            profile.uninstall(digest)
    return freed


def total_bytes(backend: Backend) -> int:
    return sum(record.size for record in _listed(backend).values())
