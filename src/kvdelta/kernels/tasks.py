"""Work that hands its kernel calls to a back end, so that a GPU can make one launch of many layers' calls.

A *task* is a generator that yields a list of calls, and is sent their results. It reads like ordinary code, with
`yield from call(f, x)` in place of `f(x)`.
"""

import functools
from collections.abc import Callable, Generator, Iterable, Sequence
from typing import Any, ParamSpec, TypeVar

P = ParamSpec("P")
T = TypeVar("T")

Call = functools.partial[Any]
Task = Generator[list[Call], list[Any], T]


def call(function: Callable[P, T], *arguments: P.args, **options: P.kwargs) -> Task[T]:
    """Yield one kernel call and return its result. Pass every argument by position, as a GPU's batching needs."""
    result: T
    (result,) = yield [functools.partial(function, *arguments, **options)]
    return result


def done(result: T) -> Task[T]:
    """Return a task that makes no calls and gives `result`."""
    yield from ()
    return result


def sequentially(tasks: Iterable[Task[T]]) -> Task[list[T]]:
    """Run tasks one after another, and return their results."""
    results = []
    for task in tasks:
        results.append((yield from task))
    return results


def together(tasks: Iterable[Task[T]]) -> Task[list[T]]:
    """Advance independent tasks in step, yielding all their calls at once, and return their results."""
    running = list(enumerate(tasks))
    answers: list[Any] = [None] * len(running)
    results: dict[int, T] = {}
    while True:
        asked = []
        for (index, task), answer in zip(running, answers, strict=True):
            try:
                asked.append(task.send(answer))
            except StopIteration as end:
                results[index] = end.value
        running = [(index, task) for index, task in running if index not in results]
        if not running:
            return [results[index] for index in sorted(results)]
        given = iter((yield [each for calls in asked for each in calls]))
        answers = [[next(given) for _ in calls] for calls in asked]


def one_by_one(calls: Sequence[Call]) -> list[Any]:
    return [each() for each in calls]


def finish(task: Task[T], run: Callable[[Sequence[Call]], list[Any]] = one_by_one) -> T:
    """Run a task to its end, passing each batch of its calls to `run`, and return its result."""
    try:
        calls = next(task)
        while True:
            calls = task.send(run(calls))
    except StopIteration as end:
        result: T = end.value
        return result
