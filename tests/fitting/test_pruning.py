"""Dropping pairs of blocks from a layer's regression."""

import numpy as np

from kvdelta.fitting.spread import _block_regression


def test_pruning_keeps_the_pairs_that_help_and_solves_them_again():
    x = np.random.default_rng(0).standard_normal((4000, 4, 32), np.float32)
    x[:, 1] = x[:, 0] + 0.7 * x[:, 1]
    x[:, 3] += 2 * x[:, 1] + 0.5 * x[:, 0]
    x = x.reshape(len(x), -1) / x.reshape(len(x), -1).std(0)
    weights = _block_regression(x.T @ x / len(x), x, 2)
    assert np.argwhere(weights.reshape(4, 32, 4, 32).any((1, 3))).tolist() == [[1, 0], [3, 1]]
    alone = np.linalg.lstsq(x[:, 32:64], x[:, 96:])[0]
    assert abs(weights[96:, 32:64] - alone.T).max() < 1e-3
