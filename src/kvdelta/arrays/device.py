"""`DeviceArray`, a tensor on a GPU that answers NumPy's operators, functions and methods.

It has only what kvdelta does on a GPU, and its results have NumPy's dtypes and bits. Sums and matrix products are the
exception: a GPU adds in another order, so those of floats agree only if every partial sum is exact. Anything else
raises `TypeError`, and no data ever goes to the host unasked.
"""

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Literal, NoReturn, cast

import numpy as np
import torch
from numpy.lib.mixins import NDArrayOperatorsMixin
from numpy.typing import DTypeLike
from torch import Tensor

from kvdelta.arrays.kinds import Device, DType, dtype_of

Axes = int | tuple[int, ...] | None

_numpy_dtype = functools.cache(dtype_of)


@functools.cache
def torch_dtype(dtype: DType) -> torch.dtype:
    return cast(torch.dtype, getattr(torch, dtype.name))


class DeviceArray(NDArrayOperatorsMixin):
    __slots__ = ("__weakref__", "tensor")

    def __init__(self, tensor: Tensor) -> None:
        self.tensor = tensor

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.tensor.shape)

    @property
    def ndim(self) -> int:
        return self.tensor.ndim

    @property
    def size(self) -> int:
        return self.tensor.numel()

    @property
    def dtype(self) -> DType:
        return _numpy_dtype(self.tensor.dtype)

    @property
    def itemsize(self) -> int:
        return self.tensor.itemsize

    @property
    def nbytes(self) -> int:
        return self.tensor.nbytes

    @property
    def strides(self) -> tuple[int, ...]:
        return tuple(stride * self.itemsize for stride in self.tensor.stride())

    @property
    def device(self) -> Device:
        return str(self.tensor.device)

    @property
    def T(self) -> "DeviceArray":
        return self.transpose(*reversed(range(self.ndim)))

    def astype(self, dtype: DTypeLike, order: Literal["K", "C"] = "K", *, copy: bool = True) -> "DeviceArray":
        layout = torch.contiguous_format if order == "C" else torch.preserve_format
        copy = copy or (order == "C" and not self.tensor.is_contiguous())
        return DeviceArray(self.tensor.to(torch_dtype(np.dtype(dtype)), copy=copy, memory_format=layout))

    def view(self, dtype: DTypeLike) -> "DeviceArray":
        return DeviceArray(self.tensor.view(torch_dtype(np.dtype(dtype))))

    def copy(self) -> "DeviceArray":
        return self.astype(self.dtype, "C")

    def reshape(self, *shape: Any) -> "DeviceArray":
        return DeviceArray(self.tensor.reshape(*shape))

    def transpose(self, *axes: Any) -> "DeviceArray":
        return DeviceArray(self.tensor.permute(*axes))

    def swapaxes(self, first: int, second: int) -> "DeviceArray":
        return DeviceArray(self.tensor.transpose(first, second))

    def take(self, indices: Any, axis: int | None = None) -> "DeviceArray":
        return self.reshape(-1)[indices] if axis is None else self[(slice(None),) * (axis % self.ndim) + (indices,)]

    def sum(self, axis: Axes = None, dtype: DTypeLike | None = None, *, keepdims: bool = False) -> "DeviceArray":
        wanted = np.empty(0, self.dtype).sum(dtype=dtype).dtype
        total = self.tensor.sum(
            axis, keepdim=keepdims, dtype=torch.int64 if wanted.kind == "u" else torch_dtype(wanted)
        )
        return DeviceArray(total).astype(wanted, copy=False)  # torch cannot add wide unsigned integers.

    def all(self) -> "DeviceArray":
        return DeviceArray(self.tensor.bool().all())

    def argmin(self, axis: int) -> "DeviceArray":
        return DeviceArray(self.tensor.argmin(axis))

    def max(self, axis: Axes = None, *, keepdims: bool = False) -> "DeviceArray":
        return DeviceArray(self.tensor.amax(() if axis is None else axis, keepdims))

    def clip(self, min: float | None = None, max: float | None = None) -> "DeviceArray":
        dtype = np.result_type(self.dtype, *(limit for limit in (min, max) if limit is not None))
        limits = (None if limit is None else _number(limit, dtype) for limit in (min, max))
        return DeviceArray(self.tensor.to(torch_dtype(dtype)).clamp(*limits))

    def round(self) -> "DeviceArray":
        return DeviceArray(self.tensor.round())

    def tolist(self) -> Any:
        return self.tensor.tolist()

    def __bool__(self) -> bool:
        return bool(self.tensor)

    def __int__(self) -> int:
        return int(self.tensor)

    def __len__(self) -> int:
        return len(self.tensor)

    def __iter__(self) -> Iterator["DeviceArray"]:
        return map(DeviceArray, self.tensor.unbind())

    def __repr__(self) -> str:
        return f"DeviceArray(shape={self.shape}, dtype={self.dtype}, device={self.device})"

    def __getitem__(self, key: Any) -> "DeviceArray":
        return DeviceArray(self.tensor[_index(key, self.device)])

    def __setitem__(self, key: Any, value: Any) -> None:
        source = _number(value, self.dtype) if _is_number(value) else _tensor(value).to(self.tensor.dtype)
        with torch.inference_mode():  # A tensor that was made in this mode can be written to only in it.
            self.tensor[_index(key, self.device)] = source

    def __array__(self, *_: object, **__: object) -> NoReturn:
        raise TypeError(f"An array on {self.device} is not a NumPy array. Fetch it with `arrays.to_host`.")

    def __array_function__(self, function: Any, _: object, arguments: Sequence[Any], options: dict[str, Any]) -> Any:
        if function not in _FUNCTIONS:
            raise TypeError(f"np.{function.__name__} is not implemented for arrays on {self.device}.")
        return _FUNCTIONS[function](*arguments, **options)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> "DeviceArray":
        if ufunc not in _UFUNCS or method != "__call__" or options.keys() - {"out"}:
            raise TypeError(f"This use of np.{ufunc.__name__} is not implemented for arrays on {self.device}.")
        (out,) = options.get("out", (None,))
        common, *_ = ufunc.resolve_dtypes((*map(_promoted_as, inputs), None if out is None else out.dtype))
        if ufunc in _COMMUTATIVE and _is_number(inputs[0]):
            inputs = inputs[::-1]
        operands = [_number(x, common) if _is_number(x) else _tensor(x) for x in inputs]
        # CUDA would multiply by the reciprocal of a divisor that is a number, so that one becomes a tensor too.
        for index in range(len(operands) if ufunc is np.divide else 1):
            if not isinstance(number := operands[index], Tensor):
                operands[index] = self.tensor.new_full((), number, dtype=torch_dtype(common))
        if ufunc is np.matmul or torch.result_type(operands[0], operands[-1]) != torch_dtype(common):
            operands = [x.to(torch_dtype(common)) if isinstance(x, Tensor) else x for x in operands]
        if out is None:
            return DeviceArray(_UFUNCS[ufunc](*operands))
        with torch.inference_mode():
            _UFUNCS[ufunc](*operands, out=_tensor(out))
        return cast(DeviceArray, out)


def _tensor(x: object) -> Tensor:
    if not isinstance(x, DeviceArray):
        raise TypeError(f"An array on a GPU was combined with a {type(x).__name__}. Move that with `arrays.to_device`.")
    return x.tensor


def _is_number(x: object) -> bool:
    return isinstance(x, int | float | np.generic)


def _number(x: Any, dtype: DType) -> Any:
    """Return a Python number that has been rounded to `dtype`, as NumPy rounds an operand before it computes."""
    return dtype.type(x).item()


def _promoted_as(x: Any) -> Any:
    """Return what NumPy promotes an operand as. A Python number adapts to the other operand."""
    return (
        type(x) if type(x) in (int, float) else np.result_type(x) if _is_number(x) else _numpy_dtype(_tensor(x).dtype)
    )


def _index(key: Any, device: Device) -> tuple[Any, ...]:
    """Return the index with which torch selects what NumPy does with `key`. Its arrays may be on the host."""
    parts = key if isinstance(key, tuple) else (key,)
    if not any(isinstance(part, DeviceArray | np.ndarray | list) for part in parts):
        return parts

    def converted(part: Any) -> Any:
        if part is None or part is ... or isinstance(part, slice):
            return part
        # Beside an array, NumPy treats an integer as another array, which decides the order of the result's axes.
        given = part.tensor if isinstance(part, DeviceArray) else torch.from_numpy(np.array(part, ndmin=1))
        tensor = given.to(device, non_blocking=True)
        return tensor if tensor.dtype in (torch.bool, torch.int32) else tensor.long()

    return tuple(map(converted, parts))


def _alike(*given: Any) -> list[Any]:
    """Return arrays as tensors of their common dtype, and numbers as rounded to it."""
    dtype = np.result_type(*(x if _is_number(x) else _promoted_as(x) for x in given))
    return [_number(x, dtype) if _is_number(x) else _tensor(x).to(torch_dtype(dtype)) for x in given]


def _where(condition: DeviceArray, chosen: Any, other: Any) -> DeviceArray:
    if _is_number(chosen) and _is_number(other):
        chosen = _full_like(condition, chosen, np.result_type(chosen, other))
    chosen, other = _alike(chosen, other)
    return DeviceArray(torch.where(_tensor(condition).bool(), chosen, other))


def _empty_like(x: DeviceArray, dtype: DTypeLike | None = None) -> DeviceArray:
    return DeviceArray(x.tensor.new_empty(x.shape, dtype=torch_dtype(np.dtype(x.dtype if dtype is None else dtype))))


def _full_like(x: DeviceArray, value: float, dtype: DTypeLike | None = None) -> DeviceArray:
    filled = _empty_like(x, dtype)
    filled[...] = value
    return filled


def _split(x: DeviceArray, cuts: int | Sequence[int], axis: int = 0) -> list[DeviceArray]:
    if isinstance(cuts, int):
        return [DeviceArray(part) for part in x.tensor.split([x.shape[axis] // cuts] * cuts, axis)]
    return [x[(slice(None),) * (axis % x.ndim) + (slice(*ends),)] for ends in itertools.pairwise([0, *cuts, None])]


_UFUNCS: dict[np.ufunc, Callable[..., Tensor]] = {
    np.absolute: torch.abs,
    np.rint: torch.round,
    np.floor: torch.floor,
    np.add: torch.add,
    np.subtract: torch.sub,
    np.multiply: torch.mul,
    np.divide: torch.div,
    np.floor_divide: torch.floor_divide,
    np.matmul: torch.matmul,
    np.maximum: torch.clamp_min,
    np.minimum: torch.clamp_max,
    np.copysign: torch.copysign,
    np.bitwise_and: torch.bitwise_and,
    np.bitwise_or: torch.bitwise_or,
    np.left_shift: torch.bitwise_left_shift,
    np.right_shift: torch.bitwise_right_shift,
    np.equal: torch.eq,
    np.not_equal: torch.ne,
    np.less: torch.lt,
    np.less_equal: torch.le,
    np.greater: torch.gt,
    np.greater_equal: torch.ge,
}
# torch takes a number only as the second operand. Swapping these saves the launch that would make a tensor of it.
_COMMUTATIVE = {np.add, np.multiply, np.maximum, np.minimum, np.bitwise_and, np.bitwise_or}

_FUNCTIONS: dict[Callable[..., Any], Callable[..., Any]] = {
    np.concatenate: lambda parts, axis=0: DeviceArray(torch.cat(_alike(*parts), axis)),
    np.stack: lambda parts, axis=0: DeviceArray(torch.stack(_alike(*parts), axis)),
    np.split: _split,
    np.where: _where,
    np.take: DeviceArray.take,
    np.clip: DeviceArray.clip,
    np.broadcast_to: lambda x, shape: DeviceArray(x.tensor.expand(shape)),
    np.empty_like: _empty_like,
    np.full_like: _full_like,
    np.zeros_like: lambda x, dtype=None: _full_like(x, 0, dtype),
    np.ones_like: lambda x, dtype=None: _full_like(x, 1, dtype),
}
