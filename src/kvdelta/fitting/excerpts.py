"""The rows that a fit sees, and how they are taken from an engine's caches."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from kvdelta import arrays
from kvdelta.arrays import FP32, Array, DType
from kvdelta.cache import KVCache, Producer, Shape
from kvdelta.cache.identity import ModelInfo, names_a_model
from kvdelta.errors import CacheError, UsageError
from kvdelta.format import limits
from kvdelta.models.configs import ModelConfig

FEWEST_TOKENS = 1024
FEWEST_ROWS = 64  # No layer is fitted on fewer rows.

_EXCERPT_TOKENS = 1024
_CONTEXT = 16  # A token is passed over if it was seen before at the end of the same run of this many.
_REMEMBERED = 1 << 20  # The most such runs that are remembered.


def check_token_count(tokens: int) -> None:
    if tokens < FEWEST_TOKENS:
        raise UsageError(f"{tokens} tokens are too few to calibrate on. Ask for {FEWEST_TOKENS} or more.")


@dataclass(frozen=True)
class Excerpt:
    """Some tokens of one sequence, in order, with their rows."""

    tokens: Array
    positions: Array
    layers: Sequence[tuple[Array, Array]]  # Keys and values, [heads, tokens, head_dim].
    held: Array  # bool [layers, tokens]: false where a layer has no row to fit on.
    rope_factors: tuple[float, ...] = ()  # What the sequence's RoPE regime multiplies each frequency by.
    hidden: Sequence[Array] = ()  # The hidden states that enter each layer, [tokens, hidden size].

    def __len__(self) -> int:
        return len(self.tokens)

    @property
    def shapes(self) -> tuple[Shape, ...]:
        return tuple(Shape(len(keys), keys.shape[2], len(values), values.shape[2]) for keys, values in self.layers)

    def select(self, kept: Array) -> "Excerpt":
        """Return a copy that has only the tokens in the mask `kept`."""
        at = np.flatnonzero(kept)
        layers = [(keys.take(at, 1), values.take(at, 1)) for keys, values in self.layers]
        return Excerpt(self.tokens[at], self.positions[at], layers, self.held[:, at], self.rope_factors)

    def of_layer(self, layer: int) -> "Excerpt":
        return replace(self, layers=[self.layers[layer]], held=self.held[layer : layer + 1], hidden=())


class CacheReader:
    """Reads caches once, checks that they are one model's, and yields the rows that are worth fitting on.

    It passes over text that it has seen, such as a shared system prompt. Otherwise the held-out rows would be copies of
    training rows, and could not show overfitting. It also passes over lossy and non-finite rows.

    Args:
        limit: How many tokens to yield, at most.
        every_layer: Whether the fit needs rows in every layer, and not just in some.
        with_repeats: Whether to yield text that one cache repeats, too: up to a token for every two that count.
    """

    def __init__(
        self,
        caches: Iterable[KVCache],
        config: ModelConfig,
        limit: int | None,
        every_layer: bool,
        with_repeats: bool = False,
    ) -> None:
        self._with_repeats, self._repeats = with_repeats, 0
        self._caches, self._config, self._limit, self._every_layer = caches, config, limit, every_layer
        self._producer: Producer | None = None
        self._dtypes: list[DType] = []
        self._seen: set[int] = set()
        self.shapes: tuple[Shape, ...] = ()
        self.tokens = 0  # How many tokens it has yielded.

    @property
    def model(self) -> ModelInfo:
        """The model that made the caches. It names no weights and allows any token id, as the profile reads neither."""
        config, made = self._config, self._producer or Producer("", "", "")
        name = made.name or config.name
        return ModelInfo(name, config.architecture, limits.MAX_TOKEN_ID + 1, "", made.identity, config.scaling)

    def __iter__(self) -> Iterator[Excerpt]:
        given, rows = 0, np.zeros(1, np.int64)
        for index, kv in enumerate(self._caches):
            self._check(index, kv)
            given += len(kv)
            for excerpt, new in self._excerpts(kv) if len(kv) else ():
                self.tokens, rows = self.tokens + int(new.sum()), rows + excerpt.held[:, new].sum(1)
                yield excerpt
            if self.tokens == self._limit:
                break
        if min(given, 2 * self.tokens) < FEWEST_TOKENS:
            raise UsageError(
                f"The caches have {given:,} tokens, of which {self.tokens:,} are neither repeated text, lossy nor "
                f"non-finite. That is too few to fit on. Give {FEWEST_TOKENS:,} at least, and 16,384 for a good fit."
            )
        if (rows.min() if self._every_layer else rows.max()) < FEWEST_ROWS:
            raise UsageError(
                f"Layer {int(rows.argmin())} has {int(rows.min())} finite rows in all the caches, which is too few to "
                f"fit on. Give more caches: a layer needs {FEWEST_ROWS} at least."
            )

    def _check(self, index: int, kv: KVCache) -> None:
        if not isinstance(kv, KVCache):
            raise CacheError(
                f"Expected a KVCache, not {type(kv).__name__}. Use KVCache.load or KVCache.from_transformers."
            )
        kv.check()
        if not len(kv):
            return
        if not kv.attention:
            raise CacheError(f"Cache {index} has only recurrent state, which no predictor models. It needs no profile.")
        dtypes = [layer.dtype for layer in kv.attention]
        self.shapes, self._dtypes = self.shapes or kv.shapes, self._dtypes or dtypes
        if (kv.shapes, dtypes) != (self.shapes, self._dtypes):
            raise CacheError(
                f"Cache {index} has {len(dtypes)} layers like {kv.shapes[0]} in {dtypes[0]}, which differ from the "
                f"first cache's {len(self.shapes)} like {self.shapes[0]} in {self._dtypes[0]}. Fit each kind apart."
            )
        self._producer = first = self._producer or (kv.producer if names_a_model(kv.producer) else None)
        if first and names_a_model(kv.producer) and kv.producer.identity != first.identity:
            raise CacheError(
                f"Cache {index} has another producer ({kv.producer.name!r}, {kv.producer.identity[:12]}) than an "
                f"earlier one ({first.name!r}, {first.identity[:12]}). Fit each model's caches apart."
            )

    def _excerpts(self, kv: KVCache) -> Iterator[tuple[Excerpt, Array]]:
        """Yield a cache's excerpts, each with a mask of its tokens that are not repeats."""
        rope_factors = self.model.frequency_factors(kv.producer.rope) if kv.producer else ()
        first = max(kv.start, kv.quantised, 1)  # The first token of all is an outlier in most models.
        # A store gives a token's sliding layers apart from its others, and neither is a repeat of the other.
        layers_held = hash(tuple(layer.count > 0 for layer in kv.attention))
        contexts = [context ^ layers_held for context in _context_hashes(kv.ids)]
        own = set[int]()  # The contexts that this cache is the first to have.
        for start, stop in itertools.pairwise([*range(first, kv.stop, _EXCERPT_TOKENS), kv.stop]):
            if self.tokens == self._limit:
                return
            within = slice(start - kv.start, stop - kv.start)
            kept = self._unseen(contexts[within])
            own.update(itertools.compress(contexts[within], kept) if self._with_repeats else ())
            repeats = np.array([context in own for context in contexts[within]]) & ~kept
            repeats &= repeats.cumsum() + self._repeats <= (self.tokens + kept.sum()) // 2
            self._repeats += int(repeats.sum())
            if (kept | repeats).any():
                layers, held = zip(*(_rows(kv, layer, start, stop) for layer in range(len(self.shapes))), strict=True)
                excerpt = Excerpt(kv.ids[within], np.arange(start, stop), layers, np.stack(held), rope_factors)
                kept &= np.any(excerpt.held, 0)
                if self._limit:
                    kept &= kept.cumsum(0) <= self._limit - self.tokens
                if (taken := kept | repeats).any():
                    yield excerpt.select(taken), kept[taken]

    def _unseen(self, contexts: list[int]) -> Array:
        """Return a mask of the contexts that have not been seen before, and remember them all."""
        if len(self._seen) > _REMEMBERED:
            self._seen.clear()
        unseen = []
        for context in contexts:
            unseen.append(context not in self._seen)
            self._seen.add(context)
        return np.array(unseen, bool)


def _context_hashes(tokens: Array) -> list[int]:
    """Return for each token a hash of the last `_CONTEXT` tokens up to it."""
    ids = np.pad(tokens.astype(np.uint64) + np.uint64(1), (_CONTEXT - 1, 0))
    hashes = np.zeros(len(tokens), np.uint64)
    for offset in range(_CONTEXT):
        hashes = hashes * np.uint64(0x9E3779B97F4A7C15) + ids[offset : offset + len(tokens)]
    return list(hashes.tolist())


def _rows(kv: KVCache, layer: int, start: int, stop: int) -> tuple[tuple[Array, Array], Array]:
    """Return a layer's keys and values on the CPU, with zeros for dropped rows, and a mask of the held, finite rows."""
    rows, parts = kv.attention[layer], []
    for name, part in zip(rows.pair_names, rows.readable(*kv.rows(layer, start, stop)), strict=True):
        part = arrays.to_host(part).astype(rows.dtype, copy=False)
        if part.itemsize == 1:  # Each cache may have scales of its own.
            part = part.astype(FP32) * arrays.to_host(rows.scales.get(name, np.ones(1, FP32)))[:, None, None]
        parts.append(arrays.padded_with_zeros(part, 1, before=stop - start - part.shape[1]))
    keys, values = parts
    return (keys, values), finite_rows(keys, values) & (np.arange(start, stop) >= kv.first(layer))


def finite_rows(keys: Array, values: Array) -> Array:
    """Return a mask of the rows with no NaN and no infinity. It compares bits, since 16-bit arithmetic is slow."""
    bits = np.dtype(f"i{keys.itemsize}")
    largest = np.maximum(*((part.view(bits) & np.iinfo(bits).max).max(0).max(1) for part in (keys, values)))
    finite: Array = largest < np.array(np.inf, keys.dtype).view(bits)
    return finite
