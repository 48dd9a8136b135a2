"""The course of an evaluation: the exact cache, another text's, each rate at once and in turns, and the yardsticks."""

import contextlib
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Generic

from kvdelta.errors import EngineError, UsageError
from kvdelta.io.progress import Progress
from kvdelta.tools.evaluation import passages, scoring, timing
from kvdelta.tools.evaluation.engine import Cache, Engine, Prediction, Rate, Unavailable, Yardstick
from kvdelta.tools.evaluation.passages import ROOM, SCORED_TOKENS, Passage
from kvdelta.tools.evaluation.recommendation import recommend
from kvdelta.tools.evaluation.report import EXACT, OTHER_TEXT, LeftOut, Method, Outcome, Report, Row
from kvdelta.tools.evaluation.stores import ScratchStores

RATES = (0.25, 1.0, 1.5, 2.0, 3.0)  # The first is far too low, and shows what a failure looks like.
TURNS = 20
_USUAL_CONTEXT, SHORTEST_CONTEXT = 4096, 64
_FITTED_CHAT_TOKENS, _FITTED_CHATS = 2368, 2  # Together they are just more than a store waits for before its first fit.
_OTHER_TEXT_TOKENS = 256


@dataclass(frozen=True)
class Plan:
    """What the user asked to have measured.

    Args:
        texts: The texts, by their names.
        contexts: Their lengths, or none for the usual one.
        windows: How many passages to take from each text.
        questions: How many of each task to ask of each passage.
        turns: In how many the second half of a context is added, to see whether a rate drifts. With 0, that is skipped.
    """

    texts: Mapping[str, str]
    contexts: Sequence[int]
    windows: int
    questions: int
    turns: int


@dataclass(frozen=True)
class _Prefilled(Generic[Cache]):
    """A passage with its exact cache, that of its first `middle` tokens, and what the exact cache made of it."""

    passage: Passage
    middle: int
    opening: Cache
    cache: Cache
    predictions: list[Prediction]
    outcome: Outcome


@dataclass(frozen=True)
class _Case(Generic[Cache]):
    """The passages of one text at one length, and the tasks that the exact cache can do on them."""

    text: str
    length: int
    passages: list[_Prefilled[Cache]]
    tasks: list[str]


# Gives a method's cache of a passage, its size in bytes, and the seconds that its restore took.
_Maker = Callable[[_Prefilled[Cache]], tuple[Cache, int | None, float | None]]


def _lengths(engine: Engine[Cache], asked: Sequence[int]) -> list[int]:
    usual = max(min(_USUAL_CONTEXT, engine.limit - ROOM), SHORTEST_CONTEXT) if engine.limit else _USUAL_CONTEXT
    lengths = list(dict.fromkeys(asked or [usual]))
    if engine.limit and max(lengths) + ROOM > engine.limit:
        raise UsageError(
            f"{max(lengths):,} tokens, and {ROOM} more for the questions, do not fit the context of {engine.limit:,}. "
            f"{engine.longer_limit}"
        )
    return lengths


class Evaluation(Generic[Cache]):
    """One evaluation of one model.

    Args:
        folder: For scratch files. The caller removes it.
        say: Is given the estimate of the time, and then a line for each row as soon as that is known.
    """

    def __init__(
        self, engine: Engine[Cache], rates: Sequence[Rate], folder: Path, track: Progress, say: Callable[[str], None]
    ) -> None:
        self._engine, self._rates, self._track, self._say = engine, rates, track, say
        self._stores = ScratchStores(engine, folder)
        self._rows: list[Row] = []
        self._left_out: list[LeftOut] = []
        self._notes: list[str] = []
        self._count_answer: Callable[[], None] = lambda: None

    def run(self, plan: Plan, not_installed: Sequence[str] = ()) -> Report:
        engine, lengths = self._engine, _lengths(self._engine, plan.contexts)
        wanted = [
            (name, passages.of_text(engine, name, text, length, plan.windows, plan.questions))
            for name, text in plan.texts.items()
            for length in lengths
        ]
        self._notes += [
            f"The text {name} is long enough for only {len(each)} of the {plan.windows} passages."
            for name, each in wanted
            if len(each) < plan.windows
        ]
        other_text = next(passages.other_chats(engine, min(_OTHER_TEXT_TOKENS, *lengths)))
        other = self._announce([passage for _, each in wanted for passage in each], plan.turns, other_text)
        with contextlib.closing(self._stores):
            cases = [self._exact_case(text, each) for text, each in wanted]
            self._measure([case for case in cases if case.tasks], Method(OTHER_TEXT), lambda _: (other, None, None))
            if engine.has_rows(other):
                self._fit()
            for rate in self._rates:
                self._measure_rate(cases, rate, plan.turns)
            for yardstick in engine.yardsticks():
                self._measure_yardstick(cases, yardstick)
        order = [(case.text, case.length) for case in cases]
        rows = sorted(self._rows, key=lambda row: order.index((row.text, row.context)))
        chosen = recommend(rows, {rate.name: rate.flag for rate in self._rates}, self._left_out)
        return Report(engine.name, rows, self._left_out, [*self._notes, *engine.notes], list(not_installed), chosen)

    def _announce(self, every: Sequence[Passage], turns: int, other: Sequence[int]) -> Cache:
        """Say how long the evaluation will take, from the time of another text's cache. Return that cache."""
        engine, rates, questions = self._engine, len(self._rates), [x for each in every for x in each.questions]
        speeds, cache = timing.measure(engine, other)
        rows, tokens = 1 + rates * (2 if turns else 1) + len(engine.yardsticks()), sum(len(x.context) for x in every)
        prefills = tokens * (1 + (rates / 2 if turns else 0) + engine.prefills_yardsticks)
        prefills += _FITTED_CHATS * _FITTED_CHAT_TOKENS + rows * sum(len(each.tokens) for each in questions)
        passes = rows * (SCORED_TOKENS * len(every) + sum(len(each.positions) for each in questions))
        coded = rates * tokens * (1 + turns)
        self._say(
            f"Asking {len(questions):,} questions of each of {rows} kinds of cache. "
            f"That takes about {speeds.duration(prefills, passes, coded)}, or a few times as long where a "
            "long context slows the model. Fewer --windows or --bits are quicker."
        )
        return cache

    def _exact_case(self, text: str, each: Sequence[Passage]) -> _Case[Cache]:
        """Prefill and question a text's passages. A task is left out unless half of its answers are right."""
        length, tasks = len(each[0].context), [*dict.fromkeys(x.task for x in each[0].questions)]
        with self._bar(EXACT, each, tasks):
            prefilled = [self._prefilled(passage, tasks) for passage in each]
        outcomes = [passage.outcome for passage in prefilled]
        for task in list(tasks):
            answers = [right for outcome in outcomes for right in outcome.answers[task]]
            if 2 * sum(answers) < len(answers):
                self._left_out.append(LeftOut(text, length, task, sum(answers), len(answers)))
                tasks.remove(task)
        case = _Case(text, length, prefilled, tasks)
        kept = [x._replace(answers={task: x.answers[task] for task in tasks}) for x in outcomes]
        self._add_row(case, Method(EXACT, 8 * (outcomes[0].bytes or 0) / outcomes[0].values), kept)
        return case

    def _prefilled(self, passage: Passage, tasks: Sequence[str]) -> _Prefilled[Cache]:
        engine, middle = self._engine, len(passage.context) // 2
        opening = engine.prefill(passage.context[:middle])
        cache = engine.prefill(passage.context, opening)
        predictions = engine.predictions(cache, passage.continuation[:-1])
        comparisons = list(map(scoring.compare, predictions, predictions, passage.continuation[1:]))
        outcome = Outcome(self._answers(cache, passage, tasks), comparisons, *engine.size(cache))
        return _Prefilled(passage, middle, opening, cache, predictions, outcome)

    @contextlib.contextmanager
    def _bar(self, name: str, each: Iterable[Passage], tasks: Sequence[str]) -> Iterator[None]:
        """Show a bar that moves with each question."""
        total = sum(question.task in tasks for passage in each for question in passage.questions)
        with self._track.bar(total, name) as show:
            counts = itertools.count(1)
            self._count_answer = lambda: show(next(counts))
            yield

    def _answers(self, cache: Cache, passage: Passage, tasks: Iterable[str]) -> dict[str, list[bool]]:
        answers: dict[str, list[bool]] = {task: [] for task in tasks}
        for question in passage.questions:
            if question.task in answers:
                answers[question.task].append(scoring.is_answered(self._engine, cache, question))
                self._count_answer()
        return answers

    def _fit(self) -> None:
        if codec := next((rate.codec for rate in self._rates if rate.codec.rung.method.learns), None):
            self._say("Fitting a profile on other text, as a store does on its first conversations.")
            length = min(_FITTED_CHAT_TOKENS, (self._engine.limit or _USUAL_CONTEXT) - ROOM)
            self._stores.fit(codec, map(self._engine.prefill, passages.other_chats(self._engine, length)))

    def _measure_rate(self, cases: Sequence[_Case[Cache]], rate: Rate, turns: int) -> None:
        def at_once(each: _Prefilled[Cache]) -> tuple[Cache, int, float]:
            cache, restored = self._stores.at_once(rate.codec, each.passage.context, each.cache)
            return cache, *restored

        def in_turns(each: _Prefilled[Cache]) -> tuple[Cache, int, float]:
            cache, restored = self._stores.in_turns(rate.codec, each.passage.context, each.middle, each.opening, turns)
            return cache, *restored

        if any(row.lost_tasks for row in self._measure(cases, Method(rate.name, rate.codec.bits, rate.name), at_once)):
            self._notes.append(f"{rate.name} lost a task at once, so it was not taken through the turns.")
        elif turns:
            self._measure(cases, Method(f"{rate.name}, {turns} turns", rate.codec.bits, rate.name, turns), in_turns)

    def _measure_yardstick(self, cases: Sequence[_Case[Cache]], yardstick: Yardstick[Cache]) -> None:
        try:
            self._measure(cases, Method(yardstick.name, yardstick.bits), lambda x: (*yardstick.apply(x.cache), None))
        except Unavailable as cause:
            self._notes.append(f"{yardstick.name} was not measured, since {cause}")
        except EngineError as error:  # The rates have all been measured, which may have taken hours.
            self._notes.append(f"{yardstick.name} was not measured. {error}")

    def _measure(self, cases: Sequence[_Case[Cache]], method: Method, make: _Maker[Cache]) -> list[Row]:
        """Score one method on every passage, and return its rows."""

        def outcome(case: _Case[Cache], each: _Prefilled[Cache]) -> Outcome:
            (cache, size, seconds), following = make(each), each.passage.continuation
            predictions = self._engine.predictions(cache, following[:-1])
            comparisons = list(map(scoring.compare, each.predictions, predictions, following[1:]))
            answers = self._answers(cache, each.passage, case.tasks)
            return Outcome(answers, comparisons, each.outcome.values, size, seconds)

        rows = []
        for case in cases:
            with self._bar(method.name, (each.passage for each in case.passages), case.tasks):
                outcomes = [outcome(case, each) for each in case.passages]
            rows.append(self._add_row(case, method, outcomes))
        return rows

    def _add_row(self, case: _Case[Cache], method: Method, outcomes: Sequence[Outcome]) -> Row:
        row = Row.of(case.text, case.length, method, [each.outcome for each in case.passages], outcomes)
        figures = [f"{task} {score.right} of {score.asked} ({score.lost} lost)" for task, score in row.tasks.items()]
        figures += [f"KL {row.kl:.4f}", *([f"{row.bits_per_value:.2f} bits"] if row.bits_per_value else [])]
        self._say(f"{row.method} ({row.text}, {row.context:,} tokens): {', '.join(figures)}")
        self._rows.append(row)
        return row
