"""Checking a config.json before transformers reads it, and explaining why transformers refuses a model."""

import contextlib
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from kvdelta.errors import KVDeltaError, ModelError
from kvdelta.format import limits
from kvdelta.io import files

_MAX_BYTES = 1 << 24
# transformers builds a list or a table of each of these sizes, even for a model with no weights.
_LIMITS = (
    (re.compile(r"\w*_layers|n_layer|num_blocks|depth"), limits.MAX_LAYERS),
    (re.compile(r"\w*(_experts|_heads|head_dim|rotary_dim)|n_head"), limits.MAX_CHANNELS),
    (re.compile(r"hidden_size|n_embd|d_model|intermediate_size"), 1 << 20),
    (re.compile(r"vocab_size"), limits.MAX_TOKEN_ID + 1),
)
_POSITIVE = re.compile(
    r"num_hidden_layers|n_layer|num_(attention|key_value)_heads|n_head|head_dim|hidden_size|n_embd|vocab_size"
)


@contextlib.contextmanager
def loading(what: str, name: str, revision: str | None = None) -> Iterator[None]:
    """Check the config of the model `name`, and turn any failure within the block into a `ModelError`."""
    fields: list[tuple[str, Any]] = []
    try:
        if path := _find(name, revision):
            fields = _read_fields(path)
            _check_sizes(path, fields)
        yield
    except KVDeltaError:
        raise
    except Exception as error:  # transformers, the hub client and safetensors share no base class.
        raise ModelError(f"Cannot load {what}: {_explain(error, fields)}") from error


def _find(name: str, revision: str | None) -> Path | None:
    """Return the config's file, which is downloaded if it is on the hub. An adapter's folder has none."""
    from transformers.utils.hub import cached_file

    if files.is_file(name):
        return Path(name)
    found = cached_file(name, "config.json", revision=revision, _raise_exceptions_for_missing_entries=False)
    return Path(found) if found else None


def _read_fields(path: Path) -> list[tuple[str, Any]]:
    if (size := path.stat().st_size) > _MAX_BYTES:
        raise ModelError(f"{path} has {size:,} bytes, which is too many for a config. Give a model's config.json.")
    try:
        config = json.loads(files.read_bytes(path).decode())
    except (ValueError, RecursionError) as error:
        raise ModelError(
            f"{path} is not JSON as transformers reads it: {error}. Mend it, and save it as UTF-8 with no "
            "byte-order mark."
        ) from error
    if not isinstance(config, dict):
        raise ModelError(f"{path} holds a JSON {type(config).__name__}, and not an object. Give a model's config.json.")
    return list(_flattened(config))


def _flattened(config: dict[str, Any], parent: str = "") -> Iterator[tuple[str, Any]]:
    """Yield every field and its value, with dotted names for the fields of nested configs."""
    for name, value in config.items():
        if isinstance(value, dict):
            yield from _flattened(value, f"{parent}{name}.")
        else:
            yield parent + name, value


def _check_sizes(path: Path, fields: list[tuple[str, Any]]) -> None:
    for field, value in fields:
        name = field.rpartition(".")[2]
        if _POSITIVE.fullmatch(name) and not isinstance(value, list | None) and (type(value) is not int or value < 1):
            raise ModelError(f"In {path}, `{field}` is {json.dumps(value):.40}. Give a whole number, of 1 or more.")
        limit = next((most for pattern, most in _LIMITS if pattern.fullmatch(name)), None)
        if limit and isinstance(value, int | float) and value > limit:
            raise ModelError(f"In {path}, `{field}` is {value:,}, beyond kvdelta's limit of {limit:,}. Check the file.")


def _explain(error: Exception, fields: list[tuple[str, Any]]) -> str:
    """Return the cause of an error and its remedy. For a fault in the config, they name its field."""
    from huggingface_hub.errors import StrictDataclassError

    if isinstance(error, StrictDataclassError):  # Its first line names the field, and its second the cause.
        return f"{' '.join(str(error).split()):.600}\nMend its config.json."
    if isinstance(error, KeyError) and (field := next((x for x, value in fields if (value,) == error.args), None)):
        return (
            f"its config's `{field}` is {error}, which transformers does not know.\nMend it, or upgrade transformers."
        )
    cause = str(error).strip().partition("\n")[0]
    return f"{cause}\nGive the hub id or the folder of a causal language model."
