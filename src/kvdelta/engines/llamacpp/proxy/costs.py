"""What a token costs to prefill and to restore on one server, from which follows whether a restore is worth it."""

import contextlib
from pathlib import Path

from kvdelta.errors import UsageError
from kvdelta.io import files

_FEWEST_TOKENS = 128  # A shorter prefill or restore is mostly fixed costs.
_FEWEST_GAINED = 16
_DECAY = 0.8  # What the earlier measurements still count for, after each new one.
_ASSUMED_LEAD = 16  # Of a restore over a prefill, until both are measured.


class _Rate:
    def __init__(self) -> None:
        self.tokens = self.seconds = 0.0

    def add(self, tokens: float, seconds: float) -> None:
        if tokens >= _FEWEST_TOKENS and seconds > 0:
            self.tokens, self.seconds = _DECAY * self.tokens + tokens, _DECAY * self.seconds + seconds

    @property
    def per_second(self) -> float | None:
        return self.tokens / self.seconds if self.tokens else None


class Costs:
    def __init__(self) -> None:
        self.prefill, self._restore, self._has_restored = _Rate(), _Rate(), False
        self._note: Path | None = None

    def recall(self, identity: str) -> None:
        """After a restart every prompt may be restored, and then no prefill is timed. So the last rate is kept."""
        self._note = files.cache_folder() / "prefill-rates" / identity
        with contextlib.suppress(OSError, ValueError, ZeroDivisionError):
            self.prefill.add(_FEWEST_TOKENS, _FEWEST_TOKENS / float(self._note.read_bytes()))

    def remember(self) -> None:
        if self._note and (rate := self.prefill.per_second):
            with contextlib.suppress(UsageError):
                files.make_folder(self._note.parent)
                files.write_bytes(self._note, repr(rate).encode(), overwrite=True)

    def note_restore(self, tokens: int, seconds: float) -> None:
        """The first does not count, since it also loads code and a profile."""
        if self._has_restored:
            self._restore.add(tokens, seconds)
        self._has_restored = True

    def is_worth(self, restored: int, gained: int) -> bool:
        """Whether to restore so many tokens, of which the slot lacks `gained`."""
        if gained < _FEWEST_GAINED:
            return False
        prefill, restore = self.prefill.per_second, self._restore.per_second
        worth = gained * (restore / prefill if prefill and restore else _ASSUMED_LEAD) > restored
        if not worth and 2 * gained > restored:  # One slow restore must not be the last that is ever measured.
            self._restore.seconds *= _DECAY
        return worth

    def seconds_saved(self, gained: int, restore_seconds: float) -> float | None:
        rate = self.prefill.per_second
        return gained / rate - restore_seconds if rate else None
