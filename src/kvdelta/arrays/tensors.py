"""Converting between torch's tensors and kvdelta's arrays, without copying."""

from typing import Any, cast

import numpy as np
import torch
from torch import Tensor
from torch.utils.dlpack import from_dlpack

from kvdelta.arrays.device import DeviceArray
from kvdelta.arrays.device import torch_dtype as torch_dtype
from kvdelta.arrays.kinds import BF16, CPU, FP8_E4M3, FP8_E5M2, Array, Device, DType
from kvdelta.errors import LimitError, UsageError

# torch and NumPy exchange these dtypes only as integers of the same size.
_AS_INTEGERS = {torch.bfloat16: torch.int16, torch.float8_e4m3fn: torch.uint8, torch.float8_e5m2: torch.uint8}
_TO_NUMPY = {torch.bfloat16: BF16, torch.float8_e4m3fn: FP8_E4M3, torch.float8_e5m2: FP8_E5M2}
_TO_TORCH = {ours: theirs for theirs, ours in _TO_NUMPY.items()}


def as_array(tensor: Tensor) -> Array:
    """Return an array that shares a tensor's memory. Raises `TypeError` for a sparse tensor, or one with no data."""
    if tensor.layout != torch.strided or tensor.is_meta:
        raise TypeError("the tensor is sparse, or has no data")
    tensor = tensor.detach()
    if not tensor.is_cpu:
        return cast(Array, DeviceArray(tensor))
    plain: Array = (tensor.view(_AS_INTEGERS[tensor.dtype]) if tensor.dtype in _AS_INTEGERS else tensor).numpy()
    return plain.view(_TO_NUMPY[tensor.dtype]) if tensor.dtype in _TO_NUMPY else plain


def as_tensor(x: Array) -> Tensor:
    """Return a tensor that shares an array's memory. If the array is read-only, the tensor must not be written to."""
    if isinstance(wrapped := cast(object, x), DeviceArray):
        return wrapped.tensor
    if not x.size:  # NumPy gives such an array strides of zero, with which torch cannot view it as another dtype.
        return torch.empty(x.shape, dtype=torch_dtype(x.dtype), device=CPU)
    if min(x.strides, default=0) < 0:  # torch has no negative strides.
        x = x.copy()
    plain = x.view(f"i{x.itemsize}") if x.dtype in _TO_TORCH else x
    tensor = torch.from_numpy(plain) if x.flags.writeable else from_dlpack(plain)
    return tensor.view(_TO_TORCH[x.dtype]) if x.dtype in _TO_TORCH else tensor


def usable_device(name: Any) -> Device:
    try:
        return as_array(torch.empty(0, device=name)).device
    except (RuntimeError, AssertionError, TypeError) as error:  # torch asserts when it was built without the device.
        cause = str(error).partition("\n")[0].rstrip(".")
        raise UsageError(f"Cannot use the device {name!r}: {cause}. Name one such as cpu or cuda.") from error


def moved(x: Array, device: Device, wait: bool) -> Array:
    return as_array(as_tensor(x).to(device, non_blocking=not wait))


def empty(shape: int | tuple[int, ...], dtype: DType, device: Device) -> Array:
    """Allocate an array on a GPU, or raise `LimitError` if it does not have that much free."""
    try:
        return as_array(torch.empty(shape, dtype=torch_dtype(dtype), device=device))
    except torch.cuda.OutOfMemoryError as error:
        size = int(np.prod(shape)) * dtype.itemsize
        raise LimitError(
            f"{device} does not have {size / 1e9:,.1f} GB free for this cache. Restore it to the CPU, or in part."
        ) from error
