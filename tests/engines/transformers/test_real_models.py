"""Pretrained models, with a short calibration. The ceilings are looser than the full calibration's figures."""

import io
import re
import shlex

import goldens
import pytest
import torch
from support import bits_per_value, kvdelta_command, next_logits, same_bits, threads

import kvdelta
from kvdelta import Codec, kernels
from kvdelta.models.model import Model
from kvdelta.tools import texts

pytestmark = pytest.mark.real_model

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"


@pytest.fixture(scope="module")
def smol(home):
    source = Model(NAME)
    for predictor in ("linear", "draft"):
        kvdelta.calibrate(NAME, predictor, tokens=4096, progress=False)
    tokens = texts.read_tokens(source, None)
    return source.loaded, tokens, kvdelta.prefill(source.loaded, tokens[:512])


@pytest.mark.parametrize(("predictor", "ceiling"), [("static", 10.5), ("linear", 8.6), ("draft", 3.8)])
def test_size_and_continuation(smol, predictor, ceiling):
    (model, tokens, kv), codec = smol, Codec.from_pretrained(NAME, predictor)
    blob = codec.compress(kv)
    restored = codec.decompress(blob)
    assert restored.same_bits(kv) and bits_per_value(blob, kv) < ceiling
    assert same_bits(*(next_logits(model, cache.to_transformers(), tokens[512:516]) for cache in (restored, kv)))


def test_a_native_fp8_cache(smol):
    kv, codec = kvdelta.prefill(smol[0], smol[1][:512], fp8=torch.float8_e4m3fn), Codec.from_pretrained(NAME, "draft")
    blob = codec.compress(kv)
    assert codec.decompress(blob).same_bits(kv) and bits_per_value(blob, kv) < 1.8


@pytest.mark.parametrize("predictor", ["linear", "draft"])
def test_every_back_end_agrees(smol, monkeypatch, predictor):
    kv = smol[2].prefix(20)
    with threads(2):
        blob = Codec.from_pretrained(NAME, predictor).compress(kv)
    for name in kernels.available():
        monkeypatch.setenv("KVDELTA_KERNELS", name)
        with threads(1):
            codec = Codec.from_pretrained(NAME, predictor)
            assert codec.decompress(blob).same_bits(kv) and codec.compress(kv) == blob


def test_another_process_restores_it(smol, tmp_path):
    smol[2].save(tmp_path / "raw")
    (tmp_path / "frame").write_bytes(Codec.from_pretrained(NAME, "draft").compress(smol[2]))
    assert kvdelta_command("verify", tmp_path / "frame", "--against", tmp_path / "raw").returncode == 0


def test_the_readmes_examples(smol, run, tmp_path, monkeypatch):
    readme = (goldens.ROOT / "README.md").read_text()
    (program,) = re.findall(r"```python\n(.*?)```", readme, re.DOTALL)
    exec(program, names := {})
    assert names["again"].reused_tokens > 0

    (tmp_path / "notes.txt").write_text("The ferry leaves at nine, unless the wind is from the west.")
    monkeypatch.setattr("sys.stdin", io.StringIO("Answer in one word: what colour is grass?\n"))
    commands = "".join(re.findall(r"```sh\n(kvdelta .*?)```", readme, re.DOTALL)).splitlines()
    commands = [line for line in commands if not line.startswith("kvdelta serve")]  # It is run in test_serve.py.
    outcomes = [run(*shlex.split(line)[1:]) for line in commands]
    assert [outcome.code for outcome in outcomes] == [0] * 5
    assert "grass" in outcomes[-1].out.lower()
