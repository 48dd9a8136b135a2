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
from typing import Any, NamedTuple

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

Method = Callable[[KVCache], tuple[KVCache, int]]  # Returns the restored cache and its stored size.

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
    perplexity_change: float  # Relative: 0.01 is a rise of 1%.
    top1_agreement: float
    retrieval: float | None  # The share of planted numbers that the model repeats.


@dataclass(frozen=True)
class Quality:
    model: str
    rows: list[Row]
    not_installed: list[str]


def _is_weighted(rung: str) -> bool:
    """Whether a rung's quantiser weights its errors, so that `--weighting` applies to it."""
    quantiser = Rung.parse(rung).quantiser
    return quantiser is not None and QUANTISERS[quantiser].fitted


def _weighted_profile(source: Model, rung: str, weighting: str) -> str:
    """Return the name of a profile with this weighting. Calibrate it on the built-in text if it is missing."""
    name, fit = f"weighting-{weighting}", Rung.parse(rung).fit or ""
    if not profiles.named(name, fit, source.info.identity):
        calibrate(source.name, fit, name=name, weighting=weighting)
    return name


def _codecs(source: Model, names: Sequence[str], named: Sequence[str], weightings: Sequence[str]) -> dict[str, Codec]:
    """Return a codec by label for each rung with each named profile and weighting, or with the default profile."""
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
            codecs[rungs.label(rung) + suffix] = rungs.open_codec(source.name, rung, profile)
    return codecs


def _other_bytes(kv: KVCache) -> int:
    """Return the size of everything in a cache but its keys and values."""
    return kv.nbytes - sum(part.nbytes for part in (*kv.keys, *kv.values))


def _through_codec(codec: Codec, kv: KVCache) -> tuple[KVCache, int]:
    blob = codec.compress(kv)
    return codec.decompress(blob), len(blob)


def _through_fp8(kv: KVCache) -> tuple[KVCache, int]:
    def cast(part: Tensor) -> Tensor:
        scale = part.abs().amax().float().clamp(min=1e-6) / 448
        return (part / scale).to(torch.float8_e4m3fn).float() * scale

    keys, values = ([cast(part.float()) for part in parts] for parts in (kv.keys, kv.values))
    return kv.with_rows(keys, values), sum(part.numel() + 4 for part in (*keys, *values)) + _other_bytes(kv)


def _through_quantized_cache(bits: int, kv: KVCache) -> tuple[KVCache, int]:
    """Pass a cache through the layers of transformers' `QuantizedCache`."""
    from transformers.cache_utils import HQQQuantizedLayer

    keys, values, size = [], [], 0
    for k, v in zip(kv.keys, kv.values, strict=True):
        layer = HQQQuantizedLayer(nbits=bits)
        layer.update(k[None].contiguous(), v[None].contiguous())
        size += plain_layers.nbytes(vars(layer))
        k, v = layer.update(k[None, :, :1], v[None, :, :1])  # A further token makes it return the dequantised rows.
        keys.append(k[0, :, :-1])
        values.append(v[0, :, :-1])
    return kv.with_rows(keys, values), size + _other_bytes(kv)


class Fact(NamedTuple):
    """A number that was planted in a context, to see whether the model can repeat it."""

    question: Tensor  # The tokens of the question, followed by those of the answer.
    answer_length: int

    def is_recalled(self, log_probabilities: Tensor) -> bool:
        """Whether the predictions for `question[:-1]` give the answer."""
        answer = slice(-self.answer_length, None)
        return torch.equal(log_probabilities.argmax(1)[answer], self.question[answer])


def plant_fact(tokenizer: Any, context: Tensor, index: int, count: int) -> tuple[Tensor, Fact]:
    """Plant fact number `index` of `count` evenly spaced ones. Return the context, cut to its length, and the fact."""

    def encode(text: str) -> Tensor:
        return torch.tensor(tokenizer(text, add_special_tokens=False)["input_ids"])

    question = _QUESTION.format(_NAMES[index % len(_NAMES)])
    answered = encode(f"{question} {random.Random(index).randrange(10_000, 100_000)}")
    position = len(context) * (2 * index + 1) // (2 * count + 1)
    longer = torch.cat([context[:position], answered, encode(".\n"), context[position:]])
    return longer[: len(context)], Fact(answered, len(answered) - len(encode(question)))


def _scores(exact: Tensor, ours: Tensor, true_tokens: Tensor) -> list[float]:
    """Return the mean KL, the mean rise in loss, and the top-1 agreement, from two sets of log-probabilities."""
    kl = (exact.exp() * (exact - ours).nan_to_num()).sum(1)
    extra_loss = (exact - ours).gather(1, true_tokens[:, None])
    return [float(each.float().mean()) for each in (kl, extra_loss, ours.argmax(1) == exact.argmax(1))]


def run(
    name: str,
    paths: Sequence[Path | None],
    rung_names: Sequence[str],
    contexts: Sequence[int],
    track: Progress,
    *,
    windows: int,
    facts: int = 0,
    profile_names: Sequence[str] = (),
    weightings: Sequence[str] = (),
    device: str = "cpu",
) -> Quality:
    """Score each rung and each other quantiser on `windows` passages of each text, at each length of context."""
    source = Model(name)
    cases = [
        (texts.name_of(path), length, texts.windows(source, path, length + SCORED_TOKENS + 1, windows))
        for path in paths
        for length in contexts
    ]
    methods: dict[str, Method] = {"exact": lambda kv: (kv, kv.nbytes), "FP8": _through_fp8}
    for method, codec in _codecs(source, rung_names, profile_names, weightings).items():
        methods[method] = functools.partial(_through_codec, codec)
    missing = [] if importlib.util.find_spec("hqq") else ["hqq"]
    if not missing:
        methods |= {f"QuantizedCache {bits}": functools.partial(_through_quantized_cache, bits) for bits in (2, 4)}
    model = source.on(device)
    # On a CPU the predictions are made in fp32, because a 16-bit model's own rounding would add to the KL.
    judge = source.in_dtype(torch.float32) if model.device.type == "cpu" else model

    def predict(kv: KVCache, ids: Tensor) -> Tensor:
        return prefill.log_probabilities(judge, ids[:-1], kv.to_transformers(dtype=judge.dtype, device=judge.device))

    rows = []
    for text, length, passages in cases:
        scores, recalled = defaultdict[str, list[list[float]]](list), defaultdict[str, list[bool]](list)
        for ids in track(passages, f"Scoring {length:,} tokens"):
            kv, rest = prefill.prefill(model, ids[:length]).to("cpu"), ids[length:]
            exact = predict(kv, rest)
            for method, apply in methods.items():
                restored, size = apply(kv)
                scores[method].append([8 * size / kv.numel(), *_scores(exact, predict(restored, rest), rest[1:])])
        for index in track(range(facts), "Asking for planted facts") if facts else ():
            context, fact = plant_fact(source.tokenizer, passages[index % len(passages)][:length], index, facts)
            kv = prefill.prefill(model, context).to("cpu")
            for method, apply in methods.items():
                restored, _ = apply(kv)
                recalled[method].append(fact.is_recalled(predict(restored, fact.question)))
        for method in methods:
            bits, kl, extra_loss, agreement = map(statistics.fmean, zip(*scores[method], strict=True))
            retrieval = statistics.fmean(recalled[method]) if facts else None
            rows.append(Row(text, length, method, bits, kl, math.expm1(extra_loss), agreement, retrieval))
    return Quality(source.name, rows, missing)
