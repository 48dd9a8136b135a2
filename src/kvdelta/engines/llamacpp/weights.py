"""What a slot's cache depends on in a GGUF: the weights, by which it is keyed, and the sizes of heads and windows."""

import contextlib
import dataclasses
import hashlib
import logging
from dataclasses import dataclass
from pathlib import Path

from kvdelta.errors import KVDeltaError, UsageError
from kvdelta.format import records
from kvdelta.format.digests import file_digest
from kvdelta.io import files
from kvdelta.models import gguf_config

# llama.cpp ignores these architectures' own setting. Llama 4 attends within chunks, which are not sliding windows.
_WINDOWS = {"llama4": None, "smallthinker": 4096}

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Geometry:
    """The sizes of a model's heads and windows. Each is None where the GGUF does not give it."""

    key_dim: int | None = None  # In a latent model, the number of channels with RoPE.
    value_dim: int | None = None
    sliding_key_dim: int | None = None
    sliding_value_dim: int | None = None
    window: int | None = None
    long_rope_after: int | None = None  # LongRoPE has other frequencies in a context that is larger than this.

    def settings(self, context: int) -> tuple[str, ...]:
        """Return what a context of this size adds to the key of its rows."""
        return ("long RoPE",) if self.long_rope_after and context > self.long_rope_after else ()

    @classmethod
    def read(cls, path: Path) -> "Geometry":
        with gguf_config.reading(path) as metadata:
            setting = metadata.largest
            if not setting("attention.head_count"):
                return cls()
            key_dim, value_dim = metadata.head_dims
            long_rope = any(tensor.name == "rope_factors_long.weight" for tensor in metadata.tensors)
            return cls(
                setting("rope.dimension_count") if setting("attention.key_length_mla") else key_dim,
                value_dim,
                setting("attention.key_length_swa") or key_dim,
                setting("attention.value_length_swa") or value_dim,
                _WINDOWS.get(metadata.architecture, setting("attention.sliding_window") or None),
                setting("rope.scaling.original_context_length") if long_rope else None,
            )


@dataclass(frozen=True)
class Weights:
    path: str  # The first shard's.
    digests: tuple[str, ...]  # One for each shard.
    geometry: Geometry

    @classmethod
    def read(cls, shards: list[Path]) -> "Weights":
        """Hash a model's shards. That is slow, so the result is kept until a shard's size, times or inode change."""
        with files.reporting("read", shards[0]):
            stamps = [(s.st_dev, s.st_ino, s.st_size, s.st_mtime_ns, s.st_ctime_ns) for s in map(Path.stat, shards)]
        note = files.cache_folder() / "ggufs" / f"{hashlib.sha256(repr(stamps).encode()).hexdigest()[:32]}.json"
        with contextlib.suppress(OSError, ValueError, KVDeltaError):
            return dataclasses.replace(records.from_json(cls, note.read_bytes()), path=str(shards[0]))
        weights = cls(str(shards[0]), tuple(map(file_digest, shards)), Geometry.read(shards[0]))
        try:
            files.make_folder(note.parent)
            files.write_bytes(note, records.to_json(weights).encode(), overwrite=True)
        except UsageError as error:
            _log.warning("The model will be hashed again at its next start. %s", error)
        return weights


def find_shards(served: files.StrPath, given: files.StrPath | None = None) -> list[Path]:
    """Return the files of the model that a server says it has loaded. `given` is one, if they are elsewhere."""
    served, model = Path(served), Path(given or served)
    if not files.is_file(model):
        raise UsageError(f"The server's model file {model} is not here. Name it with --gguf.")
    shards, count = gguf_config.shards_of(model), len(gguf_config.shards_of(served))
    if len(shards) < count:
        raise UsageError(
            f"The server's model is split into {count} files, and {model} is not named as one of them. "
            f"Give --gguf a copy of {served.name} under that name, with the other shards beside it."
        )
    if missing := next((shard for shard in shards if not shard.is_file()), None):
        raise UsageError(
            f"The shard {missing} is not here, and caches are keyed by all {len(shards)} shards. "
            "Put it there, or give --gguf a shard in a folder that has them all."
        )
    return shards
