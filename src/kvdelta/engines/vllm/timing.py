"""Timing vLLM's own prefills, for the cost model."""

import itertools
import time
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from kvdelta.store.costs import FEWEST_TOKENS, CostModel


class _TimedStep(NamedTuple):
    began: float
    start: int  # The positions of the step's longest prefill.
    stop: int
    share: float  # That prefill's share of the step's tokens.


class StepTimer:
    """Times the steps that hold a prefill, and tells the cost model of each."""

    def __init__(self, costs: CostModel) -> None:
        self._costs = costs
        self._numbers, self._last_end = itertools.count(), 0.0
        self._steps: dict[int, _TimedStep] = {}
        self._has_new_rate = False

    def step_begins(self, ranges: Sequence[tuple[int, int]]) -> int | None:
        """Return a number for a step that is worth timing. `ranges` has the positions that each request computes."""
        start, stop = max(ranges, key=lambda each: each[1] - each[0], default=(0, 0))
        if stop - start < FEWEST_TOKENS:
            return None
        number, share = next(self._numbers), (stop - start) / sum(last - first for first, last in ranges)
        self._steps[number] = _TimedStep(time.monotonic(), start, stop, share)
        return number

    def steps_ended(self, numbers: Iterable[int]) -> None:
        for number in sorted(self._steps.keys() & set(numbers)):
            step, now = self._steps.pop(number), time.monotonic()
            seconds = now - max(step.began, self._last_end)  # vLLM may schedule a step while the previous one runs.
            if number > 0:  # The first prefill also warms the engine up.
                self._costs.note_prefill(step.start, step.stop, step.share * seconds)
            self._last_end, self._has_new_rate = now, True

    def take_prefill_rate(self) -> float | None:
        """Return the prefill's tokens per second, or None if no step has been timed since the last call."""
        is_new, self._has_new_rate = self._has_new_rate, False
        return self._costs.prefill_rate if is_new else None
