"""`kvdelta plan`: which rung restores a context soonest, over a given link and within a given budget."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import torch

from kvdelta.bench import rungs, texts
from kvdelta.bench.meters import measure
from kvdelta.cache import KVCache
from kvdelta.io.progress import Progress
from kvdelta.models import prefill
from kvdelta.models.model import Model, load_model
from kvdelta.predictors.rung import Rung

_LONGEST_MEASURED = 2048
_REPEATS = 2


@dataclass(frozen=True)
class Measured:
    name: str
    bytes: float
    compute_seconds: float


@dataclass(frozen=True)
class Option:
    rung: str
    bytes: int
    compute_seconds: float
    total_seconds: float  # Transfer and then compute, with no overlap.
    fits: bool
    beats_raw_below: float | None  # Bandwidths, in bytes per second.
    beats_prefill_above: float | None


@dataclass(frozen=True)
class Plan:
    model: str
    context: int
    measured_tokens: int  # Figures for a longer context are extrapolated.
    bandwidth: float
    budget: float | None
    options: list[Option]
    recommended: str


def compare(measured: Sequence[Measured], bandwidth: float, budget: float | None) -> tuple[list[Option], str]:
    """`measured` includes "raw" and "prefill". A prefill needs only the text, so it always fits."""
    raw, fresh = (next(rung for rung in measured if rung.name == name) for name in ("raw", "prefill"))
    options = []
    for rung in measured:
        saved_bytes, saved_seconds = raw.bytes - rung.bytes, fresh.compute_seconds - rung.compute_seconds
        options.append(
            Option(
                rung.name,
                round(rung.bytes),
                rung.compute_seconds,
                rung.bytes / bandwidth + rung.compute_seconds,
                budget is None or rung.bytes <= budget,
                saved_bytes / rung.compute_seconds if saved_bytes > 0 else None,
                rung.bytes / saved_seconds if saved_seconds > 0 else None,
            )
        )
    return options, min((option for option in options if option.fits), key=lambda option: option.total_seconds).rung


def extrapolate(lengths: Sequence[int], seconds: Sequence[float], context: int, quadratic: bool) -> float:
    """From two measurements. Where there is attention, the time per token rises in a straight line."""
    short, long = (time / length for time, length in zip(seconds, lengths, strict=True))
    slope = max(long - short, 0) / max(lengths[1] - lengths[0], 1) if quadratic else 0
    return (long + slope * (context - lengths[1])) * context


def _raw_bytes(kv: KVCache, context: int) -> int:
    rows = (context if window is None else min(context, window - 1) for window in kv.windows)
    return sum(count * shape.channels for count, shape in zip(rows, kv.shapes, strict=True)) * kv.dtype.itemsize


def run(
    name: str,
    text: Path | None,
    names: Sequence[str],
    context: int,
    bandwidth: float,
    budget: float | None,
    track: Progress,
) -> Plan:
    source = Model(name)
    ids = texts.read_tokens(source, text)[
        : min(context, _LONGEST_MEASURED, prefill.context_limit(source.loaded) or context)
    ]
    long = prefill.prefill(source.loaded, ids)
    caches = [prefill.prefill(source.loaded, ids[: max(len(ids) // 2, 1)]), long]
    lengths, raw = [len(kv) for kv in caches], _raw_bytes(long, context)
    measured = [Measured("raw", raw, 0.0)]
    for rung, codec in track([(rung, rungs.open_codec(name, rung)) for rung in names], "Measuring"):
        costs = [rungs.cost(codec, kv, _REPEATS) for kv in caches]
        seconds = extrapolate(
            lengths,
            [cost.restore_seconds or 0 for cost in costs],
            context,
            (parsed := Rung.parse(rung)).method.needs_tokens and not parsed.window,
        )
        measured.append(Measured(rung, raw * (costs[1].bytes or 0) / long.nbytes, seconds))
    prefills = []
    for model in (load_model(source.name, torch.float32), source.loaded):
        probe = measure(functools.partial(prefill.run_fresh, model, ids[:128]), _REPEATS).seconds
        prefills.append((probe, model))
    fastest = min(prefills, key=lambda pair: pair[0])[1]
    times = [measure(functools.partial(prefill.run_fresh, fastest, kv.tokens), _REPEATS).seconds for kv in caches]
    measured.append(Measured("prefill", 0, extrapolate(lengths, times, context, quadratic=True)))
    return Plan(source.name, context, len(long), bandwidth, budget, *compare(measured, bandwidth, budget))
