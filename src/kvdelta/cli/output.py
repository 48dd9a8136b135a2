"""Printing. Names and text come from files and models, so they are never read as markup or terminal controls."""

import dataclasses
import json
import sys
import unicodedata
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeVar

T = TypeVar("T")
Columns = Mapping[str, Callable[[T], str]]  # For each heading of a table, the function that gives a record's cell.

_DIRECTION_OVERRIDES = "\u202a\u202b\u202c\u202d\u202e\u2066\u2067\u2068\u2069"


def printable(text: str) -> str:
    """Return text with its control characters, direction overrides and lone surrogates shown as escapes."""

    def is_unsafe(char: str) -> bool:
        return char not in "\n\t" and (unicodedata.category(char) in ("Cc", "Cs") or char in _DIRECTION_OVERRIDES)

    return "".join(ascii(char)[1:-1] if is_unsafe(char) else char for char in text)


def say(text: str, end: str = "\n") -> None:
    """Print to standard output, escaping any character that its encoding lacks."""
    encoding = sys.stdout.encoding or "utf-8"
    print(printable(text).encode(encoding, "backslashreplace").decode(encoding), end=end, flush=True)


def notice(text: str) -> None:
    """Print to standard error."""
    print(printable(text), file=sys.stderr, flush=True)


def as_json(value: Any) -> None:
    print(json.dumps(value, indent=2, default=dataclasses.asdict))


def threads(count: int) -> str:
    return "1 thread" if count == 1 else f"{count} threads"


def number(value: float | None, form: str, suffix: str = "") -> str:
    return "" if value is None else f"{value:{form}}{suffix}"


def yes_or_no(value: bool | None) -> str:
    return "" if value is None else "yes" if value else "no"


def fields(values: Mapping[str, Any], json_wanted: bool) -> None:
    """Print named values, one on each line or as a JSON object. The lines leave out values that are None."""
    if json_wanted:
        return as_json(values)
    width = max(map(len, values)) + 2
    for name, value in values.items():
        if value is not None:
            text = f"{value:,.3f}" if isinstance(value, float) else f"{value:,}" if type(value) is int else str(value)
            say(f"{name.replace('_', ' ') + ':':<{width}}{_one_line(text)}")
    return None


def _one_line(text: str) -> str:
    return printable(text).replace("\n", "\\n")


def table(headings: Sequence[str], rows: Iterable[Sequence[str]], text_columns: int = 1) -> None:
    """Print a table. The first `text_columns` are aligned left, and the figures after them right."""
    from rich import box
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    grid = Table(box=box.SIMPLE_HEAD, pad_edge=False)
    for index, heading in enumerate(headings):
        grid.add_column(heading, justify="left" if index < text_columns else "right", overflow="fold")
    for row in rows:
        grid.add_row(*(Text(_one_line(cell)) for cell in row))
    Console(width=None if sys.stdout.isatty() else 200).print(grid)


def cells(items: Iterable[T], columns: Columns[T]) -> tuple[list[str], list[list[str]]]:
    """Return the headings and the rows of a table with a row for each record."""
    return list(columns), [[cell(item) for cell in columns.values()] for item in items]


def records(items: Sequence[T], columns: Columns[T], json_wanted: bool = False, text_columns: int = 1) -> None:
    """Print records as a table, or as JSON."""
    if json_wanted:
        as_json(items)
    else:
        table(*cells(items, columns), text_columns)


def not_installed(packages: Sequence[str]) -> None:
    if packages:
        say(f"Not installed, so not measured: {', '.join(packages)}. The `bench` extra brings them.")
