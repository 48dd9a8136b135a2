"""Printing. Names and text come from files and models, so they are never read as markup or terminal controls."""

import dataclasses
import json
import sys
import unicodedata
from collections.abc import Iterable, Mapping, Sequence
from typing import Any


def printable(text: str) -> str:
    """Control characters, direction overrides and lone surrogates become visible escapes."""

    def unsafe(char: str) -> bool:
        return char not in "\n\t" and (
            unicodedata.category(char) in ("Cc", "Cs")
            or char in "\u202a\u202b\u202c\u202d\u202e\u2066\u2067\u2068\u2069"
        )

    return "".join(ascii(char)[1:-1] if unsafe(char) else char for char in text)


def say(text: str, end: str = "\n") -> None:
    encoding = sys.stdout.encoding or "utf-8"
    print(printable(text).encode(encoding, "backslashreplace").decode(encoding), end=end, flush=True)


def notice(text: str) -> None:
    print(printable(text), file=sys.stderr, flush=True)


def as_json(value: Any) -> None:
    print(json.dumps(value, indent=2, default=dataclasses.asdict))


def threads(count: int) -> str:
    return "1 thread" if count == 1 else f"{count} threads"


def number(value: float | None, form: str, suffix: str = "") -> str:
    return "" if value is None else f"{value:{form}}{suffix}"


def fields(values: Mapping[str, Any], json_wanted: bool) -> None:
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
    """The first `text_columns` are aligned left, and the figures after them right."""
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


def not_installed(packages: Sequence[str]) -> None:
    if packages:
        say(f"Not installed, so not measured: {', '.join(packages)}. The `bench` extra brings them.")
