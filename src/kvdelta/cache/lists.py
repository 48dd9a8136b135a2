"""Attention layers as parallel lists of keys, values, windows and scales, which is how most callers have them."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, Protocol, TypeVar

import torch
from torch import Tensor

from kvdelta.cache.layers import Rows, rows_of
from kvdelta.errors import CacheError

Scales = Sequence[Tensor | float]
T = TypeVar("T")


class _Cache(Protocol):
    attention: tuple[Rows, ...]


def to_rows(
    keys: Iterable[Tensor],
    values: Iterable[Tensor],
    windows: Sequence[int | None] | None,
    key_scales: Scales | None,
    value_scales: Scales | None,
) -> list[Rows]:
    keys, values = list(keys), list(values)
    windows = [None] * len(keys) if windows is None else list(windows)
    if not len(keys) == len(values) == len(windows):
        raise CacheError(
            f"There are {len(keys)} layers of keys, {len(values)} of values and {len(windows)} windows. "
            "Give one of each for every layer of the model."
        )
    given = {"keys": key_scales, "values": value_scales}
    scales = {name: _vectors(each) for name, each in given.items() if each is not None}
    of_one_dtype = len({getattr(part, "dtype", None) for part in (*keys, *values)}) == 1
    if any(len(each) != len(keys) for each in scales.values()) or (len(scales) == 1 and of_one_dtype):
        raise CacheError("Scales belong to FP8 caches. Give both `key_scales` and `value_scales`, one for each layer.")
    return [
        rows_of({"keys": _unbatched(k), "values": _unbatched(v)}, {n: each[i] for n, each in scales.items()}, window)
        for i, (k, v, window) in enumerate(zip(keys, values, windows, strict=True))
    ]


def _unbatched(part: Tensor) -> Tensor:
    return part[0] if isinstance(part, Tensor) and part.ndim == 4 and len(part) == 1 else part


def _vectors(scales: Scales) -> list[Tensor]:
    try:
        return [torch.as_tensor(scale, dtype=torch.float32).detach().cpu().flatten() for scale in scales]
    except (TypeError, ValueError) as error:
        raise CacheError(f"Scales must be a list with numbers for each layer ({error}).") from error


def change_each(cache: _Cache, items: Sequence[T], change: Callable[[Rows, T], Rows]) -> None:
    if len(items) != len(cache.attention):
        raise CacheError(f"The cache has {len(cache.attention)} layers, not {len(items)}. Make a new KVCache.")
    cache.attention = tuple(map(change, cache.attention, items))


class _Linked(list[Tensor]):
    """A list that tells its cache when an item is replaced."""

    def __init__(self, items: Iterable[Tensor], changed: Callable[[list[Tensor]], None]) -> None:
        super().__init__(items)
        self._changed = changed

    def __setitem__(self, index: Any, item: Any) -> None:
        super().__setitem__(index, item)
        self._changed(self)

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        """A copy is a plain list."""
        return list, (list(self),)


class Parts:
    """Each layer's "keys", or its "values". A layer without them gives its first part as keys, and no values."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __get__(self, cache: _Cache, _: object = None) -> list[Tensor]:
        return _Linked(map(self._of, cache.attention), lambda parts: self.__set__(cache, parts))

    def __set__(self, cache: _Cache, parts: Sequence[Tensor]) -> None:
        change_each(cache, parts, lambda layer, part: layer.with_parts({**layer.parts, self._name: part}))

    def _of(self, layer: Rows) -> Tensor:
        if self._name in layer.parts:
            return layer.parts[self._name]
        first = next(iter(layer.parts.values()))
        return first if self._name == "keys" else first[:, :, :0]


class PartScales:
    """Each layer's scale for one part, or None unless all have one."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __get__(self, cache: _Cache, _: object = None) -> list[Tensor] | None:
        if not cache.attention or any(self._name not in layer.scales for layer in cache.attention):
            return None
        return _Linked((layer.scales[self._name] for layer in cache.attention), lambda x: self.__set__(cache, x))

    def __set__(self, cache: _Cache, scales: Scales | None) -> None:
        def change(layer: Rows, scale: Tensor | None) -> Rows:
            merged = {**layer.scales, self._name: scale}
            return rows_of(
                layer.parts, {name: x for name, x in merged.items() if x is not None}, layer.window, layer.ggml
            )

        change_each(cache, [None] * len(cache.attention) if scales is None else _vectors(scales), change)
