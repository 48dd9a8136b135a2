"""Ridge regressions, checked on held-out rows, and their quantised form.

Throughout, `weight` holds a weight for each row, and sums to 1.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from kvdelta.arrays import Array, padded_with_zeros
from kvdelta.fitting import linalg
from kvdelta.fitting.rounding import compensate
from kvdelta.kernels.interface import PANEL, Kernels
from kvdelta.kernels.reference import rows

# Relative to unit variance. The least is about the variance of the noise that int8 adds to inputs and weights.
RIDGES = (2e-4, 2e-3, 2e-2, 2e-1)

_ROWS_AT_ONCE = 2048  # In a product of matrices.
_VALUES_AT_ONCE = 1 << 16  # In elementwise steps, so that a piece stays in the CPU's cache from one to the next.


@dataclass(frozen=True)
class Standardised:
    z: Array  # (x - mean) * gain
    mean: Array
    gain: Array  # 1 / deviation


def _pieces(x: Array, size: int = 0) -> Iterator[slice]:
    """Cut the rows of `x` into runs of `size`, or by default into runs that suit elementwise steps."""
    size = size or max(_VALUES_AT_ONCE // x.shape[1], 1)
    return (slice(start, start + size) for start in range(0, len(x), size))


def standardise(x: Array, weight: Array) -> Standardised:
    """Centre each column of `x` and scale it to a variance of 1."""
    mean = weight @ x
    z = x - mean
    gain = gain_for(np.sqrt(sum(weight[at] @ np.square(z[at]) for at in _pieces(z))))
    z *= gain
    return Standardised(z, mean, gain)


def mean_magnitude(x: Array, weight: Array) -> Array:
    """Return the weighted mean of each column's absolute values."""
    return np.asarray(sum(weight[at] @ np.abs(x[at]) for at in _pieces(x)))


def gain_for(deviation: Array) -> Array:
    gain: Array = 1 / deviation.clip(min=1e-3 * float(deviation.mean()) + 1e-9)  # A channel may be constant.
    return gain


def robust_weights(residual: Array, used: Array) -> Array:
    """Return weights for the `used` rows, each the inverse of the variance of that row's residual.

    Each token is coded at a scale of its own, so these weights give the likeliest fit.
    """
    inverse = 1 / np.abs(residual[np.flatnonzero(used)[::8]]).mean(0).clip(min=1e-12)
    sizes = np.concatenate([np.abs(residual[at]) @ inverse for at in _pieces(residual)])
    weight: Array = used / np.square((sizes / len(inverse)).clip(min=0.5))
    return weight / float(weight.sum())


def moment(a: Array, b: Array, weight: Array) -> Array:
    """Return the weighted mean of the outer products of the rows of `a` and `b`."""
    total = np.zeros((a.shape[1], b.shape[1]), a.dtype)
    for at in _pieces(a, _ROWS_AT_ONCE):
        if a is b:  # NumPy computes only one triangle of the product of a matrix with its own transpose.
            weighted = a[at] * np.sqrt(weight[at, None])
            total += weighted.T @ weighted
        else:
            total += a[at].T @ (b[at] * weight[at, None])
    return total


def factor(covariance: Array, ridge: float) -> Array:
    """Return the Cholesky factor of `covariance` plus a ridge, which is raised if the matrix proves indefinite."""
    lower = linalg.cholesky(covariance, ridge)
    return factor(np.nan_to_num(covariance, posinf=0, neginf=0), ridge * 10) if lower is None else lower


def solve(covariance: Array, cross: Array, ridge: float) -> Array:
    lower = factor(covariance, ridge)
    return linalg.solve_triangular(lower.T, linalg.solve_triangular(lower, cross, upper=False), upper=True)


def left_over(y: Array, x: Array, weights: Array) -> Array:
    """Return `y - x @ weights`, with no second array of that size."""
    errors: Array = x @ weights
    np.subtract(y, errors, out=errors)
    return errors


def unexplained(inputs: Array, x: Array, weight: Array) -> Array:
    """Return what a regression on `inputs` leaves of `x`."""
    z, x = standardise(inputs, weight).z, x - weight @ x
    return left_over(x, z, solve(moment(z, z, weight), moment(z, x, weight), 1e-3))


def log_loss(errors: Array) -> float:
    """Return the mean over channels of the log of the mean absolute error, which tracks the cost of coding them."""
    return float(np.log(np.abs(errors).mean(0).clip(min=1e-12)).mean())


def ridge_fit(z: Array, y: Array, weight: Array, held_out: Array, covariance: Array) -> Array:
    """Return the [inputs, outputs] weights from centred `z` to `y`, at the ridge that is best on the held-out rows."""
    cross, z_held, y_held = moment(z, y, weight), z[held_out], y[held_out] - weight @ y
    best, least = cross, np.inf
    for ridge in RIDGES:
        weights = solve(covariance, cross, ridge)
        loss = log_loss(left_over(y_held, z_held, weights))
        if loss >= least:
            break
        best, least = weights, loss
    return best


def quantize_map(
    kernels: Kernels,
    inputs: Standardised,
    weights: Array,
    bias: Array,
    hadamard: int = 1,
    covariance: Array | None = None,
) -> dict[str, Array]:
    """Return the tensors of a `Matrix` that computes `inputs.z @ weights + bias` from the raw inputs.

    Given the covariance of `inputs.z`, the weights are rounded so that their errors cancel.
    """
    spare = -len(bias) % PANEL
    gain = rows.pad(inputs.gain)
    weights = np.ascontiguousarray(padded_with_zeros(weights.T, 0, after=spare))
    whole, scale = kernels.quantize(weights, np.ones_like(gain), hadamard)
    if covariance is not None:
        rotated = rows.hadamard(rows.pad(rows.hadamard(rows.pad(covariance), hadamard).T), hadamard)
        whole, scale = compensate(rows.hadamard(rows.pad(weights), hadamard) / hadamard, rotated, whole, scale)
    return {
        "weights": whole,
        "scale": scale,
        "bias": np.pad(bias, (0, spare)),
        "centre": rows.pad(inputs.mean),
        "gain": gain,
    }
