"""What the hosts of a store that learns agree on, in one record for each root.

A root is one namespace, model and dtype, so a profile is never fitted on another namespace's text.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from kvdelta.store.auto.choice import Choice
from kvdelta.store.backends.base import Backend
from kvdelta.store.index.records import seal, unseal

_LEARNING = "learning/"
_FIRST_TOKENS = 4608  # So that the third attempt has 16,384 tokens to fit on, and a ninth of its sample to hold out.
_DRIFT, _DRIFT_TOKENS = 1.02, 18432
_RECENT_TOKENS = 4096  # About how far back the running rate looks.


class Lesson(NamedTuple):
    profile: str | None = None  # The digest of the one that new chunks are coded with.
    tokens: int = 0  # How many have been written.
    tried_at: int = 0  # What `tokens` was when a fit was last tried.
    expected: float = 0.0  # Stored bytes for each raw byte, on the chunks that were held out then.
    recent: float = 0.0  # The same for new chunks, as a running mean.
    drifted: int = 0  # For how many tokens that has stayed above what was expected.
    lease: float = 0.0  # Until when some host is at work on it.
    recoded: str | None = None  # The profile that the older chunks have been coded again with.
    trial: Sequence[Any] | None = None  # The fields of the last `Choice`.

    def after(self, tokens: int, ratio: float) -> "Lesson":
        """With a write counted."""
        recent = self.recent + (ratio - self.recent) * min(tokens / _RECENT_TOKENS, 1)
        drifted = self.drifted + tokens if 0 < _DRIFT * self.expected < recent else 0
        return self._replace(tokens=self.tokens + tokens, recent=recent, drifted=drifted)

    def tried(self, ratio: float) -> "Lesson":
        """After an attempt to fit."""
        return self._replace(tried_at=self.tokens, expected=ratio, recent=ratio, drifted=0)

    def following(self, choice: Choice) -> "Lesson":
        return self._replace(profile=choice.chosen.profile, trial=choice)

    @property
    def choice(self) -> Choice | None:
        return Choice.from_fields(self.trial) if self.trial else None

    @property
    def has_drifted(self) -> bool:
        """Whether there is enough of the new traffic for a good fit on it alone."""
        return self.drifted >= _DRIFT_TOKENS

    def fit_due(self, prefill_rate: float | None) -> bool:
        """Each time the tokens have doubled, and sooner if chunks come out larger or the engine has become quicker."""
        outrun = self.tokens > self.tried_at and (choice := self.choice) is not None and choice.outrun_by(prefill_rate)
        return outrun or self.has_drifted or self.tokens - self.tried_at >= max(self.tried_at, _FIRST_TOKENS)

    def work_due(self, now: float, prefill_rate: float | None) -> bool:
        return self.lease < now and (self.fit_due(prefill_rate) or self.recoded != self.profile)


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
