"""Error-compensated rounding of a fitted map."""

import pytest
import torch

from kvdelta import kernels
from kvdelta.fitting import regression
from kvdelta.kernels.reference import products, rows

REFERENCE = kernels.select("reference")


def fitted(x, weights, hadamard, compensated):
    """The error that rounding the weights alone gives, and the rounded weights."""
    each = torch.full((len(x),), 1 / len(x))
    inputs = regression.standardise(x, each)
    covariance = regression.moment(inputs.z, inputs.z, each) if compensated else None
    tensors = regression.quantize_map(REFERENCE, inputs, weights, torch.zeros(48), hadamard, covariance)
    rounded = rows.hadamard(rows.pad(inputs.z), hadamard) @ (tensors["weights"] * tensors["scale"][:, None]).T
    return (rounded - inputs.z @ weights).norm(), tensors["weights"]


@pytest.mark.parametrize(("inputs", "hadamard"), [(70, 1), (128, 1), (128, 64)])
def test_correlated_inputs_get_less_error_within_the_kernels_limits(inputs, hadamard):
    x, weights = torch.randn(999, 12) @ torch.randn(12, inputs) + torch.randn(999, inputs) / 3, torch.randn(inputs, 48)
    (plain, _), (error, whole) = (fitted(x, weights, hadamard, compensated) for compensated in (False, True))
    assert error < 0.6 * plain
    assert whole.float().unflatten(1, (-1, 8, 2, 2)).square().sum((2, 4)).max() <= 163**2
    assert (whole[:, 0::2].int() + whole[:, 1::2]).abs().max() <= 128


def test_constant_inputs_keep_the_nearest_rounding():
    x, weights = torch.zeros(64, 32), torch.randn(32, 48)
    assert torch.equal(fitted(x, weights, 1, True)[1], fitted(x, weights, 1, False)[1])


def test_each_limit_on_weights_is_checked():
    whole = torch.zeros(5, 32)
    whole[0, :2], whole[1, 0], whole[2, :2], whole[3, ::4], whole[4, ::2] = 64, 128, 65, 58, 57
    assert products.within_weight_limits(whole).tolist() == [True, False, False, False, True]
