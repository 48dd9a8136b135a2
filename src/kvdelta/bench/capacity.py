"""`kvdelta plan --memory`: how long a context fits beside a model's weights, from its config."""

from dataclasses import dataclass

from kvdelta.bench.floors import typical_bits
from kvdelta.engines.transformers.compressed.rows import RECENT, SEALED_AT_ONCE
from kvdelta.kernels.interface import BLOCK
from kvdelta.models.geometry import Geometry
from kvdelta.profiles.calibration.chain import default_memory

_RATES = (4, 2, 1.5, 1, 0.5)
_PACKED = 576 / 512  # Weights grow by this much when they are packed for the kernels.
_SPAN_TOKENS = 1024


@dataclass(frozen=True)
class Fit:
    rung: str
    bits_per_value: float
    fixed_bytes: int  # The profile, the plain tail, and working memory for one span.
    bytes_per_token: float  # Its chunks, its row of the buffer, and the predictor's state.
    tokens: int
    extrapolated: bool  # Whether the rate comes from another model. A lossy rate is held to what is asked.


@dataclass(frozen=True)
class Capacity:
    memory: int
    weight_bytes: int
    context_limit: int | None
    fits: list[Fit]


def run(geometry: Geometry, memory: int) -> Capacity:
    width, hidden, element = geometry.widest.channels, geometry.hidden, geometry.dtype.itemsize
    state, weights = width + default_memory(width, hidden), geometry.weight_bytes
    tail = (RECENT + SEALED_AT_ONCE) * geometry.values_per_token * element

    def fit(rung: str, bits: float, fixed: float, held: float, extrapolated: bool) -> Fit:
        each = geometry.values_per_token * bits / 8 + held
        return Fit(rung, bits, round(fixed), each, max(int((memory - weights - fixed) / each), 0), extrapolated)

    def predicted(rung: str, bits: float, matrices: float, extrapolated: bool) -> Fit:
        profile = (
            len(geometry.rows) * (min(state, 2 * hidden) * state + matrices * width**2) * _PACKED + 8 * hidden * width
        )
        held = width * element + state + 4 * width // BLOCK + 4 * geometry.widest.key_dim + 12
        return fit(rung, bits, profile + tail + 4 * _SPAN_TOKENS * (state + 2 * width), held, extrapolated)

    fits = [
        fit("raw", 8 * element, 0, 0, False),
        fit("static", typical_bits("static", geometry), tail + 8 * _SPAN_TOKENS * width, width * element + 8, True),
        predicted("linear", typical_bits("linear", geometry), 0.5, True),
        *(predicted(f"linear@{bits}", bits, 2, False) for bits in _RATES),
    ]
    return Capacity(memory, weights, geometry.context_limit, fits)
