"""The reference for int8 matrix products, and for quantising their weights and activations."""

import torch
from torch import Tensor

from kvdelta.kernels.interface import Activations, Matrix, Product
from kvdelta.kernels.reference import rows
from kvdelta.kernels.reference.rows import clean, divide

_LOG2_E = float.fromhex("0x1.715476p0")


def _largest_set_norm(whole: Tensor) -> Tensor:
    """Return the largest squared norm among each row's sets of 16 values, which `int8_gain` describes."""
    groups: Tensor = whole.long().square().unflatten(-1, (-1, 8, 2, 2)).sum((-3, -1))
    return groups.flatten(-2).amax(-1, keepdim=True)


def within_weight_limits(whole: Tensor) -> Tensor:
    """Return, for each row, whether it keeps the limits that `int8_gain` describes."""
    pairs = whole[:, 0::2] + whole[:, 1::2]
    return ((rows.peak(whole) <= 127) & (rows.peak(pairs) <= 128) & (_largest_set_norm(whole) <= 163**2))[:, 0]


def int8_gain(x: Tensor, *, weights: bool = False) -> Tensor:
    """Return the factor, [rows, 1], that brings each row within [-127, 127] once it is rounded.

    Two more limits let a CPU sum 16 products in 16 bits. Each block of 32 is two sets of 16, which take alternate pairs
    of values. A set's norm is at most 200 for activations and 163 for weights. And a pair of weights sums to at most
    128 in magnitude.
    """
    peak = rows.peak(x)
    if weights:
        peak = torch.maximum(peak, rows.peak(x[..., 0::2] + x[..., 1::2]))
    fine = divide(1024.0, peak)
    length = rows.sqrt(_largest_set_norm((x * fine).round()).clamp(min=1).float())
    return fine * divide(160.0 if weights else 197.0, length).clamp(max=127 / 1024)  # Rounding adds less than 3.


def quantize(x: Tensor, *, weights: bool = False) -> tuple[Tensor, Tensor]:
    """Return the rows as whole numbers, and their scales as [rows, 1]."""
    gain = int8_gain(x, weights=weights)
    return (x * gain).round(), divide(1.0, gain)


def rotate_weights(weights: Tensor, gain: Tensor, hadamard: int) -> Tensor:
    return rows.hadamard(clean(clean(rows.pad(weights)) * gain), hadamard)


def quantize_weights(weights: Tensor, gain: Tensor, hadamard: int) -> tuple[Tensor, Tensor]:
    whole, scale = quantize(rotate_weights(weights, gain, hadamard), weights=True)
    return whole.to(torch.int8), divide(scale[:, 0], hadamard)


def silu(x: Tensor) -> Tensor:
    x = clean(x)
    return x / (1.0 + rows.power_of_two((x * -_LOG2_E).clamp(-40.0, 40.0)))


class ReferenceProduct(Product):
    def __init__(self, matrix: Matrix) -> None:
        self._matrix = matrix

    def prepare(self, x: Tensor, epsilon: float | None = None, remainder: bool = False) -> Activations:
        matrix = self._matrix
        if epsilon is not None:
            x = clean(x) * divide(1.0, rows.rms(x, epsilon))[:, None]
        x = rows.hadamard(clean((rows.pad(x) - matrix.centre) * matrix.gain), matrix.hadamard)
        whole, scale = quantize(x)
        if remainder:
            left = ((x * int8_gain(x) - whole) * 64.0).round()
            whole, scale = torch.cat([whole, left]), torch.cat([scale, scale * 2.0**-6])
        return Activations(whole.to(torch.int8), scale[:, 0])

    def multiply(self, x: Activations, into: Tensor | None = None) -> Tensor:
        matrix = self._matrix
        y = rows.exact_product(x.whole, matrix.weights.T) * x.scale[:, None] * matrix.scale + matrix.bias
        if matrix.gated:
            gate, up = y.unflatten(1, (-1, 2, 8)).unbind(2)
            y = (silu(gate) * up).flatten(1)
        y = y[:, : matrix.outputs]
        return y if into is None else into.add_(y)
