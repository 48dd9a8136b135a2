"""Ridge regressions, checked on held-out rows, and their quantised form.

Throughout, `weight` holds a weight for each row, and sums to 1.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from kvdelta.fitting.rounding import compensate
from kvdelta.kernels.interface import PANEL, Kernels
from kvdelta.kernels.reference import rows

# Relative to unit variance. The least is about the variance of the noise that int8 adds to inputs and weights.
RIDGES = (2e-4, 2e-3, 2e-2, 2e-1)

_ROWS_AT_ONCE = 1024
_BAND = 256


@dataclass(frozen=True)
class Standardised:
    z: Tensor  # (x - mean) * gain
    mean: Tensor
    gain: Tensor  # 1 / deviation


def standardise(x: Tensor, weight: Tensor) -> Standardised:
    """Centre each column of `x` and scale it to a variance of 1."""
    mean = weight @ x
    z = x - mean
    pieces = zip(weight.split(_ROWS_AT_ONCE), z.split(_ROWS_AT_ONCE), strict=True)
    variance = torch.as_tensor(sum(its_weight @ piece.square() for its_weight, piece in pieces))
    gain = gain_for(variance**0.5)
    return Standardised(z.mul_(gain), mean, gain)


def gain_for(deviation: Tensor) -> Tensor:
    return 1 / deviation.clamp(min=1e-3 * float(deviation.mean()) + 1e-9)  # A channel may be constant.


def robust_weights(residual: Tensor, used: Tensor) -> Tensor:
    """Return weights for the `used` rows, each the inverse of the variance of that row's residual.

    Each token is coded at a scale of its own, so these weights give the likeliest fit.
    """
    typical = residual[used.nonzero()[::8, 0]].abs().mean(0).clamp(min=1e-12)
    sizes = torch.cat([piece.abs() @ (1 / typical) for piece in residual.split(_ROWS_AT_ONCE)])
    size = (sizes / len(typical)).clamp(min=0.5)
    weight = used / size.square()
    return weight / weight.sum()


def moment(a: Tensor, b: Tensor, weight: Tensor) -> Tensor:
    """Return the weighted mean of the outer products of the rows of `a` and `b`."""
    total = torch.zeros(a.shape[1], b.shape[1])
    for some_a, some_b, some_weight in zip(*(x.split(_ROWS_AT_ONCE) for x in (a, b, weight)), strict=True):
        weighted = (some_a * some_weight[:, None]).T
        if a is b:  # The result is symmetric, so only its lower triangle is summed, in bands.
            for top in range(0, len(total), _BAND):
                total[top : top + _BAND, : top + _BAND].addmm_(weighted[top : top + _BAND], some_b[:, : top + _BAND])
        else:
            total.addmm_(weighted, some_b)
    return total.tril() + total.tril(-1).T if a is b else total


def factor(covariance: Tensor, ridge: float) -> Tensor:
    """Return the Cholesky factor of `covariance` plus a ridge, which is raised if the matrix proves indefinite."""
    lower, failed = torch.linalg.cholesky_ex(covariance + ridge * torch.eye(len(covariance), dtype=covariance.dtype))
    return factor(covariance.nan_to_num(0, 0, 0), ridge * 10) if failed else torch.as_tensor(lower)


def solve(covariance: Tensor, cross: Tensor, ridge: float) -> Tensor:
    return torch.cholesky_solve(cross, factor(covariance, ridge))


def unexplained(inputs: Tensor, x: Tensor, weight: Tensor) -> Tensor:
    """Return what a regression on `inputs` leaves of `x`."""
    z, x = standardise(inputs, weight).z, x - weight @ x
    return x - z @ solve(moment(z, z, weight), moment(z, x, weight), 1e-3)


def log_loss(errors: Tensor) -> float:
    """Return the mean over channels of the log of the mean absolute error, which tracks the cost of coding them."""
    return float(errors.abs().mean(0).clamp(min=1e-12).log().mean())


def ridge_fit(z: Tensor, y: Tensor, weight: Tensor, held_out: Tensor, covariance: Tensor) -> Tensor:
    """Return the [inputs, outputs] weights from centred `z` to `y`, at the ridge that is best on the held-out rows."""
    cross, z_held, y_held = moment(z, y, weight), z[held_out], y[held_out] - weight @ y
    best, least = cross, torch.inf
    for ridge in RIDGES:
        weights = solve(covariance, cross, ridge)
        loss = log_loss(y_held - z_held @ weights)
        if loss >= least:
            break
        best, least = weights, loss
    return best


def quantize_map(
    kernels: Kernels,
    inputs: Standardised,
    weights: Tensor,
    bias: Tensor,
    hadamard: int = 1,
    covariance: Tensor | None = None,
) -> dict[str, Tensor]:
    """Return the tensors of a `Matrix` that computes `inputs.z @ weights + bias` from the raw inputs.

    Given the covariance of `inputs.z`, the weights are rounded so that their errors cancel.
    """
    spare = -len(bias) % PANEL
    gain = rows.pad(inputs.gain)
    weights = torch.nn.functional.pad(weights.T, (0, 0, 0, spare)).contiguous()
    whole, scale = kernels.quantize(weights, torch.ones_like(gain), hadamard)
    if covariance is not None:
        rotated = rows.hadamard(rows.pad(rows.hadamard(rows.pad(covariance), hadamard).T), hadamard)
        whole, scale = compensate(rows.hadamard(rows.pad(weights), hadamard) / hadamard, rotated, whole, scale)
    return {
        "weights": whole,
        "scale": scale,
        "bias": torch.nn.functional.pad(bias, (0, spare)),
        "centre": rows.pad(inputs.mean),
        "gain": gain,
    }
