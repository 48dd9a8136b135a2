"""Timing vLLM's own prefills and the connector's loads, so that `auto` loads only what comes sooner than a prefill."""

import itertools
import time
from collections.abc import Iterable, Sequence

from kvdelta.engines.vllm.lookups import Hit
from kvdelta.store.speeds import FEWEST_TOKENS, Speeds

_ROOT = ""  # One engine serves one model.
_LEAST_PATIENCE, _MOST_PATIENCE = 0.1, 10.0  # In seconds.


class Costs:
    """With `skips` false, every hit is loaded, and a look-up is given up only if it takes very long."""

    def __init__(self, prefill_rate: float | None, *, skips: bool) -> None:
        self._speeds, self._skips = Speeds(prefill_rate), skips
        self._numbers, self._last_end = itertools.count(), 0.0
        self._steps: dict[int, tuple[float, int, int, float]] = {}  # When it began, its longest prefill, and its share.
        self._is_new = False

    def step_begins(self, spans: Sequence[tuple[int, int]]) -> int | None:
        """`spans` is the positions that each request computes. Returns a number if the step is to be timed."""
        start, stop = max(spans, key=lambda span: span[1] - span[0], default=(0, 0))
        if stop - start < FEWEST_TOKENS:
            return None
        share = (stop - start) / sum(last - first for first, last in spans)
        self._steps[number := next(self._numbers)] = time.monotonic(), start, stop, share
        return number

    def steps_ended(self, numbers: Iterable[int]) -> None:
        """vLLM may schedule a step while the one before it still runs."""
        for number in sorted(self._steps.keys() & set(numbers)):
            (began, start, stop, share), now = self._steps.pop(number), time.monotonic()
            if number:  # The first prefill also warms the engine up.
                self._speeds.note_prefill(_ROOT, start, stop, share * (now - max(began, self._last_end)))
            self._last_end, self._is_new = now, True

    def take_prefill_rate(self) -> float | None:
        """In tokens per second, if it has been measured since the last call."""
        is_new, self._is_new = self._is_new, False
        return self._speeds.prefill_rate(_ROOT) if is_new else None

    def note_load(self, hit: Hit, start: int, seconds: float) -> None:
        self._speeds.note_restore(hit.path, start, seconds)

    def loses(self, hit: Hit, start: int) -> bool:
        return self._skips and self._speeds.why_skip(_ROOT, hit.path, start) is not None

    def patience(self, start: int, stop: int) -> float:
        """How long to wait for a look-up: as long as the prefill that it could spare."""
        prefill = self._speeds.prefill_seconds(_ROOT, start, stop) if self._skips else None
        return _MOST_PATIENCE if prefill is None else min(max(prefill, _LEAST_PATIENCE), _MOST_PATIENCE)
