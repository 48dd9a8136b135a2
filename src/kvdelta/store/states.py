"""Recurrent states in 8 bits, which a store keeps in their place when its codec is lossy.

Each row of a state is divided by its largest magnitude, its *peak*, and rounded to one of 255 steps. The peak is kept
exactly and is itself a step, so a restored state is saved again with no further error.
"""

import copy

import numpy as np

from kvdelta import arrays
from kvdelta.arrays import FP32, Array
from kvdelta.cache import KVCache, State
from kvdelta.format import limits
from kvdelta.format.contents import PART_NAME

_PEAKS = "_q8_peaks"  # Added to a part's name, it names the part that holds the peaks of its rows.
_STEPS, _ZERO = 127, 128  # The steps on each side of zero, and the code of zero.
_NARROWEST_ROW = 16  # The peaks of narrower rows would take much of what is saved.
# A part stays exact if the largest is this many times its size. That spares the convolution beside a recurrence.
_SMALL = 8


def quantised(kv: KVCache) -> KVCache:
    """Return a cache whose large floating-point states are replaced by 8-bit codes and their peaks."""
    largest = max((part.nbytes for state in kv.states.values() for part in state.parts.values()), default=0)

    def coded(state: State) -> State:
        parts = dict(state.parts)
        for name, part in state.parts.items():
            is_large = _SMALL * part.nbytes > largest and part.ndim and part.shape[-1] >= _NARROWEST_ROW
            has_room = len(parts) < limits.MAX_PARTS and PART_NAME.fullmatch(name + _PEAKS)
            if is_large and has_room and arrays.is_float(part.dtype) and part.dtype.itemsize > 1:
                parts |= _codes_and_peaks(name, arrays.to_host(part))
        return State(parts)

    other = copy.copy(kv)
    other.states, other.provenance = {index: coded(state) for index, state in kv.states.items()}, "lossy"
    return other


def restored(kv: KVCache) -> KVCache:
    """Undo `quantised`. A cache whose states are exact is returned as it is."""

    def decoded(state: State) -> State:
        parts = dict(state.parts)
        for name, codes in state.parts.items():
            if codes.dtype == np.uint8 and (peaks := parts.pop(name + _PEAKS, None)) is not None:
                steps = (codes.astype(FP32) - _ZERO) / _STEPS
                parts[name] = (steps * peaks.astype(FP32).reshape(*codes.shape[:-1], 1)).astype(peaks.dtype)
        return State(parts)

    other = copy.copy(kv)
    other.states = {index: decoded(state) for index, state in kv.states.items()}
    return other


def _codes_and_peaks(name: str, part: Array) -> dict[str, Array]:
    """Return the two parts that take the place of one, or none if some of its values are not finite."""
    with arrays.ignoring_float_errors():
        values = part.astype(FP32)
        peaks = np.abs(values).max(-1, keepdims=True)
    if not np.isfinite(peaks).all():
        return {}
    codes = np.rint(values / np.where(peaks > 0, peaks, 1) * _STEPS) + _ZERO
    return {name: codes.astype(np.uint8), name + _PEAKS: peaks.astype(part.dtype).reshape(-1)}
