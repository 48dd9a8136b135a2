"""Validating the names that users give to profiles and conversations, which become file names."""

import re
import sys
import unicodedata

from kvdelta.errors import UsageError

_MAX_CHARACTERS, _MAX_BYTES = 64, 249  # A file's name has at most 255 bytes, its suffix included.
_JOINERS = "\u200c\u200d"  # Persian and the Indic scripts spell words with these.
_WINDOWS_DEVICE = re.compile(r"(con|prn|aux|nul|(com|lpt)[0-9¹²³])(\..*)?", re.IGNORECASE)


def normal(name: str) -> str:
    """Return `name` in Unicode's NFC form, so that an accented letter has one spelling however it was typed."""
    return unicodedata.normalize("NFC", name)


def checked(name: str, what: str) -> str:
    """Return `name` in normal form, or raise `UsageError` if it cannot be a file name. `what` is what it names."""

    def allowed(char: str) -> bool:
        return unicodedata.category(char)[0] in "LMN" or char in "_.-" + _JOINERS

    name = normal(name)
    if not name or name[0] in ".-" or not all(map(allowed, name)):
        raise UsageError(f"{name!r} cannot name a {what}. Use letters, digits, dots, hyphens and underscores.")
    if sys.platform == "win32" and _WINDOWS_DEVICE.fullmatch(name):
        raise UsageError(f"{name!r} cannot name a {what}, since Windows keeps it for a device. Choose another.")
    if len(name) > _MAX_CHARACTERS or len(name.encode()) > _MAX_BYTES:
        raise UsageError(
            f"{name!r} cannot name a {what}: it is over {_MAX_CHARACTERS} letters or {_MAX_BYTES} bytes. Shorten it."
        )
    return name
