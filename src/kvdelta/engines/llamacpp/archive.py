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

import xxhash
from torch import Tensor

from kvdelta.cache import KVCache
from kvdelta.cache.memory import create_file
from kvdelta.codec import Codec, encoder_of, streaming
from kvdelta.engines.llamacpp import convert, slots
from kvdelta.engines.llamacpp.slots import Layout
from kvdelta.errors import ModelError
from kvdelta.format import frame
from kvdelta.format.contents import Contents
from kvdelta.format.frame import Frame, damaged
from kvdelta.io import files
from kvdelta.io.mapped import Maps
from kvdelta.io.progress import Progress

MAGIC = b"\x89KVS\r\n\x1a\n"
_VERSION = 1
_BLOCK = 1 << 24
_SIZES = struct.Struct("<IIQ")  # A block's size, its deflated size, and the checksum of what it inflates to.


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
    except slots.Unmodelled as cause:
        warnings.warn(f"This slot file is only deflated, without loss, since {cause}.", stacklevel=2)
        file.write(frame.opening(MAGIC, Header(len(data)))[0])
        file.writelines(_deflate(data, maps))
        return None
    shapes = encoder_of(codec).shapes
    if shapes and not slot.fits(shapes):
        if len(slot.closing) <= 4 * slots.count_streams(data):
            raise ModelError(
                f"Wrong model: the slot's {len(slot.keys)} layers are not those of {codec.prediction.model!r}. "
                "Name the checkpoint that the GGUF was made from, or use --predictor static."
            )
        warnings.warn(
            "This slot holds more than one kind of layer, so it is coded by static, without loss.", stacklevel=2
        )
        codec, shapes = Codec(), None
    shapes = shapes or slot.flat_shapes()
    layout = Layout(slot.transposed, convert.is_interleaved(codec, slot, shapes))
    file.write(frame.opening(MAGIC, Header(len(slot.opening), len(slot.closing), layout))[0])
    file.writelines(itertools.chain(_deflate(slot.opening, maps), _deflate(slot.closing, maps)))
    with files.scratch_folder(scratch) as folder:

        def allocate(contents: Contents, tokens: Tensor) -> KVCache:
            return create_file(maps, folder / "rows", contents, tokens)

        kv = convert.to_cache(slot, shapes, layout.interleaved, allocate, copied=maps.release)
        streaming.write_frame(codec, kv, file, maps, track)
    return kv.numel()


class Archive:
    """A parsed archive. Its blocks are checked when they are read."""

    def __init__(self, data: memoryview) -> None:
        self._data = data
        _, self.header, _, at = frame.read_opening(data, MAGIC, Header, _VERSION)
        self._opening, at = self._blocks(at, self.header.opening)
        self._closing, at = self._blocks(at, self.header.closing)
        self.frame = Frame(data[at:]) if self.header.layout else None
        if self.frame and self.header.layout:
            contents = self.frame.header.contents
            whole = not contents.start and contents.numel and not any(layer.first for layer in contents.layers)
            shapes = [layer.shape for layer in contents.layers if layer.shape]
            if not whole or not contents.plain or not slots.can_write(contents.dtype, shapes, self.header.layout):
                raise damaged("its frame does not hold a slot's rows")
        elif at != len(data):
            raise damaged(f"{len(data) - at:,} bytes follow its end")

    def restore(self, codec: Codec, file: BinaryIO, scratch: Path, maps: Maps, track: Progress) -> KVCache | None:
        kv = None
        file.writelines(self._inflate(self._opening, maps))
        if self.frame and self.header.layout:
            with files.scratch_folder(scratch) as folder:
                kv = streaming.write_cache(codec, self.frame, folder / "rows", maps, track)
                for piece in slots.write_layers(kv, self.header.layout):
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
