"""What the hosts of a store that learns agree on, in one record for each root.

A root is one namespace, model and dtype, so a profile is never fitted on another namespace's text.
"""

from collections.abc import Callable
from typing import NamedTuple

from kvdelta.store.backends.base import Backend
from kvdelta.store.entry import seal, unseal

_LEARNING = "learning/"
_FIRST_TOKENS = 4608  # So that the third attempt has 16,384 tokens to fit on, and a ninth of its sample to hold out.
_DRIFT, _DRIFT_TOKENS = 1.02, 8192
_RECENT_TOKENS = 4096  # About how far back the running rate looks.


class Lesson(NamedTuple):
    profile: str | None = None  # The digest of the one that new chunks are coded with.
    tokens: int = 0  # How many have been written.
    tried_at: int = 0  # What `tokens` was when a fit was last tried.
    expected: float = 0.0  # Stored bytes for each raw byte, as they were over the tokens that followed that attempt.
    recent: float = 0.0  # The same, as a running mean.
    lease: float = 0.0  # Until when some host is at work on it.
    recoded: str | None = None  # The profile that the older chunks have been coded again with.

    def after(self, tokens: int, ratio: float) -> "Lesson":
        """With a write counted."""
        since = self.tokens + tokens - self.tried_at
        recent = self.recent + (ratio - self.recent) * min(tokens / min(since, _RECENT_TOKENS), 1)
        expected = recent if since - tokens < _RECENT_TOKENS else self.expected
        return self._replace(tokens=self.tokens + tokens, recent=recent, expected=expected)

    @property
    def fit_due(self) -> bool:
        """Each time the tokens have doubled, and sooner if chunks have begun to come out larger."""
        since = self.tokens - self.tried_at
        drifted = since >= _DRIFT_TOKENS and self.recent > _DRIFT * self.expected
        return drifted or since >= max(self.tried_at, _FIRST_TOKENS)

    def work_due(self, now: float) -> bool:
        return self.lease < now and (self.fit_due or self.recoded != self.profile)


def _opened(record: bytes | None) -> tuple[Lesson, list[object]]:
    """With the fields that a later release has added."""
    fields = (unseal(record) or ([], b""))[0]
    return Lesson(*fields[: len(Lesson._fields)]), fields[len(Lesson._fields) :]


def read(backend: Backend, root: str) -> Lesson:
    return _opened(backend.read(_LEARNING + root))[0]


def change(backend: Backend, root: str, how: Callable[[Lesson], Lesson]) -> Lesson:
    def apply(record: bytes | None) -> bytes:
        lesson, later_fields = _opened(record)
        return seal([*how(lesson), *later_fields])

    return _opened(backend.update(_LEARNING + root, apply))[0]


def every(backend: Backend) -> dict[str, Lesson]:
    """By root."""
    return {name.removeprefix(_LEARNING): _opened(record)[0] for name, record in backend.scan(_LEARNING)}


def forget(backend: Backend, root: str) -> None:
    backend.update(_LEARNING + root, lambda _: None)
