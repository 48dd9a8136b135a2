"""Keeping requests with different labels apart, while the server may choose a slot for one of them by itself."""

import asyncio
from collections.abc import Callable

from kvdelta.engines.llamacpp.proxy.held import Label


class Gate:
    """Requests enter in the order of their arrival. An exclusive one is never inside beside one with another label."""

    def __init__(self) -> None:
        self._inside: list[tuple[Label | None, bool]] = []
        self._queue, self._left = asyncio.Lock(), asyncio.Event()

    async def enter(self, label: Label | None, is_exclusive: bool) -> Callable[[], None]:
        """Wait until the request may enter, and return the function by which it leaves."""
        async with self._queue:
            while any(other != label and (is_exclusive or excludes) for other, excludes in self._inside):
                self._left.clear()
                await self._left.wait()
            self._inside.append((label, is_exclusive))

        def leave() -> None:
            self._inside.remove((label, is_exclusive))
            self._left.set()

        return leave
