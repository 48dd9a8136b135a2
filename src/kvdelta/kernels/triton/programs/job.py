"""The two tables of a launch that codes layers: a row for each layer, and a row for each of its chunks or runs."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from kvdelta.kernels.triton.programs import elements
from kvdelta.kernels.triton.programs.parts import ROWS_FIELDS, rows_at
from kvdelta.kernels.triton.programs.rows import aligned, small, typed


class Job(NamedTuple):
    """A layer's row. Fields without a comment are as in `LayerSlice` and `LayerModel`, and strides count elements."""

    tokens: Any
    blocks: Any
    channels: Any
    rotation: Any
    unit: Any
    mean: Any
    mean_stride: Any  # From token to token.
    cos: Any
    sin: Any
    rope_stride: Any
    history: Any
    history_stride: Any
    remembered: Any  # How many rows `history` has.
    level_weights: Any
    level_bias: Any
    residual_gain: Any
    regressed: Any  # Whether the next two fields hold a regression.
    weights: Any
    weight_scales: Any
    cumulative: Any
    symbols: Any  # uint8 [4, slots]: the owner of each slot.
    keeps: Any  # DROP, KEEP or ABSORB: what becomes of the residual.
    residual: Any  # [tokens, width]
    levels: Any  # int32 [blocks, tokens]
    whole: Any  # int8 [tokens, width]: the residual as the regression reads it,
    scales: Any  # and its scales, [blocks, tokens].
    shift: Any  # [tokens, 32]: what the regression adds to the mean of the current block.
    cells: Any  # int32, 32 for each token, in one block or in all: first the grids, and then the elements.
    element: Any  # This and the next two take several of the table's columns each.
    key_rows: Any
    value_rows: Any


class Run(NamedTuple):
    """A row for some tokens of a layer."""

    job: Any
    first: Any
    length: Any
    mean_offset: Any  # Where its chunk's mean is, if the layer has one for each.
    spread: Any
    lanes: Any  # 0 if it has no stream.
    stream: Any  # The bytes to decode, or the buffer to encode into.
    size: Any
    cut: Any  # Whether it is a whole chunk with a cut stream, of which the launch's second axis picks a run.


DROP, KEEP, ABSORB = tl.constexpr(0), tl.constexpr(1), tl.constexpr(2)
_SIMPLE = tl.constexpr(len(Job._fields) - 3)
_RUN_FIELDS = tl.constexpr(len(Run._fields))


@triton.jit
def own_run(runs):
    at = runs + tl.program_id(0) * _RUN_FIELDS
    return Run(
        small(at, 0), small(at, 1), small(at, 2), tl.load(at + 3), typed(at, 4, tl.float32), small(at, 5),
        typed(at, 6, tl.uint8), small(at, 7), small(at, 8),
    )  # fmt: skip


@triton.jit
def job_of(jobs, run):
    return job_at(jobs, run.job, run.mean_offset)


@triton.jit
def job_at(jobs, index, mean_offset):
    at = jobs + index * (_SIMPLE + 4 + 2 * ROWS_FIELDS)
    return Job(
        small(at, 0), small(at, 1), typed(at, 2, tl.int32), typed(at, 3, tl.int32), typed(at, 4, tl.float32),
        typed(at, 5, tl.float32) + mean_offset, small(at, 6), typed(at, 7, tl.float32), typed(at, 8, tl.float32),
        small(at, 9), typed(at, 10, tl.int32), small(at, 11), small(at, 12), typed(at, 13, tl.int32),
        typed(at, 14, tl.int32), typed(at, 15, tl.float32), small(at, 16), aligned(at, 17, tl.int8),
        aligned(at, 18, tl.float32), typed(at, 19, tl.int32), typed(at, 20, tl.uint8), small(at, 21),
        aligned(at, 22, tl.float32), typed(at, 23, tl.int32), aligned(at, 24, tl.int8), typed(at, 25, tl.float32),
        aligned(at, 26, tl.float32), aligned(at, 27, tl.int32), elements.element_format(at + _SIMPLE),
        rows_at(at + _SIMPLE + 4), rows_at(at + _SIMPLE + 4 + ROWS_FIELDS),
    )  # fmt: skip
