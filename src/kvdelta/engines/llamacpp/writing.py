"""Writing slot files in a given `Form`. A file is laid out with blank cells, which are then filled in place."""

import os
import struct
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import numpy as np

from kvdelta.arrays import Array
from kvdelta.engines.llamacpp import slots
from kvdelta.engines.llamacpp.forms import MAGIC, AttentionForm, Form, PartForm, RecurrentForm
from kvdelta.engines.llamacpp.slots import SlotFile
from kvdelta.io import files

_Piece = bytes | int  # Bytes to write, or a number of bytes to leave blank.


def _size(piece: _Piece) -> int:
    return piece if isinstance(piece, int) else len(piece)


def opening(version: int, tokens: Array) -> bytes:
    """Return the start of a slot file, with a plain list of tokens, which every version reads."""
    return MAGIC + struct.pack("<II", version, len(tokens)) + tokens.astype("<i4").tobytes()


def part_header(form: PartForm, transposed: bool) -> bytes:
    if transposed:
        return struct.pack("<iII", form.number, form.type.size, form.channels)
    return struct.pack("<iQ", form.number, form.size)


def _attention(form: AttentionForm, tokens: Array, first: int) -> Iterator[_Piece]:
    positions, cells = np.arange(first, len(tokens)), len(tokens) - first
    extension = [positions, positions, tokens[first:]][: form.extension]
    yield struct.pack("<II", form.streams, cells)
    yield np.stack([positions, np.ones(cells), *extension, np.zeros(cells)], 1).astype("<i4").tobytes()
    yield struct.pack(f"<II{len(form.rotations)}I", form.transposed, len(form.keys), *form.rotations)
    for parts, transposed in ((form.keys, False), (form.values, form.transposed)):
        for part in parts:
            yield from (part_header(part, transposed), cells * part.size)
    yield 4 * (form.streams - 1)  # Each of the other streams is a count of no cells.


def _recurrent(form: RecurrentForm, position: int) -> Iterator[_Piece]:
    listed = [1, 0] if form.lists_sequence else [0]
    yield struct.pack(f"<Ii{len(listed)}III", 1, position, *listed, 0, form.layers)
    for part in form.parts:
        yield from (part_header(part, False), part.size)


def create(
    form: Form, tokens: Array, firsts: Sequence[int], prefix: bytes, allocate: Callable[[bytes, int], memoryview]
) -> SlotFile:
    """Lay out a slot with blank cells, and return views of them to fill.

    Args:
        firsts: The position of each attention section's first cell.
        prefix: What goes before the sections.
        allocate: Returns memory that holds its first argument, followed by as many zeros as its second says.
    """
    pieces = [x for section, at in zip(form.attention, firsts, strict=True) for x in _attention(section, tokens, at)]
    pieces += _recurrent(form.recurrent, len(tokens) - 1) if form.recurrent else ()
    sizes = list(map(_size, pieces))
    data, at = allocate(prefix, sum(sizes)), len(prefix)
    for piece, size in zip(pieces, sizes, strict=True):
        if isinstance(piece, bytes):
            data[at : at + size] = piece
        at += size
    return slots.parse_state(data, tokens, len(prefix), [form.version])


def append_checkpoint(path: Path, sliding: AttentionForm, tokens: Array) -> None:
    """Add a checkpoint at the end of a slot file whose last section has the sliding layers' rows of all its tokens."""
    size = sum(map(_size, _attention(sliding, tokens, 0)))
    with files.reporting("write", path), path.open("r+b") as file:
        file.seek(-size, os.SEEK_END)
        state = slots.STATE_OPENING + file.read()
        header = struct.pack("<IIqiiQ", 1, 1, len(tokens), 0, len(tokens) - 1, len(state))
        file.writelines([slots.CHECKPOINTS, header, state, struct.pack("<QQ", 0, 0)])


def append_draft(path: Path, state: bytes | bytearray) -> None:
    """Add a draft model's cache to a slot file. The drafter's own state, which would follow it, is left empty."""
    with files.reporting("write", path), path.open("ab") as file:
        file.writelines([slots.DRAFT, struct.pack("<IQ", 1, len(state)), state, struct.pack("<Q", 0)])


class Memory:
    """An `allocate` for `create` that keeps the state in memory."""

    def __init__(self) -> None:
        self.data = bytearray()

    def __call__(self, prefix: bytes, size: int) -> memoryview:
        self.data = bytearray(len(prefix) + size)
        self.data[: len(prefix)] = prefix
        return memoryview(self.data)
