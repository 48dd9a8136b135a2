"""Estimating how long an evaluation will take."""

import time
from collections.abc import Sequence
from typing import NamedTuple

from kvdelta.kernels import threads
from kvdelta.tools.evaluation.engine import Cache, Engine

_WARM_UP_TOKENS, _TIMED_PASSES = 16, 8
_CODED_VALUES_PER_SECOND = 1e8  # About what one thread restores under `sequential`.


class Speeds(NamedTuple):
    """The seconds for a token of a prefill, for a token that is run alone, and for a token's way through a store."""

    prefill: float
    single_pass: float
    coding: float

    def duration(self, prefills: float, passes: float, coded: float) -> str:
        """Say how long so many tokens of each kind take."""
        seconds = prefills * self.prefill + passes * self.single_pass + coded * self.coding
        return f"{seconds / 3600:.1f} hours" if seconds > 5400 else f"{max(round(seconds / 60), 1)} min"


def measure(engine: Engine[Cache], tokens: Sequence[int]) -> tuple[Speeds, Cache]:
    """Time the engine on a short context, and return that context's cache too."""
    first = engine.prefill(tokens[:_WARM_UP_TOKENS])
    began = time.perf_counter()
    cache = engine.prefill(tokens)
    prefilled = time.perf_counter()
    list(engine.choices(cache, tokens[-_TIMED_PASSES - 1 :], range(1, _TIMED_PASSES + 1)))
    single_pass = (time.perf_counter() - prefilled) / _TIMED_PASSES
    # The difference leaves out recurrent states, which do not grow with the context.
    values = (engine.size(cache).values - engine.size(first).values) / (len(tokens) - _WARM_UP_TOKENS)
    coding = values / (_CODED_VALUES_PER_SECOND * threads.count())
    return Speeds((prefilled - began) / len(tokens), single_pass, coding), cache
