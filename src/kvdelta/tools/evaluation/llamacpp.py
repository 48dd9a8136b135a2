"""Evaluating with the user's own llama-server. A cache is a slot file, saved and restored as `kvdelta serve` does."""

import dataclasses
import functools
import weakref
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from kvdelta.codec import Codec
from kvdelta.engines.llamacpp import slots, storing
from kvdelta.engines.llamacpp.forms import PartForm
from kvdelta.engines.llamacpp.own_server import Ended, OwnServer
from kvdelta.engines.llamacpp.proxy import folder
from kvdelta.engines.llamacpp.served import Served
from kvdelta.errors import EngineError
from kvdelta.io.mapped import Maps
from kvdelta.predictors.auto import Auto
from kvdelta.predictors.sequential import Sequential
from kvdelta.store import Store
from kvdelta.tools.evaluation.engine import Prediction, Rate, Size, Unavailable, Yardstick

_LISTED = 100  # How many of the likeliest tokens the server is asked for.
_RUN_AGAIN = 8  # Within a first window, the server goes back a few tokens from a checkpoint. No note lies there.
_CACHE_TYPES = {"q4_0": 4.5, "q8_0": 8.5}  # The bits of each.


def rate(bits: float) -> Rate:
    return Rate(f"{Sequential.name}@{bits:g}", f"--bits {bits:g}", Codec(Auto.name, bits=bits))


def _parts(model: Served, length: int) -> Iterator[tuple[PartForm, int]]:
    """Yield each part of a cache, with how many of its cells the model can still read. A file may have more."""
    for section, layout in zip(model.form.attention, model.layouts, strict=True):
        yield from ((part, min(layout.window or length, length)) for part in (*section.keys, *section.values))
    yield from ((part, 1) for part in (model.form.recurrent.parts if model.form.recurrent else ()))


class SlotCache:
    """A slot file, which is deleted with this object.

    Args:
        lossy: How many of its first tokens came from a lossy cache.
    """

    def __init__(self, path: Path, tokens: Sequence[int], lossy: int) -> None:
        self.path, self.tokens, self.lossy = path, list(tokens), lossy
        weakref.finalize(self, folder.delete, path)

    def parsed(self) -> slots.SlotFile:
        return slots.parse(Maps().read(self.path))

    def check_reused(self, reused: int) -> None:
        """Raise if the server has computed lossy rows again. It may do so with other rows, which come out the same."""
        if reused < self.lossy - _RUN_AGAIN:
            raise EngineError(
                "The server computed a restored context again, so its answers say nothing of the cache. "
                "Give a --context of over twice the model's sliding window, or upgrade llama.cpp."
            )


class LlamaCppEngine:
    """The `Engine` of a server that has been started. Its exact cache is of the type that the user's command gives."""

    longer_limit = "Ask for a shorter --context, or give the server a larger -c or a smaller -np."

    def __init__(self, server: OwnServer) -> None:
        self._server, self._served = server, server.served()
        self.name, self.limit = Path(self._served.weights.path).name, int(server.context) or None
        self._types = self._own_types = self._served.form.types
        self._in_slot: Path | None = None  # The file whose tokens the slot starts with.
        self.prefills_yardsticks = len(self.yardsticks())
        self.notes = [
            f"The server lists only its {_LISTED} likeliest tokens. Those that are not in both lists count as one, so "
            "each KL is a lower bound. 'KL covers' is the exact cache's probability for the tokens in both."
        ]
        if self._own_types not in ([], ["f16"]):
            types = " and ".join(self._own_types)
            self.notes.append(f"The exact cache is {types}, as your command asks. Every row is compared with that.")

    def tokenize(self, text: str) -> list[int]:
        return self._server.tokenize(text, add_special=False, parse_special=False)

    def tokenize_markup(self, markup: str, *, starts_prompt: bool) -> list[int]:
        return self._server.tokenize(markup, add_special=starts_prompt)

    def start_tokens(self) -> list[int]:
        return self._server.tokenize("")

    def render(self, messages: Sequence[dict[str, str]]) -> str | None:
        return self._server.render(messages)

    def prefill(self, tokens: Sequence[int], after: SlotCache | None = None) -> SlotCache:
        self._in_slot = None
        if after:
            self._server.restore(after.path)
            after.check_reused(self._server.prefill(tokens, len(after.tokens)))
        else:
            self._server.empty()
            self._server.prefill(tokens)
        return SlotCache(self._server.save(), tokens, after.lossy if after else 0)

    def predictions(self, cache: SlotCache, tokens: Sequence[int]) -> list[Prediction]:
        listed = self._likeliest(cache, tokens, range(1, len(tokens) + 1), _LISTED)
        return [Prediction(np.array(list(each.values())), np.array(list(each))) for each in listed]

    def choices(self, cache: SlotCache, tokens: Sequence[int], positions: Sequence[int]) -> Iterator[int]:
        return (next(iter(each)) for each in self._likeliest(cache, tokens, positions, 1))

    def _likeliest(
        self, cache: SlotCache, tokens: Sequence[int], positions: Sequence[int], count: int
    ) -> Iterator[dict[int, float]]:
        """A plain model's slot is cut back to the context by the server. Windows and states need the file again."""
        if self._in_slot != cache.path or self._served.form.needs_checkpoints:
            self._server.restore(cache.path)
            self._in_slot = cache.path
        for at in positions:
            reused, listed = self._server.likeliest([*cache.tokens, *tokens[:at]], count)
            cache.check_reused(reused)
            yield listed

    def size(self, cache: SlotCache) -> Size:
        """A store keeps a draft model's cache too, so that counts."""
        own = dataclasses.replace(self._served, form=cache.parsed().form)
        counted = [each for model in (own, own.draft) if model for each in _parts(model, len(cache.tokens))]
        return Size(sum(n * part.channels for part, n in counted), sum(n * part.size for part, n in counted))

    def has_rows(self, cache: SlotCache) -> bool:
        return bool(self._own_types)

    def save(self, store: Store, cache: SlotCache) -> None:
        keeping = storing.Keeping(lossy=cache.lossy, checkpoints={len(cache.tokens): "prompt"})
        self._server.put(self._served, store, cache.path, keeping)

    def restore(self, store: Store, tokens: Sequence[int]) -> SlotCache | None:
        ids, path = np.array(tokens, np.int64), self._server.new_path()
        offer = self._served.offer(store, ids)
        written = self._served.write_file(store, ids[: offer.length], offer.order, None, path)
        cache = SlotCache(path, tokens, 0 if written.exact else written.length)
        return cache if written.length == len(tokens) else None

    def yardsticks(self) -> list[Yardstick[SlotCache]]:
        return [
            Yardstick(name, bits, functools.partial(self._in_type, name))
            for name, bits in _CACHE_TYPES.items()
            if self._own_types not in ([], [name])
        ]

    def _in_type(self, name: str, exact: SlotCache) -> tuple[SlotCache, int]:
        """Prefill the tokens again in a server with this type of cache. Quantised values need flash attention."""
        if self._types != [name]:
            try:
                self._server.restart("-ctk", name, "-ctv", name, "-fa", "on")
            except Ended as error:
                raise Unavailable(f"the server does not start with it. Its last words were:\n{error.output}") from error
            self._types = self._server.forms().target.types
        if self._types != [name]:
            raise Unavailable("the server's command does not pass -ctk and -ctv on to it.")
        cache = self.prefill(exact.tokens)
        return cache, self.size(cache).bytes
