"""The frame: a header, the tokens, and chunks of coded streams. docs/format.md gives the layout."""

import bisect
import itertools
import struct
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

import numpy as np
import torch
import xxhash
from torch import Tensor

from kvdelta import limits, records
from kvdelta.cache import KVCache
from kvdelta.contents import Contents
from kvdelta.errors import FrameError, VersionError

MAGIC = b"\x89KVD\r\n\x1a\n"
VERSION = 1
CHUNK_TOKENS = 256

T = TypeVar("T")
Buffer = bytes | bytearray | memoryview

_OPENING = struct.Struct("<8sIIQ")  # Magic, version, the header's size and its checksum.
_CHECKSUM = struct.Struct("<Q")
_CHUNK = struct.Struct("<II16s")  # Its token count, its setting, and the digest of its rows.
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
    top_k: int | None = None
    quantiser: str | None = None

    def __post_init__(self) -> None:
        if (self.window is not None and self.window < 1) or not 0 <= (self.top_k or 0) <= limits.MAX_TOP_K:
            raise ValueError("its window or its top_k is impossible")

    @property
    def replays(self) -> bool:
        return self.predictor == "replay"

    @property
    def codes_tokens(self) -> bool:
        """Whether the tokens are in a stream, rather than listed."""
        return self.replays and self.profile is not None


@dataclass(frozen=True)
class Header:
    contents: Contents
    prediction: Prediction
    context: str | None = None  # The digest of the earlier tokens, or tokens and rows, that it was coded against.
    reference: str | None = None  # The digest of another cache's rows that it was coded against.

    def __post_init__(self) -> None:
        needed = "lossy" if self.prediction.quantiser else "recomputed" if self.prediction.replays else None
        if needed not in (None, self.contents.provenance):
            raise ValueError(f"it is not marked as {needed}")


class Chunk(NamedTuple):
    """A run of tokens that is coded as one. Until it is encoded, it has no digest and no streams."""

    start: int
    stop: int
    digest: bytes = b""  # Of the rows that it decodes to.
    streams: Sequence[bytes | memoryview] = ()  # One for each layer.
    setting: int = 0  # The quantiser's step or bits, or 1 more than the position of its reference. 0 is neither.
    reference: KVCache | None = None  # Not part of a frame.

    @property
    def size(self) -> int:
        return _CHUNK.size + sum(4 + len(stream) for stream in self.streams) + _CHECKSUM.size

    def detached(self) -> "Chunk":
        """With its own copy of its streams, so that it outlasts its frame's buffer and can be pickled."""
        return self._replace(streams=[bytes(stream) for stream in self.streams])


class Lineage(NamedTuple):
    """The lossy chunks that a cache was restored from. A later frame takes them over instead of quantising again."""

    prediction: Prediction
    tokens: Tensor
    start: int
    chunks: Sequence[Chunk]


def cut(bounds: Iterable[int], setting: int = 0) -> list[Chunk]:
    return [Chunk(start, stop, setting=setting) for start, stop in itertools.pairwise(bounds)]


def chunk_bounds(start: int, stop: int) -> list[int]:
    """Unless there is a reason to cut elsewhere, chunks end at multiples of `CHUNK_TOKENS`."""
    return (
        [start, *range((start // CHUNK_TOKENS + 1) * CHUNK_TOKENS, stop, CHUNK_TOKENS), stop]
        if start < stop
        else [start]
    )


def damaged(cause: str) -> FrameError:
    return FrameError(f"The frame is damaged: {cause}. Use another copy, or prefill the text again.")


def _record(body: bytes, seed: int) -> tuple[bytes, bytes]:
    return body, _CHECKSUM.pack(xxhash.xxh3_64_intdigest(body, seed))


def take(data: memoryview, at: int, size: int) -> memoryview:
    if at + size > len(data):
        raise damaged(f"it is truncated, at {len(data):,} of at least {at + size:,} bytes")
    return data[at : at + size]


def opening(magic: bytes, header: object) -> tuple[bytes, int]:
    """A file's first bytes, and its header's checksum."""
    text = records.to_json(header).encode()
    limits.check_limit("bytes of header", len(text), limits.MAX_HEADER_BYTES)
    seed = xxhash.xxh3_64_intdigest(text)
    return _OPENING.pack(magic, VERSION, len(text), seed) + text, seed


def read_opening(data: memoryview, magic: bytes, kind: type[T]) -> tuple[int, T, int, int]:
    """The version, the header, its checksum, and where it ends."""
    if not data or not magic.startswith(bytes(data[: len(magic)])):
        raise FrameError("This is not a kvdelta frame: it does not start like one. Pass what `compress` wrote.")
    _, version, size, checksum = _OPENING.unpack(take(data, 0, _OPENING.size))
    if version > VERSION:
        raise VersionError(
            f"The frame has format version {version}, and this kvdelta reads up to {VERSION}. Upgrade kvdelta."
        )
    limits.check_limit("bytes of header", size, limits.MAX_HEADER_BYTES)
    text = bytes(take(data, _OPENING.size, size))
    if version < 1 or xxhash.xxh3_64_intdigest(text) != checksum:
        raise damaged("the checksum of its header is wrong")
    try:
        return version, records.from_json(kind, text), checksum, _OPENING.size + size
    except ValueError as error:
        raise damaged(f"its header is malformed ({error})") from error


def write(header: Header, tokens: Tensor, chunks: Iterable[Chunk]) -> Iterator[bytes]:
    """A frame's bytes, piece by piece."""
    first, seed = opening(MAGIC, header)
    yield first
    yield from _record(b"" if header.prediction.codes_tokens else tokens.numpy().astype("<u4").tobytes(), seed)
    for index, chunk in enumerate(chunks, 1):
        sizes = struct.pack(f"<{len(chunk.streams)}I", *map(len, chunk.streams))
        fields = _CHUNK.pack(chunk.stop - chunk.start, chunk.setting, chunk.digest)
        yield from _record(b"".join([fields, sizes, *chunk.streams]), seed ^ index)


class Frame:
    """A parsed frame. Its header and its length are checked at once, and each chunk when it is read."""

    def __init__(self, data: Buffer) -> None:
        try:
            self._data = memoryview(data).cast("B")
        except TypeError as error:
            raise FrameError(f"A frame is bytes, not {type(data).__name__}. Pass what `compress` returned.") from error
        self.version, self.header, self._seed, at = read_opening(self._data, MAGIC, Header)
        contents, prediction = self.header.contents, self.header.prediction
        size = 0 if prediction.codes_tokens else 4 * (contents.stop - contents.start)
        self.tokens = torch.from_numpy(np.frombuffer(self._checked(at, size, 0, "its tokens"), "<u4").astype(np.int64))
        self._sizes = struct.Struct(f"<{1 if prediction.replays else len(contents.layers)}I")
        self.bounds, self._offsets = [contents.start], [at + size + _CHECKSUM.size]
        while (left := contents.stop - self.bounds[-1]) > 0:
            fields = take(self._data, self._offsets[-1], _CHUNK.size + self._sizes.size)
            tokens, streams = _CHUNK.unpack_from(fields)[0], sum(self._sizes.unpack_from(fields, _CHUNK.size))
            if tokens != left if prediction.replays else not 0 < tokens <= min(left, CHUNK_TOKENS):
                raise damaged(f"the chunk at token {self.bounds[-1]} has an impossible length")
            self.bounds.append(self.bounds[-1] + tokens)
            self._offsets.append(self._offsets[-1] + len(fields) + streams + _CHECKSUM.size)
        if len(take(self._data, 0, self._offsets[-1])) != len(self._data):
            raise damaged(f"{len(self._data) - self._offsets[-1]:,} bytes follow its end")
        if contents.nbytes > _MAX_RATIO * len(self._data) and not prediction.replays:
            raise damaged(f"its {len(self._data):,} bytes cannot hold the {contents.nbytes:,} that it declares")

    def __len__(self) -> int:
        return len(self._data)

    def holding(self, start: int, stop: int) -> range:
        """The indices of the chunks that hold any position from `start` to `stop`."""
        first = max(bisect.bisect_right(self.bounds, start) - 1, 0)
        return range(first, min(bisect.bisect_left(self.bounds, stop), len(self.bounds) - 1))

    def chunks(self) -> list[Chunk]:
        return [self.chunk(index) for index in range(len(self.bounds) - 1)]

    def chunk(self, index: int) -> Chunk:
        start, stop = self.bounds[index : index + 2]
        size = self._offsets[index + 1] - self._offsets[index] - _CHECKSUM.size
        body = self._checked(self._offsets[index], size, index + 1, f"tokens {start} to {stop}")
        at, streams = _CHUNK.size + self._sizes.size, []
        for size in self._sizes.unpack_from(body, _CHUNK.size):
            streams.append(body[at : at + size])
            at += size
        _, setting, digest = _CHUNK.unpack_from(body)
        return Chunk(start, stop, digest, streams, setting)

    def _checked(self, at: int, size: int, index: int, what: str) -> memoryview:
        body = take(self._data, at, size)
        if _CHECKSUM.pack(xxhash.xxh3_64_intdigest(body, self._seed ^ index)) != take(
            self._data, at + size, _CHECKSUM.size
        ):
            raise damaged(f"the checksum of {what} is wrong")
        return body
