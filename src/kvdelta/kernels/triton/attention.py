"""Launches the Triton kernels for causal attention with int8 queries, keys and values."""

from typing import NamedTuple

import torch
from torch import Tensor

from kvdelta.kernels.interface import Activations, HeadGains, hadamard_size, padded
from kvdelta.kernels.triton.launch import launch, power_of_two_from, tiles
from kvdelta.kernels.triton.programs import attention

_TILE = 64


class _Gains(NamedTuple):
    key_centre: Tensor
    key_gain: Tensor
    query_gain: Tensor


def attend(
    queries: Tensor, cos: Tensor, sin: Tensor, keys: Tensor, values: Tensor, gains: HeadGains, sinks: int, window: int
) -> Tensor:
    (kv_heads, length, dim), tokens, device = keys.shape, len(queries), queries.device
    heads, width = queries.shape[1] // dim, padded(dim)
    channels, group, stages = power_of_two_from(width), heads // kv_heads, hadamard_size(dim).bit_length() - 1
    tile = {"TILE": _TILE, "DIM": channels, "num_warps": 4 if channels <= 64 else 8}
    over_queries, over_keys = (tiles(tokens, _TILE), heads), (tiles(length, _TILE), kv_heads)

    def allocate(grid: tuple[int, int]) -> Activations:
        rows = grid[0] * grid[1] * _TILE
        return Activations(keys.new_empty(rows * channels, dtype=torch.int8), keys.new_empty(rows))

    q, k, v, out = allocate(over_queries), allocate(over_keys), allocate(over_keys), queries.new_empty(queries.shape)
    dense = _Gains(gains.key_centre.contiguous(), gains.key_gain.contiguous(), gains.query_gain.contiguous())
    context = keys.contiguous(), values.contiguous(), length, dim
    launch(attention.prepare_context, device, over_keys, *context, dense, width, k, v, STAGES=stages, **tile)
    asking = queries.contiguous(), cos.contiguous(), sin.contiguous(), tokens, dim, group
    launch(attention.prepare_queries, device, over_queries, *asking, dense, width, q, STAGES=stages, **tile)
    reach = min(sinks, length), min(window, length)
    launch(attention.attend, device, over_queries, q, k, v, tokens, length, dim, group, *reach, out, **tile)
    return out
