"""Launches the Triton kernels for causal attention with int8 queries, keys and values."""

from typing import NamedTuple

import torch
from torch import Tensor

from kvdelta.arrays import Array
from kvdelta.arrays.tensors import as_array, as_tensor
from kvdelta.kernels.interface import HeadGains, hadamard_size, padded
from kvdelta.kernels.triton.launch import dense, launch, power_of_two_from, tiles
from kvdelta.kernels.triton.programs import attention

_TILE = 64


class _Quantized(NamedTuple):
    whole: Tensor
    scale: Tensor


class _Gains(NamedTuple):
    key_centre: Tensor
    key_gain: Tensor
    query_gain: Tensor


def attend(
    queries: Array, cos: Array, sin: Array, keys: Array, values: Array, gains: HeadGains, sinks: int, window: int
) -> Array:
    (kv_heads, length, dim), tokens, device = keys.shape, len(queries), torch.device(queries.device)
    heads, width = queries.shape[1] // dim, padded(dim)
    channels, group, stages = power_of_two_from(width), heads // kv_heads, hadamard_size(dim).bit_length() - 1
    tile = {"TILE": _TILE, "DIM": channels, "num_warps": 4 if channels <= 64 else 8}
    over_queries, over_keys = (tiles(tokens, _TILE), heads), (tiles(length, _TILE), kv_heads)
    out = as_tensor(queries).new_empty(queries.shape)

    def allocate(grid: tuple[int, int]) -> _Quantized:
        rows = grid[0] * grid[1] * _TILE
        return _Quantized(out.new_empty(rows * channels, dtype=torch.int8), out.new_empty(rows))

    q, k, v = allocate(over_queries), allocate(over_keys), allocate(over_keys)
    balance = _Gains(dense(gains.key_centre), dense(gains.key_gain), dense(gains.query_gain))
    context = dense(keys), dense(values), length, dim
    launch(attention.prepare_context, device, over_keys, *context, balance, width, k, v, STAGES=stages, **tile)
    asking = dense(queries), dense(cos), dense(sin), tokens, dim, group
    launch(attention.prepare_queries, device, over_queries, *asking, balance, width, q, STAGES=stages, **tile)
    reach = min(sinks, length), min(window, length)
    launch(attention.attend, device, over_queries, q, k, v, tokens, length, dim, group, *reach, out, **tile)
    return as_array(out)
