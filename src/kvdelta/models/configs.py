"""What a fit on caches takes from a model's config. No weights are read, and no model is built."""

from dataclasses import dataclass

import numpy as np

from kvdelta.arrays import FP32, Array
from kvdelta.cache.identity import RopeScaling


@dataclass(frozen=True)
class ModelConfig:
    name: str = ""
    architecture: str = ""
    hidden: int | None = None
    head_dims: tuple[int, int] | None = None  # Of the keys, and of the values.
    frequency_sets: tuple[Array, ...] = ()  # RoPE's, in radians per token. Each kind of layer may have its own.
    scaling: RopeScaling | None = None


def default_frequencies(base: float, dim: int) -> Array:
    """Return an unscaled RoPE's frequencies. Each step is rounded to float32, as it is in transformers."""
    powers: Array = np.power(np.float32(base), np.arange(0, dim, 2, dtype=FP32) / dim, dtype=np.float64)
    return 1 / powers.astype(FP32)
