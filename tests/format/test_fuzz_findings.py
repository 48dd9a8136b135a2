"""Faults that fuzzing found, and others of their kinds. Each was once a crash, or an allocation beyond the limits."""

import json
import shutil

import pytest
import torch
from goldens import GOLDEN, LATER, LATER_CHECKPOINTS, frame_path, open_codec, raw_path, turns
from support import rewrite

from kvdelta import Codec, KVCache, LimitError, ProfileError, Store
from kvdelta.format import limits
from kvdelta.io import tensorfile
from kvdelta.store.backends import connect
from kvdelta.store.entry import Entry

KEY = "kvdelta.profile"


@pytest.fixture
def altered(tmp_path, new_home):
    """Opens a codec on a golden profile whose record or tensors were changed, on a machine with nothing cached."""
    new_home()

    def altered(fit, change):
        with tensorfile.opened(GOLDEN / f"{fit}.profile", ProfileError, "") as file:
            metadata, tensors = file.metadata, file.arrays()
        info = json.loads(metadata[KEY])
        change(info, tensors)
        tensorfile.write(path := tmp_path / "altered", tensors, metadata | {KEY: json.dumps(info)})
        return Codec.on_rung(GOLDEN / "model", fit, path)

    return altered


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        (lambda info, _: info["shapes"][0].update(key_dim=2**63), LimitError, "channels in a layer"),
        (lambda info, _: info["shapes"][0].update(key_dim=-8, key_heads=-2), ProfileError, "impossible"),
        (lambda info, _: info.update(shapes=[info["shapes"][0] | {"times": 1}] * 1025), LimitError, "layers"),
        (lambda info, _: info.update(shapes=[]), ProfileError, "no layers"),
        (lambda info, _: info["model"].update(vocabulary=2**64), LimitError, "vocabulary"),
        (lambda info, _: info["model"].update(vocabulary=-(2**64)), ProfileError, "impossible"),
    ],
)
def test_a_profile_keeps_to_the_limits(altered, change, error, message):
    with pytest.raises(error, match=message):
        altered("linear", change)


def test_a_window_too_large_for_a_kernel_is_full_attention(altered):
    codec, kv = (
        altered("replay", lambda info, _: info["network"].update(windows=[2**64] * 3)),
        KVCache.load(raw_path("bf16")),
    )
    assert torch.equal(codec.decompress(codec.compress(kv)).tokens, kv.tokens)


def test_a_network_cannot_be_deeper_than_its_model(altered):
    def deepen(info, tensors):
        info["network"]["windows"].append(0)

    with pytest.raises(ProfileError, match="layers that the model lacks"):
        altered("replay", deepen)


def test_a_drafts_rope_must_fit_its_heads(altered):
    def widen(info, tensors):
        tensors["rope.frequencies"] = tensors["rope.frequencies"].repeat(2)

    with pytest.raises(ProfileError, match="RoPE does not fit"):
        altered("draft", widen).compress(KVCache.load(raw_path("bf16")))


def test_a_tiny_replay_frame_is_held_to_memory_before_its_tokens_are_decoded(monkeypatch):
    blob = rewrite(
        frame_path("bf16", "replay").read_bytes(),
        lambda header: header["contents"].update(stop=limits.MAX_TOKENS),
        lambda chunks: [chunks[0]._replace(stop=limits.MAX_TOKENS)],
    )
    codec = open_codec("replay")
    monkeypatch.setattr(limits, "_total_memory", lambda: 2**30)
    with pytest.raises(LimitError, match=r"Replaying this frame needs 6\.4 GB"):
        codec.decompress(blob)


@pytest.mark.filterwarnings("ignore::kvdelta.StoreWarning")
@pytest.mark.parametrize(
    "change", [{"used": "now"}, {"links": [[5]]}, {"start": -1}, {"lacks": []}, {"tokens": bytes(5)}], ids=str
)
def test_an_entry_that_is_wrong_behind_its_checksum_is_a_miss(tmp_path, change):
    location, tokens = shutil.copytree(LATER / "store", tmp_path / "store"), turns(LATER_CHECKPOINTS[-1]).tokens
    assert len(Store(location, Codec("fast")).get(tokens)) == len(tokens)
    backend = connect(location)
    for name, record in list(backend.scan("entries/")):
        backend.swap(name, record, Entry.from_record(record)._replace(**change).to_record())
    assert Store(location, Codec("fast")).get(tokens) is None


def test_an_entry_without_an_id_is_not_taken_for_every_roots_parent(tmp_path):
    backend = connect(location := shutil.copytree(LATER / "store", tmp_path / "store"))
    before, records = Store(location).stats(), dict(backend.scan("entries/"))
    name = next(name for name, record in records.items() if Entry.from_record(record).parent_key)
    backend.swap(name, records[name], Entry.from_record(records[name])._replace(id="").to_record())
    assert 0 < Store(location).stats().stored_tokens < before.stored_tokens


def test_a_tensor_at_an_odd_byte_is_aligned_for_the_kernels(tmp_path):
    odd = {"dtype": "I32", "shape": [1], "data_offsets": [1, 5]}
    header = json.dumps({"byte": {"dtype": "U8", "shape": [1], "data_offsets": [0, 1]}, "odd": odd}).ljust(160).encode()
    (path := tmp_path / "file").write_bytes(len(header).to_bytes(8, "little") + header + bytes([0, 7, 0, 0, 0]))
    with tensorfile.opened(path, ProfileError, "") as file:
        tensor = file.arrays()["odd"]
    assert tensor.tolist() == [7] and tensor.flags.aligned
