"""The slot archive, which is a compressed llama.cpp slot file.

The keys and values go in a frame, and the bytes before and after them are deflated. docs/format.md gives the layout.
"""

import itertools
import struct
import warnings
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

import numpy as np
import xxhash

from kvdelta.arrays import Array
from kvdelta.cache import KVCache
from kvdelta.cache.layers import Rows
from kvdelta.cache.memory import create_file
from kvdelta.codec import Codec, encoder_of, streaming
from kvdelta.engines.llamacpp import convert, slots, writing
from kvdelta.engines.llamacpp.forms import TYPES, AttentionForm, PartForm
from kvdelta.errors import ModelError
from kvdelta.format import frame
from kvdelta.format.contents import DTYPES, Contents, Part
from kvdelta.format.frame import Frame, damaged
from kvdelta.io import files
from kvdelta.io.mapped import Maps
from kvdelta.io.progress import Progress
from kvdelta.kernels.elements import as_integers
from kvdelta.kernels.ggml import NUMBERS

MAGIC = b"\x89KVS\r\n\x1a\n"
VERSION = 2  # Archives are written in this version. Earlier ones are still read.
_BLOCK = 1 << 24
_FLOAT_NUMBERS = {kind.dtype: number for number, kind in TYPES.items() if kind.dtype.itemsize > 1}
_SIZES = struct.Struct("<IIQ")  # A block's size, its deflated size, and the checksum of what it inflates to.


@dataclass(frozen=True)
class Layout:
    transposed: bool  # Values are channel by channel, as without flash attention.
    interleaved: bool = False  # A key's rotated pairs are neighbours, rather than half a head apart.


@dataclass(frozen=True)
class Header:
    opening: int  # The number of bytes before the rows, or in the whole file if there is no frame.
    closing: int = 0
    layout: Layout | None = None


def _deflate(data: memoryview, maps: Maps) -> Iterator[bytes]:
    for at in range(0, len(data), _BLOCK):
        block = data[at : at + _BLOCK]
        packed = zlib.compress(block, 1)
        yield _SIZES.pack(len(block), len(packed), xxhash.xxh3_64_intdigest(block, at)) + packed
        maps.release()


def compress(codec: Codec, data: memoryview, file: BinaryIO, scratch: Path, maps: Maps, track: Progress) -> int | None:
    """Write an archive. Returns the number of cache elements, or None if the slot could only be deflated."""
    try:
        slot = slots.parse(data)
        section = next((each for each in slot.attention if each.keys), None)
        if not section or not can_hold(section.form):
            raise slots.UnknownLayout(
                f"its cache is {' and '.join(slot.form.types) or 'recurrent'}, which is not predicted"
            )
    except slots.UnknownLayout as cause:
        warnings.warn(f"This slot file is only deflated, without loss, since {cause}.", stacklevel=2)
        file.write(frame.opening(MAGIC, Header(len(data)), VERSION)[0])
        file.writelines(_deflate(data, maps))
        return None
    shapes = encoder_of(codec).shapes
    if shapes and not convert.fits(section.form, shapes):
        if len(slot.attention) == 1 and not slot.problem:
            raise ModelError(
                f"Wrong model: the slot's {len(section.keys)} layers are not those of {codec.prediction.model!r}. "
                "Name the model that the GGUF was made from, or use --predictor static."
            )
        warnings.warn(
            "This slot holds more than one kind of layer, so it is coded by static, without loss.", stacklevel=2
        )
        codec, shapes = Codec(), None
    heads = convert.best_layout(codec, section, slot.tokens, shapes or convert.shapes_of(section.form))
    opening, closing = data[: section.rows.start], data[section.rows.stop :]
    header = Header(len(opening), len(closing), Layout(section.form.transposed, heads.interleaved))
    with files.scratch_folder(scratch) as folder:

        def allocate(contents: Contents, tokens: Array) -> KVCache:
            return create_file(maps, folder / "rows", contents, tokens)

        cells, tokens = np.arange(len(section.positions)), slot.tokens[section.positions]
        kv = convert.to_cache(section, cells, tokens, heads, allocate, maps.release)
        file.write(frame.opening(MAGIC, header, VERSION)[0])
        file.writelines(itertools.chain(_deflate(opening, maps), _deflate(closing, maps)))
        streaming.write_frame(codec, kv, file, maps, track)
    return kv.numel()


def can_hold(form: AttentionForm) -> bool:
    """Whether an archive's frame can hold a section. FP8 cannot be told there from the bytes of an unknown type."""
    whole_heads = all(part.channels >= 2 * part.type.channels for part in form.keys) or bool(form.values)
    return convert.is_predictable(form) and whole_heads and "f8_e4m3" not in [x.type.name for x in form.keys]


def _can_write(contents: Contents, layout: Layout) -> bool:
    if contents.plain:
        odd = any(layer.shape and layer.shape.key_dim % 2 for layer in contents.layers)
        return DTYPES[contents.dtype].itemsize > 1 and not (layout.interleaved and odd)
    names = {tuple(part.name for part in layer.parts) for layer in contents.layers}
    latent = names == {convert.LATENT_PARTS}
    for keys, values in (layer.parts for layer in contents.layers) if latent or names == {("keys", "values")} else ():
        if latent and (keys.shape[0] * values.shape[0] > 1 or _type_of(keys) != _type_of(values)):
            return False
        turns_blocks = layout.transposed and not latent and values.ggml is not None and values.ggml.quantised
        if None in map(_type_of, (keys, values)) or turns_blocks or (layout.interleaved and keys.shape[1] % 2):
            return False
    return (latent or names == {("keys", "values")}) and not contents.states


def _type_of(part: Part) -> int | None:
    return NUMBERS[part.ggml.type] if part.ggml else _FLOAT_NUMBERS.get(DTYPES[part.dtype])


def _cells(rows: Rows, index: int, interleaved: bool) -> tuple[int, Array]:
    """Return the type of a layer's keys or values, and their integers as [cells, channels or bytes]."""
    part = rows.pair[index]
    number = NUMBERS[rows.ggml[index].type] if rows.ggml else _FLOAT_NUMBERS[part.dtype]
    cells = as_integers(part).swapaxes(0, 1)
    if interleaved and not index and not rows.ggml:
        cells = np.stack(np.split(cells, 2, 2), 3)
    return number, np.ascontiguousarray(cells).reshape(len(cells), -1)


def write_layers(kv: KVCache, layout: Layout) -> Iterator[bytes]:
    """Yield the bytes that lie between a slot's opening and its closing, a part at a time."""
    latent = tuple(kv.attention[0].parts) == convert.LATENT_PARTS
    for index, rows in itertools.product(range(1 if latent else 2), kv.attention):
        number, cells = _cells(rows, index, layout.interleaved)
        cells = np.concatenate([_cells(rows, 1, False)[1], cells], 1) if latent else cells
        transposed = layout.transposed and index == 1
        yield writing.part_header(PartForm(number, cells[0].nbytes), transposed)
        if transposed:
            cells = as_integers(cells.view(TYPES[number].dtype)).T
        yield np.ascontiguousarray(cells).tobytes()


class Archive:
    """A parsed archive. Its blocks are checked when they are read."""

    def __init__(self, data: memoryview) -> None:
        self._data = data
        _, self.header, _, at = frame.read_opening(data, MAGIC, Header, VERSION)
        self._opening, at = self._blocks(at, self.header.opening)
        self._closing, at = self._blocks(at, self.header.closing)
        self.frame = Frame(data[at:]) if self.header.layout else None
        if self.frame and self.header.layout:
            contents = self.frame.header.contents
            whole = not contents.start and contents.numel and not any(layer.first for layer in contents.layers)
            if not whole or not _can_write(contents, self.header.layout):
                raise damaged("its frame does not hold a slot's rows")
        elif at != len(data):
            raise damaged(f"{len(data) - at:,} bytes follow its end")

    def restore(self, codec: Codec, file: BinaryIO, scratch: Path, maps: Maps, track: Progress) -> KVCache | None:
        kv = None
        file.writelines(self._inflate(self._opening, maps))
        if self.frame and self.header.layout:
            with files.scratch_folder(scratch) as folder:
                kv = streaming.write_cache(codec, self.frame, folder / "rows", maps, track)
                for piece in write_layers(kv, self.header.layout):
                    file.write(piece)
                    maps.release()
        file.writelines(self._inflate(self._closing, maps))
        return kv

    def _blocks(self, at: int, total: int) -> tuple[list[int], int]:
        offsets = []
        if total < 0:
            raise damaged("its header has a negative size")
        for done in range(0, total, _BLOCK):
            size, packed, _ = _SIZES.unpack(frame.take(self._data, at, _SIZES.size))
            if size != min(total - done, _BLOCK):
                raise damaged("a block has the wrong size")
            offsets.append(at)
            at += _SIZES.size + len(frame.take(self._data, at + _SIZES.size, packed))
        return offsets, at

    def _inflate(self, offsets: list[int], maps: Maps) -> Iterator[bytes]:
        for index, at in enumerate(offsets):
            size, packed, checksum = _SIZES.unpack_from(self._data, at)
            inflater = zlib.decompressobj()
            try:
                block = inflater.decompress(self._data[at + _SIZES.size :][:packed], size + 1)
            except zlib.error as error:
                raise damaged("a block does not inflate") from error
            if len(block) != size or not inflater.eof or xxhash.xxh3_64_intdigest(block, index * _BLOCK) != checksum:
                raise damaged("the checksum of a block is wrong")
            yield block
            maps.release()
