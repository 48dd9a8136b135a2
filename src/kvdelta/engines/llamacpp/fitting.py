"""HeadLayout llama.cpp slot files as calibration data for a profile.

A slot file records neither its number of heads nor its keys' channel order. The first comes from the model's config,
and the second is inferred from the keys.
"""

import dataclasses
from pathlib import Path

import numpy as np

from kvdelta.cache import KVCache
from kvdelta.engines.llamacpp import convert, forms, slots
from kvdelta.errors import CacheError, ModelError, UsageError
from kvdelta.fitting.excerpts import Excerpt
from kvdelta.fitting.rope_finder import RopeFinder
from kvdelta.fitting.sample import Sample
from kvdelta.io.mapped import Maps
from kvdelta.models.configs import ModelConfig

_PROBED_TOKENS, _PROBED_LAYERS = 1024, 4


def is_slot_file(path: Path) -> bool:
    return Maps().read(path)[: len(forms.MAGIC)] == forms.MAGIC


def read_cache(path: Path, config: ModelConfig, interleaved: bool, count: int | None = None) -> KVCache:
    try:
        slot = slots.parse(Maps().read(path))
        if (
            len(slot.attention) != 1
            or not slot.attention[0].values
            or not convert.is_predictable(slot.form.attention[0])
        ):
            raise slots.UnknownLayout("it has a sliding window, a latent cache or a type that is not predicted")
    except slots.UnknownLayout as cause:
        raise CacheError(f"Cannot fit on {path}, since {cause}. Leave it out.") from cause
    if not config.head_dims:
        raise UsageError(f"{path} does not say how many heads it has. Name the model's GGUF or config with --config.")
    (key_dim, value_dim), (section,) = config.head_dims, slot.attention
    shapes = convert.shapes_of(section.form, key_dim, value_dim)
    if {(shape.key_dim, shape.value_dim) for shape in shapes} != {config.head_dims}:
        raise ModelError(
            f"The rows of {path} are not whole heads of {key_dim} and {value_dim} channels, as the config has them. "
            "Name the GGUF that wrote it."
        )
    reading = dataclasses.replace(convert.HeadLayout.of(section.form, shapes), interleaved=interleaved)
    return convert.first_cells(section, slot.tokens, reading, count)


def is_interleaved(path: Path, config: ModelConfig) -> bool:
    """Whether RoPE rotates neighbouring channels in this file's keys, as it does if llama.cpp reordered them."""
    kv = read_cache(path, config, False, _PROBED_TOKENS)
    layers = [rows.readable(*rows.pair) for rows in kv.attention[:_PROBED_LAYERS]]
    held = np.ones((len(layers), len(kv)), bool)
    sample, finder = (
        Sample([Excerpt(kv.ids, np.arange(len(kv)), layers, held)]),
        RopeFinder(config.frequency_sets),
    )
    pairings = [pairing for layer in range(len(layers)) if (pairing := finder.pairing(sample, layer))]
    neighbours = np.arange(0, kv.shapes[0].key_dim, 2)
    return 2 * sum(np.array_equal(pairing.first, neighbours) for pairing in pairings) > len(pairings)
