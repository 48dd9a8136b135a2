"""`kvdelta demo`: prefill a text, compress its cache, restore it, and continue from both copies."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from kvdelta.cache import KVCache
from kvdelta.codec import Codec
from kvdelta.fitting.calibration import calibrate
from kvdelta.models import prefill
from kvdelta.models.model import Model, load_model
from kvdelta.predictors.rung import Rung
from kvdelta.profiles import profile
from kvdelta.tools import rungs, texts
from kvdelta.tools.meters import measure

QUICK_PROFILE = "demo"  # A profile from so few tokens codes larger, so it must not become the model's default.
_QUICK_TOKENS = 4096
_NEW_TOKENS = 24


@dataclass(frozen=True)
class Outcome:
    predictor: str
    bytes: int
    times_smaller: float
    bits_per_value: float
    encode_seconds: float
    restore_seconds: float
    restore_speedup: float
    same_bits: bool
    same_continuation: bool
    profile: str | None  # The profile's name.
    calibration_tokens: int | None


@dataclass(frozen=True)
class Demo:
    model: str
    tokens: int
    raw_bytes: int
    prefill_seconds: float  # In the faster of fp32 and the model's own dtype.
    continuation: str
    outcomes: list[Outcome]


def _greedy_tokens(model: Any, kv: KVCache, token: torch.Tensor) -> list[int]:
    cache, generated = kv.to_transformers(), []
    with torch.no_grad():
        for _ in range(_NEW_TOKENS):
            token = model(token.view(1, 1), **{prefill.cache_argument(): cache}).logits[0, -1].argmax()
            generated.append(int(token))
    return generated


def _open(source: Model, rung: str) -> Codec:
    """Open a rung with the model's default profile, or with a quick calibration if the model has none."""
    fit = Rung.parse(rung).fit
    if fit is None or profile.named(profile.DEFAULT_NAME, fit, source.info.identity):
        return rungs.open_codec(source.name, rung)
    if not profile.named(QUICK_PROFILE, fit, source.info.identity):
        calibrate(source.name, fit, tokens=_QUICK_TOKENS, name=QUICK_PROFILE)
    return rungs.open_codec(source.name, rung, QUICK_PROFILE)


def run(model: str, text: Path | None, tokens: int, predictors: Sequence[str]) -> Demo:
    source = Model(model)
    ids = texts.read_tokens(source, text, tokens + 1)
    texts.check_context(source, len(ids) + _NEW_TOKENS)
    kv = prefill.prefill(source.loaded, ids[:-1])
    codecs = [_open(source, predictor) for predictor in predictors]
    prefill_seconds = min(
        measure(functools.partial(prefill.compute, each, kv.tokens), 2).seconds
        for each in (load_model(source.name, torch.float32), source.loaded)
    )
    expected = _greedy_tokens(source.loaded, kv, ids[-1])
    outcomes = []
    for predictor, codec in zip(predictors, codecs, strict=True):
        encoded = measure(functools.partial(codec.compress, kv), 2)
        restored = measure(functools.partial(codec.decompress, encoded.result), 2)
        size = len(encoded.result)
        info = profile.by_digest(codec.profile).info if codec.profile else None
        outcome = Outcome(
            predictor,
            bytes=size,
            times_smaller=kv.nbytes / size,
            bits_per_value=8 * size / kv.numel(),
            encode_seconds=encoded.seconds,
            restore_seconds=restored.seconds,
            restore_speedup=prefill_seconds / restored.seconds,
            same_bits=restored.result.same_bits(kv),
            same_continuation=_greedy_tokens(source.loaded, restored.result, ids[-1]) == expected,
            profile=info.name if info else None,
            calibration_tokens=info.tokens if info else None,
        )
        outcomes.append(outcome)
    return Demo(source.name, len(kv), kv.nbytes, prefill_seconds, source.tokenizer.decode(expected), outcomes)
