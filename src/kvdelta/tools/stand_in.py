"""Stand-ins for a model whose weights are not at hand: random rows of its width, and a large matrix product."""

import contextlib
from collections.abc import Iterator
from typing import Any

import numpy as np

from kvdelta.arrays import CPU, Device, DType
from kvdelta.cache import KVCache, Shape
from kvdelta.codec import Codec, codec_for
from kvdelta.fitting.calibration import fit_from_caches
from kvdelta.models.configs import ModelConfig
from kvdelta.predictors.rung import Rung
from kvdelta.profiles import profile
from kvdelta.tools.meters import measure

_LAYERS, _HIDDEN_VALUES, _NOISE = 6, 32, 0.3
_TOKENS, _FITTED_CACHES = 1024, 2


def cache(shape: Shape, dtype: DType, seed: int = 0) -> KVCache:
    """Return a random cache of a few layers. All are mixed from the same hidden values, so a fit can predict them."""
    mixing = np.random.default_rng(0).standard_normal((_LAYERS, _HIDDEN_VALUES, shape.channels), np.float32)
    chance = np.random.default_rng(seed + 1)
    rows = chance.standard_normal((_TOKENS, _HIDDEN_VALUES), np.float32) @ mixing / _HIDDEN_VALUES**0.5
    rows += _NOISE * chance.standard_normal(rows.shape, np.float32)
    keys, values = (
        part.reshape(_LAYERS, _TOKENS, heads, -1).swapaxes(1, 2).astype(dtype, "C")
        for part, heads in zip(
            np.split(rows, [shape.key_channels], 2), (shape.key_heads, shape.value_heads), strict=True
        )
    )
    return KVCache(chance.integers(32768, size=_TOKENS), list(keys), list(values))


@contextlib.contextmanager
def codec(rung: Rung, shape: Shape, dtype: DType, hidden: int) -> Iterator[Codec]:
    """Yield a codec for the caches that `cache` returns. Any profile that it needs is removed afterwards."""
    if not rung.fit:
        yield Codec(rung.predictor, bits=rung.bits, quantiser=rung.quantiser)
        return
    caches = (cache(shape, dtype, seed + 1) for seed in range(_FITTED_CACHES))
    fitted = fit_from_caches(caches, ModelConfig(hidden=hidden), rung.fit, name="stand-in")
    try:
        yield codec_for(fitted, rung)
    finally:
        profile.uninstall(fitted.digest)


def products_per_second(hidden: int, device: Device) -> float:
    """Return a device's multiply-adds per second in one large product: in fp32 on the CPU, and in bf16 on a GPU."""
    size = min(hidden, 4096)
    x: Any = np.ones((_TOKENS, size), np.float32)
    weights: Any = np.ones((4 * size, size), np.float32)
    if device != CPU:
        from kvdelta.arrays.tensors import as_tensor

        x, weights = (as_tensor(each).bfloat16().to(device) for each in (x, weights))
    seconds = measure(lambda: float((x @ weights.T)[0, 0]), 3).seconds  # Reading an element waits for a GPU to finish.
    return _TOKENS * 4 * size * size / seconds
