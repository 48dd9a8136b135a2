"""Caches of noise, for measuring the index where the rows do not matter."""

import torch

from kvdelta.cache import KVCache, Producer

PRODUCER = Producer("noise", "noise", "bf16")


def cache(tokens: int, channels: int, first: int = 0) -> KVCache:
    """Return a cache of noise. Caches with different `first` tokens share nothing."""
    chance = torch.Generator().manual_seed(first)
    ids = torch.randint(50_000, (tokens,), generator=chance)
    ids[0] = first
    keys, values = torch.randn(2, 1, 1, tokens, channels // 2, generator=chance).bfloat16()
    return KVCache(ids, list(keys), list(values), producer=PRODUCER)
