"""The rows that a fit works on. They may wait on disk, so that only one layer is in memory at a time."""

import itertools
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from kvdelta.cache import KVCache
from kvdelta.errors import ModelError
from kvdelta.fitting.excerpts import Excerpt
from kvdelta.kernels.reference.rows import clean
from kvdelta.models import prefill
from kvdelta.profiles.choosing import NoRows
from kvdelta.profiles.parts import Rotary

_HELD_OUT_RUN = 64


def held_out_rows(index: Tensor, count: int) -> Tensor:
    """Whether each row is kept out of a fit, to check it. Rows go in runs, one in eight, since neighbours are alike."""
    return index // min(max(count // 16, 1), _HELD_OUT_RUN) % 8 == 7


class Spill:
    """Tensors that grow along their first dimension: on disk, or in memory if there is no folder."""

    def __init__(self, folder: Path | None) -> None:
        self._folder = folder
        self._kinds: dict[str, tuple[torch.dtype, torch.Size]] = {}
        self._in_memory: dict[str, list[Tensor]] = {}

    def append(self, name: str, rows: Tensor) -> None:
        if self._folder is None:
            self._in_memory.setdefault(name, []).append(rows)
            return
        self._kinds[name] = rows.dtype, rows.shape[1:]
        with (self._folder / name).open("ab") as file:
            file.write(rows.cpu().contiguous().flatten().view(torch.uint8).numpy().data)

    def read(self, name: str) -> Tensor:
        if self._folder is None:
            return torch.cat(self._in_memory[name])
        dtype, shape = self._kinds[name]
        return torch.from_numpy(np.fromfile(self._folder / name, np.uint8)).view(dtype).view(-1, *shape)


def run_model(model: Any, windows: Iterable[Tensor], with_hidden: bool) -> Iterator[Excerpt]:
    """Prefill each window of tokens, and yield its rows."""
    for ids in windows:
        cache = prefill.new_cache(model, whole=True)
        with prefill.quick_products(model):
            output = prefill.run(model, ids, cache, output_hidden_states=with_hidden)
        layers = [rows.pair for rows in KVCache.from_transformers(cache, ids).attention]
        if not layers:
            raise NoRows("This model has only recurrent state, which no predictor models. It needs no profile.")
        for layer, (keys, values) in enumerate(layers):
            if not (keys.isfinite().all() and values.isfinite().all()):
                raise ModelError(f"The model's cache overflows in layer {layer}. Load it in bf16 or fp32 to calibrate.")
        hidden = [states[0] for states in output.hidden_states[: len(layers)]] if with_hidden else []
        held = torch.ones(len(layers), len(ids), dtype=torch.bool)
        yield Excerpt(ids, torch.arange(len(ids)), layers, held, hidden=hidden)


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
                self.spill.append(f"keys.{layer}", keys.transpose(0, 1))
                self.spill.append(f"values.{layer}", values.transpose(0, 1))
            for layer, hidden in enumerate(excerpt.hidden):
                self.spill.append(f"hidden.{layer}", hidden)
        self.tokens, self.positions, self.held = torch.cat(tokens), torch.cat(positions), torch.cat(held, 1)
        bounds = itertools.accumulate(map(len, tokens), initial=0)
        self.windows = list(itertools.starmap(slice, itertools.pairwise(bounds)))
        self._layers = list(range(len(self.shapes)))  # Each layer's number in the spill.
        self.use(torch.ones(len(self.tokens), dtype=torch.bool))

    @property
    def training_weights(self) -> Tensor:
        """A weight for each row: equal for the training rows, zero for the rest, and 1 in all."""
        return self.training / self.training.sum()

    def keep_layers(self, layers: list[int]) -> None:
        """Keep only these layers, and number them from 0."""
        self._layers, self.held = [self._layers[layer] for layer in layers], self.held[layers]
        self.shapes = tuple(self.shapes[layer] for layer in layers)

    def use(self, rows: Tensor) -> None:
        """Have the next fits use the rows in this mask, and hold some of them out."""
        held_out = held_out_rows(rows.cumsum(0) - 1, int(rows.sum()))
        self.typical = rows & (self.positions > 0)  # The first token is an outlier in most models.
        self.training, self.held_out = self.typical & ~held_out, self.typical & held_out

    def restrict(self, rows: Tensor) -> None:
        """Leave the rows outside this mask out of the next fits."""
        self.typical, self.training, self.held_out = (x & rows for x in (self.typical, self.training, self.held_out))

    def elements(self, layer: int) -> tuple[Tensor, Tensor]:
        """Return a layer's keys and values, each [heads, rows, head_dim]."""
        keys, values = (self.spill.read(f"{part}.{self._layers[layer]}") for part in ("keys", "values"))
        return keys.transpose(0, 1), values.transpose(0, 1)

    def excerpts(self, layer: int) -> Iterator[Excerpt]:
        """Yield one layer's rows, in the excerpts in which they came."""
        keys, values = self.elements(layer)
        for at, rope_factors in zip(self.windows, self.regimes, strict=True):
            rows = keys[:, at], values[:, at]
            yield Excerpt(self.tokens[at], self.positions[at], [rows], self.held[layer : layer + 1, at], rope_factors)

    def hidden(self, layer: int) -> Tensor:
        """Return the hidden states that the model gave this layer."""
        return clean(self.spill.read(f"hidden.{layer}").float())

    def rope(self, rotary: Rotary) -> tuple[Tensor, Tensor]:
        """Return each row's cos and sin, in its own sequence's RoPE regime."""
        ropes = [
            rotary.scaled(rope_factors).for_coder(self.positions[window], self.dtype)
            for window, rope_factors in zip(self.windows, self.regimes, strict=True)
        ]
        return torch.cat([cos for cos, _ in ropes]), torch.cat([sin for _, sin in ropes])
