"""Launches that take many groups of channels to their components, and back to rows."""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any, TypeVar

import numpy as np
import torch

from kvdelta import arrays
from kvdelta.arrays import FP32, Array
from kvdelta.kernels.interface import LayerSlice
from kvdelta.kernels.triton import layer, products
from kvdelta.kernels.triton.layer import TritonCoder
from kvdelta.kernels.triton.products import TritonProduct

T = TypeVar("T", bound=tuple[Any, ...])

_GROUPS_AT_ONCE = 8  # So many fill a device, and more would need more scratch memory.


def _waves(calls: Sequence[T]) -> Iterator[Sequence[T]]:
    return (calls[first : first + _GROUPS_AT_ONCE] for first in range(0, len(calls), _GROUPS_AT_ONCE))


def _with_room(rows: LayerSlice) -> LayerSlice:
    return dataclasses.replace(rows, mean=arrays.empty((rows.bounds[-1], len(rows.unit)), FP32, rows.keys.device))


def analyse(
    device: torch.device, calls: Sequence[tuple[TritonCoder, LayerSlice, TritonProduct, Array, TritonProduct]]
) -> list[Array]:
    """Run many calls of `components.analyse`. The host waits once."""
    mapped = list[Array]()
    for wave in _waves(calls):
        layers, work = [(coder, _with_room(rows)) for coder, rows, *_ in wave], []
        layer.derotate(device, layers)
        for (_, rows), (_, _, analysis, out, step_map) in zip(layers, wave, strict=True):
            mapped.append(arrays.empty((len(out), step_map.outputs), FP32, out.device))
            work += [(analysis, rows.mean, out), (step_map, rows.mean, mapped[-1])]
        products.apply_each(device, work)
    return np.split(arrays.to_host(np.concatenate(mapped)), np.cumsum([len(each) for each in mapped])[:-1])


def synthesise(
    device: torch.device, calls: Sequence[tuple[TritonCoder, LayerSlice, TritonProduct, Array]]
) -> list[None]:
    for wave in _waves(calls):
        layers = [(coder, _with_room(rows)) for coder, rows, _, _ in wave]
        work = zip(wave, layers, strict=True)
        products.apply_each(device, [(synthesis, x, rows.mean) for (_, _, synthesis, x), (_, rows) in work])
        layer.emit(device, layers)
    return [None] * len(calls)
