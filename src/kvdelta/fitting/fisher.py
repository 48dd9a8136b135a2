"""The weighting "fisher": how much each direction of a layer's keys and values matters to later predictions."""

import contextlib
import math
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from kvdelta import arrays
from kvdelta.arrays import BF16, FP32, Array
from kvdelta.arrays.tensors import as_tensor
from kvdelta.cache import KVCache
from kvdelta.cache.layers import split
from kvdelta.errors import ModelError, UsageError
from kvdelta.fitting import linalg
from kvdelta.fitting.lossy import Weighting, root_of
from kvdelta.fitting.spread import SpreadFitter
from kvdelta.format.frame import SINKS
from kvdelta.io.progress import Progress
from kvdelta.models import prefill
from kvdelta.profiles.parts import derotated, independent_model

_TOKENS = 12288  # About how many tokens the gradients are taken on.
# A window is run in pieces, and each is differentiated by the rows before it, as if resumed from them.
_FEWEST_PIECES, _LONGEST_PIECE = 4, 256
_SHRINKAGE = 0.2  # How far a Fisher matrix is shrunk towards its diagonal.
_POSITIONS_ALIKE = 8  # Runs of this many positions share one mean importance.
_LEAST_ENERGY = 1e-6  # As a share of the mean. A row that attention never read has none.


def weigh(model: Any, fitter: SpreadFitter, track: Progress) -> Weighting:
    """Measure the weighting on the fitter's sample, which came from this transformers model."""
    gradients = _Gradients(model, fitter, track)
    roots = [root_of(matrix) for matrix in gradients.fisher_matrices()]
    return Weighting(roots, gradients.rows, [gradients.importance(layer, root) for layer, root in enumerate(roots)])


def _differentiable_rows(cache: Any, kv: KVCache) -> list[Tensor]:
    """Have autograd follow the keys and values of a transformers cache that holds `kv`, and return them."""
    layers = (layer for layer, own in zip(cache.layers, kv.array_layers, strict=True) if split(own)[0])
    return [part.requires_grad_() for layer in layers for part in (layer.keys, layer.values)]


def _logits(model: Any, ids: Tensor, cache: Any) -> Tensor:
    output = model(ids[None].to(model.device), use_cache=True, **{prefill.cache_argument(): cache})
    if not hasattr(output, "logits"):
        raise ModelError(
            "This weighting needs the model's output head. Load it with AutoModelForCausalLM, or use the weighting "
            '"variance".'
        )
    logits: Tensor = output.logits[0]
    return logits.float()


def _drawn_loss(logits: Tensor, generator: torch.Generator) -> Tensor:
    """Return the cross-entropy of tokens that are drawn from the model's own distribution."""
    running = logits.detach().softmax(1).cumsum(1)
    drawn = torch.searchsorted(running, torch.rand(len(logits), 1, generator=generator).to(running) * running[:, -1:])
    return torch.nn.functional.cross_entropy(logits, drawn[:, 0], reduction="sum")


def _backward(loss: Tensor, rows: list[Tensor]) -> tuple[Tensor, ...]:
    try:
        return torch.autograd.grad(loss, rows)
    except RuntimeError as error:
        cause = str(error).partition("\n")[0]
        raise ModelError(
            f"The model gives no gradients for its cache ({cause:.100}). "
            'Calibrate with the weighting "variance", which needs none.'
        ) from error


def _pieces(ids: Tensor) -> tuple[Tensor, ...]:
    return ids.chunk(max(_FEWEST_PIECES, math.ceil(len(ids) / _LONGEST_PIECE)))


def _gradients(model: Any, ids: Tensor, generator: torch.Generator) -> Iterator[tuple[Tensor, Tensor]]:
    """Return the gradients of `_drawn_loss` by each layer's keys and values, for one window of tokens."""
    first, *later = _pieces(ids)
    kv = prefill.run_fresh(model, first, whole=True)
    totals = [torch.zeros(len(part), len(ids), part.shape[2]) for rows in kv.attention for part in rows.pair]
    for piece in later:
        # A recurrent layer overwrites its state, which the backward pass still needs.
        with torch.autograd.graph.allow_mutation_on_saved_tensors() if kv.states else contextlib.nullcontext():
            cache = prefill.resumed_cache(kv)
            rows = _differentiable_rows(cache, kv)
            gradients = _backward(_drawn_loss(_logits(model, piece, cache), generator), rows)
        for total, gradient in zip(totals, gradients, strict=True):
            total[:, : len(kv)] += gradient[0].cpu()
        kv = KVCache.from_transformers(cache, ids[: len(kv) + len(piece)])
    return zip(totals[0::2], totals[1::2], strict=True)


class _Gradients:
    """The gradients by some of a sample's rows, in coding order and with RoPE undone. They wait in the sample's spill.

    Attributes:
        rows: The indices of those rows in the sample.
    """

    def __init__(self, model: Any, fitter: SpreadFitter, track: Progress) -> None:
        sample, generator, rows = fitter.sample, torch.Generator().manual_seed(0), []
        coders = [fitter.kernels.coder(independent_model(order.channels, order.rotation, 1)) for order in fitter.orders]
        windows = [window for window in sample.windows if window.stop - window.start > 8 * _FEWEST_PIECES]
        if not windows:
            raise UsageError(
                f"Every text is {8 * _FEWEST_PIECES} tokens or shorter, too short to weigh. Give longer ones."
            )
        count = min(math.ceil(len(windows) * _TOKENS / len(sample.tokens)), len(windows))
        self._spill = sample.spill
        for index in track(range(count), "Calibrating: weighing the channels"):
            window = windows[index * len(windows) // count]
            ids = as_tensor(sample.tokens[window])
            rope = fitter.rotary.for_coder(np.arange(len(ids)), FP32)
            with (
                prefill.evaluating(model),
                torch.inference_mode(False),
                torch.enable_grad(),
                prefill.quick_products(model),
            ):
                gradients = _gradients(model, ids, generator)
            read = slice(SINKS, len(ids) - len(_pieces(ids)[-1]))  # Nothing follows the last piece.
            for layer, (coder, (keys, values)) in enumerate(zip(coders, gradients, strict=True)):
                pair = arrays.of(keys), arrays.of(values)
                flat = derotated(coder, pair, np.ones(len(coder.model.channels), FP32), rope)
                self._spill.append(f"gradients.{layer}", flat[read].astype(BF16))
            rows.append(np.arange(window.start, window.stop)[read])
        self.rows = np.concatenate(rows)
        self._positions = sample.positions[self.rows]
        self._windows = np.arange(count).repeat([len(each) for each in rows])
        self._layers = len(coders)

    def _of(self, layer: int) -> Array:
        return self._spill.read(f"gradients.{layer}").astype(FP32)

    def fisher_matrices(self) -> list[Array]:
        """Return each layer's Fisher matrix, shrunk towards its diagonal."""
        totals = [each.T @ each for each in map(self._of, range(self._layers))]
        floor = 1e-6 * max(float(total.diagonal().mean()) for total in totals) + 1e-30
        return [(1 - _SHRINKAGE) * total + np.diag(_SHRINKAGE * total.diagonal() + floor) for total in totals]

    def importance(self, layer: int, root: Array) -> Array:
        """Return how much the errors of each of `rows` matter in a layer, in octaves about zero.

        A token's weight in attention is the exponential of a product with its key, so this logarithm is nearly linear
        in its row. What depends on its position or its window is removed, since a cache may be resumed anywhere.

        Args:
            root: The root of the layer's weighting. Quantising leaves an error that is white once multiplied by it.
        """
        energy = np.square(self._of(layer) @ linalg.invert_triangular(root.T, upper=True)).sum(1)
        octaves: Array = np.log2(energy + _LEAST_ENERGY * energy.mean() + 1e-30)
        for labels in (self._positions // _POSITIONS_ALIKE, self._windows):
            octaves -= (np.bincount(labels, octaves) / np.bincount(labels).clip(min=1))[labels]
        return octaves
