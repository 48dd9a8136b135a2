"""How much each token's errors matter, as a target to predict from its own keys and values.

A token's weight in attention is the exponential of a product with its key. So the logarithm of its importance is
close to a linear function of its row.
"""

import torch
from torch import Tensor

_POSITIONS_ALIKE = 8
_LEAST = 1e-6  # Of the mean energy. A row that attention never read has none.


def _less_group_means(x: Tensor, groups: Tensor) -> Tensor:
    return x - (torch.bincount(groups, x) / torch.bincount(groups).clamp(min=1))[groups].float()


def log_importance(gradients: Tensor, root: Tensor, positions: Tensor, windows: Tensor) -> Tensor:
    """For each row of one layer, in octaves about zero.

    Args:
        root: The layer's weighting. Quantising leaves an error that is white once it is multiplied by this.
        positions, windows: Each row's. What depends on them is removed, since a cache may be resumed anywhere.
    """
    energy = torch.linalg.solve_triangular(root, gradients.T, upper=False).square().sum(0)
    octaves = (energy + _LEAST * energy.mean() + 1e-30).log2()
    return _less_group_means(_less_group_means(octaves, positions // _POSITIONS_ALIKE), windows)
