"""Reading and writing frames, the container format of a compressed cache: a header, the token ids, and chunks.

This module lays out and checks the bytes. The coded streams within a chunk are opaque to it, and are the business of
`kvdelta.codec`. docs/format.md gives the layout.
"""

import bisect
import itertools
import struct
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

import numpy as np
import xxhash

from kvdelta.arrays import Array
from kvdelta.errors import FrameError, VersionError
from kvdelta.format import limits, records
from kvdelta.format.contents import Contents

MAGIC = b"\x89KVD\r\n\x1a\n"
VERSION = 3  # The latest that is read. `Header.version` is the one that a frame is written in.
CHUNK_TOKENS = 256
SEGMENT_TOKENS = 4096  # A chunk of `sequential` and the chunks that it continues have at most so many tokens.
# The first tokens are attention sinks. Lossy rungs keep them exact, and `draft` attends to them even with a window.
SINKS = 4

T = TypeVar("T")
Buffer = bytes | bytearray | memoryview

# Layers this wide have cut streams, which a GPU decodes in parallel. That costs 0.04 bit a value, or more if narrower.
CUT_CHANNELS = 2048
_OPENING = struct.Struct("<8sIIQ")  # Magic, version, the header's size and its checksum.
_CHECKSUM = struct.Struct("<Q")
_CHUNK = struct.Struct("<II16s")  # Its token count, its parameter, and the digest of its rows.
_STATE = struct.Struct("<I16s")  # How many streams the states take, and the digest of their bytes.
# No element is coded in zero bits, so a frame that claims a higher compression ratio than this is damaged.
_MAX_RATIO = 1 << 15


@dataclass(frozen=True)
class Prediction:
    """How a frame was coded: the predictor, its settings, and the model and profile that decoding needs."""

    predictor: str
    model: str | None = None  # The model's name, by which it is loaded and named in messages.
    checkpoint: str | None = None  # A digest of the model's weights. The format fixes this field's name.
    profile: str | None = None
    window: int | None = None
    stretch: tuple[float, ...] = ()  # RoPE frequency factors: a multiplier for each of the profile's frequencies.
    top_k: int | None = None
    quantiser: str | None = None

    def __post_init__(self) -> None:
        if (self.window is not None and self.window < 1) or not 0 <= (self.top_k or 0) <= limits.MAX_TOP_K:
            raise ValueError("its window or its top_k is impossible")
        if self.in_segments and not self.quantiser:
            raise ValueError("it has no quantiser")

    @property
    def replays(self) -> bool:
        return self.predictor == "replay"

    @property
    def in_segments(self) -> bool:
        """Whether a chunk may continue the chunks before it."""
        return self.predictor == "sequential"

    @property
    def codes_tokens(self) -> bool:
        """Whether the token ids are entropy-coded in the chunk's stream, instead of being listed after the header."""
        return self.replays and self.profile is not None

    @property
    def cuts_streams(self) -> bool:
        """Whether wide layers get cut streams. These predictors leave a GPU one layer at a time to work on."""
        return self.predictor in ("linear", "draft") and not self.quantiser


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

    @property
    def version(self) -> int:
        """The version to write. It is 3 only for what version 2 cannot hold, so that earlier releases read the rest."""
        return 3 if self.prediction.in_segments else 2

    @property
    def streams(self) -> int:
        """The number of streams in a chunk: one for each layer with rows, and one for each part that is only packed."""
        layers = self.contents.layers
        return 1 if self.prediction.replays else len(layers) + sum(layer.packed_parts for layer in layers)


class Chunk(NamedTuple):
    """A run of tokens that is coded as one. Until it is encoded, it has no digest and no streams."""

    start: int
    stop: int
    digest: bytes = b""  # The digest of the rows that it decodes to.
    streams: Sequence[bytes | memoryview] = ()
    qp: int = 0  # The quantisation parameter, or 0 if the chunk is exact.
    reference_at: int | None = None  # For a delta: where its tokens start in the reference.
    reference: Any = None  # For a delta: the reference cache. It is not written to the frame.
    reach: int = 0  # How many tokens of its segment come before it.

    @property
    def origin(self) -> int:
        """The position at which its segment starts. Decoding needs the chunks from there on."""
        return self.start - self.reach

    @property
    def parameter(self) -> int:
        """The one field in which a frame stores `qp` and `reach`, or `reference_at`, since no predictor has both."""
        return self.qp | self.reach << 8 if self.reference_at is None else self.reference_at + 1

    @property
    def size(self) -> int:
        """The number of bytes that the chunk takes in a frame."""
        return _CHUNK.size + sum(4 + len(stream) for stream in self.streams) + _CHECKSUM.size

    def detached(self) -> "Chunk":
        """Return a copy that owns its streams' bytes, so that it outlives its frame and can be pickled."""
        return self._replace(streams=[bytes(stream) for stream in self.streams])


class PackedState(NamedTuple):
    """Every layer's recurrent and convolutional state."""

    digest: bytes
    streams: Sequence[bytes | memoryview]


class Lineage(NamedTuple):
    """The lossy chunks that a cache was restored from. Saving it again reuses them, so no row is quantised twice."""

    prediction: Prediction
    tokens: Array
    start: int
    chunks: Sequence[Chunk]


def cut(bounds: Iterable[int], qp: int = 0) -> list[Chunk]:
    """Return a chunk, not yet encoded, for each pair of neighbouring bounds."""
    return [Chunk(start, stop, qp=qp) for start, stop in itertools.pairwise(bounds)]


def chunk_bounds(start: int, stop: int) -> list[int]:
    """Return `start`, each multiple of `CHUNK_TOKENS` between the two, and `stop`."""
    first_multiple = (start // CHUNK_TOKENS + 1) * CHUNK_TOKENS
    return [start, *range(first_multiple, stop, CHUNK_TOKENS), stop] if start < stop else [start]


def damaged(cause: str) -> FrameError:
    return FrameError(f"The frame is damaged: {cause}. Use another copy, or prefill the text again.")


def _record(pieces: Iterable[bytes | memoryview], seed: int) -> Iterator[bytes]:
    """Yield the pieces and then their checksum. Joining them here would copy every byte once more."""
    hasher = xxhash.xxh3_64(seed=seed)
    for piece in filter(None, pieces):
        hasher.update(piece)
        yield bytes(piece)
    yield _CHECKSUM.pack(hasher.intdigest())


def take(data: memoryview, at: int, size: int) -> memoryview:
    """Return `size` bytes of `data` from offset `at`, or raise `FrameError` if it is too short."""
    if at + size > len(data):
        raise damaged(f"it is truncated, at {len(data):,} of at least {at + size:,} bytes")
    return data[at : at + size]


def opening(magic: bytes, header: object, version: int) -> tuple[bytes, int]:
    """Serialise the magic, version and header that start a file. Returns those bytes and the header's checksum."""
    text = records.to_json(header).encode()
    limits.check_limit("bytes of header", len(text), limits.MAX_HEADER_BYTES)
    seed = xxhash.xxh3_64_intdigest(text)
    return _OPENING.pack(magic, version, len(text), seed) + text, seed


def read_opening(data: memoryview, magic: bytes, kind: type[T], latest: int) -> tuple[int, T, int, int]:
    """Parse what `opening` wrote. Returns the version, the header, its checksum and the offset after it."""
    if not data or not magic.startswith(bytes(data[: len(magic)])):
        raise FrameError("This is not a kvdelta frame: it does not start like one. Pass what `compress` wrote.")
    _, version, size, checksum = _OPENING.unpack(take(data, 0, _OPENING.size))
    if version > latest:
        raise VersionError(
            f"The frame has format version {version}, and this kvdelta reads up to {latest}. Upgrade kvdelta."
        )
    limits.check_limit("bytes of header", size, limits.MAX_HEADER_BYTES)
    text = bytes(take(data, _OPENING.size, size))
    if version < 1 or xxhash.xxh3_64_intdigest(text) != checksum:
        raise damaged("the checksum of its header is wrong")
    try:
        return version, records.from_json(kind, text), checksum, _OPENING.size + size
    except ValueError as error:
        raise damaged(f"its header is malformed ({error})") from error


def _with_streams(fields: bytes, streams: Sequence[bytes | memoryview]) -> list[bytes | memoryview]:
    return [fields + struct.pack(f"<{len(streams)}I", *map(len, streams)), *streams]


def write(header: Header, tokens: Array, chunks: Iterable[Chunk], state: PackedState | None = None) -> Iterator[bytes]:
    """Yield a frame's bytes in pieces. Each chunk is taken from `chunks` only when its bytes are needed."""
    first, seed = opening(MAGIC, header, header.version)
    yield first
    yield from _record([] if header.prediction.codes_tokens else [tokens.astype("<u4").tobytes()], seed)
    index = 0
    for index, chunk in enumerate(chunks, 1):
        fields = _CHUNK.pack(chunk.stop - chunk.start, chunk.parameter, chunk.digest)
        yield from _record(_with_streams(fields, chunk.streams), seed ^ index)
    if state:
        yield from _record(
            _with_streams(_STATE.pack(len(state.streams), state.digest), state.streams), seed ^ (index + 1)
        )


class Frame:
    """A parsed frame. Its header and its length are checked at once, and each chunk when it is read.

    Args:
        sound: Whether the caller has verified a checksum of all of `data`. The frame's own are then skipped.
    """

    def __init__(self, data: Buffer, *, sound: bool = False) -> None:
        self._sound = sound
        try:
            self._data = memoryview(data).cast("B")
        except TypeError as error:
            raise FrameError(f"A frame is bytes, not {type(data).__name__}. Pass what `compress` returned.") from error
        self.version, self.header, self._seed, at = read_opening(self._data, MAGIC, Header, VERSION)
        if self.version == 1 and not self.header.contents.plain:
            raise damaged("its header has layers that version 1 cannot hold")
        if max(self.version, 2) != self.header.version:
            raise damaged(f"its header is not one of version {self.version}")
        self._offsets: list[int] = []  # Where each record after the tokens starts, and then where the last ends.
        at = self._read_tokens(at)
        at = self._find_chunks(at)
        at = self._find_state(at)
        self._offsets.append(at)
        if len(take(self._data, 0, at)) != len(self._data):
            raise damaged(f"{len(self._data) - at:,} bytes follow its end")
        size = self.header.contents.nbytes
        if size > _MAX_RATIO * len(self._data) and not self.header.prediction.replays:
            raise damaged(f"its {len(self._data):,} bytes cannot hold the {size:,} that it declares")

    # Each of the next four methods takes the offset where a section starts, and returns the offset where it ends.

    def _read_tokens(self, at: int) -> int:
        contents = self.header.contents
        size = 0 if self.header.prediction.codes_tokens else 4 * (contents.stop - contents.start)
        self.tokens = np.frombuffer(self._checked(at, size, 0, "its tokens"), "<u4").astype(np.int64)
        return at + size + _CHECKSUM.size

    def _find_chunks(self, at: int) -> int:
        contents, self._streams = self.header.contents, self.header.streams
        self.bounds = [contents.start]
        while (left := contents.stop - self.bounds[-1]) > 0:
            tokens = _CHUNK.unpack(take(self._data, at, _CHUNK.size))[0]
            is_possible = tokens == left if self.header.prediction.replays else 0 < tokens <= min(left, CHUNK_TOKENS)
            if not is_possible:
                raise damaged(f"the chunk at token {self.bounds[-1]} has an impossible length")
            self.bounds.append(self.bounds[-1] + tokens)
            at = self._skip_record(at, _CHUNK.size, self._streams)
        return at

    def _find_state(self, at: int) -> int:
        if not self.header.contents.holds_state:
            return at
        return self._skip_record(at, _STATE.size, _STATE.unpack(take(self._data, at, _STATE.size))[0])

    def _skip_record(self, at: int, fields: int, streams: int) -> int:
        self._offsets.append(at)
        sizes = take(self._data, at + fields, 4 * streams)
        return at + fields + len(sizes) + sum(struct.unpack(f"<{streams}I", sizes)) + _CHECKSUM.size

    def __bytes__(self) -> bytes:
        return bytes(self._data)

    def __len__(self) -> int:
        return len(self._data)

    def holding(self, start: int, stop: int) -> range:
        """Return the indices of the chunks that hold any position from `start` to `stop`."""
        first = max(bisect.bisect_right(self.bounds, start) - 1, 0)
        return range(first, min(bisect.bisect_left(self.bounds, stop), len(self.bounds) - 1))

    def chunks(self) -> list[Chunk]:
        return [self.chunk(index) for index in range(len(self.bounds) - 1)]

    def chunk(self, index: int) -> Chunk:
        start, stop = self.bounds[index : index + 2]
        body = self._body(index, f"tokens {start} to {stop}")
        (_, parameter, digest), streams = _CHUNK.unpack_from(body), _split(body[_CHUNK.size :], self._streams)
        if self.header.prediction.in_segments:
            reach, qp = divmod(parameter, 256)
            if reach > (min(start, SEGMENT_TOKENS - (stop - start)) if qp else 0):
                raise damaged(f"the chunk at token {start} continues an impossible segment")
            return Chunk(start, stop, digest, streams, qp=qp, reach=reach)
        if self.header.prediction.quantiser or not parameter:
            return Chunk(start, stop, digest, streams, qp=parameter)
        return Chunk(start, stop, digest, streams, reference_at=parameter - 1)

    def state(self) -> PackedState:
        """Return the packed recurrent state. Call this only if `header.contents.holds_state`."""
        body = self._body(len(self.bounds) - 1, "its state")
        count, digest = _STATE.unpack_from(body)
        return PackedState(digest, _split(body[_STATE.size :], count))

    def _body(self, index: int, what: str) -> memoryview:
        at, end = self._offsets[index : index + 2]
        return self._checked(at, end - at - _CHECKSUM.size, index + 1, what)

    def _checked(self, at: int, size: int, index: int, what: str) -> memoryview:
        """Return the body of the record at offset `at`, after verifying the checksum that follows it."""
        body = take(self._data, at, size)
        written = take(self._data, at + size, _CHECKSUM.size)
        if not self._sound and _CHECKSUM.pack(xxhash.xxh3_64_intdigest(body, self._seed ^ index)) != written:
            raise damaged(f"the checksum of {what} is wrong")
        return body


def _split(data: memoryview, count: int) -> list[memoryview]:
    """Split `data`, which is `count` 32-bit sizes followed by that many streams, into the streams."""
    ends = itertools.accumulate(struct.unpack_from(f"<{count}I", data), initial=4 * count)
    return [data[start:stop] for start, stop in itertools.pairwise(ends)]
