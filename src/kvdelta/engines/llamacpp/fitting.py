"""Slot files as caches to fit a profile on. A file says neither how many heads it has, nor how its keys are ordered."""

from pathlib import Path

import torch

from kvdelta.cache import KVCache, Shape
from kvdelta.engines.llamacpp import convert, slots
from kvdelta.errors import CacheError, ModelError, UsageError
from kvdelta.io.mapped import Maps
from kvdelta.models.configs import ModelConfig
from kvdelta.profiles.calibration.excerpts import Excerpt
from kvdelta.profiles.calibration.rope_finder import RopeFinder
from kvdelta.profiles.calibration.sample import Sample

_PROBED_TOKENS, _PROBED_LAYERS = 1024, 4


def is_slot_file(path: Path) -> bool:
    return Maps().read(path)[: len(slots.MAGIC)] == slots.MAGIC


def read_cache(path: Path, config: ModelConfig, interleaved: bool, count: int | None = None) -> KVCache:
    try:
        slot = slots.parse(Maps().read(path))
        if not slot.in_order or any(slot.closing):
            raise slots.Unmodelled("it has a sliding window, other state or a shifted context")
    except slots.Unmodelled as cause:
        raise CacheError(f"Cannot fit on {path}, since {cause}. Leave it out.") from cause
    if not config.head_dims:
        raise UsageError(f"{path} does not say how many heads it has. Name the model's GGUF or config with --config.")
    (key_dim, value_dim), flat = config.head_dims, slot.flat_shapes()
    shapes = tuple(Shape(each.key_dim // key_dim, key_dim, each.value_dim // value_dim, value_dim) for each in flat)
    if not slot.fits(shapes):
        raise ModelError(
            f"The rows of {path} are not whole heads of {key_dim} and {value_dim} channels, as the config has them. "
            "Name the GGUF that wrote it."
        )
    return convert.to_cache(slot, shapes, interleaved, count=count)


def is_interleaved(path: Path, config: ModelConfig) -> bool:
    """Whether RoPE turns neighbouring channels throughout a key, as it does where llama.cpp has reordered them."""
    kv = read_cache(path, config, False, _PROBED_TOKENS)
    layers = [rows.pair for rows in kv.attention[:_PROBED_LAYERS]]
    held = torch.ones(len(layers), len(kv), dtype=torch.bool)
    sample, finder = (
        Sample([Excerpt(kv.tokens, torch.arange(len(kv)), layers, held)]),
        RopeFinder(config.frequency_sets),
    )
    pairings = [pairing for layer in range(len(layers)) if (pairing := finder.pairing(sample, layer))]
    neighbours = torch.arange(0, kv.shapes[0].key_dim, 2)
    return 2 * sum(torch.equal(pairing.first, neighbours) for pairing in pairings) > len(pairings)
