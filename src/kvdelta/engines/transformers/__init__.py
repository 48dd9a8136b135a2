"""transformers: `generate` with a store, a cache that stays compressed, and the terminal chat."""

import importlib
from typing import Any


def __getattr__(name: str) -> Any:
    """These load on first use, so that listing transcripts does not import transformers."""
    if name not in ("Generation", "generate"):
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.generation"), name)
