"""Error-compensated rounding of a fitted map."""

import numpy as np
import pytest

from kvdelta import kernels
from kvdelta.fitting import regression
from kvdelta.kernels.reference import products, rows

REFERENCE = kernels.select("reference")


def normal(*shapes):
    generator = np.random.default_rng(0)
    return [generator.standard_normal(shape, np.float32) for shape in shapes]


def fitted(x, weights, hadamard, compensated):
    """The error that rounding the weights alone gives, and the rounded weights."""
    each = np.full(len(x), 1 / len(x), np.float32)
    inputs = regression.standardise(x, each)
    covariance = regression.moment(inputs.z, inputs.z, each) if compensated else None
    tensors = regression.quantize_map(REFERENCE, inputs, weights, np.zeros(48, np.float32), hadamard, covariance)
    rounded = rows.hadamard(rows.pad(inputs.z), hadamard) @ (tensors["weights"] * tensors["scale"][:, None]).T
    return np.linalg.norm(rounded - inputs.z @ weights), tensors["weights"]


@pytest.mark.parametrize(("inputs", "hadamard"), [(70, 1), (128, 1), (128, 64)])
def test_correlated_inputs_get_less_error_within_the_kernels_limits(inputs, hadamard):
    causes, mixing, noise, weights = normal((999, 12), (12, inputs), (999, inputs), (inputs, 48))
    x = causes @ mixing + noise / 3
    (plain, _), (error, whole) = (fitted(x, weights, hadamard, compensated) for compensated in (False, True))
    assert error < 0.6 * plain
    assert np.square(whole.astype(int).reshape(48, -1, 8, 2, 2)).sum((2, 4)).max() <= 163**2
    assert np.abs(whole[:, 0::2].astype(int) + whole[:, 1::2]).max() <= 128


def test_constant_inputs_keep_the_nearest_rounding():
    x, (weights,) = np.zeros((64, 32), np.float32), normal((32, 48))
    assert np.array_equal(fitted(x, weights, 1, True)[1], fitted(x, weights, 1, False)[1])


def test_each_limit_on_weights_is_checked():
    whole = np.zeros((5, 32), np.float32)
    whole[0, :2], whole[1, 0], whole[2, :2], whole[3, ::4], whole[4, ::2] = 64, 128, 65, 58, 57
    assert products.within_weight_limits(whole).tolist() == [True, False, False, False, True]
