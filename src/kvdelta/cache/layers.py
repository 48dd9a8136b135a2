"""The kinds of layer that a cache holds. Each has named parts, and each part has a dtype of its own.

A program may give these classes torch tensors. Inside a `KVCache` they always hold arrays.
"""

import functools
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from kvdelta import arrays
from kvdelta.arrays import FP16, FP32, Array, DType
from kvdelta.cache.parts import still_there
from kvdelta.errors import CacheError
from kvdelta.format import limits
from kvdelta.format.contents import DTYPE_NAMES, PART_NAME, Shape, predicted_parts
from kvdelta.kernels.elements import FORMAT_OF, FORMATS
from kvdelta.kernels.ggml import Ggml
from kvdelta.kernels.reference.ggml_blocks import as_floats

Change = Callable[[Any], Any]
Scales = Sequence[Any]


@dataclass(frozen=True, eq=False)
class Rows:
    """An attention layer with a row for every token, which can therefore be trimmed to any length.

    Args:
        parts: Each is `[heads, rows, head_dim]`: "keys" and "values", a "latent", an "indexer"'s keys, and so on.
        scales: For FP8 parts, by name, what their elements are multiplied by: one number, or one for each head.
        ggml: The types of the two parts, if they are llama.cpp's own bytes. Each is then `[heads, rows, bytes]`.
    """

    parts: Mapping[str, Any]
    scales: Mapping[str, Any] = field(default_factory=dict)
    ggml: tuple[Ggml, Ggml] | None = field(default=None, kw_only=True)
    window: int | None = field(default=None, init=False)

    @property
    def first_part(self) -> Array:
        first: Array = next(iter(self.parts.values()))
        return first

    @property
    def count(self) -> int:
        """The number of rows that the layer holds."""
        return int(self.first_part.shape[1])

    @functools.cached_property
    def pair_names(self) -> tuple[str, str]:
        """The names of the two parts in `pair`. They are the same if the pair is the halves of one part."""
        names = list(self.parts)
        return names[0], names[predicted_parts([part.dtype for part in self.parts.values()]) - 1]

    @functools.cached_property
    def pair(self) -> tuple[Array, Array]:
        """The two arrays that a predictor treats as keys and values.

        They are the first two parts if those share a dtype, and otherwise the two halves of the first part's heads.
        """
        first, second = self.pair_names
        if first != second:
            return self.parts[first], self.parts[second]
        part = self.parts[first]
        middle = (part.shape[2] + 1) // 2
        return part[:, :, :middle], part[:, :, middle:]

    @property
    def others(self) -> list[Array]:
        """The parts that are packed without a prediction."""
        return [part for name, part in self.parts.items() if name not in self.pair_names]

    @property
    def shape(self) -> Shape:
        keys, values = self.pair
        if self.ggml:
            key_dim, value_dim = self.ggml[0].channels(keys.shape[2]), self.ggml[1].channels(values.shape[2])
            return Shape(keys.shape[0], key_dim, values.shape[0], value_dim)
        return Shape(keys.shape[0], keys.shape[2], values.shape[0], values.shape[2])

    @property
    def dtype(self) -> DType:
        """The dtype of the first part. Rows in ggml's types count as fp16."""
        return FP16 if self.ggml else self.pair[0].dtype

    def numel(self) -> int:
        return self.count * self.shape.channels + sum(math.prod(part.shape) for part in self.others)

    def readable(self, keys: Array, values: Array) -> tuple[Array, Array]:
        """Return rows of this layer's pair as floats. Only ggml's types need converting."""
        return (as_floats(self.ggml[0], keys), as_floats(self.ggml[1], values)) if self.ggml else (keys, values)

    def map(self, change: Change) -> "Rows":
        return self.with_parts({name: change(part) for name, part in self.parts.items()})

    def converted(self, change: Change) -> "Rows":
        """Return the layer with `change` applied to its scales as well as its parts."""
        parts, scales = ({name: change(x) for name, x in each.items()} for each in (self.parts, self.scales))
        return rows_of(parts, scales, self.window, self.ggml)

    def with_parts(self, parts: Mapping[str, Array]) -> "Rows":
        return rows_of(parts, self.scales, self.window, self.ggml)

    def check(self, index: int, tokens: int) -> None:
        """Raise `CacheError` unless this is a valid layer for a cache of `tokens` tokens. `index` is for messages."""
        _check_parts(index, self.parts)
        for name, part in self.parts.items():
            where = f"Layer {index}'s {name}"
            if part.ndim != 3 or not part.shape[0] * part.shape[2]:
                raise CacheError(
                    f"{where} have shape {list(part.shape)}. "
                    "Pass one sequence, not a batch, as [kv_heads, tokens, head_dim]."
                )
            if part.dtype not in FORMAT_OF and not self.ggml:
                raise CacheError(f"{where} are {part.dtype}. Rows must be in one of {', '.join(FORMATS)}.")
            rows = part.shape[1]
            if rows != self.count or rows > tokens or (rows < tokens and self.window is None):
                raise CacheError(
                    f"{where} hold {rows} tokens, but {tokens} token ids were given. Pass exactly the tokens that "
                    "the model has run (`generate` has not run its last one), and `windows` for sliding layers."
                )
        channels = sum(part.shape[0] * part.shape[2] for part in self.parts.values())
        limits.check_limit("channels in a layer", channels, limits.MAX_CHANNELS)
        if self.ggml:
            self._check_ggml(index, self.ggml)
        if not self.pair[1].shape[2]:
            raise CacheError(f"Layer {index}'s first part has one channel in a head. Put a wider part first.")
        for name, scale in self.scales.items():
            scaled = self.parts.get(name)
            if scaled is None or scaled.dtype.itemsize != 1:
                raise CacheError(f"Layer {index} has a scale for {name!r}. Scales belong to FP8 parts.")
            if not isinstance(scale, np.ndarray) or scale.dtype != FP32 or scale.ndim != 1:
                raise CacheError(f"Layer {index}'s scale for {name!r} is not a float32 vector. Convert it to one.")
            if len(scale) not in (1, len(scaled)) or not bool((np.isfinite(scale) & (scale > 0)).all()):
                raise CacheError("A layer's scale must be positive and finite: one number, or one for each head.")

    def _check_ggml(self, index: int, kinds: tuple[Ggml, Ggml]) -> None:
        pairs = zip(kinds, self.parts.values(), strict=False)
        fitting = [kind for kind, part in pairs if part.dtype == np.uint8 and kind.fits(part.shape[2])]
        if not len(fitting) == len(self.parts) == 2 or self.scales or kinds[1].interleaved:
            raise CacheError(
                f"Layer {index} does not fit its ggml types. Give two uint8 parts whose heads are whole blocks and "
                "whole Hadamard rotations, with no scales. Only the first may be interleaved."
            )


@dataclass(frozen=True, eq=False)
class Window(Rows):
    """A sliding-window layer. It may hold only its last rows, and resumes only where it has a whole window."""

    window: int = field(kw_only=True)

    def check(self, index: int, tokens: int) -> None:
        if not (isinstance(self.window, int) and 0 < self.window < 1 << 62):
            raise CacheError(
                f"Layer {index} has a window of {self.window!r}. Give a positive integer, or None for full attention."
            )
        super().check(index, tokens)


@dataclass(frozen=True, eq=False)
class State:
    """Recurrent or convolutional state, which is valid only after the cache's last token. Parts have any shape."""

    parts: Mapping[str, Any]
    # Whether the parts have data. In a cache that was cut short, they keep only their shapes and dtypes.
    held: bool = field(default=True, kw_only=True)

    def dropped(self) -> "State":
        """Return a state with the same shapes and dtypes, and no data."""
        return State({name: without_data(x.shape, x.dtype) for name, x in self.parts.items()}, held=False)

    def map(self, change: Change) -> "State":
        return self.converted(change) if self.held else self

    def converted(self, change: Change) -> "State":
        """Return the state with `change` applied to its parts, even if they have no data."""
        return State({name: change(part) for name, part in self.parts.items()}, held=self.held)

    def check(self, index: int) -> None:
        _check_parts(index, self.parts)
        for name, part in self.parts.items():
            if part.dtype not in DTYPE_NAMES or not part.size or part.ndim > 8:
                raise CacheError(
                    f"Layer {index}'s state {name!r} is {part.dtype} of shape {list(part.shape)}, which cannot be "
                    f"kept. A state is not empty, and is one of {', '.join(DTYPE_NAMES.values())}."
                )
            limits.check_limit("elements in a part", part.size, limits.MAX_STATE_ELEMENTS)


@dataclass(frozen=True, eq=False)
class Hybrid:
    """A layer that runs attention and a recurrence side by side."""

    rows: Rows
    state: State


Layer = Rows | State | Hybrid | None  # None holds nothing, as in a layer that shares another's rows.


def without_data(shape: tuple[int, ...], dtype: DType) -> Array:
    """Return an array of zeros that takes no memory, to stand for a part's shape and dtype."""
    return np.ndarray(shape, dtype, np.zeros(1, dtype).view(np.uint8), strides=(0,) * len(shape))


def converted(layer: Layer, change: Change) -> Layer:
    """Return a layer with `change` applied to all that it holds, as from tensors to arrays."""
    rows, state = split(layer)
    return combine(rows and rows.converted(change), state and state.converted(change))


def rows_of(
    parts: Mapping[str, Array], scales: Mapping[str, Array], window: int | None, ggml: tuple[Ggml, Ggml] | None = None
) -> Rows:
    """Return a `Window` if there is a `window`, and otherwise `Rows`."""
    return Rows(parts, scales, ggml=ggml) if window is None else Window(parts, scales, ggml=ggml, window=window)


def rows_from_lists(
    keys: Iterable[Any],
    values: Iterable[Any],
    windows: Sequence[int | None] | None,
    key_scales: Scales | None,
    value_scales: Scales | None,
) -> list[Rows]:
    """Build attention layers from parallel lists, as `KVCache`'s constructor takes them."""
    keys, values = list(keys), list(values)
    windows = [None] * len(keys) if windows is None else list(windows)
    if not len(keys) == len(values) == len(windows):
        raise CacheError(
            f"There are {len(keys)} layers of keys, {len(values)} of values and {len(windows)} windows. "
            "Give one of each for every layer of the model."
        )
    given = {"keys": key_scales, "values": value_scales}
    scales = {name: _scale_vectors(each) for name, each in given.items() if each is not None}
    of_one_dtype = len({getattr(part, "dtype", None) for part in (*keys, *values)}) == 1
    if any(len(each) != len(keys) for each in scales.values()) or (len(scales) == 1 and of_one_dtype):
        raise CacheError("Scales belong to FP8 caches. Give both `key_scales` and `value_scales`, one for each layer.")
    layers = []
    for index, window in enumerate(windows):
        parts = {"keys": _unbatched(keys[index]), "values": _unbatched(values[index])}
        layers.append(rows_of(parts, {name: each[index] for name, each in scales.items()}, window))
    return layers


def _unbatched(part: Any) -> Any:
    return part[0] if getattr(part, "ndim", 0) == 4 and len(part) == 1 else part


def _scale_vectors(scales: Scales) -> list[Array]:
    try:
        given = (scale.tolist() if arrays.is_tensor(scale) else scale for scale in scales)
        with arrays.ignoring_float_errors():
            return [np.array(scale, FP32).flatten() for scale in given]
    except (TypeError, ValueError) as error:
        raise CacheError(f"Scales must be a list with numbers for each layer ({error}).") from error


def split(layer: Layer) -> tuple[Rows | None, State | None]:
    """Return a layer's rows and its state. Either may be None."""
    if isinstance(layer, Hybrid):
        return layer.rows, layer.state
    if not isinstance(layer, Rows | State | None):
        raise CacheError(f"A layer is a {type(layer).__name__}. Give Rows, Window, State, Hybrid or None.")
    return (None, layer) if isinstance(layer, State) else (layer, None)


def combine(rows: Rows | None, state: State | None) -> Layer:
    """Return the layer that has these rows and this state. This is the reverse of `split`."""
    return Hybrid(rows, state) if rows and state else rows or state


def _check_parts(index: int, parts: Mapping[str, Array]) -> None:
    limits.check_limit("parts in a layer", len(parts), limits.MAX_PARTS)
    if not parts or not all(isinstance(name, str) and PART_NAME.fullmatch(name) for name in parts):
        raise CacheError(f"Layer {index} has the parts {list(parts)}. Name each in small letters, digits and _.")
    for name, part in parts.items():
        if not arrays.is_array(part):
            raise CacheError(
                f"Layer {index}'s {name} are not a dense torch tensor or NumPy array. Convert them to one."
            )
        still_there(part)
