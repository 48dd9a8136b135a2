"""The store's copies of the profiles that its chunks need. They are never evicted."""

import contextlib
import hashlib
import tempfile
from pathlib import Path
from typing import Any

from kvdelta import files, profile
from kvdelta.errors import ProfileError
from kvdelta.store.backends.base import Backend
from kvdelta.store.entry import seal, unseal

_PROFILES = "profiles/"


def publish(backend: Backend, digest: str) -> None:
    """Every write checks, since a server may have dropped it."""
    if backend.holds(_PROFILES + digest) and backend.read(_PROFILES + digest):
        return
    found = profile.by_digest(digest)
    found.check()
    blob = files.read_bytes(found.path)
    backend.upload(_PROFILES + digest, blob)
    info = found.info
    backend.update(_PROFILES + digest, lambda _: seal([info.model.identity, info.predictor, info.name, len(blob)]))


def obtain(backend: Backend, digest: str) -> None:
    """Make sure that this machine has a profile. Raises `ProfileError` if the store has no sound copy either."""
    with contextlib.suppress(ProfileError):
        profile.by_digest(digest)
        return
    blob = backend.fetch(_PROFILES + digest) if profile.is_digest(digest) else None
    if blob is None or hashlib.sha256(blob).hexdigest() != digest:
        if blob is not None:
            backend.delete(_PROFILES + digest)  # So that its writer puts a sound copy back.
        raise ProfileError(f"Profile {digest[:16]!r} is neither in the store nor on this machine. Import it.")
    folder = files.make_folder(profile.folder())
    with files.reporting("write in", folder), tempfile.TemporaryDirectory(dir=folder) as scratch:
        (path := Path(scratch) / "fetched").write_bytes(blob)
        profile.install(path, oldest=True)


def _listed(backend: Backend) -> dict[str, list[Any]]:
    return {
        name.removeprefix(_PROFILES): opened[0]
        for name, record in backend.scan(_PROFILES)
        if (opened := unseal(record))
    }


def obtain_default(backend: Backend, identity: str, predictor: str) -> None:
    """Fetch a model's default profile, if the store has one, so that a new host need not calibrate."""
    for digest, fields in _listed(backend).items():
        if fields[:3] == [identity, predictor, profile.DEFAULT_NAME]:
            with contextlib.suppress(ProfileError):
                return obtain(backend, digest)
    return None


def total_bytes(backend: Backend) -> int:
    return sum(fields[3] for fields in _listed(backend).values())
