"""The status of `auto`'s learning, which the hosts of a store share in one record for each root.

A root is one namespace, model and dtype, so a profile is never fitted on another namespace's text.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from kvdelta.predictors.sequential import Sequential
from kvdelta.store.auto.choice import Choice
from kvdelta.store.backends.base import Backend
from kvdelta.store.index.records import seal, unseal

_LEARNING = "learning/"
_FIRST_TOKENS = 4608  # So that the third attempt has 16,384 tokens to fit on, and a ninth of its sample to hold out.
_DRIFT, _DRIFT_TOKENS = 1.02, 18432
_LOSSY_DRIFT = 1.2  # At a fixed step, the rate varies with the text far more than a lossless rung's does.
COLD_SECONDS = 3600.0  # A conversation is cold once it has gone unused this long. The store looks for such as often.
_RECENT_TOKENS = 4096  # About how far back the running rate looks.


class Status(NamedTuple):
    profile: str | None = None  # The digest of the profile that was last chosen.
    tokens: int = 0  # How many tokens have been written.
    tried_at: int = 0  # What `tokens` was when a fit was last tried.
    expected: float = 0.0  # Stored bytes for each raw byte, on the chunks that were held out then.
    recent: float = 0.0  # The same ratio for new chunks, as a running mean.
    drifted: int = 0  # For how many tokens `recent` has stayed above `expected`.
    lease: float = 0.0  # The time until which some host is at work on this root.
    recoded: str | None = None  # The profile that `learn` last coded all the older chunks again with.
    trial: Sequence[Any] | None = None  # The fields of the last `Choice`.
    moved: float = 0.0  # When chunks were last moved to the rungs of that choice, or 0 if they have not been yet.
    # Whether the profile is `sequential`'s. Then `expected` and `recent` are multiples of the bits that are asked for.
    quantises: bool = False
    is_sampling: bool = False  # Whether new chunks are kept exactly for now, so that a lossy fit can be made again.
    waiting: int = 0  # How many tokens have been kept exactly since the first lossy fit, and are yet to be quantised.

    def after(self, tokens: int, ratio: float) -> "Status":
        """Return a copy with one more write counted, whose chunks took `ratio`."""
        recent = self.recent + (ratio - self.recent) * min(tokens / _RECENT_TOKENS, 1)
        margin = _LOSSY_DRIFT if self.quantises else _DRIFT
        drifted = self.drifted + tokens if 0 < margin * self.expected < recent else 0
        new = self._replace(tokens=self.tokens + tokens, recent=recent, drifted=drifted)
        return new.sampling() if new.quantises and new.has_drifted else new

    def after_exact(self, tokens: int, ratio: float) -> "Status":
        """Return a copy with one more exact write counted, whose chunks took `ratio` of their raw bytes."""
        if self.quantises or self.is_sampling:
            return self._replace(tokens=self.tokens + tokens, waiting=self.waiting + tokens)
        return self.after(tokens, ratio)

    def after_lossy(self, tokens: int, ratio: float | None) -> "Status":
        """Return a copy with one more quantised write counted, which took `ratio` times the bits that were asked for.

        An earlier release's lossy profile is of a rung that loses more, so it is replaced at once.
        """
        return self.after(tokens, ratio or self.recent) if self.quantises else self.sampling()

    def sampling(self) -> "Status":
        """Return a copy in which new chunks are kept exactly, since a fit cannot learn from quantised rows."""
        return self if self.is_sampling else self._replace(is_sampling=True, tried_at=self.tokens, drifted=0)

    @property
    def in_use(self) -> str | None:
        """The digest of the profile that new chunks are coded with just now."""
        return None if self.is_sampling else self.profile

    def tried(self, ratio: float) -> "Status":
        """Return a copy that records an attempt to fit, after which chunks should take `ratio`."""
        return self._replace(tried_at=self.tokens, expected=ratio, recent=ratio, drifted=0, is_sampling=False)

    def unwatched(self) -> "Status":
        """Return a copy that expects no rate of new chunks, so that no change of traffic starts another fit."""
        return self._replace(expected=0.0)

    def following(self, choice: Choice) -> "Status":
        """Return a copy that records a choice, and makes its profile the one in use."""
        quantises = choice.chosen.rung == Sequential.name
        return self._replace(profile=choice.chosen.profile, trial=choice, moved=0.0, quantises=quantises)

    @property
    def choice(self) -> Choice | None:
        return Choice.from_fields(self.trial) if self.trial else None

    @property
    def profiles(self) -> list[str | None]:
        """The profiles that warm and cold conversations are coded with."""
        return [self.profile, choice.cold.profile if (choice := self.choice) else self.profile]

    @property
    def has_drifted(self) -> bool:
        """Whether there is enough of the new traffic for a good fit on it alone."""
        return self.drifted >= _DRIFT_TOKENS

    def fit_due(self, prefill_rate: float | None) -> bool:
        """Whether the tokens have doubled since the last fit, chunks have grown, or the engine has become quicker.

        A store that quantises fits again only once it has kept a new sample.
        """
        if self.quantises or self.is_sampling:
            return self.is_sampling and self.tokens - self.tried_at >= 2 * _FIRST_TOKENS
        outrun = self.tokens > self.tried_at and (choice := self.choice) is not None and choice.outrun_by(prefill_rate)
        return outrun or self.has_drifted or self.tokens - self.tried_at >= max(self.tried_at, _FIRST_TOKENS)

    def work_due(self, now: float, prefill_rate: float | None) -> bool:
        """Whether a fit or a recoding is due, and no host is at work on it."""
        moves = (any(self.profiles) and now - self.moved > COLD_SECONDS) or bool(self.trial and not self.moved)
        catches_up = self.waiting > 0 and not self.is_sampling
        return self.lease < now and (self.fit_due(prefill_rate) or moves or catches_up)


def _opened(record: bytes | None) -> tuple[Status, list[object]]:
    """Return the status in a record, and the fields that a later release has added to it."""
    fields = (unseal(record) or ([], b""))[0]
    return Status(*fields[: len(Status._fields)]), fields[len(Status._fields) :]


def read(backend: Backend, root: str) -> Status:
    return _opened(backend.read(_LEARNING + root))[0]


def change(backend: Backend, root: str, how: Callable[[Status], Status]) -> Status:
    def apply(record: bytes | None) -> bytes:
        learnt, later_fields = _opened(record)
        return seal([*how(learnt), *later_fields])

    return _opened(backend.update(_LEARNING + root, apply))[0]


def every(backend: Backend) -> dict[str, Status]:
    """Return the status of each root."""
    return {name.removeprefix(_LEARNING): _opened(record)[0] for name, record in backend.scan(_LEARNING)}


def forget(backend: Backend, root: str) -> None:
    backend.update(_LEARNING + root, lambda _: None)
