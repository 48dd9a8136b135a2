"""What the tests of the store share."""

import io

import torch
from zoo import some_tokens

import kvdelta
from kvdelta.cache import KVCache, Rows, State
from kvdelta.store.backends import connect
from kvdelta.store.index.trie import Trie

SHARED = some_tokens(300)
TABLE = torch.randn(4096, 2, 8, generator=torch.Generator().manual_seed(0)).bfloat16()


def entries(location):
    return sorted(Trie(connect(location)).survey().entries.values(), key=lambda entry: entry.start)


def blobs(location):
    return list(connect(location).blobs("chunks/"))


def lengths(store, *caches):
    return [len(store.get(kv.tokens) or ()) for kv in caches]


def conversation(zoo, shared, own, seed, nudge=0, name="llama"):
    """The cache of `shared` common tokens and then `own` others. `nudge` changes its last bits."""
    tail = some_tokens(own, seed + 100)
    tail[:1] = seed % 2  # No other text has these ids, and neighbouring seeds part at once.
    kv = kvdelta.prefill(zoo.model(name), torch.cat([SHARED[:shared], tail]))
    for part in kv.keys:
        part.view(torch.int16)[:, :, ::3] ^= nudge
    return kv


def after_first(monkeypatch, owner, name, action):
    original = getattr(owner, name)

    def hooked(*args, **kwargs):
        monkeypatch.setattr(owner, name, original)
        result = original(*args, **kwargs)
        action()
        return result

    monkeypatch.setattr(owner, name, hooked)


def cache(tokens, state=False):
    """Each row depends on all the tokens up to it."""
    ids = torch.tensor(list(tokens))
    rows = TABLE[(ids * torch.arange(1, len(ids) + 1)).cumsum(0) % len(TABLE)]
    layers = [Rows({"keys": rows[None, :, 0], "values": rows[None, :, 1]})]
    return KVCache.from_layers(ids, layers + [State({"state": rows[-1].float()})] * state)


def in_turns(store, tokens, size=16, start=0, **options):
    saved = [store.put(cache(tokens[:stop], **options)) for stop in range(start + size, len(tokens) + 1, size)]
    store.flush()
    return saved


def holds(store, tokens, **options):
    return (kv := store.get(tokens)) is not None and kv.same_bits(cache(tokens, **options))


class Killed(BaseException):
    pass


class Terminal(io.StringIO):
    def isatty(self):
        return True
