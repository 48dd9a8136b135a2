"""Restoring from a position, into the caller's tensors, and piece by piece. Each gives what a plain `get` gives."""

import functools

import numpy as np
import pytest
import torch
from stores import entries
from support import same_bits
from zoo import some_tokens

import kvdelta
from kvdelta import Codec, KVCache, Store, StoreWarning, UsageError
from kvdelta.cache import copy_rows
from kvdelta.kernels.elements import as_integers
from kvdelta.store import restoration
from kvdelta.store.backends import connect

pytestmark = pytest.mark.filterwarnings("error::kvdelta.StoreWarning")
CASES = [
    *(("llama", rung) for rung in ("fast", "static", "layerwise", "linear", "draft", "linear@2", "static@3", "replay")),
    ("qwen2", "fast"),
    ("qwen2", "linear"),
    ("lfm2", "layerwise"),
    ("glm_moe_dsa", "fast"),
]
STARTS = (0, 1, 255, 256, 300, 512, 690)


def blank(kv):
    """With a row for every token in every layer, and a pattern that no cache has."""

    def whole(part):
        return np.full((len(part), len(kv), part.shape[2]), 85, as_integers(part).dtype).view(part.dtype)

    return kv.without_states().map_arrays(whole)


def rows_of(kv):
    return [part for layer in kv.attention for part in layer.parts.values()]


@pytest.fixture(scope="module")
def stored(zoo):
    """A store, and a cache that leaves another conversation in the middle of a chunk."""

    @functools.cache
    def build(name, rung):
        store, ids = Store("memory://", zoo.codec(rung, name)), some_tokens(700)
        for tokens in (torch.cat([ids[:330], some_tokens(100, 7)]), ids):
            store.put(kvdelta.prefill(zoo.model(name), tokens))
        return store, store.get(ids)

    return build


@pytest.mark.parametrize(("name", "rung"), CASES)
def test_a_start_gives_the_rest(stored, name, rung):
    store, whole = stored(name, rung)
    assert len(whole) == 700 and store.get(whole.tokens, start=700) is None
    for start in STARTS:
        rest = store.get(whole.tokens, start=start)
        assert rest.start == start and rest.same_bits(whole.slice(start, 700))


@pytest.mark.parametrize(("name", "rung"), CASES)
def test_rows_go_into_the_callers_tensors_and_nowhere_else(stored, name, rung):
    store, whole = stored(name, rung)
    for start in STARTS:
        into = blank(whole)
        got = store.get(whole.tokens, start=start, into=into)
        assert got.same_bits(whole.slice(start, 700))
        for ours, theirs, full in zip(rows_of(into), rows_of(got), rows_of(whole), strict=True):
            assert (as_integers(ours[:, :start]) == 85).all()
            assert full.shape[1] < 700 or theirs.ctypes.data == ours[:, start:].ctypes.data


@pytest.mark.parametrize(("name", "rung"), CASES)
def test_a_stream_has_the_same_rows(stored, name, rung):
    store, whole = stored(name, rung)
    for start in (0, 300):
        gathered, last = blank(whole), None
        for last in store.stream(whole.tokens, start=start):
            assert last.start >= start
            copy_rows(last, gathered)
        for ours, theirs in zip(rows_of(gathered), rows_of(whole.slice(start, 700)), strict=True):
            assert same_bits(ours[:, 700 - theirs.shape[1] :], theirs)
        assert last.stop == 700 and last.states.keys() == whole.states.keys()


def test_chunks_before_the_start_are_not_even_fetched(stored, monkeypatch):
    (store, whole), fetched, fetch = stored("llama", "linear"), [], restoration.fetch_frame
    monkeypatch.setattr(
        restoration, "fetch_frame", lambda storage, entry: fetched.append(entry.start) or fetch(storage, entry)
    )
    assert len(store.get(whole.tokens, start=600)) == 100 and fetched == [512]


@pytest.mark.parametrize("rung", ["fast", "linear", "linear@2"])
@pytest.mark.parametrize("order", [(0, 1, 2), (1, 0, 2), (0, 2, 1)], ids=["heads", "tokens", "transposed"])
def test_any_strides_are_filled(stored, rung, order):
    store, whole = stored("llama", rung)
    into = blank(whole).map(lambda part: part.permute(order).contiguous().permute(order))
    store.get(whole.tokens, into=into)
    assert all(map(same_bits, rows_of(into), rows_of(whole)))
    blob, into = (
        store.codec.compress(whole),
        blank(whole).map(lambda part: part.permute(order).contiguous().permute(order)),
    )
    assert store.codec.decompress(blob, start=9, stop=600, into=into).same_bits(
        store.codec.decompress(blob).slice(9, 600)
    )
    assert all((as_integers(part[:, 600:]) == 85).all() for part in rows_of(into))


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda kv: kv.slice(0, 600), "has positions 0 to 600"),
        (lambda kv: KVCache(kv.tokens, kv.keys[:2], kv.values[:2]), "2 layers with rows, not 3"),
        (lambda kv: kv.map(lambda part: part[:1]), "needs"),
        (lambda kv: kv.map(lambda part: part[:, :1].expand_as(part)), "expanded"),
        (lambda kv: kv.keys, "`into` is a"),
    ],
)
def test_memory_that_does_not_fit_is_the_callers_mistake_and_deletes_nothing(stored, spoil, cause):
    store, whole = stored("llama", "fast")
    with pytest.raises(UsageError, match=cause):
        store.get(whole.tokens, into=spoil(blank(whole)))
    assert store.get(whole.tokens).same_bits(whole)


@pytest.mark.parametrize("start", [-1, 701, 1.5])
def test_an_impossible_start_is_named(stored, start):
    store, whole = stored("llama", "fast")
    with pytest.raises(UsageError, match="from 0 to 700"):
        store.get(whole.tokens, start=start)


@pytest.mark.parametrize("how", ["into", "stream"])
def test_damage_ends_them_early(zoo, tmp_path, how):
    store, kv = Store(tmp_path / "kv", Codec("fast")), zoo.cache(700)
    store.put(kv)
    connect(tmp_path / "kv").upload("chunks/" + entries(tmp_path / "kv")[2].blob, b"rot")
    into = blank(kv)
    with pytest.warns(StoreWarning, match="from 512 on"):
        pieces = [store.get(kv.tokens, start=9, into=into)] if how == "into" else store.stream(kv.tokens, start=9)
        stop = max(piece.stop for piece in pieces if piece.same_bits(kv.slice(piece.start, piece.stop)))
    assert stop == 512
