"""Copying between vLLM's paged blocks and `KVCache`s."""

import functools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from kvdelta import arrays, kernels
from kvdelta.arrays import Array
from kvdelta.arrays.tensors import as_tensor
from kvdelta.cache import KVCache, State, token_array
from kvdelta.cache.layers import Layer, Rows, rows_of
from kvdelta.engines.vllm.groups import CacheGroup
from kvdelta.engines.vllm.messages import Save, Transfer
from kvdelta.kernels.elements import as_integers
from kvdelta.kernels.interface import Pages
from kvdelta.store.snapshots import Snapshot

_GATHERED_ROWS = 1024  # The most rows of one layer that are gathered on the device at a time.
_UPLOADED_BYTES = 64 << 20  # Rows from the host are placed once this much has been copied to the device.


@dataclass(frozen=True)
class PagedLayer:
    """Views of one layer in vLLM's memory: [blocks, ...] for a state, and [pages, heads, slots, dim] for rows.

    Where a back end keeps rows in tiles, slots and dim are two dimensions each: which tile, and where in it.
    """

    table: int  # The index of its cache group, and so of its block table.
    group: CacheGroup
    parts: Mapping[str, Tensor]
    scales: Mapping[str, Tensor] = field(default_factory=dict)

    @property
    def sample(self) -> Tensor:
        """Any one of the parts, for the dtype, the device and the page size that they share."""
        return next(iter(self.parts.values()))

    @functools.cached_property
    def views(self) -> dict[str, Array]:
        """The parts as arrays that share their memory."""
        return {name: arrays.of(part) for name, part in self.parts.items()}

    @property
    def slots(self) -> int:
        """How many rows a page holds."""
        return _sizes(self.sample)[1]

    def empty(self, count: int) -> dict[str, Array]:
        """Allocate host memory for `count` rows of each part, as [heads, count, dim]."""
        return {name: np.empty((x.shape[1], count, _sizes(x)[2]), x.dtype) for name, x in self.views.items()}

    def nbytes(self, start: int, stop: int) -> int:
        """Return the size of what a model needs to go on at `stop`, if it has the rows before `start`."""
        size = sum(part[0].numel() * part.itemsize for part in self.parts.values())
        return size if self.group.is_state else size // self.slots * (stop - self.group.first(start, stop))


class _Blocks:
    """Finds one transfer's rows in a rank's layers."""

    def __init__(self, layers: Sequence[PagedLayer], transfer: Transfer) -> None:
        self._layers, self._transfer, self._stop = layers, transfer, len(transfer.tokens)
        self._places = functools.lru_cache(16)(self._find_places)

    def _find_places(self, table: int, block: int, slots: int, start: int, stop: int) -> Pages:
        """Return the page and the slot of each position. A back end may split a block into several pages."""
        ids = torch.tensor([self._transfer.blocks[table][at] for at in range(start // block, -(-stop // block))])
        offsets = torch.arange(start % block, start % block + stop - start)
        places = ids[offsets // block] * block + offsets % block
        return Pages(*map(arrays.of, torch.stack([places // slots, places % slots]).to(self._layers[0].sample.device)))

    def _at(self, layer: PagedLayer, start: int, stop: int) -> Pages:
        return self._places(layer.table, layer.group.block, layer.slots, start, stop)

    def _last_block(self, layer: PagedLayer) -> int:
        return self._transfer.blocks[layer.table][(self._stop - 1) // layer.group.block]


class Gathering(_Blocks):
    """Copies a save out of the blocks. It copies to host memory, since vLLM has reserved the device's."""

    def __init__(self, layers: Sequence[PagedLayer], save: Save) -> None:
        super().__init__(layers, save)
        self._save = save

    @property
    def nbytes(self) -> int:
        total = 0
        for layer in self._layers:
            if not layer.group.needs_checkpoints:
                total += layer.nbytes(self._save.start, self._stop)
            elif self._save.checkpoint:
                total += layer.nbytes(0, self._stop)
        return total

    def rows(self) -> KVCache:
        """Copy the rows for the store's chunks, which hold no state and no rows of a sliding layer."""

        def read(layer: PagedLayer) -> Layer:
            if layer.group.is_state:
                return State({name: part[0] for name, part in layer.views.items()}).dropped()
            return self._rows(layer, self._stop if layer.group.window else self._save.start, layer.group.window)

        return self._cache(self._save.start, [read(layer) for layer in self._layers])

    def snapshots(self) -> list[Snapshot]:
        """Copy the checkpoint, if the save asks for one and this rank has a window or a state."""
        if not (self._save.checkpoint and any(layer.group.needs_checkpoints for layer in self._layers)):
            return []

        def first(layer: PagedLayer) -> int:
            return layer.group.first(0, self._stop) if layer.group.window else self._stop

        def read(layer: PagedLayer) -> Layer:
            if layer.group.is_state:
                block = self._last_block(layer)
                return State({name: arrays.of(x[block].to("cpu", copy=True)) for name, x in layer.parts.items()})
            return self._rows(layer, first(layer), layer.group.window or 1)

        cache = self._cache(min(map(first, self._layers)), [read(layer) for layer in self._layers])
        return [Snapshot(cache, token_array(self._save.tokens), self._save.checkpoint)]

    def _rows(self, layer: PagedLayer, start: int, window: int | None) -> Rows:
        count = self._stop - start
        parts = layer.empty(count)
        for first in range(0, count, _GATHERED_ROWS):
            at = self._at(layer, start + first, min(start + first + _GATHERED_ROWS, self._stop))
            for name, part in layer.views.items():
                rows = arrays.to_host(as_integers(part)[at.within(part)])
                as_integers(parts[name])[:, first : first + _GATHERED_ROWS] = rows.reshape(
                    *rows.shape[:2], -1
                ).swapaxes(0, 1)
        return rows_of(parts, {name: arrays.of(scale) for name, scale in layer.scales.items()}, window)

    def _cache(self, start: int, layers: Sequence[Layer]) -> KVCache:
        save = self._save
        origin: dict[str, Any] = {"provenance": save.provenance, "producer": save.producer, "quantised": save.quantised}
        return KVCache.from_layers(save.tokens[start:], layers, start=start, **origin)


class Scattering(_Blocks):
    """Copies the pieces of a load into the blocks."""

    def __init__(self, layers: Sequence[PagedLayer], load: Transfer) -> None:
        super().__init__(layers, load)
        self._attention = [layer for layer in layers if not layer.group.is_state]
        self._recurrent = [layer for layer in layers if layer.group.is_state]
        # For each attention layer, the position up to which its blocks are filled.
        self._filled = [layer.group.first(load.start, self._stop) for layer in self._attention]
        self._lacks_states = bool(self._recurrent)
        for layer in self._attention:
            if self._stop % layer.group.block:  # vLLM leaves loaded blocks unzeroed, and attention may read past a row.
                pages = layer.group.block // layer.slots
                for part in layer.views.values():
                    as_integers(part)[self._last_block(layer) * pages :][:pages] = 0

    @property
    def reached(self) -> int:
        """The position from which a model can go on."""
        reached = min(self._filled, default=self._stop)
        is_partial = reached < self._stop and any(layer.group.needs_checkpoints for layer in self._layers)
        return self._transfer.start if is_partial or self._lacks_states else reached

    def write(self, piece: KVCache) -> bool:
        """Copy a piece into the blocks. Return False, and write nothing, if its layers have other shapes or dtypes."""
        if list(_shapes_of(piece)) != list(self._shapes()):
            return False
        calls, uploaded, device = [], 0, str(self._layers[0].sample.device)
        backend = kernels.select(device=device)
        # The CPU's back ends place rows by indexing, which serves any device, any strides and tiles.
        is_dense = all(x.ndim == 4 and x.stride(3) == 1 for layer in self._attention for x in layer.parts.values())
        backend = backend if backend.device == device and is_dense else kernels.host(backend)
        for index, (layer, rows) in enumerate(zip(self._attention, piece.attention, strict=True)):
            if piece.first(index) <= (start := self._filled[index]) < piece.stop:
                at, held = self._at(layer, start, piece.stop), piece.held(index, start, piece.stop)
                for part, new in zip(layer.views.values(), rows.parts.values(), strict=True):
                    calls.append(functools.partial(backend.place, arrays.to_device(new[:, held], device), part, at))
                self._filled[index] = piece.stop
                uploaded += layer.nbytes(start, piece.stop) if piece.array_device == arrays.CPU else 0
            if uploaded >= _UPLOADED_BYTES:
                backend.run(calls)
                calls, uploaded = [], 0
        backend.run(calls)
        if piece.holds_state and piece.stop == self._stop:
            for layer, state in zip(self._recurrent, piece.states.values(), strict=True):
                for states, new in zip(layer.parts.values(), state.parts.values(), strict=True):
                    states[self._last_block(layer)] = as_tensor(new)
            self._lacks_states = False
        return True

    def _shapes(self) -> Iterator[object]:
        yield from ((x.dtype, *_sizes(x)[::2]) for layer in self._attention for x in layer.views.values())
        yield from ((x.dtype, x.shape[1:]) for layer in self._recurrent for x in layer.views.values())


def _sizes(part: Tensor | Array) -> tuple[int, int, int]:
    """Return a part's numbers of heads, slots and channels, whether or not it is in tiles."""
    middle = part.ndim // 2 + 1
    return part.shape[1], math.prod(part.shape[2:middle]), math.prod(part.shape[middle:])


def _shapes_of(kv: KVCache) -> Iterator[object]:
    yield from ((x.dtype, x.shape[0], x.shape[2]) for layer in kv.attention for x in layer.parts.values())
    yield from ((x.dtype, x.shape) for state in kv.states.values() for x in state.parts.values())
