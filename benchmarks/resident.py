"""`python -m benchmarks resident`: memory, speed and fidelity of generating from each kind of cache."""

import copy
import functools
import importlib.util
import random
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from kvdelta import arrays
from kvdelta.cache import KVCache
from kvdelta.codec import Codec
from kvdelta.engines.transformers.compressed import plain_layers
from kvdelta.engines.transformers.compressed_cache import PREFILL_TOKENS, CompressedCache
from kvdelta.engines.transformers.self_drafting import SelfDrafter
from kvdelta.io import scratch
from kvdelta.io.progress import Progress
from kvdelta.kernels.elements import FORMAT_OF
from kvdelta.models import prefill
from kvdelta.models.model import Model
from kvdelta.store import Store
from kvdelta.tools import rungs, texts
from kvdelta.tools.meters import measure, reset_peak

_SLOW_STEPS = 4  # A lossless cache has no KL to measure, so a few of its steps will do.
_DRAFTING: dict[str, dict[str, Any]] = {
    "greedy": {"do_sample": False},
    "sampling": {"do_sample": True, "temperature": 0.7, "top_p": 0.9},
}


@dataclass(frozen=True)
class Row:
    tokens: int
    cache: str
    held_bytes: int
    step_peak_bytes: int | None  # The memory that the cache added to the process, plus the peak while generating.
    prefill_seconds: float | None  # None for a cache that was made from the exact one.
    tokens_per_second: float
    kl: float | None = None  # Measured from DynamicCache's predictions.
    recalled: list[bool] | None = None  # Whether it repeats each planted number, from the earliest on.
    acceptance: float | None = None  # The share of the checked draft tokens that were accepted.


def _held_bytes(cache: Any) -> int:
    return cache.nbytes if isinstance(cache, CompressedCache) else plain_layers.nbytes(list(map(vars, cache.layers)))


def _steps(model: Any, cache: Any, ids: Tensor, exact: Tensor | None) -> tuple[list[Tensor], float]:
    """Feed tokens one by one. Return each step's log-probabilities, and the median time of a step.

    If the `exact` log-probabilities are given, return each step's KL from them instead, which takes no memory.
    """
    results, times = [], []
    for index, token in enumerate(ids.split(1)):
        began = time.perf_counter()
        with torch.no_grad():
            logits = model(token[None], use_cache=True, **{prefill.cache_argument(): cache}).logits[0, 0]
        times.append(time.perf_counter() - began)
        ours = logits.float().log_softmax(0)
        results.append(ours if exact is None else (exact[index].exp() * (exact[index] - ours)).sum())
    return results, statistics.median(times)


def _peak_bytes(before: int | None, after: int | None, step_peak: int | None) -> int | None:
    """Add the growth of the process while a cache was made to the further peak while generating from it."""
    return None if before is None or after is None else after - before + (step_peak or 0)


_QUESTION = "\nThe secret number for {} is"
_NAMES = ("the garden", "the harbour", "the library", "the mill", "the orchard", "the tower")


class _Fact(NamedTuple):
    """A number that was planted in a context, to see whether the model can repeat it."""

    question: Tensor  # The tokens of the question, followed by those of the answer.
    answer_length: int

    def is_recalled(self, log_probabilities: Tensor) -> bool:
        """Whether the predictions for `question[:-1]` give the answer."""
        answer = slice(-self.answer_length, None)
        return torch.equal(log_probabilities.argmax(1)[answer], self.question[answer])


def _plant_fact(tokenizer: Any, context: Tensor, index: int, count: int) -> tuple[Tensor, _Fact]:
    """Plant fact number `index` of `count` evenly spaced ones. Return the context, cut to its length, and the fact."""

    def encode(text: str) -> Tensor:
        return torch.tensor(tokenizer(text, add_special_tokens=False)["input_ids"])

    question = _QUESTION.format(_NAMES[index % len(_NAMES)])
    answered = encode(f"{question} {random.Random(index).randrange(10_000, 100_000)}")
    position = len(context) * (2 * index + 1) // (2 * count + 1)
    longer = torch.cat([context[:position], answered, encode(".\n"), context[position:]])
    return longer[: len(context)], _Fact(answered, len(answered) - len(encode(question)))


def _recalls(model: Any, cache: Any, fact: _Fact) -> bool:
    return fact.is_recalled(prefill.log_probabilities(model, fact.question[:-1], copy.deepcopy(cache)))


class _Case:
    """One context, with facts planted in it, and the text that follows it."""

    def __init__(self, source: Model, ids: Tensor, length: int, facts: int) -> None:
        self._source, self._model, self._context, self._rest = source, source.loaded, ids[:length], ids[length:]
        self._facts = []
        for index in range(facts):
            self._context, fact = _plant_fact(source.tokenizer, self._context, index, facts)
            self._facts.append(fact)
        timed = measure(functools.partial(self._fill, prefill.new_cache(self._model)))
        self._prefill_seconds, self._kv = timed.seconds, KVCache.from_transformers(timed.result, self._context)
        self._exact = torch.stack(_steps(self._model, self._dynamic(self._model), self._rest, None)[0])

    def plain_rows(self) -> Iterator[Row]:
        yield self._row("DynamicCache", lambda: self._dynamic(self._model), prefill_seconds=self._prefill_seconds)
        if self._model.dtype != torch.float32:
            wide = self._source.load_as(torch.float32)
            _steps(wide, prefill.new_cache(wide), self._rest[:1], None)
            yield self._row(
                f"DynamicCache {FORMAT_OF[arrays.dtype_of(wide.dtype)].name}", lambda: self._dynamic(wide), wide
            )
        for bits in (4, 2) if importlib.util.find_spec("hqq") else ():
            yield self._row(f"QuantizedCache {bits}", functools.partial(self._quantized, bits))

    def compressed_rows(self, rung: str, codec: Codec, drafted: int) -> Iterator[Row]:
        """A lossy cache runs its own prefill. A lossless one would hold the exact rows, so it is given them."""
        make = functools.partial(CompressedCache, codec, self._model)
        warm = make()  # The profile becomes resident on first use, as the weights do.
        warm.prefill(self._context[:300])
        _steps(self._model, warm, self._rest[:1], None)
        del warm
        if codec.bits:
            yield self._row(rung, lambda: self._fill(make()), is_prefill=True)
            return
        with scratch.folder() as folder, Store(folder, codec) as store:
            self._kv.producer = self._source.info.producer(FORMAT_OF[self._kv.array_dtype].name, len(self._kv))
            store.put(self._kv)

            def loaded() -> CompressedCache:
                (cache := make()).load(store, self._context)
                return cache

            yield self._row(rung, loaded, steps=_SLOW_STEPS)
            for name, options in _DRAFTING.items() if drafted else ():
                yield self._drafting(f"{rung}, drafting, {name}", loaded, options | {"max_new_tokens": drafted})

    def _fill(self, cache: Any) -> Any:
        with prefill.quick_products(self._model):
            for piece in self._context.split(PREFILL_TOKENS):
                prefill.run(self._model, piece, cache)
        return cache

    def _dynamic(self, model: Any) -> Any:
        cache: Any = self._kv.to_transformers(dtype=model.dtype)
        cache.watching = False  # A plain DynamicCache spends no time on a restored cache's checks.
        return cache

    def _quantized(self, bits: int) -> Any:
        """Return a QuantizedCache of the context. It gets all rows at once, as each update quantises all again."""
        from transformers import QuantizedCache

        cache = QuantizedCache("hqq", self._model.config, nbits=bits)
        for index, rows in enumerate(zip(self._kv.keys, self._kv.values, strict=True)):
            cache.update(rows[0][None], rows[1][None], index)
        return cache

    def _row(
        self,
        name: str,
        make: Callable[[], Any],
        model: Any = None,
        *,
        steps: int | None = None,
        prefill_seconds: float | None = None,
        is_prefill: bool = False,
    ) -> Row:
        """Measure the cache that `make` returns. `is_prefill` says that the time to make it is a prefill's."""
        model = model or self._model
        before = reset_peak()
        made = measure(make)
        after = reset_peak()
        cache, held = made.result, _held_bytes(made.result)
        stepped = measure(functools.partial(_steps, model, cache, self._rest[:steps], self._exact))
        kls, seconds = stepped.result
        peak = _peak_bytes(before, after, stepped.peak_bytes)
        recalled = [_recalls(model, cache, fact) for fact in self._facts] if self._facts and not steps else None
        prefill_seconds = made.seconds if is_prefill else prefill_seconds
        return Row(len(self._kv), name, held, peak, prefill_seconds, 1 / seconds, float(sum(kls) / len(kls)), recalled)

    def _drafting(self, name: str, make: Callable[[], CompressedCache], options: dict[str, Any]) -> Row:
        before, cache, ids = reset_peak(), make(), torch.cat([self._context, self._rest[:1]])[None]
        drafter, after = SelfDrafter(self._model, cache), reset_peak()
        options |= {"attention_mask": torch.ones_like(ids), "min_new_tokens": options["max_new_tokens"]}
        torch.manual_seed(0)
        timed = measure(
            functools.partial(drafter.generate, input_ids=ids, **options, **{prefill.cache_argument(): cache})
        )
        peak = _peak_bytes(before, after, timed.peak_bytes)
        rate, judged = options["max_new_tokens"] / timed.seconds, drafter.accepted + drafter.rejected
        held = cache.nbytes + drafter.nbytes
        return Row(len(self._kv), name, held, peak, None, rate, acceptance=drafter.accepted / max(judged, 1))


def run(
    name: str,
    text: Path | None,
    names: Sequence[str],
    lengths: Sequence[int],
    steps: int,
    track: Progress,
    facts: int = 0,
    drafted: int = 0,
) -> list[Row]:
    """Measure each cache at each length. `facts` numbers are planted, and `drafted` tokens are generated by drafts."""
    source, rows = Model(name), list[Row]()
    codecs = {rung: rungs.open_codec(source.name, rung) for rung in names}
    for length in lengths:
        (ids,) = texts.windows(source, text, length + steps, 1)
        case = _Case(source, ids, length, facts)
        rows += case.plain_rows()
        for rung, codec in track(list(codecs.items()), f"{length:,} tokens"):
            rows += case.compressed_rows(rung, codec, drafted)
    return rows
