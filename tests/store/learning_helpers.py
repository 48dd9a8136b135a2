"""What the tests of the rung `auto` share."""

import pytest
import torch
from zoo import some_tokens

from kvdelta import KVCache
from kvdelta.store.auto import status
from kvdelta.store.backends import connect

MIXING = torch.randn(2, 8, 3 * 64, generator=torch.Generator().manual_seed(0))


@pytest.fixture(autouse=True)
def quick(monkeypatch, new_home):
    new_home()
    monkeypatch.setattr(status, "_FIRST_TOKENS", 2048)
    monkeypatch.setattr(status, "_RECENT_TOKENS", 1024)
    monkeypatch.setattr(status, "_DRIFT_TOKENS", 2048)


def traffic(seed, kind=0, count=512, noise=0.1):
    """Rows that eight hidden values explain. Another `kind` mixes those differently."""
    generator = torch.Generator().manual_seed(seed)
    rows = torch.randn(count, 8, generator=generator) @ MIXING[kind] + noise * torch.randn(
        count, 192, generator=generator
    )
    parts = rows.bfloat16().view(count, 6, 2, 16).permute(1, 2, 0, 3)
    return KVCache(torch.cat([torch.tensor([seed]), some_tokens(count - 1, seed)]), parts[0::2], parts[1::2])


def feed(store, seeds, **options):
    """The bits for each value of the last cache."""
    for seed in seeds:
        kv = traffic(seed, **options)
        saved = store.put(kv)
        store.learn()
    return 8 * saved.new_bytes / kv.numel()


def learnt(location):
    return [each.profile for each in status.every(connect(location)).values()]
