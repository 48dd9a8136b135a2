"""`kvdelta eval`: what each lossy method does to the model's predictions, beside what it costs in bytes."""

import functools
import importlib.util
import math
import random
import statistics
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from kvdelta.cache import KVCache
from kvdelta.codec import Codec
from kvdelta.engines.transformers.compressed import plain_layers
from kvdelta.errors import UsageError
from kvdelta.fitting.calibration import calibrate
from kvdelta.fitting.lossy import choose_weighting
from kvdelta.io.progress import Progress
from kvdelta.models import prefill
from kvdelta.models.model import Model
from kvdelta.predictors.registry import QUANTISERS
from kvdelta.predictors.rung import Rung
from kvdelta.profiles import profile as profiles
from kvdelta.tools import rungs, texts

Method = Callable[[KVCache], tuple[KVCache, int]]  # The cache as restored, and the bytes that held it.

RUNGS = ("linear@0.25", "linear@0.5", "linear@0.75", "linear@1", "linear@1.4", "linear@2", "linear@4")
TURBOQUANT = ("static@2", "static@3", "static@4")
SCORED_TOKENS = 64
_QUESTION = "\nThe secret number for {} is"
_NAMES = ("the garden", "the harbour", "the library", "the mill", "the orchard", "the tower")


@dataclass(frozen=True)
class Row:
    text: str
    context: int
    method: str
    bits_per_value: float
    kl: float  # In nats per token, from the exact cache's predictions.
    perplexity_change: float  # As a share.
    top1_agreement: float
    retrieval: float | None  # The share of planted numbers that the model repeats.


@dataclass(frozen=True)
class Quality:
    model: str
    rows: list[Row]
    not_installed: list[str]


def label(rung: str) -> str:
    return f"TurboQuant {rung.removeprefix('static@')}" if rung.startswith("static@") else rung


def _is_weighted(rung: str) -> bool:
    quantiser = Rung.parse(rung).quantiser
    return quantiser is not None and QUANTISERS[quantiser].fitted


def _weighted_profile(source: Model, rung: str, weighting: str) -> str:
    """The name of a profile with this weighting, from the built-in text. It is calibrated once."""
    name, fit = f"weighting-{weighting}", Rung.parse(rung).fit or ""
    if not profiles.named(name, fit, source.info.identity):
        calibrate(source.name, fit, name=name, weighting=weighting)
    return name


def _codecs(source: Model, names: Sequence[str], named: Sequence[str], weightings: Sequence[str]) -> dict[str, Codec]:
    """By label: each rung with each named profile and each weighting, or else with the model's default profile."""
    for weighting in weightings:
        choose_weighting(weighting, has_model=True)
    if weightings and not any(map(_is_weighted, names)):
        raise UsageError("None of these rungs weighs its errors. Add one such as linear@1, or leave out --weighting.")
    codecs = {}
    for rung in names:
        choices: dict[str, str | None] = {name: name for name in named if Rung.parse(rung).fit}
        if _is_weighted(rung):
            choices |= {weighting: _weighted_profile(source, rung, weighting) for weighting in weightings}
        for choice, profile in (choices or {"": None}).items():
            suffix = f" ({choice})" if choice and (weightings or len(named) > 1) else ""
            codecs[label(rung) + suffix] = rungs.open_codec(source.name, rung, profile)
    return codecs


def _other_bytes(kv: KVCache) -> int:
    return kv.nbytes - sum(part.nbytes for part in (*kv.keys, *kv.values))


def _through(codec: Codec, kv: KVCache) -> tuple[KVCache, int]:
    blob = codec.compress(kv)
    return codec.decompress(blob), len(blob)


def _fp8(kv: KVCache) -> tuple[KVCache, int]:
    def cast(part: Tensor) -> Tensor:
        scale = part.abs().amax().float().clamp(min=1e-6) / 448
        return (part / scale).to(torch.float8_e4m3fn).float() * scale

    keys, values = ([cast(part.float()) for part in parts] for parts in (kv.keys, kv.values))
    return kv.with_rows(keys, values), sum(part.numel() + 4 for part in (*keys, *values)) + _other_bytes(kv)


def _quantized(bits: int, kv: KVCache) -> tuple[KVCache, int]:
    from transformers.cache_utils import HQQQuantizedLayer

    keys, values, size = [], [], 0
    for k, v in zip(kv.keys, kv.values, strict=True):
        layer = HQQQuantizedLayer(nbits=bits)
        layer.update(k[None].contiguous(), v[None].contiguous())
        size += plain_layers.nbytes(vars(layer))
        k, v = layer.update(k[None, :, :1], v[None, :, :1])
        keys.append(k[0, :, :-1])
        values.append(v[0, :, :-1])
    return kv.with_rows(keys, values), size + _other_bytes(kv)


def planted(tokenizer: Any, context: Tensor, index: int, count: int) -> tuple[Tensor, Tensor, int]:
    """A context of the same length with a fact in it, the question with its answer, and the answer's length."""

    def encode(text: str) -> Tensor:
        return torch.tensor(tokenizer(text, add_special_tokens=False)["input_ids"])

    question = _QUESTION.format(_NAMES[index % len(_NAMES)])
    asked = encode(f"{question} {random.Random(index).randrange(10_000, 100_000)}")
    fact, at = torch.cat([asked, encode(".\n")]), len(context) * (2 * index + 1) // (2 * count + 1)
    return torch.cat([context[:at], fact, context[at:]])[: len(context)], asked, len(asked) - len(encode(question))


def run(
    name: str,
    paths: Sequence[Path | None],
    names: Sequence[str],
    contexts: Sequence[int],
    windows: int,
    facts: int,
    profile: str | Sequence[str] | None,
    device: str,
    track: Progress,
    weightings: Sequence[str] = (),
) -> Quality:
    source = Model(name)
    cases = [
        (path.name if path else "built-in", length, texts.windows(source, path, length + SCORED_TOKENS + 1, windows))
        for path in paths
        for length in contexts
    ]
    methods: dict[str, Method] = {"exact": lambda kv: (kv, kv.nbytes), "FP8": _fp8}
    codecs = _codecs(source, names, [profile] if isinstance(profile, str) else profile or (), weightings)
    methods |= {method: functools.partial(_through, codec) for method, codec in codecs.items()}
    missing = [] if importlib.util.find_spec("hqq") else ["hqq"]
    methods |= {f"QuantizedCache {bits}": functools.partial(_quantized, bits) for bits in (2, 4) if not missing}
    model = source.on(device)
    judge = (
        source.in_dtype(torch.float32) if model.device.type == "cpu" else model
    )  # Its own rounding would add to the KL.

    def predict(kv: KVCache, ids: Tensor) -> Tensor:
        return prefill.log_probabilities(judge, ids[:-1], kv.to_transformers(dtype=judge.dtype, device=judge.device))

    rows = []
    for text, length, pieces in cases:
        scores, recalled = defaultdict[str, list[Sequence[float]]](list), defaultdict[str, list[bool]](list)
        for ids in track(pieces, f"Scoring {length:,} tokens"):
            kv, rest = prefill.prefill(model, ids[:length]).to("cpu"), ids[length:]
            exact = predict(kv, rest)
            for method, apply in methods.items():
                restored, size = apply(kv)
                ours = predict(restored, rest)
                kl, loss = (exact.exp() * (exact - ours).nan_to_num()).sum(1), (exact - ours).gather(1, rest[1:, None])
                means = (float(x.float().mean()) for x in (kl, loss, ours.argmax(1) == exact.argmax(1)))
                scores[method].append((8 * size / kv.numel(), *means))
        for index in track(range(facts), "Asking for planted facts") if facts else ():
            ids, asked, answer = planted(source.tokenizer, pieces[index % len(pieces)][:length], index, facts)
            kv = prefill.prefill(model, ids).to("cpu")
            for method, apply in methods.items():
                recalled[method].append(torch.equal(predict(apply(kv)[0], asked).argmax(1)[-answer:], asked[-answer:]))
        for method in methods:
            bits, kl_mean, loss_mean, agreement = map(statistics.fmean, zip(*scores[method], strict=True))
            retrieval = statistics.fmean(recalled[method]) if facts else None
            rows.append(Row(text, length, method, bits, kl_mean, math.expm1(loss_mean), agreement, retrieval))
    return Quality(source.name, rows, missing)
