"""Opening a codec from a rung's name, and measuring its size and speed on a cache."""

import functools
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from kvdelta.cache import KVCache
from kvdelta.codec import Codec, codec_for
from kvdelta.errors import KVDeltaError, UsageError
from kvdelta.format.frame import Frame
from kvdelta.predictors.rung import Rung
from kvdelta.profiles.architectures import ARCHITECTURES
from kvdelta.profiles.choosing import learned_profile
from kvdelta.tools.meters import measure

if TYPE_CHECKING:
    from kvdelta.models.model import Model

WITHOUT_WEIGHTS = ("fast", "static", "layerwise", "linear")  # These rungs need only caches, not the model.
REPORTED = ("sibling", "linear@2", "linear@1", "linear@0.5", "static@4", "static@3")  # `--report` adds these.


@dataclass(frozen=True)
class Cost:
    """What one method costs on one cache. A prefill has no size and no time to encode."""

    bytes: int | None
    encode_seconds: float | None
    restore_seconds: float
    peak_bytes: int | None = None  # The restore's peak memory, with its output.
    bits_by_layer: tuple[float, ...] = ()
    reused_seconds: float | None = None  # The time to restore into memory that is already allocated.


def label(rung: str) -> str:
    """Return the name that tables and charts show for a rung. `static` with bits is TurboQuant."""
    return f"TurboQuant {rung.removeprefix('static@')}" if rung.startswith("static@") else rung


def suitable(model: str) -> list[str]:
    """Return the rungs to measure on a model when the user names none."""
    from kvdelta.models.model import Model

    drafts = ["draft:128", "draft"] if Model(model).info.architecture in ARCHITECTURES else []
    return [*WITHOUT_WEIGHTS, *drafts]


def open_codec(model: "str | Model", text: str, profile: str | None = None, small_model: str | None = None) -> Codec:
    """Open the rung that `text` names. The profile and the small model are ignored if the rung does not take them."""
    rung = Rung.parse(text)
    return Codec.on_rung(model, rung, profile if rung.fit else None, small_model if rung.method.takes_helper else None)


def codec_for_saved(kv: KVCache, text: str, model: str | None, profile: str | None, small_model: str | None) -> Codec:
    """Open a rung for a cache that was read from a file. A profile that was fitted on caches needs no model."""
    rung, producer = Rung.parse(text), kv.producer
    if not rung.fit:
        return Codec(rung.predictor, bits=rung.bits, quantiser=rung.quantiser)
    if profile and (learned := learned_profile(profile, [rung.fit], producer.identity if producer else "")):
        return codec_for(learned, rung)
    if not (name := model or (producer and producer.name)):
        raise UsageError(f"{text} needs a profile. Give a --profile that was fitted on caches, or a --model.")
    return open_codec(name, text, profile, small_model)


def cost(codec: Codec, kv: KVCache, repeats: int, reference: KVCache | None = None, *, reuse: bool = False) -> Cost:
    """Compress and restore a cache. With `reuse`, also time a restore into memory that is already allocated."""
    encoded = measure(lambda: codec.compress(kv, reference=reference), repeats)
    restore = functools.partial(codec.decompress, encoded.result, reference=reference)
    restored = measure(restore, repeats)
    if codec.rung.provenance == "exact" and not restored.result.same_bits(kv):
        raise KVDeltaError(
            f"{codec.predictor} did not restore the cache. This is a fault in kvdelta: please report it."
        )
    reused_seconds = measure(lambda: restore(into=restored.result), repeats).seconds if reuse else None
    by_layer = () if codec.prediction.replays else _bits_by_layer(Frame(encoded.result), kv)
    return Cost(len(encoded.result), encoded.seconds, restored.seconds, restored.peak_bytes, by_layer, reused_seconds)


def _bits_by_layer(frame: Frame, kv: KVCache) -> tuple[float, ...]:
    """Return the bits per value that a frame spends on each layer of keys and values."""
    streams_by_layer = zip(*(chunk.streams for chunk in frame.chunks()), strict=True)
    return tuple(
        8 * sum(map(len, streams)) / max(sum(part.size for part in layer.pair), 1)
        for streams, layer in zip(streams_by_layer, kv.attention, strict=False)
    )


def plain_copy(kv: KVCache, repeats: int) -> Cost:
    """Measure a copy of the raw bytes into memory that is allocated as for a restore. No rung can be faster."""
    import torch  # Its copy uses every thread, and NumPy's only one.

    raw = torch.from_numpy(np.concatenate([part.ravel().view(np.uint8) for part in kv.arrays()]))
    fresh = measure(lambda: torch.from_numpy(np.empty(len(raw), np.uint8)).copy_(raw), repeats)
    reused = measure(lambda: fresh.result.copy_(raw), repeats)
    return Cost(len(raw), fresh.seconds, fresh.seconds, fresh.peak_bytes, (), reused.seconds)
