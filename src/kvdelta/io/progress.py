"""Progress bars, on standard error."""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TypeVar

T = TypeVar("T")


class Progress:
    """Shows a bar while a sequence is iterated or a job runs, unless it was made with `shown=False`."""

    def __init__(self, shown: bool) -> None:
        self._shown = shown

    def __call__(self, items: Sequence[T], description: str) -> Iterable[T]:
        if not self._shown:
            return items
        import rich.console  # Imported late, since the proxy shows no bar and must start quickly.
        import rich.progress

        return rich.progress.track(items, description, console=rich.console.Console(stderr=True))

    @contextlib.contextmanager
    def bar(self, total: int, description: str) -> Iterator[Callable[[int], None]]:
        """Yield a function to call with the amount done so far. The bar shows only on a terminal."""
        import rich.console
        import rich.progress

        console = rich.console.Console(stderr=True)
        with rich.progress.Progress(
            console=console, transient=True, disable=not (self._shown and console.is_terminal)
        ) as bar:
            task = bar.add_task(description, total=total)
            yield lambda done: bar.update(task, completed=done)
