"""Causal attention with int8 queries, keys and values, and 15-bit probabilities."""

import torch
from torch import Tensor

from kvdelta.kernels.interface import HeadGains, hadamard_size
from kvdelta.kernels.reference import rows
from kvdelta.kernels.reference.rows import clean, divide, pad


def _quantize(x: Tensor) -> tuple[Tensor, Tensor]:
    gain = divide(127.0, rows.peak(x))
    return (x * gain).round(), divide(1.0, gain)


def attend(
    queries: Tensor, cos: Tensor, sin: Tensor, keys: Tensor, values: Tensor, gains: HeadGains, sinks: int, window: int
) -> Tensor:
    kv_heads, length, head_dim = keys.shape
    size = hadamard_size(head_dim)
    key_at, query_at = torch.arange(length), torch.arange(length - len(queries), length)[:, None]
    visible = (key_at <= query_at) & ((key_at > query_at - window) | (key_at < sinks))
    heads = clean(queries).unflatten(1, (-1, head_dim)).unbind(1)
    outputs = []
    for index, query in enumerate(heads):
        head = index // (len(heads) // kv_heads)
        centred = clean(pad(keys[head])) - gains.key_centre[head]
        k, key_scale = _quantize(rows.hadamard(clean(centred * gains.key_gain[head]), size))
        q, query_scale = _quantize(
            rows.hadamard(clean(pad(rows.rotate(query, cos, sin)) * gains.query_gain[head]), size)
        )
        v, value_scale = _quantize(clean(values[head]))

        scores = torch.where(visible, rows.exact_product(q, k.T) * key_scale.T * query_scale, -(2.0**127))
        below = (scores - scores.amax(1, keepdim=True)).clamp(min=-40.0)
        probability = torch.where(below > -40.0, rows.power_of_two(below), 0.0)
        total = (probability * 2.0**22).round().long().sum(1, keepdim=True).float()
        weight = probability * value_scale.T
        gain = divide(32767.0, weight.amax(1, keepdim=True))
        outputs.append(rows.exact_product((weight * gain).round(), v) * divide(2.0**22, gain * total))
    return torch.cat(outputs, 1)
