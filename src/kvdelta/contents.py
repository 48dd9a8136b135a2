"""What a cache holds, without its tensors: the part of a header that frames and raw cache files share."""

from dataclasses import dataclass
from typing import Literal

import numpy as np
import torch
from torch import Tensor

from kvdelta import limits
from kvdelta.cache import KVCache, Producer, Provenance, Shape
from kvdelta.kernels.words import FORMAT_OF, FORMATS


@dataclass(frozen=True)
class Layer:
    shape: Shape
    kind: Literal["full", "sliding"] = "full"
    window: int | None = None
    first: int | None = None  # The position of its first row, if that is not the first token's.


@dataclass(frozen=True)
class Contents:
    start: int
    stop: int
    dtype: str
    layers: tuple[Layer, ...]
    provenance: Provenance
    producer: Producer | None = None
    scales: tuple[tuple[float, ...], ...] = ()
    placeholders: tuple[int, ...] = ()

    def __post_init__(self) -> None:
        limits.check_limit("tokens", self.stop, limits.MAX_TOKENS)
        limits.check_limit("layers", len(self.layers), limits.MAX_LAYERS)
        if (
            not 0 <= self.start <= self.stop
            or self.dtype not in FORMATS
            or len(self.scales) not in (0, 2 * len(self.layers))
        ):
            raise ValueError("its positions, dtype or scales are impossible")
        for index, layer in enumerate(self.layers):
            limits.check_limit("channels in a layer", layer.shape.channels, limits.MAX_CHANNELS)
            sliding = layer.kind == "sliding"
            if min(vars(layer.shape).values()) < 1 or sliding != (layer.window is not None):
                raise ValueError(f"layer {index} has an impossible shape or window")
            if layer.first is not None and not (sliding and self.start < layer.first <= self.stop):
                raise ValueError(f"layer {index} has an impossible first position")

    @classmethod
    def of(cls, kv: KVCache) -> "Contents":
        layers = tuple(
            Layer(
                shape, "full" if window is None else "sliding", window, kv.first(i) if kv.first(i) > kv.start else None
            )
            for i, (shape, window) in enumerate(zip(kv.shapes, kv.windows, strict=True))
        )
        dtype = FORMAT_OF[kv.dtype].name
        return cls(kv.start, kv.stop, dtype, layers, kv.provenance, kv.producer, kv.scales(), kv.placeholders)

    @property
    def firsts(self) -> list[int]:
        return [layer.first or self.start for layer in self.layers]

    @property
    def numel(self) -> int:
        return sum(
            layer.shape.channels * (self.stop - first) for layer, first in zip(self.layers, self.firsts, strict=True)
        )

    @property
    def nbytes(self) -> int:
        return self.numel * FORMATS[self.dtype].size

    def tensor_shapes(self) -> list[tuple[int, int, int]]:
        """Of each layer's keys and then its values."""
        return [
            (heads, self.stop - first, dim)
            for layer, first in zip(self.layers, self.firsts, strict=True)
            for heads, dim in (
                (layer.shape.key_heads, layer.shape.key_dim),
                (layer.shape.value_heads, layer.shape.value_dim),
            )
        ]

    def assemble(self, tokens: Tensor, tensors: list[Tensor]) -> KVCache:
        """The cache with these tensors, which come in the order of `tensor_shapes`."""
        scales = [torch.tensor(scale, dtype=torch.float32) for scale in self.scales]
        return KVCache(
            tokens,
            tensors[0::2],
            tensors[1::2],
            windows=[layer.window for layer in self.layers],
            key_scales=scales[: len(self.layers)] or None,
            value_scales=scales[len(self.layers) :] or None,
            start=self.start,
            provenance=self.provenance,
            producer=self.producer,
            placeholders=self.placeholders,
        )

    def allocate(self, tokens: Tensor) -> KVCache:
        """The cache with its rows unset."""
        limits.check_memory("This cache", self.nbytes)
        dtype, shapes = FORMATS[self.dtype].dtype, self.tensor_shapes()
        # One allocation, by NumPy, which asks for huge pages: faulting in small ones would take a tenth of a restore.
        memory = torch.from_numpy(np.empty(self.nbytes + 4, np.uint8))[: self.nbytes].view(dtype)
        parts = memory.split([heads * rows * dim for heads, rows, dim in shapes]) if shapes else ()
        return self.assemble(tokens, [part.view(shape) for part, shape in zip(parts, shapes, strict=True)])
