"""Caches whose tensors lie end to end in one buffer, or in a mapped raw cache file."""

from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from kvdelta.cache.kvcache import KVCache, assemble, contents_of
from kvdelta.format import cachefile, limits
from kvdelta.format.contents import Contents, TensorSpec
from kvdelta.io.mapped import Maps, tensor_at


def allocate(contents: Contents, tokens: Tensor, device: torch.device | None = None) -> KVCache:
    """Allocate the cache that `contents` describes. Its tensors are uninitialised."""
    return assemble(contents, tokens, allocate_slots(contents.slots, device))


def allocate_slots(slots: list[TensorSpec], device: torch.device | None = None) -> list[Tensor]:
    """Allocate an uninitialised tensor for each of `slots`, all in one piece of memory."""
    size = sum(slot.nbytes for slot in slots)
    if device and device.type != "cpu":
        return _lay_out(slots, limits.allocate_on(device, "This cache", size))
    limits.check_memory("This cache", size)
    # NumPy asks for huge pages and torch does not. Faulting in small pages would take a tenth of a restore's time.
    return _lay_out(slots, torch.from_numpy(np.empty(size + 8, np.uint8)))


def _lay_out(slots: list[TensorSpec], memory: Tensor) -> list[Tensor]:
    dtypes = {slot.dtype for slot in slots}
    typed = {dtype: memory[: len(memory) - len(memory) % dtype.itemsize].view(dtype) for dtype in dtypes}
    return [
        typed[slot.dtype][at // slot.dtype.itemsize : (at + slot.nbytes) // slot.dtype.itemsize].view(slot.shape)
        for slot, at in zip(slots, cachefile.offsets(slots), strict=True)
    ]


def map_file(maps: Maps, path: Path) -> KVCache:
    """Map a raw cache file as a cache, whose pages `maps` can release."""
    checked, data = KVCache.load(path), maps.read(path)
    contents, starts = contents_of(checked), cachefile.starts(data)
    tensors = [tensor_at(data, starts[slot.name], slot.dtype, *slot.shape) for slot in contents.slots]
    return assemble(contents, checked.tokens.clone(), tensors)


def create_file(maps: Maps, path: Path, contents: Contents, tokens: Tensor) -> KVCache:
    """Create a raw cache file, and return the uninitialised cache that is mapped from it."""
    opening = cachefile.opening(contents, tokens)
    body = tensor_at(maps.create(path, opening, contents.nbytes), len(opening), torch.uint8, contents.nbytes)
    return assemble(contents, tokens, _lay_out(contents.slots, body))
