"""From file to file."""

import signal

import pytest
import torch
from support import random_elements

from kvdelta import Codec, KVCache
from kvdelta.io.mapped import Maps
from kvdelta.kernels.elements import FORMATS


@pytest.mark.parametrize("name", FORMATS)
@pytest.mark.parametrize("count", [0, 3000])
def test_a_streamed_frame_is_the_one_that_the_library_writes(run, tmp_path, name, count):
    keys, values = (
        [random_elements((2, rows, 5), FORMATS[name].dtype) for rows in (count, count // 3)] for _ in range(2)
    )
    kv = KVCache(torch.arange(count), keys, values, windows=[None, 1001])
    kv.save("raw")
    assert run("compress", "raw", "-p", "static").code == run("decompress", "raw.kvd").code == 0
    assert (tmp_path / "raw.kvd").read_bytes() == Codec().compress(kv)
    assert KVCache.load("raw.safetensors").same_bits(kv)


@pytest.mark.parametrize("options", [["--bits", 2], ["-p", "replay"], ["-p", "sibling", "--reference", "other"]])
def test_every_kind_of_frame_comes_back_as_the_library_restores_it(run, zoo, tmp_path, options):
    zoo.codec("linear@2"), zoo.codec("replay"), zoo.codec("sibling")
    zoo.cache(90).save("raw"), zoo.cache(70).save("other")
    assert run("compress", "raw", "-m", zoo.folder("llama"), *options).code == 0
    expected = Codec().decompress((tmp_path / "raw.kvd").read_bytes(), reference=zoo.cache(70))
    assert "--bits" not in options or run("inspect", "raw.kvd", "--json").json()["predictor"] == "linear"
    assert run("decompress", "raw.kvd", *options[2:], "--json").json()["provenance"] == expected.provenance
    assert KVCache.load("raw.safetensors").same_bits(expected)


@pytest.mark.usefixtures("interruptible")
@pytest.mark.parametrize("command", [("compress", "raw", "-p", "static"), ("decompress", "frame")])
def test_ctrl_c_leaves_no_partial_output(run, zoo, tmp_path, monkeypatch, command):
    zoo.cache(600).save("raw")
    (tmp_path / "frame").write_bytes(Codec().compress(zoo.cache(600)))
    monkeypatch.setattr(Maps, "release", lambda _: signal.raise_signal(signal.SIGINT))
    assert run(*command).code == 130 and sorted(path.name for path in tmp_path.iterdir()) == ["frame", "raw"]


def test_a_frame_that_is_damaged_near_its_end_leaves_no_output(run, zoo, tmp_path):
    blob = bytearray(Codec().compress(zoo.cache(1500)))
    blob[-100] ^= 1
    (tmp_path / "frame").write_bytes(blob)
    assert "damaged" in run("decompress", "frame").error and [path.name for path in tmp_path.iterdir()] == ["frame"]
