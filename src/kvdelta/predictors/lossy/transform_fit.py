"""Fitting the lossy transform. Each layer is fitted on what the one before restores at about a bit per value."""

from typing import Any

import torch
from torch import Tensor

from kvdelta.format.frame import CHUNK_TOKENS
from kvdelta.io.progress import Progress
from kvdelta.kernels.interface import BLOCK, Kernels
from kvdelta.predictors.lossy import transform
from kvdelta.predictors.lossy.transform import DEAD_ZONE, DROPPED, MIDDLE, QPS, from_index
from kvdelta.profiles.calibration import regression
from kvdelta.profiles.calibration.chain import surprise
from kvdelta.profiles.calibration.fisher import fisher_matrices
from kvdelta.profiles.calibration.regression import Standardised, moment
from kvdelta.profiles.calibration.spread import SpreadFitter, mean_size
from kvdelta.profiles.profile import Tensors, prefixed

_OPEN_LOOP_BITS = 0.7  # Quantisation noise in the layer before raises this to about 1.
_STREAM_BITS = 8 * 150
_CODER_BITS = 0.02


def _index(scale: Tensor) -> Tensor:
    return ((scale.float().view(torch.int32) - (127 << 23) + (1 << 18)) >> 19) + MIDDLE


class TransformFitter:
    tail = 4

    def __init__(self, kernels: Kernels, model: Any, fitter: SpreadFitter, track: Progress) -> None:
        self._kernels, self._fitter = kernels, fitter
        self._roots = [
            regression.factor(f / f.diagonal().mean(), 1e-6) * f.diagonal().mean().sqrt()
            for f in fisher_matrices(model, fitter, track)
        ]
        self._step, self._scales = self._reference_step(), list[Tensor]()

    def fit(self, layer: int, residual: Tensor) -> tuple[dict[str, Tensor], Tensor]:
        """The layer's tensors, and its residual as restored."""
        sample, root, width = self._fitter.sample, self._roots[layer] / self._step, residual.shape[1]
        weight = regression.robust_weights(residual, sample.training)
        covariance = moment(residual, residual, weight)
        axes = torch.linalg.eigh((root.T @ covariance @ root).double()).eigenvectors.flip(1).float()
        analysis, synthesis = root @ axes, torch.linalg.solve_triangular(root.T, axes, upper=True).T
        scales = (residual[sample.typical][::4] @ analysis).abs().mean(0) / mean_size(self.tail)
        zeros, deviation = torch.zeros(width), covariance.diagonal().sqrt()
        tensors = {
            "scales": _index(scales.clamp(min=1e-9)),
            "spread": torch.ones(width),
            **vars(self._fitter.orders[layer]),
        }
        for name, weights, gain in (
            ("analysis", analysis, 1 / deviation.clamp(min=1e-3 * float(deviation.mean()) + 1e-9)),
            ("synthesis", synthesis, scales.clamp(min=0.5).rsqrt()),
        ):
            inputs = Standardised(zeros, zeros, gain)
            tensors |= prefixed(name, regression.quantize_map(self._kernels, inputs, weights / gain[:, None], zeros))
        self._scales.append(tensors["scales"])
        forwards, backwards, _ = transform.read_layer(Tensors(tensors), width)
        whole = transform.whole_numbers(transform.quantize(self._kernels.product(forwards)(residual)))
        return tensors, self._kernels.product(backwards)(whole)

    def tables(self) -> dict[str, Tensor]:
        """For each scale, the mean size of a whole number. For each qp, the rate that it should reach."""
        freedom = 2 * self.tail - 1
        x = torch.arange(0.0005, 40, 0.001)
        density = (1 + x.square() / freedom) ** -self.tail
        density, sizes, entropies = density / density.sum(), [], []
        for scale in from_index(torch.arange(QPS)):
            sizes.append(density @ (x * scale).round())
            shares = torch.bincount((x * scale - DEAD_ZONE).round().abs().long(), density)
            entropies.append(torch.special.entr(shares).sum() * 1.4427 + 1 - shares[0] + _CODER_BITS)
        bits, values, rates = torch.stack(entropies), sum(s.channels for s in self._fitter.sample.shapes), []
        for qp in range(QPS):
            blocks = (torch.cat(self._scales) - qp + MIDDLE).view(-1, BLOCK)
            coded = bits[blocks[blocks[:, 0] > DROPPED].clamp(0, QPS - 1)].sum()
            rates.append((coded + len(self._scales) * _STREAM_BITS / CHUNK_TOKENS) / values)
        return {"sizes": (torch.stack(sizes) * 4096).round().int(), "rates": torch.stack(rates)}

    def _reference_step(self) -> float:
        """By reverse water-filling, on what each layer's true values leave of the next."""
        fitter, variances = self._fitter, []
        weight, before = fitter.sample.training / fitter.sample.training.sum(), fitter.residual(0)
        for layer, root in enumerate(self._roots):
            x = fitter.residual(layer)
            left, before = surprise(before, x, weight), x
            variances.append(torch.linalg.eigvalsh(root.T @ moment(left, left, weight) @ root).clamp(min=1e-30))
        octaves = torch.cat(variances).log2() / 2
        levels = torch.linspace(float(octaves.median()) - 8, float(octaves.max()), 400)
        rates = torch.stack([(octaves - level).clamp(min=0).mean() for level in levels])
        return float(levels[(rates - _OPEN_LOOP_BITS).abs().argmin()].exp2() * 12**0.5)
