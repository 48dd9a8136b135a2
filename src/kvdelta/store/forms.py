"""Checking parsed JSON against a type hint, for records whose fields are in a list rather than named."""

import functools
import types
import typing
from collections.abc import Callable, Sequence
from typing import Any

Check = Callable[[Any], bool]


def _outer_types(kind: Any) -> tuple[type, ...]:
    origin = typing.get_origin(kind) or kind
    if origin is types.UnionType:
        return tuple(each for option in typing.get_args(kind) for each in _outer_types(option))
    return (int, float) if kind is float else (list,) if origin in (list, tuple) else (kind,)


def _check_of(kind: Any) -> Check:
    """For scalars, lists, tuples and `X | None`. JSON has a list for every tuple."""
    origin, arguments, outer = typing.get_origin(kind), typing.get_args(kind), _outer_types(kind)
    if list not in outer:
        return lambda value: type(value) in outer
    if origin is types.UnionType:
        present = _check_of(arguments[0])
        return lambda value: value is None or present(value)
    if origin is list:
        item = _check_of(arguments[0])
        return lambda value: type(value) is list and all(map(item, value))
    return check_of_fields(arguments, [len(arguments)])


def check_of_fields(kinds: Sequence[Any], lengths: Sequence[int]) -> Check:
    """For a list of the first so many of these kinds. It is quick, since eviction parses every record in a store."""
    checks, outers = [_check_of(kind) for kind in kinds], [_outer_types(kind) for kind in kinds]

    @functools.lru_cache(256)
    def lists_in(*found: type) -> list[int] | None:
        """Which fields need a closer look, or None if one has the wrong type."""
        if len(found) in lengths and all(each in outer for each, outer in zip(found, outers, strict=False)):
            return [index for index, each in enumerate(found) if each is list]
        return None

    def check(fields: Any) -> bool:
        lists = lists_in(*map(type, fields)) if type(fields) is list else None
        return lists is not None and (not lists or all(checks[index](fields[index]) for index in lists))

    return check
