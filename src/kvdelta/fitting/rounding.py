"""Error-compensated rounding of weights (GPTQ: Frantar et al., 2022).

Inputs are correlated, so the weights that are not yet rounded can make up for the error in a weight that is.
"""

import torch
from torch import Tensor

from kvdelta.kernels.interface import BLOCK
from kvdelta.kernels.reference.products import within_weight_limits

_DAMPING = 1e-2  # As a share of the inputs' mean variance.
_HEADROOM = (1.0, 1.04, 1.12)  # Each is tried on a row's scale, until the row is within the kernels' limits.


def _round(weights: Tensor, feedback: Tensor) -> Tensor:
    """Round [inputs, outputs] weights in order. `feedback[i]` says how the error of input `i` moves later weights."""
    weights = weights.clone()
    for start in range(0, len(weights), BLOCK):
        stop, errors = start + BLOCK, []
        for index in range(start, stop):
            errors.append(weights[index].round() - weights[index])
            weights[index:stop].addr_(feedback[index, index:stop], errors[-1])
        weights[stop:].addmm_(feedback[start:stop, stop:].T, torch.stack(errors))
    return weights.round()


def compensate(weights: Tensor, covariance: Tensor, whole: Tensor, scale: Tensor) -> tuple[Tensor, Tensor]:
    """Return a better rounding of `weights` than the nearest, `whole` and `scale`, for inputs of this covariance."""
    damping = _DAMPING * covariance.diagonal().mean() * torch.eye(len(covariance))
    reverse, failed = torch.linalg.cholesky_ex((covariance + damping).flip(0, 1))
    if failed:
        return whole, scale
    feedback = torch.linalg.solve_triangular(reverse.flip(0, 1), torch.eye(len(covariance)), upper=True)
    feedback = feedback / feedback.diagonal()[:, None]
    whole, scale, pending = whole.clone(), scale.clone(), torch.arange(len(scale))
    for headroom in _HEADROOM:
        wider = scale[pending] * headroom
        rounded = _round((weights[pending] / wider[:, None]).T.contiguous(), feedback).T
        fits = within_weight_limits(rounded)
        whole[pending[fits]], scale[pending[fits]] = rounded[fits].to(torch.int8), wider[fits]
        if not len(pending := pending[~fits]):
            break
    return whole, scale
