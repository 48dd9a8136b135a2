"""What the tests of the store share."""

import torch
from zoo import some_tokens

import kvdelta
from kvdelta.store.backends import connect
from kvdelta.store.index.trie import Trie

SHARED = some_tokens(300)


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
