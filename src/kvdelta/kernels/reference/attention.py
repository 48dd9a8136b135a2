"""Causal attention with int8 queries, keys and values, and 15-bit probabilities."""

import numpy as np

from kvdelta.arrays import Array, ignoring_float_errors
from kvdelta.kernels.interface import HeadGains, hadamard_size
from kvdelta.kernels.reference import rows
from kvdelta.kernels.reference.rows import clean, pad


def _quantize(x: Array) -> tuple[Array, Array]:
    gain = 127.0 / rows.peak(x)
    return np.rint(x * gain), 1.0 / gain


@ignoring_float_errors()
def attend(
    queries: Array, cos: Array, sin: Array, keys: Array, values: Array, gains: HeadGains, sinks: int, window: int
) -> Array:
    kv_heads, length, head_dim = keys.shape
    size = hadamard_size(head_dim)
    key_at, query_at = np.arange(length), np.arange(length - len(queries), length)[:, None]
    visible = (key_at <= query_at) & ((key_at > query_at - window) | (key_at < sinks))
    heads = rows.pieces(clean(queries), head_dim, 1)
    outputs = []
    for index, query in enumerate(heads):
        head = index // (len(heads) // kv_heads)
        centred = clean(pad(keys[head])) - gains.key_centre[head]
        k, key_scale = _quantize(rows.hadamard(clean(centred * gains.key_gain[head]), size))
        q, query_scale = _quantize(
            rows.hadamard(clean(pad(rows.rotate(query, cos, sin)) * gains.query_gain[head]), size)
        )
        v, value_scale = _quantize(clean(values[head]))

        scores = np.where(visible, rows.exact_product(q, k.T) * key_scale.T * query_scale, -(2.0**127))
        below = np.maximum(scores - scores.max(1, keepdims=True), -40.0)
        probability = np.where(below > -40.0, rows.power_of_two(below), 0.0)
        total = np.rint(probability * 2.0**22).astype(np.int64).sum(1, keepdims=True).astype(np.float32)
        weight = probability * value_scale.T
        gain = 32767.0 / weight.max(1, keepdims=True)
        outputs.append(rows.exact_product(np.rint(weight * gain), v) * (2.0**22 / (gain * total)))
    return np.concatenate(outputs, 1)
