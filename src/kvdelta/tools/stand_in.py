"""Stand-ins for a model whose weights are not at hand: random rows of its width, and a large matrix product."""

import contextlib
import functools
from collections.abc import Iterator

import torch

from kvdelta.cache import KVCache, Shape
from kvdelta.codec import Codec, codec_for
from kvdelta.fitting.calibration import fit_from_caches
from kvdelta.models.configs import ModelConfig
from kvdelta.predictors.rung import Rung
from kvdelta.profiles import profile
from kvdelta.tools.meters import measure

_LAYERS, _HIDDEN_VALUES, _NOISE = 6, 32, 0.3
_TOKENS, _FITTED_CACHES = 1024, 2


def cache(shape: Shape, dtype: torch.dtype, seed: int = 0) -> KVCache:
    """Return a random cache of a few layers. All are mixed from the same hidden values, so a fit can predict them."""
    mixing = torch.randn(_LAYERS, _HIDDEN_VALUES, shape.channels, generator=torch.Generator().manual_seed(0))
    generator = torch.Generator().manual_seed(seed + 1)
    rows = torch.randn(_TOKENS, _HIDDEN_VALUES, generator=generator) @ mixing / _HIDDEN_VALUES**0.5
    rows += _NOISE * torch.randn(rows.shape, generator=generator)
    keys, values = (
        part.unflatten(2, (heads, -1)).transpose(1, 2).to(dtype).contiguous()
        for part, heads in zip(
            rows.tensor_split([shape.key_channels], 2), (shape.key_heads, shape.value_heads), strict=True
        )
    )
    return KVCache(torch.randint(32768, (_TOKENS,), generator=generator), list(keys), list(values))


@contextlib.contextmanager
def codec(rung: Rung, shape: Shape, dtype: torch.dtype, hidden: int) -> Iterator[Codec]:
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


def products_per_second(hidden: int, device: torch.device) -> float:
    """Return a device's multiply-adds per second in one large product, in the quicker of fp32 and bf16."""
    size, times = min(hidden, 4096), []
    for dtype in (torch.float32, torch.bfloat16):
        x, weights = (torch.ones(rows, size, dtype=dtype, device=device) for rows in (_TOKENS, 4 * size))
        times.append(measure(functools.partial(_multiply, x, weights), 3).seconds)
    return _TOKENS * 4 * size * size / min(times)


def _multiply(x: torch.Tensor, weights: torch.Tensor) -> float:
    return float(torch.nn.functional.linear(x, weights)[0, 0])  # Reading an element waits for a GPU to finish.
