"""`kvdelta demo`: prefill a text, store its cache, restore it, and continue from both copies."""

import functools
import tempfile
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
    profile: str | None = None  # Its name.
    calibration_tokens: int | None = None


@dataclass(frozen=True)
class Demo:
    model: str
    tokens: int
    raw_bytes: int
    prefill_seconds: float  # The faster of fp32 and the model's own dtype.
    continuation: str
    outcomes: list[Outcome]


def _continue(model: Any, kv: KVCache, token: torch.Tensor) -> list[int]:
    cache, generated = kv.to_transformers(), []
    with torch.no_grad():
        for _ in range(_NEW_TOKENS):
            token = model(token.view(1, 1), **{prefill.cache_argument(): cache}).logits[0, -1].argmax()
            generated.append(int(token))
    return generated


def _open(source: Model, rung: str) -> Codec:
    """With the model's default profile if it has one, and otherwise with a quick one."""
    fit = Rung.parse(rung).fit
    if fit is None or profile.named(profile.DEFAULT_NAME, fit, source.info.identity):
        return rungs.open_codec(source.name, rung)
    if not profile.named(QUICK_PROFILE, fit, source.info.identity):
        calibrate(source.name, fit, tokens=_QUICK_TOKENS, name=QUICK_PROFILE)
    return rungs.open_codec(source.name, rung, QUICK_PROFILE)


def run(name: str, text: Path | None, tokens: int, predictors: Sequence[str]) -> Demo:
    source = Model(name)
    ids = texts.read_tokens(source, text, tokens + 1)
    texts.check_context(source, len(ids) + _NEW_TOKENS)
    kv = prefill.prefill(source.loaded, ids[:-1])
    codecs = [_open(source, predictor) for predictor in predictors]
    baseline = measure(functools.partial(prefill.compute, load_model(source.name, torch.float32), kv.tokens), 2).seconds
    baseline = min(baseline, measure(functools.partial(prefill.compute, source.loaded, kv.tokens), 2).seconds)
    expected = _continue(source.loaded, kv, ids[-1])
    outcomes = []
    for predictor, codec in zip(predictors, codecs, strict=True):
        encoded = measure(functools.partial(codec.compress, kv), 2)
        with tempfile.TemporaryFile() as file:
            size = file.write(encoded.result)
            file.seek(0)
            restored = measure(functools.partial(codec.decompress, file.read()), 2)
        same = restored.result.same_bits(kv), _continue(source.loaded, restored.result, ids[-1]) == expected
        sizes = size, kv.nbytes / size, 8 * size / kv.numel()
        times = encoded.seconds, restored.seconds, baseline / restored.seconds
        info = profile.by_digest(codec.profile).info if codec.profile else None
        fitted = (info.name, info.tokens) if info else (None, None)
        outcomes.append(Outcome(predictor, *sizes, *times, *same, *fitted))
    return Demo(source.name, len(kv), kv.nbytes, baseline, source.tokenizer.decode(expected), outcomes)
