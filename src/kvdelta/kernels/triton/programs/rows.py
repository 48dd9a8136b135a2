"""Elementwise and row-wise operations that the other Triton kernels share."""

import triton
import triton.language as tl

from kvdelta.kernels import tables

_EIGHTHS = tl.constexpr(tuple(tables.eighths().tolist()))
_SQUARE_TERM, _LINEAR_TERM = tl.constexpr(float.fromhex("0x1.ecp-9")), tl.constexpr(float.fromhex("0x1.62ep-4"))


@triton.jit
def small(row, field):
    """Load a table field that fits 32 bits."""
    return tl.load(row + field).to(tl.int32)


@triton.jit
def typed(row, field, dtype: tl.constexpr):
    """Load a table field that is an address, as a pointer to `dtype`."""
    return tl.load(row + field).to(tl.pointer_type(dtype))


@triton.jit
def aligned(row, field, dtype: tl.constexpr):
    """Load an address that is a multiple of 16. Told so, the compiler reads 16 bytes at a time."""
    return tl.multiple_of(tl.load(row + field).to(tl.pointer_type(dtype)), 16)


@triton.jit
def load_bytes(places, size, wanted):
    """Load numbers of `size` bytes one byte at a time, since nothing in a stream is aligned."""
    numbers = tl.zeros(places.shape, tl.int32)
    for byte in range(size):
        numbers |= tl.load(places + byte, wanted, 0).to(tl.int32) << 8 * byte
    return numbers


@triton.jit
def store_bytes(places, size, numbers, wanted):
    for byte in range(size):
        tl.store(places + byte, (numbers >> 8 * byte).to(tl.uint8), wanted)


@triton.jit
def float_bits(x):
    return x.to(tl.int32, bitcast=True)


@triton.jit
def clean(x):
    size = tl.abs(x)
    return tl.where((size >= 2.0**-60) & (size < 2.0**30), x, 0.0)


@triton.jit
def clamp(x, low, high):
    return tl.minimum(tl.maximum(x, low), high)


@triton.jit
def nearest(x):
    """Round to the nearest int32, ties to even, for |x| <= 2 ** 22. Adding 1.5 * 2 ** 23 drops the fraction."""
    return float_bits(x + 1.5 * 2.0**23) - 0x4B400000


@triton.jit
def peak(x):
    return tl.maximum(tl.max(tl.abs(x), 1), 2.0**-20)


@triton.jit
def power_of_two(x):
    scaled = x * 8.0
    step = nearest(scaled)
    rest = scaled - step.to(tl.float32)
    odd, second = (step & 1) != 0, (step & 2) != 0
    low = tl.where(second, tl.where(odd, _EIGHTHS[3], _EIGHTHS[2]), tl.where(odd, _EIGHTHS[1], _EIGHTHS[0]))
    high = tl.where(second, tl.where(odd, _EIGHTHS[7], _EIGHTHS[6]), tl.where(odd, _EIGHTHS[5], _EIGHTHS[4]))
    coarse = (tl.where((step & 4) != 0, high, low) + (step >> 3 << 23)).to(tl.float32, bitcast=True)
    return coarse * ((rest * _SQUARE_TERM + _LINEAR_TERM) * rest + 1.0)


@triton.jit
def hadamard(x, STAGES: tl.constexpr):
    """Apply the Walsh-Hadamard transform to each run of 2 ** STAGES values.

    Each stage puts the sums of neighbours in a run's first half and their differences in its second. After the last
    stage, the values are back in their natural order.
    """
    rows: tl.constexpr = x.shape[0]
    width: tl.constexpr = x.shape[1]
    for _ in tl.static_range(STAGES):
        a, b = tl.split(tl.reshape(x, (rows * width >> STAGES, 1 << STAGES - 1, 2)))
        x = tl.reshape(tl.permute(tl.join(a + b, a - b), (0, 2, 1)), (rows, width))
    return x


@triton.jit
def load_tile(starts, live, first, width, COLUMNS: tl.constexpr):
    """Load the columns from `first` on of the rows that begin at `starts`, with zeros beyond the edges."""
    column = first + tl.arange(0, COLUMNS)[None, :]
    return tl.load(starts[:, None] + column, live[:, None] & (column < width), 0.0)


@triton.jit(do_not_specialize=["x", "stride", "rows", "width"])
def rms(x, stride, rows, width, epsilon, out, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    starts, live = x + row * stride, row < rows
    largest = tl.zeros((ROWS,), tl.float32)
    for first in range(0, width, COLUMNS):
        largest = tl.maximum(largest, peak(clean(load_tile(starts, live, first, width, COLUMNS))))
    gain = tl.div_rn(4096.0, largest)
    total = tl.zeros((ROWS,), tl.int64)
    for first in range(0, width, COLUMNS):
        whole = nearest(clean(load_tile(starts, live, first, width, COLUMNS)) * gain[:, None])
        total += tl.sum((whole * whole).to(tl.int64), 1)
    mean = tl.div_rn(total.to(tl.float32), tl.cast(width, tl.float32))
    tl.store(out + row, tl.sqrt_rn(tl.div_rn(mean, gain * gain) + epsilon), live)
