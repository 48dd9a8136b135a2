"""A matrix product with about 13 bits of precision, for the keys and values of the integer forward pass.

It is the sum of three int8 products: the rounded activations by the rounded weights, and each of those by the other's
rounding error.
"""

import dataclasses

import numpy as np

from kvdelta.arrays import FP32, Array
from kvdelta.kernels.interface import Activations, Kernels, Matrix
from kvdelta.kernels.reference.products import rotate_weights


def quantize_remainder(
    kernels: Kernels, weights: Array, gain: Array, hadamard: int, whole: Array, scale: Array
) -> tuple[Array, Array]:
    """Quantise the rounding error of `whole, scale = kernels.quantize(weights, gain, hadamard)`, in the same form."""
    error = rotate_weights(weights, gain, hadamard) - whole.astype(FP32) * (scale * float(hadamard))[:, None]
    whole, scale = kernels.quantize(error, np.ones_like(gain), 1)
    return whole, scale / float(hadamard)


class FineProduct:
    """The sum of the three products, called like a `Product`. The matrix must not be gated."""

    def __init__(self, kernels: Kernels, matrix: Matrix, remainder: Array, remainder_scale: Array) -> None:
        self._rounded = kernels.product(dataclasses.replace(matrix, bias=np.zeros_like(matrix.bias)))
        self._remainder = kernels.product(dataclasses.replace(matrix, weights=remainder, scale=remainder_scale))

    def __call__(self, x: Array, *, epsilon: float | None = None, into: Array | None = None) -> Array:
        (whole, scale), count = self._rounded.prepare(x, epsilon, remainder=True), len(x)
        rounded, error = Activations(whole[:count], scale[:count]), Activations(whole[count:], scale[count:])
        return self._rounded.multiply(rounded, self._rounded.multiply(error, self._remainder.multiply(rounded, into)))
