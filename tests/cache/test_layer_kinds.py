"""Caches with every kind of layer and part, through frames and files."""

import pickle
import random

import pytest
import torch
from support import random_elements, rewrite, same_bits

from kvdelta import CacheError, Codec, FrameError, Hybrid, KVCache, LimitError, Rows, State, Store, Window
from kvdelta.format.frame import Frame
from kvdelta.kernels.elements import FORMAT_OF


def random_cache(seed):
    """Any bit pattern, in any mixture of kinds, parts and dtypes."""
    chance, dtypes = random.Random(seed), list(FORMAT_OF)
    count = chance.choice([1, 7, 300])

    def rows():
        window = chance.choice([None, None, 1, 5, 40])
        held = min(count, window - 1) if window and chance.random() < 0.7 else count
        names = chance.choice([["keys", "values"], ["latent"], ["keys", "values", "indexer"]])
        dtype = chance.choice(dtypes)
        parts = {
            name: random_elements(
                (chance.randint(1, 3), held, chance.choice([2, 5, 16])), chance.choice([dtype, *dtypes[:1]])
            )
            for name in names
        }
        scales = {name: torch.rand(len(part)) + 0.5 for name, part in parts.items() if part.dtype.itemsize == 1}
        return Window(parts, scales, window=window) if window else Rows(parts, scales)

    def state():
        shapes = [(3,), (40, 4), (2, 16, 16), (2, 3, 5, 7), (1,)]
        kinds = [*dtypes, torch.int64, torch.int32]
        return State(
            {
                f"part_{i}": random_elements(chance.choice(shapes), chance.choice(kinds))
                for i in range(chance.randint(1, 3))
            }
        )

    kinds = [rows, rows, state, lambda: Hybrid(rows(), state()), lambda: None]
    layers = [chance.choice(kinds[:4])(), *(chance.choice(kinds)() for _ in range(chance.randint(0, 4)))]
    return KVCache.from_layers(torch.randint(1000, (count,)), layers)


def kinds_of(kv):
    return [type(layer) for layer in kv.layers], kv.windows


@pytest.mark.parametrize("seed", range(24))
def test_every_bit_of_every_part_comes_back(seed, run, tmp_path):
    kv, codec = random_cache(seed), Codec(["static", "fast"][seed % 2])
    kv.save("raw.safetensors")
    assert run("compress", "raw.safetensors", "-p", codec.predictor).code == 0
    assert run("decompress", "raw.kvd", "-o", "back").code == 0
    half, blob = len(kv) // 2, codec.compress(kv)
    tail = codec.decompress(codec.compress(kv, start=half), prefix=kv.slice(0, half))
    for back in (codec.decompress(blob), KVCache.load(tmp_path / "back"), pickle.loads(pickle.dumps(kv)), tail):
        assert back.same_bits(kv) and kinds_of(back) == kinds_of(kv)
    assert codec.decompress(blob, stop=half).same_bits(kv.slice(0, half))
    store = Store("memory://", codec)
    assert store.put(kv).tokens == len(kv) and not store.verify()
    found = store.get(kv.tokens)
    assert found.resumable() and all(
        same_bits(ours, theirs)
        for index, state in kv.states.items()
        for ours, theirs in zip(state.parts.values(), found.states[index].parts.values(), strict=True)
    )


def hybrid(count=20):
    rows = Rows({"keys": torch.randn(2, count, 8).bfloat16(), "values": torch.randn(2, count, 8).bfloat16()})
    return KVCache.from_layers(range(count), [State({"recurrent_0": torch.randn(4, 64, 64)}), rows, None])


def test_a_state_is_compressed_and_stays_exact_under_a_lossy_rung():
    kv = hybrid()
    assert len(Codec().compress(kv)) < 0.9 * kv.nbytes
    back = Codec().decompress(Codec(bits=2).compress(kv))
    assert back.provenance == "lossy" and same_bits(
        back.states[0].parts["recurrent_0"], kv.states[0].parts["recurrent_0"]
    )


def test_a_state_resumes_at_one_position_and_is_never_dropped_silently():
    kv = hybrid()
    assert [length for length in range(21) if kv.resumable(length)] == [0, 20] and kv.placeholders == (2,)
    cut = Codec().decompress(Codec().compress(kv.slice(0, 10)))
    assert list(cut.states) == [0] and not cut.holds_state and not cut.same_bits(kv)
    for attempt in (lambda: kv.prefix(10), cut.to_transformers):
        with pytest.raises(CacheError, match="recurrent state"):
            attempt()
    assert Store("memory://").put(cut).tokens == 0


def test_every_frame_is_written_in_the_current_version():
    kv = hybrid()
    plain = KVCache(kv.tokens, kv.keys, kv.values)
    mixed = KVCache(kv.tokens, kv.keys, [kv.values[0].half()])
    versions = [Frame(Codec().compress(each)).version for each in (plain, mixed, kv)]
    assert versions == [2, 2, 2]


def test_the_keys_and_values_are_listed_and_cannot_be_assigned():
    original, new = hybrid(), torch.zeros(2, 20, 8).bfloat16()
    with pytest.raises(TypeError):
        original.keys[0] = new
    with pytest.raises(AttributeError):
        original.values = [new]
    kv = original.with_rows([new], [new])
    assert {x.data_ptr() for x in kv.layers[1].parts.values()} == {new.data_ptr()} and original.keys[0].any()
    assert torch.stack(kv.keys + kv.values).shape == (2, 2, 20, 8)
    latent = KVCache.from_layers([1], [Rows({"latent": torch.ones(1, 1, 6)})])
    assert (latent.keys[0].shape, latent.values[0].numel()) == ((1, 1, 6), 0)


@pytest.mark.parametrize(
    ("layer", "message"),
    [
        (State({"recurrent": torch.zeros(2, dtype=torch.float64)}), "state 'recurrent' is float64"),
        (State({"A b": torch.zeros(2)}), "Name each"),
        (State({}), "Name each"),
        (Rows({"keys": torch.zeros(1, 1, 1)}), "one channel"),
        (Rows({"keys": torch.zeros(1, 1, 4)}, {"values": torch.ones(1)}), "FP8"),
        (Window({"keys": torch.zeros(1, 1, 4)}, window=0), "window of 0"),
        ((torch.zeros(1), torch.zeros(1)), "Give Rows"),
    ],
)
def test_a_layer_that_cannot_be_kept_is_named(layer, message):
    with pytest.raises(CacheError, match=message):
        KVCache.from_layers([1], [layer])


def test_a_damaged_or_absurd_state_is_refused():
    blob = Codec().compress(hybrid())
    with pytest.raises(FrameError, match="its state"):
        Codec().decompress(blob[:-100] + bytes([blob[-100] ^ 1]) + blob[-99:])
    with pytest.raises(FrameError, match="version 1"):
        Codec().decompress(blob[:8] + b"\1" + blob[9:])
    with pytest.raises(LimitError):
        Codec().decompress(rewrite(blob, lambda h: h["contents"]["states"][0]["parts"][0].update(shape=[1 << 20] * 2)))
