"""The frame: a header, the tokens, and chunks of coded streams. docs/format.md gives the layout."""

import struct
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
import xxhash
from torch import Tensor

from kvdelta import limits, records
from kvdelta.contents import Contents
from kvdelta.errors import FrameError, VersionError

MAGIC = b"\x89KVD\r\n\x1a\n"
VERSION = 1
CHUNK_TOKENS = 256

Buffer = bytes | bytearray | memoryview

_OPENING = struct.Struct("<8sIIQ")  # Magic, version, the header's size and its checksum.
_CHECKSUM = struct.Struct("<Q")
_DIGEST_BYTES = 16
_MAX_RATIO = 1 << 15  # The coder never gives a word all the slots, so no frame is smaller than this.


@dataclass(frozen=True)
class Prediction:
    """What decoding needs besides the frame."""

    predictor: str
    model: str | None = None  # A name, for messages.
    checkpoint: str | None = None
    profile: str | None = None
    window: int | None = None
    stretch: tuple[float, ...] = ()  # What the RoPE regime multiplies each frequency by.

    def __post_init__(self) -> None:
        if self.window is not None and self.window < 1:
            raise ValueError("its window is impossible")


@dataclass(frozen=True)
class Header:
    contents: Contents
    prediction: Prediction
    context: str | None = None  # The digest of the earlier rows that it was coded against.


class Chunk(NamedTuple):
    start: int
    stop: int
    digest: bytes  # Of the rows that it decodes to.
    streams: Sequence[bytes | memoryview]  # One for each layer.


def chunk_bounds(start: int, stop: int) -> list[int]:
    """Chunks end at multiples of `CHUNK_TOKENS`, wherever a frame starts."""
    return (
        [start, *range((start // CHUNK_TOKENS + 1) * CHUNK_TOKENS, stop, CHUNK_TOKENS), stop]
        if start < stop
        else [start]
    )


def damaged(cause: str) -> FrameError:
    return FrameError(f"The frame is damaged: {cause}. Use another copy, or prefill the text again.")


def _record(body: bytes, seed: int) -> tuple[bytes, bytes]:
    return body, _CHECKSUM.pack(xxhash.xxh3_64_intdigest(body, seed))


def write(header: Header, tokens: Tensor, chunks: Iterable[Chunk]) -> Iterator[bytes]:
    """A frame's bytes, piece by piece."""
    text = records.to_json(header).encode()
    limits.check_limit("bytes of header", len(text), limits.MAX_HEADER_BYTES)
    seed = xxhash.xxh3_64_intdigest(text)
    yield _OPENING.pack(MAGIC, VERSION, len(text), seed) + text
    yield from _record(tokens.numpy().astype("<u4").tobytes(), seed)
    for index, chunk in enumerate(chunks, 1):
        sizes = struct.pack(f"<{len(chunk.streams)}I", *map(len, chunk.streams))
        yield from _record(b"".join([chunk.digest, sizes, *chunk.streams]), seed ^ index)


class Frame:
    """A parsed frame. Its header and its length are checked at once, and each chunk when it is read."""

    def __init__(self, data: Buffer) -> None:
        try:
            self._data = memoryview(data).cast("B")
        except TypeError as error:
            raise FrameError(f"A frame is bytes, not {type(data).__name__}. Pass what `compress` returned.") from error
        self.version, self.header, self._seed, at = self._read_header()
        contents = self.header.contents
        size = 4 * (contents.stop - contents.start)
        self.tokens = torch.from_numpy(np.frombuffer(self._checked(at, size, 0, "its tokens"), "<u4").astype(np.int64))
        self.bounds = chunk_bounds(contents.start, contents.stop)
        self._sizes = struct.Struct(f"<{len(contents.layers)}I")
        self._offsets = [at + size + _CHECKSUM.size]
        for _ in self.bounds[1:]:
            at = self._offsets[-1] + _DIGEST_BYTES
            self._offsets.append(
                at + self._sizes.size + sum(self._sizes.unpack(self._take(at, self._sizes.size))) + _CHECKSUM.size
            )
        if len(self._take(0, self._offsets[-1])) != len(self._data):
            raise damaged(f"{len(self._data) - self._offsets[-1]:,} bytes follow its end")
        if contents.nbytes > _MAX_RATIO * len(self._data):
            raise damaged(f"its {len(self._data):,} bytes cannot hold the {contents.nbytes:,} that it declares")

    def __len__(self) -> int:
        return len(self._data)

    def chunks(self, start: int = 0, stop: int = limits.MAX_TOKENS) -> list[Chunk]:
        """Those that hold any position from `start` to `stop`."""
        return [
            self._chunk(i) for i in range(len(self.bounds) - 1) if self.bounds[i] < stop and self.bounds[i + 1] > start
        ]

    def _chunk(self, index: int) -> Chunk:
        start, stop = self.bounds[index : index + 2]
        size = self._offsets[index + 1] - self._offsets[index] - _CHECKSUM.size
        body = self._checked(self._offsets[index], size, index + 1, f"tokens {start} to {stop}")
        at, streams = _DIGEST_BYTES + self._sizes.size, []
        for size in self._sizes.unpack_from(body, _DIGEST_BYTES):
            streams.append(body[at : at + size])
            at += size
        return Chunk(start, stop, bytes(body[:_DIGEST_BYTES]), streams)

    def _read_header(self) -> tuple[int, Header, int, int]:
        if not self._data or not MAGIC.startswith(bytes(self._data[: len(MAGIC)])):
            raise FrameError("This is not a kvdelta frame: it does not start like one. Pass what `compress` wrote.")
        _, version, size, checksum = _OPENING.unpack(self._take(0, _OPENING.size))
        if version > VERSION:
            raise VersionError(
                f"The frame has format version {version}, and this kvdelta reads up to {VERSION}. Upgrade kvdelta."
            )
        limits.check_limit("bytes of header", size, limits.MAX_HEADER_BYTES)
        text = bytes(self._take(_OPENING.size, size))
        if version < 1 or xxhash.xxh3_64_intdigest(text) != checksum:
            raise damaged("the checksum of its header is wrong")
        try:
            return version, records.from_json(Header, text), checksum, _OPENING.size + size
        except ValueError as error:
            raise damaged(f"its header is malformed ({error})") from error

    def _take(self, at: int, size: int) -> memoryview:
        if at + size > len(self._data):
            raise damaged(f"it is truncated, at {len(self._data):,} of at least {at + size:,} bytes")
        return self._data[at : at + size]

    def _checked(self, at: int, size: int, index: int, what: str) -> memoryview:
        body = self._take(at, size)
        if _CHECKSUM.pack(xxhash.xxh3_64_intdigest(body, self._seed ^ index)) != self._take(at + size, _CHECKSUM.size):
            raise damaged(f"the checksum of {what} is wrong")
        return body
