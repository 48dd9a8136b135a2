"""Parsing and formatting sizes, bandwidths and durations as people write them, such as "2GB" or "30d"."""

import math
import re

from kvdelta.errors import UsageError

_PREFIXES = "kmgt"


def _parse(text: str, units: str, what: str) -> tuple[float, str]:
    found = re.fullmatch(rf"\s*(\d{{1,18}}(?:\.\d+)?)\s*(?:([kKmMgGtT])(i?))?({units})\s*", text, re.ASCII)
    if not found or not float(found[1]):
        raise UsageError(f"{text!r} is not {what}.")
    power = _PREFIXES.index(found[2].lower()) + 1 if found[2] else 0
    return float(found[1]) * (1024 if found[3] else 1000) ** power, found[4]


def parse_size(text: str) -> int:
    return round(_parse(text, "[Bb]?", "a size. Write one like 500MB, 2GB or 1.5GiB")[0])


def size_setting(name: str, value: float | str) -> float:
    """A setting in bytes, given as a number or as text such as "2GB"."""
    return parse_size(value) if isinstance(value, str) else _positive(name, value, "bytes, a size such as '2GB'")


def duration_setting(name: str, value: float | str) -> float:
    """A setting in seconds, given as a number or as text such as "30d"."""
    return parse_duration(value) if isinstance(value, str) else _positive(name, value, "seconds, a time such as '30d'")


def _positive(name: str, value: object, forms: str) -> float:
    if not isinstance(value, int | float) or not value > 0:
        raise UsageError(f"{name} is {value!r}. Give a positive number of {forms}, or math.inf for no limit.")
    return value


def parse_bandwidth(text: str) -> float:
    """A bandwidth in bytes per second. In `text`, a capital B means bytes and a small b means bits."""
    amount, unit = _parse(text, "B/s|Bps|b/s|bps|bit|bit/s", "a bandwidth. Write one like 200MB/s or 1Gbit/s")
    return amount if unit.startswith("B") else amount / 8


def format_size(size: float) -> str:
    for unit in ("B", "kB", "MB", "GB"):
        if size < 999.5:
            return f"{size:.3g} {unit}"
        size /= 1000
    return f"{size:,.1f} TB"


def parse_duration(text: str) -> float:
    """In seconds. "never" is infinite."""
    if text == "never":
        return math.inf
    found = re.fullmatch(r"\s*(\d{1,12}(?:\.\d+)?)\s*([smhd])\s*", text, re.ASCII)
    if not found or not float(found[1]):
        raise UsageError(f"{text!r} is not a duration. Write one like 90m, 12h or 30d, or never.")
    return float(found[1]) * {"s": 1, "m": 60, "h": 3600, "d": 86400}[found[2]]
