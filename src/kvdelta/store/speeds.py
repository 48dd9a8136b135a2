"""What this host has measured: how fast its engine prefills, and how fast rows come back from the store."""

import time
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from kvdelta.store.entry import Step, with_provenance
from kvdelta.store.trie import length_of

FEWEST_TOKENS, _FEWEST_BYTES = 64, 1_000_000  # A smaller prefill or restore is mostly fixed costs.
_DECAY = 0.8  # What the earlier prefills still count for, after each new one.
# Attention doubles the cost of a token by about half this position in the smallest models, and later in larger ones.
# So the prefill of a long prompt is overestimated from that of a short one, and a doubtful restore goes ahead.
_ATTENTION_TOKENS = 4096
_KEPT_RESTORES, _KEPT_SECONDS = 4, 600.0  # When its measurements expire, a rung that was skipped is tried again.
_MARGIN_SECONDS = 0.02


class _Prefills(NamedTuple):
    tokens: float = 0.0
    work: float = 0.0
    seconds: float = 0.0


def _work(start: int, stop: int) -> int:
    return (stop - start) * (_ATTENTION_TOKENS + start + stop)


def _load(path: Sequence[Step], start: int) -> tuple[str, int]:
    """The rung that has most of a path's bytes after `start`, and all those bytes, raw."""
    by_rung = Counter[str]()
    for entry, stop in path:
        by_rung[entry.rung] += entry.raw_size if stop > start else 0
    return by_rung.most_common(1)[0][0], by_rung.total()


class Speeds:
    """Prefills are kept apart by root, since one store may serve several models. Threads may share one.

    Args:
        prefill_rate: In tokens per second. It stands in for all measurements of prefills.
    """

    def __init__(self, prefill_rate: float | None) -> None:
        self.given_rate = prefill_rate
        self._prefills: dict[str, _Prefills] = {}  # By exact root.
        self._restores: dict[str, list[tuple[float, float]]] = {}  # By rung: when, and the seconds for a raw byte.

    def note_prefill(self, root: str, start: int, stop: int, seconds: float) -> None:
        if stop - start >= FEWEST_TOKENS:
            new = stop - start, _work(start, stop), seconds
            old = self._seen(root) or _Prefills()
            self._prefills[with_provenance(root, "exact")] = _Prefills(
                *(_DECAY * a + b for a, b in zip(old, new, strict=True))
            )

    def note_restore(self, path: Sequence[Step], start: int, seconds: float) -> None:
        rung, size = _load(path, start)
        if size >= _FEWEST_BYTES:
            kept = self._restores.get(rung, [])[1 - _KEPT_RESTORES :]
            self._restores[rung] = [*kept, (time.monotonic(), seconds / size)]

    def prefill_rate(self, root: str) -> float | None:
        """In tokens per second, or None before any prefill has been timed."""
        seen = self._seen(root)
        return self.given_rate or (seen.tokens / seen.seconds if seen else None)

    def prefill_seconds(self, root: str, start: int, stop: int) -> float | None:
        if self.given_rate:
            return (stop - start) / self.given_rate
        return _work(start, stop) * seen.seconds / seen.work if (seen := self._seen(root)) else None

    def why_skip(self, root: str, path: Sequence[Step], start: int) -> str | None:
        """The reason to prefill a path from `start` on instead of restoring it, if that is known to be quicker."""
        (rung, size), stop = _load(path, start), length_of(path)
        costs = [cost for when, cost in self._restores.get(rung, ()) if time.monotonic() - when < _KEPT_SECONDS]
        if len(costs) < 2:  # A first restore also loads the profile.
            return None
        prefill = self.prefill_seconds(root, start, stop)
        if prefill is None or (restore := min(costs) * size) <= prefill + _MARGIN_SECONDS:
            return None
        return (
            f"the store has {stop - start:,} tokens, but restoring them would take about {restore:.2f} s, "
            f"and a prefill {prefill:.2f} s"
        )

    def _seen(self, root: str) -> _Prefills | None:
        return self._prefills.get(with_provenance(root, "exact"))
