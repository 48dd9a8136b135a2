"""Cutting a layer into groups of channels that are coded independently. A group is a view, like a narrower layer."""

import functools
from typing import NamedTuple

from kvdelta.arrays import Array
from kvdelta.cache import Shape

GROUP_CHANNELS = 1024


class Cut(NamedTuple):
    """The heads, and the channels within each head, that a group takes of a layer's keys or of its values."""

    heads: slice
    dims: slice

    @property
    def size(self) -> tuple[int, int]:
        return self.heads.stop - self.heads.start, self.dims.stop - self.dims.start

    def of(self, part: Array) -> Array:
        return part[self.heads, :, self.dims]


class Group(NamedTuple):
    keys: Cut
    values: Cut

    @property
    def shape(self) -> Shape:
        return Shape(*self.keys.size, *self.values.size)

    def of(self, keys: Array, values: Array) -> tuple[Array, Array]:
        return self.keys.of(keys), self.values.of(values)


def _cut(heads: int, dim: int, index: int, count: int) -> Cut:
    """Return cut `index` of `count`. It takes whole heads if there are enough, since RoPE pairs channels in a head."""
    if heads >= count:
        return Cut(slice(index * heads // count, (index + 1) * heads // count), slice(0, dim))
    return Cut(slice(0, heads), slice(index * dim // count, (index + 1) * dim // count))


@functools.lru_cache(64)
def groups_of(shape: Shape) -> tuple[Group, ...]:
    """Return the fewest groups of at most `GROUP_CHANNELS` each. Every group must get some keys and some values."""
    parts = (shape.key_heads, shape.key_dim), (shape.value_heads, shape.value_dim)
    most = min(max(part) for part in parts)
    for count in range(min(-(-shape.channels // GROUP_CHANNELS), most), most + 1):
        groups = tuple(Group(*(_cut(*part, index, count) for part in parts)) for index in range(count))
        if all(group.shape.channels <= GROUP_CHANNELS for group in groups):
            break
    return groups
