"""Tensors derived from a checkpoint by exact arithmetic. They are cached, and checked against a profile's digest."""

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


def _path(digest: str) -> Path:
    if not re.fullmatch("[0-9a-f]{32}", digest):
        raise malformed("a digest is not hexadecimal")
    return files.cache_folder() / "derived" / f"{digest}.safetensors"


def _read(digest: str) -> dict[str, Tensor]:
    with tensorfile.opened(_path(digest), ModelError, "") as file:
        return tensorfile.read_all(file)


def save(tensors: dict[str, Tensor]) -> str:
    """Returns their digest. If the cache cannot be written, they are derived again next time."""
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
