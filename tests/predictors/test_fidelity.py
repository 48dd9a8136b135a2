"""A lossy rung keeps exactly the chunks that it would restore as noise."""

import numpy as np
import pytest
from goldens import correlated

from kvdelta import Codec, KVCache, Store
from kvdelta.arrays import FP32
from kvdelta.format.frame import Frame


def scaled(kv, factor, start, stop):
    def change(part):
        floats = part.astype(FP32)
        floats[:, start:stop] *= factor
        return floats.astype(part.dtype)

    return KVCache.from_layers(kv.ids, [layer.map(change) for layer in kv.attention])


def error(restored, kv):
    ours, theirs = (np.concatenate([x.astype(FP32) for x in each.arrays()], axis=None) for each in (restored, kv))
    return np.linalg.norm(ours - theirs) / np.linalg.norm(theirs)


@pytest.mark.parametrize("predictor", ["sequential", "linear"])
def test_only_the_chunks_that_are_unlike_the_fit_are_kept_exactly(predictor):
    codec = Codec.from_caches([correlated(1500, dim=32, seed=1)], None, predictor, 1, progress=False)
    usual, store = correlated(1024, dim=32), Store("memory://", codec)
    expected = error(codec.decompress(codec.compress(usual), start=768), usual.slice(768, 1024))
    for factor in (np.nan, 0.001):
        with pytest.warns(UserWarning, match="kept exactly"):
            blob = codec.compress(kv := scaled(usual, factor, 256, 768))
        restored = codec.decompress(blob)
        assert [chunk.start for chunk in Frame(blob).chunks() if chunk.qp] == [4, 768]
        assert restored.slice(256, 768).same_bits(kv.slice(256, 768))
        assert error(restored.slice(768, 1024), kv.slice(768, 1024)) < 1.3 * expected
        assert codec.decompress(blob, start=700).same_bits(restored.slice(700, 1024))
    with pytest.warns(UserWarning, match="kept exactly"):
        for stop in (512, 900, 1024):
            store.put(kv.prefix(stop))
    assert store.get(kv.ids, start=256).slice(256, 768).same_bits(kv.slice(256, 768)) and not store.verify()
