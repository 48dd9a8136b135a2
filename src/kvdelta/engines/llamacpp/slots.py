"""Parsing and writing slot files, in which llama.cpp saves one sequence's KV cache. docs/engines.md has the layout.

In llama.cpp's terms, a cell holds one token's keys and values, and a stream is one of a server's separate KV buffers.
"""

import struct
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from kvdelta.cache import KVCache, Shape
from kvdelta.format import limits
from kvdelta.io.mapped import Maps, tensor_at
from kvdelta.kernels.elements import FORMAT_OF, FORMATS, as_integers

MAGIC = struct.pack("<I", 0x67677371)
_VERSION = 2
_DTYPES = {0: "fp32", 1: "fp16", 30: "bf16"}  # By ggml's type.
_TYPES = {name: number for number, name in _DTYPES.items()}
_MOST_STREAMS = 4096


class Unmodelled(Exception):
    """The file is not laid out as this module expects. The message says how."""


@dataclass(frozen=True)
class Layout:
    transposed: bool  # Values are channel by channel, as without flash attention.
    interleaved: bool = False  # A key's rotated pairs are neighbours, rather than half a head apart.


@dataclass(frozen=True)
class Slot:
    opening: memoryview  # All before the first layer's keys.
    closing: memoryview  # All after the last layer's values.
    tokens: Tensor  # The token id of each cell.
    in_order: bool  # Whether the cells are positions 0, 1, 2 and so on.
    transposed: bool
    keys: list[Tensor]  # [cells, channels]
    values: list[Tensor]

    def fits(self, shapes: Sequence[Shape]) -> bool:
        widths = [(k.shape[1], k.shape[1] + v.shape[1]) for k, v in zip(self.keys, self.values, strict=True)]
        return widths == [(shape.key_channels, shape.channels) for shape in shapes]

    def flat_shapes(self) -> tuple[Shape, ...]:
        """Shapes that treat each layer as one wide head, since the file does not say how many heads there are."""
        return tuple(Shape(1, k.shape[1], 1, v.shape[1]) for k, v in zip(self.keys, self.values, strict=True))

    def copy_layer(self, layer: int, target: KVCache, interleaved: bool) -> None:
        """Copy a layer's first `len(target)` rows into `target`, in the channel order that transformers uses."""
        for ours, theirs in self._aligned(layer, target, 0, interleaved):
            theirs.copy_(ours)

    def fill(self, rows: KVCache, interleaved: bool) -> None:
        """Copy rows into the cells of their positions."""
        for layer in range(len(self.keys)):
            for ours, theirs in self._aligned(layer, rows, rows.start, interleaved):
                ours.copy_(theirs)

    def fill_from(self, other: "Slot") -> None:
        """Copy the first cells of a slot that may be longer, or laid out in the other way."""
        for ours, theirs in zip((*self.keys, *self.values), (*other.keys, *other.values), strict=True):
            as_integers(ours).copy_(as_integers(theirs[: len(ours)]))

    def _aligned(self, layer: int, kv: KVCache, first: int, interleaved: bool) -> Iterator[tuple[Tensor, Tensor]]:
        """A layer's keys, and then its values, as views of one shape: of the cells from `first` on, and of `kv`."""
        pairs = (self.keys[layer], kv.keys[layer], interleaved), (self.values[layer], kv.values[layer], False)
        for cells, part, paired in pairs:
            ours = as_integers(cells[first : first + len(kv)]).unflatten(1, (len(part), -1)).transpose(0, 1)
            if paired:
                yield ours.unflatten(2, (-1, 2)).transpose(2, 3), as_integers(part).unflatten(2, (2, -1))
            else:
                yield ours, as_integers(part)


class _Cursor:
    def __init__(self, data: memoryview) -> None:
        self.data, self.at = data, 0

    def skip(self, size: int) -> int:
        if size > len(self.data) - self.at:
            raise Unmodelled("it ends early")
        self.at += size
        return self.at - size

    def numbers(self, form: str) -> tuple[int, ...]:
        return struct.unpack_from(form, self.data, self.skip(struct.calcsize(form)))

    def integers(self, count: int) -> Tensor:
        return torch.from_numpy(np.frombuffer(self.data, "<i4", count, self.skip(4 * count)).astype(np.int64))

    def opening(self) -> tuple[Tensor, int]:
        """The tokens, and the number of streams."""
        magic, version, count = self.numbers("<4sII")
        if (magic, version) != (MAGIC, _VERSION):  # type: ignore[comparison-overlap]
            raise Unmodelled(f"it has version {version}, not {_VERSION}")
        if count > limits.MAX_TOKENS:
            raise Unmodelled("it has too many tokens")
        tokens, (streams,) = self.integers(count), self.numbers("<I")
        if not 0 < streams <= _MOST_STREAMS:
            raise Unmodelled("it has an impossible number of streams")
        return tokens, streams

    def part(self, cells: int, transposed: bool) -> Tensor:
        kind, *sizes = self.numbers("<iII" if transposed else "<iQ")
        if kind not in _DTYPES:
            raise Unmodelled(f"its cache has ggml's type {kind}, not f16, bf16 or f32")
        element = FORMATS[_DTYPES[kind]]
        width, odd = (sizes[1], sizes[0] - element.size) if transposed else divmod(sizes[0], element.size)
        if odd or not 0 < width <= limits.MAX_CHANNELS // 2:
            raise Unmodelled("a layer has an impossible width")
        at = self.skip(cells * width * element.size)
        return (
            tensor_at(self.data, at, element.dtype, width, cells).T
            if transposed
            else tensor_at(self.data, at, element.dtype, cells, width)
        )


def count_streams(data: memoryview) -> int:
    return _Cursor(data).opening()[1]


def parse(data: memoryview) -> Slot:
    """Parse a slot file, or raise `Unmodelled`. The keys and values are views of `data`, not copies."""
    cursor = _Cursor(data)
    tokens, streams = cursor.opening()
    cells = next(filter(None, (cursor.numbers("<I")[0] for _ in range(streams))), 0)
    if not 0 < cells <= len(tokens):
        raise Unmodelled("it holds no cells, or more cells than tokens")
    positions, sequences, _ = cursor.integers(3 * cells).view(cells, 3).T
    if (sequences != 1).any() or positions.min() < 0 or positions.max() >= len(tokens) or tokens.min() < 0:
        raise Unmodelled("its cells are not plain text of one sequence")
    transposed, layers = cursor.numbers("<II")
    if transposed > 1 or not 0 < layers <= limits.MAX_LAYERS:
        raise Unmodelled("it has an impossible number of layers")
    opening = data[: cursor.at]
    keys = [cursor.part(cells, False) for _ in range(layers)]
    values = [cursor.part(cells, bool(transposed)) for _ in range(layers)]
    if len({part.dtype for part in (*keys, *values)}) > 1:
        raise Unmodelled("its keys and values have different types")
    in_order = torch.equal(positions, torch.arange(cells))
    return Slot(opening, data[cursor.at :], tokens[positions], in_order, bool(transposed), keys, values)


def _part_header(dtype: torch.dtype, width: int, transposed: bool) -> bytes:
    kind = _TYPES[FORMAT_OF[dtype].name]
    if transposed:
        return struct.pack("<iII", kind, dtype.itemsize, width)
    return struct.pack("<iQ", kind, dtype.itemsize * width)


def write_layers(kv: KVCache, layout: Layout) -> Iterator[bytes]:
    """What lies between a slot's opening and its closing, a part at a time."""
    for parts, paired, transposed in ((kv.keys, layout.interleaved, False), (kv.values, False, layout.transposed)):
        for part in map(as_integers, parts):
            yield _part_header(kv.dtype, part.shape[0] * part.shape[2], transposed)
            if transposed:
                yield part.transpose(1, 2).contiguous().numpy().tobytes()
            else:
                rows = part.unflatten(2, (2, -1)).transpose(2, 3) if paired else part
                yield rows.transpose(0, 1).contiguous().numpy().tobytes()


def can_write(dtype: str, shapes: Sequence[Shape], layout: Layout) -> bool:
    return dtype in _TYPES and not (layout.interleaved and any(shape.key_dim % 2 for shape in shapes))


def create(
    path: Path, tokens: Tensor, shapes: Sequence[Shape], dtype: torch.dtype, transposed: bool, streams: int
) -> Slot:
    """A slot file whose cells are still to be filled, for a server with this many streams."""
    count = len(tokens)
    cells = np.stack([np.arange(count), np.ones(count), np.zeros(count)], 1).astype("<i4")
    opening = MAGIC + struct.pack("<II", _VERSION, count) + tokens.numpy().astype("<i4").tobytes()
    opening += struct.pack("<II", streams, count) + cells.tobytes() + struct.pack("<II", transposed, len(shapes))
    widths = [(shape.key_channels, False) for shape in shapes]
    widths += [(shape.channels - shape.key_channels, transposed) for shape in shapes]
    parts = [(_part_header(dtype, width, turned), count * width * dtype.itemsize) for width, turned in widths]
    empty_streams = 4 * (streams - 1)  # Each is a count of no cells.
    data, at = Maps().create(path, opening, sum(len(head) + size for head, size in parts) + empty_streams), len(opening)
    for head, size in parts:
        data[at : at + len(head)] = head
        at += len(head) + size
    return parse(data)
