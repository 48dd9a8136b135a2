"""`kvdelta floors`: bits per token, from the raw cache down to the text's own entropy, each with its time."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from kvdelta.arrays import FP16
from kvdelta.format.frame import Frame
from kvdelta.io.progress import Progress
from kvdelta.models.geometry import Geometry
from kvdelta.tools import rungs
from kvdelta.tools.meters import measure

# Bits that a rung saves on a bf16 value of SmolLM2-135M-Instruct. For another model they are only a guide.
TYPICAL_SAVING = {"fast": 5.6, "static": 5.7, "layerwise": 6.9, "linear": 8.1, "draft": 12.4}
_TYPICAL_ENTROPY = 4.3  # Bits per token, as Magarshak (2026) takes it.


@dataclass(frozen=True)
class Floor:
    name: str
    bits_per_token: float
    times_smaller: float  # Compared with the raw cache.
    restore_seconds: float | None
    basis: str  # How the figure was obtained.


def typical_bits(rung: str, geometry: Geometry) -> float:
    """Estimate a lossless rung's bits per value. fp16 has three more mantissa bits than bf16, which are noise."""
    return 8 * geometry.dtype.itemsize - TYPICAL_SAVING[rung] + 3 * (geometry.dtype == FP16)


def from_config(geometry: Geometry) -> list[Floor]:
    """Estimate the rows of the table from a model's shape alone."""
    values, raw = geometry.values_per_token, 8 * geometry.dtype.itemsize
    rates = [
        ("raw", raw, "arithmetic"),
        *((name, typical_bits(name, geometry), "extrapolated") for name in TYPICAL_SAVING),
        ("TurboQuant 3, norms aside", 3, "arithmetic"),
        ("linear@1", 1, "arithmetic"),
        ("linear@0.25", 0.25, "arithmetic"),
        ("the text's entropy", _TYPICAL_ENTROPY / values, "assumed"),
    ]
    return [Floor(name, bits * values, raw / bits, None, basis) for name, bits, basis in rates]


def measured(model: str, text: Path | None, tokens: int, rung_names: Sequence[str], track: Progress) -> list[Floor]:
    """Measure the rows of the table on a passage of the text."""
    from kvdelta.models import prefill
    from kvdelta.models.model import Model
    from kvdelta.tools import texts

    source = Model(model)
    (ids,) = texts.windows(source, text, tokens, 1)
    kv = prefill.prefill(source.loaded, ids)

    def floor(name: str, bits: float, seconds: float, basis: str) -> Floor:
        return Floor(name, bits / tokens, 8 * kv.nbytes / bits, seconds, basis)

    floors = [floor("raw", 8 * kv.nbytes, 0.0, "measured")]
    for rung, codec in track([(rung, rungs.open_codec(model, rung)) for rung in rung_names], "Measuring"):
        blob = codec.compress(kv)
        restored = measure(functools.partial(codec.decompress, blob), 1 if codec.prediction.replays else 3)
        basis = f"measured, {restored.result.provenance}"
        floors.append(floor(rungs.label(rung), 8 * len(blob), restored.seconds, basis))
        if codec.prediction.replays:
            coded_tokens = Frame(blob).chunk(0).streams[0]
            floors.append(floor("replay, header aside", 8 * len(coded_tokens), restored.seconds, "measured"))
    seconds = measure(functools.partial(prefill.compute, source.loaded, ids), 2).seconds
    entropy = prefill.surprisal(source.loaded, ids)
    return [*floors, floor("the text's entropy", entropy, seconds, "ideal length; a prefill's time")]
