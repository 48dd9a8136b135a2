"""Elementwise and row-wise operations that the reference kernels share, each written to round alike everywhere."""

import numpy as np

from kvdelta.arrays import Array, padded_with_zeros
from kvdelta.kernels import tables
from kvdelta.kernels.interface import padded

_SQUARE_TERM, _LINEAR_TERM = float.fromhex("0x1.ecp-9"), float.fromhex("0x1.62ep-4")


def clean(x: Array) -> Array:
    """Replace with zero every value whose magnitude is outside [2 ** -60, 2 ** 30), NaN included."""
    size = np.abs(x)
    return np.where((size >= 2.0**-60) & (size < 2.0**30), x, 0.0)


def pad(x: Array) -> Array:
    """Return `x` with zeros that fill each row's last block, or `x` itself if that block is full."""
    return padded_with_zeros(x, -1, after=padded(x.shape[-1]) - x.shape[-1])


def pieces(x: Array, size: int, axis: int = 0) -> list[Array]:
    """Split `x` into views that are `size` long on one axis. The last may be shorter."""
    return np.split(x, range(size, x.shape[axis], size), axis)


def peak(x: Array) -> Array:
    """Return each row's largest magnitude, which is kept above zero so that it can be divided by."""
    largest: Array = np.maximum(np.abs(x).max(-1, keepdims=True), 2.0**-20)
    return largest


def exact_product(a: Array, b: Array) -> Array:
    """Return `a @ b` for whole numbers whose sums stay below 2 ** 53, rounded once to float32."""
    product: Array = (a.astype(np.float64, copy=False) @ b.astype(np.float64, copy=False)).astype(np.float32)
    product += 0.0  # Adding zero settles the sign of an empty sum.
    return product


def power_of_two(x: Array) -> Array:
    """Return 2 ** x for |x| <= 40, from a table of eighths of an octave and two terms of the series."""
    scaled = x * 8.0
    rest = scaled - np.rint(scaled)
    step = np.rint(scaled).astype(np.int32)
    coarse = (tables.eighths()[step & 7] + (step >> 3) * (1 << 23)).view(np.float32)
    power: Array = coarse * ((rest * _SQUARE_TERM + _LINEAR_TERM) * rest + 1.0)
    return power


def rotate(x: Array, cos: Array, sin: Array) -> Array:
    """Apply RoPE: rotate each channel of a row's first half with its partner in the second."""
    half = x.shape[-1] // 2
    first, second = x[..., :half], x[..., half:]
    return np.concatenate([first * cos - second * sin, second * cos + first * sin], -1)


def hadamard(x: Array, size: int) -> Array:
    """Apply the unnormalised Walsh-Hadamard transform to each run of `size` values, nearest neighbours first.

    A stage moves the sums to a run's first half and the differences to its second. That makes neighbours of the next
    stage's pairs, and after the last stage everything is back in order.
    """
    runs = x.reshape(-1, size)
    for _ in range(size.bit_length() - 1):
        a, b = runs[:, 0::2], runs[:, 1::2]
        runs = np.concatenate([a + b, a - b], 1)
    return runs.reshape(x.shape)


def rms(x: Array, epsilon: float) -> Array:
    x = clean(x)
    gain = 4096.0 / peak(x)
    total = np.square(np.rint(x * gain).astype(np.int64)).sum(-1, keepdims=True).astype(np.float32)
    root: Array = np.sqrt(total / x.shape[-1] / (gain * gain) + epsilon)
    return root[..., 0]
