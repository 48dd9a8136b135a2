"""What identifies a model, and the caches that it produces."""

import hashlib
from dataclasses import dataclass, replace
from typing import TypeGuard

from kvdelta.format.contents import Producer

# Two identities that are not digests. No store files a cache under either.
_UNCHECKED = "unchecked"
_DOUBTED = "unknown, because "


class ObservedProducer(Producer):
    """A producer that `prefill` read off the model, as opposed to one that a caller or a file stated.

    It equals a stated one. The difference is that a codec takes its own checkpoint, loaded in another dtype, for its
    own model: see `Encoder.producer_of`.
    """

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Producer) and vars(self) == vars(other)

    __hash__ = Producer.__hash__


class PresumedProducer(ObservedProducer):
    """The producer of a cache that was served to a reader who named no model. No other model may run on that cache."""


def unchecked(dtype: str, rope: str = "") -> Producer:
    """The producer of a transformers cache that kvdelta did not see being filled."""
    return Producer("", _UNCHECKED, dtype, rope)


def is_unchecked(producer: Producer | None) -> bool:
    return producer is not None and producer.identity == _UNCHECKED


def doubted(name: str, dtype: str, cause: str) -> Producer:
    """The producer of rows that no key can stand for. `cause` completes a sentence after "because"."""
    return Producer(name, _DOUBTED + cause, dtype)


def doubt_of(producer: Producer | None) -> str | None:
    """The `cause` of a `doubted` producer, or None for any other."""
    return producer.identity.removeprefix(_DOUBTED) if producer and producer.identity.startswith(_DOUBTED) else None


def names_a_model(producer: Producer | None) -> TypeGuard[Producer]:
    return producer is not None and bool(producer.identity) and not is_unchecked(producer) and not doubt_of(producer)


@dataclass(frozen=True)
class RopeScaling:
    """A RoPE whose frequencies change once a prompt is longer than `threshold`."""

    threshold: int
    pairs: int
    factor: float | None = None  # Dynamic NTK scaling.
    long_stretch: tuple[float, ...] = ()  # LongRoPE.


@dataclass(frozen=True)
class ModelInfo:
    name: str
    architecture: str
    vocabulary: int
    checkpoint: str  # A digest of the weights' values alone, so that it outlasts changes in transformers.
    identity: str  # A digest of the named weights and of the config that affects the cache.
    rope: RopeScaling | None = None
    # These two bear on which caches are the model's, and not on which profiles suit it. A profile records neither.
    variation: str = ""  # A digest of all else that shapes its rows. It is empty for an ordinary model.
    doubt: str = ""  # Why no key can stand for its rows, if that is so.

    @property
    def key(self) -> str:
        """The identity of its caches' producer."""
        if self.doubt:
            return _DOUBTED + self.doubt
        if self.variation:
            return hashlib.sha256(f"{self.identity}+{self.variation}".encode()).hexdigest()
        return self.identity

    def for_profile(self) -> "ModelInfo":
        return replace(self, variation="", doubt="")

    def producer(self, dtype: str, length: int) -> Producer:
        """This model, as the producer of a prefill of `length` tokens."""
        regime = ""
        if self.rope and length > self.rope.threshold:
            regime = "long" if self.rope.factor is None else f"dynamic:{length}"
        return Producer(self.name, self.key, dtype, regime)

    def frequency_factors(self, regime: str) -> tuple[float, ...]:
        """What a regime multiplies each frequency by. Frames store the result, so any arithmetic will do."""
        rope, (kind, _, length) = self.rope, regime.partition(":")
        if rope and kind == "long":
            return rope.long_stretch
        if rope and rope.factor and kind == "dynamic" and length.isdecimal():
            growth = max(rope.factor * int(length[:9]) / rope.threshold - (rope.factor - 1), 1.0)
            return tuple(growth ** (-pair / max(rope.pairs - 1, 1)) for pair in range(rope.pairs))
        return ()
