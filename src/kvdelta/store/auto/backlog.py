"""The chunks that an engine's saves left on `fast` in order to keep up, and coding them again with the store's rung."""

import math
from collections.abc import Callable, Iterator

from kvdelta.codec import Codec
from kvdelta.predictors.fast import Fast
from kvdelta.store.auto import sampling
from kvdelta.store.auto.quantising import exact_runs, quantise
from kvdelta.store.auto.recoding import Recoding
from kvdelta.store.chunks import rung_of
from kvdelta.store.parts import Parts


class Backlog:
    """The roots under which this process has hurried. `codec_of` gives the codec that a root's chunks should have."""

    def __init__(self, parts: Parts, codec_of: Callable[[str], Codec]) -> None:
        self._parts, self._codec_of = parts, codec_of
        self._roots: set[str] = set()
        self._steps: Iterator[bool] = iter(())

    def add(self, root: str) -> None:
        self._roots.add(root)

    def recode_next(self) -> bool:
        """Code one chunk again, or one run of them, and return False if none was left. One thread may call this."""
        while not next(self._steps, False):
            if not self._roots:
                return False
            self._steps = self._recode(self._roots.pop())
        return True

    def _recode(self, root: str) -> Iterator[bool]:
        """Move a root's `fast` chunks and windows to its codec, yielding after each step."""
        parts, codec = self._parts, self._codec_of(root)
        if rung_of(codec.prediction) == Fast.name or codec.rung.method.needs_tokens:
            return  # The store is collecting exact rows for a fit, or its rung cannot code a chunk by itself.
        entries = sampling.by_last_use(survey := parts.trie.survey(), root)
        recoding = Recoding(parts, codec, codec, -math.inf, too_slow=[Fast.name], refits=False)
        for entry in entries:
            if Fast.name in (entry.rung, *(piece.rung for piece in entry.windows)):
                recoding.run(entry)
                yield True
        hurried = [entry for entry in entries if entry.rung == Fast.name]
        for run in exact_runs(survey, hurried) if codec.prediction.in_segments else ():
            if self._codec_of(root) is not codec:  # The learner has moved on, and its own pass takes these chunks.
                return
            quantise(parts, codec, root, survey.path_to(run[-1]), run)
            yield True
