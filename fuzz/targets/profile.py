"""Profiles, each under its own digest. One that a codec compresses with must also restore, and without loss."""

import contextlib
import hashlib
import os
import tempfile
from unittest import mock

from goldens import GOLDEN, REFERENCE, RUNGS, profile_path, raw_path, sequential_paths

from fuzz import seeds, tensorfiles
from kvdelta import Codec, KVCache, KVDeltaError
from kvdelta.io import files
from kvdelta.predictors.rung import Rung
from kvdelta.profiles import profile


class Target:
    def __init__(self, chance):
        self._rungs = [(Rung.parse(text), profile_path(text)) for text in RUNGS if profile_path(text)]
        self._rungs += [(Rung.parse("sequential@2"), scanning := sequential_paths("steps")[0])] * 2
        self._mutate = tensorfiles.Mutator([*sorted(GOLDEN.glob("*.profile")), scanning], "kvdelta.profile")
        self._caches = [
            (
                KVCache.load(raw_path(dtype)).slice(0, 14 if dtype == "bf16" else 6),
                KVCache.load(raw_path(dtype, REFERENCE)),
            )
            for dtype in ("bf16", "bf16", "fp32", "fp8_e4m3")
        ]
        for text in RUNGS:  # What is derived from the checkpoint is then cached, whichever input comes first.
            seeds.codec_on(seeds.BACKENDS[-1], text)
        for found in profile.installed():
            found.path.unlink()

    def __call__(self, chance):
        (rung, sound), (kv, reference) = chance.choice(self._rungs), chance.choice(self._caches)
        blob = self._mutate(chance, sound)
        with _home(fresh=chance.random() < 0.1):
            path = files.make_folder(profile.folder()) / f"{hashlib.sha256(blob).hexdigest()}.safetensors"
            path.write_bytes(blob)
            try:
                codec = Codec.on_rung(seeds.MODEL, rung, path.stem)
                _round_trip(codec, kv, reference if rung.predictor == "sibling" else None)
            finally:
                path.unlink()
        return True


@contextlib.contextmanager
def _home(fresh):
    """Use an empty data folder if `fresh`, so that the weights are derived again as the mutated profile directs."""
    with tempfile.TemporaryDirectory() as empty, mock.patch.dict(os.environ, {"KVDELTA_HOME": empty} if fresh else {}):
        yield


def _round_trip(codec, kv, reference):
    blob = codec.compress(kv, reference=reference)
    try:
        restored = codec.decompress(blob, reference=reference)
    except KVDeltaError as error:
        raise AssertionError("It wrote a frame that it cannot read.") from error
    assert restored.tokens.tolist() == kv.tokens.tolist() and (restored.provenance != "exact" or restored.same_bits(kv))
