"""A disk cache of the tensors that a profile needs but does not hold, such as the embedding and the int8 weights.

They are derived from the model's weights by exact arithmetic, so the profile records only their digest, which is
checked on every load.
"""

import logging
import re
from collections.abc import Callable
from pathlib import Path

from kvdelta.arrays import CPU, Array, Device
from kvdelta.errors import KVDeltaError, ModelError
from kvdelta.format.digests import tensors_digest
from kvdelta.io import files, tensorfile
from kvdelta.profiles.profile import Tensors, malformed

_log = logging.getLogger(__name__)


def folder() -> Path:
    return files.cache_folder() / "derived"


def _path(digest: str) -> Path:
    if not re.fullmatch("[0-9a-f]{32}", digest):
        raise malformed("a digest is not hexadecimal")
    return folder() / f"{digest}.safetensors"


def _read(digest: str) -> dict[str, Array]:
    with tensorfile.opened(_path(digest), ModelError, "") as file:
        return file.arrays()


def save(tensors: dict[str, Array]) -> str:
    """Cache the tensors and return their digest. A failed write is only logged, since they can be derived again."""
    digest = tensors_digest(tensors)
    try:
        files.make_folder(_path(digest).parent)
        with files.atomic_path(_path(digest), overwrite=True) as temporary:
            tensorfile.write(temporary, tensors)
    except KVDeltaError as error:
        _log.warning("Derived weights could not be cached, so each use will load the model. %s", error)
    return digest


def load(digest: str, derive: Callable[[], dict[str, Array]], device: Device = CPU) -> Tensors:
    """Return the cached tensors with this digest. If they are missing or damaged, `derive` them and cache them."""
    try:
        if tensors_digest(_read(digest)) == digest:
            # Checking has read every page. In a fresh mapping, only the rows that are used become resident.
            return Tensors(_read(digest), device=device)
        _log.warning("The cached weights %s are damaged, and will be derived again.", digest)
    except KVDeltaError as error:
        _log.info("The weights %s are not cached, and will be derived. %s", digest, error)
    tensors = derive()
    if save(tensors) != digest:
        raise ModelError("The model's weights are not those that the profile was made from. Use the original model.")
    return Tensors(tensors, device=device)
