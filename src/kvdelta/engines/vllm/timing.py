"""Timing vLLM's own prefills, for the cost model."""

import itertools
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from kvdelta.store.costs import FEWEST_TOKENS, CostModel


class _TimedStep(NamedTuple):
    start: int  # The positions of the step's longest prefill.
    stop: int
    share: float  # That prefill's share of the step's tokens.
    seconds: list[float]  # For each rank that has reported.


class StepTimer:
    """Has the ranks time the steps that hold a prefill, and tells the cost model of each.

    The scheduler's own clock would not do: with asynchronous scheduling, it can hear from a step before that has run.
    """

    def __init__(self, costs: CostModel, ranks: int) -> None:
        self._costs, self._ranks, self._numbers = costs, ranks, itertools.count()
        self._steps: dict[int, _TimedStep] = {}
        self._has_new_rate = False

    def step_begins(self, ranges: Sequence[tuple[int, int]]) -> int | None:
        """Return a number for a step that is worth timing. `ranges` has the positions that each request computes."""
        start, stop = max(ranges, key=lambda each: each[1] - each[0], default=(0, 0))
        if stop - start < FEWEST_TOKENS:
            return None
        number, share = next(self._numbers), (stop - start) / sum(last - first for first, last in ranges)
        self._steps[number] = _TimedStep(start, stop, share, [])
        return number

    def steps_ended(self, timed: Iterable[tuple[int, float]]) -> None:
        """Take the ranks' times. A step counts once all have reported, and takes as long as the slowest."""
        for number, seconds in timed:
            (step := self._steps[number]).seconds.append(seconds)
            if len(step.seconds) == self._ranks:
                del self._steps[number]
                if number > 0:  # The first prefill also warms the engine up.
                    self._costs.note_prefill(step.start, step.stop, step.share * max(step.seconds))
                self._has_new_rate = True

    def take_prefill_rate(self) -> float | None:
        """Return the prefill's tokens per second, or None if no step has been timed since the last call."""
        is_new, self._has_new_rate = self._has_new_rate, False
        return self._costs.prefill_rate if is_new else None
