"""A disk cache of the tensors that a profile needs but does not hold, such as the embedding and the int8 weights.

They are derived from the checkpoint by exact arithmetic, so the profile records only their digest, which is checked on
every load.
"""

import contextlib
import re
from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor

from kvdelta.errors import KVDeltaError, ModelError
from kvdelta.format.digests import tensors_digest
from kvdelta.io import files, tensorfile
from kvdelta.profiles.profile import Tensors, malformed


def folder() -> Path:
    return files.cache_folder() / "derived"


def _path(digest: str) -> Path:
    if not re.fullmatch("[0-9a-f]{32}", digest):
        raise malformed("a digest is not hexadecimal")
    return folder() / f"{digest}.safetensors"


def _read(digest: str) -> dict[str, Tensor]:
    with tensorfile.opened(_path(digest), ModelError, "") as file:
        return tensorfile.read_all(file)


def save(tensors: dict[str, Tensor]) -> str:
    """Cache the tensors and return their digest. A failed write is ignored, since they can be derived again."""
    digest = tensors_digest(tensors)
    with contextlib.suppress(KVDeltaError):
        files.make_folder(_path(digest).parent)
        with files.atomic_path(_path(digest), overwrite=True) as temporary:
            tensorfile.write(temporary, tensors)
    return digest


def load(digest: str, derive: Callable[[], dict[str, Tensor]], device: torch.device | None = None) -> Tensors:
    with contextlib.suppress(KVDeltaError):
        if tensors_digest(_read(digest)) == digest:
            return Tensors(
                _read(digest), device=device
            )  # A fresh mapping: only the rows that are used become resident.
    tensors = derive()
    if save(tensors) != digest:
        raise ModelError(
            "The model's weights are not those that the profile was made from. Use the original checkpoint."
        )
    return Tensors(tensors, device=device)
