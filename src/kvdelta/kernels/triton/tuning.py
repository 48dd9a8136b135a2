"""The tile sizes of the kernels, and the file in which `kvdelta bench gpu` keeps the best for a device.

A tile changes only a kernel's speed. The file can only choose among the tiles listed here, so no file can make a
kernel launch with sizes that it was not written for.
"""

import functools
import json
import warnings
from collections.abc import Mapping
from pathlib import Path

import torch
import triton
import xxhash

from kvdelta.errors import UsageError
from kvdelta.io import files
from kvdelta.kernels.triton.launch import INTERPRETED

Tile = dict[str, int]  # A launch's options.

# The first of each is the default.
CHOICES: dict[str, tuple[Tile, ...]] = {
    "fast": tuple({"num_warps": warps} for warps in (4, 8, 16)),
    "parts": tuple({"ROWS": rows, "COLUMNS": 128, "num_warps": warps} for rows, warps in ((16, 4), (4, 4), (16, 8))),
    "scan": tuple({"COLUMNS": 32 * warps, "num_warps": warps} for warps in (2, 1, 4)),
    "activations": tuple({"ROWS": rows, "num_warps": warps} for rows, warps in ((4, 4), (1, 1), (2, 4))),
    "product": tuple(
        {"ROWS": rows, "OUTPUTS": outputs, "DEPTH": depth, "num_warps": warps}
        for rows, outputs, depth, warps in ((128, 64, 64, 8), (64, 64, 64, 4), (128, 128, 64, 8), (64, 64, 128, 4))
    ),
    "rotation": tuple({"TILE": tokens, "num_warps": warps} for tokens, warps in ((32, 4), (16, 2), (64, 8))),
}
_MOST_BYTES = 1 << 16


def device_name(device: torch.device) -> str:
    """Return what a device's tiles are good for: its model, and the compiler."""
    model = "the interpreter" if INTERPRETED or device.type != "cuda" else torch.cuda.get_device_name(device)
    return f"{model} with triton {triton.__version__}"


def path_for(device: torch.device) -> Path:
    return files.cache_folder() / "tiles" / f"{xxhash.xxh3_64_hexdigest(device_name(device).encode())}.json"


def tile(device: torch.device, kernel: str) -> Tile:
    return in_use(device).get(kernel, CHOICES[kernel][0])


@functools.cache
def in_use(device: torch.device) -> dict[str, Tile]:
    """Return the tiles that this process launches with in place of the defaults. The result may be changed."""
    try:
        return _read(path, device_name(device)) if files.is_file(path := path_for(device)) else {}
    except (UsageError, ValueError, RecursionError) as error:
        cause = str(error).partition(". ")[0]
        warnings.warn(f"The saved tile sizes are ignored: {cause}. Run `kvdelta bench gpu` again.", stacklevel=1)
        return {}


def _read(path: Path, name: str) -> dict[str, Tile]:
    text = files.read_text(path, first_bytes=_MOST_BYTES)
    try:
        saved = json.loads(text)
    except ValueError as error:
        raise ValueError(f"{path} is not JSON ({error})") from error
    if not isinstance(saved, dict) or saved.get("device") != name or not isinstance(tiles := saved.get("tiles"), dict):
        raise ValueError(f"{path} does not hold tiles for {name}")
    if unknown := [kernel for kernel, its in tiles.items() if its not in CHOICES.get(kernel, ())]:
        raise ValueError(f"{path} has a tile for {unknown[0][:40]!r} that this release does not have")
    return {kernel: CHOICES[kernel][CHOICES[kernel].index(its)] for kernel, its in tiles.items()}  # 4.0 equals 4.


def save(device: torch.device, tiles: Mapping[str, Tile]) -> Path:
    """Keep these tiles for later processes on devices like this one, and return the file."""
    files.make_folder((path := path_for(device)).parent)
    files.write_bytes(path, json.dumps({"device": device_name(device), "tiles": tiles}, indent=2).encode(), True)
    return path
