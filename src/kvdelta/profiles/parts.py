"""The pieces of a profile that predictors share, and how they are read from its tensors."""

from dataclasses import dataclass

import torch
from torch import Tensor

from kvdelta.cache import Shape
from kvdelta.format.frame import chunk_bounds
from kvdelta.kernels import tables
from kvdelta.kernels.interface import BLOCK, PANEL, Coder, LayerModel, LayerSlice, Matrix, padded
from kvdelta.profiles.profile import Tensors, malformed


def independent_model(channels: Tensor, rotation: Tensor, tail: int, level_weights: Tensor | None = None) -> LayerModel:
    """Return a layer model in which no block predicts another's values."""
    blocks = len(rotation)
    zeros = torch.zeros(blocks, blocks, dtype=torch.int32, device=channels.device)
    gain = torch.ones_like(channels, dtype=torch.float32)
    return LayerModel(channels, rotation, zeros if level_weights is None else level_weights, zeros[0], gain, None, tail)


def key_value_places(channels: Tensor, shape: Shape) -> tuple[Tensor, Tensor]:
    """Return where each key channel, and each value channel, lies in the coding order `channels`."""
    places = channels.argsort()[-shape.channels :]  # Padding is -1, so it sorts first.
    return places[: shape.key_channels], places[shape.key_channels :]


def derotated(coder: Coder, rows: tuple[Tensor, Tensor], unit: Tensor, rope: tuple[Tensor, Tensor]) -> Tensor:
    """Return keys and values as floats in coding order, with RoPE undone. `coder` is of an `independent_model`."""
    tokens = rows[0].shape[1]
    bounds = chunk_bounds(0, tokens)
    ones, none = torch.ones_like(unit).expand(len(bounds) - 1, -1), unit.new_zeros(0, tokens, dtype=torch.int32)
    layer_slice = LayerSlice(*rows, unit, torch.zeros_like(unit).expand(tokens, -1), ones, *rope, none, bounds)
    return coder.decode(layer_slice, [None] * len(ones))[1].residual


def read_layer_model(tensors: Tensors, shape: Shape, history: int, columns: int, tail: int) -> LayerModel:
    """Read and check how a layer is coded.

    Args:
        history: How many levels it reads from the layer before.
        columns: The number of columns of RoPE's cos and sin.
    """
    rotation = tensors.get("rotation", None, dtype=torch.int32)
    blocks = len(rotation)
    channels = tensors.get("channels", blocks * BLOCK, dtype=torch.int32)
    if sorted(channels[channels != -1].tolist()) != list(range(shape.channels)) or not blocks:
        raise malformed("a layer's channels do not match its shape")
    rope_fits = all(column < 0 or column + BLOCK // 2 <= columns for column in rotation.tolist())
    if not 1 <= tail <= tables.MAX_TAIL or not rope_fits:
        raise malformed("a layer's distribution or rotation is out of range")
    if "level_weights" not in tensors:
        return independent_model(channels, rotation, tail)
    pairs = blocks * (blocks - 1) // 2 * BLOCK
    return LayerModel(
        channels,
        rotation,
        tensors.get("level_weights", blocks, history + blocks, dtype=torch.int32),
        tensors.get("level_bias", blocks, dtype=torch.int32),
        tensors.get("residual_gain", blocks * BLOCK),
        (tensors.get("regression", pairs, BLOCK, dtype=torch.int8), tensors.get("regression_scale", pairs))
        if pairs
        else None,
        tail,
    )


def fitted_layers(tensors: Tensors, count: int) -> list[int]:
    """Return which of a cache's `count` layers a profile models. A fit on caches leaves out those with too few rows."""
    if "layers" not in tensors:
        return list(range(count))
    layers: list[int] = tensors.get("layers", None, dtype=torch.int32).tolist()
    if not layers or layers != sorted(set(layers) & set(range(count))) or "rates" in tensors:
        raise malformed("its list of layers is impossible")
    return layers


def list_layers(layers: list[int], count: int) -> dict[str, Tensor]:
    """Return the tensors from which `fitted_layers` reads this list."""
    return {} if len(layers) == count else {"layers": torch.tensor(layers, dtype=torch.int32)}


def read_matrix(
    floats: Tensors,
    inputs: int,
    outputs: int,
    hadamard: int = 1,
    *,
    weights: Tensors | None = None,
    gated: bool = False,
) -> Matrix:
    """Read a quantised linear map. Its int8 weights and their scales are among `floats`, unless `weights` is given."""
    weights = weights or floats
    rows, width = padded(outputs * (2 if gated else 1), PANEL), padded(inputs)
    return Matrix(
        weights.get("weights", rows, width, dtype=torch.int8),
        weights.get("scale", rows),
        floats.get("bias", rows),
        floats.get("centre", width),
        floats.get("gain", width),
        hadamard,
        outputs,
        gated,
    )


@dataclass(frozen=True)
class Rotary:
    """A model's RoPE frequencies, and how the coder's tables of cos and sin are laid out."""

    frequencies: Tensor  # In radians per token.
    columns: Tensor  # int32: the frequency behind each column of the coder's cos and sin, or -1 for none.

    @classmethod
    def read(cls, tensors: Tensors) -> "Rotary":
        rotary = cls(tensors.get("frequencies", None), tensors.get("columns", None, dtype=torch.int32))
        in_range = (rotary.columns >= -1) & (rotary.columns < len(rotary.frequencies))
        if not in_range.all() or not rotary.frequencies.abs().le(1024).all():
            raise malformed("its RoPE is out of range")
        return rotary

    def tensors(self) -> dict[str, Tensor]:
        return {"rope.frequencies": self.frequencies, "rope.columns": self.columns}

    def scaled(self, rope_factors: tuple[float, ...]) -> "Rotary":
        """Return this RoPE with each frequency multiplied by a regime's factor, or as it is if there are none."""
        if len(rope_factors) != len(self.frequencies):
            return self
        factors = self.frequencies.new_tensor(rope_factors).clamp(2.0**-20, 2.0**20)
        return Rotary(self.frequencies * factors, self.columns)

    def for_coder(self, positions: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        """Return the cos and the sin at these positions, each [tokens, columns]."""
        return tables.cos_sin(positions, torch.nn.functional.pad(self.frequencies, (0, 1))[self.columns], dtype)
