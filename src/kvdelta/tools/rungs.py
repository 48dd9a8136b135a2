"""Rungs by name, and what one costs on a cache."""

from dataclasses import dataclass

import numpy as np
import torch

from kvdelta.cache import KVCache
from kvdelta.codec import Codec, codec_for
from kvdelta.errors import KVDeltaError, UsageError
from kvdelta.format.frame import Frame
from kvdelta.models.model import Model
from kvdelta.predictors.rung import Rung
from kvdelta.profiles.architectures import ARCHITECTURES
from kvdelta.profiles.choosing import learned_profile
from kvdelta.tools.meters import measure

WITHOUT_WEIGHTS = ("fast", "static", "layerwise", "linear")  # Caches alone are enough to code with these.
REPORTED = ("sibling", "linear@2", "linear@1", "linear@0.5", "static@4", "static@3")  # Besides the usual ones.


@dataclass(frozen=True)
class Cost:
    bytes: float | None = None
    encode_seconds: float | None = None
    restore_seconds: float | None = None
    peak_bytes: int | None = None  # Of the restore, its output included.
    bits_by_layer: tuple[float, ...] = ()
    reused_seconds: float | None = None  # Of a restore into memory that is there already.


def suitable(model: str) -> list[str]:
    """The rungs that are measured unless others are named."""
    drafts = ["draft:128", "draft"] if Model(model).info.architecture in ARCHITECTURES else []
    return [*WITHOUT_WEIGHTS, *drafts]


def open_codec(model: str | Model, text: str, profile: str | None = None, small_model: str | None = None) -> Codec:
    """The profile and the small model go only to the rungs that take them."""
    rung = Rung.parse(text)
    return Codec.on_rung(model, rung, profile if rung.fit else None, small_model if rung.method.takes_helper else None)


def codec_for_saved(kv: KVCache, text: str, model: str | None, profile: str | None, small_model: str | None) -> Codec:
    """For a cache from a file. The model is needed only if the profile was not fitted on caches."""
    rung, producer = Rung.parse(text), kv.producer
    if not rung.fit:
        return Codec(rung.predictor, bits=rung.bits, quantiser=rung.quantiser)
    if profile and (learned := learned_profile(profile, [rung.fit], producer.identity if producer else "")):
        return codec_for(learned, rung)
    if not (name := model or (producer and producer.name)):
        raise UsageError(f"{text} needs a profile. Give a --profile that was fitted on caches, or a --model.")
    return open_codec(name, text, profile, small_model)


def cost(codec: Codec, kv: KVCache, repeats: int, reference: KVCache | None = None, *, reuse: bool = False) -> Cost:
    encoded = measure(lambda: codec.compress(kv, reference=reference), repeats)
    restored = measure(lambda: codec.decompress(encoded.result, reference=reference), repeats)
    if codec.rung.provenance == "exact" and not restored.result.same_bits(kv):
        raise KVDeltaError(
            f"{codec.predictor} did not restore the cache. This is a fault in kvdelta: please report it."
        )
    layers = (
        []
        if codec.prediction.replays
        else zip(*(chunk.streams for chunk in Frame(encoded.result).chunks()), strict=True)
    )
    bits = [
        8 * sum(map(len, streams)) / max(k.numel() + v.numel(), 1)
        for streams, k, v in zip(layers, kv.keys, kv.values, strict=False)
    ]
    reused = reuse and measure(
        lambda: codec.decompress(encoded.result, reference=reference, into=restored.result), repeats
    )
    times = encoded.seconds, restored.seconds
    return Cost(len(encoded.result), *times, restored.peak_bytes, tuple(bits), reused.seconds if reused else None)


def plain_copy(kv: KVCache, repeats: int) -> Cost:
    """The limit: the raw bytes, copied into memory that is allocated as a restore's is."""
    raw = torch.cat([part.contiguous().view(-1).view(torch.uint8) for part in kv.tensors()])
    fresh = measure(lambda: torch.from_numpy(np.empty(len(raw), np.uint8)).copy_(raw), repeats)
    reused = measure(lambda: fresh.result.copy_(raw), repeats)
    return Cost(len(raw), fresh.seconds, fresh.seconds, fresh.peak_bytes, (), reused.seconds)
