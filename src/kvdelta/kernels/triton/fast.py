"""Packing and unpacking `fast` streams on a GPU. One launch covers all of a call's parts, by a table of addresses."""

import functools
import itertools
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from kvdelta.arrays import Array
from kvdelta.arrays.tensors import as_array, as_tensor
from kvdelta.kernels import fast
from kvdelta.kernels.elements import FORMAT_OF
from kvdelta.kernels.interface import Bytes, Intact
from kvdelta.kernels.triton import tuning
from kvdelta.kernels.triton.launch import launch
from kvdelta.kernels.triton.programs import fast as programs
from kvdelta.kernels.triton.programs.scales import Part
from kvdelta.kernels.triton.uploads import send


def _options(device: torch.device) -> tuning.Tile:
    """Every launch has the most lanes, however few its streams use, so that each kernel is compiled only once."""
    return tuning.tile(device, "fast") | {"LANES": fast.MAX_LANES}


@functools.cache
def _by_symbol(device: torch.device) -> Tensor:
    """Return the encoder's table: each symbol's first slot in bits 0 to 15, and its slot count from bit 16.

    A symbol with no slots gets the escape's entry.
    """
    frequencies = fast.frequencies()
    entries = frequencies << 16 | frequencies.cumsum(1, np.int32) - frequencies
    return as_tensor(np.where(frequencies > 0, entries, entries[:, fast.ESCAPE, None])).to(device)


@functools.cache
def _by_slot(device: torch.device) -> Tensor:
    """Return the decoder's table: each slot's symbol, its index in that from bit 8, and the frequency from 20."""
    symbols = itertools.chain.from_iterable(map(enumerate, fast.frequencies().tolist()))
    entries = [slots << 20 | place << 8 | symbol for symbol, slots in symbols for place in range(slots)]
    return torch.tensor(entries, dtype=torch.int32, device=device)


def _describe(part: Array, device: torch.device, flags: int, lanes: int, stream: Bytes | None = None) -> Part:
    """Return a part's table row, with the offsets of a stream that has these flags. `end` is after the states."""
    fast.check_shape(part)
    if part.device != str(device) or (part.shape[2] > 1 and part.strides[2] != part.itemsize):
        raise ValueError(f"A part must be on {device}, with its last dimension contiguous.")
    (heads, rows, dim), size, split = part.shape, part.itemsize, fast.split_of(FORMAT_OF[part.dtype])
    offsets = heads * dim * bool(flags & fast.BY_COLUMN), heads * rows * bool(flags & fast.BY_ROW)
    fields = itertools.accumulate((1 + 2 * heads, *offsets, part.size * split.low_bytes, 4 * lanes))
    place = as_tensor(part), *part.strides[:2]
    return Part._make((*place, heads, rows, dim, size, *split, lanes, stream, *fields))


def pack(device: torch.device, parts: Sequence[Array]) -> list[bytes]:
    """Pack the parts. GPU working memory is a little over the parts' size, plus one copy of the streams."""
    if not parts:
        return []
    described = []
    for part in parts:
        bare = _describe(part, device, fast.BY_COLUMN | fast.BY_ROW, fast.lanes_for(part.size))
        described.append(bare._replace(end=bare.end + part.size * (bare.size - bare.low_bytes)))
    sizes = [part.end for part in described]
    buffers = torch.empty(sum(sizes), dtype=torch.uint8, device=device).split(sizes)
    described = [part._replace(stream=buffer) for part, buffer in zip(described, buffers, strict=True)]
    table, results = send(device, described, [[0, 0]] * len(parts))
    launch(programs.pack, device, (len(parts),), table, _by_symbol(device), results, **_options(device))

    kept = [_kept(part, *result) for part, result in zip(described, results.view(-1, 2).tolist(), strict=True)]
    fetched = torch.cat([piece for _, pieces in kept for piece in pieces]).cpu()
    bodies = fetched.split([sum(map(len, pieces)) for _, pieces in kept])
    return [bytes([first]) + body.numpy().data for (first, _), body in zip(kept, bodies, strict=True)]


def _kept(part: Part, flags: int, units_at: int) -> tuple[int, list[Tensor]]:
    """Return a stream's first byte, and the pieces of its buffer that hold the rest of it."""
    if units_at:
        first = fast.first_byte(part.lanes, flags)
        ranges = [
            (1, part.rows_at if flags & fast.BY_COLUMN else part.columns_at),
            (part.rows_at if flags & fast.BY_ROW else part.low_at, part.states_at + 4 * part.lanes),
            (units_at, part.end),
        ]
    else:
        first, ranges = fast.RAW, [(1, 1 + part.heads * part.rows * part.dim * part.size)]
    return first, [part.stream[start:stop] for start, stop in ranges]


def unpack(device: torch.device, streams: Sequence[Bytes], parts: Sequence[Array]) -> Intact:
    described = []
    for stream, part in zip(streams, parts, strict=True):
        if not stream:
            return False
        lanes = fast.lanes_of(stream[0])
        bare = _describe(part, device, stream[0], lanes or fast.MIN_LANES, stream)
        is_valid = len(stream) == 1 + part.nbytes if stream[0] == fast.RAW else lanes and _fits(stream, bare)
        if not is_valid:
            return False
        described.append(bare._replace(end=len(stream)))
    if not parts:
        return True
    table, intact = send(device, described, [[1]])
    launch(programs.unpack, device, (len(parts),), table, _by_slot(device), intact, **_options(device))
    return as_array(intact[0])


def _fits(stream: Bytes, bare: Part) -> bool:
    """Whether a coded stream holds its states, and no more than two 16-bit units for each element."""
    return bool(0 <= len(stream) - bare.end <= 4 * bare.heads * bare.rows * bare.dim)
