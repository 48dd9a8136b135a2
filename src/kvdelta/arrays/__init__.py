"""The arrays that kvdelta computes on: NumPy's, with `ml_dtypes` for bf16 and FP8.

A torch tensor on the host is viewed as a NumPy array, with no copy. One on a GPU is wrapped in a `DeviceArray`, which
answers NumPy's own operators and functions. So the code above this package is written once, for NumPy, and torch is
imported only when a caller brings a tensor or names a GPU.
"""

import functools
import importlib.util
from typing import Any, TypeVar

import numpy as np
from numpy.typing import DTypeLike

from kvdelta import extras
from kvdelta.arrays.kinds import (
    BF16,
    CPU,
    FP8_E4M3,
    FP8_E5M2,
    FP16,
    FP32,
    Array,
    Device,
    DType,
    dtype_of,
    is_array,
    is_float,
    is_tensor,
)

__all__ = [
    "BF16",
    "CPU",
    "FP8_E4M3",
    "FP8_E5M2",
    "FP16",
    "FP32",
    "Array",
    "DType",
    "Device",
    "contiguous",
    "device_of",
    "dtype_of",
    "empty",
    "full",
    "has_torch",
    "ignoring_float_errors",
    "is_array",
    "is_float",
    "is_tensor",
    "of",
    "padded_with_zeros",
    "shareable",
    "to_device",
    "to_host",
]

T = TypeVar("T")


@functools.cache
def has_torch() -> bool:
    return importlib.util.find_spec("torch") is not None


def of(x: Any) -> Array:
    """Return a torch tensor as an array that shares its memory. Anything else is returned as it is."""
    if is_tensor(x):
        from kvdelta.arrays import tensors

        return tensors.as_array(x)
    array: Array = x
    return array


def device_of(name: Any) -> Device:
    """Return a device that a caller has named, with its index filled in. Raises `UsageError` if it cannot be used."""
    if str(name) == CPU:
        return CPU
    with extras.needed(f"The device {name!r}"):
        from kvdelta.arrays import tensors

    return tensors.usable_device(name)


def to_device(x: Array, device: Device, *, wait: bool = False) -> Array:
    """Return `x` on `device`, or `x` itself if it is there.

    The host waits for a copy to a GPU only if asked. It must if the copy is kept, since other streams may then read it.
    """
    if x.device == device:
        return x
    from kvdelta.arrays import tensors

    return tensors.moved(x, device, wait or device == CPU)


def shareable(made: T, device: Device) -> T:
    """Return `made` once a GPU has done all that this thread has queued, and so has filled in its arrays.

    Whatever is kept for later calls needs this, since another thread's stream would not wait for this thread's.
    """
    if device != CPU:
        import torch

        torch.cuda.current_stream(device).synchronize()
    return made


def to_host(x: Array) -> Array:
    return to_device(x, CPU)


def contiguous(x: Array) -> Array:
    """Return `x` in C order, or `x` itself if it is. Unlike `np.ascontiguousarray`, this works on any device."""
    return x.astype(x.dtype, order="C", copy=False)


def empty(shape: int | tuple[int, ...], dtype: DTypeLike, device: Device) -> Array:
    if device == CPU:
        return np.empty(shape, dtype)
    from kvdelta.arrays import tensors

    return tensors.empty(shape, np.dtype(dtype), device)


def full(shape: int | tuple[int, ...], value: float, dtype: DTypeLike, device: Device) -> Array:
    filled = empty(shape, dtype, device)
    filled[...] = value
    return filled


def padded_with_zeros(x: Array, axis: int, before: int = 0, after: int = 0) -> Array:
    """Return `x` with zeros added along one axis, or `x` itself if there are none to add."""
    if not before and not after:
        return x
    shape, inside = list(x.shape), [slice(None)] * x.ndim
    inside[axis] = slice(before, before + shape[axis])
    shape[axis] += before + after
    result = full(tuple(shape), 0, x.dtype, x.device)
    result[tuple(inside)] = x
    return result


def ignoring_float_errors() -> np.errstate:
    """Keep NumPy from warning of NaNs and overflows in this thread. A cache may hold any bits."""
    return np.errstate(all="ignore")
