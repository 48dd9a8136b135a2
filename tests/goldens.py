"""What tests/golden holds, and how its files are named."""

from pathlib import Path

from kvdelta import Codec
from kvdelta.kernels.words import FORMATS
from kvdelta.predictors.rung import Rung

GOLDEN = Path(__file__).resolve().parent / "golden"
REFERENCE = "reference"
RUNGS = (
    *("static", "linear", "draft", "draft:8", "small-model", "next-token", "next-token:2", "sibling", "replay"),
    *("linear@1", "linear@4", "static@2", "static@3/turboquant-prod", "linear@1/turboquant", "next-token@2"),
    "linear@2/adaptive",
)

_TEXT = [(7 * i * i + 3 * i) % 311 + 2 for i in range(200)]
STORED = (  # The golden store's conversations, in the order written.
    ("linear", _TEXT[:20]),
    ("draft", _TEXT[:40]),
    ("static", [*_TEXT[:30], 1, 2, 3]),
    ("sibling", _TEXT[40:]),
    ("sibling", [1, 2, 3, *_TEXT[40:]]),
    ("linear@2", _TEXT[1:50]),
    ("replay", _TEXT[:60]),
)


def frames():
    """Every dtype with every rung. `replay` cannot recompute FP8."""
    return [(name, rung) for name, word in FORMATS.items() for rung in RUNGS if rung != "replay" or word.size > 1]


def frame_path(dtype, rung):
    return GOLDEN / f"{dtype}.{rung.translate(str.maketrans(':@/', '-__'))}.kvd"


def raw_path(dtype, kind=None):
    return GOLDEN / ".".join(filter(None, (dtype, kind, "safetensors")))


def profile_path(rung):
    """lossy.profile was fitted for the transform quantiser alone, so the adaptive one has a file of its own."""
    kind = "adaptive" if rung.endswith("/adaptive") else Rung.parse(rung).fit
    return kind and GOLDEN / f"{kind}.profile"


def open_codec(rung, model=GOLDEN / "model"):
    return Codec.on_rung(model, rung, profile_path(rung))
