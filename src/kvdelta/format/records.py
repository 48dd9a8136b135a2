"""Writing dataclasses as JSON and reading them back, for the headers and metadata of kvdelta's files.

msgspec checks every field that is read. This module adds the three rules of docs/format.md: a field at its default is
left out, a run of equal objects is written once with a count in `times`, and an unknown field is a later release's.
"""

import dataclasses
import functools
import itertools
import json
import math
import typing
from typing import Any, TypeVar

import msgspec

from kvdelta.errors import VersionError
from kvdelta.format import limits

T = TypeVar("T")

_UNKNOWN_CHOICE = "Invalid enum value"  # How msgspec's message starts for a string that a `Literal` does not list.


def to_json(record: Any) -> str:
    """Return a dataclass as canonical JSON. Stores hash this text, so it must not change between releases."""
    return json.dumps(_to_builtins(record), sort_keys=True, separators=(",", ":"), allow_nan=False)


def from_json(kind: type[T], text: str | bytes, *, skip_unknown: bool = False) -> T:
    """Parse `text` as the dataclass `kind`, or raise `ValueError`.

    An unknown field or choice raises `VersionError`. With `skip_unknown`, unknown fields at the top level are ignored.
    """
    try:
        # msgspec's own parser refuses the lone surrogates that stand for the bytes of a path that is not UTF-8.
        fields = json.loads(text, parse_float=_finite, parse_constant=_finite)
        return typing.cast(T, _to_record(kind, fields, skip_unknown))
    except (RecursionError, OverflowError) as error:
        raise ValueError("its JSON is out of range") from error


def unknown(what: str, name: str) -> VersionError:
    return VersionError(f"The {what} {name[:80]!r} is unknown here: a later release wrote it. Upgrade kvdelta.")


def _to_builtins(value: Any) -> Any:
    if dataclasses.is_dataclass(value):
        fields = ((field, getattr(value, field.name)) for field in dataclasses.fields(value))
        return {field.name: _to_builtins(item) for field, item in fields if item != field.default}
    if not isinstance(value, tuple):
        return value
    if not value or not dataclasses.is_dataclass(value[0]):
        return [_to_builtins(item) for item in value]
    runs = [(_to_builtins(item), len(list(run))) for item, run in itertools.groupby(value)]
    return [item | {"times": times} if times > 1 else item for item, times in runs]


def _finite(text: str) -> float:
    if not math.isfinite(number := float(text)):
        raise ValueError(f"{text[:80]} is not a finite number")
    return number


@functools.cache
def _schema(kind: type) -> tuple[type[msgspec.Struct], dict[str, type]]:
    """Return a msgspec struct with a dataclass's fields, and the dataclass that each nested field holds."""
    hints = typing.get_type_hints(kind)
    fields = [
        (field.name, hints[field.name], msgspec.NODEFAULT if field.default is dataclasses.MISSING else field.default)
        for field in dataclasses.fields(kind)
    ]
    nested = {
        name: inner
        for name, hint in hints.items()
        for inner in (hint, *typing.get_args(hint))
        if isinstance(inner, type) and dataclasses.is_dataclass(inner)
    }
    return msgspec.defstruct(kind.__name__, fields, kw_only=True), nested


def _to_record(kind: type, fields: Any, skip_unknown: bool = False) -> Any:
    """Check a JSON object, and build a `kind` from it.

    msgspec could build the dataclass itself, but it bypasses the constructor. `vars` of the result, which stores hash,
    would then lack the defaults and follow the file's order.
    """
    struct, nested = _schema(kind)
    if isinstance(fields, dict):
        if not skip_unknown and (extra := fields.keys() - struct.__struct_fields__):
            raise unknown("field", f"{kind.__name__}.{min(extra)}")
        for name in filter(fields.__contains__, nested):
            if isinstance(fields[name], dict):
                fields[name] = _to_record(nested[name], fields[name])
            elif isinstance(fields[name], list):
                fields[name] = _expand_runs(nested[name], fields[name], name)
    try:
        checked = msgspec.convert(fields, struct)
    except msgspec.ValidationError as error:
        if str(error).startswith(_UNKNOWN_CHOICE):
            raise unknown("choice", str(error).removeprefix(_UNKNOWN_CHOICE).strip()) from error
        raise ValueError(f"{kind.__name__}: {error}") from error
    return kind(**msgspec.structs.asdict(checked))


def _expand_runs(kind: type, items: list[Any], name: str) -> list[Any]:
    records: list[Any] = []
    for item in items:
        times = item.pop("times", 1) if isinstance(item, dict) else 1
        if type(times) is not int or times < 1:
            raise ValueError(f"{name} has an impossible count")
        if times > 1:
            limits.check_limit(name, len(records) + times, limits.MAX_LAYERS)
        records += [_to_record(kind, item)] * times
    return records
