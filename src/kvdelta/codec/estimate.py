"""A quick lower estimate of the bytes that `static` would take, so that the encoder need not always try it."""

import numpy as np

from kvdelta.arrays import Array
from kvdelta.kernels.interface import Kernels
from kvdelta.kernels.tasks import Task, call, together

_STRIDE = 5
_FEWEST_ROWS = 8
# In 16ths of a bit. A Gaussian's entropy is 2.46 bits above the mean logarithm of the distance between two draws, and
# an exponent is half a bit below a logarithm. 0.4 bit is taken off their sum, so that the estimate errs low.
_ENTROPY = 41


def least_static_bytes(kernels: Kernels, keys: Array, values: Array) -> Task[int]:
    """Estimate the size from how far apart each channel's elements lie. Every machine gets the same number."""
    if keys.dtype == np.uint8:  # These are ggml's blocks, on which `static` seldom saves an eighth.
        return (keys.nbytes + values.nbytes) * 7 // 8
    rows = keys.shape[1]
    if (sampled := len(range(0, rows, _STRIDE))) < _FEWEST_ROWS:
        return 0
    sums = yield from together(call(kernels.spacing, part[:, ::_STRIDE], _ENTROPY) for part in (keys, values))
    return sum(each * rows // sampled for each in sums) // 128
