"""A quick estimate of the least that `static` could spend on some rows, which spares the encoder trying it."""

import torch
from torch import Tensor

from kvdelta.kernels.elements import FORMAT_OF
from kvdelta.kernels.reference.rows import clean

_STRIDE = 5
_FEWEST_ROWS = 8
# In 16ths of a bit. A Gaussian's entropy is 2.46 bits above the mean logarithm of the distance between two draws, and
# an exponent is half a bit below a logarithm. 0.4 bit is taken off their sum, so that the estimate errs low.
_ENTROPY = 41


def _exponents(x: Tensor) -> Tensor:
    return (x.view(torch.int32) >> 23) & 255


def least_static_bytes(keys: Tensor, values: Tensor) -> int:
    """From how far apart a channel's elements lie, in units of their last place. Every machine gets the same number."""
    if keys.dtype == torch.uint8:  # ggml's blocks, of which it seldom saves an eighth.
        return (keys.nbytes + values.nbytes) * 7 // 8
    element, total = FORMAT_OF[keys.dtype], 0
    smallest = 127 + element.finest + element.mantissa  # The float32 exponent of the smallest normal element.
    for part in (keys, values):
        x = clean(part[:, ::_STRIDE].float())
        if x.shape[1] < _FEWEST_ROWS:
            return 0
        last_place = _exponents(x).clamp(min=smallest) - element.mantissa - element.tail
        octaves = _exponents(x - x.roll(x.shape[1] // 2, 1)) - last_place
        total += int((16 * octaves + _ENTROPY).clamp(0, 128 * element.size).sum()) * part.shape[1] // x.shape[1]
    return total // 128
