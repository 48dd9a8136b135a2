"""Cut streams. A chunk's stream can be cut into runs of a few tokens, which a GPU decodes side by side.

A cut stream is where each run ends, as a uint32 that counts from the stream's start, and then the runs. Each run is
coded as a chunk of its own would be.
"""

import dataclasses
import itertools
import struct
from abc import ABC, abstractmethod
from collections.abc import Sequence

from kvdelta.kernels.interface import Bytes, LayerSlice, Observation, Stream

RUN_TOKENS = 8  # So that 1,024 tokens give 128 programs, about as many as a large GPU has multiprocessors.


def starts_of(bounds: Sequence[int], cuts: Sequence[bool]) -> list[range]:
    """Return where each chunk's runs start. A chunk that is not cut is one run."""
    chunks = zip(itertools.pairwise(bounds), cuts, strict=True)
    return [range(first, last, RUN_TOKENS if cut else last - first) for (first, last), cut in chunks]


def join(streams: Sequence[bytes], starts: Sequence[range]) -> list[bytes]:
    """Join the streams of all the runs into one cut stream for each chunk."""
    left, joined = iter(streams), []
    for own in (list(itertools.islice(left, len(chunk))) for chunk in starts):
        _, *ends = itertools.accumulate(map(len, own), initial=4 * len(own))
        joined.append(b"".join([struct.pack(f"<{len(own)}I", *ends), *own]))
    return joined


def _split(data: Bytes, count: int) -> list[Bytes]:
    """Split a cut stream into its runs. If it is malformed they are empty, which the decoder then rejects."""
    if len(data) >= 4 * count:
        ends = [4 * count, *struct.unpack_from(f"<{count}I", data)]
        if ends == sorted(ends) and ends[-1] == len(data):
            return [data[first:last] for first, last in itertools.pairwise(ends)]
    return [b""] * count


def _as_chunks(layer_slice: LayerSlice, starts: Sequence[range]) -> LayerSlice:
    """Return the slice with each run as a chunk of its own, which has its parent's spread and mean."""
    owners = [chunk for chunk, own in enumerate(starts) for _ in own]
    return dataclasses.replace(
        layer_slice,
        bounds=[*itertools.chain(*starts), layer_slice.bounds[-1]],
        spread=layer_slice.spread[owners],
        mean=layer_slice.mean[owners] if layer_slice.mean_by_chunk else layer_slice.mean,
    )


class RunsAsChunks(ABC):
    """Implements `Coder.encode` and `Coder.decode` with cut streams, for a back end that knows only whole ones."""

    @abstractmethod
    def _encode(self, layer_slice: LayerSlice, lanes: int) -> tuple[list[bytes], Observation]: ...

    @abstractmethod
    def _decode(self, layer_slice: LayerSlice, streams: Sequence[Stream | None]) -> tuple[bool, Observation]: ...

    def encode(self, layer_slice: LayerSlice, lanes: int, cut: bool = False) -> tuple[list[bytes], Observation]:
        if not cut:
            return self._encode(layer_slice, lanes)
        starts = starts_of(layer_slice.bounds, [True] * len(layer_slice.spread))
        streams, seen = self._encode(_as_chunks(layer_slice, starts), lanes)
        return join(streams, starts), seen

    def decode(self, layer_slice: LayerSlice, streams: Sequence[Stream | None]) -> tuple[bool, Observation]:
        if not any(cuts := [bool(stream and stream.cut) for stream in streams]):
            return self._decode(layer_slice, streams)
        starts, runs = starts_of(layer_slice.bounds, cuts), list[Stream | None]()
        for stream, own in zip(streams, starts, strict=True):
            if stream and stream.cut:
                runs += [Stream(stream.lanes, data) for data in _split(stream.data, len(own))]
            else:
                runs.append(stream)
        return self._decode(_as_chunks(layer_slice, starts), runs)
