"""A GGUF's metadata, as the proxy, a fit and `plan` each read it."""

import ggufs

from fuzz import mutations
from kvdelta.engines.llamacpp.weights import Geometry
from kvdelta.io import files
from kvdelta.models import gguf_config
from kvdelta.models.geometry import read_geometry

_SETTINGS = 900  # They come first, before the tokenizer.


class Target:
    def __init__(self, chance):
        self._path = files.make_folder(files.data_folder()) / "fuzzed.gguf"
        self._seeds = [ggufs.tiny(kind, self._path).read_bytes() for kind in ggufs.KINDS]

    def __call__(self, chance):
        blob = chance.choice(self._seeds)
        if chance.random() < 0.15:
            blob = mutations.splice(chance, blob[:_SETTINGS]) + blob[_SETTINGS:]
        else:  # A setting's value, which follows its type.
            at = chance.choice([at for at in range(_SETTINGS) if blob[at - 4 : at] in (b"\4\0\0\0", b"\6\0\0\0")])
            blob = blob[:at] + mutations.spoil(chance, blob[at : at + 4], "I") + blob[at + 4 :]
        self._path.write_bytes(blob)
        chance.choice((gguf_config.from_gguf, Geometry.read, lambda path: read_geometry(str(path))))(self._path)
        return True
