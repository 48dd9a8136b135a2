"""Timing vLLM's own prefills, for the cost model."""

import itertools
import time
from collections.abc import Iterable, Sequence

from kvdelta.store.costs import FEWEST_TOKENS, CostModel


class StepTimer:
    """Times the steps that hold a prefill, and tells the cost model of each."""

    def __init__(self, costs: CostModel) -> None:
        self._costs = costs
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
                self._costs.note_prefill(start, stop, share * (now - max(began, self._last_end)))
            self._last_end, self._is_new = now, True

    def take_prefill_rate(self) -> float | None:
        """In tokens per second, if it has been measured since the last call."""
        is_new, self._is_new = self._is_new, False
        return self._costs.prefill_rate if is_new else None
