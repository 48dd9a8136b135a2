"""Attention that reads the `fixed` quantiser's codes in place, together with a few plain rows beside them.

Each source of rows gives a partial softmax, and the parts are merged as in flash attention. Scores are in base 2.
"""

import functools
import itertools
from collections.abc import Sequence
from typing import NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from kvdelta import arrays
from kvdelta.arrays import Array
from kvdelta.arrays.tensors import as_tensor
from kvdelta.cache import Shape
from kvdelta.format.frame import Chunk
from kvdelta.kernels.codes import CodedRows, CodeModel, CodeReader, Layout
from kvdelta.kernels.interface import BLOCK, PANEL, Kernels, padded
from kvdelta.predictors.lossy.fixed import Fixed
from kvdelta.predictors.span import join_pieces, split_pieces
from kvdelta.profiles.groups import groups_of
from kvdelta.profiles.parts import Rotary

_LOG2_E = 1.4426950408889634


class _Group(NamedTuple):
    heads: slice
    order: Tensor  # Which of a head's channels goes in each of the kernel's columns.
    reader: CodeReader
    to_values: Tensor  # [heads, sums, value_dim]: the map from the kernel's weighted sums to values.
    centre: Tensor  # [heads, 1, value_dim]: the values' mean.


def _rope_pairs(channels: Array, rotation: Array, rotary: Rotary, shape: Shape) -> tuple[Tensor, Tensor] | None:
    """Return a head's channels as the kernel pairs them, with -1 for padding, and each pair's RoPE frequency.

    Channels without RoPE are paired at frequency 0. The result is None if RoPE rotates the values and not the keys.
    """
    frequencies = torch.nn.functional.pad(as_tensor(rotary.frequencies), (0, 1))[as_tensor(rotary.columns)].tolist()
    pairs: list[tuple[int, int, float]] = []
    for block, column in zip(channels.reshape(-1, 2, BLOCK // 2).tolist(), rotation.tolist(), strict=True):
        if column >= 0:
            pairs += zip(*block, frequencies[column : column + BLOCK // 2], strict=True)
    if any(first >= shape.key_channels for first, _, _ in pairs):
        return None
    pairs = [pair for pair in pairs if 0 <= pair[0] < shape.key_dim]
    rest = sorted(set(range(shape.key_dim)) - {channel for pair in pairs for channel in pair[:2]})
    pairs += [(*pair, 0.0) for pair in itertools.zip_longest(rest[0::2], rest[1::2], fillvalue=-1)]
    pairs += [(-1, -1, 0.0)] * (padded(len(pairs), PANEL) - len(pairs))
    firsts, seconds, speeds = zip(*pairs, strict=True)
    return torch.tensor(firsts + seconds), torch.tensor(speeds)


class Older(Protocol):
    """Rows that come before all the queries, so that no mask applies to them."""

    def attend(self, queries: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return each query's top score, its sum of `2 ** (score - top)`, and the values weighted by those terms."""


class CodedLayer:
    """One layer of some consecutive chunks, as codes. It is one kind of `Older` rows."""

    def __init__(self, groups: Sequence[tuple[_Group, CodedRows]]) -> None:
        self._groups = groups

    def attend(self, queries: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        results = []
        for group, rows in self._groups:
            ordered = queries[group.heads].index_select(2, group.order)
            tops, totals, sums = map(as_tensor, rows.attend(arrays.of(ordered)))
            weights = (tops - (top := tops.amax(0))).exp2_()
            total = (weights * totals).sum(0)[..., None]
            values = torch.baddbmm(total * group.centre, (weights[..., None] * sums).sum(0), group.to_values)
            results.append((top[..., None], total, values))
        top, total, values = results[0] if len(results) == 1 else map(torch.cat, zip(*results, strict=True))
        return top, total, values


def attend(
    queries: Tensor,
    scale: float,
    older: Sequence[Older],
    keys: Tensor,
    values: Tensor,
    mask: Tensor | None,
) -> Tensor:
    """Return the attention of `queries`, [kv_heads, queries, dim], over all `older` rows and the masked plain rows."""
    queries = queries.float() * (scale * _LOG2_E)
    scores = queries @ keys.float().mT
    scores = scores if mask is None else scores.masked_fill_(~mask, -torch.inf)
    parts, top = [layer.attend(queries) for layer in older], scores.amax(2, keepdim=True)
    top = functools.reduce(torch.maximum, (part[0] for part in parts), top)
    weights = scores.sub_(top).exp2_()
    total, mixed = weights.sum(2, keepdim=True), weights @ values.float()
    for its_top, its_total, its_values in parts:
        shrink = (its_top - top).exp2_()
        total, mixed = total.addcmul_(its_total, shrink), mixed.addcmul_(its_values, shrink)
    return mixed.div_(total)


class Reading:
    """Prepares the chunks of one profile, qp and RoPE regime for attention to read in place."""

    def __init__(
        self, kernels: Kernels, quantiser: Fixed, shapes: Sequence[Shape], qp: int, stretch: tuple[float, ...]
    ) -> None:
        self._kernels, self._quantiser, self._shapes, self._qp = kernels, quantiser, shapes, qp
        self._rotary = Rotary.read(quantiser.tensors.under("rope")).scaled(stretch)
        ends = itertools.accumulate((len(groups_of(shape)) for shape in shapes), initial=0)
        self._indices = [range(*pair) for pair in itertools.pairwise(ends)]  # The indices of each layer's groups.
        self._groups = functools.cache(self._prepare)

    def layer(self, layer: int, chunks: Sequence[Chunk]) -> CodedLayer | None:
        """Return one layer of these chunks, or None unless its groups are whole heads whose values have no RoPE."""
        if (groups := self._groups(layer)) is None:
            return None
        bounds = [chunks[0].start, *(chunk.stop for chunk in chunks)]
        pairs = zip(groups, self._pieces(layer, chunks), strict=True)
        return CodedLayer([(group, group.reader(streams, bounds)) for group, (_, streams) in pairs])

    def cut(self, layer: int, chunk: Chunk, start: int, stop: int) -> bytes | memoryview:
        """Return a chunk's stream for a layer, cut down to the positions from `start` to `stop`."""
        first, last = start - chunk.start, stop - chunk.start
        return join_pieces([layout.cut(stream, first, last) for layout, (stream,) in self._pieces(layer, [chunk])])

    def _pieces(self, layer: int, chunks: Sequence[Chunk]) -> list[tuple[Layout, Sequence[bytes | memoryview]]]:
        """Return, for each of a layer's groups, its layout and its stream in each chunk."""
        bounds, indices = [chunks[0].start, *(chunk.stop for chunk in chunks)], self._indices[layer]
        by_group = zip(*(split_pieces(chunk.streams[layer], len(indices)) for chunk in chunks), strict=True)
        return [
            (self._quantiser.checked_layout(index, self._qp, streams, bounds), streams)
            for index, streams in zip(indices, by_group, strict=True)
        ]

    def _prepare(self, layer: int) -> list[_Group] | None:
        whole, groups = self._shapes[layer], []
        for index, cuts in zip(self._indices[layer], groups_of(whole), strict=True):
            tensors, shape = self._quantiser.tensors.under(index), cuts.shape
            channels, rotation = (tensors.get(name, None, dtype=np.int32) for name in ("channels", "rotation"))
            pairs = _rope_pairs(channels, rotation, self._rotary, shape)
            is_whole = (shape.key_dim, shape.value_dim) == (whole.key_dim, whole.value_dim)
            if not (pairs and is_whole and cuts.keys.heads == cuts.values.heads):
                return None
            places, frequencies = (part.to(self._kernels.device) for part in pairs)
            groups.append(self._group(index, cuts.keys.heads, shape, places, frequencies))
        return groups

    def _group(self, index: int, heads: slice, shape: Shape, order: Tensor, frequencies: Tensor) -> _Group:
        keys, values = self._quantiser.halves(index, self._qp)
        mean = self._quantiser.tensors.under(index).get("mean", None)
        count, dim, used = shape.key_heads, shape.value_dim, (order >= 0).repeat(shape.key_heads)
        rows = (torch.arange(count, device=order.device)[:, None] * shape.key_dim + order.clamp(min=0)).flatten()
        layout, weights = Layout(shape.channels, keys.planes, values.planes), as_tensor(keys.synthesis.weights)[rows]
        by_channel = map(as_tensor, (keys.synthesis.scale, mean[keys.places], keys.unit))
        scale, key_mean, unit = (part[rows] * used for part in by_channel)
        model = CodeModel(
            layout, count, dim, *map(arrays.of, (frequencies, weights, scale, key_mean, rows.int(), unit))
        )
        synthesis = as_tensor(values.synthesis.weights) * as_tensor(values.synthesis.scale)[:, None]
        synthesis = synthesis[: count * dim].unflatten(0, (count, -1))
        to_values = torch.cat([synthesis.mT, as_tensor(values.unit).view(count, dim).diag_embed()], 1)
        centre = as_tensor(mean[values.places]).view(count, 1, dim)
        return _Group(heads, order.clamp(min=0), self._kernels.code_reader(model), to_values, centre)
