"""Taking a group of channels to its principal components and back, as calls that a GPU can run many of at once.

Each is given the rows as a `LayerSlice` of one chunk, whose `mean` is ignored.
"""

import dataclasses

import numpy as np

from kvdelta.arrays import FP32, Array
from kvdelta.kernels.interface import Coder, LayerSlice, Product


def analyse(coder: Coder, rows: LayerSlice, analysis: Product, out: Array, step_map: Product) -> Array:
    """Fill `out` with the `analysis` of the rows, with RoPE undone. Returns their `step_map` too, on the host."""
    zeros = np.broadcast_to(np.zeros(len(rows.unit), FP32), (len(out), len(rows.unit)))
    floats = coder.decode(dataclasses.replace(rows, mean=zeros), [None])[1].residual
    out[...] = analysis(floats)
    return step_map(floats)


def synthesise(coder: Coder, rows: LayerSlice, synthesis: Product, x: Array) -> None:
    """Fill the rows with the `synthesis` of `x`, rotated by RoPE."""
    coder.emit(dataclasses.replace(rows, mean=synthesis(x)))
