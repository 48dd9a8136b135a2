"""How much each direction of a layer's keys and values matters to what the model predicts later."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from kvdelta.cache import KVCache
from kvdelta.errors import ModelError
from kvdelta.format.frame import SINKS
from kvdelta.io.progress import Progress
from kvdelta.models import prefill
from kvdelta.profiles.calibration.spread import SpreadFitter
from kvdelta.profiles.parts import derotated, independent_model

_TOKENS = 12288
_PIECES = 4  # A window is read in pieces, and each asks only how the rows before it matter, as a resumed model does.
_SHRINKAGE = 0.2


def _pairs(kv: KVCache) -> list[Tensor]:
    return [part for layer in kv.attention for part in layer.pair]


def _gradients(model: Any, ids: Tensor, generator: torch.Generator) -> Iterator[tuple[Tensor, Tensor]]:
    """Of the log-likelihood of tokens that the model itself draws, for each layer's rows."""
    first, *later = ids.chunk(_PIECES)
    kv = prefill.run_fresh(model, first, whole=True)
    totals = [torch.zeros(len(part), len(ids), part.shape[2]) for part in _pairs(kv)]
    for piece in later:
        kv = kv.map(Tensor.detach)
        rows = [part.detach().requires_grad_() for part in _pairs(kv)]
        kv.keys, kv.values = rows[0::2], rows[1::2]
        cache = kv.to_transformers()
        output = model(piece[None].to(model.device), use_cache=True, **{prefill.cache_argument(): cache})
        if not hasattr(output, "logits"):
            raise ModelError("Lossy coding needs the model's output head. Load it with AutoModelForCausalLM.")
        logits = output.logits[0].float()
        running = logits.detach().softmax(1).cumsum(1)
        drawn = torch.searchsorted(
            running, torch.rand(len(piece), 1, generator=generator).to(running) * running[:, -1:]
        )
        loss = torch.nn.functional.cross_entropy(logits, drawn[:, 0], reduction="sum")
        for total, gradient in zip(totals, torch.autograd.grad(loss, rows), strict=True):
            total[:, : len(kv)] += gradient.cpu()
        kv = KVCache.from_transformers(cache, ids[: len(kv) + len(piece)])
    return zip(totals[0::2], totals[1::2], strict=True)


def fisher_matrices(model: Any, fitter: SpreadFitter, track: Progress) -> list[Tensor]:
    """In coding order, for keys that are rotated back."""
    sample, generator = fitter.sample, torch.Generator().manual_seed(0)
    coders = [fitter.kernels.coder(independent_model(order.channels, order.rotation, 1)) for order in fitter.orders]
    totals = [torch.zeros(len(order.channels), len(order.channels)) for order in fitter.orders]
    windows = [window for window in sample.windows if window.stop - window.start > 8 * _PIECES]
    count = min(-(-len(windows) * _TOKENS // len(sample.tokens)), len(windows))
    for index in track(range(count), "Calibrating: weighing the channels"):
        ids = sample.tokens[windows[index * len(windows) // count]]
        turn = fitter.rotary.for_coder(torch.arange(len(ids)), torch.float32)
        with prefill.evaluating(model), torch.inference_mode(False), torch.enable_grad(), prefill.quick_products(model):
            gradients = _gradients(model, ids, generator)
        for total, coder, rows in zip(totals, coders, gradients, strict=True):
            flat = derotated(coder, rows, torch.ones(len(total)), turn)[SINKS:]
            total.addmm_(flat.T, flat)
    floor = 1e-6 * max(float(total.diagonal().mean()) for total in totals) + 1e-30
    return [(1 - _SHRINKAGE) * total + (_SHRINKAGE * total.diagonal() + floor).diag() for total in totals]
