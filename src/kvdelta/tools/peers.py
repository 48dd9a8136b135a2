"""General-purpose compressors, which `kvdelta bench` runs on a cache's bytes for comparison."""

import importlib.util
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from kvdelta import arrays
from kvdelta.arrays import FP16, FP32, Array
from kvdelta.cache import KVCache
from kvdelta.kernels import threads
from kvdelta.kernels.elements import as_integers


class Peer(NamedTuple):
    compress: Callable[[], bytes]
    decompress: Callable[[bytes], object]


def _zstd(elements: Array) -> Peer:
    import zstandard

    compressor = zstandard.ZstdCompressor(threads=threads.count())
    return Peer(lambda: compressor.compress(as_integers(elements).data), zstandard.decompress)


def _zipnn(elements: Array) -> Peer:
    from zipnn import ZipNN

    from kvdelta.arrays.tensors import as_tensor

    def coder() -> ZipNN:
        return ZipNN(input_format="torch", threads=threads.count())

    tensor = as_tensor(elements)
    return Peer(lambda: bytes(coder().compress(tensor.clone())), coder().decompress)  # ZipNN overwrites its input.


def _pcodec(elements: Array) -> Peer:
    from pcodec import ChunkConfig, standalone

    # pcodec lacks bf16 and FP8. It uses only the order of floats, so bf16 can pass as fp16.
    array = elements.view(FP16) if elements.dtype.itemsize == 2 else elements.astype(FP32)
    return Peer(lambda: standalone.simple_compress(array, ChunkConfig()), standalone.simple_decompress)


_PEERS = {"zstd": ("zstandard", _zstd), "zipnn": ("zipnn", _zipnn), "pcodec": ("pcodec", _pcodec)}
COPY = "plain copy"
NAMES = (*_PEERS, COPY)


def missing() -> list[str]:
    """Return the packages of the compressors that are not installed."""
    return [package for package, _ in _PEERS.values() if not importlib.util.find_spec(package)]


def installed(kv: KVCache) -> dict[str, Peer]:
    """Return each installed compressor by name, set up to compress the keys and values of `kv`."""
    parts = map(arrays.of, (*kv.keys, *kv.values))
    elements = np.concatenate([as_integers(part).ravel() for part in parts]).view(kv.array_dtype)
    return {name: build(elements) for name, (package, build) in _PEERS.items() if package not in missing()}
