"""The rows that a fit works on. Those that exceed a budget of memory wait on disk, and are read a layer at a time."""

import itertools
import math
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np
import psutil

from kvdelta.arrays import FP32, Array
from kvdelta.fitting.excerpts import Excerpt
from kvdelta.kernels.reference.rows import clean
from kvdelta.profiles.parts import Rotary

_HELD_OUT_RUN = 64
_MOST_IN_MEMORY, _SHARE_OF_FREE_MEMORY = 2 << 30, 1 / 8


def held_out_rows(index: Array, count: int) -> Array:
    """Whether each row is kept out of a fit, to check it. Rows go in runs, one in eight, since neighbours are alike."""
    held_out: Array = index // min(max(count // 16, 1), _HELD_OUT_RUN) % 8 == 7
    return held_out


class Spill:
    """Arrays that grow along their first dimension. Once memory's budget is spent, further rows go to `folder`.

    A store fits again as it grows, and writing each sample to disk would wear that more than the caches themselves do.
    """

    def __init__(self, folder: Path | None) -> None:
        self._folder = folder
        self._room = (
            min(_MOST_IN_MEMORY, psutil.virtual_memory().available * _SHARE_OF_FREE_MEMORY) if folder else math.inf
        )
        self._in_memory: dict[str, list[Array]] = {}
        self._on_disk: dict[str, Path] = {}

    def append(self, name: str, rows: Array) -> None:
        self._room -= rows.nbytes
        first_rows = self._in_memory.setdefault(name, [rows[:0].copy()])
        if self._folder is None:
            first_rows.append(rows)
        elif self._room >= 0:
            first_rows.append(rows.copy())  # A view would keep all of the cache that it is of.
        elif rows.size:
            with self._on_disk.setdefault(name, self._folder / name).open("ab") as file:
                file.write(np.ascontiguousarray(rows.view(f"u{rows.itemsize}")).data)

    def read(self, name: str) -> Array:
        parts = self._in_memory[name]
        if path := self._on_disk.get(name):
            parts = [*parts, np.memmap(path, np.uint8, "r").view(parts[0].dtype).reshape(-1, *parts[0].shape[1:])]
        return np.concatenate(parts)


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
