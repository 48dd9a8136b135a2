"""What tests/golden holds, and how its files are named."""

from pathlib import Path

import torch

from kvdelta import Codec, KVCache, Rows, State
from kvdelta.codec import codec_for
from kvdelta.kernels.elements import FORMATS
from kvdelta.predictors.rung import Rung
from kvdelta.profiles import profile

ROOT = Path(__file__).resolve().parents[1]
GOLDEN = ROOT / "tests" / "golden"
REFERENCE = "reference"
RUNGS = (
    *("static", "linear", "draft", "draft:8", "small-model", "next-token", "next-token:2", "sibling", "replay"),
    *("linear@1", "linear@4", "static@2", "static@3/turboquant-prod", "linear@1/turboquant", "next-token@2"),
    *("layerwise", "fast", "linear@2/adaptive", "layerwise@2/fixed"),
)
LEARNED = GOLDEN / "learned"  # Profiles that were fitted on caches, each with a raw cache and its frame.
LEARNED_RUNGS = ("linear", "linear@2", "layerwise")
# What else version 2 can hold. Each frame has its raw cache, and may have a profile and a model.
LATER = GOLDEN / "version-2"
LATER_RUNGS = {
    "hybrid-fast": "fast",
    "hybrid-static": "static",
    "ggml-static": "static",
    "ggml-layerwise": "layerwise",
    "cut": "linear",
    "unrotated": "draft",
}
# The frames of version 3, by the names of their profiles. Each has a raw cache of its own name.
SEQUENTIAL = GOLDEN / "version-3"
SEQUENTIAL_FRAMES = {"sliding": "caches", "ggml": "caches", "steps": "fisher"}
LATER_TOKENS = list(range(2, 302))  # Its store's one long conversation, which was written 16 tokens at a time.
LATER_CHECKPOINTS = (240, 256, 272, 288)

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
    return [(name, rung) for name, element in FORMATS.items() for rung in RUNGS if rung != "replay" or element.size > 1]


def frame_path(dtype, rung):
    return GOLDEN / f"{dtype}.{rung.translate(str.maketrans(':@/', '-__'))}.kvd"


def raw_path(dtype, kind=None):
    return GOLDEN / ".".join(filter(None, (dtype, kind, "safetensors")))


def profile_path(rung):
    """The lossy profiles were fitted before these two quantisers, so each of those has a file of its own."""
    kind = rung.partition("/")[2] if rung.endswith(("/adaptive", "/fixed")) else Rung.parse(rung).fit
    return kind and GOLDEN / f"{kind}.profile"


def open_codec(rung, model=GOLDEN / "model"):
    return Codec.on_rung(model, rung, profile_path(rung))


def learned_paths(rung):
    """The profile, the raw cache and the frame."""
    return [LEARNED / f"{rung.replace('@', '_')}.{suffix}" for suffix in ("profile", "safetensors", "kvd")]


def learned_codec(rung):
    return codec_for(profile.install(learned_paths(rung)[0]), rung)


def retired_paths():
    """The profile, the raw cache and the frame, for each frame of lossy `layerwise` that is no longer written."""
    rung = "layerwise@2"
    return [*((profile_path(rung), raw_path(name), frame_path(name, rung)) for name in FORMATS), learned_paths(rung)]


def later_paths(name):
    """The profile, the raw cache and the frame."""
    return [LATER / f"{name}.{suffix}" for suffix in ("profile", "safetensors", "kvd")]


def later_codec(name):
    rung, saved = LATER_RUNGS[name], later_paths(name)[0]
    if rung == "draft":
        return Codec.on_rung(LATER / "model", rung, saved)
    return codec_for(profile.install(saved), rung) if saved.exists() else Codec(rung)


def sequential_paths(name):
    """The profile, the raw cache and the frame."""
    return SEQUENTIAL / f"{SEQUENTIAL_FRAMES[name]}.profile", *(
        SEQUENTIAL / f"{name}.{x}" for x in ("safetensors", "kvd")
    )


def sequential_codec(name):
    return codec_for(profile.install(sequential_paths(name)[0]), "sequential@2.5")


def turns(stop):
    """A hybrid's cache of `LATER_TOKENS`, in whole numbers, so that every machine makes the same."""
    ids = torch.tensor(LATER_TOKENS[:stop])
    rows = ((ids[None, :, None] * torch.arange(3, 19) * 37) % 101 - 50).bfloat16()
    state = State({"recurrent_0": rows[0, -1].float()})
    return KVCache.from_layers(ids, [Rows({"keys": rows[..., :8], "values": rows[..., 8:]}), state])


def correlated(count, heads=2, dim=16, layers=2, seed=0):
    """Rows that all follow from a few numbers for each token. The first layer's are the token's alone."""
    fixed, own = torch.Generator().manual_seed(99), torch.Generator().manual_seed(seed)
    tokens = torch.randint(320, (count,), generator=own)
    causes, parts = torch.randn(320, 8, generator=fixed)[tokens], []
    for layer in range(layers):
        rows = causes @ torch.randn(8, 2 * heads * dim, generator=fixed)
        noise = (
            torch.randn(320, rows.shape[1], generator=fixed)[tokens]
            if not layer
            else torch.randn(rows.shape, generator=own)
        )
        parts.append((rows + 0.2 * noise).bfloat16().view(count, 2, heads, dim).permute(1, 2, 0, 3))
        causes = causes + 0.3 * torch.randn(causes.shape, generator=own)
    return KVCache(tokens, [keys for keys, _ in parts], [values for _, values in parts])
