"""The `name=value` options at the end of a server's URL."""

from collections.abc import Collection
from urllib.parse import parse_qsl

from kvdelta.errors import UsageError


def parse_options(query: str, known: Collection[str], service: str) -> dict[str, str]:
    """An option with an empty value counts as not given."""
    options = parse_qsl(query, keep_blank_values=True)
    for name, value in options:
        if name in known:
            continue
        listed = f"The options are {', '.join(sorted(known))}."
        # A password with a bare ? or & in it spills into the options, so this name may be part of one.
        if "@" in query or (not value and "password=" in query):
            raise UsageError(f"The {service} URL has an unknown option. Percent-encode any password. {listed}")
        raise UsageError(f"The {service} URL has the unknown option {name!r}. {listed}")
    return {name: value for name, value in options if value}
