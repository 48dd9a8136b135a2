"""safetensors files, with failures turned into kvdelta's errors."""

import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import safetensors
import safetensors.numpy

from kvdelta import arrays
from kvdelta.arrays import BF16, FP8_E4M3, FP8_E5M2, Array, DType
from kvdelta.errors import KVDeltaError, UsageError
from kvdelta.io import files
from kvdelta.io.mapped import Maps, array_at

DTYPES: dict[str, DType] = {
    "BF16": BF16,
    "F8_E4M3": FP8_E4M3,
    "F8_E5M2": FP8_E5M2,
    **{f"F{8 * size}": np.dtype(f"f{size}") for size in (2, 4, 8)},
    **{f"{kind.upper()}{8 * size}": np.dtype(f"{kind}{size}") for kind in "iu" for size in (1, 2, 4, 8)},
}


class TensorFile:
    """A file whose header safetensors has accepted. Its own NumPy reader copies every tensor, and knows no FP8."""

    def __init__(self, path: Path) -> None:
        self._path = path
        with safetensors.safe_open(path, "numpy") as file:
            self.metadata: dict[str, str] = file.metadata() or {}

    def arrays(self, maps: Maps | None = None) -> dict[str, Array]:
        """Map every tensor, in `maps` if given. One that is not aligned is copied, since the kernels need that."""
        data = (maps or Maps()).read(self._path)
        body = 8 + int.from_bytes(data[:8], "little")
        found = {}
        for name, entry in json.loads(bytes(data[8:body])).items():
            if name == "__metadata__":
                continue
            if entry["dtype"] not in DTYPES:
                raise ValueError(f"tensor {name!r} is {entry['dtype']}")
            x = array_at(data, body + entry["data_offsets"][0], DTYPES[entry["dtype"]], *entry["shape"])
            found[name] = x if x.flags.aligned else x.copy()
        return found


@contextmanager
def opened(path: Path, error: type[KVDeltaError], remedy: str) -> Iterator[TensorFile]:
    """Open a safetensors file. Damage, or a `ValueError` in the block, raises `error` with `remedy`."""
    with files.reporting("read", path):
        path.open("rb").close()  # safetensors does not say why a file cannot be opened.
        try:
            yield TensorFile(path)
        except (safetensors.SafetensorError, ValueError) as cause:
            raise error(f"{path} is damaged or of another kind ({cause}). {remedy}") from cause


def write(path: Path, tensors: Mapping[str, Array], metadata: dict[str, str] | None = None) -> None:
    # safetensors writes the bytes at an array's address, whatever its strides.
    dense = {name: arrays.contiguous(arrays.to_host(x)) for name, x in tensors.items()}
    try:
        safetensors.numpy.save_file(dense, path, metadata)
    except safetensors.SafetensorError as cause:
        raise UsageError(f"Cannot write in {path.parent}: {cause}. Check its permissions and free space.") from cause
