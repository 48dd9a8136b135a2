"""The reference for int8 matrix products, and for quantising their weights and activations."""

import numpy as np

from kvdelta.arrays import Array, ignoring_float_errors
from kvdelta.kernels.interface import Activations, Matrix, Product
from kvdelta.kernels.reference import rows
from kvdelta.kernels.reference.rows import clean

_LOG2_E = float.fromhex("0x1.715476p0")


def _largest_set_norm(whole: Array) -> Array:
    """Return the largest squared norm among each row's sets of 16 values, which `int8_gain` describes."""
    squares = np.square(whole.astype(np.int64))
    pairs = (squares[..., 0::2] + squares[..., 1::2]).reshape(*whole.shape[:-1], whole.shape[-1] // 32, 8, 2)
    largest: Array = pairs.sum(-2).max((-2, -1))[..., None]
    return largest


def within_weight_limits(whole: Array) -> Array:
    """Return, for each row, whether it keeps the limits that `int8_gain` describes."""
    pairs = whole[:, 0::2] + whole[:, 1::2]
    return ((rows.peak(whole) <= 127) & (rows.peak(pairs) <= 128) & (_largest_set_norm(whole) <= 163**2))[:, 0]


def int8_gain(x: Array, *, weights: bool = False) -> Array:
    """Return the factor, [rows, 1], that brings each row within [-127, 127] once it is rounded.

    Two more limits let a CPU sum 16 products in 16 bits. Each block of 32 is two sets of 16, which take alternate pairs
    of values. A set's norm is at most 200 for activations and 163 for weights. And a pair of weights sums to at most
    128 in magnitude.
    """
    peak = rows.peak(x)
    if weights:
        peak = np.maximum(peak, rows.peak(x[..., 0::2] + x[..., 1::2]))
    fine = 1024.0 / peak
    length = np.sqrt(np.maximum(_largest_set_norm(np.rint(x * fine)), 1).astype(np.float32))
    gain: Array = fine * np.minimum((160.0 if weights else 197.0) / length, 127 / 1024)  # Rounding adds less than 3.
    return gain


def quantize(x: Array, *, weights: bool = False) -> tuple[Array, Array]:
    """Return the rows as whole numbers, and their scales as [rows, 1]."""
    gain = int8_gain(x, weights=weights)
    return np.rint(x * gain), 1.0 / gain


@ignoring_float_errors()
def rotate_weights(weights: Array, gain: Array, hadamard: int) -> Array:
    return rows.hadamard(clean(clean(rows.pad(weights)) * gain), hadamard)


def quantize_weights(weights: Array, gain: Array, hadamard: int) -> tuple[Array, Array]:
    whole, scale = quantize(rotate_weights(weights, gain, hadamard), weights=True)
    return whole.astype(np.int8), scale[:, 0] / hadamard


def silu(x: Array) -> Array:
    x = clean(x)
    return x / (1.0 + rows.power_of_two((x * -_LOG2_E).clip(-40.0, 40.0)))


class ReferenceProduct(Product):
    def __init__(self, matrix: Matrix) -> None:
        self._matrix = matrix

    @ignoring_float_errors()
    def prepare(self, x: Array, epsilon: float | None = None, remainder: bool = False) -> Activations:
        matrix = self._matrix
        if epsilon is not None:
            x = clean(x) * (1.0 / rows.rms(x, epsilon))[:, None]
        x = rows.hadamard(clean((rows.pad(x) - matrix.centre) * matrix.gain), matrix.hadamard)
        whole, scale = quantize(x)
        if remainder:
            left = np.rint((x * int8_gain(x) - whole) * 64.0)
            whole, scale = np.concatenate([whole, left]), np.concatenate([scale, scale * 2.0**-6])
        return Activations(whole.astype(np.int8), scale[:, 0])

    @ignoring_float_errors()
    def multiply(self, x: Activations, into: Array | None = None) -> Array:
        matrix = self._matrix
        y: Array = rows.exact_product(x.whole, matrix.weights.T) * x.scale[:, None] * matrix.scale + matrix.bias
        if matrix.gated:
            gate, up = np.split(y.reshape(-1, 16), 2, 1)
            y = (silu(gate) * up).reshape(len(y), y.shape[1] // 2)
        y = y[:, : matrix.outputs]
        if into is None:
            return y
        into += y
        return into
