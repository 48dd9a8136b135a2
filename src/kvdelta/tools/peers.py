"""General-purpose compressors, which `kvdelta bench` runs on a cache's bytes for comparison."""

import importlib.util
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from kvdelta.cache import KVCache
from kvdelta.kernels.elements import as_integers


class Peer(NamedTuple):
    compress: Callable[[], bytes]
    decompress: Callable[[bytes], object]


def _zstd(elements: Tensor) -> Peer:
    import zstandard

    compressor = zstandard.ZstdCompressor(threads=torch.get_num_threads())
    return Peer(lambda: compressor.compress(as_integers(elements).numpy().data), zstandard.decompress)


def _zipnn(elements: Tensor) -> Peer:
    from zipnn import ZipNN

    def coder() -> ZipNN:
        return ZipNN(input_format="torch", threads=torch.get_num_threads())

    return Peer(lambda: bytes(coder().compress(elements.clone())), coder().decompress)  # ZipNN overwrites its input.


def _pcodec(elements: Tensor) -> Peer:
    from pcodec import ChunkConfig, standalone

    # pcodec lacks bf16 and FP8. It uses only the order of floats, so bf16 can pass as fp16.
    array = elements.view(torch.float16).numpy() if elements.dtype.itemsize == 2 else elements.float().numpy()
    return Peer(lambda: standalone.simple_compress(array, ChunkConfig()), standalone.simple_decompress)


_PEERS = {"zstd": ("zstandard", _zstd), "zipnn": ("zipnn", _zipnn), "pcodec": ("pcodec", _pcodec)}
COPY = "plain copy"
NAMES = (*_PEERS, COPY)


def missing() -> list[str]:
    """Return the packages of the compressors that are not installed."""
    return [package for package, _ in _PEERS.values() if not importlib.util.find_spec(package)]


def installed(kv: KVCache) -> dict[str, Peer]:
    """Return each installed compressor by name, set up to compress the keys and values of `kv`."""
    elements = torch.cat([as_integers(part).flatten() for part in (*kv.keys, *kv.values)]).view(kv.dtype)
    return {name: build(elements) for name, (package, build) in _PEERS.items() if package not in missing()}
