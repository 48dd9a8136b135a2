"""`kvdelta bench resident`: memory, speed and fidelity of generating from each kind of cache."""

import functools
import importlib.util
import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from kvdelta.bench import rungs, texts
from kvdelta.bench.meters import measure, reset_peak
from kvdelta.bench.quality import held_bytes
from kvdelta.engines.transformers.compressed_cache import PREFILL_TOKENS, CompressedCache
from kvdelta.io.progress import Progress
from kvdelta.models import prefill
from kvdelta.models.model import Model


@dataclass(frozen=True)
class Row:
    tokens: int
    cache: str
    held_bytes: int
    step_peak_bytes: int | None  # What the process took on for the cache, and at its peak while generating.
    prefill_seconds: float
    tokens_per_second: float
    kl: float  # From DynamicCache's predictions.


def _caches(source: Model, names: Sequence[str]) -> dict[str, Callable[[], Any]]:
    from transformers import QuantizedCache

    model = source.loaded
    caches: dict[str, Callable[[], Any]] = {"DynamicCache": functools.partial(prefill.new_cache, model)}
    for rung in names:
        caches[rung] = functools.partial(CompressedCache, rungs.open_codec(source.name, rung), model)
    for bits in (4, 2) if importlib.util.find_spec("hqq") else ():
        caches[f"QuantizedCache {bits}"] = functools.partial(QuantizedCache, "hqq", model.config, nbits=bits)
    return caches


def _fill(model: Any, make: Callable[[], Any], ids: Tensor) -> Any:
    """A QuantizedCache quantises all its rows again at each chunk, so it is given them at once."""
    cache = make()
    with prefill.quick_products(model):
        for piece in ids.split(len(ids) if type(cache).__name__ == "QuantizedCache" else PREFILL_TOKENS):
            prefill.run(model, piece, cache)
    return cache


def _generate(model: Any, cache: Any, ids: Tensor) -> tuple[Tensor, float]:
    """The distribution after each token, and the median step's time."""
    rows, times = [], []
    for token in ids.split(1):
        began = time.perf_counter()
        rows.append(prefill.log_probabilities(model, token, cache))
        times.append(time.perf_counter() - began)
    return torch.cat(rows), statistics.median(times)


def run(
    name: str, text: Path | None, names: Sequence[str], lengths: Sequence[int], steps: int, track: Progress
) -> list[Row]:
    source = Model(name)
    model, caches, rows = source.loaded, _caches(source, names), []
    for make in caches.values():  # Weights and profiles become resident on first use.
        _generate(
            model,
            _fill(model, make, torch.zeros(300, dtype=torch.int64)[: min(lengths)]),
            torch.zeros(1, dtype=torch.int64),
        )
    for length in lengths:
        (ids,) = texts.windows(source, text, length + steps, 1)
        for kind, make in track(list(caches.items()), f"{length:,} tokens"):
            before, filled = reset_peak(), measure(functools.partial(_fill, model, make, ids[:length]))
            cache, after = filled.result, reset_peak()
            held = cache.nbytes if isinstance(cache, CompressedCache) else held_bytes([vars(x) for x in cache.layers])
            step = measure(functools.partial(_generate, model, cache, ids[length : length + 1]))
            rest, seconds = _generate(model, cache, ids[length + 1 :])
            ours = torch.cat([step.result[0], rest])
            if kind == "DynamicCache":
                exact = ours
            peak = None if before is None or after is None else after - before + (step.peak_bytes or 0)
            kl = float((exact.exp() * (exact - ours)).sum(1).mean())
            rows.append(Row(length, kind, held, peak, filled.seconds, 1 / seconds, kl))
            del cache, filled
    return rows
