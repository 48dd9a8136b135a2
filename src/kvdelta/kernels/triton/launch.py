"""Launching Triton kernels, with fused multiply-add turned off so that their results match the reference's bits."""

import contextlib
import contextvars
import functools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
import triton
from torch import Tensor

from kvdelta.arrays import Array
from kvdelta.arrays.tensors import as_tensor

INTERPRETED = bool(triton.knobs.runtime.interpret)  # Triton settles this when a program is defined.
_REGISTERS = 255  # The most for a thread. Left to itself, the assembler may spill to stay under a lower limit.

Watcher = Callable[[Any, Callable[[], None]], None]  # It is given a program, and must call the function that starts it.
_watcher = contextvars.ContextVar[Watcher]("watcher", default=lambda _, start: start())


def tiles(size: int, tile: int) -> int:
    return -(-size // tile)


def power_of_two_from(size: int) -> int:
    return 1 << (size - 1).bit_length()


def dense(x: Array) -> Tensor:
    return as_tensor(x).contiguous()


def with_dense_rows(x: Array) -> Tensor:
    return as_tensor(x) if x.strides[1] == x.itemsize else dense(x)


def aligned(x: Array) -> Tensor:
    """Return `x` contiguous and aligned to 16 bytes. An array that was mapped from a file may lie anywhere."""
    tensor = dense(x)
    return tensor.clone() if tensor.data_ptr() % 16 else tensor


def launch(program: Any, device: torch.device, grid: tuple[int, ...], *arguments: Any, **options: Any) -> None:
    """Queue a kernel on the device's current stream, without waiting for it. An empty grid launches nothing."""
    if all(grid):
        # The interpreter computes with NumPy, which would warn of every overflow and NaN.
        place: contextlib.AbstractContextManager[Any]
        place = np.errstate(all="ignore") if INTERPRETED else torch.cuda.device(device)
        with place:
            start = functools.partial(program[grid], *arguments, enable_fp_fusion=False, maxnreg=_REGISTERS, **options)
            _watcher.get()(program, start)


@contextlib.contextmanager
def watched(watcher: Watcher) -> Iterator[None]:
    """Have this thread's launches made through `watcher` for a while, so that it can time them."""
    token = _watcher.set(watcher)
    try:
        yield
    finally:
        _watcher.reset(token)
