"""The size of a model's cache under each rung."""

from collections.abc import Sequence
from pathlib import Path

from kvdelta.models.model import Model
from kvdelta.models.prefill import prefill
from kvdelta.tools import rungs, texts

_TOKENS = 1024


def bytes_per_token(model: str, names: Sequence[str], text: Path | None) -> dict[str, float]:
    """Return the bytes that a token takes in the raw cache and under each named rung."""
    source = Model(model)
    kv = prefill(source.loaded, texts.windows(source, text, _TOKENS, 1)[0])
    sizes = {"raw": kv.nbytes} | {name: len(rungs.open_codec(model, name).compress(kv)) for name in names}
    return {name: size / len(kv) for name, size in sizes.items()}
