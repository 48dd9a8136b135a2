"""`Job`: the inputs and scratch buffers for coding one layer over a run of chunks, as the Triton kernels read them."""

import functools
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from kvdelta.kernels.interface import Batch, LayerModel
from kvdelta.kernels.words import FORMAT_OF, WordFormat, as_integers


class Job(NamedTuple):
    """Every tensor is contiguous. Those without a comment are as in `Batch` and `LayerModel`."""

    word: Tensor  # int32 [4]: see `programs.words.word_format`.
    width: int
    row: int  # The number of key and value elements in one token.
    turns: int  # The number of columns in `cos` and `sin`.
    channels: Tensor
    rotation: Tensor
    unit: Tensor
    mean: Tensor
    spread: Tensor
    cos: Tensor
    sin: Tensor
    bounds: Tensor  # int64
    chunk_of: Tensor  # int64 [tokens]
    words: Tensor  # int32 [tokens, row]
    shift: Tensor  # [tokens, width]: what the regression adds to the mean.
    grids: Tensor  # int32 [tokens, width]
    residual: Tensor  # [tokens, width]
    whole: Tensor  # int8 [tokens, width]: the residual as the regression reads it,
    scales: Tensor  # and its scales, [blocks, tokens].
    levels: Tensor  # int32 [history + blocks, tokens]


@functools.cache
def _fields(word: WordFormat, device: torch.device) -> Tensor:
    fields = word.mantissa, word.tail, word.exponent + word.mantissa, word.finest
    return torch.tensor(fields, dtype=torch.int32, device=device)


def lay_out(model: LayerModel, batch: Batch) -> Job:
    mean, word = batch.mean.contiguous(), FORMAT_OF[batch.keys.dtype]
    tokens, width = mean.shape
    words = torch.cat([as_integers(part).transpose(0, 1).flatten(1) for part in (batch.keys, batch.values)], 1)
    chunk_of = np.repeat(np.arange(len(batch.bounds) - 1), np.diff(batch.bounds))
    return Job(
        _fields(word, mean.device),
        width,
        words.shape[1],
        batch.cos.shape[1],
        model.channels.contiguous(),
        model.rotation.contiguous(),
        batch.unit.contiguous() if word.size == 1 else mean.new_ones(width),
        mean,
        batch.spread.expand(len(batch.bounds) - 1, -1).contiguous(),
        batch.cos.contiguous(),
        batch.sin.contiguous(),
        torch.tensor(batch.bounds, device=mean.device),
        torch.from_numpy(chunk_of).to(mean.device),
        words.int().contiguous(),
        mean.new_zeros(tokens, width),
        mean.new_empty(tokens, width, dtype=torch.int32),
        mean.new_empty(tokens, width),
        mean.new_empty(tokens, width, dtype=torch.int8),
        mean.new_empty(model.blocks, tokens),
        torch.cat([batch.history, batch.history.new_empty(model.blocks, tokens)]).contiguous(),
    )
