"""Dataclasses to JSON and back, for the headers and metadata of kvdelta's files.

Files are untrusted, so reading checks every field's type.
"""

import dataclasses
import functools
import itertools
import json
import math
import types
import typing
from typing import Any, TypeVar

from kvdelta.errors import VersionError
from kvdelta.format import limits

T = TypeVar("T")


def to_json(record: Any) -> str:
    """Canonical JSON. Fields at their defaults are left out, and a run of equal objects becomes one with `times`."""
    return json.dumps(_plain(record), sort_keys=True, separators=(",", ":"), allow_nan=False)


def from_json(kind: type[T], text: str | bytes, *, skip_unknown: bool = False) -> T:
    """Raises `ValueError` unless `text` describes a `kind`, and `VersionError` for a field or a choice that is unknown.

    With `skip_unknown`, the record's own unknown fields are passed over.
    """
    try:
        fields = json.loads(text)
        if skip_unknown and isinstance(fields, dict):
            fields = {name: value for name, value in fields.items() if name in typing.get_type_hints(kind)}
        return typing.cast(T, _typed(kind, fields, kind.__name__))
    except (RecursionError, OverflowError) as error:
        raise ValueError("its JSON is out of range") from error


def unknown(what: str, name: str) -> VersionError:
    return VersionError(f"The {what} {name[:80]!r} is unknown here: a later release wrote it. Upgrade kvdelta.")


def _plain(value: Any) -> Any:
    if dataclasses.is_dataclass(value):
        fields = ((field, getattr(value, field.name)) for field in dataclasses.fields(value))
        return {field.name: _plain(item) for field, item in fields if item != field.default}
    if not isinstance(value, tuple):
        return value
    if not value or not dataclasses.is_dataclass(value[0]):
        return [_plain(item) for item in value]
    runs = [(_plain(item), len(list(run))) for item, run in itertools.groupby(value)]
    return [item | {"times": times} if times > 1 else item for item, times in runs]


def _items(kind: Any, items: list[Any], name: str) -> tuple[Any, ...]:
    found: list[Any] = []
    for item in items:
        times = item.pop("times", 1) if isinstance(item, dict) else 1
        if type(times) is not int or times < 1:
            raise ValueError(f"{name} has an impossible count")
        if times > 1:
            limits.check_limit(name, len(found) + times, limits.MAX_LAYERS)
        found += [_typed(kind, item, name)] * times
    return tuple(found)


@functools.cache
def _field_types(kind: type) -> dict[str, Any]:
    return typing.get_type_hints(kind)


def _typed(kind: Any, value: Any, name: str) -> Any:
    if kind is type(value) and (kind is not float or math.isfinite(value)):
        return value
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if origin in (types.UnionType, typing.Union):  # Always `X | None`.
        return None if value is None else _typed(arguments[0], value, name)
    if origin is tuple and isinstance(value, list):
        return _items(arguments[0], value, name)
    if origin is typing.Literal and value in arguments:
        return value
    if origin is typing.Literal and isinstance(value, str):
        raise unknown(name, value)
    if kind is float and type(value) is int:
        return float(value)
    if isinstance(kind, type) and dataclasses.is_dataclass(kind) and isinstance(value, dict):
        known = _field_types(kind)
        if strangers := sorted(value.keys() - known):
            raise unknown("field", f"{name}.{strangers[0]}")
        try:
            return kind(**{key: _typed(known[key], item, key) for key, item in value.items()})
        except TypeError as error:
            raise ValueError(f"{name} lacks a field") from error
    raise ValueError(f"{name} has the wrong type")
