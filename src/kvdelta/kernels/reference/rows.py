"""Elementwise and row-wise operations that the reference kernels share, each written to round alike everywhere."""

import torch
from torch import Tensor

from kvdelta.kernels import tables
from kvdelta.kernels.interface import padded

_SQUARE_TERM, _LINEAR_TERM = float.fromhex("0x1.ecp-9"), float.fromhex("0x1.62ep-4")


def clean(x: Tensor) -> Tensor:
    """Replace with zero every value whose magnitude is outside [2 ** -60, 2 ** 30), NaN included."""
    size = x.abs()
    return torch.where((size >= 2.0**-60) & (size < 2.0**30), x, 0.0)


def pad(x: Tensor) -> Tensor:
    return torch.nn.functional.pad(x, (0, padded(x.shape[-1]) - x.shape[-1]))


def divide(numerator: Tensor | float, denominator: Tensor | float) -> Tensor:
    """Divide as IEEE does. With a Python number on either side, torch may multiply by a reciprocal instead."""
    device = next((x.device for x in (numerator, denominator) if isinstance(x, Tensor)), None)
    both = (torch.as_tensor(x, dtype=torch.float32, device=device) for x in (numerator, denominator))
    a, b = torch.broadcast_tensors(*both)
    return torch.div(a.contiguous(), b.contiguous())


def sqrt(x: Tensor) -> Tensor:
    """Return the correctly rounded float32 square root, even where the float64 root is a little off."""
    return x.double().sqrt().float()


def peak(x: Tensor) -> Tensor:
    """Return each row's largest magnitude, which is kept above zero so that it can be divided by."""
    return x.abs().amax(-1, keepdim=True).clamp(min=2.0**-20)


def exact_product(a: Tensor, b: Tensor) -> Tensor:
    """Return `a @ b` for whole numbers whose sums stay below 2 ** 53, rounded once to float32."""
    return (a.double() @ b.double() + 0.0).float()  # Adding zero settles the sign of an empty sum.


def power_of_two(x: Tensor) -> Tensor:
    """Return 2 ** x for |x| <= 40, from a table of eighths of an octave and two terms of the series."""
    scaled = x * 8.0
    rest = scaled - scaled.round()
    step = scaled.round().int()
    coarse = (tables.eighths()[step & 7] + (step >> 3) * (1 << 23)).view(torch.float32)
    return coarse * ((rest * _SQUARE_TERM + _LINEAR_TERM) * rest + 1.0)


def rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Apply RoPE: rotate each channel of a row's first half with its partner in the second."""
    first, second = x.chunk(2, -1)
    return torch.cat([first * cos - second * sin, second * cos + first * sin], -1)


def hadamard(x: Tensor, size: int) -> Tensor:
    """Apply the unnormalised Walsh-Hadamard transform to each run of `size` values, nearest neighbours first."""
    for stage in range(size.bit_length() - 1):
        a, b = x.unflatten(-1, (-1, 2, 1 << stage)).unbind(-2)
        x = torch.stack([a + b, a - b], -2).flatten(-3)
    return x


def rms(x: Tensor, epsilon: float) -> Tensor:
    x = clean(x)
    gain = divide(4096.0, peak(x))
    total = (x * gain).round().long().square().sum(-1, keepdim=True).float()
    return sqrt(divide(total, x.shape[-1]) / (gain * gain) + epsilon)[..., 0]
