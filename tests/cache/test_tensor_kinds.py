"""A cache takes torch tensors or NumPy arrays, and gives back the kind that it was made of."""

import pickle

import numpy as np
import psutil
import pytest
import torch
from support import DTYPES, random_elements

from kvdelta import CacheError, Codec, KVCache, Rows, State, Store, UsageError, arrays


def given_out(kv):
    state = [part for layer in kv.layers if isinstance(layer, State) for part in layer.parts.values()]
    return [kv.tokens, *kv.keys, *kv.values, *kv.tensors(), kv.layers[0].parts["keys"], *state]


def hybrid(kind, dtype=torch.bfloat16):
    rows = Rows({name: kind(torch.randn(2, 40, 16).to(dtype)) for name in ("keys", "values")})
    return KVCache.from_layers(range(40), [rows, State({"recurrent_0": kind(torch.randn(4, 16))})])


@pytest.mark.parametrize(("kind", "given"), [(torch.clone, torch.Tensor), (arrays.of, np.ndarray)])
def test_a_cache_and_its_views_give_the_kind_that_it_was_made_of(kind, given):
    kv = hybrid(kind)
    for each in (kv, kv.slice(3, 20), kv.to("cpu"), kv.map(lambda x: x), pickle.loads(pickle.dumps(kv))):
        assert all(isinstance(x, given) for x in given_out(each))
    assert kv.dtype == kv.keys[0].dtype and kv.device == kv.keys[0].device


def test_what_is_restored_is_torchs_where_torch_is_installed(tmp_path):
    kv, codec = hybrid(arrays.of), Codec("fast")
    kv.save(tmp_path / "raw")
    with Store(tmp_path / "store", codec) as store:
        store.put(kv)
        for each in (codec.decompress(codec.compress(kv)), KVCache.load(tmp_path / "raw"), store.get(kv.tokens)):
            assert each.same_bits(kv) and all(isinstance(x, torch.Tensor) for x in given_out(each))


def test_tensors_share_their_memory_with_the_cache():
    keys = torch.zeros(1, 3, 4, dtype=torch.bfloat16)
    kv = KVCache([1, 2, 3], [keys], [keys.clone()])
    kv.keys[0][0, 1] = 2
    assert keys.sum() == 8 and kv.keys[0].data_ptr() == keys.data_ptr()


def unaligned(x):
    return np.frombuffer(bytearray(b"\0" + x.tobytes()), x.dtype, offset=1).reshape(x.shape)


@pytest.mark.parametrize("rung", ["fast", "static"])
@pytest.mark.parametrize(
    "layout",
    [
        lambda x: np.frombuffer(x.tobytes(), x.dtype).reshape(x.shape),
        lambda x: x[::-1, ::-1].copy()[::-1, ::-1],
        np.asfortranarray,
        unaligned,
    ],
    ids=["read-only", "reversed", "by column", "unaligned"],
)
def test_an_array_in_any_layout_gives_the_same_frame(rung, layout):
    rows = arrays.of(torch.randn(2, 40, 16).bfloat16())
    plain, odd = (KVCache(range(40), [x], [x]) for x in (rows, layout(rows)))
    assert Codec(rung).compress(odd) == Codec(rung).compress(plain) and odd.same_bits(plain)


def test_a_frame_is_restored_into_numpy_arrays_unless_they_are_read_only():
    rows = np.random.default_rng(0).normal(size=(2, 40, 16)).astype(np.float16)
    blob, room = Codec().compress(KVCache(range(40), [rows], [rows])), np.zeros((2, *rows.shape), rows.dtype)
    assert isinstance(Codec().decompress(blob, into=KVCache(range(40), room[:1], room[1:])).keys[0], np.ndarray)
    assert (room == rows).all()
    room.flags.writeable = False
    with pytest.raises(UsageError, match="read-only"):
        Codec().decompress(blob, into=KVCache(range(40), room[:1], room[1:]))


@pytest.mark.parametrize("dtype", DTYPES.values(), ids=DTYPES)
def test_a_cache_is_finite_exactly_if_its_values_are(dtype):
    special = torch.tensor(
        [torch.inf, -torch.inf, torch.nan, -torch.nan, torch.finfo(dtype).max, torch.finfo(dtype).min]
    )
    samples = [*random_elements((300, 1, 1, 2), dtype), *(x.expand(1, 1, 2) for x in special.to(dtype))]
    for rows in samples:
        assert KVCache([1], [rows], [rows]).is_finite() == bool(rows.float().isfinite().all())


def test_numpys_own_setting_for_float_errors_is_not_met_by_any_bits():
    rows = random_elements((2, 40, 16), torch.bfloat16)
    kv = KVCache(range(40), [rows], [rows])
    with np.errstate(all="raise"):
        assert Codec().decompress(Codec().compress(kv)).same_bits(kv)
        assert len(Codec().decompress(Codec("static", bits=2).compress(kv))) == 40


def test_loaded_caches_hold_no_file_descriptors(tmp_path):
    (kv := hybrid(torch.clone)).save(tmp_path / "raw")
    before = psutil.Process().num_fds()
    loaded = [KVCache.load(tmp_path / "raw") for _ in range(20)]
    assert psutil.Process().num_fds() <= before and all(each.same_bits(kv) for each in loaded)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_memory_that_torch_has_moved_is_never_read_or_written(dtype):
    tokens, keys, codec = torch.arange(40), torch.randn(1, 2, 40, 16).to(dtype), Codec("fast")
    kv = KVCache(tokens, [keys], [keys.clone()])
    frame, view = codec.compress(kv), kv.slice(3, 20)
    tokens.share_memory_()
    assert codec.compress(kv) == frame
    keys.share_memory_()
    with Store("memory://", codec) as store:
        readers = (codec.compress, store.put, store.put_later, pickle.dumps, lambda x: x.keys, lambda x: x.to("cpu"))
        for use in (*readers, lambda x: codec.decompress(frame, into=x), lambda _: view.is_finite()):
            with pytest.raises(CacheError, match="was moved"):
                use(kv)


def test_a_device_that_holds_no_data_is_refused():
    with pytest.raises(UsageError, match="Cannot use the device 'meta'"):
        hybrid(torch.clone).to("meta")


def test_a_layer_of_tensors_counts_its_unpredicted_parts():
    assert Rows({name: torch.zeros(2, 5, 8) for name in ("keys", "values", "indexer")}).numel() == 240
