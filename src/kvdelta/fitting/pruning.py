"""Dropping the pairs of blocks that help a layer's regression least, since each pair costs a restore the same time."""

import numpy as np

from kvdelta.arrays import Array
from kvdelta.fitting import regression
from kvdelta.kernels.interface import BLOCK


def _by_block(matrix: Array) -> Array:
    """View a square matrix as [row's block, column's block, BLOCK, BLOCK]."""
    blocks = len(matrix) // BLOCK
    return matrix.reshape(blocks, BLOCK, blocks, BLOCK).swapaxes(1, 2)


def prune(weights: Array, covariance: Array, ridge: float, inverse: Array, pairs: int) -> Array:
    """Return the regression of each block on earlier ones, solved again with only the best `pairs` pairs of blocks.

    Args:
        weights: The regression on all earlier blocks, as [outputs, inputs].
        inverse: The inverse of the Cholesky factor of `covariance` plus the ridge.
    """
    factors = _by_block(inverse).astype(np.float64)
    later, earlier = np.tril_indices(len(factors), -1)
    # Without some inputs, an output's variance grows by `w^T P^-1 w`, where `w` is their weights and `P` is their block
    # of the inverse covariance of all its inputs.
    precision = (factors.swapaxes(2, 3) @ factors).cumsum(0)[later - 1, earlier]
    own = _by_block(weights)[later, earlier].swapaxes(1, 2)
    growth = (own * np.linalg.solve(precision, own)).sum(1)
    variance = (covariance.diagonal() + ridge - (weights * covariance).sum(1)).clip(min=ridge).reshape(-1, BLOCK)
    kept = np.sort(np.argsort(-(growth / variance[later]).sum(1), kind="stable")[:pairs])

    pruned = np.zeros_like(weights)
    for block in np.unique(later[kept]):
        inputs = (BLOCK * earlier[kept][later[kept] == block, None] + np.arange(BLOCK)).ravel()
        outputs = slice(BLOCK * block, BLOCK * (block + 1))
        solved = regression.solve(covariance[np.ix_(inputs, inputs)], covariance[inputs, outputs], ridge)
        pruned[outputs, inputs] = solved.T
    return pruned
