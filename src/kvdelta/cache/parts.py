"""Checks on one part of a layer, such as its keys, as a cache takes it in."""

from typing import Any

import numpy as np

from kvdelta import arrays
from kvdelta.arrays import CPU, FP8_E4M3, Array
from kvdelta.errors import CacheError
from kvdelta.kernels.elements import FORMAT_OF


def taken_in(part: Any) -> Array:
    """Return a program's tensor as an array that shares its memory."""
    try:
        return arrays.of(part)
    except TypeError as error:
        raise CacheError(
            f"A part is not a dense torch tensor of a usual dtype ({error}). Convert it to one."
        ) from error


def still_there(part: Array) -> Array:
    """Return `part`, unless it views a tensor whose memory torch has since moved and freed.

    A NumPy view keeps the tensor alive, but does not follow its data to another address.
    """
    root = part.base if isinstance(part, np.ndarray) and isinstance(part.base, np.ndarray) else part
    tensor: Any = getattr(root, "base", None)
    if arrays.is_tensor(tensor) and root.size and tensor.data_ptr() != root.ctypes.data:
        raise CacheError(
            "A tensor of this cache was moved after the cache was made, as `share_memory_` and sending it to another "
            "process do. Make the KVCache again from the tensors."
        )
    return part


def suits_kernels(part: Array) -> bool:
    """Whether the kernels can read and write a part where it lies."""
    is_ordinary = part.device != CPU or (
        part.flags.writeable and part.flags.aligned and min(part.strides, default=0) >= 0
    )
    return is_ordinary and (not part.ndim or not part.size or part.strides[-1] == part.itemsize)


def is_finite(part: Array) -> bool:
    """Look for a NaN or an infinity in the bits, which takes two quick passes and no copy."""
    if not (element := FORMAT_OF.get(part.dtype)) or not part.size:
        return True
    sign, fraction = 1 << 8 * element.size - 1, element.mantissa + element.tail
    # FP8 e4m3 has no infinity, and only its highest bits are a NaN.
    lowest = sign - 1 if part.dtype == FP8_E4M3 else sign - (1 << fraction)
    signed = part.view(f"i{element.size}")
    if int(signed.max()) >= lowest:
        return False
    if part.device == CPU:
        return int(part.view(f"u{element.size}").max()) < sign + lowest
    return int((signed & sign - 1).max()) < lowest  # torch has few operations on unsigned integers.
