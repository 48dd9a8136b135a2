"""`KVCache`: one sequence's KV cache with its tokens, which is what codecs and stores take and return."""

import copy
from collections.abc import Callable, Container, Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, get_args

import numpy as np

from kvdelta import arrays, extras
from kvdelta.arrays import CPU, FP32, Array, Device, DType
from kvdelta.cache import describing, identity
from kvdelta.cache.layers import Change, Layer, Rows, Scales, State, combine, converted, rows_from_lists, split
from kvdelta.cache.parts import is_finite, still_there, suits_kernels, taken_in
from kvdelta.cache.tokens import Tokens, token_array
from kvdelta.errors import CacheError
from kvdelta.format import cachefile, limits
from kvdelta.format.contents import DTYPE_NAMES, Contents, Producer, Provenance, Shape
from kvdelta.format.frame import Lineage
from kvdelta.io.files import StrPath
from kvdelta.io.mapped import Maps
from kvdelta.kernels.elements import FORMAT_OF, as_integers

if TYPE_CHECKING:
    from kvdelta.cache.restored import RestoredCache

# The attributes that survive a round trip through `to_transformers` and `from_transformers`.
_ORIGIN = ("provenance", "producer", "quantised", "lineage")
_LARGEST_READ = 1 << 26  # Every map holds a file descriptor, of which a process may have as few as 256.
NOT_FINITE = "The model has computed a NaN or an infinity. Check its weights, and whether its dtype overflows."


class KVCache:
    """One sequence's cache, as the engine holds it (keys after RoPE).

    This constructor takes attention layers as lists. `from_layers` takes every kind of layer.

    It is given torch tensors or NumPy arrays, and holds them as arrays that share their memory. `tokens`, `keys`,
    `values`, `layers`, `dtype` and the like give torch's types, unless it was made of NumPy arrays or torch is not
    installed. kvdelta's own code uses `ids`, `attention`, `states` and the names with `array`, which need no torch.

    Args:
        tokens: The token ids.
        keys, values: For each layer, `[kv_heads, rows, head_dim]` or a batch of one such, on any device. A row is a
            token.
        windows: For each layer, its sliding window, or None for full attention. A sliding layer may hold only the
            last rows.
        key_scales, value_scales: For an FP8 cache, what each layer's elements are multiplied by: one, or one per head.
        start: The position of the first token. Only a cache that starts at 0 can be resumed.
        provenance: "exact" for the engine's own bits. "recomputed" or "lossy" if its rows, or any that they were
            computed on top of, were replayed or quantised.
        producer: What computed it. With None, the caller vouches that it is the model of the codec that takes it.
        placeholders: The indices of layers that hold nothing, such as those that share another layer's rows.
        quantised: The position up to which its rows came from a lossy frame. They are never quantised again.

    Attributes:
        ids: The token ids, as an int64 array on the host.
        attention: The layers that have rows. Wherever a method takes a `layer`, that is an index into these.
        states: The recurrent and convolutional states, by their index among all the model's layers.
    """

    def __init__(
        self,
        tokens: Tokens,
        keys: Sequence[Any],
        values: Sequence[Any],
        *,
        windows: Sequence[int | None] | None = None,
        key_scales: Scales | None = None,
        value_scales: Scales | None = None,
        start: int = 0,
        provenance: Provenance = "exact",
        producer: Producer | None = None,
        placeholders: Sequence[int] = (),
        quantised: int = 0,
    ) -> None:
        self.ids = token_array(tokens)
        self.start, self.provenance, self.producer, self.quantised = start, provenance, producer, quantised
        self.lineage: Lineage | None = None
        rows = rows_from_lists(keys, values, windows, key_scales, value_scales)
        self.layers = describing.with_gaps(rows, placeholders)
        self.check()

    @classmethod
    def from_layers(
        cls,
        tokens: Tokens,
        layers: Iterable[Layer],
        *,
        start: int = 0,
        provenance: Provenance = "exact",
        producer: Producer | None = None,
        quantised: int = 0,
    ) -> "KVCache":
        """Build a cache from a `Rows`, `Window`, `State`, `Hybrid` or None for each of the model's layers."""
        kv = cls([], [], [], start=start, provenance=provenance, producer=producer, quantised=quantised)
        kv.tokens, kv.layers = tokens, list(layers)
        kv.check()
        return kv

    @classmethod
    def from_transformers(cls, past_key_values: Any, tokens: Tokens) -> "KVCache":
        """Wrap a transformers cache, without copying its rows. `tokens` are those that the model has run.

        Its producer is "unchecked" unless kvdelta has seen which model filled it. A store then checks it.
        """
        with extras.needed("KVCache.from_transformers"):
            from kvdelta.cache import restored, transformers

        ids = token_array(tokens)
        kv = cls.from_layers(ids, transformers.read_layers(past_key_values, len(ids)))
        kv.gives_numpy = False
        kv.producer = identity.unchecked(dtype := FORMAT_OF[kv.array_dtype].name)
        if isinstance(past_key_values, restored.RestoredCache):
            vars(kv).update(past_key_values.origin_of(kv.tokens, dtype))
        return kv

    def to_transformers(self, *, dtype: Any = None, device: Any = None) -> "RestoredCache":
        """Return a `DynamicCache` that a model can continue from. FP8 is scaled back to `dtype`, or to bf16."""
        with extras.needed("KVCache.to_transformers"):
            from kvdelta.cache import transformers

        kv = self.prefix(self.stop)  # Raises unless it can be resumed.
        kv.gives_numpy = False
        cache = transformers.build_cache([kv.layers], kv.tokens, kv.dtype, dtype, device)
        cache.origin, cache.watching = {name: getattr(self, name) for name in _ORIGIN}, True
        cache.only_for = self.producer if isinstance(self.producer, identity.PresumedProducer) else None
        if len(self) and (target := transformers.restored_dtype(kv.dtype, dtype)) != kv.dtype:
            name, cause = self.producer.name if self.producer else "", f"its rows were converted from {kv.dtype}"
            cache.origin["producer"] = identity.doubted(name, DTYPE_NAMES.get(arrays.dtype_of(target), ""), cause)
        return cache

    @classmethod
    def load(cls, path: StrPath) -> "KVCache":
        """Read a raw cache file. A large one is mapped, and stays open for as long as its tensors live."""
        kv = map_file(Maps(), Path(path))
        return kv.map_arrays(np.copy) if kv.nbytes <= _LARGEST_READ else kv

    def save(self, path: StrPath, *, overwrite: bool = False) -> None:
        """Write a raw cache file: uncompressed safetensors, with the tokens."""
        self.check()
        cachefile.write(Path(path), contents_of(self), self.ids, self.arrays(), overwrite)

    def __copy__(self) -> "KVCache":
        other = object.__new__(type(self))
        vars(other).update(vars(self))
        return other

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle the cache by its description, so that it holds each row once, and on the host."""
        parts = [arrays.contiguous(as_integers(arrays.to_host(part))) for part in self.arrays()]
        state = {"lineage": self.lineage, "gives_numpy": self.gives_numpy}
        return _unpickled, (contents_of(self), self.ids, parts, self.array_device), state

    def __len__(self) -> int:
        return len(self.ids)

    def __repr__(self) -> str:
        states = f", {len(self.states)} states" if self.states else ""
        layers = f"{len(self.attention)} layers{states}"
        return f"KVCache({len(self)} tokens, {layers}, {FORMAT_OF[self.array_dtype].name}, {self.provenance})"

    @property
    def _gives_torch(self) -> bool:
        return not self.gives_numpy and arrays.has_torch()

    def _given_out(self, x: Array) -> Any:
        """Return an array as the kind of tensor that this cache gives to programs."""
        if not self._gives_torch:
            return x
        from kvdelta.arrays.tensors import as_tensor

        return as_tensor(still_there(x))

    @property
    def tokens(self) -> Any:
        return self._given_out(self.ids)

    @tokens.setter
    def tokens(self, tokens: Tokens) -> None:
        self.ids = token_array(tokens)

    @property
    def layers(self) -> Sequence[Any]:
        """An entry for each of the model's layers, as `from_layers` takes them."""
        return tuple(converted(layer, self._given_out) for layer in self.array_layers)

    @layers.setter
    def layers(self, layers: Sequence[Layer]) -> None:
        held = (each for layer in layers for each in split(layer) if each)
        self.gives_numpy = {isinstance(x, np.ndarray) for each in held for x in each.parts.values()} == {True}
        self.array_layers = [converted(layer, taken_in) for layer in layers]

    @property
    def array_layers(self) -> Sequence[Layer]:
        rows = describing.with_gaps(self.attention, self._rowless)
        return tuple(combine(each, self.states.get(index)) for index, each in enumerate(rows))

    @array_layers.setter
    def array_layers(self, layers: Sequence[Layer]) -> None:
        pairs = [split(layer) for layer in layers]
        self.attention: tuple[Rows, ...] = tuple(rows for rows, _ in pairs if rows)
        self.states: dict[int, State] = {index: state for index, (_, state) in enumerate(pairs) if state}
        self._rowless = tuple(index for index, (rows, _) in enumerate(pairs) if not rows)

    @property
    def keys(self) -> Sequence[Any]:
        """The keys of each layer that has rows. A layer with no part named "keys" gives its first part."""
        return tuple(self._given_out(layer.parts.get("keys", layer.first_part)) for layer in self.attention)

    @property
    def values(self) -> Sequence[Any]:
        """The values of each layer that has rows. A layer with no part named "values" gives an empty tensor."""
        return tuple(self._given_out(layer.parts.get("values", layer.first_part[:, :, :0])) for layer in self.attention)

    @property
    def key_scales(self) -> Sequence[Any] | None:
        """Each layer's FP8 scales for its keys, or None unless every layer has them."""
        return self._scales_of("keys")

    @property
    def value_scales(self) -> Sequence[Any] | None:
        """Each layer's FP8 scales for its values, or None unless every layer has them."""
        return self._scales_of("values")

    def _scales_of(self, name: str) -> Sequence[Any] | None:
        if not self.attention or any(name not in layer.scales for layer in self.attention):
            return None
        return tuple(self._given_out(layer.scales[name]) for layer in self.attention)

    @property
    def windows(self) -> Sequence[int | None]:
        return tuple(layer.window for layer in self.attention)

    @property
    def placeholders(self) -> tuple[int, ...]:
        return tuple(index for index in self._rowless if index not in self.states)

    @property
    def stop(self) -> int:
        """The position after the last token."""
        return self.start + len(self)

    @property
    def dtype(self) -> Any:
        """The dtype of the first layer's first part. In most caches, all rows share it."""
        return self._given_out(np.empty(0, self.array_dtype)).dtype

    @property
    def array_dtype(self) -> DType:
        if self.attention:
            return self.attention[0].dtype
        floats = (x.dtype for state in self.states.values() for x in state.parts.values() if x.dtype in FORMAT_OF)
        return next(floats, FP32)

    @property
    def device(self) -> Any:
        return self._given_out(self.attention[0].pair[0] if self.attention else self.ids).device

    @property
    def array_device(self) -> Device:
        return self.attention[0].pair[0].device if self.attention else CPU

    @property
    def shapes(self) -> tuple[Shape, ...]:
        return tuple(layer.shape for layer in self.attention)

    @property
    def firsts(self) -> list[int]:
        """The position of each layer's first row. A sliding layer's may be later than `start`."""
        return [self.stop - layer.count for layer in self.attention]

    @property
    def holds_state(self) -> bool:
        """Whether the model has recurrent states and this cache holds their values after its last token."""
        return bool(self.states) and all(state.held for state in self.states.values())

    @property
    def nbytes(self) -> int:
        return sum(part.nbytes for part in self.arrays())

    def numel(self) -> int:
        states = (part for state in self.states.values() for part in state.parts.values() if self.holds_state)
        return sum(layer.numel() for layer in self.attention) + sum(part.size for part in states)

    def tensors(self) -> list[Any]:
        """Return every part of every layer's rows, and then of the states if they are held."""
        return list(map(self._given_out, self.arrays()))

    def arrays(self) -> list[Array]:
        layers: list[Rows | State] = [*self.attention, *(self.states.values() if self.holds_state else ())]
        return [still_there(part) for layer in layers for part in layer.parts.values()]

    def first(self, layer: int) -> int:
        """Return the position of the first row that a layer holds."""
        return self.stop - self.attention[layer].count

    def held(self, layer: int, start: int, stop: int) -> slice:
        """Return the slice of a layer's rows that holds the positions from `start` to `stop`."""
        first = self.first(layer)
        return slice(max(start - first, 0), max(stop - first, 0))

    def rows(self, layer: int, start: int, stop: int) -> tuple[Array, Array]:
        """Return views of the keys and values that a layer holds for the positions from `start` to `stop`."""
        (keys, values), held = self.attention[layer].pair, self.held(layer, start, stop)
        return keys[:, held], values[:, held]

    def resumable(self, length: int | None = None) -> bool:
        """Whether every layer holds what the model needs to go on after `length` tokens (all of them by default)."""
        length = self.stop if length is None else length
        if self.start or not 0 <= length <= self.stop:
            return False
        needed = (0 if window is None else max(length - window + 1, 0) for window in self.windows)
        has_rows = all(first <= at for first, at in zip(self.firsts, needed, strict=True))
        has_state = not self.states or (self.holds_state and length == self.stop)
        return length == 0 or (has_rows and has_state)

    def prefix(self, length: int) -> "KVCache":
        """Return a view of the first `length` tokens. Raises `CacheError` unless a model can resume there."""
        if not self.resumable(length):
            cause = "it does not hold the rows before that, as when a sliding window has dropped them"
            if self.states:
                cause = "a recurrent state is valid at only one position, and it does not hold that one's"
            raise CacheError(
                f"This cache of positions {self.start} to {self.stop} cannot be resumed at {length}: {cause}. "
                "Prefill instead."
            )
        return self.slice(0, length)

    def slice(self, start: int, stop: int) -> "KVCache":
        """Return a view of the positions from `start` to `stop`. Unlike `prefix`, it may not be resumable."""
        if not self.start <= start <= stop <= self.stop:
            raise CacheError(
                f"Positions {start} to {stop} are not within {self.start} to {self.stop}. Ask for a range inside."
            )
        part = copy.copy(self) if stop == self.stop else self.without_states()
        views = ((layer, self.held(index, start, stop)) for index, layer in enumerate(self.attention))
        part.attention = tuple(
            layer.with_parts({name: rows[:, held] for name, rows in layer.parts.items()}) for layer, held in views
        )
        part.ids, part.start = self.ids[start - self.start : stop - self.start], start
        return part

    def with_rows(self, keys: Sequence[Any], values: Sequence[Any]) -> "KVCache":
        """Return a copy in which each layer has these keys and values. It shares the states and any other parts."""
        other = copy.copy(self)
        other.attention = tuple(
            layer.with_parts({**layer.parts, "keys": taken_in(new_keys), "values": taken_in(new_values)})
            for layer, new_keys, new_values in zip(self.attention, keys, values, strict=True)
        )
        return other

    def without_states(self) -> "KVCache":
        """Return a view of the rows alone. If the model has states, the view cannot be resumed."""
        other = copy.copy(self)
        other.states = {index: state.dropped() for index, state in self.states.items()}
        return other

    def to(self, device: Any) -> "KVCache":
        """Return the cache on `device`, with each row's channels adjacent in memory. It copies only if it must."""
        target = arrays.device_of(device)

        def move(part: Array) -> Array:
            part = arrays.to_device(still_there(part), target)
            if suits_kernels(part):
                return part
            dense = arrays.empty(part.shape, part.dtype, target)
            as_integers(dense)[...] = as_integers(part)
            return dense

        moved = self.map_arrays(move)
        moved.gives_numpy &= target == CPU
        return moved

    def map(self, change: Change) -> "KVCache":
        """Return a cache with `change`, such as `torch.clone`, applied to each of this one's tensors."""
        return self.map_arrays(lambda part: taken_in(change(self._given_out(part))))

    def map_arrays(self, change: Callable[[Array], Array]) -> "KVCache":
        other = copy.copy(self)
        other.attention = tuple(layer.map(change) for layer in self.attention)
        other.states = {index: state.map(change) for index, state in self.states.items()}
        return other

    def same_bits(self, other: "KVCache") -> bool:
        """Whether the tokens, the scales and every bit of every row and state agree."""
        ours, theirs = ((kv.start, contents_of(kv).slots, kv.scales()) for kv in (self, other))
        if ours != theirs or not np.array_equal(self.ids, other.ids):
            return False
        pairs = zip(self.arrays(), other.arrays(), strict=True)
        return all(np.array_equal(as_integers(arrays.to_host(a)), as_integers(arrays.to_host(b))) for a, b in pairs)

    def is_finite(self) -> bool:
        """Whether no row or state holds a NaN or an infinity. Engines save no other cache.

        Parts that are not floats, such as rows in ggml's types, are not looked at.
        """
        return all(map(is_finite, self.arrays()))

    def scales(self) -> tuple[tuple[float, ...], ...]:
        """Return each layer's key scales and then each layer's value scales, or nothing if there are none."""
        names = sorted({name for layer in self.attention for name in layer.scales})
        return tuple(tuple(x.scales[name].tolist()) for name in names for x in self.attention if name in x.scales)

    def check(self, repeats: Container[int] = ()) -> None:
        """Raise `CacheError` unless the parts fit together. It skips `repeats`, layers just like earlier ones."""
        if len(self) and not self.attention and not self.states:
            raise CacheError("There are tokens, and 0 layers that hold anything. Give every layer of the model.")
        if self.start < 0 or self.provenance not in get_args(Provenance):
            raise CacheError(f"`start` must not be negative, and `provenance` must be one of {get_args(Provenance)}.")
        limits.check_limit("tokens", self.stop, limits.MAX_TOKENS)
        limits.check_limit("layers", len(self.attention) + len(self._rowless), limits.MAX_LAYERS)
        for index, layer in enumerate(self.attention):
            if index not in repeats:
                layer.check(index, len(self))
        for index, state in self.states.items():
            state.check(index)


def contents_of(kv: KVCache) -> Contents:
    """Describe a cache without its tensors, as a header does."""
    layers, scales = describing.describe_rows(kv.attention, kv.start, kv.stop)
    return Contents(
        start=kv.start,
        stop=kv.stop,
        dtype=FORMAT_OF[kv.array_dtype].name,
        layers=layers,
        provenance=kv.provenance,
        producer=kv.producer,
        scales=scales,
        placeholders=kv._rowless,
        quantised=min(kv.quantised, kv.stop),
        states=describing.describe_states(kv.states),
        holds_state=kv.holds_state,
    )


def assemble(contents: Contents, tokens: Array, tensors: Iterable[Array], repeats: Container[int] = ()) -> KVCache:
    """Build the cache that `contents` describes from `tensors`, which come in the order of `contents.slots`.

    If the tensors were made from those slots, `contents.repeats` saves checking each of many equal layers.
    """
    kv = KVCache(
        tokens[:0],
        [],
        [],
        start=contents.start,
        provenance=contents.provenance,
        producer=contents.producer,
        quantised=contents.quantised,
    )
    kv.ids, kv.array_layers = token_array(tokens), describing.layers_of(contents, tensors)
    kv.check(repeats)
    return kv


def map_file(maps: Maps, path: Path) -> KVCache:
    """Map a raw cache file as a cache, whose pages `maps` can release."""
    contents, tokens, parts = cachefile.read(path, maps)
    kv = (
        KVCache(tokens.copy(), parts[0::2], parts[1::2])
        if contents is None
        else assemble(contents, tokens.copy(), parts)
    )
    kv.gives_numpy = False
    return kv


def _unpickled(contents: Contents, tokens: Array, parts: list[Array], device: Device) -> KVCache:
    typed = (part.view(slot.dtype) for part, slot in zip(parts, contents.slots, strict=True))
    return assemble(contents, tokens, typed).to(device)


def copy_rows(source: KVCache, target: KVCache) -> None:
    """Copy from `source` to `target` the rows at the positions that both hold."""
    for index, (theirs, ours) in enumerate(zip(source.attention, target.attention, strict=True)):
        start, stop = max(source.first(index), target.first(index)), min(source.stop, target.stop)
        for new, old in zip(theirs.parts.values(), ours.parts.values(), strict=True):
            rows = as_integers(new)[:, source.held(index, start, stop)]
            as_integers(old)[:, target.held(index, start, stop)] = arrays.to_device(rows, old.device)
