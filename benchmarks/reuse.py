"""`python -m benchmarks reuse`: restores into fresh pages and into reused memory, beside zipnn.

Faulting in fresh pages costs zipnn more than its decoding does, so a comparison needs both cases.
"""

import ctypes
import functools
import platform
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from kvdelta.cache import KVCache
from kvdelta.errors import UsageError
from kvdelta.tools import peers, rungs

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_MMAP_MAX = -1, -3, -4  # The numbers of glibc's options.


@dataclass(frozen=True)
class Row:
    method: str
    bits_per_value: float
    fresh_bytes_per_second: float
    reused_bytes_per_second: float


def _best_seconds(
    restores: Mapping[str, Callable[[], object]], repeats: int, before: Callable[[], object] = lambda: None
) -> list[float]:
    """Return each restore's least CPU time. They take turns, so that the machine's drift affects them alike."""
    times: dict[str, list[float]] = {name: [] for name in restores}
    for _ in range(repeats):
        for name, restore in restores.items():
            before()
            began = time.process_time()
            restore()
            times[name].append(time.process_time() - began)
    return [min(each) for each in times.values()]


def run(path: Path, tokens: int, names: Sequence[str], profile: str | None, repeats: int) -> list[Row]:
    """Measure both cases. Afterwards, this process never gives memory back to the system."""
    if platform.libc_ver()[0] != "glibc" or "zipnn" in peers.missing():
        raise UsageError("This benchmark needs glibc's allocator, and the zipnn package from kvdelta[bench].")
    whole, libc = KVCache.load(path), ctypes.CDLL(None)
    libc.mallopt(
        _M_MMAP_THRESHOLD, 1 << 20
    )  # Otherwise glibc decides by itself whether to reuse blocks of up to 32 MB.
    kv = whole.slice(whole.start, min(whole.start + tokens, whole.stop))
    zipnn = peers.installed(kv)["zipnn"]
    blobs = {"zipnn": zipnn.compress()}
    restores: dict[str, Callable[[], object]] = {"zipnn": functools.partial(zipnn.decompress, blobs["zipnn"])}
    for name in names:
        codec = rungs.codec_for_saved(kv, name, None, profile, None)
        blobs[name] = codec.compress(kv)
        restores[name] = functools.partial(codec.decompress, blobs[name])

    fresh = _best_seconds(restores, repeats, lambda: libc.malloc_trim(0))
    libc.mallopt(_M_MMAP_MAX, 0)
    libc.mallopt(_M_TRIM_THRESHOLD, -1)  # This turns trimming off.
    reused = _best_seconds(restores, repeats + 1)  # The first turn still faults its pages in.
    return [
        Row(name, 8 * len(blob) / kv.numel(), kv.nbytes / first, kv.nbytes / second)
        for (name, blob), first, second in zip(blobs.items(), fresh, reused, strict=True)
    ]
