"""Files as memory, so that a cache of any size passes through a fixed amount of it."""

import itertools
import json
import mmap
import os
from pathlib import Path

import torch
from torch import Tensor

from kvdelta import cachefile, files, records
from kvdelta.cache import KVCache
from kvdelta.contents import Contents
from kvdelta.digests import parts_of

_DTYPES = {"bf16": "BF16", "fp16": "F16", "fp32": "F32", "fp8_e4m3": "F8_E4M3", "fp8_e5m2": "F8_E5M2"}


class Maps:
    """The files that one job has mapped. `release` gives their pages back; they are read again when next touched."""

    def __init__(self) -> None:
        self._maps: list[mmap.mmap] = []

    def release(self) -> None:
        for mapped in self._maps if hasattr(mmap, "MADV_DONTNEED") else ():
            mapped.madvise(mmap.MADV_DONTNEED)

    def read(self, path: Path) -> memoryview:
        """It is writable only because torch insists. Nothing written would reach the file."""
        with files.reporting("read", path), path.open("rb") as file:
            if not os.fstat(file.fileno()).st_size:  # Empty, or a pipe.
                return memoryview(bytearray(file.read()))
            self._maps.append(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY))
        return memoryview(self._maps[-1])

    def read_cache(self, path: Path) -> KVCache:
        checked, data = cachefile.load(path), self.read(path)
        body = 8 + int.from_bytes(data[:8], "little")
        described = json.loads(bytes(data[8:body]))
        parts = [
            tensor_at(data, body + described[name]["data_offsets"][0], part.dtype, *part.shape)
            for name, part in zip(cachefile.names(len(checked.keys)), parts_of(checked), strict=True)
        ]
        return Contents.of(checked).assemble(checked.tokens.clone(), parts)

    def create_cache(self, path: Path, contents: Contents, tokens: Tensor) -> KVCache:
        """A raw cache file whose rows are unset.

        Its space is taken now, since a mapped write cannot report a full disk.
        """
        shapes, size = contents.tensor_shapes(), contents.nbytes // max(contents.numel, 1)
        ends = itertools.accumulate((heads * rows * dim * size for heads, rows, dim in shapes), initial=tokens.nbytes)
        described: dict[str, object] = {
            "__metadata__": {cachefile.KEY: records.to_json(contents)},
            "tokens": {"dtype": "I64", "shape": [len(tokens)], "data_offsets": [0, tokens.nbytes]},
        }
        for name, shape, offsets in zip(
            cachefile.names(len(contents.layers)), shapes, itertools.pairwise(ends), strict=True
        ):
            described[name] = {"dtype": _DTYPES[contents.dtype], "shape": shape, "data_offsets": offsets}
        text = json.dumps(described).encode()
        text += b" " * (-len(text) % 8)
        with files.reporting("write", path), path.open("wb+") as file:
            body = file.write(len(text).to_bytes(8, "little") + text + tokens.numpy().tobytes())
            file.flush()
            if hasattr(os, "posix_fallocate"):
                os.posix_fallocate(file.fileno(), 0, body + contents.nbytes)
            file.truncate(body + contents.nbytes)
            self._maps.append(mmap.mmap(file.fileno(), 0))
        return contents.lay_out(tokens, tensor_at(memoryview(self._maps[-1]), body, torch.uint8, contents.nbytes))


def tensor_at(data: memoryview, offset: int, dtype: torch.dtype, *shape: int) -> Tensor:
    count = torch.Size(shape).numel()
    return (
        torch.frombuffer(data, dtype=dtype, count=count, offset=offset) if count else torch.empty(0, dtype=dtype)
    ).view(shape)
