"""`Job`: the inputs and scratch buffers for coding one layer over a run of chunks, as the Triton kernels read them."""

import functools
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from kvdelta.kernels.elements import FORMAT_OF, ElementFormat, as_integers
from kvdelta.kernels.interface import LayerModel, LayerSlice


class Job(NamedTuple):
    """Every tensor is contiguous. Those without a comment are as in `LayerSlice` and `LayerModel`."""

    element: Tensor  # int32 [4]: see `programs.elements.element_format`.
    width: int
    row: int  # The number of key and value elements in one token.
    rope_columns: int  # The number of columns in `cos` and `sin`.
    channels: Tensor
    rotation: Tensor
    unit: Tensor
    mean: Tensor
    spread: Tensor
    cos: Tensor
    sin: Tensor
    bounds: Tensor  # int64
    chunk_of: Tensor  # int64 [tokens]
    elements: Tensor  # int32 [tokens, row]
    shift: Tensor  # [tokens, width]: what the regression adds to the mean.
    grids: Tensor  # int32 [tokens, width]
    residual: Tensor  # [tokens, width]
    whole: Tensor  # int8 [tokens, width]: the residual as the regression reads it,
    scales: Tensor  # and its scales, [blocks, tokens].
    levels: Tensor  # int32 [history + blocks, tokens]


@functools.cache
def _fields(element: ElementFormat, device: torch.device) -> Tensor:
    fields = element.mantissa, element.tail, element.exponent + element.mantissa, element.finest
    return torch.tensor(fields, dtype=torch.int32, device=device)


def lay_out(model: LayerModel, layer_slice: LayerSlice) -> Job:
    mean, element = layer_slice.with_token_means().mean.contiguous(), FORMAT_OF[layer_slice.keys.dtype]
    tokens, width = mean.shape
    elements = torch.cat(
        [as_integers(part).transpose(0, 1).flatten(1) for part in (layer_slice.keys, layer_slice.values)], 1
    )
    chunk_of = np.repeat(np.arange(len(layer_slice.bounds) - 1), np.diff(layer_slice.bounds))
    return Job(
        _fields(element, mean.device),
        width,
        elements.shape[1],
        layer_slice.cos.shape[1],
        model.channels.contiguous(),
        model.rotation.contiguous(),
        layer_slice.unit.contiguous() if element.size == 1 else mean.new_ones(width),
        mean,
        layer_slice.spread.expand(len(layer_slice.bounds) - 1, -1).contiguous(),
        layer_slice.cos.contiguous(),
        layer_slice.sin.contiguous(),
        torch.tensor(layer_slice.bounds, device=mean.device),
        torch.from_numpy(chunk_of).to(mean.device),
        elements.int().contiguous(),
        mean.new_zeros(tokens, width),
        mean.new_empty(tokens, width, dtype=torch.int32),
        mean.new_empty(tokens, width),
        mean.new_empty(tokens, width, dtype=torch.int8),
        mean.new_empty(model.blocks, tokens),
        torch.cat([layer_slice.history, layer_slice.history.new_empty(model.blocks, tokens)]).contiguous(),
    )
