"""A GGUF's metadata, and the `ModelConfig` in it."""

import contextlib
import math
import os
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from kvdelta.arrays import FP32, Array, ignoring_float_errors
from kvdelta.errors import ModelError
from kvdelta.format import limits
from kvdelta.io import files
from kvdelta.models.configs import ModelConfig, default_frequencies

_MAGIC = b"GGUF"
_SHARD = re.compile(r"(.*)-\d{5}-of-(\d{5})\.gguf")  # llama.cpp finds the files of a split GGUF by this name.
# GGUF has no key for Llama 3's scaling or for LongRoPE. It lists what each frequency is divided by, as a tensor.
_DIVISORS = ("rope_freqs.weight", "rope_factors_short.weight", "rope_factors_long.weight")


def is_gguf(source: Any) -> bool:
    if not isinstance(source, str | os.PathLike):
        return False
    if not files.is_file(path := Path(source)):
        return path.suffix == ".gguf"
    with files.reporting("read", path), path.open("rb") as file:
        return file.read(len(_MAGIC)) == _MAGIC


def shards_of(model: Path) -> list[Path]:
    """Return all the files of the GGUF that this file is, or is a part of."""
    if not (split := _SHARD.fullmatch(model.name)) or (count := int(split[2])) < 2:
        return [model]
    return [model.with_name(f"{split[1]}-{number:05}-of-{count:05}.gguf") for number in range(1, count + 1)]


class Metadata:
    def __init__(self, path: files.StrPath) -> None:
        import gguf

        with files.reporting("read", path):
            reader = gguf.GGUFReader(path)
        self._fields, self.tensors = reader.fields, reader.tensors

    @property
    def architecture(self) -> str:
        return str(self._fields["general.architecture"].contents())

    def get(self, key: str) -> Any:
        """Return one of the architecture's settings, or None. A list holds a value for each layer."""
        field = self._fields.get(f"{self.architecture}.{key}")
        return field.contents() if field else None

    def largest(self, key: str) -> Any:
        """Return a setting, or its largest value if it is by layer, since layers without attention have zeros."""
        return max(value) if isinstance(value := self.get(key), list) else value

    @property
    def head_dims(self) -> tuple[int, int]:
        """The width of a head's keys, and of its values."""
        usual = self.largest("embedding_length") // self.largest("attention.head_count")
        return self.largest("attention.key_length") or usual, self.largest("attention.value_length") or usual


@contextlib.contextmanager
def reading(path: files.StrPath) -> Iterator[Metadata]:
    """Yield a GGUF's metadata. A missing or impossible setting, met within the block, becomes a `ModelError`."""
    try:
        yield Metadata(path)
    except (ValueError, LookupError, TypeError, ArithmeticError, RuntimeError) as error:
        raise ModelError(
            f"Cannot read the metadata of {path}: {error!r}. Give a whole GGUF of a language model, or its first shard."
        ) from error


def from_gguf(path: files.StrPath) -> ModelConfig:
    with reading(path) as metadata, ignoring_float_errors():
        hidden, dims = metadata.largest("embedding_length"), metadata.head_dims
        divisors = [np.array(tensor.data, FP32) for tensor in metadata.tensors if tensor.name in _DIVISORS]
        sets = _frequency_sets(metadata.largest, dims[0], divisors)
        return ModelConfig(Path(path).name, metadata.architecture, hidden, dims, tuple(sets))


def _frequency_sets(setting: Callable[[str], Any], key_dim: int, divisors: list[Array]) -> list[Array]:
    dim, base = setting("rope.dimension_count") or key_dim, setting("rope.freq_base") or 10000.0
    sliding_dim = setting("rope.dimension_count_swa") or dim
    limits.check_limit("channels in a head", max(dim, sliding_dim), limits.MAX_CHANNELS)
    plain, factor = default_frequencies(base, dim), setting("rope.scaling.factor") or 1.0
    if (kind := setting("rope.scaling.type")) == "yarn":
        context = setting("rope.scaling.original_context_length") or setting("context_length")
        scaled = plain * _yarn(len(plain), base, factor, context)
    else:
        scaled = plain if kind == "none" else plain / factor
    sets = [scaled / each for each in divisors if each.shape == scaled.shape] or [scaled]
    if sliding_base := setting("rope.freq_base_swa"):
        sets.append(default_frequencies(sliding_base, sliding_dim))
    return sets


def _yarn(pairs: int, base: float, factor: float, context: int) -> Array:
    """Return YaRN's factor for each RoPE frequency.

    Pairs that make 32 cycles within the original context keep their speed. Pairs that make one are slowed fully.
    """
    fast, slow = (pairs * math.log(context / (cycles * math.tau)) / math.log(base) for cycles in (32, 1))
    first, last = max(math.floor(fast), 0), min(math.ceil(slow), 2 * pairs - 1)
    slowed = ((np.arange(pairs, dtype=FP32) - first) / max(last - first, 1e-3)).clip(0, 1)
    factors: Array = 1 - slowed + slowed / factor
    return factors
