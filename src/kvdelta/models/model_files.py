"""What a model's files on this machine tell without being loaded."""

import json
from pathlib import Path

import safetensors

from kvdelta import extras
from kvdelta.arrays import BF16, FP16, FP32, DType

DTYPES = (BF16, FP16, FP32)


def local_folder(name: str, revision: str | None) -> Path | None:
    """Return the folder of that name, or the hub cache's copy of the model, or None. Nothing is downloaded."""
    with extras.needed("Finding a model's files"):
        from huggingface_hub import try_to_load_from_cache

    try:
        local = Path(name) / "config.json"
        config = local if local.is_file() else try_to_load_from_cache(name, "config.json", revision=revision)
    except (OSError, ValueError):
        return None
    return Path(config).parent if isinstance(config, str | Path) else None


def other_dtypes(folder: Path) -> list[DType]:
    """Return the dtypes in which a load may give other values than a load in the config's own dtype."""
    stored: set[str] = set()
    try:
        config = json.loads((folder / "config.json").read_bytes())
        for path in folder.glob("*.safetensors"):
            with safetensors.safe_open(path, "np") as file:
                stored.update(file.get_slice(name).get_dtype() for name in file.keys())  # noqa: SIM118
    except (OSError, ValueError, safetensors.SafetensorError):
        return []
    own = config.get("dtype") or config.get("torch_dtype")
    return [each for each in DTYPES if each.name != own and (each != FP32 or "F32" in stored)]
