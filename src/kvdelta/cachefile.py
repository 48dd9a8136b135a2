"""Raw caches as safetensors: `tokens`, then `keys.N` and `values.N` for each layer."""

from pathlib import Path

from kvdelta import files, records, tensorfile
from kvdelta.cache import KVCache
from kvdelta.contents import Contents
from kvdelta.errors import CacheError

KEY = "kvdelta.cache"
_REMEDY = (
    "A raw cache is a safetensors file with `tokens`, `keys.0`, `values.0` and so on; `kvdelta prefill` writes one."
)


def names(layers: int) -> list[str]:
    return [f"{part}.{layer}" for layer in range(layers) for part in ("keys", "values")]


def save(kv: KVCache, path: files.StrPath, overwrite: bool) -> None:
    kv.check()
    parts = [part for layer in zip(kv.keys, kv.values, strict=True) for part in layer]
    tensors = {"tokens": kv.tokens, **dict(zip(names(len(kv.keys)), parts, strict=True))}
    with files.atomic_path(Path(path), overwrite) as temporary:
        tensorfile.write(temporary, tensors, {KEY: records.to_json(Contents.of(kv))})


def load(path: files.StrPath) -> KVCache:
    """The metadata is optional, so that other programs can write these files."""
    with tensorfile.opened(Path(path), CacheError, _REMEDY) as file:
        tensors = tensorfile.read_all(file)
        wanted = names(len(tensors) // 2)
        if strangers := sorted(set(tensors) ^ {"tokens", *wanted}):
            raise ValueError(f"tensor {strangers[0]!r} is {'unexpected' if strangers[0] in tensors else 'missing'}")
        parts = [tensors[name] for name in wanted]
        described = (file.metadata() or {}).get(KEY)
        if described is None:
            return KVCache(tensors["tokens"], parts[0::2], parts[1::2])
        return records.from_json(Contents, described).assemble(tensors["tokens"], parts)
