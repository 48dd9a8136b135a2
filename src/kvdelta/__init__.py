"""Store an LLM's KV cache in a fraction of the bytes, and restore it faster than a prefill."""

import importlib.util
from typing import TYPE_CHECKING, Any

from kvdelta import extras
from kvdelta.errors import (
    CacheError,
    EngineError,
    FrameError,
    KVDeltaError,
    LimitError,
    ModelError,
    ProfileError,
    StoreError,
    StoreWarning,
    UsageError,
    VersionError,
)

if TYPE_CHECKING:
    from kvdelta.cache import Hybrid, KVCache, Producer, Rows, State, Window
    from kvdelta.codec import Codec
    from kvdelta.engines.transformers.compressed_cache import CompressedCache
    from kvdelta.engines.transformers.generation import generate, with_store
    from kvdelta.fitting.calibration import calibrate
    from kvdelta.models.prefill import prefill
    from kvdelta.store import Store

__version__ = "0.2.0"
__all__ = [
    "CacheError",
    "Codec",
    "CompressedCache",
    "EngineError",
    "FrameError",
    "Hybrid",
    "KVCache",
    "KVDeltaError",
    "LimitError",
    "ModelError",
    "Producer",
    "ProfileError",
    "Rows",
    "State",
    "Store",
    "StoreError",
    "StoreWarning",
    "UsageError",
    "VersionError",
    "Window",
    "calibrate",
    "generate",
    "prefill",
    "with_store",
]

# These load on first use, so that `kvdelta --help` stays instant and a base install needs no torch.
_LAZY = {
    "Codec": "codec",
    "CompressedCache": "engines.transformers.compressed_cache",
    "Hybrid": "cache",
    "KVCache": "cache",
    "Rows": "cache",
    "State": "cache",
    "Window": "cache",
    "Producer": "cache",
    "calibrate": "fitting.calibration",
    "prefill": "models.prefill",
    "Store": "store",
    "generate": "engines.transformers.generation",
    "with_store": "engines.transformers.generation",
}
_NEED_TORCH = ("CompressedCache", "generate", "prefill", "with_store")


def __getattr__(name: str) -> Any:
    if name not in _LAZY:
        raise AttributeError(f"module 'kvdelta' has no attribute {name!r}")
    with extras.needed(f"kvdelta.{name}"):
        return getattr(importlib.import_module(f"kvdelta.{_LAZY[name]}"), name)


def __dir__() -> list[str]:
    """Leave out what needs a missing extra, since `help` and other tools fetch every name that is listed."""
    return [name for name in __all__ if name not in _NEED_TORCH or importlib.util.find_spec("torch")]
