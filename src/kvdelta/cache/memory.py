"""Caches whose tensors lie end to end in one buffer, or in a mapped raw cache file."""

from pathlib import Path

import numpy as np

from kvdelta import arrays
from kvdelta.arrays import CPU, Array, Device
from kvdelta.cache.kvcache import KVCache, assemble
from kvdelta.format import cachefile, limits
from kvdelta.format.contents import Contents, TensorSpec
from kvdelta.io.mapped import Maps, array_at


def allocate(contents: Contents, tokens: Array, device: Device = CPU) -> KVCache:
    """Allocate the cache that `contents` describes. Its tensors are uninitialised."""
    return assemble(contents, tokens, allocate_slots(contents.slots, device), contents.repeats)


def allocate_slots(slots: list[TensorSpec], device: Device = CPU) -> list[Array]:
    """Allocate an uninitialised tensor for each of `slots`, all in one piece of memory."""
    size = sum(slot.nbytes for slot in slots)
    if device == CPU:
        limits.check_memory("This cache", size)
    return _lay_out(slots, arrays.empty(size + 8, np.uint8, device))


def _lay_out(slots: list[TensorSpec], memory: Array) -> list[Array]:
    dtypes = {slot.dtype for slot in slots}
    typed = {dtype: memory[: len(memory) - len(memory) % dtype.itemsize].view(dtype) for dtype in dtypes}
    return [
        typed[slot.dtype][at // slot.dtype.itemsize : (at + slot.nbytes) // slot.dtype.itemsize].reshape(slot.shape)
        for slot, at in zip(slots, cachefile.offsets(slots), strict=True)
    ]


def create_file(maps: Maps, path: Path, contents: Contents, tokens: Array) -> KVCache:
    """Create a raw cache file, and return the uninitialised cache that is mapped from it."""
    opening = cachefile.opening(contents, tokens)
    body = array_at(maps.create(path, opening, contents.nbytes), len(opening), np.uint8, contents.nbytes)
    return assemble(contents, tokens, _lay_out(contents.slots, body))
