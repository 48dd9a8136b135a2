"""Progress bars, on standard error."""

from collections.abc import Iterable, Sequence
from typing import TypeVar

from rich.console import Console
from rich.progress import track

T = TypeVar("T")


class Progress:
    def __init__(self, shown: bool) -> None:
        self._shown = shown

    def __call__(self, items: Sequence[T], description: str) -> Iterable[T]:
        return track(items, description, console=Console(stderr=True)) if self._shown else items
