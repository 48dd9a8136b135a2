"""Checksums of tensors. They catch accidents, not forgeries."""

from collections.abc import Mapping

import torch
import xxhash
from torch import Tensor

from kvdelta.cache import KVCache


def _feed(hasher: xxhash.xxh3_128, tensor: Tensor) -> None:
    if tensor.numel():
        hasher.update(tensor.contiguous().view(-1).view(torch.uint8).numpy().data)


def tensor_digest(tensor: Tensor) -> str:
    hasher = xxhash.xxh3_128(f"{tensor.dtype.itemsize}{list(tensor.shape)}".encode())
    _feed(hasher, tensor)
    return hasher.hexdigest()


def tensors_digest(tensors: Mapping[str, Tensor]) -> str:
    return xxhash.xxh3_128_hexdigest(
        "".join(f"{name}={tensor_digest(tensors[name])};" for name in sorted(tensors)).encode()
    )


class RowDigest:
    """A digest of a CPU cache's rows from `start` on, which can be extended without reading them again."""

    def __init__(self, cache: KVCache, start: int) -> None:
        self._position = start
        self._heads = [
            (cache.first(layer), head, xxhash.xxh3_128())
            for layer, parts in enumerate(zip(cache.keys, cache.values, strict=True))
            for part in parts
            if part.numel()
            for head in part.view(torch.uint8).numpy()
        ]

    def up_to(self, stop: int) -> bytes:
        """The digest of the digests of each head's rows: layer by layer, keys before values, empty heads left out."""
        digests = []
        for first, head, hasher in self._heads:
            if first < stop:
                rows = head[max(self._position - first, 0) : stop - first]
                hasher.update(rows.data if rows.flags.c_contiguous else rows.tobytes())
                digests.append(hasher.digest())
        self._position = stop
        return xxhash.xxh3_128_digest(b"".join(digests))
