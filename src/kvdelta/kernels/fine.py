"""A matrix product with about 13 bits of precision, for the keys and values of the integer forward pass.

It is the sum of three int8 products: the rounded activations by the rounded weights, and each of those by the other's
rounding error.
"""

import dataclasses

import torch
from torch import Tensor

from kvdelta.kernels.interface import Activations, Kernels, Matrix
from kvdelta.kernels.reference.products import rotate_weights
from kvdelta.kernels.reference.rows import divide


def quantize_remainder(
    kernels: Kernels, weights: Tensor, gain: Tensor, hadamard: int, whole: Tensor, scale: Tensor
) -> tuple[Tensor, Tensor]:
    """Quantise the rounding error of `whole, scale = kernels.quantize(weights, gain, hadamard)`, in the same form."""
    error = rotate_weights(weights, gain, hadamard) - whole.float() * (scale * float(hadamard))[:, None]
    whole, scale = kernels.quantize(error, torch.ones_like(gain), 1)
    return whole, divide(scale, hadamard)


class FineProduct:
    """The sum of the three products, called like a `Product`. The matrix must not be gated."""

    def __init__(self, kernels: Kernels, matrix: Matrix, remainder: Tensor, remainder_scale: Tensor) -> None:
        self._rounded = kernels.product(dataclasses.replace(matrix, bias=torch.zeros_like(matrix.bias)))
        self._remainder = kernels.product(dataclasses.replace(matrix, weights=remainder, scale=remainder_scale))

    def __call__(self, x: Tensor, *, epsilon: float | None = None, into: Tensor | None = None) -> Tensor:
        (whole, scale), count = self._rounded.prepare(x, epsilon, remainder=True), len(x)
        rounded, error = Activations(whole[:count], scale[:count]), Activations(whole[count:], scale[count:])
        return self._rounded.multiply(rounded, self._rounded.multiply(error, self._remainder.multiply(rounded, into)))
