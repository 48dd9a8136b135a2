"""The weighting "fisher": how much each direction of a layer's keys and values matters to later predictions."""

import contextlib
import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from kvdelta.cache import KVCache
from kvdelta.errors import ModelError, UsageError
from kvdelta.fitting.spread import SpreadFitter
from kvdelta.format.frame import SINKS
from kvdelta.io.progress import Progress
from kvdelta.models import prefill
from kvdelta.profiles.parts import derotated, independent_model

_TOKENS = 12288  # About how many tokens the gradients are taken on.
_PIECES = 4  # A window is run in pieces, and each is differentiated by the rows before it, as if resumed from them.
_SHRINKAGE = 0.2  # How far a Fisher matrix is shrunk towards its diagonal.
_POSITIONS_ALIKE = 8  # Runs of this many positions share one mean importance.
_LEAST_ENERGY = 1e-6  # As a share of the mean. A row that attention never read has none.


def _keys_and_values(kv: KVCache) -> list[Tensor]:
    return [part for layer in kv.attention for part in layer.pair]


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


def _gradients(model: Any, ids: Tensor, generator: torch.Generator) -> Iterator[tuple[Tensor, Tensor]]:
    """Return the gradients of `_drawn_loss` by each layer's keys and values, for one window of tokens."""
    first, *later = ids.chunk(_PIECES)
    kv = prefill.run_fresh(model, first, whole=True)
    totals = [torch.zeros(len(part), len(ids), part.shape[2]) for part in _keys_and_values(kv)]
    for piece in later:
        kv = kv.map(Tensor.detach)
        rows = [part.detach().requires_grad_() for part in _keys_and_values(kv)]
        kv = kv.with_rows(rows[0::2], rows[1::2])
        # A recurrent layer overwrites its state, which the backward pass still needs.
        with torch.autograd.graph.allow_mutation_on_saved_tensors() if kv.states else contextlib.nullcontext():
            cache = prefill.resumed_cache(kv)
            gradients = _backward(_drawn_loss(_logits(model, piece, cache), generator), rows)
        for total, gradient in zip(totals, gradients, strict=True):
            total[:, : len(kv)] += gradient.cpu()
        kv = KVCache.from_transformers(cache, ids[: len(kv) + len(piece)])
    return zip(totals[0::2], totals[1::2], strict=True)


class Gradients:
    """The gradients by some of a sample's rows, in coding order and with RoPE undone. They wait in the sample's spill.

    Attributes:
        rows: The indices of those rows in the sample.
    """

    def __init__(self, model: Any, fitter: SpreadFitter, track: Progress) -> None:
        sample, generator, rows = fitter.sample, torch.Generator().manual_seed(0), []
        coders = [fitter.kernels.coder(independent_model(order.channels, order.rotation, 1)) for order in fitter.orders]
        windows = [window for window in sample.windows if window.stop - window.start > 8 * _PIECES]
        if not windows:
            raise UsageError(f"Every text is {8 * _PIECES} tokens or shorter, too short to weigh. Give longer ones.")
        count = min(math.ceil(len(windows) * _TOKENS / len(sample.tokens)), len(windows))
        self._spill = sample.spill
        for index in track(range(count), "Calibrating: weighing the channels"):
            window = windows[index * len(windows) // count]
            ids = sample.tokens[window]
            rope = fitter.rotary.for_coder(torch.arange(len(ids)), torch.float32)
            with (
                prefill.evaluating(model),
                torch.inference_mode(False),
                torch.enable_grad(),
                prefill.quick_products(model),
            ):
                gradients = _gradients(model, ids, generator)
            read = slice(SINKS, len(ids) - len(ids.chunk(_PIECES)[-1]))  # Nothing follows the last piece.
            for layer, (coder, pair) in enumerate(zip(coders, gradients, strict=True)):
                flat = derotated(coder, pair, torch.ones(len(coder.model.channels)), rope)
                self._spill.append(f"gradients.{layer}", flat[read].bfloat16())
            rows.append(torch.arange(window.start, window.stop)[read])
        self.rows = torch.cat(rows)
        self._positions = sample.positions[self.rows]
        self._windows = torch.arange(count).repeat_interleave(torch.tensor([len(each) for each in rows]))
        self._layers = len(coders)

    def _of(self, layer: int) -> Tensor:
        return self._spill.read(f"gradients.{layer}").float()

    def fisher_matrices(self) -> list[Tensor]:
        """Return each layer's Fisher matrix, shrunk towards its diagonal."""
        totals = [each.T @ each for each in map(self._of, range(self._layers))]
        floor = 1e-6 * max(float(total.diagonal().mean()) for total in totals) + 1e-30
        return [(1 - _SHRINKAGE) * total + (_SHRINKAGE * total.diagonal() + floor).diag() for total in totals]

    def importance(self, layer: int, root: Tensor) -> Tensor:
        """Return how much the errors of each of `rows` matter in a layer, in octaves about zero.

        A token's weight in attention is the exponential of a product with its key, so this logarithm is nearly linear
        in its row. What depends on its position or its window is removed, since a cache may be resumed anywhere.

        Args:
            root: The root of the layer's weighting. Quantising leaves an error that is white once multiplied by it.
        """
        energy = torch.linalg.solve_triangular(root, self._of(layer).T, upper=False).square().sum(0)
        octaves: Tensor = (energy + _LEAST_ENERGY * energy.mean() + 1e-30).log2()
        for labels in (self._positions // _POSITIONS_ALIKE, self._windows):
            octaves = octaves - (torch.bincount(labels, octaves) / torch.bincount(labels).clamp(min=1))[labels].float()
        return octaves
