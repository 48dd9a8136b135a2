"""What identifies a model, and the caches that it produces."""

import hashlib
from dataclasses import dataclass, replace
from typing import TypeGuard

from kvdelta.format.contents import Producer
from kvdelta.io.recent import Recent

# These two stand in for a model's digest where that is not known. A store never files a cache under either.
_UNCHECKED = "unchecked"
_DOUBTED = "unknown, because "

ACTIVE_ADAPTERS = Recent[list[str]](256)  # Their names, by the identity of each model that this process has seen.


class ObservedProducer(Producer):
    """A producer that `prefill` read off the model, as opposed to one that a caller or a file stated.

    It equals a stated one. The difference is that a codec accepts its own weights, loaded in another dtype, as its
    own model: see `Encoder.producer_of`.
    """

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Producer) and vars(self) == vars(other)

    __hash__ = Producer.__hash__


class PresumedProducer(ObservedProducer):
    """The producer of a cache that a store served without being told the model. Only that model may run on it."""


def unchecked(dtype: str, rope: str = "") -> Producer:
    """Return the producer for a transformers cache that kvdelta did not see being filled."""
    return Producer("", _UNCHECKED, dtype, rope)


def is_unchecked(producer: Producer | None) -> bool:
    return producer is not None and producer.identity == _UNCHECKED


def doubted(name: str, dtype: str, cause: str) -> Producer:
    """Return the producer for rows that must not be stored. `cause` completes a sentence after "because"."""
    return Producer(name, _DOUBTED + cause, dtype)


def doubt_of(producer: Producer | None) -> str | None:
    """Return the `cause` of a `doubted` producer, or None for any other."""
    return producer.identity.removeprefix(_DOUBTED) if producer and producer.identity.startswith(_DOUBTED) else None


def names_a_model(producer: Producer | None) -> TypeGuard[Producer]:
    """Whether the producer identifies a real model, as opposed to being missing, unchecked or doubted."""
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
    """What identifies a model: to the profiles that are fitted on it, and to the stores that keep its caches."""

    name: str
    architecture: str
    vocabulary: int
    checkpoint: str  # A digest of the weights' values alone, so that it outlasts changes in transformers.
    identity: str  # A digest of the named weights and of the config that affects the cache.
    rope: RopeScaling | None = None
    # The last two fields decide which caches are this model's, but not which profiles suit it. Profiles omit them.
    variation: str = ""  # A digest of all else that shapes its rows. It is empty for an ordinary model.
    doubt: str = ""  # If set, why its rows cannot be identified and so must not be stored.

    @property
    def key(self) -> str:
        """The `Producer.identity` of the caches that this model computes."""
        if self.doubt:
            return _DOUBTED + self.doubt
        if self.variation:
            return hashlib.sha256(f"{self.identity}+{self.variation}".encode()).hexdigest()
        return self.identity

    def for_profile(self) -> "ModelInfo":
        """Return a copy without the fields that a profile does not record."""
        return replace(self, variation="", doubt="")

    def producer(self, dtype: str, length: int) -> Producer:
        """Return this model as the producer of a prefill of `length` tokens."""
        regime = ""
        if self.rope and length > self.rope.threshold:
            regime = "long" if self.rope.factor is None else f"dynamic:{length}"
        return Producer(self.name, self.key, dtype, regime)

    def frequency_factors(self, regime: str) -> tuple[float, ...]:
        """Return what a RoPE regime multiplies each frequency by.

        Frames store the result, so this arithmetic need not give the same bits on every machine.
        """
        rope, (kind, _, length) = self.rope, regime.partition(":")
        if rope and kind == "long":
            return rope.long_stretch
        if rope and rope.factor and kind == "dynamic" and length.isdecimal():
            growth = max(rope.factor * int(length[:9]) / rope.threshold - (rope.factor - 1), 1.0)
            return tuple(growth ** (-pair / max(rope.pairs - 1, 1)) for pair in range(rope.pairs))
        return ()
