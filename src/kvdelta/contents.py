"""What a cache holds, without its tensors: the part of a header that frames and raw cache files share."""

import dataclasses
from dataclasses import dataclass
from typing import Literal

import numpy as np
import torch
from torch import Tensor

from kvdelta import limits, records
from kvdelta.cache import KVCache, Producer, Provenance, Shape, worst
from kvdelta.errors import CacheError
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
    quantised: int = 0

    def __post_init__(self) -> None:
        limits.check_limit("tokens", self.stop, limits.MAX_TOKENS)
        limits.check_limit("layers", len(self.layers), limits.MAX_LAYERS)
        if self.dtype not in FORMATS:
            raise records.unknown("dtype", self.dtype)
        if not 0 <= self.start <= self.stop or len(self.scales) not in (0, 2 * len(self.layers)):
            raise ValueError("its positions or scales are impossible")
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
        details = kv.provenance, kv.producer, kv.scales(), kv.placeholders, min(kv.quantised, kv.stop)
        return cls(kv.start, kv.stop, dtype, layers, *details)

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
            quantised=self.quantised,
        )

    def allocate(self, tokens: Tensor, device: torch.device | None = None) -> KVCache:
        """The cache with its rows unset."""
        if device and device.type != "cpu":
            return self.lay_out(tokens, limits.allocate_on(device, "This cache", self.nbytes))
        limits.check_memory("This cache", self.nbytes)
        # One allocation, by NumPy, which asks for huge pages: faulting in small ones would take a tenth of a restore.
        return self.lay_out(tokens, torch.from_numpy(np.empty(self.nbytes + 4, np.uint8))[: self.nbytes])

    def lay_out(self, tokens: Tensor, memory: Tensor) -> KVCache:
        """The cache whose tensors lie end to end in these bytes."""
        words, shapes = memory.view(FORMATS[self.dtype].dtype), self.tensor_shapes()
        parts = words.split([heads * rows * dim for heads, rows, dim in shapes]) if shapes else ()
        return self.assemble(tokens, [part.view(shape) for part, shape in zip(parts, shapes, strict=True)])

    def with_firsts(self, start: int, stop: int, firsts: list[int]) -> "Contents":
        pairs = zip(self.layers, firsts, strict=True)
        layers = tuple(
            layer
            if layer.first is None and first <= start
            else dataclasses.replace(layer, first=first if first > start else None)
            for layer, first in pairs
        )
        return dataclasses.replace(self, start=start, stop=stop, layers=layers, quantised=min(self.quantised, stop))

    def narrow(self, start: int, stop: int) -> "Contents":
        """The part that lies from `start` to `stop`."""
        return self.with_firsts(start, stop, [min(first, stop) for first in self.firsts])

    def join(self, later: "Contents") -> "Contents":
        """Two adjacent parts as one. Where the later has dropped rows, the earlier's are of no more use."""
        if self.stop != later.start:
            raise CacheError(
                f"The prefix ends at {self.stop}, and the frame starts at {later.start}. Pass all the tokens before it."
            )
        kinds = [(part.dtype, part.scales, [layer.shape for layer in part.layers]) for part in (self, later)]
        if kinds[0] != kinds[1] or (self.producer and later.producer and not self.producer.same_as(later.producer)):
            raise CacheError(
                "The prefix has other layers, scales, dtype or producer than the frame. "
                "Pass the cache that it continues."
            )
        firsts = [late if late > later.start else early for early, late in zip(self.firsts, later.firsts, strict=True)]
        # An engine may keep a sliding layer whole, so one part can call it full.
        layers = [late if late.window else early for early, late in zip(self.layers, later.layers, strict=True)]
        return dataclasses.replace(
            later,
            layers=tuple(dataclasses.replace(layer, first=None) for layer in layers),
            provenance=worst(self.provenance, later.provenance),
            quantised=max(self.quantised, later.quantised),
        ).with_firsts(self.start, later.stop, firsts)
