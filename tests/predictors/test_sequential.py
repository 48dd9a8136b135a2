"""The `sequential` rung: its fits, its frames, and the chunks that a store would keep."""

import functools
import itertools

import numpy as np
import pytest
from goldens import correlated

from kvdelta import CacheError, Codec, FrameError, KVCache, ModelError, Rows, Store, UsageError
from kvdelta.arrays import FP8_E4M3, FP16, FP32
from kvdelta.cache import contents_of
from kvdelta.cache.layers import rows_of
from kvdelta.cache.memory import allocate
from kvdelta.codec import codec_for, decoder_of, encoder_of
from kvdelta.codec.segments import Past
from kvdelta.format import frame
from kvdelta.format.frame import SEGMENT_TOKENS, Frame
from kvdelta.kernels.ggml import Ggml
from kvdelta.kernels.reference import ggml_blocks
from kvdelta.profiles import profile

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")  # NumPy reports NaNs and overflows in this way.
sample = functools.partial(correlated, heads=2, dim=32)


def fit(caches, bits=2):
    return Codec.from_caches(caches, None, "sequential", bits, progress=False)


@pytest.fixture(scope="module")
def codec():
    return fit([sample(1500, seed=seed) for seed in (10, 11)])


def bits_of(blob, kv):
    return 8 * len(blob) / kv.numel()


def error(restored, kv):
    """The squared error, as a share of the rows' energy."""
    ours, theirs = (
        np.concatenate([x.astype(FP32) for layer in each.attention for x in layer.readable(*layer.pair)], axis=None)
        for each in (restored, kv)
    )
    return np.square(ours - theirs).sum() / np.square(theirs).sum()


def with_layers(kv, change):
    return KVCache.from_layers(kv.ids, map(change, kv.attention))


def joined(first, second):
    layers = (
        Rows({name: np.concatenate([x, later.parts[name]], 1) for name, x in layer.parts.items()})
        for layer, later in zip(first.attention, second.attention, strict=True)
    )
    return KVCache.from_layers(np.concatenate([first.ids, second.ids]), layers)


def past_of(path):
    return functools.reduce(lambda past, step: past.then_frame(*step), path, Past())


def extend(codec, path, kv):
    """Add to a path of (frame, stop) the rest of `kv`, as a store would. The encoder gets none of the earlier rows."""
    start, encoder = path[-1][1] if path else 0, encoder_of(codec)
    plan = frame.cut(frame.chunk_bounds(start, kv.stop))
    blobs = encoder.chunk_frames(encoder.adopt(kv.slice(start, kv.stop)), plan, past=past_of(path))
    return [*path, *((each, each.bounds[-1]) for each in map(Frame, blobs))]


def decode_last(codec, path):
    last = path[-1][0]
    kv = allocate(last.header.contents, last.tokens)
    assert list(decoder_of(codec).chunks(kv, last.header.prediction, last.chunks(), past_of(path[:-1]))) == [kv.stop]
    return kv.slice(kv.start, path[-1][1])


def test_the_rate_is_near_the_one_asked_for_and_more_bits_lose_less(codec):
    kv, errors = sample(1500), []
    for bits in (0.5, 1, 2, 4):
        blob = codec_for(profile.by_digest(codec.profile), f"sequential@{bits}").compress(kv)
        restored = Codec().decompress(blob)
        assert restored.provenance == "lossy" and restored.attention[1].pair[0][:, :4].tobytes() == (
            kv.attention[1].pair[0][:, :4].tobytes()
        )
        assert bits_of(blob, kv) == pytest.approx(bits + 0.2, abs=0.25)  # The ids and the sinks come on top.
        errors.append(error(restored, kv))
    assert all(finer < coarser / 1.3 for coarser, finer in itertools.pairwise(errors))


def test_a_passage_that_comes_again_costs_far_less():
    seen = sample(1100, seed=10)
    codec = fit([joined(seen, seen.slice(0, 300))])
    once, other = sample(600), sample(600, seed=1)
    twice, alone = joined(once, once), len(codec.compress(once))
    assert len(codec.compress(twice)) - alone < 0.5 * (len(codec.compress(joined(once, other))) - alone)


def test_short_turns_give_the_rows_of_one_long_one_for_almost_the_same_bytes(codec):
    kv, path = sample(700), []
    blob = codec.compress(kv)
    for stop in (3, 5, 6, 70, 71, 300, 320, 512, 700):
        path = extend(codec, path, kv.slice(0, stop))
    whole = codec.decompress(blob)
    for count in range(1, len(path) + 1):
        piece = decode_last(codec, path[:count])
        assert piece.same_bits(whole.slice(piece.start, piece.stop))
    sizes = [
        sum(len(x) for chunk in chunks if chunk.qp for x in chunk.streams)
        for chunks in (Frame(blob).chunks(), [each.chunk(0) for each, _ in path])
    ]
    assert sizes[1] - sizes[0] < 60 * len(kv.attention) * len(path)


@pytest.mark.parametrize("seed", range(4))
def test_branches_that_leave_chunks_midway_give_the_rows_of_a_single_frame(codec, seed):
    chance, kv = np.random.default_rng(seed), sample(300, seed=seed)
    path = extend(codec, [], kv)
    for turn in range(4):
        at = int(chance.integers(len(kv) // 2, len(kv)))
        kv = joined(kv.slice(0, at), sample(int(chance.integers(1, 200)), seed=turn + 20))
        path = extend(codec, [(each, min(stop, at)) for each, stop in path if each.bounds[0] < at], kv)
        piece = decode_last(codec, path)
        assert path[-1][0].chunk(0).origin == frame.SINKS
        assert piece.same_bits(codec.decompress(codec.compress(kv), start=piece.start))


def test_a_chunk_needs_its_past_and_the_right_one(codec):
    path, other = (extend(codec, [], sample(300, seed=seed)) for seed in (0, 1))
    with pytest.raises(CacheError, match="continue the chunks from position 4"):
        codec.decompress(bytes(path[-1][0]))
    with pytest.raises(FrameError):
        decode_last(codec, [*other[:-1], path[-1]])


def test_another_rate_starts_a_new_segment(codec):
    kv, coarser = sample(400), codec_for(profile.by_digest(codec.profile), "sequential@1")
    path = extend(coarser, extend(codec, [], kv.slice(0, 100)), kv)
    assert [each.chunk(0).origin for each, _ in path] == [0, 4, 100, 100]
    assert error(decode_last(codec, path), kv.slice(256, 400)) < 0.1


def test_ranges_need_only_their_own_segment(codec):
    kv = sample(SEGMENT_TOKENS + 600)
    blob = codec.compress(kv)
    whole, chunks = codec.decompress(blob), Frame(blob).chunks()
    assert {chunk.origin for chunk in chunks} == {0, 4, SEGMENT_TOKENS}
    for start, stop in ((0, 2), (2, 9), (300, 301), (1000, 4200), (4400, kv.stop), (512, 512)):
        assert codec.decompress(blob, start=start, stop=stop).same_bits(whole.slice(start, stop))
    into = allocate(contents_of(kv), kv.ids)
    assert codec.decompress(blob, start=300, stop=4500, into=into).same_bits(whole.slice(300, 4500))
    spoilt = bytearray(blob)
    spoilt[len(blob) // 2] ^= 1
    assert codec.decompress(spoilt, start=4400).same_bits(whole.slice(4400, kv.stop))
    later = codec.compress(kv, start=700)
    assert error(codec.decompress(later), kv.slice(700, kv.stop)) == pytest.approx(error(whole, kv), rel=0.1)


def test_no_row_is_quantised_twice(codec):
    kv = sample(600)
    restored = codec.decompress(codec.compress(kv.slice(0, 300)))
    longer = joined(restored, kv.slice(300, 600))
    longer.provenance, longer.quantised = "lossy", 300
    for lineage, start in itertools.product((restored.lineage, None), (0, 256)):
        longer.lineage = lineage
        again = codec.decompress(codec.compress(longer, start=start))
        assert again.slice(start, 300).same_bits(restored.slice(start, 300))
    longer.lineage = restored.lineage
    assert codec.decompress(codec.compress(longer)).same_bits(codec.decompress(codec.compress(kv)))


def test_a_layer_that_lacks_some_rows_continues_from_those_that_it_has(codec):
    kv, path = sample(600), []

    def holding(first, stop):
        full, sliding = kv.slice(0, stop).attention
        return KVCache.from_layers(
            kv.ids[:stop], [full, rows_of({n: x[:, first:] for n, x in sliding.parts.items()}, {}, 32)]
        )

    for first, stop in ((100, 100), (150, 200), (150, 300), (590, 600)):
        path = extend(codec, path, cache := holding(first, stop))
        piece = decode_last(codec, path)
        assert piece.same_bits(codec.decompress(codec.compress(cache), start=piece.start))
        assert error(piece, cache.slice(piece.start, stop)) < 0.02


def as_ggml(keys, values):
    def convert(layer):
        parts = zip(layer.parts.items(), (keys, values), strict=True)
        return Rows(
            {name: ggml_blocks.from_floats(kind, x.astype(FP32)) for (name, x), kind in parts}, ggml=(keys, values)
        )

    return convert


def as_fp8(layer):
    scales = dict.fromkeys(layer.parts, np.array([0.25, 0.5], FP32))
    return Rows(
        {name: (x.astype(FP32) / scales[name][:, None, None]).astype(FP8_E4M3) for name, x in layer.parts.items()},
        scales,
    )


def as_latent(layer):
    keys, values = (x.swapaxes(0, 1).reshape(1, layer.count, -1) for x in layer.pair)
    return Rows({"rope": keys[..., :10], "latent": values[..., :50], "indexer": keys.astype(FP16)})


KINDS = {
    "f16": as_ggml(Ggml("f16", 1, True), Ggml("f16")),
    "q8_0": as_ggml(Ggml("q8_0", 32, True), Ggml("q8_0", 32)),
    "q4_0": as_ggml(Ggml("q8_0"), Ggml("q4_0", 32)),
    "fp8": as_fp8,
    "fp32": lambda layer: layer.map(lambda x: x.astype(FP32)),
    "latent": as_latent,
    "one part": lambda layer: Rows({"latent": layer.pair[0]}),
}


@pytest.mark.parametrize("kind", KINDS)
def test_every_kind_of_row_is_fitted_and_restored(kind):
    seen, kv = (with_layers(sample(count, seed=count), KINDS[kind]) for count in (1100, 300))
    codec = fit([seen])
    restored = codec.decompress(codec.compress(kv))
    assert contents_of(restored).layers == contents_of(kv).layers and error(restored, kv) < 0.03
    assert [x.tobytes() for x in restored.attention[1].others] == [x.tobytes() for x in kv.attention[1].others]


def test_a_wide_layer_is_coded_in_groups():
    seen, kv = (correlated(count, heads=3, dim=176, layers=1, seed=count) for count in (1100, 40))
    codec = fit([seen], 1)
    assert "1.gains" in profile.by_digest(codec.profile).tensors()
    assert error(codec.decompress(codec.compress(kv)), kv) < 0.03


def test_constant_rows_fit_and_a_nan_or_an_outlier_harms_no_other_token(codec):
    zeros = with_layers(sample(1100), lambda layer: layer.map(np.zeros_like))
    flat = fit([zeros])
    assert not flat.decompress(flat.compress(zeros)).attention[1].pair[1].any()
    kv = with_layers(sample(300), lambda layer: layer.map(np.copy))
    usual = error(codec.decompress(codec.compress(kv), start=101), kv.slice(101, 300))
    kv.attention[1].pair[0][0, 99], kv.attention[1].pair[1][0, 100, 0] = np.nan, 1000
    assert error(codec.decompress(codec.compress(kv), start=101), kv.slice(101, 300)) < 1.2 * usual


def test_a_fit_on_a_model_restores_and_branches(zoo):
    import kvdelta

    kv = zoo.cache(300)
    for weighting in ("fisher", "variance"):
        options = {"tokens": 1024, "name": weighting, "weighting": weighting, "progress": False}
        digest = kvdelta.calibrate(zoo.model(), "sequential", **options)
        codec = Codec.from_model(zoo.model(), "sequential", bits=4, profile=digest)
        # These keys have no clear mean, so only gradients give the first output of the step map any weights.
        assert profile.by_digest(digest).tensors().all()["0.step.weights"][0].any() == (weighting == "fisher")
        whole = codec.decompress(codec.compress(kv))
        assert error(whole, kv) < 0.1
        path = extend(codec, [(each, min(stop, 101)) for each, stop in extend(codec, [], kv.slice(0, 200))], kv)
        assert decode_last(codec, path).same_bits(whole.slice(256, 300))


def test_heads_whose_keys_are_mostly_constant_and_keys_far_along_their_mean_are_kept_less_finely():
    def rows(count, seed):
        keys, values = np.random.default_rng(seed).standard_normal((2, 2, count, 32), FP32)
        return KVCache(np.arange(count), [keys + np.array([1, 3], FP32)[:, None, None]], [values])

    codec, kv = fit([rows(2000, 0)]), rows(600, 1)
    errors = np.square(codec.decompress(codec.compress(kv)).attention[0].pair[1] - kv.values[0])[:, 4:]
    assert errors[1].mean() > 1.5 * errors[0].mean()
    assert np.corrcoef(kv.keys[0][:, 4:].mean((0, 2)), errors.mean((0, 2)))[0, 1] > 0.4


def test_heads_whose_keys_vary_unevenly_are_kept_more_finely():
    spreads = np.stack([np.ones(32), np.tile([0.4, 1.356], 16)]).astype(FP32)[:, None]  # Their variances are equal.

    def rows(count, seed):
        keys, values = np.random.default_rng(seed).standard_normal((2, 2, count, 32), FP32)
        return KVCache(np.arange(count), [keys * spreads], [values])

    codec, kv = fit([rows(2000, 0)]), rows(600, 1)
    errors = np.square(codec.decompress(codec.compress(kv)).attention[0].pair[0] - kv.keys[0]) * spreads**2
    assert errors[1].mean() < 0.6 * errors[0].mean()


def test_rare_ids_and_large_rows_are_kept_more_finely():
    def rows(count, seed):
        chance = np.random.default_rng(seed)
        ids = np.where(chance.random(count) < 0.5, chance.integers(20, size=count), 20 + np.arange(count))
        sizes = chance.choice(np.array([1, 1.5], FP32), count)
        keys, values = chance.standard_normal((2, 1, count, 32), FP32) * sizes[:, None]
        return KVCache(ids, [keys], [values]), ids >= 20, sizes > 1

    codec, (kv, rare, large) = fit([rows(2000, 0)[0]], 3), rows(1000, 1)
    errors = np.square(codec.decompress(codec.compress(kv)).attention[0].pair[1] - kv.values[0]).mean((0, 2))
    assert errors[rare].mean() < 0.6 * errors[~rare].mean() and errors[large].mean() < 0.6 * errors[~large].mean()


def test_a_store_keeps_branches_and_ranges(codec, tmp_path):
    first = sample(700)
    second = joined(first.slice(0, 300), sample(100, seed=1))
    with Store(tmp_path, codec) as store:
        store.put(first), store.put(second)
        for kv in (first, second):
            assert error(store.get(kv.ids, provenance="lossy"), kv) < 0.02
        assert error(store.get(first.ids, provenance="lossy", start=600), first.slice(600, 700)) < 0.02
        assert not store.verify()


def test_mistakes_are_named(codec):
    with pytest.raises(UsageError, match="always lossy"):
        Codec.from_caches([sample(1100)], None, "sequential")
    with pytest.raises(ModelError, match="Wrong model"):
        codec.compress(sample(20, layers=3))
