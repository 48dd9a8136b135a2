"""The rows that a fit works on. They may wait on disk, so that only one layer is in memory at a time."""

import itertools
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np

from kvdelta.arrays import FP32, Array, DType
from kvdelta.fitting.excerpts import Excerpt
from kvdelta.kernels.reference.rows import clean
from kvdelta.profiles.parts import Rotary

_HELD_OUT_RUN = 64


def held_out_rows(index: Array, count: int) -> Array:
    """Whether each row is kept out of a fit, to check it. Rows go in runs, one in eight, since neighbours are alike."""
    held_out: Array = index // min(max(count // 16, 1), _HELD_OUT_RUN) % 8 == 7
    return held_out


class Spill:
    """Arrays that grow along their first dimension: on disk, or in memory if there is no folder."""

    def __init__(self, folder: Path | None) -> None:
        self._folder = folder
        self._kinds: dict[str, tuple[DType, tuple[int, ...]]] = {}
        self._in_memory: dict[str, list[Array]] = {}

    def append(self, name: str, rows: Array) -> None:
        if self._folder is None:
            self._in_memory.setdefault(name, []).append(rows)
            return
        self._kinds[name] = rows.dtype, rows.shape[1:]
        with (self._folder / name).open("ab") as file:
            file.write(np.ascontiguousarray(rows.view(f"u{rows.itemsize}")).data)

    def read(self, name: str) -> Array:
        if self._folder is None:
            return np.concatenate(self._in_memory[name])
        dtype, shape = self._kinds[name]
        return np.fromfile(self._folder / name, np.uint8).view(dtype).reshape(-1, *shape)


class Sample:
    """The rows of some excerpts, end to end.

    Attributes:
        windows: The slice of rows that each excerpt takes.
        regimes: Each excerpt's RoPE factors.
        held: bool [layers, rows]: false where a layer has no row to fit on.
        typical: A mask of the rows that fits may use. Each of them is either in `training` or in `held_out`.
    """

    def __init__(self, excerpts: Iterable[Excerpt], folder: Path | None = None) -> None:
        self.spill, self.regimes = Spill(folder), list[tuple[float, ...]]()
        tokens, positions, held = [], [], []
        for excerpt in excerpts:
            self.shapes, self.dtype = excerpt.shapes, excerpt.layers[0][0].dtype
            tokens.append(excerpt.tokens)
            positions.append(excerpt.positions)
            held.append(excerpt.held)
            self.regimes.append(excerpt.rope_factors)
            for layer, (keys, values) in enumerate(excerpt.layers):
                self.spill.append(f"keys.{layer}", keys.swapaxes(0, 1))
                self.spill.append(f"values.{layer}", values.swapaxes(0, 1))
            for layer, hidden in enumerate(excerpt.hidden):
                self.spill.append(f"hidden.{layer}", hidden)
        self.tokens, self.positions, self.held = (
            np.concatenate(tokens),
            np.concatenate(positions),
            np.concatenate(held, 1),
        )
        bounds = itertools.accumulate(map(len, tokens), initial=0)
        self.windows = list(itertools.starmap(slice, itertools.pairwise(bounds)))
        self._layers = list(range(len(self.shapes)))  # Each layer's number in the spill.
        self.use(np.ones(len(self.tokens), bool))

    @property
    def training_weights(self) -> Array:
        """A weight for each row: equal for the training rows, zero for the rest, and 1 in all."""
        return self.training.astype(FP32) / int(self.training.sum())

    def keep_layers(self, layers: list[int]) -> None:
        """Keep only these layers, and number them from 0."""
        self._layers, self.held = [self._layers[layer] for layer in layers], self.held[layers]
        self.shapes = tuple(self.shapes[layer] for layer in layers)

    def use(self, rows: Array) -> None:
        """Have the next fits use the rows in this mask, and hold some of them out."""
        held_out = held_out_rows(rows.cumsum(0) - 1, int(rows.sum()))
        self.typical = rows & (self.positions > 0)  # The first token is an outlier in most models.
        self.training, self.held_out = self.typical & ~held_out, self.typical & held_out

    def restrict(self, rows: Array) -> None:
        """Leave the rows outside this mask out of the next fits."""
        self.typical, self.training, self.held_out = (x & rows for x in (self.typical, self.training, self.held_out))

    def elements(self, layer: int) -> tuple[Array, Array]:
        """Return a layer's keys and values, each [heads, rows, head_dim]."""
        keys, values = (self.spill.read(f"{part}.{self._layers[layer]}") for part in ("keys", "values"))
        return keys.swapaxes(0, 1), values.swapaxes(0, 1)

    def excerpts(self, layer: int) -> Iterator[Excerpt]:
        """Yield one layer's rows, in the excerpts in which they came."""
        keys, values = self.elements(layer)
        for at, rope_factors in zip(self.windows, self.regimes, strict=True):
            rows = keys[:, at], values[:, at]
            yield Excerpt(self.tokens[at], self.positions[at], [rows], self.held[layer : layer + 1, at], rope_factors)

    def hidden(self, layer: int) -> Array:
        """Return the hidden states that the model gave this layer."""
        return clean(self.spill.read(f"hidden.{layer}").astype(FP32))

    def rope(self, rotary: Rotary) -> tuple[Array, Array]:
        """Return each row's cos and sin, in its own sequence's RoPE regime."""
        ropes = [
            rotary.scaled(rope_factors).for_coder(self.positions[window], self.dtype)
            for window, rope_factors in zip(self.windows, self.regimes, strict=True)
        ]
        return np.concatenate([cos for cos, _ in ropes]), np.concatenate([sin for _, sin in ropes])
