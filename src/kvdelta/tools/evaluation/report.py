"""The results of an evaluation, which `--json` prints as they are."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from kvdelta.tools.evaluation.intervals import Score, margin_of_mean
from kvdelta.tools.evaluation.scoring import Comparison

EXACT, OTHER_TEXT = "exact", "another text"


class Method(NamedTuple):
    """What made a row's caches.

    Attributes:
        bits: The rate that was asked for, or that a yardstick is known by.
        rate: The name of the `Rate`, if it is one.
        turns: How many turns each saved and restored the cache.
    """

    name: str
    bits: float | None = None
    rate: str | None = None
    turns: int = 0


class Outcome(NamedTuple):
    """What one method did on one passage.

    Attributes:
        answers: For each task that was asked, whether each answer was right.
        values: How many the exact cache has.
    """

    answers: dict[str, list[bool]]
    comparisons: list[Comparison]
    values: int
    bytes: int | None
    restore_seconds: float | None = None


@dataclass(frozen=True)
class Row:
    """One method's results on all the passages of one text and length."""

    text: str
    context: int
    method: str
    bits: float | None
    rate: str | None
    turns: int
    bits_per_value: float | None  # From the real bytes.
    bytes: int | None  # Of one context, on average.
    restore_tokens_per_second: float | None
    tasks: dict[str, Score]
    all_tasks: Score | None
    retrieval: float | None  # The share of the planted facts that the model repeats.
    kl: float  # In nats per token, from the exact cache's predictions.
    kl_margin: float
    kl_coverage: float
    perplexity_change: float | None  # Relative: 0.01 is a rise of 1%.
    top1_agreement: float

    @classmethod
    def of(cls, text: str, context: int, method: Method, exact: Sequence[Outcome], own: Sequence[Outcome]) -> "Row":
        def score(*tasks: str) -> Score:
            return Score.of(*([x for each in side for t in tasks for x in each.answers[t]] for side in (exact, own)))

        tasks, compared = {task: score(task) for task in own[0].answers}, [x for o in own for x in o.comparisons]
        size, seconds = sum(each.bytes or 0 for each in own), sum(each.restore_seconds or 0 for each in own)
        kls, losses = [x.kl for x in compared], [x.extra_loss for x in compared if x.extra_loss is not None]
        return cls(
            text,
            context,
            *method,
            bits_per_value=8 * size / sum(each.values for each in own) if size else None,
            bytes=size // len(own) or None,
            restore_tokens_per_second=context * len(own) / seconds if seconds else None,
            tasks=tasks,
            all_tasks=score(*tasks) if tasks else None,
            retrieval=tasks["facts"].right / tasks["facts"].asked if "facts" in tasks else None,
            kl=statistics.fmean(kls),
            kl_margin=margin_of_mean(kls),
            kl_coverage=statistics.fmean(x.coverage for x in compared),
            perplexity_change=math.expm1(statistics.fmean(losses)) if losses else None,
            top1_agreement=statistics.fmean(x.agrees for x in compared),
        )

    @property
    def lost_tasks(self) -> list[str]:
        """The tasks whose whole interval lies below the exact cache's score. All of them together count as one more."""
        lost = [task for task, score in self.tasks.items() if score.is_worse]
        return lost or (["the tasks together"] if self.all_tasks and self.all_tasks.is_worse else [])


@dataclass(frozen=True)
class LeftOut:
    """A task that the model fails even with its exact cache."""

    text: str
    context: int
    task: str
    right: int
    asked: int


@dataclass(frozen=True)
class Recommendation:
    """The rate to use, or with no `flag` that none is safe. `summary` says so in words, with the evidence."""

    summary: str
    flag: str | None = None
    bits: float | None = None
    times_smaller: float | None = None


@dataclass(frozen=True)
class Report:
    model: str
    rows: list[Row]
    left_out: list[LeftOut]
    notes: list[str]
    not_installed: list[str]
    recommendation: Recommendation
