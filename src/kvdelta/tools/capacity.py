"""`kvdelta plan --memory`: how long a context fits beside a model's weights, from its config or its GGUF."""

from dataclasses import dataclass

from kvdelta.engines.transformers.compressed.rows import RECENT, SEALED_AT_ONCE
from kvdelta.engines.transformers.self_drafting import WINDOW
from kvdelta.fitting.chain import default_memory
from kvdelta.kernels.interface import BLOCK
from kvdelta.models.geometry import Geometry
from kvdelta.profiles.groups import groups_of
from kvdelta.tools.floors import typical_bits

_CHAINED_RATES, _IN_PLACE_RATES = (4, 2, 1.5, 1, 0.5), (4, 3, 2.5, 2)
_ENGINES_OWN = {"q8_0": (8.5, "llama.cpp"), "fp8": (8, "vLLM"), "q4_0": (4.5, "llama.cpp")}
_PACKED = 576 / 512  # Weights grow by this much when they are packed for the kernels.
_SPAN_TOKENS = 1024


@dataclass(frozen=True)
class Fit:
    rung: str
    bits_per_value: float
    fixed_bytes: int  # Windows and states, the profile, the plain tail, and working memory for one span.
    bytes_per_token: float  # Its chunks, its row of the buffer, and the predictor's state.
    tokens: int
    extrapolated: bool  # Whether the rate comes from another model. A lossy rate is held to what is asked.
    engines: str  # Those that can generate from it.
    speed: str


@dataclass(frozen=True)
class Capacity:
    memory: int
    weight_bytes: int
    context_limit: int | None
    fits: list[Fit]
    state_bytes: int


def run(geometry: Geometry, memory: int, weight_bytes: int | None = None) -> Capacity:
    """Windows count as full."""
    width, hidden, element = geometry.widest.channels, geometry.hidden, geometry.dtype.itemsize
    state, weights = width + default_memory(width, hidden), weight_bytes or geometry.weight_bytes
    values = sum(shape.channels for shape, window in geometry.rows if not window)
    windows = sum(shape.channels * (window - 1) for shape, window in geometry.rows if window)
    squares = sum(group.shape.channels**2 for shape, _ in geometry.rows for group in groups_of(shape))

    def fit(rung: str, bits: float, fixed: float, held: float, *notes: str, extrapolated: bool = False) -> Fit:
        each, fixed = values * bits / 8 + held * bool(values), fixed + geometry.state_bytes
        tokens = max(int((memory - weights - fixed) / each), 0) if each else geometry.context_limit or 0
        return Fit(rung, bits, round(fixed), each, tokens, extrapolated, notes[0], notes[1])

    def decoded(rung: str, bits: float | None, profile: float, between_layers: float) -> Fit:
        """Each pass decodes the cache, a layer at a time."""
        fixed = profile + (windows + WINDOW * values) * element + 4 * _SPAN_TOKENS * (state + 2 * width)
        held, rate = width * element + between_layers + 8, bits or typical_bits(rung, geometry)
        return fit(rung, rate, fixed, held, "transformers", "slower", extrapolated=not bits)

    def chained(rung: str, bits: float | None, matrices: float) -> Fit:
        maps = len(geometry.rows) * (min(state, 2 * hidden) * state + matrices * width**2) * _PACKED
        return decoded(
            rung, bits, maps + 8 * hidden * width, state + 4 * (width // BLOCK + geometry.widest.key_dim + 1)
        )

    def in_place(bits: float) -> Fit:
        """Its matrices come to about three bytes for each pair of a group's channels."""
        fixed = 3 * squares + (windows + (RECENT + SEALED_AT_ONCE) * values) * element
        return fit(f"layerwise@{bits}", bits, fixed, 8, "transformers", "full speed")

    fits = [
        fit("raw", 8 * element, windows * element, 0, "any", "full speed"),
        *(fit(name, bits, windows * bits / 8, 0, by, "full speed") for name, (bits, by) in _ENGINES_OWN.items()),
        *map(in_place, _IN_PLACE_RATES),
        decoded("static", None, 0, 0),
        decoded("layerwise", None, squares / 2 * _PACKED, 4 * (BLOCK + geometry.widest.key_dim)),
        chained("linear", None, 0.5),
        *(chained(f"linear@{bits}", bits, 2) for bits in _CHAINED_RATES),
    ]
    return Capacity(memory, weights, geometry.context_limit, fits, geometry.state_bytes)
