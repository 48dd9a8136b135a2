"""Progress bars, on standard error."""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TypeVar

import rich.progress
from rich.console import Console

T = TypeVar("T")


class Progress:
    def __init__(self, shown: bool) -> None:
        self._shown = shown

    def __call__(self, items: Sequence[T], description: str) -> Iterable[T]:
        return rich.progress.track(items, description, console=Console(stderr=True)) if self._shown else items

    @contextlib.contextmanager
    def bar(self, total: int, description: str) -> Iterator[Callable[[int], None]]:
        """Yields a function that takes how much is done. The bar shows only on a terminal."""
        console = Console(stderr=True)
        with rich.progress.Progress(
            console=console, transient=True, disable=not (self._shown and console.is_terminal)
        ) as bar:
            task = bar.add_task(description, total=total)
            yield lambda done: bar.update(task, completed=done)
