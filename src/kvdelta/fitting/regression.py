"""Ridge regressions, checked on held-out rows, and their quantised form."""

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
    z: Tensor
    mean: Tensor
    gain: Tensor  # 1 / deviation


def standardise(x: Tensor, weight: Tensor) -> Standardised:
    """`weight` is each row's, and sums to 1."""
    mean = weight @ x
    z = x - mean
    deviation = (
        sum(w @ part.square() for w, part in zip(weight.split(_ROWS_AT_ONCE), z.split(_ROWS_AT_ONCE), strict=True))
        ** 0.5
    )
    gain = gain_for(torch.as_tensor(deviation))
    return Standardised(z.mul_(gain), mean, gain)


def gain_for(deviation: Tensor) -> Tensor:
    return 1 / deviation.clamp(min=1e-3 * float(deviation.mean()) + 1e-9)  # A channel may be constant.


def robust_weights(residual: Tensor, used: Tensor) -> Tensor:
    """Each token is coded at a scale of its own, so the likeliest fit weighs it by the inverse of its variance."""
    typical = residual[used.nonzero()[::8, 0]].abs().mean(0).clamp(min=1e-12)
    size = (
        torch.cat([part.abs() @ (1 / typical) for part in residual.split(_ROWS_AT_ONCE)])
        .div(len(typical))
        .clamp(min=0.5)
    )
    weight = used / size.square()
    return weight / weight.sum()


def moment(a: Tensor, b: Tensor, weight: Tensor) -> Tensor:
    """The weighted mean of the outer products of their rows."""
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
    """The Cholesky factor. The ridge is raised if rounding has left the matrix indefinite."""
    lower, failed = torch.linalg.cholesky_ex(covariance + ridge * torch.eye(len(covariance), dtype=covariance.dtype))
    return factor(covariance.nan_to_num(0, 0, 0), ridge * 10) if failed else torch.as_tensor(lower)


def solve(covariance: Tensor, cross: Tensor, ridge: float) -> Tensor:
    return torch.cholesky_solve(cross, factor(covariance, ridge))


def ridge_fit(z: Tensor, y: Tensor, weight: Tensor, held_out: Tensor, covariance: Tensor) -> Tensor:
    """[inputs, outputs] weights from centred `z` to `y`, at the ridge that does best on the held-out rows."""
    cross, z_held, y_held = moment(z, y, weight), z[held_out], y[held_out] - weight @ y
    best, least = cross, torch.inf
    for ridge in RIDGES:
        weights = solve(covariance, cross, ridge)
        loss = float((y_held - z_held @ weights).abs().mean(0).clamp(min=1e-12).log().mean())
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
    """The tensors of a `Matrix` that computes `inputs.z @ weights + bias` from the raw inputs.

    With the covariance of `inputs.z`, the weights are rounded so that their errors cancel.
    """
    spare = -len(bias) % PANEL
    gain = rows.pad(inputs.gain)
    weights = torch.nn.functional.pad(weights.T, (0, 0, 0, spare)).contiguous()
    whole, scale = kernels.quantize(weights, torch.ones_like(gain), hadamard)
    if covariance is not None:
        turned = rows.hadamard(rows.pad(rows.hadamard(rows.pad(covariance), hadamard).T), hadamard)
        whole, scale = compensate(rows.hadamard(rows.pad(weights), hadamard) / hadamard, turned, whole, scale)
    return {
        "weights": whole,
        "scale": scale,
        "bias": torch.nn.functional.pad(bias, (0, spare)),
        "centre": rows.pad(inputs.mean),
        "gain": gain,
    }
