"""What a cache holds, without its tensors: the part of a header that frames and raw cache files share."""

import dataclasses
import functools
import math
import re
from dataclasses import dataclass
from typing import Literal, NamedTuple, get_args

import numpy as np

from kvdelta.arrays import DType
from kvdelta.errors import CacheError
from kvdelta.format import limits, records
from kvdelta.kernels.elements import FORMATS
from kvdelta.kernels.ggml import Ggml

Provenance = Literal["exact", "recomputed", "lossy"]

# Rows are floats, or the bytes of ggml's blocks. A state may also hold integers, such as the last token ids.
DTYPES = {name: each.dtype for name, each in FORMATS.items()}
DTYPES |= {name: np.dtype(name) for name in ("uint8", "int32", "int64")}
DTYPE_NAMES = {dtype: name for name, dtype in DTYPES.items()}
PART_NAME = re.compile(r"[a-z][a-z0-9_]{0,63}")


@dataclass(frozen=True)
class Producer:
    """What computed a cache. Caches with the same tokens are interchangeable only if all but `name` agree."""

    name: str
    identity: str  # A digest of the weights, adapters included, and of the config that affects the cache.
    dtype: str
    rope: str = ""  # The regime of a RoPE that changes with the prompt's length.

    def same_as(self, other: "Producer") -> bool:
        return (self.identity, self.dtype, self.rope) == (other.identity, other.dtype, other.rope)


@dataclass(frozen=True)
class Shape:
    """The size of one token's keys and values in one layer."""

    key_heads: int
    key_dim: int
    value_heads: int
    value_dim: int

    @property
    def key_channels(self) -> int:
        return self.key_heads * self.key_dim

    @property
    def channels(self) -> int:
        return self.key_channels + self.value_heads * self.value_dim


def worst(*provenances: Provenance) -> Provenance:
    """Return the least exact of these provenances."""
    return max(provenances, key=get_args(Provenance).index)


@dataclass(frozen=True)
class Part:
    """The description of one named tensor of a layer, such as its keys."""

    name: str
    dtype: str
    shape: tuple[int, ...]  # For rows, (heads, head_dim). For a state, the whole tensor's shape.
    scales: tuple[float, ...] = ()  # For FP8 rows: one, or one for each head.
    ggml: Ggml | None = None  # Set for rows that are llama.cpp's own bytes. `shape` then counts bytes.

    def __post_init__(self) -> None:
        if self.dtype not in DTYPES:
            raise records.unknown("dtype", self.dtype)
        if not PART_NAME.fullmatch(self.name) or len(self.shape) > 8 or min(self.shape, default=1) < 1:
            raise ValueError("a part has an impossible name or shape")
        limits.check_limit("elements in a part", math.prod(self.shape), limits.MAX_STATE_ELEMENTS)


@dataclass(frozen=True)
class Layer:
    """The description of a layer with rows.

    A cache that is only keys and values of one dtype gives each layer a `shape`. Any other gives it `parts`.
    """

    shape: Shape | None = None
    kind: Literal["full", "sliding"] = "full"
    window: int | None = None
    first: int | None = None  # The position of its first row, if that is not the first token's.
    parts: tuple[Part, ...] = ()

    @property
    def channels(self) -> int:
        return self.shape.channels if self.shape else sum(math.prod(part.shape) for part in self.parts)

    @property
    def packed_parts(self) -> int:
        """The number of its parts that are packed without a prediction."""
        return len(self.parts) - predicted_parts([part.dtype for part in self.parts]) if self.parts else 0


def predicted_parts(dtypes: list[str] | list[DType]) -> int:
    """Return how many of a layer's parts are predicted: the first two if they share a dtype, or else the first."""
    return 2 if len(dtypes) > 1 and dtypes[0] == dtypes[1] else 1


@dataclass(frozen=True)
class States:
    """The description of a recurrent or convolutional state, and the layers that have one of that form."""

    layers: tuple[int, ...]  # Indices among all the model's layers.
    parts: tuple[Part, ...]


class TensorSpec(NamedTuple):
    """One tensor of a cache: its name in a raw cache file, its dtype and its shape."""

    name: str
    dtype: DType
    shape: tuple[int, ...]

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


@dataclass(frozen=True)
class Contents:
    """The description of a cache from position `start` to `stop`. docs/format.md explains each field."""

    start: int
    stop: int
    dtype: str
    layers: tuple[Layer, ...]  # Only the layers that have rows.
    provenance: Provenance
    producer: Producer | None = None
    scales: tuple[tuple[float, ...], ...] = ()
    placeholders: tuple[int, ...] = ()  # The indices of the model's layers that have no rows.
    quantised: int = 0
    states: tuple[States, ...] = ()
    holds_state: bool = False  # Whether the states at `stop` are included, and not only described.

    def __post_init__(self) -> None:
        limits.check_limit("tokens", self.stop, limits.MAX_TOKENS)
        limits.check_limit("layers", max(len(self.layers), len(self.placeholders)), limits.MAX_LAYERS)
        if self.dtype not in FORMATS:
            raise records.unknown("dtype", self.dtype)
        if not 0 <= self.start <= self.stop or len(self.scales) not in (0, 2 * len(self.layers)):
            raise ValueError("its positions or scales are impossible")
        for index, layer in enumerate(self.layers):
            if not index or layer is not self.layers[index - 1]:
                self._check_layer(index, layer)
        with_state = [index for group in self.states for index in group.layers]
        for group in self.states:
            _check_names(group.parts)
        if len(set(with_state) & set(range(len(self.layers) + len(self.placeholders)))) != len(with_state):
            raise ValueError("its states are in impossible layers")
        if self.holds_state and not with_state:
            raise ValueError("it holds a state, and describes none")

    def _check_layer(self, index: int, layer: Layer) -> None:
        limits.check_limit("channels in a layer", layer.channels, limits.MAX_CHANNELS)
        sliding = layer.kind == "sliding"
        if layer.shape:
            is_valid = min(vars(layer.shape).values()) >= 1 and not layer.parts
        else:
            _check_names(layer.parts)
            are_rows = all(len(part.shape) == 2 for part in layer.parts)
            are_floats = all(part.dtype in FORMATS and not part.ggml for part in layer.parts)
            is_valid = not self.scales and are_rows and (are_floats or _is_ggml_pair(layer.parts))
        if not is_valid or sliding != (layer.window is not None):
            raise ValueError(f"layer {index} has an impossible shape or window")
        if layer.first is not None and not (sliding and self.start < layer.first <= self.stop):
            raise ValueError(f"layer {index} has an impossible first position")

    @property
    def plain(self) -> bool:
        """Whether the cache is only keys and values of one dtype, with no state and no other parts."""
        return not self.states and all(layer.shape for layer in self.layers)

    @property
    def repeats(self) -> set[int]:
        """The indices of layers that are known to be just like the one before, as in a header's run of them."""
        if self.scales:
            return set()
        return {index for index in range(1, len(self.layers)) if self.layers[index] is self.layers[index - 1]}

    @property
    def firsts(self) -> list[int]:
        """The position of each layer's first row."""
        return [layer.first or self.start for layer in self.layers]

    @property
    def numel(self) -> int:
        """The number of values. Rows in ggml's types have another number of bytes."""
        surplus = (
            (self.stop - first) * part.shape[0] * (part.ggml.channels(part.shape[1]) - part.shape[1])
            for layer, first in zip(self.layers, self.firsts, strict=True)
            for part in layer.parts
            if part.ggml
        )
        return sum(math.prod(slot.shape) for slot in self.slots) + sum(surplus)

    @functools.cached_property
    def nbytes(self) -> int:
        return sum(slot.nbytes for slot in self.slots)

    @functools.cached_property
    def slots(self) -> list[TensorSpec]:
        """The cache's tensors in order: each layer's rows, and then each layer's state if the states are held."""
        found = []
        for index, (layer, first) in enumerate(zip(self.layers, self.firsts, strict=True)):
            if shape := layer.shape:
                dtype = DTYPES[self.dtype]
                found.append(TensorSpec(f"keys.{index}", dtype, (shape.key_heads, self.stop - first, shape.key_dim)))
                found.append(
                    TensorSpec(f"values.{index}", dtype, (shape.value_heads, self.stop - first, shape.value_dim))
                )
            for part in layer.parts:
                heads, dim = part.shape
                found.append(TensorSpec(f"{part.name}.{index}", DTYPES[part.dtype], (heads, self.stop - first, dim)))
        for index, parts in self.state_parts().items() if self.holds_state else ():
            found += [TensorSpec(f"state.{part.name}.{index}", DTYPES[part.dtype], part.shape) for part in parts]
        return found

    def state_parts(self) -> dict[int, tuple[Part, ...]]:
        """Return the parts of each layer's state, by rising layer index."""
        return dict(sorted((index, group.parts) for group in self.states for index in group.layers))

    def row_layout(self) -> list[object]:
        """Return the shapes that must agree between two pieces of one sequence. Stores hash its `repr`."""
        return [vars(layer.shape) if layer.shape else layer.parts for layer in self.layers]

    def with_firsts(self, start: int, stop: int, firsts: list[int]) -> "Contents":
        """Return a copy for the positions from `start` to `stop`, whose layers' rows start at `firsts`."""
        layers = []
        for layer, first in zip(self.layers, firsts, strict=True):
            late_first = first if first > start else None
            layers.append(layer if layer.first == late_first else dataclasses.replace(layer, first=late_first))
        return dataclasses.replace(
            self,
            start=start,
            stop=stop,
            layers=tuple(layers),
            quantised=min(self.quantised, stop),
            holds_state=self.holds_state and stop == self.stop,
        )

    def narrow(self, start: int, stop: int) -> "Contents":
        """Return the description of the positions from `start` to `stop`."""
        if (start, stop) == (self.start, self.stop) and self.quantised <= stop:
            return self
        return self.with_firsts(start, stop, [min(first, stop) for first in self.firsts])

    def join(self, later: "Contents") -> "Contents":
        """Return the description of this piece followed by `later`.

        Where a sliding layer of `later` has dropped rows, this piece's rows of that layer are left out.
        """
        if self.stop != later.start:
            raise CacheError(
                f"The prefix ends at {self.stop}, and the frame starts at {later.start}. Pass all the tokens before it."
            )
        kinds = [(part.dtype, part.scales, part.row_layout()) for part in (self, later)]
        if kinds[0] != kinds[1] or (self.producer and later.producer and not self.producer.same_as(later.producer)):
            raise CacheError(
                "The prefix has other layers, scales, dtype or producer than the frame. "
                "Pass the cache that it continues."
            )
        firsts = [late if late > later.start else early for early, late in zip(self.firsts, later.firsts, strict=True)]
        # An engine may keep a sliding layer whole, so one part can call it full.
        layers = [late if late.window else early for early, late in zip(self.layers, later.layers, strict=True)]
        return dataclasses.replace(
            later,
            layers=tuple(dataclasses.replace(layer, first=None) for layer in layers),
            provenance=worst(self.provenance, later.provenance),
            quantised=max(self.quantised, later.quantised),
        ).with_firsts(self.start, later.stop, firsts)


def _is_ggml_pair(parts: tuple[Part, ...]) -> bool:
    """Whether these are exactly two parts in ggml's types, of which only the first may be interleaved."""
    as_bytes = [part for part in parts if part.dtype == "uint8" and not part.scales]
    kinds = [part.ggml for part in as_bytes if part.ggml and part.ggml.fits(part.shape[1])]
    return len(kinds) == len(parts) == 2 and not kinds[1].interleaved


def _check_names(parts: tuple[Part, ...]) -> None:
    limits.check_limit("parts in a layer", len(parts), limits.MAX_PARTS)
    if not parts or len({part.name for part in parts}) != len(parts):
        raise ValueError("a layer has no parts, or two of one name")
