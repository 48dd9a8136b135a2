"""How much each head matters to what the model predicts, from forward passes alone: add noise, and read the KL."""

import copy
import itertools
from typing import Any, NamedTuple

import torch
from torch import Tensor

from kvdelta.cache import KVCache
from kvdelta.fitting.fisher import logits_of
from kvdelta.fitting.sample import Sample
from kvdelta.format.frame import SINKS
from kvdelta.io.progress import Progress
from kvdelta.models import prefill

_WINDOWS = 2
_SCORED_TOKENS = 48
_NOISE = 0.05  # Its variance, as a share of the head's own. The KL is about proportional to it up to here.
_FLOOR = 1e-3  # Of the mean KL. A head that seems not to matter on these few tokens may matter on others.


class _Case(NamedTuple):
    context: KVCache
    following: Tensor
    exact: Tensor  # The log-probabilities after each of those tokens.


def _in_float32(model: Any) -> Any:
    """A 16-bit model's own rounding moves its predictions more than the noise in one head does."""
    return (
        model if model.dtype == torch.float32 or getattr(model, "is_quantized", False) else copy.deepcopy(model).float()
    )


def _predict(model: Any, context: KVCache, following: Tensor) -> Tensor:
    with torch.no_grad(), prefill.evaluating(model):
        return logits_of(model, following, prefill.resumed_cache(context)).log_softmax(1)


def _case(model: Any, ids: Tensor) -> _Case:
    cut = len(ids) - min(_SCORED_TOKENS, len(ids) // 2)
    context = prefill.run_fresh(model, ids[:cut], whole=True)
    return _Case(context, ids[cut:], _predict(model, context, ids[cut:]))


def _kl(model: Any, case: _Case, layer: int, head: int, deviation: float, generator: torch.Generator) -> float:
    """With noise in one head's rows, the sinks aside."""
    heads = [rows for part in case.context.attention[layer].pair for rows in part]
    rows = heads[head][SINKS:]
    saved = rows.clone()
    rows += deviation * torch.randn(rows.shape, generator=generator).to(rows)
    moved = _predict(model, case.context, case.following)
    rows.copy_(saved)
    return float((case.exact.exp() * (case.exact - moved).nan_to_num()).sum(1).mean())


def head_sensitivities(model: Any, sample: Sample, variances: list[Tensor], track: Progress) -> list[Tensor]:
    """For each layer and head, the KL that an error of variance 1 in one of its channels causes, up to one factor.

    Args:
        variances: For each layer, those of its keys' heads and then its values'.
    """
    model, generator = _in_float32(model), torch.Generator().manual_seed(0)
    longest = max(window.stop - window.start for window in sample.windows)
    full = [window for window in sample.windows if 2 * (window.stop - window.start) > longest]
    cases = [_case(model, sample.tokens[window]) for window in full[:: -(-len(full) // _WINDOWS)]]
    kls = [torch.zeros_like(each) for each in variances]
    for layer in track(range(len(kls)), "Calibrating: weighing the heads"):
        for (head, variance), case in itertools.product(enumerate(variances[layer].tolist()), cases):
            kls[layer][head] += _kl(model, case, layer, head, (_NOISE * variance) ** 0.5, generator)
    floor, sensitivities = _FLOOR * float(torch.cat(kls).mean()), []
    for kl, variance, shape in zip(kls, variances, sample.shapes, strict=True):
        widths = torch.tensor([shape.key_dim] * shape.key_heads + [shape.value_dim] * shape.value_heads)
        sensitivities.append(kl.clamp(min=max(floor, 1e-12)) / (variance * widths))
    return sensitivities
