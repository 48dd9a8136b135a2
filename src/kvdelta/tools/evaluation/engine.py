"""What an evaluation needs of whatever runs the model."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Generic, NamedTuple, Protocol, TypeVar

from kvdelta.arrays import Array
from kvdelta.codec import Codec
from kvdelta.store import Store

Cache = TypeVar("Cache")  # An engine's own form of a cache. No call changes one.


class Prediction(NamedTuple):
    """The log-probabilities of the next token. With `ids`, they are only those of the likeliest tokens."""

    log_probabilities: Array
    ids: Array | None = None


class Size(NamedTuple):
    """How many values a cache has in its rows and states, and the bytes that the engine holds them in."""

    values: int
    bytes: int


@dataclass(frozen=True)
class Rate:
    """A lossy setting that could be recommended.

    Args:
        flag: What the user would add to get it.
    """

    name: str
    flag: str
    codec: Codec


@dataclass(frozen=True)
class Yardstick(Generic[Cache]):
    """A way to shrink a cache that the user knows already.

    Args:
        bits: The rate that it is known by.
        apply: Takes an exact cache. Returns this method's cache of the same tokens, and its size in bytes.
    """

    name: str
    bits: float | None
    apply: Callable[[Cache], tuple[Cache, int]]


class Unavailable(Exception):
    """A yardstick cannot be measured on this model. The message says why."""


class Tokenizer(Protocol):
    def tokenize(self, text: str) -> list[int]:
        """Return the tokens of plain text, in which nothing counts as a special token."""

    def tokenize_markup(self, markup: str, *, starts_prompt: bool) -> list[int]:
        """Return the tokens of a part of a rendered chat."""

    def render(self, messages: Sequence[dict[str, str]]) -> str | None:
        """Apply the model's chat template, or return None if it has none."""

    def start_tokens(self) -> list[int]:
        """Return the tokens that go before a prompt that is not a chat."""


class Engine(Tokenizer, Protocol[Cache]):
    """Runs one model.

    Attributes:
        limit: The most tokens that a sequence may have, if that is known.
        longer_limit: A sentence that says how to raise `limit`, or to keep within it.
        notes: What the reader of the results should know about this engine's part in them.
        prefills_yardsticks: For how many of its yardsticks it prefills each context again.
    """

    name: str
    limit: int | None
    longer_limit: str
    notes: list[str]
    prefills_yardsticks: int

    def prefill(self, tokens: Sequence[int], after: Cache | None = None) -> Cache:
        """Return the cache of `tokens`. `after` is that of their beginning, which is then not computed again."""

    def predictions(self, cache: Cache, tokens: Sequence[int]) -> list[Prediction]:
        """Run tokens on top of a cache, and return the prediction that follows each."""

    def choices(self, cache: Cache, tokens: Sequence[int], positions: Sequence[int]) -> Iterator[int]:
        """Yield the token that the model would put at each position, given the cache and the `tokens` before it."""

    def size(self, cache: Cache) -> Size: ...

    def has_rows(self, cache: Cache) -> bool:
        """Whether the model has attention layers, and not only recurrent ones."""

    def save(self, store: Store, cache: Cache) -> None:
        """Put a cache in a store, as the engine does after a turn."""

    def restore(self, store: Store, tokens: Sequence[int]) -> Cache | None:
        """Return the store's cache of these tokens, or None unless it has them all."""

    def yardsticks(self) -> Sequence[Yardstick[Cache]]:
        """Return the engine's other ways to shrink a cache. Once one is applied, only its own caches may be run."""
