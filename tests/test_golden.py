"""Frames and profiles that were written once must decode for ever, on every back end."""

from pathlib import Path

import pytest

from kvdelta import Codec, KVCache, kernels, profile
from kvdelta.frame import Frame

GOLDEN = Path(__file__).parent / "golden"
FRAMES = sorted(GOLDEN.glob("*.kvd"))


def test_they_are_all_there():
    assert len(FRAMES) == 25


@pytest.mark.parametrize("backend", kernels.available())
@pytest.mark.parametrize("path", FRAMES, ids=lambda path: path.stem)
def test_golden_frames_decode_and_are_written_again(new_home, monkeypatch, backend, path):
    new_home()
    monkeypatch.setenv("KVDELTA_KERNELS", backend)
    blob, kv = path.read_bytes(), KVCache.load(GOLDEN / f"{path.name.partition('.')[0]}.safetensors")
    prediction = Frame(blob).header.prediction
    if prediction.profile:
        profile.install(GOLDEN / f"{prediction.predictor}.profile")
    codec = Codec.from_pretrained(
        GOLDEN / "model", prediction.predictor, profile=prediction.profile, window=prediction.window
    )
    assert codec.decompress(blob).same_bits(kv)
    assert Frame(codec.compress(kv)).chunks() == Frame(blob).chunks()
