"""`kvdelta plan --memory`: how long a context fits beside a model's weights, from its config or its GGUF."""

from dataclasses import dataclass, replace

from kvdelta.engines.transformers.compressed.sizes import RECENT, SEALED_AT_ONCE, WINDOW
from kvdelta.fitting.chain import default_memory
from kvdelta.kernels.interface import BLOCK
from kvdelta.models.geometry import Geometry
from kvdelta.profiles.groups import groups_of
from kvdelta.tools.floors import typical_bits

_LINEAR_RATES = (4, 2, 1.5, 1, 0.5)
_IN_PLACE_RATES = (4, 3, 2.5, 2)
# The engines' own cache types, with their bits per value.
_ENGINE_TYPES = {"q8_0": (8.5, "llama.cpp"), "fp8": (8, "vLLM"), "q4_0": (4.5, "llama.cpp")}
_TOKEN_ID_BYTES = 8
_PACKED = 576 / 512  # Weights grow by this much when they are packed for the kernels.
_SPAN_TOKENS = 1024


@dataclass(frozen=True)
class Fit:
    """How many tokens of one kind of cache fit in the memory."""

    rung: str
    bits_per_value: float
    fixed_bytes: int  # Windows and states, the profile, the plain tail, and working memory for one span.
    bytes_per_token: float  # The token's share of the chunks, the layer buffer and the predictor's state.
    tokens: int
    extrapolated: bool  # Whether the rate comes from another model. A lossy rate is held to what is asked.
    engines: str  # The engines that can generate from such a cache.
    speed: str


@dataclass(frozen=True)
class Capacity:
    memory: int
    weight_bytes: int
    context_limit: int | None
    fits: list[Fit]
    state_bytes: int


def run(geometry: Geometry, memory: int, weight_bytes: int | None = None) -> Capacity:
    """Work out how many tokens fit in `memory` bytes, for each kind of cache. Sliding windows are counted as full."""
    weights = weight_bytes or geometry.weight_bytes
    width, hidden, itemsize = geometry.widest.channels, geometry.hidden, geometry.dtype.itemsize
    state_width = width + default_memory(width, hidden)  # What `linear` carries from layer to layer for a token.
    token_values = sum(shape.channels for shape, window in geometry.rows if not window)
    window_values = sum(shape.channels * (window - 1) for shape, window in geometry.rows if window)
    channel_pairs = sum(group.shape.channels**2 for shape, _ in geometry.rows for group in groups_of(shape))

    def fit(rung: str, bits: float, fixed: float, overhead: float, engines: str, speed: str = "full speed") -> Fit:
        """`fixed` is the bytes needed at any length, and `overhead` the bytes for a token besides its coded rows."""
        fixed += geometry.state_bytes
        if not token_values:
            return Fit(rung, bits, round(fixed), 0, geometry.context_limit or 0, False, engines, speed)
        per_token = token_values * bits / 8 + overhead
        tokens = max(int((memory - weights - fixed) / per_token), 0)
        return Fit(rung, bits, round(fixed), per_token, tokens, False, engines, speed)

    def in_place(bits: float) -> Fit:
        """Attention reads fixed-width codes. The profile takes about three bytes for each pair of channels."""
        plain_values = window_values + (RECENT + SEALED_AT_ONCE) * token_values
        fixed = 3 * channel_pairs + plain_values * itemsize
        return fit(f"layerwise@{bits}", bits, fixed, _TOKEN_ID_BYTES, "transformers")

    def entropy_coded(rung: str, bits: float | None, profile_bytes: float, predictor_bytes: float) -> Fit:
        """Each pass decodes the cache into a buffer of one layer. The predictor keeps `predictor_bytes` a token."""
        span_bytes = 4 * _SPAN_TOKENS * (state_width + 2 * width)
        fixed = profile_bytes + (window_values + WINDOW * token_values) * itemsize + span_bytes
        overhead = width * itemsize + predictor_bytes + _TOKEN_ID_BYTES
        found = fit(rung, bits or typical_bits(rung, geometry), fixed, overhead, "transformers", "slower")
        return replace(found, extrapolated=not bits)

    def linear(rung: str, bits: float | None, square_matrices: float) -> Fit:
        layer_bytes = (min(state_width, 2 * hidden) * state_width + square_matrices * width**2) * _PACKED
        predictor_bytes = state_width + 4 * (width // BLOCK + geometry.widest.key_dim + 1)
        return entropy_coded(rung, bits, len(geometry.rows) * layer_bytes + 8 * hidden * width, predictor_bytes)

    fits = [
        fit("raw", 8 * itemsize, window_values * itemsize, 0, "any"),
        *(fit(name, bits, window_values * bits / 8, 0, engine) for name, (bits, engine) in _ENGINE_TYPES.items()),
        *map(in_place, _IN_PLACE_RATES),
        entropy_coded("static", None, 0, 0),
        entropy_coded("layerwise", None, channel_pairs / 2 * _PACKED, 4 * (BLOCK + geometry.widest.key_dim)),
        linear("linear", None, 0.5),
        *(linear(f"linear@{bits}", bits, 2) for bits in _LINEAR_RATES),
    ]
    return Capacity(memory, weights, geometry.context_limit, fits, geometry.state_bytes)
