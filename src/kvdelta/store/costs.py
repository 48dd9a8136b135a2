"""The cost model: how fast an engine prefills and a store restores, and so whether a restore is worth making."""

import logging
import time
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from kvdelta.errors import UsageError
from kvdelta.io import files
from kvdelta.kernels import threads
from kvdelta.store.entry import Step, with_provenance
from kvdelta.store.index.trie import length_of

_log = logging.getLogger(__name__)

# A smaller prefill or restore is mostly fixed costs, so it is not measured.
FEWEST_TOKENS, _FEWEST_BYTES = 64, 1_000_000
_DECAY = 0.8  # The weight that earlier prefills keep after each new one.
# Attention doubles the cost of a token by about half this position in the smallest models, and later in larger ones.
# So the prefill of a long prompt is overestimated from that of a short one, and a doubtful restore goes ahead.
_ATTENTION_TOKENS = 4096
_KEPT_RESTORES, _KEPT_SECONDS = 4, 600.0  # When its measurements expire, a restore that was skipped is tried again.
_MARGIN_SECONDS = 0.02  # A restore is skipped only if it loses by more than this.
_FEWEST_GAINED = 16  # A restore that gains fewer tokens is never worth replacing the engine's cache.
_ASSUMED_SPEEDUP = 16  # How much faster than a prefill a restore is taken to be, until both are measured.


def _work(start: int, stop: int) -> int:
    """Return a number that is proportional to the time that a prefill of these positions takes."""
    return (stop - start) * (_ATTENTION_TOKENS + start + stop)


def _decoded_part(path: Sequence[Step], start: int) -> tuple[str, int, int]:
    """Return the main rung, the tokens and the raw bytes of the chunks that a restore from `start` on decodes."""
    entries, by_rung = [entry for entry, stop in path if stop > start], Counter[str]()
    for entry in entries:
        by_rung[entry.rung] += entry.raw_size
    rung = max(by_rung, key=by_rung.__getitem__, default="")
    return rung, sum(entry.stop - entry.start for entry in entries), by_rung.total()


class CostModel:
    """What prefills and restores of one model have cost on this host. Threads may share one.

    Args:
        given_rate: A prefill rate, in tokens per second, that takes the place of all measurements of prefills.
    """

    def __init__(self, given_rate: float | None = None) -> None:
        self.given_rate = given_rate
        self._prefills = 0.0, 0.0, 0.0  # Decaying sums of their tokens, work and seconds.
        self._restores: dict[str, list[tuple[float, float]]] = {}  # By rung: when each ran, and its seconds a token.
        self._rate_file: Path | None = None

    def note_prefill(self, start: int, stop: int, seconds: float) -> None:
        """Record how long the engine took to compute the positions from `start` to `stop`."""
        if stop - start >= FEWEST_TOKENS and seconds > 0:
            tokens, work, spent = (_DECAY * total for total in self._prefills)
            self._prefills = tokens + stop - start, work + _work(start, stop), spent + seconds

    @property
    def prefill_rate(self) -> float | None:
        """The tokens per second of a prefill, or None before any has been timed."""
        tokens, _, seconds = self._prefills
        return self.given_rate or (tokens / seconds if tokens else None)

    def prefill_seconds(self, start: int, stop: int) -> float | None:
        if self.given_rate:
            return (stop - start) / self.given_rate
        _, work, seconds = self._prefills
        return _work(start, stop) * seconds / work if work else None

    def load_prefill_rate(self, identity: str) -> None:
        """Start from a model's last saved rate. After a restart every prompt may be restored, and none is timed."""
        self._rate_file = files.cache_folder() / "prefill-rates" / identity
        try:
            self.note_prefill(0, FEWEST_TOKENS, FEWEST_TOKENS / float(self._rate_file.read_bytes()))
        except (OSError, ValueError, ZeroDivisionError) as error:
            _log.debug("There is no saved prefill rate: %s", error)

    def save_prefill_rate(self) -> None:
        """Save the rate where `load_prefill_rate` looked for it."""
        if self._rate_file and (rate := self.prefill_rate):
            try:
                files.make_folder(self._rate_file.parent)
                files.write_bytes(self._rate_file, repr(rate).encode(), overwrite=True)
            except UsageError as error:
                _log.info("The prefill rate was not saved: %s", error)

    def note_restore(self, tokens: int, seconds: float, rung: str = "") -> None:
        if tokens >= FEWEST_TOKENS:
            kept = self._restores.get(rung, [])[1 - _KEPT_RESTORES :]
            self._restores[rung] = [*kept, (time.monotonic(), seconds / tokens)]

    def note_path_restore(self, path: Sequence[Step], start: int, seconds: float) -> None:
        """Record how long it took to restore a stored path from position `start` on."""
        rung, tokens, size = _decoded_part(path, start)
        if size >= _FEWEST_BYTES:
            self.note_restore(tokens, seconds, rung)

    def restore_seconds(self, tokens: int, rung: str = "") -> float | None:
        """Estimate a restore from the quickest recent one. That takes two, since the first also loads a profile."""
        recent = [cost for when, cost in self._restores.get(rung, ()) if time.monotonic() - when < _KEPT_SECONDS]
        return min(recent) * tokens if len(recent) >= 2 else None

    def why_skip(self, path: Sequence[Step], start: int) -> str | None:
        """Return why to prefill a path from `start` on instead of restoring it, if that is known to be quicker."""
        (rung, tokens, _), stop = _decoded_part(path, start), length_of(path)
        restore, prefill = self.restore_seconds(tokens, rung), self.prefill_seconds(start, stop)
        if restore is None or prefill is None or restore <= prefill + _MARGIN_SECONDS:
            return None
        return (
            f"the store has {stop - start:,} tokens, but restoring them would take about {restore:.2f} s, "
            f"and a prefill {prefill:.2f} s"
        )

    def is_worth(self, restored: int, gained: int) -> bool:
        """Whether an engine that can only restore whole caches should restore so many tokens to gain the last few."""
        if gained < _FEWEST_GAINED:
            return False
        restore, rate = self.restore_seconds(restored), self.prefill_rate
        if restore is None or rate is None:
            return gained * _ASSUMED_SPEEDUP > restored
        return restore <= gained / rate + _MARGIN_SECONDS

    def seconds_saved(self, gained: int, restore_seconds: float) -> float | None:
        """Return how much sooner a restore gave `gained` tokens than a prefill would have."""
        rate = self.prefill_rate
        return gained / rate - restore_seconds if rate else None


class CostModels:
    """A cost model for each of the models that one store serves."""

    def __init__(self, given_rate: float | None) -> None:
        self.given_rate = given_rate
        self.restore_threads = threads.count()  # How many a restore runs on, and so how many `auto` times it on.
        self._by_root: dict[str, CostModel] = {}

    def of(self, root: str) -> CostModel:
        model = self._by_root.setdefault(with_provenance(root, "exact"), CostModel())
        model.given_rate = self.given_rate
        return model
