"""A `ModelConfig` from a GGUF's metadata."""

import math
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from kvdelta.errors import ModelError
from kvdelta.format import limits
from kvdelta.io import files
from kvdelta.models.configs import ModelConfig, default_frequencies

_MAGIC = b"GGUF"
# GGUF has no key for Llama 3's scaling or for LongRoPE. It lists what each frequency is divided by, as a tensor.
_DIVISORS = ("rope_freqs.weight", "rope_factors_short.weight", "rope_factors_long.weight")


def is_gguf(source: Any) -> bool:
    if not isinstance(source, str | os.PathLike):
        return False
    if not files.is_file(path := Path(source)):
        return path.suffix == ".gguf"
    with files.reporting("read", path), path.open("rb") as file:
        return file.read(len(_MAGIC)) == _MAGIC


def from_gguf(path: files.StrPath) -> ModelConfig:
    import gguf

    try:
        with files.reporting("read", path):
            reader = gguf.GGUFReader(path)
        architecture = reader.fields["general.architecture"].contents()

        def setting(key: str) -> Any:
            """A list has one for each layer, with zeros for those that have no attention."""
            field = reader.fields.get(f"{architecture}.{key}")
            value = field.contents() if field else None
            return max(value) if isinstance(value, list) else value

        hidden = setting("embedding_length")
        usual = hidden // setting("attention.head_count")
        dims = setting("attention.key_length") or usual, setting("attention.value_length") or usual
        divisors = [torch.tensor(tensor.data) for tensor in reader.tensors if tensor.name in _DIVISORS]
        sets = _frequency_sets(setting, dims[0], divisors)
    except (ValueError, LookupError, TypeError, ArithmeticError, RuntimeError) as error:
        raise ModelError(
            f"Cannot read the metadata of {path}: {error!r}. Give a whole GGUF of a language model, or its first shard."
        ) from error
    return ModelConfig(Path(path).name, architecture, hidden, dims, tuple(sets))


def _frequency_sets(setting: Callable[[str], Any], key_dim: int, divisors: list[Tensor]) -> list[Tensor]:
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


def _yarn(pairs: int, base: float, factor: float, context: int) -> Tensor:
    """Pairs that turn 32 times within the original context keep their speed. Those that turn once are slowed fully."""
    fast, slow = (pairs * math.log(context / (turns * math.tau)) / math.log(base) for turns in (32, 1))
    first, last = max(math.floor(fast), 0), min(math.ceil(slow), 2 * pairs - 1)
    slowed = ((torch.arange(pairs) - first) / max(last - first, 1e-3)).clamp(0, 1)
    return 1 - slowed + slowed / factor
