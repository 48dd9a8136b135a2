"""Digests that identify tensors and files by their contents. They catch accidents, not forgeries."""

import functools
from collections.abc import Mapping
from pathlib import Path

import numpy as np
import xxhash

from kvdelta.arrays import Array
from kvdelta.io import files


def tensor_digest(tensor: Array) -> str:
    hasher = xxhash.xxh3_128(f"{tensor.dtype.itemsize}{list(tensor.shape)}".encode())
    if tensor.size:
        hasher.update(tensor.ravel().view(np.uint8).data)
    return hasher.hexdigest()


def tensors_digest(tensors: Mapping[str, Array]) -> str:
    return xxhash.xxh3_128_hexdigest(
        "".join(f"{name}={tensor_digest(tensors[name])};" for name in sorted(tensors)).encode()
    )


def file_digest(path: Path) -> str:
    """Return the digest of a file or of a folder's files. It is cached until a size, time or inode changes."""
    with files.reporting("read", path):
        found = sorted(each for each in path.iterdir() if each.is_file()) if path.is_dir() else [path]
        stats = [(each, each.stat()) for each in found]
        return _contents_digest(tuple((each, s.st_size, s.st_mtime_ns, s.st_ctime_ns, s.st_ino) for each, s in stats))


@functools.lru_cache(256)
def _contents_digest(stamps: tuple[tuple[Path, int, int, int, int], ...]) -> str:
    hasher = xxhash.xxh3_128()
    for path, size, *_ in stamps:
        hasher.update(size.to_bytes(8, "little"))
        with path.open("rb") as file:
            while piece := file.read(1 << 22):
                hasher.update(piece)
    return hasher.hexdigest()
