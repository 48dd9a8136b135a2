"""Caches whose tensors lie end to end in one buffer, or in a mapped raw cache file."""

from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from kvdelta.cache.kvcache import KVCache, assemble, contents_of
from kvdelta.format import cachefile, limits
from kvdelta.format.contents import Contents, Slot
from kvdelta.io.mapped import Maps, tensor_at


def allocate(contents: Contents, tokens: Tensor, device: torch.device | None = None) -> KVCache:
    """The cache with its tensors unset."""
    return assemble(contents, tokens, allocate_slots(contents.slots, device))


def allocate_slots(slots: list[Slot], device: torch.device | None = None) -> list[Tensor]:
    size = sum(slot.nbytes for slot in slots)
    if device and device.type != "cpu":
        return _lay_out(slots, limits.allocate_on(device, "This cache", size))
    limits.check_memory("This cache", size)
    # One allocation, by NumPy, which asks for huge pages: faulting in small ones would take a tenth of a restore.
    return _lay_out(slots, torch.from_numpy(np.empty(size + 8, np.uint8)))


def _lay_out(slots: list[Slot], memory: Tensor) -> list[Tensor]:
    dtypes = {slot.dtype for slot in slots}
    typed = {dtype: memory[: len(memory) - len(memory) % dtype.itemsize].view(dtype) for dtype in dtypes}
    return [
        typed[slot.dtype][at // slot.dtype.itemsize : (at + slot.nbytes) // slot.dtype.itemsize].view(slot.shape)
        for slot, at in zip(slots, cachefile.offsets(slots), strict=True)
    ]


def map_file(maps: Maps, path: Path) -> KVCache:
    """A raw cache file, whose pages `maps` can give back."""
    checked, data = KVCache.load(path), maps.read(path)
    contents, starts = contents_of(checked), cachefile.starts(data)
    tensors = [tensor_at(data, starts[slot.name], slot.dtype, *slot.shape) for slot in contents.slots]
    return assemble(contents, checked.tokens.clone(), tensors)


def create_file(maps: Maps, path: Path, contents: Contents, tokens: Tensor) -> KVCache:
    """A new raw cache file, whose tensors are unset."""
    opening = cachefile.opening(contents, tokens)
    body = tensor_at(maps.create(path, opening, contents.nbytes), len(opening), torch.uint8, contents.nbytes)
    return assemble(contents, tokens, _lay_out(contents.slots, body))
