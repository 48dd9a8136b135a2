"""The kernels' tables of probabilities, powers of two and cosines, built in integers so that all machines agree."""

import functools
import itertools
import math

import numpy as np

from kvdelta import arrays
from kvdelta.arrays import BF16, FP32, Array, Device, DType

SLOT_BITS = 15
CELLS = 254  # Symbol `CELLS` is the escape.
MAX_TAIL = 64

_ESCAPE_SLOTS = 8
_SQUARED_SCALES = (196, 277, 392, 554)  # In tenths of a squared cell: the middles of four bins that span an octave.
_CIRCLE_STEPS = 1 << 16
_STEPS_PER_RADIAN = float.fromhex("0x1.45f306dc9c883p+13")


@functools.cache
def cumulative(tail: int) -> Array:
    """Return where each symbol's slots start, as int32 [4, 256], under Student's t of `2 * tail - 1` degrees."""
    tables = []
    for squared_scale in _SQUARED_SCALES:
        knee = 4 * (2 * tail - 1) * squared_scale
        density = [(knee**tail << 64) // (knee + 10 * (2 * cell + 1 - CELLS) ** 2) ** tail for cell in range(CELLS)]
        spare, total = (1 << SLOT_BITS) - _ESCAPE_SLOTS - CELLS, sum(density)
        shares = [spare * mass // total for mass in itertools.accumulate(density, initial=0)]
        tables.append([*(share + cell for cell, share in enumerate(shares)), 1 << SLOT_BITS])
    return np.array(tables, dtype=np.int32)


@functools.cache
def eighths() -> Array:
    """Return the float32 bits of 2 ** (i / 8), rounded down, as int32 [8]."""
    roots = [math.isqrt(math.isqrt(math.isqrt(1 << (8 * 23 + i)))) for i in range(8)]
    return np.array([root + (126 << 23) for root in roots], dtype=np.int32)


@functools.cache
def _cosines() -> Array:
    """Return one period of the cosine, in multiples of 2 ** -23."""
    one = 1 << 96
    step = 0
    for _ in range(14):  # Halve a right angle down to one step.
        step = math.isqrt((one + step) << 95)
    values = [one, step]
    while len(values) <= _CIRCLE_STEPS // 4:
        values.append((step * values[-1] >> 95) - values[-2])
    quarter = np.array([(value + (1 << 72)) >> 73 for value in values], np.int64)
    half = np.concatenate([quarter[:-1], -quarter[:0:-1]])
    return np.concatenate([half, -half]).astype(FP32) * 2.0**-23


@functools.cache
def _rounded_cosines(coarse: bool, device: Device) -> Array:
    return arrays.to_device(_cosines().astype(BF16).astype(FP32) if coarse else _cosines(), device, wait=True)


def cos_sin(positions: Array, frequencies: Array, dtype: DType) -> tuple[Array, Array]:
    """Return RoPE's cos and sin, each [positions, frequencies]. For bf16 they are rounded, as engines do."""
    angles = positions.astype(FP32)[:, None] * frequencies
    steps = np.rint(angles.astype(np.float64) * _STEPS_PER_RADIAN).astype(np.int64)
    table = _rounded_cosines(dtype == BF16, positions.device)
    return table.take(steps & (_CIRCLE_STEPS - 1)), table.take((steps - _CIRCLE_STEPS // 4) & (_CIRCLE_STEPS - 1))
