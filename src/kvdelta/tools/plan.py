"""`kvdelta plan`: which rung restores a context soonest, over a given link and within a given budget."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from kvdelta import arrays
from kvdelta.arrays import CPU, Device
from kvdelta.cache import KVCache
from kvdelta.errors import UsageError
from kvdelta.io.progress import Progress
from kvdelta.kernels import threads
from kvdelta.kernels.elements import FORMAT_OF
from kvdelta.models.geometry import read_geometry
from kvdelta.predictors.auto import Auto
from kvdelta.predictors.rung import Rung
from kvdelta.store.auto import choice
from kvdelta.tools import rungs, stand_in
from kvdelta.tools.floors import typical_bits
from kvdelta.tools.meters import measure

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
    # The break-even bandwidths, in bytes per second.
    beats_raw_below: float | None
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
    prefill: str  # Where the prefill's time comes from.
    threads: int
    auto: str | None  # What a store with the rung `auto` would choose among the measured rungs, and why.
    typical_sizes: bool  # Whether the lossless sizes are other models', because no weights were read.


@dataclass(frozen=True)
class Question:
    model: str
    rungs: Sequence[str]
    context: int
    bandwidth: float
    budget: float | None
    prefill_rate: float | None  # In tokens per second.
    device: Device  # Where the prefill runs, if its rate is not given.
    text: Path | None
    config_only: bool


def compare(measured: Sequence[Measured], bandwidth: float, budget: float | None) -> tuple[list[Option], str]:
    """Return an option for each measurement, and the name of the quickest option that fits the budget.

    `measured` must include "raw" and "prefill". A prefill needs only the text, so it always fits.
    """
    by_name = {rung.name: rung for rung in measured}

    def option(rung: Measured) -> Option:
        saved_bytes = by_name["raw"].bytes - rung.bytes
        saved_seconds = by_name["prefill"].compute_seconds - rung.compute_seconds
        return Option(
            rung.name,
            round(rung.bytes),
            rung.compute_seconds,
            total_seconds=rung.bytes / bandwidth + rung.compute_seconds,
            fits=budget is None or rung.bytes <= budget,
            beats_raw_below=saved_bytes / rung.compute_seconds if saved_bytes > 0 else None,
            beats_prefill_above=rung.bytes / saved_seconds if saved_seconds > 0 else None,
        )

    options = [option(rung) for rung in measured]
    return options, min((each for each in options if each.fits), key=lambda each: each.total_seconds).rung


def extrapolate(lengths: Sequence[int], seconds: Sequence[float], context: int, quadratic: bool) -> float:
    """Estimate the time for `context` tokens from the times at two lengths.

    With `quadratic`, as for work that includes attention, the time per token rises in a straight line.
    """
    short, long = (time / length for time, length in zip(seconds, lengths, strict=True))
    slope = max(long - short, 0) / max(lengths[1] - lengths[0], 1) if quadratic else 0
    return (long + slope * (context - lengths[1])) * context


def run(question: Question, track: Progress) -> Plan:
    context, bandwidth, rate = question.context, question.bandwidth, question.prefill_rate
    source = _ConfigOnly(question) if question.config_only else _WithWeights(question)
    measured = [source.measure(rung) for rung in track(question.rungs, "Measuring")]
    seconds, basis = (context / rate, "as given") if rate else source.prefill()
    rows = [Measured("raw", source.raw_bytes, 0.0), *measured, Measured("prefill", 0, seconds)]
    return Plan(
        question.model,
        context,
        source.tokens,
        bandwidth,
        question.budget,
        *compare(rows, bandwidth, question.budget),
        f"{context / seconds:,.0f} tokens/s, {basis}",
        threads.count(),
        _choice_of_auto(measured, context, bandwidth, context / seconds),
        question.config_only,
    )


def _choice_of_auto(measured: Sequence[Measured], context: int, bandwidth: float, prefill_rate: float) -> str | None:
    """Describe the rung that a store on `auto` would choose. Return None unless all its candidates were measured."""
    names = {Auto.written_as, *(method.name for method in Auto.learns)}
    options = [
        choice.Option(x.name, None, x.bytes / context, x.compute_seconds / context, x.bytes / context / bandwidth)
        for x in measured
        if x.name in names
    ]
    return str(choice.Choice(prefill_rate, options)) if len(options) == len(names) else None


def _device_name(device: Device) -> str:
    if not device.startswith("cuda"):
        return f"this machine's {device.partition(':')[0].upper()}"
    from torch import cuda

    return cuda.get_device_name(device)


class _WithWeights:
    """Measures the rungs and the prefill on the model itself, at two lengths."""

    def __init__(self, question: Question) -> None:
        from kvdelta.models import prefill
        from kvdelta.models.model import Model
        from kvdelta.tools import texts

        self._question, self._source = question, Model(question.model)
        model = self._source.loaded.to(question.device)
        longest = min(question.context, _LONGEST_MEASURED, prefill.context_limit(model) or question.context)
        ids = texts.read_tokens(self._source, question.text, longest)
        self._caches = [prefill.prefill(model, each).to("cpu") for each in (ids[: max(len(ids) // 2, 1)], ids)]
        self._lengths, self.tokens = [len(kv) for kv in self._caches], len(ids)
        self.raw_bytes = _raw_bytes(self._caches[1], question.context)

    def measure(self, name: str) -> Measured:
        codec = rungs.open_codec(self._question.model, name)
        costs = [rungs.cost(codec, kv, _REPEATS) for kv in self._caches]
        times, quadratic = [x.restore_seconds for x in costs], codec.rung.method.needs_tokens
        seconds = extrapolate(self._lengths, times, self._question.context, quadratic and not codec.rung.window)
        return Measured(name, self.raw_bytes * (costs[1].bytes or 0) / self._caches[1].nbytes, seconds)

    def prefill(self) -> tuple[float, str]:
        """Return a prefill's time and how it was obtained. A CPU runs the quicker of fp32 and the model's dtype."""
        from torch import float32

        from kvdelta.models.model import load_model

        device, model, probe = self._question.device, self._source.loaded, self._caches[1].tokens[:128]
        if device == CPU:
            model = min(load_model(self._source.name, float32), model, key=lambda each: _prefill_seconds(each, probe))
        times = [_prefill_seconds(model, kv.tokens) for kv in self._caches]
        seconds = extrapolate(self._lengths, times, self._question.context, quadratic=True)
        dtype = FORMAT_OF[arrays.dtype_of(model.dtype)].name
        return seconds, f"measured with transformers in {dtype} on {_device_name(device)}"


def _prefill_seconds(model: Any, ids: Any) -> float:
    from kvdelta.models import prefill

    def run_and_wait() -> None:
        for keys in prefill.run_fresh(model, ids).keys[-1:]:
            keys[:, -1:].cpu()  # Copying a row to the CPU waits for a GPU to finish.

    return measure(run_and_wait, _REPEATS).seconds


def _raw_bytes(kv: KVCache, context: int) -> int:
    """Return the size that the cache `kv` would have at `context` tokens. Recurrent state does not grow."""
    size = kv.nbytes
    for layer in kv.attention:
        rows = min(context, layer.window - 1) if layer.window else context
        size += sum((rows - x.shape[1]) * len(x) * x.shape[2] * x.dtype.itemsize for x in layer.parts.values())
    return size


class _ConfigOnly:
    """Times the rungs on random rows of the model's width, and takes their sizes from other models."""

    def __init__(self, question: Question) -> None:
        self._question, self._geometry = question, read_geometry(question.model)
        self._cache = stand_in.cache(self._geometry.widest, self._geometry.dtype)
        self.tokens, self.raw_bytes = len(self._cache), self._geometry.raw_bytes(question.context)

    def measure(self, name: str) -> Measured:
        rung, geometry = Rung.parse(name), self._geometry
        if rung.predictor not in rungs.WITHOUT_WEIGHTS:
            raise UsageError(
                f"{name} cannot be planned without the model's weights. Give the model folder, or choose from "
                f"{', '.join(rungs.WITHOUT_WEIGHTS)}."
            )
        with stand_in.codec(rung, geometry.widest, geometry.dtype, geometry.hidden) as codec:
            seconds = rungs.cost(codec, self._cache, _REPEATS).restore_seconds
        share = (rung.bits or typical_bits(rung.predictor, geometry)) / (8 * geometry.dtype.itemsize)
        return Measured(name, share * self.raw_bytes, seconds * self.raw_bytes / self._cache.nbytes)

    def prefill(self) -> tuple[float, str]:
        rate = stand_in.products_per_second(self._geometry.hidden, self._question.device) / self._geometry.products
        basis = f"estimated from the speed of a matrix product on {_device_name(self._question.device)}"
        return self._question.context / rate, basis
