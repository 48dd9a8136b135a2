"""Frames, profiles and stores that were written once must open for ever, on every back end."""

import shutil

import pytest
import torch
from goldens import (
    GOLDEN,
    LATER,
    LATER_CHECKPOINTS,
    LATER_RUNGS,
    REFERENCE,
    SEQUENTIAL_FRAMES,
    STORED,
    frame_path,
    frames,
    later_codec,
    later_paths,
    open_codec,
    raw_path,
    retired_paths,
    sequential_codec,
    sequential_paths,
    turns,
)
from stores import entries

from kvdelta import Codec, KVCache, Store, kernels
from kvdelta.format.frame import Frame
from kvdelta.predictors.registry import PREDICTORS, QUANTISERS
from kvdelta.profiles import profile
from kvdelta.store.backends import connect
from kvdelta.store.index.records import unseal


@pytest.fixture(scope="module")
def golden_home(tmp_path_factory):
    return tmp_path_factory.mktemp("golden")


@pytest.fixture(autouse=True, params=kernels.available())
def backend(request, monkeypatch, golden_home):
    monkeypatch.setenv("KVDELTA_HOME", str(golden_home))
    monkeypatch.setenv("KVDELTA_KERNELS", request.param)
    return request.param


def test_every_predictor_and_quantiser_has_frames():
    paths = [*(frame_path(*case) for case in frames()), *(each[2] for each in retired_paths())]
    paths += [sequential_paths(name)[2] for name in SEQUENTIAL_FRAMES]
    assert set(GOLDEN.glob("*.kvd")) == {path for path in paths if path.parent == GOLDEN}
    used = [Frame(path.read_bytes()).header.prediction for path in paths]
    assert {each.predictor for each in used} == {name for name, method in PREDICTORS.items() if not method.written_as}
    assert {each.quantiser for each in used} == {None, *QUANTISERS}


@pytest.mark.parametrize(("dtype", "rung"), frames())
@pytest.mark.usefixtures("quantising_anything")
def test_golden_frames_decode_and_are_written_again(backend, dtype, rung):
    """A lossy frame is checked by the digest that it holds of its decoded rows."""
    blob, kv, codec = frame_path(dtype, rung).read_bytes(), KVCache.load(raw_path(dtype)), open_codec(rung)
    reference = KVCache.load(raw_path(dtype, REFERENCE)) if rung == "sibling" else None
    restored = codec.decompress(blob, reference=reference)
    assert torch.equal(restored.tokens, kv.tokens) and restored.provenance == codec.rung.provenance
    assert restored.same_bits(kv) == (codec.rung.provenance == "exact")
    if backend != "reference" or dtype == "bf16":  # It is slow.
        assert Frame(codec.compress(kv, reference=reference)).chunks() == Frame(blob).chunks()
    assert reference is None or any(chunk.reference_at is not None for chunk in Frame(blob).chunks())


@pytest.mark.parametrize(("saved", "raw", "path"), retired_paths(), ids=lambda path: path.name)
def test_golden_frames_that_are_no_longer_written_decode(saved, raw, path):
    profile.install(saved)
    restored = Codec().decompress(path.read_bytes())
    assert restored.provenance == "lossy" and restored.shapes == KVCache.load(raw).shapes


def test_the_golden_slot_archive_gives_its_slot_file(run):
    open_codec("linear")
    assert run("verify", GOLDEN / "slot.kvs", "--against", GOLDEN / "slot.bin", "-m", GOLDEN / "model").code == 0


@pytest.mark.filterwarnings("error::kvdelta.StoreWarning")
def test_the_golden_store_opens_whole_with_its_own_profiles(tmp_path, new_home):
    new_home()
    with Store(shutil.copytree(GOLDEN / "store", tmp_path / "store"), open_codec("static")) as store:
        for index, (rung, tokens) in enumerate(STORED):
            expected = KVCache.load(raw_path("bf16", f"stored-{index}"))
            found = store.get(tokens, provenance=expected.provenance)
            if rung == "replay":  # The model's own arithmetic differs from machine to machine.
                torch.testing.assert_close(found.values, expected.values, atol=0.05, rtol=0)
            else:
                assert found.same_bits(expected)
        assert any(branch.group for branch in store.branches())
        assert store.stats().ladder == ("draft", "linear@1") and not store.verify()


@pytest.mark.filterwarnings("error::kvdelta.StoreWarning")
@pytest.mark.parametrize("rung", ["draft", "linear", "fast"])
def test_the_golden_store_can_be_extended_and_is_then_of_version_3(tmp_path, rung):
    old = KVCache.load(raw_path("bf16", "stored-1"))
    longer = KVCache(
        [*old.tokens.tolist(), 5], *([torch.cat([x, x[:, :1]], 1) for x in parts] for parts in (old.keys, old.values))
    )
    with Store(shutil.copytree(GOLDEN / "store", tmp_path / "store"), open_codec(rung)) as store:
        assert store.put(longer).new_tokens == 1 and store.get(longer.tokens).same_bits(longer)
    assert unseal(connect(tmp_path / "store").read("settings"))[0][0] == 3


@pytest.mark.parametrize("name", LATER_RUNGS)
def test_golden_frames_of_version_2_decode_and_are_written_again(name):
    (_, raw, path), codec = later_paths(name), later_codec(name)
    blob, kv = path.read_bytes(), KVCache.load(raw)
    assert codec.decompress(blob).same_bits(kv) and Frame(codec.compress(kv)).chunks() == Frame(blob).chunks()
    assert name != "cut" or Frame(blob).chunk(0).streams[0][0] & 0x7F == 33  # Which marks a cut stream.


@pytest.mark.parametrize("name", SEQUENTIAL_FRAMES)
def test_golden_frames_of_version_3_decode_and_are_written_again(name):
    """Each is checked by the digests that it holds of its decoded rows."""
    (_, raw, path), codec = sequential_paths(name), sequential_codec(name)
    blob, kv = path.read_bytes(), KVCache.load(raw)
    assert Frame(blob).version == 3 and codec.decompress(blob).provenance == "lossy"
    assert Frame(codec.compress(kv)).chunks() == Frame(blob).chunks()


def test_the_golden_archive_of_a_quantised_slot_gives_its_slot_file(run):
    assert (LATER / "slot.kvs").read_bytes()[8] == 2
    assert run("verify", LATER / "slot.kvs", "--against", LATER / "slot.bin").code == 0


@pytest.mark.filterwarnings("error::kvdelta.StoreWarning")
def test_the_golden_store_of_version_2_opens_whole(tmp_path, new_home):
    new_home()
    with Store(folder := shutil.copytree(LATER / "store", tmp_path / "store"), Codec("auto")) as store:
        assert all(store.get(turns(stop).tokens).same_bits(turns(stop)) for stop in LATER_CHECKPOINTS)
        learnt, other = KVCache.load(LATER / "learnt.safetensors"), store.in_namespace("learnt")
        assert other.get(learnt.tokens).same_bits(learnt) and other.choices() and not store.verify()
    held = list(entries(folder))
    assert any(x.links for x in held) and any(x.is_pinned for x in held) and {x.rung for x in held} > {"fast"}
