"""Raw caches as safetensors: `tokens`, then `keys.N` and `values.N`, or whatever parts each layer has."""

import json
from collections.abc import Sequence
from pathlib import Path

from kvdelta.arrays import Array
from kvdelta.errors import CacheError
from kvdelta.format import records
from kvdelta.format.contents import Contents, TensorSpec
from kvdelta.io import files, tensorfile
from kvdelta.io.mapped import Maps

KEY = "kvdelta.cache"
_SAFETENSORS_DTYPES = {dtype: name for name, dtype in tensorfile.DTYPES.items()}
_REMEDY = (
    "A raw cache is a safetensors file with `tokens`, `keys.0`, `values.0` and so on; `kvdelta prefill` writes one."
)


def write(path: Path, contents: Contents, tokens: Array, tensors: Sequence[Array], overwrite: bool) -> None:
    named = {"tokens": tokens} | {slot.name: tensor for slot, tensor in zip(contents.slots, tensors, strict=True)}
    with files.atomic_path(path, overwrite) as temporary:
        tensorfile.write(temporary, named, {KEY: records.to_json(contents)})


def read(path: Path, maps: Maps | None = None) -> tuple[Contents | None, Array, list[Array]]:
    """Return a raw cache file's description, its tokens and its tensors.

    A file from another program may have no description. The tensors are then each layer's keys and values.
    """
    with tensorfile.opened(path, CacheError, _REMEDY) as file:
        tensors, described = file.arrays(maps), file.metadata.get(KEY)
        contents = None if described is None else records.from_json(Contents, described)
        if contents:
            wanted = [slot.name for slot in contents.slots]
        else:
            wanted = [f"{part}.{layer}" for layer in range(len(tensors) // 2) for part in ("keys", "values")]
        if mismatched := sorted(set(tensors) ^ {"tokens", *wanted}):
            raise ValueError(f"tensor {mismatched[0]!r} is {'unexpected' if mismatched[0] in tensors else 'missing'}")
        return contents, tensors["tokens"], [tensors[name] for name in wanted]


def offsets(slots: Sequence[TensorSpec]) -> list[int]:
    """Return the offset of each tensor. Wider dtypes go first, so that all are aligned with no gaps."""
    found, at = [0] * len(slots), 0
    for index in sorted(range(len(slots)), key=lambda index: -slots[index].dtype.itemsize):
        found[index], at = at, at + slots[index].nbytes
    return found


def opening(contents: Contents, tokens: Array) -> bytes:
    """Return the bytes of a file that come before the cache's tensors: the safetensors header and the tokens.

    The safetensors library writes only tensors that are already in memory, so it cannot stream a cache to a file.
    """
    described: dict[str, object] = {
        "__metadata__": {KEY: records.to_json(contents)},
        "tokens": {"dtype": "I64", "shape": [len(tokens)], "data_offsets": [0, tokens.nbytes]},
    }
    for slot, at in zip(contents.slots, offsets(contents.slots), strict=True):
        dtype, start = _SAFETENSORS_DTYPES[slot.dtype], tokens.nbytes + at
        described[slot.name] = {"dtype": dtype, "shape": slot.shape, "data_offsets": [start, start + slot.nbytes]}
    text = json.dumps(described).encode()
    text += b" " * (-len(text) % 8)
    return len(text).to_bytes(8, "little") + text + tokens.tobytes()
