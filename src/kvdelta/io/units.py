"""Parsing and formatting sizes, bandwidths and durations as people write them, such as "2GB" or "30d"."""

import math
import re

from kvdelta.errors import UsageError

_PREFIXES = "kmgt"
# A full chunk's token ids alone take 2 kB, in its frame and its record, and even a tiny model's rows take 8 kB more.
_SMALLEST_CAP = 10_000
_SECONDS = {
    spelling: seconds
    for seconds, spellings in (
        (1, "s sec secs second seconds"),
        (60, "m min mins minute minutes"),
        (3600, "h hr hrs hour hours"),
        (86400, "d day days"),
        (604800, "w wk wks week weeks"),
    )
    for spelling in spellings.split()
}


def _parse(text: str, units: str, what: str) -> tuple[float, str]:
    """Split text such as "1.5GiB" into its number, with the prefix applied, and a unit that matches `units`."""
    found = re.fullmatch(
        rf"\s*(\d{{1,18}}(?:\.\d+)?(?:[eE]\+?\d{{1,2}})?)\s*(?:([kKmMgGtT])(i?))?({units})\s*", text, re.ASCII
    )
    if not found or not float(found[1]):
        raise UsageError(f"{text!r} is not {what}.")
    power = _PREFIXES.index(found[2].lower()) + 1 if found[2] else 0
    return float(found[1]) * (1024 if found[3] else 1000) ** power, found[4]


def parse_size(text: str) -> int:
    return round(_parse(text, "[Bb]?", "a size. Write one like 500MB, 2GB or 1.5GiB")[0])


def size_setting(name: str, value: float | str) -> float:
    """Return a setting in bytes. It is given as a number or as text such as "2GB"."""
    return parse_size(value) if isinstance(value, str) else _positive(name, value, "bytes, a size such as '2GB'")


def cap_setting(name: str, value: float | str) -> float:
    """Return a cap on a store, in bytes. One that could hold no chunk is refused, since it would evict everything."""
    if (size := size_setting(name, value)) < _SMALLEST_CAP:
        raise UsageError(
            f"{name} is {format_size(size)}, which could not hold one chunk. Give a size with its unit, such as 50GB."
        )
    return size


def duration_setting(name: str, value: float | str) -> float:
    """Return a setting in seconds. It is given as a number or as text such as "30d"."""
    return parse_duration(value) if isinstance(value, str) else _positive(name, value, "seconds, a time such as '30d'")


def _positive(name: str, value: object, forms: str) -> float:
    if isinstance(value, bool) or not isinstance(value, int | float) or not value > 0:
        raise UsageError(f"{name} is {value!r}. Give a positive number of {forms}, or math.inf for no limit.")
    return value


def parse_bandwidth(text: str) -> float:
    """Return a bandwidth in bytes per second. In `text`, a capital B means bytes and a small b means bits."""
    amount, unit = _parse(text, "B/s|Bps|b/s|bps|bit|bit/s", "a bandwidth. Write one like 200MB/s or 1Gbit/s")
    return amount if unit.startswith("B") else amount / 8


def format_size(size: float) -> str:
    for unit in ("B", "kB", "MB", "GB"):
        if size < 999.5:
            return f"{size:.3g} {unit}"
        size /= 1000
    return f"{size:,.1f} TB"


def parse_duration(text: str) -> float:
    """Return a duration such as "30d" in seconds. The word "never" gives infinity."""
    if text.strip().lower() == "never":
        return math.inf
    found = re.fullmatch(r"\s*(\d{1,12}(?:\.\d+)?)\s*([A-Za-z]+)\s*", text, re.ASCII)
    # A capital M means months to many people, and to take it for minutes would expire nearly everything.
    if not found or not float(found[1]) or found[2].lower() not in _SECONDS or found[2] == "M":
        raise UsageError(f"{text!r} is not a duration. Write one like 90m, 12h, 30d or 2 weeks, or never.")
    return float(found[1]) * _SECONDS[found[2].lower()]
