"""Error-compensated rounding of weights (GPTQ: Frantar et al., 2022).

Inputs are correlated, so the weights that are not yet rounded can make up for the error in a weight that is.
"""

import numpy as np

from kvdelta.arrays import Array
from kvdelta.fitting import linalg
from kvdelta.kernels.interface import BLOCK
from kvdelta.kernels.reference.products import within_weight_limits

_DAMPING = 1e-2  # As a share of the inputs' mean variance.
_HEADROOM = (1.0, 1.04, 1.12)  # Each is tried on a row's scale, until the row is within the kernels' limits.


def _round(weights: Array, feedback: Array) -> Array:
    """Round [inputs, outputs] weights in order. `feedback[i]` says how the error of input `i` moves later weights."""
    weights = weights.copy()
    errors = np.empty_like(weights)
    for start in range(0, len(weights), BLOCK):
        weights[start : start + BLOCK] += feedback[:start, start : start + BLOCK].T @ errors[:start]
        for index in range(start, start + BLOCK):
            wanted = weights[index] + feedback[start:index, index] @ errors[start:index]
            weights[index] = np.rint(wanted)
            errors[index] = weights[index] - wanted
    return weights


def compensate(weights: Array, covariance: Array, whole: Array, scale: Array) -> tuple[Array, Array]:
    """Return a better rounding of `weights` than the nearest, `whole` and `scale`, for inputs of this covariance."""
    reverse = linalg.cholesky(np.flip(covariance), _DAMPING * float(covariance.diagonal().mean()))
    if reverse is None:
        return whole, scale
    feedback = linalg.invert_triangular(np.flip(reverse).copy(), upper=True)
    feedback /= feedback.diagonal()[:, None]
    whole, scale, pending = whole.copy(), scale.copy(), np.arange(len(scale))
    for headroom in _HEADROOM:
        wider = scale[pending] * headroom
        rounded = _round((weights[pending] / wider[:, None]).T, feedback).T.copy()
        fits = within_weight_limits(rounded)
        whole[pending[fits]], scale[pending[fits]] = rounded[fits].astype(np.int8), wider[fits]
        if not len(pending := pending[~fits]):
            break
    return whole, scale
