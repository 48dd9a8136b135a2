"""The types of arrays, dtypes and devices, and telling them from torch's without importing it."""

import sys
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]  # A `DeviceArray` passes for one too.
DType = np.dtype[Any]
Device = str  # "cpu", or a torch device with its index, such as "cuda:0". Every array has it as `device`.

CPU: Device = "cpu"
BF16, FP16, FP32 = np.dtype(ml_dtypes.bfloat16), np.dtype(np.float16), np.dtype(np.float32)
FP8_E4M3, FP8_E5M2 = np.dtype(ml_dtypes.float8_e4m3fn), np.dtype(ml_dtypes.float8_e5m2)


def _is_of_torch(thing: object, kind: str) -> bool:
    """Whether `thing` is of torch's class `kind`. It cannot be unless the caller has imported torch."""
    return isinstance(thing, getattr(sys.modules.get("torch"), kind, ()))


def is_tensor(thing: object) -> bool:
    return _is_of_torch(thing, "Tensor")


def is_array(thing: object) -> bool:
    return hasattr(thing, "__array_function__")


def is_float(dtype: DType) -> bool:
    return dtype in (BF16, FP8_E4M3, FP8_E5M2) or dtype.kind == "f"


def dtype_of(dtype: Any) -> DType:
    """Return a torch or NumPy dtype as NumPy's. Raises `TypeError` if it is neither."""
    found: DType = np.dtype(str(dtype).removeprefix("torch.") if _is_of_torch(dtype, "dtype") else dtype)
    return found
