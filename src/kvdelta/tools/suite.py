"""`kvdelta bench`: every rung and peer on the same caches, beside the prefills that they replace."""

import functools
import statistics
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from kvdelta import kernels
from kvdelta.cache import KVCache
from kvdelta.errors import UsageError
from kvdelta.fitting import corpus
from kvdelta.io.progress import Progress
from kvdelta.kernels.elements import FORMAT_OF
from kvdelta.models import prefill
from kvdelta.models.model import Model, load_model
from kvdelta.tools import coder, peers, published, rungs, texts
from kvdelta.tools.meters import measure
from kvdelta.tools.rungs import Cost

_PUBLISHED_TOKENS = 2048


@dataclass(frozen=True)
class Settings:
    model: str
    texts: Sequence[Path | None]
    rungs: Sequence[str]
    lengths: Sequence[int]
    windows: int
    repeats: int
    dtype: str | None
    profile: str | None
    small_model: str | None
    quick: bool  # No peers, and no prefill in the cache's own dtype if this CPU is slow at it.


@dataclass(frozen=True)
class Row:
    text: str
    tokens: int
    method: str
    bits_per_value: float | None
    encode_tokens_per_second: float | None
    restore_tokens_per_second: float | None
    encode_speedup: float | None  # Over the fastest prefill.
    restore_speedup: float | None
    peak_bytes: int | None
    bits_by_layer: list[float]
    encode_bytes_per_core_second: float | None  # Of the raw cache.
    restore_bytes_per_core_second: float | None
    reused_bytes_per_core_second: float | None  # For a restore into memory that is there already.


@dataclass(frozen=True)
class Report:
    model: str
    dtype: str
    kernels: str
    threads: int
    rows: list[Row]
    coder_values_per_second: dict[str, float]
    not_installed: list[str]


@dataclass
class _Case:
    text: str
    windows: list[Tensor]
    caches: list[KVCache] = field(default_factory=list)
    costs: dict[str, list[Cost]] = field(default_factory=lambda: defaultdict(list))

    def time_prefill(self, model: Any, ids: Tensor, repeats: int) -> KVCache:
        timed = measure(lambda: prefill.run_fresh(model, ids), repeats)
        self.costs[f"prefill {FORMAT_OF[model.dtype].name}"].append(Cost(None, None, timed.seconds, timed.peak_bytes))
        return timed.result

    def rows(self) -> list[Row]:
        def mean(method: str, name: str) -> float | None:
            values = [getattr(cost, name) for cost in self.costs[method]]
            return None if None in values else statistics.fmean(values)

        kv, threads = self.caches[0], torch.get_num_threads()
        prefills = (mean(method, "restore_seconds") or 0 for method in self.costs if method.startswith("prefill"))
        fastest, rows = min(prefills, default=None), []
        for method, costs in self.costs.items():
            size, encode, restore, reused, peak = (
                mean(method, name)
                for name in ("bytes", "encode_seconds", "restore_seconds", "reused_seconds", "peak_bytes")
            )
            rates = [seconds and len(kv) / seconds for seconds in (encode, restore)]
            speedups = [seconds and fastest and fastest / seconds for seconds in (encode, restore)]
            by_layer = [statistics.fmean(x) for x in zip(*(cost.bits_by_layer for cost in costs), strict=True)]
            each_core = [seconds and kv.nbytes / seconds / threads for seconds in (encode, restore, reused)]
            rows.append(
                Row(
                    self.text,
                    len(kv),
                    method,
                    size and 8 * size / kv.numel(),
                    rates[0],
                    rates[1],
                    speedups[0],
                    speedups[1],
                    None if peak is None else int(peak),
                    by_layer,
                    *each_core,
                )
            )
        return rows


def _behind_another_header(ids: Tensor) -> Tensor:
    """The first 48 tokens give way to 32 others."""
    return torch.cat([ids[-32:].flip(0), ids[48:]])[: len(ids)]


def _compare_peers(case: _Case, repeats: int) -> None:
    for kv in case.caches:
        case.costs[peers.COPY].append(rungs.plain_copy(kv, repeats))
        for name, peer in peers.installed(kv).items():
            encoded = measure(peer.compress, repeats)
            restored = measure(functools.partial(peer.decompress, encoded.result), repeats)
            case.costs[name].append(Cost(len(encoded.result), encoded.seconds, restored.seconds, restored.peak_bytes))


def run_saved(paths: Sequence[Path], settings: Settings, track: Progress) -> Report:
    """On raw cache files. No model is run, so there is no prefill to compare with."""
    cases = [_Case(path.name, [], [KVCache.load(path).map(torch.clone)]) for path in paths]
    for case in track(cases, "Measuring"):
        if not len(kv := case.caches[0]):
            raise UsageError(f"{case.text} holds no tokens. Give a cache that `kvdelta prefill` wrote.")
        for rung in settings.rungs:
            codec = rungs.codec_for_saved(kv, rung, settings.model, settings.profile, settings.small_model)
            case.costs[rung].append(rungs.cost(codec, kv, settings.repeats, reuse=True))
        if not settings.quick:
            _compare_peers(case, settings.repeats)
    first, rows = cases[0].caches[0], [row for case in cases for row in case.rows()]
    name = settings.model or (first.producer and first.producer.name) or cases[0].text
    missing = [] if settings.quick else peers.missing()
    return Report(name, FORMAT_OF[first.dtype].name, kernels.select().name, torch.get_num_threads(), rows, {}, missing)


def run(settings: Settings, track: Progress) -> Report:
    source = Model(settings.model)
    cases = [
        _Case(path.name if path else "built-in", texts.windows(source, path, length, settings.windows))
        for path in settings.texts
        for length in settings.lengths
    ]
    codecs = {
        rung: rungs.open_codec(settings.model, rung, settings.profile, settings.small_model) for rung in settings.rungs
    }
    model, fp8 = prefill.load_for(source, settings.dtype)
    wide = load_model(source.name, torch.float32)
    prefill.prefill(wide, cases[0].windows[0][:64])  # Its weights are read on first use.
    for case, ids in track([(each, window) for each in cases for window in each.windows], "Measuring"):
        kv = case.time_prefill(wide, ids, settings.repeats)
        if model.dtype != torch.float32:
            fast = prefill.multiplies_natively(model.dtype)
            timed = fast or not (settings.quick or case.caches)  # A slow one is timed only once for each text.
            kv = (
                case.time_prefill(model, ids, settings.repeats if fast else 1) if timed else prefill.prefill(model, ids)
            )
        case.caches.append(prefill.prefill(model, ids, fp8=fp8) if fp8 else kv)
        for rung, codec in codecs.items():
            reference = (
                prefill.prefill(model, _behind_another_header(ids), fp8=fp8)
                if codec.rung.method.takes_reference
                else None
            )
            case.costs[rung].append(rungs.cost(codec, case.caches[-1], settings.repeats, reference, reuse=True))
    dtype = cases[0].caches[0].dtype
    if not settings.quick:
        for case in track(cases, "Measuring peers"):
            _compare_peers(case, settings.repeats)
    if not settings.quick and dtype != torch.float32:
        published.round_weights(wide)
        calibration = [prefill.prefill(model, ids, fp8=fp8) for ids in corpus.windows(source, None, _PUBLISHED_TOKENS)]
        method = published.Published(wide, calibration)
        for case in track(cases, "Measuring the published method"):
            case.costs["published (ideal length)"] = [Cost(method.bits(kv) / 8) for kv in case.caches]
    missing = [] if settings.quick else peers.missing()
    coders = {} if settings.quick or "constriction" in missing else coder.values_per_second()
    rows = [row for case in cases for row in case.rows()]
    return Report(
        source.name, FORMAT_OF[dtype].name, kernels.select().name, torch.get_num_threads(), rows, coders, missing
    )
