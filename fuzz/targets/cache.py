"""Raw cache files, read as the command line reads them. One that loads must compress and restore."""

from goldens import raw_path

from fuzz import tensorfiles
from kvdelta import Codec
from kvdelta.cache.kvcache import map_file
from kvdelta.format import cachefile
from kvdelta.io import files
from kvdelta.io.mapped import Maps
from kvdelta.kernels.elements import FORMATS


class Target:
    def __init__(self, chance):
        self._paths, self._codec = [raw_path(dtype) for dtype in FORMATS], Codec()
        self._mutate = tensorfiles.Mutator(self._paths, cachefile.KEY)

    def __call__(self, chance):
        path = files.data_folder() / "mutated"
        path.unlink(missing_ok=True)
        path.write_bytes(self._mutate(chance, chance.choice(self._paths)))
        kv = map_file(Maps(), path)
        if chance.random() < 0.2:
            assert self._codec.decompress(self._codec.compress(kv)).same_bits(kv)
        return True
