"""What identifies a model, and the caches that it produces."""

from dataclasses import dataclass

from kvdelta.format.contents import Producer


class ObservedProducer(Producer):
    """A producer that `prefill` read off the model, as opposed to one that a caller or a file stated.

    It equals a stated one. The difference is that a codec may file its cache as one that names no producer, where the
    codec's own look-ups would otherwise not find it: see `Encoder.adopt`.
    """

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Producer) and vars(self) == vars(other)

    __hash__ = Producer.__hash__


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

    def producer(self, dtype: str, length: int) -> Producer:
        """This model, as the producer of a prefill of `length` tokens."""
        regime = ""
        if self.rope and length > self.rope.threshold:
            regime = "long" if self.rope.factor is None else f"dynamic:{length}"
        return Producer(self.name, self.identity, dtype, regime)

    def frequency_factors(self, regime: str) -> tuple[float, ...]:
        """What a regime multiplies each frequency by. Frames store the result, so any arithmetic will do."""
        rope, (kind, _, length) = self.rope, regime.partition(":")
        if rope and kind == "long":
            return rope.long_stretch
        if rope and rope.factor and kind == "dynamic" and length.isdecimal():
            growth = max(rope.factor * int(length[:9]) / rope.threshold - (rope.factor - 1), 1.0)
            return tuple(growth ** (-pair / max(rope.pairs - 1, 1)) for pair in range(rope.pairs))
        return ()
