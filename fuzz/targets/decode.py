"""Whole decodes, of every rung and dtype. What comes out must be the seed's own rows."""

import torch

from fuzz import frames, seeds
from kvdelta import Codec
from kvdelta.kernels.elements import as_integers


def elements(cache):
    """Return the elements as plain integers, since a mutated header may give them other heads or another dtype."""
    return [as_integers(part).swapaxes(0, 1).flatten().tolist() for part in cache.without_states().arrays()]


class Target:
    def __init__(self, chance):
        self._seeds = seeds.sound_frames()
        self._mutate = frames.Mutator([seed.parts for seed in self._seeds])
        self._codecs = [*[seeds.codec_on(backend, "static") for backend in seeds.BACKENDS] * 8, Codec()]

    def __call__(self, chance):
        seed = chance.choice(self._seeds)
        blob, wanted = self._mutate(chance, seed.parts), {}
        if chance.random() < 0.2:
            wanted = dict(zip(("start", "stop"), sorted(chance.choices(range(25), k=2)), strict=True))
        kv = chance.choice(self._codecs).decompress(blob, **seed.given, **wanted)
        kv.check()
        if seed.parts.header["prediction"]["predictor"] == "replay":
            assert seed.parts.tokens or torch.equal(kv.tokens, seed.restored.tokens[kv.start : kv.stop])
        elif len(kv) and kv.provenance != "recomputed":
            assert kv.stop <= seed.restored.stop and elements(kv) == elements(seed.restored.slice(kv.start, kv.stop))
        return True
