"""Validating the names that users give to profiles and conversations, which become file names."""

import unicodedata

from kvdelta.errors import UsageError

_MOST_CHARACTERS, _MOST_BYTES = 64, 249  # A file's name has at most 255 bytes, its suffix included.
_JOINERS = "\u200c\u200d"  # Persian and the Indic scripts spell words with these.


def normal(name: str) -> str:
    """One spelling for an accented letter, whichever way the keyboard composed it."""
    return unicodedata.normalize("NFC", name)


def checked(name: str, what: str) -> str:
    """`name` in its normal spelling. Raises `UsageError` if it is not fit to be a file name."""

    def allowed(char: str) -> bool:
        return unicodedata.category(char)[0] in "LMN" or char in "_.-" + _JOINERS

    name = normal(name)
    if not name or name[0] in ".-" or not all(map(allowed, name)):
        raise UsageError(f"{name!r} cannot name a {what}. Use letters, digits, dots, hyphens and underscores.")
    if len(name) > _MOST_CHARACTERS or len(name.encode()) > _MOST_BYTES:
        raise UsageError(
            f"{name!r} cannot name a {what}: it is over {_MOST_CHARACTERS} letters or {_MOST_BYTES} bytes. Shorten it."
        )
    return name
