"""The pieces of a profile that predictors share, and how they are read from its tensors."""

from dataclasses import dataclass

import numpy as np

from kvdelta import arrays
from kvdelta.arrays import FP32, Array, DType
from kvdelta.cache import Shape
from kvdelta.format.frame import chunk_bounds
from kvdelta.kernels import tables
from kvdelta.kernels.interface import BLOCK, PANEL, Coder, LayerModel, LayerSlice, Matrix, padded
from kvdelta.profiles.profile import Tensors, malformed


def independent_model(channels: Array, rotation: Array, tail: int, level_weights: Array | None = None) -> LayerModel:
    """Return a layer model in which no block predicts another's values."""
    blocks = len(rotation)
    zeros = arrays.full((blocks, blocks), 0, np.int32, channels.device)
    gain = arrays.full(len(channels), 1.0, FP32, channels.device)
    return LayerModel(channels, rotation, zeros if level_weights is None else level_weights, zeros[0], gain, None, tail)


def key_value_places(channels: Array, shape: Shape) -> tuple[Array, Array]:
    """Return where each key channel, and each value channel, lies in the coding order `channels`."""
    places = channels.argsort()[-shape.channels :]  # Padding is -1, so it sorts first.
    return places[: shape.key_channels], places[shape.key_channels :]


def derotated(coder: Coder, rows: tuple[Array, Array], unit: Array, rope: tuple[Array, Array]) -> Array:
    """Return keys and values as floats in coding order, with RoPE undone. `coder` is of an `independent_model`."""
    tokens = rows[0].shape[1]
    bounds = chunk_bounds(0, tokens)
    ones, none = np.ones((len(bounds) - 1, len(unit)), FP32), np.zeros((0, tokens), np.int32)
    mean = np.broadcast_to(np.zeros_like(unit), (tokens, len(unit)))
    layer_slice = LayerSlice(*rows, unit, mean, ones, *rope, none, bounds)
    return coder.decode(layer_slice, [None] * len(ones))[1].residual


def read_layer_model(tensors: Tensors, shape: Shape, history: int, columns: int, tail: int) -> LayerModel:
    """Read and check how a layer is coded.

    Args:
        history: How many levels it reads from the layer before.
        columns: The number of columns of RoPE's cos and sin.
    """
    rotation = tensors.get("rotation", None, dtype=np.int32)
    blocks = len(rotation)
    channels = tensors.get("channels", blocks * BLOCK, dtype=np.int32)
    if sorted(channel for channel in channels.tolist() if channel != -1) != list(range(shape.channels)) or not blocks:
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
        tensors.get("level_weights", blocks, history + blocks, dtype=np.int32),
        tensors.get("level_bias", blocks, dtype=np.int32),
        tensors.get("residual_gain", blocks * BLOCK),
        (tensors.get("regression", pairs, BLOCK, dtype=np.int8), tensors.get("regression_scale", pairs))
        if pairs
        else None,
        tail,
    )


def fitted_layers(tensors: Tensors, count: int) -> list[int]:
    """Return which of a cache's `count` layers a profile models. A fit on caches leaves out those with too few rows."""
    if "layers" not in tensors:
        return list(range(count))
    layers: list[int] = tensors.get("layers", None, dtype=np.int32).tolist()
    if not layers or layers != sorted(set(layers) & set(range(count))) or "rates" in tensors:
        raise malformed("its list of layers is impossible")
    return layers


def list_layers(layers: list[int], count: int) -> dict[str, Array]:
    """Return the tensors from which `fitted_layers` reads this list."""
    return {} if len(layers) == count else {"layers": np.array(layers, np.int32)}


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
        weights.get("weights", rows, width, dtype=np.int8),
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

    frequencies: Array  # In radians per token.
    columns: Array  # int32: the frequency behind each column of the coder's cos and sin, or -1 for none.

    @classmethod
    def read(cls, tensors: Tensors) -> "Rotary":
        rotary = cls(tensors.get("frequencies", None), tensors.get("columns", None, dtype=np.int32))
        in_range = (rotary.columns >= -1) & (rotary.columns < len(rotary.frequencies))
        if not in_range.all() or not (abs(rotary.frequencies) <= 1024).all():
            raise malformed("its RoPE is out of range")
        return rotary

    def tensors(self) -> dict[str, Array]:
        return {"rope.frequencies": self.frequencies, "rope.columns": self.columns}

    def scaled(self, rope_factors: tuple[float, ...]) -> "Rotary":
        """Return this RoPE with each frequency multiplied by a regime's factor, or as it is if there are none."""
        if len(rope_factors) != len(self.frequencies):
            return self
        factors = arrays.to_device(np.clip(rope_factors, 2.0**-20, 2.0**20).astype(FP32), self.frequencies.device)
        return Rotary(self.frequencies * factors, self.columns)

    def for_coder(self, positions: Array, dtype: DType) -> tuple[Array, Array]:
        """Return the cos and the sin at these positions, each [tokens, columns]."""
        return tables.cos_sin(positions, arrays.padded_with_zeros(self.frequencies, 0, after=1)[self.columns], dtype)
