"""Reading a reply's own account of its prefill, as the reply passes through."""

import re

# Each dialect's name for the tokens that were reused, and the prefill's figures. In a string, the quotes are escaped.
_FIGURES = re.compile(rb'"(cache_n|cached_tokens|cache_read_input_tokens|prompt_n|prompt_ms)":([0-9.]+)[,}]')
_LONGEST_FIGURE = 64


class Figures:
    """What a reply says of its prefill. It is shown the reply piece by piece."""

    def __init__(self) -> None:
        self._found: dict[bytes, float] = {}
        self._tail = b""
        self.is_complete = False

    def see(self, piece: bytes) -> None:
        text = self._tail + piece
        self._tail = text[-_LONGEST_FIGURE:]
        for name, number in _FIGURES.findall(text):
            self._found[name if name.startswith(b"prompt") else b"reused"] = float(number)

    @property
    def reused(self) -> int | None:
        return int(self._found[b"reused"]) if b"reused" in self._found else None

    @property
    def prefill(self) -> tuple[float, float]:
        """The tokens that were computed, and the seconds that they took."""
        return self._found.get(b"prompt_n", 0), self._found.get(b"prompt_ms", 0) / 1000
