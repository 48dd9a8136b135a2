"""Memory that rows are decoded into, which may be kvdelta's own or lent by the caller."""

from dataclasses import dataclass

from kvdelta.arrays import CPU, Array, Device
from kvdelta.cache.kvcache import KVCache, assemble
from kvdelta.cache.memory import allocate_slots
from kvdelta.cache.parts import still_there, suits_kernels
from kvdelta.errors import UsageError
from kvdelta.format.contents import Contents, TensorSpec

_REMEDY = "Give a KVCache with the model's layers and dtype, and a row for every token that is asked for."


class NoRoom(UsageError):
    """The caller's buffer does not fit the rows. Unlike other errors, this says nothing against a frame or store."""


@dataclass(frozen=True)
class Buffer:
    """Tensors with room for a cache's rows. `view` presents a range of them as a `KVCache` to decode into."""

    parts: list[list[Array]]  # Each layer's tensors.
    firsts: list[int]  # The position of each layer's first row.

    @classmethod
    def new(cls, like: Contents, start: int, stop: int, window_stop: int, device: Device) -> "Buffer":
        """Allocate room for the positions from `start` to `stop`, or up to `window_stop` in sliding layers."""
        # `Contents` shortens a layer only at its start, so a sliding layer is sized by giving it a late first row.
        late_first = stop - max(window_stop - start, 0)
        sized = like.with_firsts(start, stop, [late_first if layer.window else start for layer in like.layers])
        parts = iter(allocate_slots(sized.slots, device))
        layers = [[next(parts) for _ in range(len(layer.parts) or 2)] for layer in like.layers]
        return cls(layers, [start] * len(layers))

    @classmethod
    def lent(cls, into: KVCache, start: int, stop: int) -> "Buffer":
        """Use the caller's own cache `into` as the buffer. It must cover the positions from `start` to `stop`."""
        if not isinstance(into, KVCache):
            raise NoRoom(f"`into` is a {type(into).__name__}. {_REMEDY}")
        if start < stop and not into.start <= start < stop <= into.stop:
            raise NoRoom(f"`into` has positions {into.start} to {into.stop}, not {start} to {stop}. {_REMEDY}")
        for part in (still_there(part) for layer in into.attention for part in layer.parts.values()):
            if part.size and any(
                size > 1 and not stride for size, stride in zip(part.shape, part.strides, strict=True)
            ):
                raise NoRoom("`into` has an expanded tensor, whose elements share memory. Make it contiguous.")
            if part.device == CPU and not part.flags.writeable:
                raise NoRoom("`into` has a read-only array. Give one that may be written to.")
        return cls([list(layer.parts.values()) for layer in into.attention], into.firsts)

    def suits_kernels(self, device: Device) -> bool:
        """Whether the kernels on `device` can write directly into this buffer."""
        return all(part.device == device and suits_kernels(part) for parts in self.parts for part in parts)

    def moved(self, start: int) -> "Buffer":
        """Return a buffer that reuses this memory for the rows from position `start` on."""
        return Buffer(self.parts, [start] * len(self.parts))

    def view(self, contents: Contents, tokens: Array) -> KVCache:
        """Return the cache that `contents` describes, with its rows in this buffer and any states in new memory."""
        if len(contents.layers) != len(self.parts):
            raise NoRoom(f"`into` has {len(self.parts)} layers with rows, not {len(contents.layers)}. {_REMEDY}")
        rows = [
            part[:, max(first - origin, 0) : max(contents.stop - origin, 0)]
            for parts, origin, first in zip(self.parts, self.firsts, contents.firsts, strict=True)
            for part in parts
        ]
        count = sum(len(layer.parts) or 2 for layer in contents.layers)
        if len(rows) != count:
            raise NoRoom(f"`into` has {len(rows)} tensors of rows, not {count}. {_REMEDY}")
        for part, slot in zip(rows, contents.slots, strict=False):
            _check_fits(part, slot)
        states = contents.slots[count:]
        device = rows[0].device if rows else CPU
        return assemble(contents, tokens, [*rows, *(allocate_slots(states, device) if states else ())])


def _check_fits(part: Array, slot: TensorSpec) -> None:
    if part.dtype != slot.dtype or part.shape != slot.shape:
        raise NoRoom(
            f"{slot.name} needs {list(slot.shape)} of {slot.dtype}, and `into` has {list(part.shape)} of {part.dtype} "
            f"there. {_REMEDY}"
        )
