"""95% confidence intervals."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

_Z = statistics.NormalDist().inv_cdf(0.975)
_CHANGES = np.linspace(-1, 1, 2001)


@dataclass(frozen=True)
class Score:
    """A method's answers, beside the exact cache's to the same questions.

    Attributes:
        lost: How many only the exact cache got right.
        gained: How many only this method got right.
        low, high: The interval of the change in the share of right answers.
    """

    right: int
    asked: int
    lost: int
    gained: int
    low: float
    high: float

    @classmethod
    def of(cls, exact: Sequence[bool], other: Sequence[bool]) -> "Score":
        pairs = list(zip(exact, other, strict=True))
        lost, gained = pairs.count((True, False)), pairs.count((False, True))
        return cls(sum(other), len(pairs), lost, gained, *paired_change(lost, gained, len(pairs)))

    @property
    def is_worse(self) -> bool:
        return self.high < 0


def paired_change(lost: int, gained: int, count: int) -> tuple[float, float]:
    """Return Tango's score interval for the difference of two shares that were measured on the same `count` items.

    It holds each change that a score test would not reject. Unlike a bootstrap's, it is not empty where no answer
    has changed.
    """
    linear = (2 * count - gained + lost) * _CHANGES - gained - lost
    discriminant = linear**2 + 8 * count * lost * _CHANGES * (1 - _CHANGES)
    lost_share = (np.sqrt(np.maximum(discriminant, 0)) - linear) / (4 * count)  # The likeliest, under each change.
    variance = count * (2 * lost_share + _CHANGES * (1 - _CHANGES))
    kept = _CHANGES[(gained - lost - count * _CHANGES) ** 2 <= _Z**2 * variance + 1e-9]
    return round(float(kept[0]), 3), round(float(kept[-1]), 3)


def margin_of_mean(values: Sequence[float]) -> float:
    """Return half the width of the interval of a mean of many values."""
    return _Z * statistics.stdev(values) / math.sqrt(len(values))
