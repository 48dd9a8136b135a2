"""safetensors files taken apart, changed, and written again with sound offsets."""

import json
import math

from fuzz import mutations

_FORMS = {"F32": "f", "I64": "q", "I32": "i", "I16": "h", "I8": "b", "BF16": "H", "F16": "H", "F8_E4M3": "B"}
_FORMS |= {"F8_E5M2": "B", "U8": "B", "U32": "I", "U64": "Q", "F64": "Q", "BOOL": "B"}
_SIZES = {"f": 4, "q": 8, "i": 4, "h": 2, "b": 1}


class Mutator:
    def __init__(self, paths, key):
        """`key` names the metadata entry that holds a JSON record."""
        self._key, self._files = key, {path: _read(path.read_bytes()) for path in paths}
        self._json = mutations.Json(json.loads(metadata[key]) for metadata, _ in self._files.values())

    def __call__(self, chance, path):
        metadata, tensors = map(dict, self._files[path])
        if chance.random() < 0.35:
            metadata[self._key] = json.dumps(self._json(chance, json.loads(metadata[self._key])))
        elif chance.random() < 0.05:
            metadata[chance.choice(list(metadata))] = chance.choice(("", "0", "2", "-1", "null", "[" * 5000))
        else:
            for _ in range(chance.choice((1, 1, 2, 4))):
                _change(chance, tensors)
        if chance.random() < 0.05:
            del metadata[chance.choice(list(metadata))]
        blob = _write(metadata, tensors)
        return mutations.splice(chance, blob) if chance.random() < 0.1 else blob


def _change(chance, tensors):
    name, kind = chance.choice(list(tensors)), chance.randrange(10)
    dtype, shape, data = tensors[name]
    if kind == 0:
        del tensors[name]
    elif kind == 1:
        tensors[name] = chance.choice(list(tensors.values()))
    elif kind < 4:
        dtype, shape = chance.choice(list(_FORMS)) if kind == 2 else dtype, list(shape)
        if kind == 3 and shape:
            at = chance.randrange(len(shape))
            shape[at : at + 1] = chance.choice(
                ([], [0], [1, shape[at]], [shape[at] + 1], [2 * shape[at]], [shape[at] // 2])
            )
        size = math.prod(shape) * _SIZES[_FORMS[dtype].lower()]
        tensors[name] = dtype, shape, (data * 8).ljust(size, b"\0")[:size]
    else:
        tensors[name] = dtype, shape, mutations.spoil(chance, data, _FORMS[dtype])


def _read(blob):
    body = 8 + int.from_bytes(blob[:8], "little")
    header = json.loads(blob[8:body])
    metadata = dict(sorted(header.pop("__metadata__").items()))
    return metadata, {k: (v["dtype"], v["shape"], blob[body:][slice(*v["data_offsets"])]) for k, v in header.items()}


def _write(metadata, tensors):
    header, at = {"__metadata__": metadata}, 0
    for name, (dtype, shape, data) in tensors.items():
        header[name] = {"dtype": dtype, "shape": shape, "data_offsets": [at, at := at + len(data)]}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    return len(text).to_bytes(8, "little") + text + b"".join(data for *_, data in tensors.values())
