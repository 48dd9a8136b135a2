"""Moving rANS streams between bytes on the host and buffers on the GPU, once for each layer, not for each block."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from kvdelta.kernels import tables
from kvdelta.kernels.elements import ElementFormat
from kvdelta.kernels.interface import BLOCK, Stream
from kvdelta.kernels.reference.rans import LOWEST_STATE
from kvdelta.kernels.triton.job import Job
from kvdelta.kernels.triton.launch import launch, power_of_two_from
from kvdelta.kernels.triton.programs import streams


class Tables(NamedTuple):
    cumulative: Tensor
    symbols: Tensor  # uint8 [4, slots]: the owner of each slot.


@functools.cache
def tables_on(device: torch.device, tail: int) -> Tables:
    cumulative = tables.cumulative(tail)
    symbols = torch.stack([torch.repeat_interleave(row.diff()) for row in cumulative])
    return Tables(cumulative.to(device), symbols.to(torch.uint8).to(device))


def _team(lanes: int) -> dict[str, int]:
    size = power_of_two_from(lanes)
    return {"LANES": size, "num_warps": min(size // BLOCK, 8)}


def _ends(buffer: Tensor, starts: NDArray[np.int64], stops: NDArray[np.int64]) -> list[NDArray[Any]]:
    """Copy these ranges of a device buffer to the host, in one transfer."""
    joined = torch.cat([buffer[start:stop] for start, stop in zip(starts.tolist(), stops.tolist(), strict=True)])
    return np.split(joined.cpu().numpy(), np.cumsum(stops - starts)[:-1])


def write(job: Job, distributions: Tables, element: ElementFormat, lanes: int, bounds: Sequence[int]) -> list[bytes]:
    """Encode a stream for each chunk. `job.grids` must already be filled in for every block."""
    chunks, team, depth = len(bounds) - 1, _team(lanes), 3 if element.tail else 2
    states, escapes = job.elements.new_empty(chunks, team["LANES"]), job.elements.new_empty(job.grids.numel())
    stream, starts = escapes.new_empty(depth * len(escapes), dtype=torch.int16), job.bounds.new_empty(chunks, 2)
    arguments = job, distributions, lanes, depth, states, stream, escapes, starts
    launch(streams.write, states.device, (chunks,), *arguments, **team)
    stops, (stream_starts, escape_starts) = np.array(bounds[1:]) * job.width, starts.cpu().numpy().T
    parts = _ends(escapes, escape_starts, stops), states.cpu().numpy(), _ends(stream, stream_starts, depth * stops)
    return [
        b"".join([len(own).to_bytes(4, "little"), own.astype(f"<u{element.size}").data, state[:lanes].data, words.data])
        for own, state, words in zip(*parts, strict=True)
    ]


def _parse(element: ElementFormat, stream: Stream | None) -> tuple[NDArray[Any], ...]:
    """Split a stream into its escapes, states and 16-bit words.

    A stream of an impossible length gets states of zero, so that `Reader.finished` reports it as damaged.
    """
    lanes, data = stream or (0, bytes(4))
    count = int.from_bytes(data[:4], "little")
    states_at = 4 + count * element.size
    words_at = states_at + 4 * lanes
    if len(data) < words_at or (len(data) - words_at) % 2:
        return _parse(element, Stream(lanes, bytes(4 + 4 * lanes)))
    return (
        np.frombuffer(data[4:states_at], f"<u{element.size}").astype(np.int32),
        np.frombuffer(data[states_at:words_at], "<i4"),
        np.frombuffer(memoryview(data)[words_at:], "<i2"),
    )


class Reader:
    """Reads the streams of all chunks a block at a time. Their states and positions stay on the device."""

    def __init__(self, job: Job, distributions: Tables, element: ElementFormat, coded: Sequence[Stream | None]) -> None:
        escapes, states, words = zip(*(_parse(element, stream) for stream in coded), strict=True)
        lanes = [len(own) for own in states]
        self._job, self._distributions, self._team = job, distributions, _team(max(lanes))
        idle = np.full(self._team["LANES"], LOWEST_STATE, np.int32)
        word_at, escape_at = (np.cumsum([0, *map(len, parts)]) for parts in (words, escapes))
        arrays = (
            np.stack([np.concatenate([own, idle[len(own) :]]) for own in states]),
            np.concatenate(words),
            np.concatenate(escapes),
            np.stack([np.array(lanes), word_at[:-1], word_at[1:], escape_at[:-1], escape_at[1:]], 1),
        )
        self._buffers = [torch.from_numpy(array).to(job.elements.device) for array in arrays]

    def read(self, block: int) -> None:
        states, arguments = self._buffers[0], (self._job, self._distributions, block, *self._buffers)
        launch(streams.read, states.device, (len(states),), *arguments, **self._team)

    @property
    def finished(self) -> bool:
        states, _, _, cursors = self._buffers
        return bool((states == LOWEST_STATE).all() & (cursors[:, 1::2] == cursors[:, 2::2]).all())
