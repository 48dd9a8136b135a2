"""Memory-mapped files whose pages can be released, so that a cache of any size is processed in bounded memory."""

import math
import mmap
import os
import sys
import weakref
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from kvdelta.arrays import Array
from kvdelta.io import files

# Linux refuses a copy-on-write map that is larger than its memory, unless it is told to reserve nothing for it.
_MAP_NORESERVE = 0x4000  # Python names this flag only from 3.13 on.
_COPY_ON_WRITE: dict[str, Any] = (
    {"flags": mmap.MAP_PRIVATE | _MAP_NORESERVE} if sys.platform == "linux" else {"access": mmap.ACCESS_COPY}
)


class Maps:
    """The files that one job has mapped into memory. Each stays mapped only while something views it."""

    def __init__(self) -> None:
        self._maps: weakref.WeakSet[mmap.mmap] = weakref.WeakSet()

    def release(self) -> None:
        """Give the mapped pages back to the system. They are read again when they are next touched."""
        if sys.platform != "win32":  # Windows has no such call, and trims mapped pages by itself.
            for mapped in self._maps:
                mapped.madvise(mmap.MADV_DONTNEED)

    def read(self, path: Path) -> memoryview:
        """Map a file for reading. The view is copy-on-write, because the kernels and torch want a writable buffer."""
        with files.reporting("read", path), files.open_shared(path) as file:
            if not os.fstat(file.fileno()).st_size:  # An empty file or a pipe cannot be mapped.
                return memoryview(bytearray(file.read()))
            self._maps.add(mapped := mmap.mmap(file.fileno(), 0, **_COPY_ON_WRITE))
        return memoryview(mapped)

    def create(self, path: Path, opening: bytes, size: int) -> memoryview:
        """Create and map a file of `opening` followed by `size` more bytes.

        The disk space is reserved now, because a write through a mapping cannot report a full disk.
        """
        with files.reporting("write", path), files.open_shared(path, "wb+") as file:
            file.write(opening)
            file.flush()
            if hasattr(os, "posix_fallocate"):
                os.posix_fallocate(file.fileno(), 0, len(opening) + size)
            file.truncate(len(opening) + size)
            self._maps.add(mapped := mmap.mmap(file.fileno(), 0))
        return memoryview(mapped)


def array_at(data: memoryview, offset: int, dtype: DTypeLike, *shape: int) -> Array:
    """Return an array that views `data` from `offset` on, without copying it."""
    count = math.prod(shape)
    return np.frombuffer(data, dtype, count, offset).reshape(shape) if count else np.empty(shape, dtype)
