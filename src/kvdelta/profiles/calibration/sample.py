"""A model's caches for the calibration text. They wait on disk, so that only one layer is in memory at a time."""

import itertools
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from kvdelta.cache import KVCache
from kvdelta.errors import ModelError
from kvdelta.io.progress import Progress
from kvdelta.kernels.reference.rows import clean
from kvdelta.models import prefill

_HELD_OUT_RUN = 64  # Every eighth run of this many tokens is kept out of the fits, to check them.


class Spill:
    """Tensors on disk, which grow along their first dimension."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._kinds: dict[str, tuple[torch.dtype, torch.Size]] = {}

    def append(self, name: str, rows: Tensor) -> None:
        self._kinds[name] = rows.dtype, rows.shape[1:]
        with (self._folder / name).open("ab") as file:
            file.write(rows.cpu().contiguous().view(torch.uint8).numpy().data)

    def read(self, name: str) -> Tensor:
        dtype, shape = self._kinds[name]
        return torch.from_numpy(np.fromfile(self._folder / name, np.uint8)).view(dtype).view(-1, *shape)


class Sample:
    """Rows are the tokens of all windows, end to end."""

    def __init__(self, model: Any, windows: list[Tensor], folder: Path, track: Progress, *, with_hidden: bool) -> None:
        self.tokens = torch.cat(windows)
        self.positions = torch.cat([torch.arange(len(window)) for window in windows])
        self.windows = list(
            itertools.starmap(slice, itertools.pairwise(itertools.accumulate(map(len, windows), initial=0)))
        )
        held_out = torch.arange(len(self.tokens)) // _HELD_OUT_RUN % 8 == 7
        self.typical = self.positions > 0  # The first token is an outlier in most models.
        self.training, self.held_out = self.typical & ~held_out, self.typical & held_out
        self.spill = Spill(folder)
        for ids in track(windows, "Calibrating: running the model"):
            cache = prefill.new_cache(model, whole=True)
            with prefill.quick_products(model):
                output = prefill.run(model, ids, cache, output_hidden_states=with_hidden)
            kv = KVCache.from_transformers(cache, ids)
            self.shapes, self.dtype = kv.shapes, kv.dtype
            for layer, (keys, values) in enumerate(rows.pair for rows in kv.attention):
                if not (keys.isfinite().all() and values.isfinite().all()):
                    raise ModelError(
                        f"The model's cache overflows in layer {layer}. Load it in bf16 or fp32 to calibrate."
                    )
                self.spill.append(f"keys.{layer}", keys.transpose(0, 1))
                self.spill.append(f"values.{layer}", values.transpose(0, 1))
                if with_hidden:
                    self.spill.append(f"hidden.{layer}", output.hidden_states[layer][0])

    def words(self, layer: int) -> tuple[Tensor, Tensor]:
        """Keys and values, [heads, rows, head_dim]."""
        return self.spill.read(f"keys.{layer}").transpose(0, 1), self.spill.read(f"values.{layer}").transpose(0, 1)

    def hidden(self, layer: int) -> Tensor:
        """What the layer was given."""
        return clean(self.spill.read(f"hidden.{layer}").float())

    def restrict(self, rows: Tensor) -> None:
        """Leave the other rows out of every fit."""
        self.typical, self.training, self.held_out = (x & rows for x in (self.typical, self.training, self.held_out))
