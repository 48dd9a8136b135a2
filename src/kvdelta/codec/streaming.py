"""Compressing and restoring between memory-mapped files, so that memory use does not grow with the cache."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from kvdelta.arrays import Array
from kvdelta.cache import KVCache
from kvdelta.cache.memory import create_file
from kvdelta.codec import Codec, decoder_of
from kvdelta.format.contents import Contents
from kvdelta.format.frame import Frame
from kvdelta.io.mapped import Maps
from kvdelta.io.progress import Progress


@contextmanager
def _releasing(maps: Maps, track: Progress, total: int, description: str) -> Iterator[Callable[[int], None]]:
    """Yield a callback for each position reached, which releases the mapped pages and advances a progress bar."""
    with track.bar(total, description) as show:

        def reached(position: int) -> None:
            maps.release()
            show(position)

        yield reached


def write_frame(
    codec: Codec, kv: KVCache, file: BinaryIO, maps: Maps, track: Progress, reference: KVCache | None = None
) -> None:
    """Compress a cache, which may be mapped from a file, into `file`."""
    with _releasing(maps, track, kv.stop, "Compressing") as reached:
        file.writelines(codec.compress_iter(kv, reference=reference, reached=reached))


def write_cache(
    codec: Codec, frame: Frame, path: Path, maps: Maps, track: Progress, reference: KVCache | None = None
) -> KVCache:
    """Decode into a raw cache file, and return the cache that is mapped from it."""
    # A replayed cache is not streamed: its provenance is known only at the end, and a prefill holds it all in memory.
    if frame.header.prediction.replays:
        kv = decoder_of(codec).restore(frame)
        kv.save(path, overwrite=True)
        return kv

    def allocate(contents: Contents, tokens: Array) -> KVCache:
        return create_file(maps, path, contents, tokens)

    with _releasing(maps, track, frame.bounds[-1], "Restoring") as reached:
        return decoder_of(codec).restore(frame, allocate, reference=reference, reached=reached)
