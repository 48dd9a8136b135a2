"""The form that every record of the index has: a checksum, a JSON list of fields, and any further bytes."""

import json
import struct
from typing import Any, TypeVar

import msgspec
import xxhash

from kvdelta.errors import VersionError

T = TypeVar("T", bound=tuple[Any, ...])

# Unix seconds. A whole number stays one when it is parsed, since compare-and-swap needs the very same bytes again.
Time = int | float

_OPENING = struct.Struct("<QI")  # A checksum of the rest, and the size of its JSON.
# Made once, for speed: eviction parses every record in the store.
_ENCODER, _DECODER = json.JSONEncoder(separators=(",", ":")), json.JSONDecoder()


def seal(fields: object, tail: bytes = b"") -> bytes:
    """Serialise a record: a checksum, the size of the JSON, `fields` as JSON, and then `tail`."""
    text = _ENCODER.encode(fields).encode()
    return _OPENING.pack(xxhash.xxh3_64_intdigest(text + tail), len(text)) + text + tail


def unseal(record: bytes | None) -> tuple[list[Any], bytes] | None:
    """Parse a record into its fields and its tail, or return None if it is absent or damaged.

    A record whose checksum is right but which holds no JSON list comes from a later release, and raises `VersionError`.
    """
    if record is None or len(record) < _OPENING.size:
        return None
    (checksum, size), body = _OPENING.unpack_from(record), record[_OPENING.size :]
    if xxhash.xxh3_64_intdigest(body) != checksum:
        return None
    try:
        fields = _DECODER.raw_decode(body[:size].decode())[0]
    except ValueError:
        fields = None
    if not isinstance(fields, list) or not fields:
        raise later_release("a record of another form")
    return fields, body[size:]


def parse(record: bytes | None, kind: type[T]) -> T | None:
    """Parse a record into a named tuple, or return None if it is absent or damaged. Further fields are ignored."""
    if not (opened := unseal(record)):
        return None
    try:
        parsed: T = msgspec.convert(opened[0][: len(kind.__annotations__)], kind)
    except msgspec.ValidationError as error:
        raise later_release("a record of another form") from error
    return parsed


def later_release(what: str) -> VersionError:
    return VersionError(f"The store has {what}, which a later release wrote. Upgrade kvdelta.")
