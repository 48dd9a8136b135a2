"""`kvdelta bench`: each rung and other compressors on the same caches, beside the prefills that they replace."""

import functools
import statistics
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from kvdelta import arrays, kernels
from kvdelta.cache import KVCache
from kvdelta.errors import UsageError
from kvdelta.io.progress import Progress
from kvdelta.kernels.elements import FORMAT_OF
from kvdelta.models import prefill
from kvdelta.models.model import Model, load_model
from kvdelta.tools import peers, rungs, texts
from kvdelta.tools.meters import measure
from kvdelta.tools.rungs import Cost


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
    quick: bool  # Whether to skip the other compressors, and a prefill in a dtype that this CPU is slow at.


@dataclass(frozen=True)
class Row:
    """The means over one text's passages. Speedups are over the fastest prefill, and bytes are the raw cache's."""

    text: str
    tokens: int
    method: str
    bits_per_value: float | None
    encode_tokens_per_second: float | None
    restore_tokens_per_second: float
    encode_speedup: float | None
    restore_speedup: float | None
    peak_bytes: int | None
    bits_by_layer: list[float]
    encode_bytes_per_core_second: float | None
    restore_bytes_per_core_second: float | None
    reused_bytes_per_core_second: float | None  # For a restore into memory that is already allocated.


@dataclass(frozen=True)
class Report:
    model: str
    dtype: str
    kernels: str
    threads: int
    rows: list[Row]
    not_installed: list[str]


def _mean(values: Iterable[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return statistics.fmean(known) if known else None


def _ratio(amount: float | None, seconds: float | None) -> float | None:
    return amount / seconds if amount and seconds else None


@dataclass
class _Case:
    """One text at one length: its passages, their caches, and each method's cost on each cache."""

    text: str
    passages: list[Tensor]
    caches: list[KVCache] = field(default_factory=list)
    costs: dict[str, list[Cost]] = field(default_factory=lambda: defaultdict(list))

    def time_prefill(self, model: Any, ids: Tensor, repeats: int) -> KVCache:
        timed = measure(lambda: prefill.run_fresh(model, ids), repeats)
        dtype = FORMAT_OF[arrays.dtype_of(model.dtype)].name
        self.costs[f"prefill {dtype}"].append(Cost(None, None, timed.seconds, timed.peak_bytes))
        return timed.result

    def time_peers(self, repeats: int) -> None:
        for kv in self.caches:
            self.costs[peers.COPY].append(rungs.plain_copy(kv, repeats))
            for name, peer in peers.installed(kv).items():
                encoded = measure(peer.compress, repeats)
                restored = measure(functools.partial(peer.decompress, encoded.result), repeats)
                cost = Cost(len(encoded.result), encoded.seconds, restored.seconds, restored.peak_bytes)
                self.costs[name].append(cost)

    def rows(self) -> Iterator[Row]:
        kv = self.caches[0]
        restores = {method: statistics.fmean(x.restore_seconds for x in costs) for method, costs in self.costs.items()}
        fastest_prefill = min((time for method, time in restores.items() if method.startswith("prefill")), default=None)
        bytes_per_core = kv.nbytes / torch.get_num_threads()
        for method, costs in self.costs.items():
            size, peak = _mean(x.bytes for x in costs), _mean(x.peak_bytes for x in costs)
            encode, restore = _mean(x.encode_seconds for x in costs), restores[method]
            yield Row(
                self.text,
                len(kv),
                method,
                bits_per_value=None if size is None else 8 * size / kv.numel(),
                encode_tokens_per_second=_ratio(len(kv), encode),
                restore_tokens_per_second=len(kv) / restore,
                encode_speedup=_ratio(fastest_prefill, encode),
                restore_speedup=_ratio(fastest_prefill, restore),
                peak_bytes=None if peak is None else int(peak),
                bits_by_layer=[statistics.fmean(bits) for bits in zip(*(x.bits_by_layer for x in costs), strict=True)],
                encode_bytes_per_core_second=_ratio(bytes_per_core, encode),
                restore_bytes_per_core_second=_ratio(bytes_per_core, restore),
                reused_bytes_per_core_second=_ratio(bytes_per_core, _mean(x.reused_seconds for x in costs)),
            )


def _sibling_prompt(ids: Tensor) -> Tensor:
    """Return a reference prompt for the `sibling` rung: the text with its first 48 tokens replaced by 32 others."""
    return torch.cat([ids[-32:].flip(0), ids[48:]])[: len(ids)]


def _report(model: str, cases: Sequence[_Case], settings: Settings, track: Progress) -> Report:
    """Measure the other compressors too, unless the run is quick, and sum up."""
    if not settings.quick:
        for case in track(cases, "Measuring peers"):
            case.time_peers(settings.repeats)
    rows = [row for case in cases for row in case.rows()]
    dtype, missing = FORMAT_OF[cases[0].caches[0].array_dtype].name, [] if settings.quick else peers.missing()
    return Report(model, dtype, kernels.select().name, torch.get_num_threads(), rows, missing)


def run_saved(paths: Sequence[Path], settings: Settings, track: Progress) -> Report:
    """Measure the rungs on raw cache files. No model is run, so there is no prefill to compare with."""
    cases = [_Case(path.name, [], [KVCache.load(path).map(torch.clone)]) for path in paths]
    for case in track(cases, "Measuring"):
        if not len(kv := case.caches[0]):
            raise UsageError(f"{case.text} holds no tokens. Give a cache that `kvdelta prefill` wrote.")
        for rung in settings.rungs:
            codec = rungs.codec_for_saved(kv, rung, settings.model, settings.profile, settings.small_model)
            case.costs[rung].append(rungs.cost(codec, kv, settings.repeats, reuse=True))
    producer = cases[0].caches[0].producer
    return _report(settings.model or (producer and producer.name) or cases[0].text, cases, settings, track)


def run(settings: Settings, track: Progress) -> Report:
    """Prefill passages of the texts, and measure the rungs on their caches."""
    source = Model(settings.model)
    cases = [
        _Case(texts.name_of(path), texts.windows(source, path, length, settings.windows))
        for path in settings.texts
        for length in settings.lengths
    ]
    codecs = {
        rung: rungs.open_codec(settings.model, rung, settings.profile, settings.small_model) for rung in settings.rungs
    }
    model, fp8 = prefill.load_for(source, settings.dtype)
    fp32_model = load_model(source.name, torch.float32)
    prefill.prefill(fp32_model, cases[0].passages[0][:64])  # Weights are read on first use, which must not be timed.
    for case, ids in track([(each, passage) for each in cases for passage in each.passages], "Measuring"):
        kv = case.time_prefill(fp32_model, ids, settings.repeats)
        if model.dtype != torch.float32:
            if prefill.multiplies_natively(model.dtype):
                kv = case.time_prefill(model, ids, settings.repeats)
            elif settings.quick or case.caches:  # A slow prefill is timed once for each case, and never in a quick run.
                kv = prefill.prefill(model, ids)
            else:
                kv = case.time_prefill(model, ids, 1)
        case.caches.append(prefill.prefill(model, ids, fp8=fp8) if fp8 else kv)
        for rung, codec in codecs.items():
            takes_reference = codec.rung.method.takes_reference
            reference = prefill.prefill(model, _sibling_prompt(ids), fp8=fp8) if takes_reference else None
            case.costs[rung].append(rungs.cost(codec, case.caches[-1], settings.repeats, reference, reuse=True))
    return _report(source.name, cases, settings, track)
