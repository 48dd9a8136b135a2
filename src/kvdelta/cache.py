"""A KV cache with its tokens."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal, get_args

import torch
from torch import Tensor

from kvdelta import limits
from kvdelta.errors import CacheError
from kvdelta.files import StrPath
from kvdelta.kernels.words import FORMAT_OF, FORMATS, as_integers

if TYPE_CHECKING:
    from transformers import DynamicCache

    from kvdelta.frame import Lineage

Provenance = Literal["exact", "recomputed", "lossy"]
Tokens = Tensor | Sequence[int]
Scales = Sequence[Tensor | float]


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
    """One token's keys and values in one layer."""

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
    return max(provenances, key=get_args(Provenance).index)


def token_tensor(tokens: Tokens) -> Tensor:
    """One sequence's token ids as int64 on the CPU. A batch of one is unwrapped."""
    try:
        ids = torch.as_tensor(tokens).detach().cpu()
    except (TypeError, ValueError, RuntimeError, OverflowError) as error:
        raise CacheError(
            f"Tokens must be one sequence of token ids ({error}). Pass the tokenizer's input_ids."
        ) from error
    if ids.ndim == 2 and len(ids) == 1:
        ids = ids[0]
    if ids.ndim != 1:
        raise CacheError(
            f"Tokens have shape {list(ids.shape)}: kvdelta takes one sequence, not a batch. Pass each alone."
        )
    if len(ids) and (ids.is_floating_point() or ids.is_complex() or ids.dtype == torch.bool):
        raise CacheError(f"Tokens are {ids.dtype}. Pass integer token ids.")
    ids = ids.long()
    check_token_ids(ids, limits.MAX_TOKEN_ID + 1)
    return ids


def check_token_ids(ids: Tensor, vocabulary: int) -> None:
    wrong = ids[(ids < 0) | (ids >= vocabulary)]
    if len(wrong):
        raise CacheError(
            f"Token id {int(wrong[0])} is out of range: ids run from 0 to {vocabulary - 1}. "
            "Use the model's own tokenizer."
        )


class KVCache:
    """The keys and values of one sequence, as the engine holds them (keys after RoPE).

    Args:
        tokens: The token ids.
        keys, values: For each layer, `[kv_heads, rows, head_dim]` or a batch of one such, on any device. A row is a
            token.
        windows: For each layer, its sliding window, or None for full attention. A sliding layer may hold only the
            last rows.
        key_scales, value_scales: For an FP8 cache, what each layer's words are multiplied by (one, or one per head).
        start: The position of the first token. Only a cache that starts at 0 can be resumed.
        provenance: "exact", or "recomputed" or "lossy" if its bits, or its context's, are not the engine's own.
        producer: What computed it. A codec assumes its own model when this is None.
        placeholders: Where the engine's cache has layers that hold nothing, such as those that share another's rows.
        quantised: The position up to which its rows came from a lossy frame. They are never quantised again.
    """

    def __init__(
        self,
        tokens: Tokens,
        keys: Sequence[Tensor],
        values: Sequence[Tensor],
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
        self.tokens = token_tensor(tokens)
        self.keys, self.values = [_unbatched(part) for part in keys], [_unbatched(part) for part in values]
        self.windows = (None,) * len(self.keys) if windows is None else tuple(windows)
        self.key_scales, self.value_scales = _scale_tensors(key_scales), _scale_tensors(value_scales)
        self.start, self.provenance, self.producer = start, provenance, producer
        self.placeholders, self.quantised = tuple(placeholders), quantised
        self.lineage: Lineage | None = None
        self.check()

    @classmethod
    def from_transformers(cls, past_key_values: Any, tokens: Tokens) -> "KVCache":
        """Wrap a transformers cache, without copying it. `tokens` are those that the model has run."""
        from kvdelta.hf.caches import from_transformers

        return from_transformers(past_key_values, tokens)

    def to_transformers(
        self, *, dtype: torch.dtype | None = None, device: torch.device | str | None = None
    ) -> "DynamicCache":
        """A cache that a model can continue from. An FP8 cache is scaled back to `dtype`, bf16 by default."""
        from kvdelta.hf.caches import to_transformers

        return to_transformers(self, dtype, device)

    @classmethod
    def load(cls, path: StrPath) -> "KVCache":
        """Read a raw cache file."""
        from kvdelta import cachefile

        return cachefile.load(path)

    def save(self, path: StrPath, *, overwrite: bool = False) -> None:
        """Write a raw cache file: uncompressed safetensors, with the tokens."""
        from kvdelta import cachefile

        cachefile.save(self, path, overwrite)

    def __copy__(self) -> "KVCache":
        other = object.__new__(type(self))
        vars(other).update(vars(self))
        return other

    def __getstate__(self) -> dict[str, Any]:
        """A restored cache's layers are views of one buffer, all of which pickle would write again for each."""
        own = {name: [as_integers(part).clone() for part in getattr(self, name)] for name in ("keys", "values")}
        return vars(self) | own | {"tokens": self.tokens.clone(), "dtype": self.dtype}

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Rows travel as integers, since torch cannot unpickle FP8."""
        dtype = state.pop("dtype")
        vars(self).update(state, **{name: [part.view(dtype) for part in state[name]] for name in ("keys", "values")})

    def __len__(self) -> int:
        return self.tokens.shape[0]

    def __repr__(self) -> str:
        return f"KVCache({len(self)} tokens, {len(self.keys)} layers, {FORMAT_OF[self.dtype].name}, {self.provenance})"

    @property
    def stop(self) -> int:
        """The position after the last token."""
        return self.start + len(self)

    @property
    def dtype(self) -> torch.dtype:
        return self.keys[0].dtype if self.keys else torch.float32

    @property
    def device(self) -> torch.device:
        return self.keys[0].device if self.keys else torch.device("cpu")

    @property
    def shapes(self) -> tuple[Shape, ...]:
        return tuple(
            Shape(k.shape[0], k.shape[2], v.shape[0], v.shape[2]) for k, v in zip(self.keys, self.values, strict=True)
        )

    @property
    def nbytes(self) -> int:
        return self.numel() * self.dtype.itemsize

    def numel(self) -> int:
        return sum(part.numel() for part in (*self.keys, *self.values))

    def first(self, layer: int) -> int:
        """The position of the first row that a layer holds."""
        return self.stop - self.keys[layer].shape[1]

    def rows(self, layer: int, start: int, stop: int) -> tuple[Tensor, Tensor]:
        """Views of the keys and values that a layer holds for the positions from `start` to `stop`."""
        first = self.first(layer)
        held = slice(max(start - first, 0), max(stop - first, 0))
        return self.keys[layer][:, held], self.values[layer][:, held]

    def resumable(self, length: int | None = None) -> bool:
        """Whether every layer holds what attention needs to go on after `length` tokens (all of them by default)."""
        length = self.stop if length is None else length
        needed = (0 if window is None else max(length - window + 1, 0) for window in self.windows)
        return (
            self.start == 0
            and 0 <= length <= self.stop
            and (length == 0 or all(self.first(i) <= at for i, at in enumerate(needed)))
        )

    def prefix(self, length: int) -> "KVCache":
        """A view of the first `length` tokens that a model can continue from."""
        if not self.resumable(length):
            raise CacheError(
                f"This cache of positions {self.start} to {self.stop} cannot be resumed at {length}: "
                "it does not hold the rows before that, as when a sliding window has dropped them. Prefill instead."
            )
        return self.slice(0, length)

    def slice(self, start: int, stop: int) -> "KVCache":
        """A view of the rows held for the positions from `start` to `stop`. See `prefix` for one to resume from."""
        if not self.start <= start <= stop <= self.stop:
            raise CacheError(
                f"Positions {start} to {stop} are not within {self.start} to {self.stop}. Ask for a range inside."
            )
        rows = [self.rows(layer, start, stop) for layer in range(len(self.keys))]
        part = self._with([keys for keys, _ in rows], [values for _, values in rows])
        part.tokens, part.start = self.tokens[start - self.start : stop - self.start], start
        return part

    def to(self, device: torch.device | str) -> "KVCache":
        """The cache on `device`, with each row's channels adjacent in memory. Copies only what it must."""

        def move(part: Tensor) -> Tensor:
            part = part.detach().to(device)
            return part if part.stride(2) == 1 else torch.empty(part.shape, dtype=part.dtype, device=device).copy_(part)

        return self._with([move(part) for part in self.keys], [move(part) for part in self.values])

    def same_bits(self, other: "KVCache") -> bool:
        """Whether the tokens, the scales and every bit of every row agree."""
        if (self.start, self.dtype, len(self.keys)) != (other.start, other.dtype, len(other.keys)):
            return False
        pairs = zip((*self.keys, *self.values), (*other.keys, *other.values), strict=True)
        same = torch.equal(self.tokens, other.tokens) and self.scales() == other.scales()
        return same and all(torch.equal(as_integers(a.cpu()), as_integers(b.cpu())) for a, b in pairs)

    def scales(self) -> tuple[tuple[float, ...], ...]:
        """Each layer's key scales and then each layer's value scales. Empty for a cache with none."""
        return tuple(tuple(scale.tolist()) for scale in (*(self.key_scales or ()), *(self.value_scales or ())))

    def check(self) -> None:
        """Raise `CacheError` unless the parts fit together."""
        if not len(self.keys) == len(self.values) == len(self.windows) or (len(self) and not self.keys):
            raise CacheError(
                f"There are {len(self.keys)} layers of keys, {len(self.values)} of values and {len(self.windows)} "
                "windows. Give one of each for every layer of the model."
            )
        if self.start < 0 or self.provenance not in get_args(Provenance):
            raise CacheError(f"`start` must not be negative, and `provenance` must be one of {get_args(Provenance)}.")
        limits.check_limit("tokens", self.stop, limits.MAX_TOKENS)
        limits.check_limit("layers", len(self.keys) + len(self.placeholders), limits.MAX_LAYERS)
        if list(self.placeholders) != sorted(
            set(self.placeholders) & set(range(len(self.keys) + len(self.placeholders)))
        ):
            raise CacheError(f"Placeholders {self.placeholders} are not layer indices in rising order.")
        for layer in range(len(self.keys)):
            self._check_layer(layer)
        for shape in self.shapes:
            limits.check_limit("channels in a layer", shape.channels, limits.MAX_CHANNELS)
        if self.key_scales is not None or self.value_scales is not None:
            self._check_scales()

    def _check_layer(self, layer: int) -> None:
        window = self.windows[layer]
        if window is not None and not (isinstance(window, int) and 0 < window < 1 << 62):
            raise CacheError(
                f"Layer {layer} has a window of {window!r}. Give a positive integer, or None for full attention."
            )
        for name, part in (("keys", self.keys[layer]), ("values", self.values[layer])):
            where = f"Layer {layer}'s {name}"
            if not isinstance(part, Tensor) or part.is_meta or part.layout != torch.strided:
                raise CacheError(f"{where} are not a dense torch tensor. Convert them to one.")
            if part.ndim != 3 or not part.shape[0] * part.shape[2]:
                raise CacheError(
                    f"{where} have shape {list(part.shape)}. "
                    "Pass one sequence, not a batch, as [kv_heads, tokens, head_dim]."
                )
            if part.dtype not in FORMAT_OF or part.dtype != self.dtype:
                raise CacheError(f"{where} are {part.dtype}. A cache must be wholly in one of {', '.join(FORMATS)}.")
            rows = part.shape[1]
            if rows != self.keys[layer].shape[1] or rows > len(self) or (rows < len(self) and window is None):
                raise CacheError(
                    f"{where} hold {rows} tokens, but {len(self)} token ids were given. Pass exactly the tokens that "
                    "the model has run (`generate` has not run its last one), and `windows` for sliding layers."
                )

    def _check_scales(self) -> None:
        for scales, parts in ((self.key_scales, self.keys), (self.value_scales, self.values)):
            if self.dtype.itemsize != 1 or scales is None or len(scales) != len(parts):
                raise CacheError(
                    "Scales belong to FP8 caches. Give both `key_scales` and `value_scales`, one for each layer."
                )
            for scale, part in zip(scales, parts, strict=True):
                if len(scale) not in (1, len(part)) or not bool((scale.isfinite() & (scale > 0)).all()):
                    raise CacheError("A layer's scale must be positive and finite: one number, or one for each head.")

    def _with(self, keys: list[Tensor], values: list[Tensor]) -> "KVCache":
        other = copy.copy(self)
        other.keys, other.values = keys, values
        return other


def _unbatched(part: Tensor) -> Tensor:
    return part[0] if isinstance(part, Tensor) and part.ndim == 4 and len(part) == 1 else part


def _scale_tensors(scales: Scales | None) -> list[Tensor] | None:
    if scales is None:
        return None
    try:
        return [torch.as_tensor(scale, dtype=torch.float32).detach().cpu().flatten() for scale in scales]
    except (TypeError, ValueError) as error:
        raise CacheError(f"Scales must be a list with numbers for each layer ({error}).") from error


def copy_rows(source: KVCache, target: KVCache) -> None:
    """Copy the rows that both hold."""
    for layer in range(len(source.keys)):
        start, stop = max(source.first(layer), target.first(layer)), min(source.stop, target.stop)
        for ours, theirs in zip(target.rows(layer, start, stop), source.rows(layer, start, stop), strict=True):
            as_integers(ours).copy_(as_integers(theirs))
